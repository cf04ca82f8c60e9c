//! One client that writes numbers, one after the other, and reads back which of them the replica has.
//!
//! Most are lines of a ledger, and some are files of their own, which a borrower of the volume writes. A
//! copy that is not of one instant has a line without an earlier file, or the other way round.

use std::collections::BTreeSet;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use kit::http::Connection;
use shared::base::units::Timestamp;

use crate::site::{EDGES, Site};
use crate::traffic::PROXY;

pub const LEDGER_FILE: &str = "ledger";
const PAUSE: Duration = Duration::from_millis(20);
const WRITES_PER_FILE: usize = 4;

/// One that was acknowledged. The others may or may not have been made, so nothing is asked of them.
#[derive(Debug, Clone, Copy)]
pub struct Write {
    pub number: usize,
    pub sent_at: Timestamp,
    pub answered_at: Timestamp,
    /// The replica's, which it tells only for a line.
    pub pid: Option<u32>,
}

/// No write is under way while it is taken, and the last one is a line.
pub struct Reading {
    /// Those since the last reading.
    pub writes: Vec<Write>,
    pub numbers: BTreeSet<usize>,
}

#[derive(Default)]
struct Log {
    sent: usize,
    acknowledged: usize,
    unread: Vec<Write>,
}

pub struct Writer<'a> {
    site: &'a Site<'a>,
    log: Mutex<Log>,
}

impl<'a> Writer<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self { site, log: Mutex::default() }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those that were sent, and those that were acknowledged.
    pub fn counts(&self) -> (usize, usize) {
        let log = self.log();
        (log.sent, log.acknowledged)
    }

    pub fn while_writing(&self, work: impl FnOnce()) {
        let (working, done) = channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for edge in EDGES.cycle() {
                    if done.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout) {
                        return;
                    }
                    // While the owner's host is off, they fail.
                    let _ = self.write(&mut self.log(), edge);
                }
            });
            let _working = working;
            work();
        });
    }

    fn write(&self, log: &mut Log, edge: usize) -> io::Result<Write> {
        log.sent += 1;
        let (number, sent_at) = (log.sent, SystemTime::now().into());
        let is_line = !number.is_multiple_of(WRITES_PER_FILE);
        // A line of eight bytes is never in two pages, where a kill could cut it.
        let (host, path) = if is_line {
            ("db.test", format!("/receipt?{number:07}"))
        } else {
            ("files.test", format!("/count?data/{number}"))
        };
        let post = || Connection::open(PROXY)?.request("POST", host, &path, "x");
        let response = self.site.network.host(edge).within(post)?;
        if response.status != 200 {
            return Err(io::Error::other(format!("status {}", response.status)));
        }
        let pid = is_line.then(|| response.word(3).parse().unwrap());
        let write = Write { number, sent_at, answered_at: SystemTime::now().into(), pid };
        log.acknowledged += 1;
        log.unread.push(write);
        Ok(write)
    }

    /// Waits until the service takes a write through that edge, and looks at the data of the very
    /// process that took it.
    pub fn read_through(&self, edge: usize) -> Reading {
        let mut log = self.log();
        let numbers = kit::eventually("the service takes a write", || {
            let pid = self.write(&mut log, edge)?.pid.ok_or(io::Error::other("it was a file"))?;
            numbers_in(&format!("/proc/{pid}/cwd/data"))
        });
        Reading { writes: std::mem::take(&mut log.unread), numbers }
    }
}

fn numbers_in(folder: &str) -> io::Result<BTreeSet<usize>> {
    let ledger = fs::read_to_string(format!("{folder}/{LEDGER_FILE}"))?;
    let mut words: Vec<_> = ledger.lines().map(String::from).collect();
    assert!(words.iter().all(|line| line.len() == 7), "the ledger has a torn line");
    for entry in fs::read_dir(folder)? {
        words.extend(entry?.file_name().into_string().ok().filter(|it| it != LEDGER_FILE));
    }
    let parse = |it: &String| it.parse().unwrap_or_else(|_| panic!("nobody wrote {it:?}"));
    Ok(words.iter().map(parse).collect())
}
