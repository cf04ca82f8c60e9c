//! A private network of namespaces, with no way to the machine's own.
//!
//! They have no names, so the kernel removes each with its last process and descriptor.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;

use crate::environment::skip;
use crate::process::Signal;
use crate::wait::until;

pub struct Namespace(File);

/// It has the test's name, for a panic or a skip to show.
fn on_a_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let name = std::thread::current().name().unwrap_or("this run").to_owned();
    let thread = std::thread::Builder::new().name(name);
    let result = std::thread::scope(|scope| thread.spawn_scoped(scope, work).unwrap().join());
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Namespace {
    fn new() -> nix::Result<Self> {
        on_a_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(Self(File::open("/proc/thread-self/ns/net").unwrap()))
        })
    }

    /// `None`, with a word that the run is skipped, without the right to make one.
    pub fn with_loopback() -> Option<Self> {
        let skip = |error| skip(format_args!("root, to make network namespaces ({error})"));
        let namespace = Self::new().map_err(skip).ok()?;
        namespace.ip("link set lo up");
        Some(namespace)
    }

    /// The sockets, threads and processes that `work` makes stay in the namespace.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_a_new_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    /// With SIGKILL. Only what the test has started, and what that has, can be in the namespace.
    pub fn kill_all(&self) {
        let own = self.0.metadata().unwrap();
        let is_inside = |pid: &i32| {
            let theirs = std::fs::metadata(format!("/proc/{pid}/ns/net"));
            theirs.is_ok_and(|it| (it.dev(), it.ino()) == (own.dev(), own.ino()))
        };
        until("no process is left on the host", || {
            let entries = std::fs::read_dir("/proc").unwrap().flatten();
            let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            let kill = |pid| nix::sys::signal::kill(Pid::from_raw(pid), Signal::SIGKILL);
            let left: Vec<_> = pids.filter(is_inside).collect();
            for pid in &left {
                _ = kill(*pid);
            }
            left.is_empty()
        });
    }

    fn ip(&self, line: &str) {
        let output = self.within(|| Command::new("ip").args(line.split(' ')).output());
        let output = output.expect("iproute2 is installed");
        assert!(output.status.success(), "ip {line}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Hosts on one switch.
pub struct Network {
    switch: Namespace,
    hosts: Vec<Namespace>,
}

impl Network {
    /// `None`, with a word that the test is skipped, without the right to make namespaces.
    pub fn new(host_count: usize) -> Option<Self> {
        let switch = Namespace::with_loopback()?;
        switch.ip("link add name switch up type bridge");
        let path = format!("/proc/{}/fd/{}", std::process::id(), switch.0.as_raw_fd());
        let plug_in = |number| {
            let host = Namespace::new().unwrap();
            host.ip(&format!("link add eth0 type veth peer name port{number} netns {path}"));
            host.ip(&format!("address add {}/24 dev eth0", Self::address(number)));
            host.ip("link set eth0 up");
            host.ip("link set lo up");
            switch.ip(&format!("link set port{number} master switch up"));
            host
        };
        Some(Self { hosts: (0..host_count).map(plug_in).collect(), switch })
    }

    pub fn address(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, 0, host as u8 + 1)
    }

    pub fn host(&self, host: usize) -> &Namespace {
        &self.hosts[host]
    }

    /// Its packets vanish. Its link stays up, so neither side is told.
    pub fn cut_off(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} nomaster"));
    }

    /// Only the packets between these two vanish: each sends them to an address that nobody has.
    pub fn sever(&self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            let to = Self::address(to);
            self.host(from)
                .ip(&format!("neighbour replace {to} lladdr 02:00:00:00:00:00 dev eth0"));
        }
    }

    pub fn mend(&self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            self.host(from).ip(&format!("neighbour delete {} dev eth0", Self::address(to)));
        }
    }

    pub fn reconnect(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} master switch"));
    }
}
