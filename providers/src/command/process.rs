//! Runs a program once, with bounds on what is kept of its output.

use std::io;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use shared::base::text::{joined, printable};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

/// Room for the most instances that a group can have, indented and with the longest ids.
const MAX_OUTPUT_MIB: usize = 16;
const KEPT_ERROR_BYTES: usize = 2048;
const KEPT_ERROR_LINES: usize = 10;
/// What the program leaves running, such as a shared SSH connection, can hold its pipes for ever.
const PIPE_GRACE: Duration = Duration::from_secs(1);

/// A child that leads a process group, and takes the group with it if it is dropped unfinished.
struct GroupLeader(Child);

impl Drop for GroupLeader {
    fn drop(&mut self) {
        // There is no id once the child is reaped, which is when its number could be reused.
        if let Some(pid) = self.0.id().and_then(|pid| i32::try_from(pid).ok()) {
            let _ = killpg(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}

/// Returns the standard output of a run that succeeded.
pub async fn run(program: &str, arguments: &[String], input: &[u8]) -> anyhow::Result<Vec<u8>> {
    let name = printable(program);
    let child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .kill_on_drop(true)
        .spawn();
    let mut leader = GroupLeader(child.with_context(|| format!("cannot run {name}"))?);
    let (Some(mut stdin), Some(stdout), Some(stderr)) =
        (leader.0.stdin.take(), leader.0.stdout.take(), leader.0.stderr.take())
    else {
        bail!("cannot open pipes to {name}");
    };

    let (mut output, mut errors) = (Vec::new(), Vec::new());
    let status = {
        let feed = async move {
            // A program need not read its input. Its exit status says how it fared.
            let _ = stdin.write_all(input).await;
            Ok(())
        };
        let tail = async { Ok(read_tail(stderr, &mut errors).await?) };
        let mut pipes = pin!(async {
            tokio::try_join!(feed, read_bounded(stdout, &mut output, &name), tail).map(drop)
        });
        tokio::select! {
            closed = &mut pipes => {
                closed?;
                leader.0.wait().await?
            }
            status = leader.0.wait() => {
                tokio::time::timeout(PIPE_GRACE, pipes).await.unwrap_or(Ok(()))?;
                status?
            }
        }
    };
    ensure!(status.success(), "{name} failed ({status}){}", last_lines(&errors));
    Ok(output)
}

async fn read_bounded(
    mut pipe: impl AsyncRead + Unpin,
    output: &mut Vec<u8>,
    name: &str,
) -> anyhow::Result<()> {
    while pipe.read_buf(output).await? > 0 {
        ensure!(
            output.len() <= MAX_OUTPUT_MIB << 20,
            "{name} printed more than {MAX_OUTPUT_MIB} MiB"
        );
    }
    Ok(())
}

async fn read_tail(mut pipe: impl AsyncRead + Unpin, tail: &mut Vec<u8>) -> io::Result<()> {
    while pipe.read_buf(tail).await? > 0 {
        tail.drain(..tail.len().saturating_sub(KEPT_ERROR_BYTES));
    }
    Ok(())
}

/// On one line, for events and logs.
fn last_lines(errors: &[u8]) -> String {
    let text = String::from_utf8_lossy(errors);
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    if lines.is_empty() {
        return String::new();
    }
    let last = lines.iter().skip(lines.len().saturating_sub(KEPT_ERROR_LINES));
    format!(": {}", joined(last.map(|line| printable(line)), " | "))
}
