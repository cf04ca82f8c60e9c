//! `tidewall secret`. A value never passes through an argument, a plan or a file of ours.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use serde_json::json;
use shared::api::plan::Intent;
use shared::api::secrets::{SecretStatus, SecretUpload, StagedSecret};
use shared::base::ids::ProjectName;
use shared::base::text::joined;
use shared::spec::secret::{MAX_SECRET_SIZE, Opaque, SecretName};
use transport::routes::coordinator::{ListSecrets, StageSecret};

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::input;
use crate::output::Output;
use crate::output::table::{or_dash, table};

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Set a secret from standard input or a file, and roll the services that have it
    Set {
        name: SecretName,
        #[arg(long, value_name = "FILE")]
        file: Option<PathBuf>,
        /// Make it this project's own. [default: the shared one, or else the only one of that name]
        #[arg(long)]
        project: Option<ProjectName>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Return a secret to its value before, and roll the services that have it
    Rollback {
        name: SecretName,
        /// The project whose own it is
        #[arg(long)]
        project: Option<ProjectName>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// List secrets, without their values
    Ls,
    /// Delete a secret that nothing uses
    Rm {
        name: SecretName,
        /// The project whose own it is
        #[arg(long)]
        project: Option<ProjectName>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

pub async fn run(
    connection: &Connection,
    command: SecretCommand,
    output: Output,
) -> Result<(), Failure> {
    let (intent, flags) = match command {
        SecretCommand::Ls => return list(connection, output).await,
        SecretCommand::Rollback { name, project, flags } => {
            (Intent::RollbackSecret { name, project }, flags)
        }
        SecretCommand::Rm { name, project, flags } => {
            (Intent::RemoveSecret { name, project }, flags)
        }
        SecretCommand::Set { name, file, project, flags } => {
            let upload = SecretUpload {
                value: read(&name, file.as_deref())?,
                project: project.or(name.project()),
            };
            let StagedSecret { name, version } =
                connection.execute(StageSecret::request(&name.bare(), &upload)).await?;
            (Intent::SetSecret { name, version, project: upload.project }, flags)
        }
    };
    change::run(connection, intent, &flags, output).await
}

fn read(name: &SecretName, file: Option<&Path>) -> Result<Opaque, Failure> {
    let unreadable = |error| Failure::bad_input(format_args!("cannot read the value: {error}"));
    let mut bytes = Vec::new();
    match file {
        Some(file) => bytes = input::read_named(file, MAX_SECRET_SIZE.0)?,
        None if std::io::stdin().is_terminal() => {
            let terminal = console::Term::stderr();
            let asked = terminal.write_str(&format!("The value of {name} (it is not shown): "));
            bytes = asked.and_then(|()| terminal.read_secure_line()).map_err(unreadable)?.into();
        }
        None => drop(
            std::io::stdin()
                .take(MAX_SECRET_SIZE.0 + 1)
                .read_to_end(&mut bytes)
                .map_err(unreadable)?,
        ),
    }
    if bytes.len() as u64 > MAX_SECRET_SIZE.0 {
        return Err(Failure::bad_input(format_args!(
            "the value is over the limit of {MAX_SECRET_SIZE}"
        )));
    } else if bytes.trim_ascii().is_empty() {
        // It is what an unset variable, or a password manager that failed, pipes in.
        return Err(Failure::bad_input(
            "the value is empty; give it on standard input, or with --file",
        ));
    }
    Ok(Opaque(bytes.into()))
}

async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let secrets = connection.execute(ListSecrets::request()).await?;
    let row = |secret: &SecretStatus| {
        vec![
            secret.name.to_string(),
            secret.version.to_string(),
            secret.set_at.to_string(),
            or_dash(secret.project.as_ref()),
            joined(&secret.services, ", "),
        ]
    };
    output.say(table(
        &["SECRET", "VERSION", "SET", "PROJECT", "USED BY"],
        secrets.iter().map(row).collect(),
    ));
    output.document(&json!({ "secrets": secrets }));
    Ok(())
}
