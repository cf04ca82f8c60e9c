//! The top level of the command line, in the order of its help, and where each command goes. The
//! doc comments here are that help.

use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use shared::base::ids::FleetName;

use crate::commands::{
    apply, audit, backup, cert, context, daemons, dashboard, diff, events, exec, firewall, freeze,
    group, ha, job, logs, manuals, mesh, node, op, plan, project, proxy, rebalance, resume, schema,
    secret, service, status, token, upgrade, validate, volume, why,
};
use crate::connection::Connection;
use crate::contexts::Choice;
use crate::failure::Failure;
use crate::flags::FileFlags;
use crate::output::Output;
use crate::{dev, host, import, up};

/// Runs services on plain Linux hosts behind HAProxy. Every change is planned first, and no
/// planned change drops a request.
#[derive(Parser)]
#[command(name = "tidewall", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON document, also for an error
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    /// The fleet, by its name in `tidewall context ls` [env: TIDEWALL_CONTEXT]
    #[arg(long, global = true, value_name = "NAME", display_order = 101)]
    context: Option<FleetName>,
    /// The client's settings file [env: TIDEWALL_CONFIG] [default: .tidewall/client.toml, then the
    /// current context's, then that of this host's coordinator]
    #[arg(long, global = true, value_name = "FILE", display_order = 102)]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run a whole fleet on this machine, until Ctrl-C
    Dev(dev::DevFlags),
    /// Make a fleet of hosts that you reach with SSH, or add hosts to one
    Up(up::UpFlags),
    /// Check a fleet file, without a fleet
    Validate(FileFlags),
    /// Write a fleet file from a Compose file, and list what did not carry over
    Import(import::ImportFlags),
    /// Say what a proxy would do between two fleet files, without a fleet
    Diff(diff::DiffFlags),
    /// Show what applying a fleet file would do
    Plan(plan::PlanFlags),
    /// Carry out a fleet file or a saved plan
    Apply(apply::ApplyFlags),
    /// Show services, replicas, nodes and proxies
    Status,
    /// Open the dashboard in a browser, signed in as you, until Ctrl-C
    Dashboard(dashboard::DashboardFlags),
    /// Say why a replica is pending, here or restarting, or what a node or an operation waits for
    Why(why::WhyFlags),
    /// Show what a service's replicas, or a job's runs, have printed
    Logs(logs::LogFlags),
    /// Run a command within a replica, with a terminal if this is one
    Exec(exec::ExecFlags),
    #[command(flatten)]
    Service(service::ServiceCommand),
    /// List projects, or remove one as a whole
    #[command(subcommand)]
    Project(project::ProjectCommand),
    /// Set, list or delete secrets
    #[command(subcommand)]
    Secret(secret::SecretCommand),
    /// Run a job now, or a command with a service's program and environment
    Run(job::RunFlags),
    /// List jobs and their runs, or stop a run
    #[command(subcommand)]
    Job(job::JobCommand),
    /// List nodes, or cordon, drain, recycle, reboot or remove them
    #[command(subcommand)]
    Node(node::NodeCommand),
    /// Look at the groups of nodes
    #[command(subcommand)]
    Group(group::GroupCommand),
    /// Spread replicas evenly again, with the fewest moves
    Rebalance(rebalance::RebalanceFlags),
    /// List volumes, move them to another node, or delete their data
    #[command(subcommand)]
    Volume(volume::VolumeCommand),
    /// Encrypt the traffic between nodes, and look at its tunnels
    #[command(subcommand)]
    Mesh(mesh::MeshCommand),
    /// Keep other hosts of the network from the replicas
    #[command(subcommand)]
    Firewall(firewall::FirewallCommand),
    /// Take every host to a new package of Tidewall, and put it back if one does not return
    Upgrade(upgrade::UpgradeFlags),
    /// Stop all automatic change: fail-over, scaling of groups, recycling and reboots
    Freeze(freeze::FreezeFlags),
    /// Let automatic change go on: after a freeze, a restore or a failed reboot, or under the brake
    Resume(resume::ResumeFlags),
    /// Save the coordinator's state, keys and artifacts in one file, while it runs
    Backup(backup::BackupFlags),
    /// Put a backup in the state folder of a coordinator that is stopped
    Restore(backup::RestoreFlags),
    /// Give the fleet several coordinators, on etcd
    #[command(subcommand)]
    Ha(ha::HaCommand),
    /// List, follow, pause or abort operations
    #[command(subcommand)]
    Op(op::OpCommand),
    /// Show what has happened in the fleet
    Events(events::EventsFlags),
    /// Show who has applied which plan, and who has made or revoked tokens
    Audit(audit::AuditFlags),
    /// Look at the edge proxies, or take one out of service
    #[command(subcommand)]
    Proxy(proxy::ProxyCommand),
    /// List or renew the proxies' certificates; issue or revoke an administrator's
    #[command(subcommand)]
    Cert(cert::CertCommand),
    /// Make, list or revoke tokens
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// List the fleets that you are signed in to, or choose one
    #[command(subcommand)]
    Context(context::ContextCommand),
    /// Make this host the first of a new fleet, and print the command with which others join it
    Init(host::init::InitFlags),
    /// Make this host a node of a fleet
    Join(host::join::JoinFlags),
    /// Give this host's node and coordinator a new address, keeping their identity and data
    Readdress(host::readdress::ReaddressFlags),
    /// Hand this host's replicas over, and take it out of its fleet
    Leave(host::leave::LeaveFlags),
    /// Check this host, and say how to fix what is wrong
    Doctor(host::doctor::DoctorFlags),
    /// Print a script that completes commands in a shell
    Completions { shell: Shell },
    /// Write the man pages
    #[command(hide = true)]
    Manuals { dir: PathBuf },
    /// What tidewall-handover.service runs at shutdown and at boot
    #[command(hide = true)]
    Handover(host::handover::HandoverFlags),
    /// Print the fleet file's JSON Schema, or a daemon's OpenAPI document
    Schema {
        #[arg(value_name = "OF")]
        subject: schema::SchemaSubject,
    },
    /// Run the daemon that plans and directs
    Coordinator(daemons::CoordinatorFlags),
    /// Run the daemon that keeps one node's replicas and proxy
    Agent(daemons::AgentFlags),
}

impl Cli {
    pub fn output(&self) -> Output {
        if self.json { Output::Json } else { Output::Text }
    }

    pub fn run(self) -> Result<(), Failure> {
        let output = self.output();
        if let Command::Agent(flags) = &self.command {
            return daemons::agent(flags);
        }
        let choice = Choice::of(self.config, self.context)?;
        actix::System::new().block_on(dispatch(self.command, &choice, output))
    }
}

async fn dispatch(command: Command, choice: &Choice, output: Output) -> Result<(), Failure> {
    let file = choice.file()?;
    let config = file.as_deref();
    let connect = || Connection::open(config);
    match command {
        Command::Dev(flags) => dev::run(flags, output).await,
        Command::Up(flags) => up::run(flags, choice, Cli::command(), output).await,
        Command::Validate(flags) => validate::run(&flags, output),
        Command::Import(flags) => import::run(flags, output).await,
        Command::Diff(flags) => diff::run(&flags, output),
        Command::Plan(flags) => plan::run(flags, config, output).await,
        Command::Apply(flags) => apply::run(flags, config, output).await,
        Command::Status => status::run(&connect()?, output).await,
        Command::Dashboard(flags) => dashboard::run(connect()?, flags, output).await,
        Command::Why(flags) => why::run(&connect()?, flags, output).await,
        Command::Logs(flags) => logs::run(&connect()?, flags, output).await,
        Command::Exec(flags) => exec::run(&connect()?, flags, output).await,
        Command::Service(command) => service::run(&connect()?, command, output).await,
        Command::Project(command) => project::run(&connect()?, command, output).await,
        Command::Secret(command) => secret::run(&connect()?, command, output).await,
        Command::Run(flags) => job::start_run(&connect()?, flags, output).await,
        Command::Job(command) => job::run(&connect()?, command, output).await,
        Command::Node(command) => node::run(&connect()?, command, output).await,
        Command::Group(command) => group::run(&connect()?, command, output).await,
        Command::Rebalance(flags) => rebalance::run(&connect()?, flags, output).await,
        Command::Volume(command) => volume::run(&connect()?, command, output).await,
        Command::Mesh(command) => mesh::run(&connect()?, command, output).await,
        Command::Firewall(command) => firewall::run(&connect()?, command, output).await,
        Command::Upgrade(flags) => upgrade::run(&connect()?, flags, Cli::command(), output).await,
        Command::Freeze(_) => freeze::run(&connect()?, output).await,
        Command::Resume(flags) => resume::run(&connect()?, flags, output).await,
        Command::Backup(flags) => backup::take(&connect()?, flags, output).await,
        Command::Restore(flags) => backup::restore(flags, output),
        Command::Ha(command) => ha::run(command, config, output).await,
        Command::Op(command) => op::run(&connect()?, command, output).await,
        Command::Events(flags) => events::run(&connect()?, flags, output).await,
        Command::Audit(flags) => audit::run(&connect()?, flags, output).await,
        Command::Proxy(command) => proxy::run(&connect()?, command, output).await,
        Command::Cert(command) => cert::run(&connect()?, command, output).await,
        Command::Token(command) => token::run(&connect()?, command, output).await,
        Command::Context(command) => context::run(command, output),
        Command::Init(flags) => host::init::run(flags, output).await,
        Command::Join(flags) => host::join::run(&flags, output).await,
        Command::Readdress(flags) => host::readdress::run(&flags, output).await,
        Command::Leave(flags) => host::leave::run(&flags, output).await,
        Command::Doctor(flags) => host::doctor::run(&flags, config, output).await,
        Command::Completions { shell } => manuals::completions(Cli::command(), shell, output),
        Command::Manuals { dir } => manuals::write(Cli::command(), &dir, output),
        Command::Handover(flags) => host::handover::run(&flags, output).await,
        Command::Schema { subject } => schema::run(subject, output),
        Command::Coordinator(flags) => daemons::coordinator(flags).await,
        Command::Agent(_) => unreachable!("it is started without a runtime"),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_consistent() {
        super::Cli::command().debug_assert();
    }
}
