//! `tidewall readdress`: gives the host's coordinator and its node a new address.

use std::net::{IpAddr, SocketAddr};

use agent::JoinedNode;
use clap::Args;
use serde_json::json;
use shared::base::units::Period;
use tokio::time::Instant;
use transport::http::address::is_own;
use transport::pki::ca::Authority;
use transport::pki::token::{Purpose, Token};

use super::join::{self, AgentEnvFile};
use super::settings_file::{self, SettingsFile};
use super::{address, systemd};
use crate::failure::Failure;
use crate::output::Output;

#[derive(Args)]
pub struct ReaddressFlags {
    /// The new address [default: the host's one private address]
    #[arg(long)]
    address: Option<IpAddr>,
    /// Where other nodes reach this host now, if it does not have that address itself
    #[arg(long, value_name = "ADDRESS")]
    public_address: Option<IpAddr>,
    /// The coordinator, as HOST or HOST:PORT, if that has moved too
    #[arg(long, value_name = "HOST")]
    coordinator: Option<String>,
    /// A join token, if the node's certificate has expired meanwhile
    #[arg(long, env = "TIDEWALL_JOIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// How long to wait for the coordinator
    #[arg(long, value_name = "TIME", default_value = "5m")]
    wait: Period,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub async fn run(flags: &ReaddressFlags, output: Output) -> Result<(), Failure> {
    let _host = systemd::take_host("readdress")?;
    let token = flags
        .token
        .as_deref()
        .map(|it| Token::parse(Purpose::Join, it))
        .transpose()
        .map_err(Failure::bad_input)?;
    let new = flags
        .address
        .map_or_else(if address::is_in_mesh() { address::any } else { address::private }, Ok)?;
    address::check_own(new)?;
    let (mut coordinator_file, mut file) = (
        SettingsFile::open(settings_file::COORDINATOR)?,
        SettingsFile::open(settings_file::AGENT)?,
    );
    let coordinator: coordinator::Settings = coordinator_file.parse()?;
    let (has_coordinator, member) =
        (Authority::exists_in(&coordinator.state_dir), JoinedNode::load(&file.parse()?)?);
    if !has_coordinator && member.is_none() {
        return Err(Failure::new("not_found", "this host is in no fleet"));
    }
    let old = member.map(|it| it.address.ip());
    refuse_while_serving(old.filter(|old| *old != new), &file.parse()?)?;

    let own_coordinator = has_coordinator.then(|| SocketAddr::new(new, coordinator.port));
    if let Some(listens_at) = own_coordinator {
        coordinator_file.set("address", new.to_string());
        systemd::bring_up(systemd::COORDINATOR, coordinator_file.save()?)?;
        output.say(format_args!("The coordinator is running at {listens_at}. Copies of its client.toml need that address too."));
    }
    if old.is_some() {
        file.set("address", new.to_string());
        if let Some(it) = flags.public_address {
            file.set("public_address", it.to_string());
        }
        if let Some(it) = flags.coordinator.clone().or(own_coordinator.map(|it| it.to_string())) {
            file.set("coordinator", it);
        }
        let _env_file = AgentEnvFile::write(token.as_ref(), old)?;
        file.save()?;
        systemd::bring_up(systemd::AGENT, true)?;
        systemd::bring_up(systemd::HANDOVER, false)?;
        let status =
            join::await_contact(&file.parse()?, flags.wait, Instant::now() + flags.wait.duration())
                .await?;
        output.say(join::summary(&status));
    }
    output.document(&json!({ "address": new, "coordinator": own_coordinator }));
    Ok(())
}

/// Every replica is replaced at once, which is no loss only if none can be reached.
fn refuse_while_serving(old: Option<IpAddr>, settings: &agent::Settings) -> Result<(), Failure> {
    match old.filter(|old| is_own(*old) && agent::runs_replicas(&settings.state_dir)) {
        Some(old) => Err(Failure::new(
            "blocked",
            format_args!("replicas still serve at {old}; first `tidewall node drain` this node"),
        )),
        None => Ok(()),
    }
}
