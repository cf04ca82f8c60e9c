//! `tidewall join`: gets the host an identity, starts its agent, and waits until the fleet reaches it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent::JoinedNode;
use clap::Args;
use files::disk::{self, Survives};
use serde_json::json;
use shared::api::absence::OwnStatus;
use shared::api::status::NodeState;
use shared::base::ids::NodeName;
use shared::base::text::{joined, printable};
use shared::base::units::Period;
use shared::wire::ProblemCode;
use shared::wire::node::ANOTHER_FLEET;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use transport::pki::token::{Purpose, Token};

use super::node_client::own_status;
use super::settings_file::{self, SettingsFile};
use super::systemd;
use crate::failure::Failure;
use crate::output::{Output, complain};

/// WireGuard tries a handshake every 5 s.
const TUNNEL_PATIENCE: Duration = Duration::from_secs(12);

#[derive(Args)]
pub struct JoinFlags {
    /// The coordinator, as HOST or HOST:PORT
    pub coordinator: String,
    /// A join token. Other users of the host can see a flag, but not the variable
    #[arg(long, env = "TIDEWALL_JOIN_TOKEN", hide_env_values = true)]
    pub token: String,
    /// The node's name [default: the host's]
    #[arg(long)]
    pub name: Option<NodeName>,
    /// The fleet address [default: the one from which it reaches the coordinator]
    #[arg(long)]
    pub address: Option<IpAddr>,
    /// Where other nodes reach this host, if it does not have that address itself
    #[arg(long, value_name = "ADDRESS")]
    pub public_address: Option<IpAddr>,
    /// How long to wait for the coordinator
    #[arg(long, value_name = "TIME", default_value = "5m")]
    pub wait: Period,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    pub yes: bool,
}

pub async fn run(flags: &JoinFlags, output: Output) -> Result<(), Failure> {
    let token = Token::parse(Purpose::Join, &flags.token).map_err(Failure::bad_input)?;
    let _host = systemd::take_host("join")?;
    let status = join(flags, &token).await?;
    output.say(summary(&status));
    if status.mesh.is_some() {
        await_tunnels(output).await?;
    }
    output.document(&json!({ "node": status.name, "roles": status.roles, "state": status.state }));
    Ok(())
}

/// One that is missing is no failure, since the other node may be down.
async fn await_tunnels(output: Output) -> Result<(), Failure> {
    let (settings, began) = (SettingsFile::of_agent(None)?, Instant::now());
    while let Ok(OwnStatus { mesh: Some(mesh), .. }) = own_status(&settings).await {
        if mesh.unreached.is_empty() {
            break;
        } else if began.elapsed() > TUNNEL_PATIENCE {
            let (others, port) = (joined(&mesh.unreached, ", "), settings.port);
            output.say(format_args!(
                "warning: it has no tunnel to {others}. Unless they are down, open UDP port {port} between the nodes."
            ));
            break;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub fn summary(OwnStatus { name, roles, state, .. }: &OwnStatus) -> String {
    format!("This host is the node {name} ({}), and is {state}.", joined(roles, ", "))
}

/// Until the coordinator has accepted the host, nothing on it is changed.
pub async fn join(flags: &JoinFlags, token: &Token) -> Result<OwnStatus, Failure> {
    let deadline = Instant::now() + flags.wait.duration();
    let (file, settings) = settings_for(flags, token)?;
    let member = JoinedNode::load(&settings)?;
    if let Some(member) = &member {
        check_same_node(member, flags)?;
    }
    let coordinator = settings.coordinator_address()?;
    wait_for(flags.wait, deadline, async || {
        let connected = timeout(Duration::from_secs(5), TcpStream::connect(&coordinator)).await;
        let connected = connected.unwrap_or_else(|elapsed| Err(elapsed.into()));
        connected.map(drop).map_err(|error| format!("the coordinator at {coordinator} ({error})"))
    })
    .await?;

    if let Some(member) = &member {
        check_same_fleet(member, &settings, token).await?;
    }

    let mut env_file = None;
    if member.is_none() {
        let gave_up = |_| {
            Failure::new("timed_out", format_args!("{coordinator} did not answer as a coordinator"))
        };
        let deadline = deadline.max(Instant::now() + Duration::from_secs(10));
        timeout_at(deadline, JoinedNode::join(&settings)).await.map_err(gave_up)??;
    } else {
        match own_status(&settings).await {
            Ok(OwnStatus { name, .. })
                if flags.name.as_ref().is_some_and(|given| *given != name) =>
            {
                return Err(conflict(format_args!("has joined under the name {name}")));
            }
            Ok(_) => {}
            Err(problem) if problem.code == ProblemCode::Removed => return Err(removed()),
            // Its certificate may have expired, or be of an old CA. With a token, it gets a new one.
            Err(_) => env_file = Some(AgentEnvFile::write(Some(token), None)?),
        }
    }
    systemd::bring_up(systemd::AGENT, file.save()? || env_file.is_some())?;
    systemd::bring_up(systemd::HANDOVER, false)?;

    await_contact(&settings, flags.wait, deadline).await
}

/// Until the coordinator and the agent reach each other.
pub async fn await_contact(
    settings: &agent::Settings,
    limit: Period,
    deadline: Instant,
) -> Result<OwnStatus, Failure> {
    wait_for(limit, deadline.max(Instant::now() + Duration::from_secs(10)), async || {
        let status = own_status(settings).await;
        let status =
            status.map_err(|problem| format!("the coordinator to accept it ({problem})"))?;
        match (&status.problem, status.state) {
            (Some(problem), _) if status.mesh.is_some() => Err(format!(
                "the fleet to reach TCP and UDP port {} here ({problem})",
                settings.port
            )),
            (Some(problem), _) => {
                Err(format!("the coordinator to reach port {} here ({problem})", settings.port))
            }
            (None, NodeState::Joining | NodeState::Lost) => Err("the coordinator to call".into()),
            (None, _) => Ok(status),
        }
    })
    .await
}

fn settings_for(
    flags: &JoinFlags,
    token: &Token,
) -> Result<(SettingsFile, agent::Settings), Failure> {
    let plain = |c: char| c.is_ascii_alphanumeric() || ".-_:[]".contains(c);
    if !(1..=260).contains(&flags.coordinator.len()) || !flags.coordinator.chars().all(plain) {
        return Err(Failure::bad_input("give the coordinator as HOST or HOST:PORT"));
    }
    let mut file = SettingsFile::open(settings_file::AGENT)?;
    file.set("coordinator", flags.coordinator.as_str());
    if let Some(name) = &flags.name {
        file.set("name", name.as_str());
    }
    if let Some(address) = flags.address {
        file.set("address", address.to_string());
    }
    if let Some(address) = flags.public_address {
        file.set("public_address", address.to_string());
    }
    if file.get("reboot").is_none() {
        file.set("reboot", vec!["systemctl", "reboot"]);
    }
    let settings: agent::Settings = file.parse()?;
    if settings.state_dir != agent::Settings::default().state_dir {
        return Err(Failure::bad_input(format_args!(
            "{} sets `state_dir`, which the units fix. Mount a disk at /var/lib/tidewall instead",
            settings_file::AGENT
        )));
    }
    Ok((file, agent::Settings { token: Some(token.to_string()), ..settings }))
}

fn conflict(what: impl std::fmt::Display) -> Failure {
    Failure::new(
        "conflict",
        format_args!("this host {what}. To join anew, first run `tidewall leave`"),
    )
}

fn removed() -> Failure {
    conflict("was removed from its fleet")
}

/// A token of another CA is this fleet's only if its coordinator says so.
async fn check_same_fleet(
    member: &JoinedNode,
    settings: &agent::Settings,
    token: &Token,
) -> Result<(), Failure> {
    if transport::pki::tls::fingerprint(&member.credential.ca)? == token.ca {
        return Ok(());
    }
    match member.check_rejoining(settings).await {
        Ok(()) => Ok(()),
        Err(problem) if problem.code == ProblemCode::Removed => Err(removed()),
        Err(problem) if problem.detail == ANOTHER_FLEET => Err(conflict("is in another fleet")),
        Err(problem) if problem.code == ProblemCode::Unauthenticated => Err(conflict(
            format_args!("is in another fleet, or the token does not work ({problem})"),
        )),
        Err(problem) => {
            Err(Failure::new("conflict", format_args!("this host cannot rejoin: {problem}")))
        }
    }
}

fn check_same_node(member: &JoinedNode, flags: &JoinFlags) -> Result<(), Failure> {
    let address = member.address.ip();
    if member.is_removed {
        Err(removed())
    } else if flags.address.is_some_and(|given| given != address) {
        Err(Failure::new(
            "conflict",
            format_args!(
                "this host has joined with the address {address}; `tidewall readdress` changes that"
            ),
        ))
    } else {
        Ok(())
    }
}

/// The probe's error says what it waits for.
async fn wait_for<T>(
    limit: Period,
    deadline: Instant,
    probe: impl AsyncFn() -> Result<T, String>,
) -> Result<T, Failure> {
    let (began, mut has_told) = (Instant::now(), false);
    loop {
        let wait = match probe().await {
            Ok(value) => return Ok(value),
            Err(wait) => wait,
        };
        if Instant::now() >= deadline {
            let message = format_args!("gave up after {limit} of waiting for {wait}");
            return Err(Failure::new("timed_out", message));
        }
        if began.elapsed() > Duration::from_secs(2) && !std::mem::replace(&mut has_told, true) {
            complain(format_args!("Waiting for {}", printable(&wait)));
        }
        crate::connection::pause(began.into_std(), Duration::from_secs(2)).await;
    }
}

/// The agent's unit reads it at each start, for as long as it exists.
pub struct AgentEnvFile(PathBuf);

impl AgentEnvFile {
    pub fn write(token: Option<&Token>, moved_from: Option<IpAddr>) -> Result<Self, Failure> {
        if token.is_some_and(|it| !it.secret.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            return Err(Failure::bad_input("the token is damaged"));
        }
        let path = Path::new(systemd::RUNTIME_DIR).join("join.env");
        let token = token.map(|it| format!("TIDEWALL_AGENT_TOKEN={it}\n"));
        let lines: String = token
            .into_iter()
            .chain(moved_from.map(|it| format!("TIDEWALL_AGENT_MOVED_FROM={it}\n")))
            .collect();
        disk::replace(&path, lines.as_bytes(), Survives::Crash)?;
        Ok(Self(path))
    }
}

impl Drop for AgentEnvFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
