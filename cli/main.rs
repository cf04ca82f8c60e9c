//! The `tidewall` binary: both daemons, a local fleet, and the commands that talk to a fleet.

mod change;
mod command_line;
mod commands;
mod connection;
mod contexts;
mod dev;
mod dev_dir;
mod failure;
mod flags;
mod follow;
mod host;
mod import;
mod input;
mod logging;
mod output;
mod package;
mod prompt;
mod ssh;
mod up;
mod upload;

use std::process::ExitCode;

use agent::{container_shim, exec_shim, rsync_shim};
use clap::Parser;
use command_line::Cli;
use failure::Failure;
use output::Output;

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
        Ok(cli) => finish(cli.output(), cli.run()),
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
