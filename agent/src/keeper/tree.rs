//! Finds the processes of a tree in /proc.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

struct ProcessEntry {
    pid: i32,
    parent: i32,
    session: i32,
    started: u64,
    zombie: bool,
    suspended: bool,
    /// Of CPU time, with that of the children that it has waited for.
    ticks: u64,
}

fn entry(pid: i32) -> Option<ProcessEntry> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before the last ")" may hold anything.
    let after_name = &stat[stat.iter().rposition(|byte| *byte == b')')? + 1..];
    let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
    Some(ProcessEntry {
        pid,
        zombie: *fields.first()? == "Z",
        suspended: *fields.first()? == "T",
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        started: fields.get(19)?.parse().ok()?,
        ticks: fields.get(11..15)?.iter().filter_map(|field| field.parse::<u64>().ok()).sum(),
    })
}

fn all_entries() -> Vec<ProcessEntry> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten();
    names.filter_map(|name| entry(name.file_name().to_str()?.parse().ok()?)).collect()
}

/// What each of these processes has used so far, with its descendants.
pub fn cpu_time(roots: &[u32]) -> Vec<std::time::Duration> {
    // /proc counts in hundredths of a second, whatever the kernel's own tick.
    const TICK_MS: u64 = 10;
    let all = all_entries();
    let time = |root: &u32| {
        let tree = trees_in(&all, |entry| entry.pid as u32 == *root);
        let ticks: u64 =
            all.iter().filter(|entry| tree.contains(&entry.pid)).map(|entry| entry.ticks).sum();
        std::time::Duration::from_millis(ticks * TICK_MS)
    };
    roots.iter().map(time).collect()
}

/// The living processes that `is_root` picks, and all their descendants.
fn trees(is_root: impl Fn(&ProcessEntry) -> bool) -> BTreeSet<i32> {
    trees_in(&all_entries(), is_root)
}

fn trees_in(all: &[ProcessEntry], is_root: impl Fn(&ProcessEntry) -> bool) -> BTreeSet<i32> {
    let mut found: BTreeSet<_> =
        all.iter().filter(|entry| is_root(entry)).map(|entry| entry.pid).collect();
    loop {
        let children = all.iter().filter(|e| found.contains(&e.parent) && !found.contains(&e.pid));
        let children: Vec<_> = children.map(|entry| entry.pid).collect();
        if children.is_empty() {
            return all
                .iter()
                .filter(|e| !e.zombie && found.contains(&e.pid))
                .map(|e| e.pid)
                .collect();
        }
        found.extend(children);
    }
}

fn signal_all(pids: &BTreeSet<i32>, signal: impl Into<Option<Signal>> + Copy) {
    for pid in pids {
        // It may have just ended.
        let _ = kill(Pid::from_raw(*pid), signal);
    }
}

pub fn first_child(of: u32) -> Option<u32> {
    let children = all_entries().into_iter().filter(|it| it.parent as u32 == of && !it.zombie);
    children.min_by_key(|it| (it.started, it.pid)).map(|it| it.pid as u32)
}

/// Those that run this hidden command, each with its folder. Only this user's, since another's process
/// could claim to be one.
pub fn running(hidden: &'static str) -> impl Iterator<Item = (u32, PathBuf)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        let line = fs::read(process.path().join("cmdline")).ok()?;
        let [_, command, dir, []] = line.split(|byte| *byte == 0).collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_own = command == hidden.as_bytes()
            && process.metadata().ok()?.uid() == nix::unistd::geteuid().as_raw();
        is_own.then(|| (pid, OsStr::from_bytes(dir).into()))
    })
}

/// Those that have not ended. One whose first thread has looks like a zombie, while the others run on.
pub fn children(of: u32) -> Vec<i32> {
    let has_threads =
        |pid| fs::read_dir(format!("/proc/{pid}/task")).is_ok_and(|it| it.count() > 1);
    let all = all_entries().into_iter().filter(|it| it.parent as u32 == of);
    all.filter(|it| !it.zombie || has_threads(it.pid)).map(|it| it.pid).collect()
}

pub fn descendants(of: u32) -> BTreeSet<i32> {
    trees(|entry| entry.parent as u32 == of)
}

/// Whether it is `root` or a child of it, and a signal has stopped it. One under a debugger is not.
pub fn is_suspended(pid: u32, root: u32) -> bool {
    entry(pid as i32).is_some_and(|it| it.suspended && (pid == root || it.parent as u32 == root))
}

/// Returns whether there are any.
pub fn signal_descendants(signal: impl Into<Option<Signal>> + Copy) -> bool {
    let me = Pid::this().as_raw();
    let found = trees(|entry| entry.parent == me);
    signal_all(&found, signal);
    !found.is_empty()
}

/// For those of a session's processes that `is_meant` confirms, and their descendants. Returns
/// whether there are any.
pub fn signal_session(leader: i32, is_meant: impl Fn(i32) -> bool, signal: Option<Signal>) -> bool {
    let found =
        trees(|entry| (entry.session == leader || entry.pid == leader) && is_meant(entry.pid));
    signal_all(&found, signal);
    !found.is_empty()
}

/// Processes that are stopped until this is dropped.
pub struct Suspended(Vec<i32>);

impl Suspended {
    /// This process's descendants and the trees of `others`, or else a container's processes. Parents stop before their children and go
    /// on after them, so that none sees a child stopped.
    pub fn all(container: Option<&str>, others: &[u32], deadline: Instant) -> io::Result<Self> {
        let (me, mut suspended) = (Pid::this().as_raw(), Self(Vec::new()));
        let is_meant = |it: &ProcessEntry| match container {
            Some(id) => fs::read_to_string(format!("/proc/{}/cgroup", it.pid))
                .is_ok_and(|it| it.contains(id)),
            None => it.parent == me || others.contains(&(it.pid as u32)),
        };
        // One may fork until it has stopped, so it takes a look that finds no new one.
        loop {
            let mut all = all_entries();
            // One whose first thread has ended looks like a zombie, while the others run on.
            for process in &mut all {
                process.zombie = false;
            }
            let mut left = trees_in(&all, is_meant);
            if left.is_empty() {
                return Err(io::Error::other("it has no process"));
            }
            left.retain(|pid| !suspended.0.contains(pid));
            if left.is_empty() {
                return Ok(suspended);
            }
            while !left.is_empty() {
                let top =
                    all.iter().filter(|it| left.contains(&it.pid) && !left.contains(&it.parent));
                let top: Vec<_> = top.map(|it| it.pid).collect();
                for pid in &top {
                    left.remove(pid);
                    suspended.0.push(*pid);
                    match kill(Pid::from_raw(*pid), Signal::SIGSTOP) {
                        Ok(()) | Err(Errno::ESRCH) => {}
                        Err(error) => return Err(error.into()),
                    }
                }
                while !top.iter().all(|pid| is_still(*pid)) && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_micros(200));
                }
                if Instant::now() >= deadline {
                    return Err(io::ErrorKind::TimedOut.into());
                }
            }
        }
    }
}

impl Drop for Suspended {
    fn drop(&mut self) {
        for pid in self.0.iter().rev() {
            let _ = kill(Pid::from_raw(*pid), Signal::SIGCONT);
        }
    }
}

/// A thread stops only once its system call has returned.
pub fn is_still(pid: i32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.all(|thread| {
        let thread = thread.file_name().to_str().and_then(|it| entry(it.parse().ok()?));
        thread.is_none_or(|it| it.suspended || it.zombie)
    })
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Names a keeper beyond doubt: pids come round again, and start afresh at each boot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProcessIdentity {
    pub pid: u32,
    started: u64,
    boot: String,
}

/// Set for a keeper's program, so that its processes can be told from strangers.
pub const MARKER: &str = "TIDEWALL_KEEPER";

impl ProcessIdentity {
    pub fn own() -> Self {
        let started = entry(Pid::this().as_raw()).map_or(0, |entry| entry.started);
        Self { pid: std::process::id(), started, boot: boot_id() }
    }

    pub fn is_from_this_boot(&self) -> bool {
        self.boot == boot_id()
    }

    pub fn marker(&self) -> String {
        format!("{}.{}", self.pid, self.started)
    }

    /// Kills what a keeper left when it was killed itself. Returns whether there was anything.
    ///
    /// A program may overwrite its environment, and with it the marker. It is then still in the
    /// keeper's session, whose id no new process can take while the session has a member.
    pub fn kill_orphans(&self, program: u32) -> bool {
        let marker = format!("{MARKER}={}", self.marker());
        let marked = |pid: i32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|byte| *byte == 0).any(|variable| variable == marker.as_bytes())
        };
        let orphans = trees(|entry| {
            let is_program = (entry.pid as u32, entry.session as u32) == (program, self.pid);
            entry.started >= self.started && (is_program || marked(entry.pid))
        });
        signal_all(&orphans, Signal::SIGKILL);
        !orphans.is_empty()
    }
}
