//! One conversation with a worker's admin socket.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use shared::haproxy::ADMIN_SOCKET;
use shared::wire::proxy::WorkerId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

const PROMPT: &[u8] = b"\n> ";
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// Commands go out in writes of about this size, so neither side can block on a full buffer.
const BATCH_BYTES: usize = 8 << 10;

/// Well above `show stat` for the largest fleet. Tests, which are not optimised, have less.
pub const MAX_REPLY_BYTES: usize = if cfg!(test) { 1 << 20 } else { 256 << 20 };

/// Whether HAProxy has let a time limit pass. Asking again would only take as long once more.
pub fn is_timeout(error: &anyhow::Error) -> bool {
    error.is::<tokio::time::error::Elapsed>()
}

/// The folder of HAProxy's sockets.
pub struct Sockets(File);

impl Sockets {
    pub fn new(dir: &Path) -> std::io::Result<Self> {
        File::open(dir).map(Self)
    }

    /// By way of /proc, because a socket's path may be only 107 bytes long.
    pub fn path(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd())
    }

    pub async fn connect(&self, name: &str) -> anyhow::Result<UnixStream> {
        let connection = UnixStream::connect(self.path(name)).await;
        connection.with_context(|| format!("cannot connect to HAProxy's {name}"))
    }
}

/// It stays with the worker that it began with, and keeps that worker alive after a reload. So
/// only the tallies keep one from one job to the next.
pub struct Session {
    stream: UnixStream,
    received: Vec<u8>,
    pub worker: WorkerId,
    pub version: String,
}

impl Session {
    pub async fn open(sockets: &Sockets) -> anyhow::Result<Self> {
        let stream = sockets.connect(ADMIN_SOCKET).await?;
        let worker = WorkerId { pid: 0, started: String::new() };
        let mut session = Self { stream, received: Vec::new(), worker, version: String::new() };
        let replies = session.ask_all(&["prompt", "show info float"]).await?;
        let field = |name: &str| {
            let value =
                replies[1].lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
            value.with_context(|| format!("HAProxy's `show info` has no {name}"))
        };
        ensure!(field("Stopping")? == "0", "HAProxy is reloading");
        let started = field("Start_time_sec")?.to_owned();
        session.worker = WorkerId { pid: field("Pid")?.parse()?, started };
        session.version = field("Version")?.to_owned();
        Ok(session)
    }

    pub async fn ask(&mut self, command: &str) -> anyhow::Result<String> {
        Ok(self.ask_all(&[command]).await?.remove(0))
    }

    /// One reply for each command. A command and its payload always go out in one write, because
    /// HAProxy 3.2 and 3.4 spin on a payload that pauses in mid-line.
    pub async fn ask_all(&mut self, commands: &[impl AsRef<str>]) -> anyhow::Result<Vec<String>> {
        let mut replies = Vec::with_capacity(commands.len());
        while replies.len() < commands.len() {
            let (mut batch, mut count) = (String::new(), 0);
            for command in &commands[replies.len()..] {
                if count > 0 && batch.len() + command.as_ref().len() > BATCH_BYTES {
                    break;
                }
                batch.extend([command.as_ref(), "\n"]);
                count += 1;
            }
            let exchange = async {
                self.stream.write_all(batch.as_bytes()).await?;
                for _ in 0..count {
                    replies.push(self.reply().await?);
                }
                anyhow::Ok(())
            };
            tokio::time::timeout(REPLY_TIMEOUT, exchange)
                .await
                .context("HAProxy does not answer")??;
        }
        Ok(replies)
    }

    async fn reply(&mut self) -> anyhow::Result<String> {
        let mut searched = 0;
        loop {
            let found =
                self.received[searched..].windows(PROMPT.len()).position(|bytes| bytes == PROMPT);
            if let Some(end) = found.map(|at| searched + at) {
                // Each line of a payload is answered with a "+ " prompt.
                let reply = String::from_utf8_lossy(&self.received[..end]);
                let reply = reply
                    .trim_start_matches(['+', ' ', '\n'])
                    .trim_end_matches(['\n', ' '])
                    .to_owned();
                self.received.drain(..end + PROMPT.len());
                return Ok(reply);
            }
            searched = self.received.len().saturating_sub(PROMPT.len());
            ensure!(searched < MAX_REPLY_BYTES, "HAProxy's reply is over {MAX_REPLY_BYTES} bytes");
            self.received.reserve(16 << 10);
            if self.stream.read_buf(&mut self.received).await? == 0 {
                bail!("HAProxy closed its socket");
            }
        }
    }

    /// Sends them all, and fails with the first refusal.
    pub async fn run(&mut self, commands: &[SocketCommand]) -> anyhow::Result<()> {
        let replies = self.ask_all(commands).await?;
        let Some((command, reply)) =
            commands.iter().zip(replies).find(|(command, reply)| !command.succeeded(reply))
        else {
            return Ok(());
        };
        // Only the first line: a payload may be a private key.
        let command = command.line.lines().next().unwrap_or_default().to_owned();
        Err(Refused { command, reply: reply.replace('\n', " ") }.into())
    }
}

/// A command, and the text that its reply holds on success. HAProxy has no status codes, so any
/// other reply is a refusal.
pub struct SocketCommand {
    pub line: String,
    /// Empty for a command that succeeds in silence.
    pub success: &'static str,
}

impl SocketCommand {
    pub fn silent(line: String) -> Self {
        Self { line, success: "" }
    }

    pub fn succeeded(&self, reply: &str) -> bool {
        if self.success.is_empty() { reply.is_empty() } else { reply.contains(self.success) }
    }
}

impl AsRef<str> for SocketCommand {
    fn as_ref(&self) -> &str {
        &self.line
    }
}

/// HAProxy answered, and said no.
#[derive(Debug, thiserror::Error)]
#[error("HAProxy refused `{command}`: {reply}")]
pub struct Refused {
    command: String,
    reply: String,
}
