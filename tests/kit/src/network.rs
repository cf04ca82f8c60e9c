//! A private network of namespaces, with no way to the machine's own.
//!
//! They have no names, so the kernel removes each with its last process and descriptor.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;

use crate::environment::skip;
use crate::process::Signal;
use crate::run::Running;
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

    /// Runs a program of this machine's in the namespace, such as tcpdump on the switch.
    pub fn start(&self, command: Command) -> Running {
        self.within(|| Running::start(command))
    }

    fn run(&self, program: &str, line: &str) {
        let output = self.within(|| Command::new(program).args(line.split(' ')).output());
        let output = output.unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{program} {line}: {complaint}");
    }

    fn ip(&self, line: &str) {
        self.run("ip", line);
    }

    /// Gives it an `eth0`, whose other end is a port of the bridge in `switch`.
    fn plugged_into(switch: &Self, port: &str, address: Ipv4Addr) -> Self {
        let path = format!("/proc/{}/fd/{}", std::process::id(), switch.0.as_raw_fd());
        let host = Self::new().unwrap();
        host.ip(&format!("link add eth0 type veth peer name {port} netns {path}"));
        host.ip(&format!("address add {address}/24 dev eth0"));
        host.ip("link set eth0 up");
        host.ip("link set lo up");
        switch.ip(&format!("link set {port} master switch up"));
        host
    }

    /// A router on `switch`, with a switch of its own behind it. `rules` are those of its table.
    fn router(switch: &Self, port: &str, address: Ipv4Addr, rules: &str) -> Self {
        let router = Self::plugged_into(switch, port, address);
        router.ip("link add name switch up type bridge");
        router.ip(&format!("address add {GATEWAY}/24 dev switch"));
        router.within(|| std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")).unwrap();
        router.run("nft", &format!("table ip router {{ {rules} }}"));
        router
    }
}

/// Every router has this address on its inner side, as routers at home do.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 168, 1, 254);
const MASQUERADE: &str =
    "chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; };";
const ADMIT_NOTHING: &str = "\
    chain own { type filter hook input priority filter; iifname eth0 drop; }; \
    chain through { type filter hook forward priority filter; iifname eth0 ct state != { established, related } drop; };";

/// How a host is connected to [`Network::internet`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Uplink {
    /// Its only address is a public one.
    Public,
    /// It has a private address, behind a router that masquerades and admits nothing inbound.
    /// Hosts with the same number share the router, and reach each other directly.
    Nat(u8),
    /// It has a private address, and all that is sent to its public one reaches it, as on AWS.
    OneToOne,
}

/// Hosts on one switch, or behind routers on it.
pub struct Network {
    switch: Namespace,
    hosts: Vec<Namespace>,
    /// Each host's own address, and the one that the switch sees.
    addresses: Vec<(Ipv4Addr, Ipv4Addr)>,
    routers: BTreeMap<Ipv4Addr, Namespace>,
}

impl Network {
    fn empty() -> Option<Self> {
        let switch = Namespace::with_loopback()?;
        switch.ip("link add name switch up type bridge");
        Some(Self { switch, hosts: Vec::new(), addresses: Vec::new(), routers: BTreeMap::new() })
    }

    /// A private network. `None`, with a word that the test is skipped, without the right to make namespaces.
    pub fn new(host_count: usize) -> Option<Self> {
        let mut network = Self::empty()?;
        for host in 0..host_count {
            network.plug_in(Self::address(host));
        }
        Some(network)
    }

    /// The switch stands for the internet, with addresses from a range that is kept for examples.
    pub fn internet(uplinks: &[Uplink]) -> Option<Self> {
        let mut network = Self::empty()?;
        let public = |number| Ipv4Addr::new(203, 0, 113, number);
        for (number, uplink) in (1..).zip(uplinks) {
            let own = Ipv4Addr::new(192, 168, 1, number);
            match uplink {
                Uplink::Public => network.plug_in(public(number)),
                Uplink::Nat(router) => {
                    network.put_behind(public(200 + router), own, ADMIT_NOTHING);
                }
                Uplink::OneToOne => {
                    let hook = "type nat hook prerouting priority dstnat";
                    let rule = format!("chain inward {{ {hook}; iifname eth0 dnat to {own}; }};");
                    network.put_behind(public(number), own, &rule);
                }
            }
        }
        Some(network)
    }

    fn next_port(&self) -> String {
        format!("port{}", self.hosts.len())
    }

    fn plug_in(&mut self, address: Ipv4Addr) {
        self.hosts.push(Namespace::plugged_into(&self.switch, &self.next_port(), address));
        self.addresses.push((address, address));
    }

    fn put_behind(&mut self, outer: Ipv4Addr, own: Ipv4Addr, rules: &str) {
        let port = self.next_port();
        let router = self.routers.entry(outer).or_insert_with(|| {
            Namespace::router(&self.switch, &port, outer, &format!("{MASQUERADE} {rules}"))
        });
        let host = Namespace::plugged_into(router, &port, own);
        host.ip(&format!("route add default via {GATEWAY}"));
        self.hosts.push(host);
        self.addresses.push((own, outer));
    }

    /// In a network from [`Network::new`].
    pub fn address(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, 0, host as u8 + 1)
    }

    /// The address that the host's `eth0` has.
    pub fn own_address(&self, host: usize) -> Ipv4Addr {
        self.addresses[host].0
    }

    /// The address that its packets have on the switch.
    pub fn outer_address(&self, host: usize) -> Ipv4Addr {
        self.addresses[host].1
    }

    pub fn host_count(&self) -> usize {
        self.hosts.len()
    }

    pub fn host(&self, host: usize) -> &Namespace {
        &self.hosts[host]
    }

    /// Its interface `switch` sees all that passes between hosts that share no router.
    pub fn switch(&self) -> &Namespace {
        &self.switch
    }

    /// For servers that all hosts reach.
    pub fn address_the_switch(&self, address: Ipv4Addr) {
        self.switch.ip(&format!("address add {address}/24 dev switch"));
    }

    /// Its packets vanish. Its link stays up, so neither side is told.
    pub fn cut_off(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} nomaster"));
    }

    /// Only the packets between these two vanish: each sends them to an address that nobody has.
    pub fn sever(&self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            let to = self.outer_address(to);
            self.host(from)
                .ip(&format!("neighbour replace {to} lladdr 02:00:00:00:00:00 dev eth0"));
        }
    }

    pub fn mend(&self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            self.host(from).ip(&format!("neighbour delete {} dev eth0", self.outer_address(to)));
        }
    }

    pub fn reconnect(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} master switch"));
    }
}
