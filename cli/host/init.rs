//! `tidewall init`: starts the coordinator, and joins its host to the new fleet.

use shared::api::plan::Intent;
use shared::api::requests::Submission;
use shared::wire::mesh::MeshNetwork;
use std::net::{IpAddr, SocketAddr};
use transport::routes::coordinator::{CreatePlan, NameFleet, SubmitPlan};

use agent::JoinedNode;
use clap::Args;
use serde_json::json;
use shared::api::absence::OwnStatus;
use shared::base::ids::{FleetName, GroupName, NodeName, RequestId};
use shared::base::units::Period;
use shared::spec::placement::Label;
use shared::wire::node::{Grant, NodeRole};
use transport::pki::ca::Authority;
use transport::pki::token::{Purpose, Token};

use super::join::{self, JoinFlags};
use super::settings_file::{self, SettingsFile};
use super::{address, systemd};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::flags::pair;
use crate::output::Output;

const OWN_JOIN: Period = Period::seconds(120);

#[derive(Args)]
pub struct InitFlags {
    /// The fleet's name, which its plans show. It renames one that exists [default: this node's]
    #[arg(long, value_name = "NAME")]
    fleet: Option<FleetName>,
    /// The address at which other hosts reach this one [default: its one private address, else its one public one]
    #[arg(long)]
    address: Option<IpAddr>,
    /// Where other nodes reach this host, if it does not have that address itself
    #[arg(long, value_name = "ADDRESS")]
    public_address: Option<IpAddr>,
    /// Leave the traffic between nodes unencrypted, on a private network that you trust
    #[arg(long, conflicts_with_all = ["mesh_network", "public_address"])]
    no_mesh: bool,
    /// A private network for the mesh, which no host uses [default: 10.213.0.0/16]
    #[arg(long, value_name = "CIDR")]
    mesh_network: Option<MeshNetwork>,
    /// This host's name as a node [default: the host's]
    #[arg(long)]
    name: Option<NodeName>,
    /// This host runs services. With neither this nor --edge, it is both
    #[arg(long)]
    worker: bool,
    /// This host runs a proxy that faces users
    #[arg(long)]
    edge: bool,
    /// This host runs the coordinator, and is no node
    #[arg(long, conflicts_with_all = ["name", "worker", "edge", "group", "labels"])]
    coordinator_only: bool,
    /// This host's group
    #[arg(long, default_value = "default")]
    group: GroupName,
    /// A label for this host; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE", value_parser = pair::<Label, Label>)]
    labels: Vec<(Label, Label)>,
    /// How long the printed command works
    #[arg(long, value_name = "TIME", default_value = "1h")]
    valid_for: Period,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub async fn run(flags: InitFlags, output: Output) -> Result<(), Failure> {
    let _host = systemd::take_host("init")?;
    let mut file = SettingsFile::open(settings_file::COORDINATOR)?;
    let old: coordinator::Settings = file.parse()?;
    let has_fleet = Authority::exists_in(&old.state_dir);
    if !has_fleet && JoinedNode::load(&SettingsFile::of_agent(None)?)?.is_some() {
        let message = "this host is a node of a fleet already. To begin a new one, first run `tidewall leave`";
        return Err(Failure::new("conflict", message));
    }
    let address = match (flags.address, file.get("address").map(|_| old.address)) {
        (Some(given), Some(old)) if has_fleet && given != old => {
            let message = format_args!(
                "this host's coordinator is at {old}, where its nodes look for it; `tidewall readdress` moves it"
            );
            return Err(Failure::new("conflict", message));
        }
        (Some(address), _) | (None, Some(address)) => address,
        (None, None) if flags.no_mesh => address::private()?,
        (None, None) => address::any()?,
    };
    address::check_own(address)?;
    let mesh =
        (!flags.no_mesh && !address.is_loopback()).then(|| flags.mesh_network.unwrap_or_default());
    if let Some(network) = mesh.filter(|_| !has_fleet) {
        address::check_outside(network)?;
    }
    file.set("address", address.to_string());
    systemd::bring_up(systemd::COORDINATOR, file.save()?)?;

    let client_file = old.state_dir.join(coordinator::CLIENT_FILE);
    let connection = Connection::open(Some(&client_file))?;
    if let Some(name) = flags.fleet.clone().or_else(|| default_name(&flags).filter(|_| !has_fleet))
    {
        connection.execute(NameFleet::request(&name)).await?;
    }
    if let Some(network) = mesh {
        give_mesh_if_new(&connection, network).await?;
    }
    let workers = Grant {
        roles: vec![NodeRole::Worker],
        group: Default::default(),
        labels: Default::default(),
    };
    let issued = connection.join_token(workers, flags.valid_for).await?;
    let listens_at = SocketAddr::new(address, old.port);
    let own = if flags.coordinator_only {
        None
    } else {
        Some(join_own_fleet(&connection, listens_at, &flags).await?)
    };

    let reached_at = SocketAddr::new(flags.public_address.unwrap_or(address), old.port);
    let command = format!("tidewall join {reached_at} --token {}", issued.token);
    output.say(format_args!("The coordinator is running at {listens_at}."));
    if let Some(own) = &own {
        output.say(join::summary(own));
    }
    output.say(format_args!(
        "\nTo add a worker within {}, run this on it as root:\n\n  {command}\n\n\
         `tidewall token create` makes tokens for edges, groups and labels.\n\
         `tidewall dashboard` shows the fleet in a browser.",
        flags.valid_for
    ));
    output.document(&json!({
        "coordinator": listens_at,
        "node": own.map(|own| own.name),
        "token": issued.token,
        "expires_at": issued.expires_at,
        "join_command": command,
    }));
    Ok(())
}

fn default_name(flags: &InitFlags) -> Option<FleetName> {
    let of_host = || Some(nix::unistd::gethostname().ok()?.to_str()?.to_lowercase());
    flags.name.as_ref().map(NodeName::to_string).or_else(of_host)?.parse().ok()
}

/// A fleet that has nodes gets one only by `mesh enable`, whose plan its operator has seen.
async fn give_mesh_if_new(connection: &Connection, network: MeshNetwork) -> Result<(), Failure> {
    let status = connection.status().await?;
    if status.nodes.is_empty() && status.mesh.is_none() && status.hold.is_none() {
        let intent = Intent::EnableMesh { network: Some(network) };
        let plan = connection.execute(CreatePlan::request(&intent).verbatim()).await?;
        let request = RequestId::from_bits(files::random::random_bits());
        connection.execute(SubmitPlan::request(&Submission { request, plan })).await?;
    }
    Ok(())
}

async fn join_own_fleet(
    connection: &Connection,
    coordinator: SocketAddr,
    flags: &InitFlags,
) -> Result<OwnStatus, Failure> {
    let roles = [
        (flags.worker || !flags.edge).then_some(NodeRole::Worker),
        (flags.edge || !flags.worker).then_some(NodeRole::Edge),
    ];
    let grant = Grant {
        roles: roles.into_iter().flatten().collect(),
        group: flags.group.clone(),
        labels: flags.labels.iter().cloned().collect(),
    };
    let text = connection.join_token(grant, OWN_JOIN).await?.token;
    let token = Token::parse(Purpose::Join, &text).map_err(Failure::bad_input)?;
    let flags = JoinFlags {
        coordinator: coordinator.to_string(),
        token: text,
        name: flags.name.clone(),
        address: Some(coordinator.ip()),
        public_address: flags.public_address,
        wait: OWN_JOIN,
        yes: true,
    };
    join::join(&flags, &token).await
}
