//! The exec shim: a process that runs one command within a replica, and leaves nothing of it behind.
//!
//! It is a process of its own so that it can lead a terminal's session, and can still end the command
//! when the agent has been killed.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, bail};
use nix::sys::signal::Signal;
use shared::wire::exec::Frame;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::signal::unix::{SignalKind, signal};

use super::docker::container::Handle;
use super::exec_channel::{FrameReader, Incoming, Outgoing};
use super::{docker, process};
use crate::keeper::Kept;

/// The hidden command of the `tidewall` binary that runs one.
pub const COMMAND: &str = "exec-shim";

pub fn main(dir: &Path) -> anyhow::Result<()> {
    nix::unistd::setsid()?;
    nix::sys::prctl::set_name(c"tidewall-exec")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let input = Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)?;
        let output = Sender::from_owned_fd(std::io::stdout().as_fd().try_clone_to_owned()?)?;
        let output = Outgoing::new(output);
        let ending = run(dir, FrameReader::new(input), &output).await;
        let frame = ending.map_or_else(|why| Frame::Failed(format!("{why:#}")), Frame::Exited);
        output.send(frame).await;
        Ok(())
    })
}

/// Returns the command's exit status.
async fn run(dir: &Path, mut input: Incoming, output: &Outgoing) -> anyhow::Result<u8> {
    let mut terminated = signal(SignalKind::terminate())?;
    nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?;
    // The terminal sends these to the shim too. Caught, and not ignored, they work in the command.
    for kind in [SignalKind::interrupt(), SignalKind::quit(), SignalKind::hangup()] {
        drop(signal(kind)?);
    }
    let Some(Frame::Begin(request)) = input.next().await else { bail!("no command came") };
    let kept = Kept::find(dir).await.context("the replica is not running")?;
    let interruption = async {
        tokio::select! {
            _ = terminated.recv() => anyhow::anyhow!("the command was ended on its node"),
            () = kept.ended() => anyhow::anyhow!("the replica has stopped, and the command with it"),
        }
    };
    match Handle::in_folder(dir) {
        Some(container) => {
            docker::exec::run(&container, &request, input, output, interruption).await
        }
        None => process::exec::run(dir, &request, input, output, interruption).await,
    }
}
