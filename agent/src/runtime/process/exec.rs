//! A command beside a replica that is a process: with its user, its folder and its environment.

use std::fs::OpenOptions;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::{Mode, umask};
use rustix::process::{WaitOptions, ioctl_tiocsctty, wait};
use rustix::termios::{Winsize, tcsetwinsize};
use shared::base::text::quoted;
use shared::wire::exec::{ExecRequest, Frame, Window};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{self, Receiver, Sender};
use tokio::signal::unix::{SignalKind, signal};

use crate::keeper::{self, Launch};
use crate::runtime::exec_channel::{END_OF_TEXT, Incoming, Outgoing, end_all};

/// The shim's ends of the command's input and output.
struct Ends {
    input: Sender,
    stdout: Receiver,
    /// A terminal has none of its own.
    stderr: Option<Receiver>,
}

fn resize(terminal: impl AsFd, Window { rows, columns }: Window) {
    let _ = tcsetwinsize(
        terminal,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}

fn on_terminal(command: &mut Command, window: Window, launch: &Launch) -> anyhow::Result<Ends> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    let master = posix_openpt(flags)?;
    grantpt(&master).and_then(|()| unlockpt(&master))?;
    let path = ptsname_r(&master)?;
    let mut options = OpenOptions::new();
    let device = options.read(true).write(true).custom_flags(OFlag::O_NOCTTY.bits()).open(&path)?;
    if let Some(account) = &launch.account {
        account.give(path.as_ref())?;
    }
    ioctl_tiocsctty(&device)?;
    resize(&master, window);
    command.stdin(device.try_clone()?).stdout(device.try_clone()?).stderr(device);
    let master = OwnedFd::from(master);
    Ok(Ends {
        input: Sender::from_owned_fd_unchecked(master.try_clone()?)?,
        stdout: Receiver::from_owned_fd_unchecked(master)?,
        stderr: None,
    })
}

fn on_pipes(command: &mut Command) -> anyhow::Result<Ends> {
    let ((input, its_input), (its_stdout, stdout), (its_stderr, stderr)) =
        (pipe::pipe()?, pipe::pipe()?, pipe::pipe()?);
    command.stdin(Stdio::from(its_input.into_blocking_fd()?));
    command.stdout(its_stdout.into_blocking_fd()?).stderr(its_stderr.into_blocking_fd()?);
    Ok(Ends { input, stdout, stderr: Some(stderr) })
}

/// Returns when the agent has gone. Input that the command does not take is dropped.
async fn feed(mut frames: Incoming, input: Sender, is_terminal: bool) {
    let mut input = Some(input);
    while let Some(frame) = frames.next().await {
        let Some(open) = &mut input else { continue };
        match frame {
            Frame::Input(bytes) => drop(open.write_all(&bytes).await),
            Frame::EndOfInput if is_terminal => drop(open.write_all(END_OF_TEXT).await),
            Frame::EndOfInput => input = None,
            Frame::Resize(window) => resize(open, window),
            Frame::Begin(_)
            | Frame::Stdout(_)
            | Frame::Stderr(_)
            | Frame::Exited(_)
            | Frame::Failed(_)
            | Frame::Beat => {}
        }
    }
}

/// Also reaps the orphans that come to the shim meanwhile.
async fn exit_status(program: u32, mut deaths: tokio::signal::unix::Signal) -> u8 {
    loop {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid.as_raw_pid() as u32 == program {
                let killed = status.terminating_signal().map(|signal| 128 + signal);
                return killed.or(status.exit_status()).unwrap_or(1) as u8;
            }
        }
        deaths.recv().await;
    }
}

pub async fn run(
    dir: &Path,
    request: &ExecRequest,
    input: Incoming,
    output: &Outgoing,
    interruption: impl Future<Output = anyhow::Error>,
) -> anyhow::Result<u8> {
    let launch = Launch::in_folder(dir)?;
    nix::sys::prctl::set_child_subreaper(true)?;
    if launch.unit.is_some() {
        // As in a replica's unit, and not as in the agent's.
        umask(Mode::from_bits_truncate(0o022));
        let _ = std::fs::write("/proc/self/oom_score_adj", "0");
    }
    let deaths = signal(SignalKind::child())?;
    let (program, arguments) = (&request.command[0], &request.command[1..]);
    let mut command = launch.command_for(program);
    let ends = match &request.terminal {
        Some(terminal) => {
            on_terminal(command.env("TERM", &terminal.kind), terminal.window, &launch)?
        }
        None => on_pipes(&mut command)?,
    };
    let pid = match keeper::beside(dir, launch.unit.is_some(), || command.args(arguments).spawn()) {
        Ok(child) => child.id(),
        Err(error) => {
            let line_end = if request.terminal.is_some() { "\r\n" } else { "\n" };
            let message = format!("cannot run {}: {error}{line_end}", quoted(program));
            output.send(Frame::Stderr(message.into())).await;
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    // It holds the command's ends, which would keep the output from ever ending.
    drop(command);

    let end_tree = || end_all(keeper::signal_descendants);
    let to_its_end = async {
        let stderr = async {
            let Some(stderr) = ends.stderr else { return };
            output.pass_on(stderr, Frame::Stderr).await;
        };
        let status = async {
            let status = exit_status(pid, deaths).await;
            end_tree().await;
            status
        };
        tokio::join!(status, output.pass_on(ends.stdout, Frame::Stdout), stderr).0
    };
    let why = tokio::select! {
        status = to_its_end => return Ok(status),
        () = feed(input, ends.input, request.terminal.is_some()) => anyhow::anyhow!("its input broke off"),
        why = interruption => why,
    };
    end_tree().await;
    Err(why)
}
