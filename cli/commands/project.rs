//! `tidewall project`.

use std::collections::BTreeMap;

use clap::Subcommand;
use serde::Serialize;
use serde_json::json;
use shared::api::plan::Intent;
use shared::base::ids::{ProjectName, ServiceName};
use shared::base::text::joined;
use shared::spec::secret::SecretName;
use transport::routes::coordinator::ListSecrets;

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;

use crate::output::Output;
use crate::output::table::table;

#[derive(Subcommand)]
pub enum ProjectCommand {
    /// List projects, with their services, jobs and secrets
    Ls {
        /// Only this one
        project: Option<ProjectName>,
    },
    /// Remove a project's services, jobs and secrets. Its volumes are kept
    Rm {
        project: ProjectName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

pub async fn run(
    connection: &Connection,
    command: ProjectCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        ProjectCommand::Ls { project } => list(connection, project, output).await,
        ProjectCommand::Rm { project, flags } => {
            change::run(connection, Intent::RemoveProject { project }, &flags, output).await
        }
    }
}

#[derive(Default, Serialize)]
struct Project {
    name: ProjectName,
    services: Vec<ServiceName>,
    jobs: Vec<ServiceName>,
    secrets: Vec<SecretName>,
}

fn entry(all: &mut BTreeMap<ProjectName, Project>, name: ProjectName) -> &mut Project {
    all.entry(name.clone()).or_insert_with(|| Project { name, ..Project::default() })
}

async fn list(
    connection: &Connection,
    only: Option<ProjectName>,
    output: Output,
) -> Result<(), Failure> {
    let (status, mut all) = (connection.status().await?, BTreeMap::new());
    for service in status.services {
        entry(&mut all, service.project).services.push(service.name);
    }
    for job in status.jobs {
        entry(&mut all, job.project).jobs.push(job.name);
    }
    for secret in connection.execute(ListSecrets::request()).await? {
        if let Some(project) = secret.project {
            entry(&mut all, project).secrets.push(secret.name);
        }
    }
    if let Some(name) = only {
        all.retain(|it, _| *it == name);
        if all.is_empty() {
            return Err(Failure::new("not_found", format_args!("there is no project {name}")));
        }
    }
    let row = |Project { name, services, jobs, secrets }: &Project| {
        vec![name.to_string(), joined(services, ", "), joined(jobs, ", "), joined(secrets, ", ")]
    };
    output.say(table(&["PROJECT", "SERVICES", "JOBS", "SECRETS"], all.values().map(row).collect()));
    output.document(&json!({ "projects": Vec::from_iter(all.values()) }));
    Ok(())
}
