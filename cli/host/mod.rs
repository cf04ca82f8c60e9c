//! The commands that set up, check and retire the host that they run on.

mod coordinator;
mod doctor;
mod handover;
mod init;
mod join;
mod leave;
mod manuals;
mod readdress;
mod settings_file;
mod systemd;

use std::path::Path;

pub use self::coordinator::add as add_coordinator;
use crate::args::HostCommand;
use crate::failure::Failure;
use crate::output::Output;

pub async fn run(
    command: HostCommand,
    config: Option<&Path>,
    output: Output,
) -> Result<(), Failure> {
    match command {
        HostCommand::Init(flags) => init::run(flags, output).await,
        HostCommand::Join(flags) => join::run(&flags, output).await,
        HostCommand::Readdress(flags) => readdress::run(&flags, output).await,
        HostCommand::Leave(flags) => leave::run(&flags, output).await,
        HostCommand::Doctor { settings } => doctor::run(settings.as_deref(), config, output).await,
        HostCommand::Completions { shell } => manuals::completions(shell, output),
        HostCommand::Manuals { dir } => manuals::write(&dir, output),
        HostCommand::Handover(flags) => handover::run(&flags, output).await,
    }
}
