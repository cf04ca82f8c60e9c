//! The `tidewall` binary: both daemons, a local fleet, and the commands that talk to a fleet.

mod administrators;
mod args;
mod artifact;
mod backup;
mod cert;
mod change;
mod connection;
mod daemons;
mod dashboard;
mod dev;
mod exec;
mod explain;
mod failure;
mod follow;
mod ha;
mod hand_back;
mod hold;
mod host;
mod image;
mod import;
mod input;
mod issue;
mod job;
mod logging;
mod logs;
mod look;
mod node;
mod op;
mod output;
mod proxy;
mod release;
mod renewal;
mod schema;
mod secret;
mod show;
mod token;

use std::process::ExitCode;

use agent::{container_shim, exec_shim, rsync_shim};
use args::{Cli, Command, GroupCommand, ProxyCommand, VolumeCommand, WorkloadCommand};
use change::Request;
use clap::Parser;
use connection::Connection;
use failure::Failure;
use output::Output;
use shared::api::plan::Intent;
use shared::base::ids::Revision;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    // There is one keeper for each replica, so these skip all that the other commands set up.
    if let [_, command, dir] = &arguments[..] {
        let ended = match command.to_str() {
            Some(agent::keeper::COMMAND) => Some(agent::keeper::main(dir.as_ref())),
            Some(container_shim::COMMAND) => Some(container_shim::main(dir.as_ref())),
            Some(exec_shim::COMMAND) => Some(exec_shim::main(dir.as_ref())),
            _ => None,
        };
        if let Some(ended) = ended {
            return finish(Output::Text, ended.map_err(Failure::from));
        }
    }
    if arguments.get(1).is_some_and(|it| it == rsync_shim::COMMAND) {
        return finish(Output::Text, rsync_shim::main(&arguments).map_err(Failure::from));
    }
    run_command(&arguments)
}

/// Inlined, its large frame would be part of every keeper's stack.
#[inline(never)]
fn run_command(arguments: &[std::ffi::OsString]) -> ExitCode {
    match Cli::try_parse_from(arguments) {
        Ok(cli) => {
            let output = if cli.json { Output::Json } else { Output::Text };
            match &cli.command {
                Command::Agent(flags) => finish(output, daemons::agent(flags)),
                _ => finish(output, actix::System::new().block_on(run(cli, output))),
            }
        }
        Err(error)
            if error.use_stderr() && arguments.iter().any(|argument| argument == "--json") =>
        {
            finish(
                Output::Json,
                Err(Failure::bad_input(error.to_string().trim_start_matches("error: ").trim())),
            )
        }
        Err(error) => error.exit(),
    }
}

fn finish(output: Output, result: Result<(), Failure>) -> ExitCode {
    result.map_or_else(|failure| failure.report(output), |()| ExitCode::SUCCESS)
}

async fn run(cli: Cli, output: Output) -> Result<(), Failure> {
    let connect = || Connection::open(cli.config.as_deref());
    let (request, flags) = match cli.command {
        Command::Coordinator(flags) => return daemons::coordinator(flags).await,
        Command::Agent(_) => unreachable!("it is started without a runtime"),
        Command::Dev(flags) => return dev::run(flags, output).await,
        Command::Host(command) => return host::run(command, cli.config.as_deref(), output).await,
        Command::Ha(command) => return ha::run(command, cli.config.as_deref(), output).await,
        Command::Validate(file) => return input::validate(&file, output),
        Command::Import(flags) => return import::run(flags, output).await,
        Command::Workload(command) => match command {
            WorkloadCommand::Promote { service, no_wait, .. } => {
                return release::promote(&connect()?, service, no_wait, output).await;
            }
            WorkloadCommand::History { service } => {
                return release::history(&connect()?, service, output).await;
            }
            WorkloadCommand::Rollback { service, to, flags } => {
                (Intent::Rollback { service, to: to.map(Revision) }.into(), flags)
            }
            WorkloadCommand::Secret(command) => {
                return secret::run(&connect()?, command, output).await;
            }
            WorkloadCommand::Run(flags) => return job::begin(&connect()?, flags, output).await,
            WorkloadCommand::Job(command) => return job::run(&connect()?, command, output).await,
        },
        Command::Status => return look::status(&connect()?, output).await,
        Command::Dashboard(flags) => return dashboard::run(connect()?, flags, output).await,
        Command::Logs(flags) => return logs::run(&connect()?, flags, output).await,
        Command::Exec(flags) => return exec::run(&connect()?, flags, output).await,
        Command::Token(command) => return token::run(&connect()?, command, output).await,
        Command::Cert(command) => return cert::run(&connect()?, command, output).await,
        Command::Op(command) => return op::run(&connect()?, command, output).await,
        Command::Events { tail } => return look::events(&connect()?, tail, output).await,
        Command::Audit { tail } => return look::audit(&connect()?, tail, output).await,
        Command::Diff(flags) => return proxy::offline_diff(&flags, output),
        Command::Proxy(command) => match command {
            ProxyCommand::Ls => return proxy::list(&connect()?, output).await,
            ProxyCommand::Config { proxy, file } => {
                return proxy::config(&connect()?, proxy, file, output).await;
            }
            ProxyCommand::Diff { proxy } => {
                return proxy::live_diff(&connect()?, proxy, output).await;
            }
            ProxyCommand::Drain { proxy, flags } => (Intent::DrainProxy { proxy }.into(), flags),
            ProxyCommand::Return { proxy, flags } => (Intent::ReturnProxy { proxy }.into(), flags),
            ProxyCommand::Upgrade { flags } => (Intent::UpgradeProxies.into(), flags),
        },
        Command::Why { name } => return explain::why(&connect()?, name, output).await,
        Command::Freeze { .. } => return op::freeze(&connect()?, output).await,
        Command::Resume(flags) => return hold::resume(&connect()?, flags, output).await,
        Command::Backup(flags) => return backup::take(&connect()?, flags, output).await,
        Command::Restore(flags) => return backup::restore(flags, output),
        Command::Schema { subject } => {
            schema::run(subject, output);
            return Ok(());
        }
        Command::Node(args::NodeCommand::Resume(flags)) => {
            return hand_back::run(&connect()?, flags, output).await;
        }
        Command::Node(command) => match node::change(command) {
            Some((intent, flags)) => (intent.into(), flags),
            None => return node::list(&connect()?, output).await,
        },
        Command::Group(GroupCommand::Ls) => return node::list_groups(&connect()?, output).await,
        Command::Rebalance { max_moves, flags } => (Intent::Rebalance { max_moves }.into(), flags),
        Command::Volume(VolumeCommand::Ls) => return look::volumes(&connect()?, output).await,
        Command::Volume(VolumeCommand::Migrate { slot: (service, slot), to, flags }) => {
            (Intent::Migrate { service, slot, to }.into(), flags)
        }
        Command::Volume(VolumeCommand::Attach { volume, to, from, flags }) => {
            (Intent::AttachVolume { volume, to, from }.into(), flags)
        }
        Command::Firewall(args::FirewallCommand::Enable { flags }) => {
            (Intent::EnableFirewall.into(), flags)
        }
        Command::Volume(VolumeCommand::Rename { from, to, flags }) => {
            (Intent::RenameVolume { from, to }.into(), flags)
        }
        Command::Volume(VolumeCommand::Purge { volumes, flags }) => {
            (Intent::PurgeVolumes { volumes }.into(), flags)
        }
        Command::Plan { lose, .. } if !lose.is_empty() => {
            return explain::loss(&connect()?, lose, output).await;
        }
        Command::Plan { file, prune, start_empty, out, .. } => {
            let flags = args::ChangeFlags { dry_run: true, out, ..Default::default() };
            (Request::from_file(&file, prune, start_empty)?, flags)
        }
        Command::Apply { file, prune, start_empty, flags } => {
            (Request::from_file(&file, prune, start_empty)?, flags)
        }
        Command::Scale { service, count, flags } => {
            (Intent::Scale { service, count }.into(), flags)
        }
        Command::Restart { service, flags } => (Intent::Restart { service }.into(), flags),
        Command::Rm { service, flags } => (Intent::Remove { service }.into(), flags),
    };
    change::run(&connect()?, request, &flags, output).await
}
