//! `tidewall ha`: from one coordinator on SQLite to several on etcd.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::{Args, Subcommand};
use coordinator::etcd::Etcd;
use serde_json::json;
use shared::api::coordinators::{CoordinatorState, CoordinatorStatus, EtcdAccess};
use shared::api::status::Status;
use shared::base::ids::NodeName;
use shared::base::text::joined;
use shared::spec::secret::Opaque;
use shared::wire::Problem;
use transport::routes::coordinator::{GetStatus, MoveToEtcd, RemoveCoordinator};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::table::table;
use crate::output::{Output, complain};
use crate::prompt::confirm;
use crate::{host, input};

const MAX_PEM_BYTES: u64 = 64 << 10;
/// The coordinator answers nothing while it copies its store.
const MOVE_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Subcommand)]
pub enum HaCommand {
    /// Move the running fleet's store from SQLite to etcd, so that more coordinators can join
    #[command(mut_arg("endpoints", |endpoints| endpoints.required(true)))]
    Enable {
        #[command(flatten)]
        etcd: EtcdFlags,
        /// Of the fleet's keys in etcd
        #[arg(long, default_value = "/tidewall/")]
        prefix: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Make this host one more coordinator, with the fleet's keys
    Join(HaJoinFlags),
    /// List the coordinators
    Ls,
    /// Forget a coordinator that is down for good
    Rm {
        name: NodeName,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct EtcdFlags {
    /// The client URLs of etcd's members, repeated or with commas between them
    #[arg(long = "etcd", value_name = "URL", value_delimiter = ',')]
    pub endpoints: Vec<String>,
    /// The certificate of etcd's CA, for https
    #[arg(long, value_name = "FILE", requires = "endpoints")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd_ca", "etcd_key"])]
    pub etcd_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
}

#[derive(Args)]
pub struct HaJoinFlags {
    /// Any coordinator of the fleet, as HOST or HOST:PORT [default: as in the client's settings]
    #[arg(requires = "token")]
    coordinator: Option<String>,
    /// An access token of the admin role. Other users of the host can see a flag, but not the
    /// variable
    #[arg(long, env = "TIDEWALL_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The address at which other hosts reach this one [default: its one private address]
    #[arg(long)]
    address: Option<IpAddr>,
    /// The coordinator's name [default: the host's]
    #[arg(long)]
    name: Option<NodeName>,
    /// Only put the keys in this folder, for a `tidewall coordinator` that you start yourself
    #[arg(long, value_name = "DIR", conflicts_with_all = ["address", "name"])]
    state_dir: Option<PathBuf>,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    yes: bool,
}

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
            Connection::open(config)?.execute(RemoveCoordinator::request(&name)).await?;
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
        Ok(Opaque(input::as_utf8(&bytes).as_ref().into()))
    };
    let [ca, certificate, key] = [&flags.etcd_ca, &flags.etcd_cert, &flags.etcd_key]
        .map(|file| file.as_ref().map(read).transpose());
    let endpoints = flags.endpoints.clone();
    let access = EtcdAccess { endpoints, prefix, ca: ca?, certificate: certificate?, key: key? };
    Etcd::new(&access).map(|_| access)
}

/// Returns the status that the coordinator gives once it leads on etcd.
pub async fn move_to_etcd(connection: &Connection, access: &EtcdAccess) -> Result<Status, Problem> {
    connection.execute_within(MOVE_PATIENCE, MoveToEtcd::request(access)).await?;
    connection.execute_within(MOVE_PATIENCE, GetStatus::request()).await
}

async fn enable(
    connection: &Connection,
    access: &EtcdAccess,
    yes: bool,
    output: Output,
) -> Result<(), Failure> {
    connection.status().await?;
    let place = format!("etcd at {}, under {}", joined(&access.endpoints, ", "), access.prefix);
    connection.name_the_fleet(output).await?;
    output.say(format_args!("The store moves to {place}. No replica or proxy is touched."));
    if access.ca.is_none() {
        complain("warning: without https, whoever reaches etcd controls the fleet");
    }
    if !yes {
        confirm("Move it?", output)?;
    }
    let status = move_to_etcd(connection, access).await?;
    output.say(format_args!(
        "The store is in etcd. To add a coordinator, make a token here:\n\n  \
         tidewall token create --role admin --name ha --valid-for 1h\n\n\
         and run this on its host as root:\n\n  tidewall ha join {} --token TOKEN",
        connection.addresses().preferred()
    ));
    output.document(&json!({ "leader": status.leader, "coordinators": status.coordinators }));
    Ok(())
}

async fn join(flags: &HaJoinFlags, config: Option<&Path>, output: Output) -> Result<(), Failure> {
    let connection = match flags.coordinator.as_ref().zip(flags.token.as_ref()) {
        Some((address, token)) => Connection::with_token(address, token)?,
        None => Connection::open(config)?,
    };
    let Some(dir) = &flags.state_dir else {
        list(
            &host::coordinator::add(&connection, flags.address, flags.name.as_ref()).await?,
            output,
        );
        return Ok(());
    };
    host::coordinator::fetch_keys(&connection, dir).await?;
    output.say(format_args!(
        "The keys are in {0}. Start the coordinator:\n\n  \
         tidewall coordinator --state-dir {0} --name NAME --address ADDRESS",
        dir.display()
    ));
    output.document(&json!({ "state_dir": dir.to_string_lossy() }));
    Ok(())
}

fn list(status: &Status, output: Output) {
    output.say(coordinators_table(&status.coordinators));
    output.document(&json!({ "leader": status.leader, "coordinators": status.coordinators }));
}

pub fn coordinators_table(all: &[CoordinatorStatus]) -> String {
    let row = |it: &CoordinatorStatus| {
        let state = match it.state {
            CoordinatorState::Leader => "leader",
            CoordinatorState::Standby => "standby",
            CoordinatorState::Down => "down",
        };
        vec![it.name.to_string(), state.into(), it.address.to_string()]
    };
    table(&["COORDINATOR", "STATE", "ADDRESS"], all.iter().map(row).collect())
}
