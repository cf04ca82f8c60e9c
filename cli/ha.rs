//! `tidewall ha`: from one coordinator on SQLite to several on etcd.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use coordinator::etcd::Etcd;
use reqwest::Method;
use serde_json::json;
use shared::api::coordinators::{CoordinatorFiles, EtcdAccess};
use shared::api::status::Status;
use shared::base::text::joined;
use shared::spec::secret::Opaque;
use shared::wire::Problem;
use transport::client::Client;

use crate::args::{EtcdFlags, HaCommand, HaJoinFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::{Output, complain};
use crate::{change, host, input, show};

const MAX_PEM_BYTES: u64 = 64 << 10;
/// The coordinator answers nothing while it copies its store.
const MOVE_PATIENCE: Duration = Duration::from_secs(120);

pub async fn run(command: HaCommand, config: Option<&Path>, output: Output) -> Result<(), Failure> {
    match command {
        HaCommand::Enable { etcd, prefix, yes } => {
            let access = access(&etcd, prefix).map_err(Failure::bad_input)?;
            enable(&Connection::open(config)?, &access, yes, output).await
        }
        HaCommand::Join(flags) => join(&flags, config, output).await,
        HaCommand::Ls => {
            list(&Connection::open(config)?.status().await?, output);
            Ok(())
        }
        HaCommand::Rm { name, .. } => {
            Connection::open(config)?
                .send(Method::DELETE, &format!("/v1/coordinators/{name}"))
                .await?;
            output.say(format_args!(
                "{name} is no longer a coordinator. Its state folder has the fleet's keys: erase it."
            ));
            output.document(&json!({ "removed": name }));
            Ok(())
        }
    }
}

pub fn access(flags: &EtcdFlags, prefix: String) -> anyhow::Result<EtcdAccess> {
    let read = |file: &PathBuf| {
        let bytes = input::read_up_to(file, MAX_PEM_BYTES);
        let bytes = bytes.with_context(|| format!("cannot read {}", file.display()))?;
        anyhow::ensure!(bytes.len() as u64 <= MAX_PEM_BYTES, "{} is over 64KiB", file.display());
        Ok(Opaque(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into()))
    };
    let [ca, certificate, key] = [&flags.etcd_ca, &flags.etcd_cert, &flags.etcd_key]
        .map(|file| file.as_ref().map(read).transpose());
    let endpoints = flags.endpoints.clone();
    let access = EtcdAccess { endpoints, prefix, ca: ca?, certificate: certificate?, key: key? };
    Etcd::new(&access).map(|_| access)
}

/// Returns the status that the coordinator gives once it leads on etcd.
pub async fn move_to_etcd(connection: &Connection, access: &EtcdAccess) -> Result<Status, Problem> {
    let ask = async |client: &Client| {
        client.send(client.request(Method::PUT, "/v1/coordinators/etcd").json(access)).await
    };
    connection.insist(MOVE_PATIENCE, ask).await?;
    connection.insist(MOVE_PATIENCE, async |client| client.get("/v1/status", &()).await).await
}

async fn enable(
    connection: &Connection,
    access: &EtcdAccess,
    yes: bool,
    output: Output,
) -> Result<(), Failure> {
    connection.status().await?;
    let place = format!("etcd at {}, under {}", joined(&access.endpoints, ", "), access.prefix);
    output.say(format_args!("The store moves to {place}. No replica or proxy is touched."));
    if access.ca.is_none() {
        complain("warning: without https, whoever reaches etcd controls the fleet");
    }
    if !yes {
        change::ask("Move it?", output)?;
    }
    let status = move_to_etcd(connection, access).await?;
    output.say(format_args!(
        "The store is in etcd. To add a coordinator, make a token here:\n\n  \
         tidewall token create --role admin --name ha --valid-for 1h\n\n\
         and run this on its host as root:\n\n  tidewall ha join {} --token TOKEN",
        connection.client.address()
    ));
    output.document(&json!({ "leader": status.leader, "coordinators": status.coordinators }));
    Ok(())
}

/// Returns whether the folder has changed.
pub async fn fetch_keys(connection: &Connection, dir: &Path) -> Result<bool, Failure> {
    let files: CoordinatorFiles = connection.post("/v1/coordinators/keys", &()).await?;
    let taken = coordinator::take_in_files(dir, &files);
    Ok(taken.with_context(|| format!("cannot use {}", dir.display()))?)
}

async fn join(flags: &HaJoinFlags, config: Option<&Path>, output: Output) -> Result<(), Failure> {
    let connection = match flags.coordinator.as_ref().zip(flags.token.as_ref()) {
        Some((address, token)) => Connection::with_token(address, token)?,
        None => Connection::open(config)?,
    };
    let Some(dir) = &flags.state_dir else {
        list(&host::add_coordinator(&connection, flags).await?, output);
        return Ok(());
    };
    fetch_keys(&connection, dir).await?;
    output.say(format_args!(
        "The keys are in {0}. Start the coordinator:\n\n  \
         tidewall coordinator --state-dir {0} --name NAME --address ADDRESS",
        dir.display()
    ));
    output.document(&json!({ "state_dir": dir.to_string_lossy() }));
    Ok(())
}

fn list(status: &Status, output: Output) {
    output.say(show::coordinators(&status.coordinators));
    output.document(&json!({ "leader": status.leader, "coordinators": status.coordinators }));
}
