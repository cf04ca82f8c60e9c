//! HAProxy's master socket: the list of workers, and reloads.

use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use super::session::{MAX_REPLY_BYTES, REPLY_TIMEOUT, Sockets};

pub const MASTER_SOCKET: &str = "master.sock";
pub const RELOAD_TIMEOUT: Duration = Duration::from_secs(60);
const LIST_PATIENCE: Duration = Duration::from_millis(500);

pub async fn ask(sockets: &Sockets, command: &str, limit: Duration) -> anyhow::Result<String> {
    let exchange = async {
        let mut stream = sockets.connect(MASTER_SOCKET).await?;
        stream.write_all(format!("{command}\n").as_bytes()).await?;
        stream.shutdown().await?;
        let mut reply = Vec::new();
        stream.take(MAX_REPLY_BYTES as u64).read_to_end(&mut reply).await?;
        ensure!(reply.len() < MAX_REPLY_BYTES, "HAProxy's reply is over {MAX_REPLY_BYTES} bytes");
        Ok(String::from_utf8_lossy(&reply).into_owned())
    };
    timeout(limit, exchange).await.context("HAProxy's master does not answer")?
}

#[derive(Debug, PartialEq, Eq)]
pub struct Processes {
    reloads: u64,
    last_reload_failed: bool,
    /// Newest first, by the reloads that each has lived through. The headings are no guide: after a
    /// failed reload, 3.2 and later list the live worker as old.
    pub workers: Vec<u32>,
}

impl Processes {
    /// The master is deaf for a moment whenever it executes itself afresh, which on 2.6 is twice
    /// for each reload.
    pub async fn list(sockets: &Sockets) -> anyhow::Result<Self> {
        let patience = Instant::now() + LIST_PATIENCE;
        loop {
            let listing = ask(sockets, "show proc", REPLY_TIMEOUT).await;
            match listing
                .and_then(|text| Self::parse(&text).context("HAProxy's master is reloading"))
            {
                Err(_) if Instant::now() < patience => sleep(Duration::from_millis(2)).await,
                listed => return listed,
            }
        }
    }

    pub(super) fn parse(listing: &str) -> Option<Self> {
        let rows: Vec<Vec<_>> =
            listing.lines().map(|line| line.split_whitespace().collect()).collect();
        let of_kind = |kind: &'static str| rows.iter().filter(move |row| row.get(1) == Some(&kind));
        let master = of_kind("master").next()?;
        let worker =
            |row: &Vec<&str>| Some((row.get(2)?.parse::<u64>().ok()?, row[0].parse().ok()?));
        let mut workers: Vec<_> = of_kind("worker").filter_map(worker).collect();
        workers.sort();
        Some(Self {
            reloads: master.get(2)?.parse().ok()?,
            last_reload_failed: *master.get(4)? != "0]",
            workers: workers.into_iter().map(|(_, pid)| pid).collect(),
        })
    }
}

/// Returns once the master has tried. Only its count of reloads tells that on every version.
pub async fn reload(sockets: &Sockets) -> anyhow::Result<()> {
    let before = Processes::list(sockets).await?.reloads;
    let deadline = Instant::now() + RELOAD_TIMEOUT;
    // The master executes itself afresh, which may cut this connection.
    let _ = ask(sockets, "reload", RELOAD_TIMEOUT).await;
    loop {
        if let Some(after) =
            Processes::list(sockets).await.ok().filter(|after| after.reloads > before)
        {
            ensure!(!after.last_reload_failed, "the reload failed");
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "the reload did not finish");
        sleep(Duration::from_millis(2)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::Processes;

    #[test]
    fn the_newest_worker_comes_first_under_any_heading() {
        let listing = "#<PID> <type> <reloads> <uptime> <version>\n\
                       10 master 3 [failed: 1] 0d00h00m09s 3.4.7\n# workers\n# old workers\n\
                       50 worker 2 0d00h00m09s 3.4.7\n40 worker 1 0d00h00m02s 3.4.7\n";
        let expected = Processes { reloads: 3, last_reload_failed: true, workers: vec![40, 50] };
        assert_eq!(Processes::parse(listing), Some(expected));
        assert_eq!(Processes::parse(""), None);
    }
}
