//! `tidewall coordinator` and `tidewall agent`. Their settings are the defaults, then a file, the
//! environment and flags.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use clap::Args;
use config::{Config, Environment, File, FileFormat};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::failure::Failure;

/// Each flag overrides the setting of the same name.
#[derive(Args, Serialize)]
pub struct CoordinatorFlags {
    /// A TOML file of settings. TIDEWALL_COORDINATOR_* variables override it, and flags those
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    settings: Option<PathBuf>,
    /// [default: /var/lib/tidewall/coordinator]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The fleet address to listen on [default: 127.0.0.1]
    #[arg(long)]
    address: Option<IpAddr>,
    /// [default: 7400]
    #[arg(long)]
    port: Option<u16>,
    /// Its name among several coordinators [default: the host's]
    #[arg(long)]
    name: Option<String>,
}

/// Each flag overrides the setting of the same name.
#[derive(Args, Serialize)]
pub struct AgentFlags {
    /// A TOML file of settings. TIDEWALL_AGENT_* variables override it, and flags those
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    settings: Option<PathBuf>,
    /// [default: /var/lib/tidewall/agent]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The coordinator, as HOST or HOST:PORT
    #[arg(long, value_name = "HOST")]
    coordinator: Option<String>,
    /// A join token; needed only the first time
    #[arg(long)]
    token: Option<String>,
    /// The node's name [default: the host's]
    #[arg(long)]
    name: Option<String>,
    /// The fleet address, on which the agent and its replicas listen [default: the one from which
    /// it reaches the coordinator]
    #[arg(long)]
    address: Option<IpAddr>,
    /// Where other nodes reach this host, if it does not have that address itself
    #[arg(long, value_name = "ADDRESS")]
    public_address: Option<IpAddr>,
    /// [default: 7401]
    #[arg(long)]
    port: Option<u16>,
    /// The ports for replicas [default: 20000-29999]
    #[arg(long, value_name = "FIRST-LAST")]
    replica_ports: Option<String>,
    /// The CPUs that replicas may reserve [default: all]
    #[arg(long)]
    cpu: Option<String>,
    /// The memory that replicas may reserve [default: all]
    #[arg(long)]
    memory: Option<String>,
    /// The HAProxy program, for an edge node [default: haproxy]
    #[arg(long, value_name = "PATH")]
    haproxy: Option<PathBuf>,
    /// Where this node's proxy listens, instead of the fleet's `[proxy] http`
    #[arg(long, value_name = "ADDRESS")]
    http: Option<String>,
}

pub async fn coordinator(flags: CoordinatorFlags) -> Result<(), Failure> {
    let settings = settings(flags.settings.as_deref(), "TIDEWALL_COORDINATOR", &flags)?;
    prepare_process();
    Ok(coordinator::run(settings).await?)
}

/// Has runtimes of its own: workloads can be stopped only once the actors that restart them are gone.
pub fn agent(flags: &AgentFlags) -> Result<(), Failure> {
    let settings: agent::Settings = settings(flags.settings.as_deref(), "TIDEWALL_AGENT", flags)?;
    prepare_process();
    let dir = settings.state_dir.clone();
    let is_installed = settings.keepers == agent::keeper::Keepers::Units;
    let exit = actix::System::new().block_on(agent::run(settings)).map_err(|error| {
        // Its unit starts it again after any other status.
        if is_installed && agent::was_removed(&dir) {
            Failure::bad_input("this node was removed from its fleet; run `tidewall leave`")
        } else {
            error.into()
        }
    })?;
    if exit == agent::Exit::StopWorkloads {
        actix::System::new().block_on(agent::stop_workloads(&dir));
    }
    Ok(())
}

fn settings<T: DeserializeOwned>(
    file: Option<&Path>,
    prefix: &str,
    flags: &impl Serialize,
) -> Result<T, Failure> {
    let layer = || -> anyhow::Result<T> {
        let mut layers = Config::builder();
        if let Some(file) = file {
            layers = layers.add_source(File::from(file).format(FileFormat::Toml));
        }
        layers = layers.add_source(Environment::with_prefix(prefix));
        for (key, value) in serde_json::to_value(flags)?.as_object().into_iter().flatten() {
            layers = match value {
                Value::Null => layers,
                Value::String(text) => layers.set_override(key, text.as_str())?,
                other => layers.set_override(key, other.to_string())?,
            };
        }
        Ok(layers.build()?.try_deserialize()?)
    };
    layer().map_err(|error| Failure::bad_input(format_args!("bad settings: {error}")))
}

fn prepare_process() {
    // Started by `dev` through /proc/self/exe, it would be listed as "exe".
    let _ = nix::sys::prctl::set_name(c"tidewall");

    crate::logging::start();

    // Each replica and each node takes descriptors, and the usual soft limit is 1,024.
    use nix::sys::resource::Resource::RLIMIT_NOFILE;
    use nix::sys::resource::{getrlimit, setrlimit};
    if let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE) {
        let _ = setrlimit(RLIMIT_NOFILE, soft.max(hard.min(65_536)), hard);
    }

    // A panic would end only its actor, and leave a daemon that looks alive.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}
