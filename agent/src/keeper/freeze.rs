//! Holding a replica still. Its keeper does it, and ends it at the deadline whatever else has died.
//!
//! agent: a request, on one line → keeper: `frozen`, or why not → agent: any byte → keeper: `in time`

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use shared::base::units::Period;

use super::tree::Suspended;

const SOCKET_FILE: &str = "freeze.sock";
const FROZEN: &str = "frozen";
const IN_TIME: &str = "in time";
const LATE: &str = "late";
/// For the other side's next line, beyond the freeze itself.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct FreezeRequest {
    limit: Period,
    /// Docker's id of the container whose processes are meant, which are not the keeper's own.
    container: Option<String>,
    /// Those that run commands within the replica.
    shims: Vec<u32>,
}

/// By way of an open folder, since a socket's path may have only 107 bytes.
fn at_socket<T>(dir: &Path, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(dir)?;
    act(format!("/proc/self/fd/{}/{SOCKET_FILE}", dir.as_raw_fd()))
}

pub(super) fn listen(dir: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(dir.join(SOCKET_FILE));
    let listener = at_socket(dir, UnixListener::bind)?;
    fs::set_permissions(dir.join(SOCKET_FILE), fs::Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Serves one freeze, if an agent is waiting.
pub(super) fn serve(listener: &UnixListener) -> io::Result<()> {
    let (mut agent, _) = listener.accept()?;
    agent.set_read_timeout(Some(PATIENCE))?;
    let mut line = String::new();
    BufReader::new(&agent).read_line(&mut line)?;
    let request: FreezeRequest = serde_json::from_str(&line)?;
    let deadline = Instant::now() + request.limit.duration();
    let suspended = match Suspended::all(request.container.as_deref(), &request.shims, deadline) {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => return writeln!(agent, "{LATE}"),
        Err(error) => return writeln!(agent, "{error}"),
        Ok(suspended) => suspended,
    };
    writeln!(agent, "{FROZEN}")?;
    let is_in_time = loop {
        // With no time left, setting it fails.
        let left = deadline.saturating_duration_since(Instant::now());
        match agent.set_read_timeout(Some(left)).and_then(|()| agent.read(&mut [0])) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            read => break read.is_ok_and(|count| count > 0),
        }
    };
    drop(suspended);
    writeln!(agent, "{}", if is_in_time { IN_TIME } else { LATE })
}

#[derive(Debug, thiserror::Error)]
#[error("the freeze ran out")]
pub struct FreezeRanOut;

/// The agent's side. Dropping it ends the freeze. All of it blocks.
pub struct Freeze(BufReader<UnixStream>);

impl Freeze {
    pub fn begin(
        dir: &Path,
        container: Option<String>,
        shims: Vec<u32>,
        limit: Period,
    ) -> anyhow::Result<Self> {
        ensure!(
            dir.join(SOCKET_FILE).exists(),
            "its replica was started by an earlier release, which cannot hold it still; `tidewall restart` it once"
        );
        let mut keeper =
            at_socket(dir, UnixStream::connect).context("its replica is starting or stopping")?;
        // It may be serving another freeze.
        keeper.set_read_timeout(Some(2 * limit.duration() + PATIENCE))?;
        keeper.write_all(
            format!("{}\n", serde_json::to_string(&FreezeRequest { limit, container, shims })?)
                .as_bytes(),
        )?;
        let mut freeze = Self(BufReader::new(keeper));
        freeze.expect(FROZEN).map(|()| freeze)
    }

    /// Fails unless the replica has been still all the time.
    pub fn end(mut self) -> anyhow::Result<()> {
        // A keeper that has ended it has also closed the socket, after its last line.
        let _ = self.0.get_mut().write_all(b"\n");
        self.expect(IN_TIME)
    }

    fn expect(&mut self, word: &str) -> anyhow::Result<()> {
        let mut line = String::new();
        let _ = self.0.read_line(&mut line);
        match line.trim() {
            line if line == word => Ok(()),
            LATE => Err(FreezeRanOut.into()),
            "" => anyhow::bail!("its replica stopped meanwhile"),
            why => anyhow::bail!("its replica cannot be held still: {why}"),
        }
    }
}
