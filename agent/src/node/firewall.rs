//! An installed host's own nftables tables. They keep strangers from the fleet's ports, and each replica from
//! the services that it does not use. They accept nothing on another table's behalf.

mod bridge;
mod isolation;
mod ports;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::bail;
use ports::GuardedPorts;
use shared::base::ids::ReplicaId;
use shared::wire::Fence;
use shared::wire::firewall::{Destination, Firewall, Rights};
use shared::wire::replica::WantedReplica;

use crate::keeper::{Launch, accounts};
use crate::nft;
use crate::reports::Reporter;
use crate::runtime::docker::attachment::Attachment;
use crate::runtime::docker::container::Handle;

/// How soon it is back after another program has flushed all rules.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// How the kernel can tell a replica's packets from others.
#[derive(Debug, Clone)]
pub enum Caller {
    User(u32),
    Container(Attachment),
    /// It cannot: an administrator's command, or a container on the host's network.
    Host,
    /// It runs, and its folder has yet to tell.
    Unknown {
        dir: PathBuf,
        why: String,
    },
}

impl Caller {
    fn in_folder(dir: &Path) -> Self {
        let found = match Handle::in_folder(dir) {
            Some(_) => Attachment::in_folder(dir).map(|it| it.map(Self::Container)),
            None => Launch::in_folder(dir).map(|it| it.account.map(|it| Self::User(it.uid()))),
        };
        match found {
            Ok(caller) => caller.unwrap_or(Self::Host),
            Err(error) => Self::Unknown { dir: dir.to_owned(), why: format!("{error:#}") },
        }
    }
}

#[derive(Default)]
struct Callers {
    running: BTreeMap<ReplicaId, Caller>,
    /// Also those with no replica here. A process that one has left behind has no rights.
    users: BTreeSet<u32>,
}

impl Callers {
    fn insert(&mut self, id: ReplicaId, caller: Caller) {
        match &caller {
            Caller::User(uid) => drop(self.users.insert(*uid)),
            // Docker gives an address out again before the end of its last container is heard of.
            Caller::Container(new) => self.running.retain(|_, other| {
                !matches!(other, Caller::Container(old) if old.addresses().any(|it| new.addresses().any(|own| own == it)))
            }),
            Caller::Host | Caller::Unknown { .. } => {}
        }
        self.running.insert(id, caller);
    }

    fn containers(&self) -> impl Iterator<Item = (ReplicaId, &Attachment)> {
        self.running.iter().filter_map(|(id, caller)| match caller {
            Caller::Container(attachment) => Some((*id, attachment)),
            _ => None,
        })
    }

    fn unknown(&self) -> impl Iterator<Item = (ReplicaId, &PathBuf, &String)> {
        self.running.iter().filter_map(|(id, caller)| match caller {
            Caller::Unknown { dir, why } => Some((*id, dir, why)),
            _ => None,
        })
    }
}

struct Table {
    name: &'static str,
    /// One that it always has.
    chain: &'static str,
    /// What it was last to hold. Empty if it is not to exist.
    body: Option<String>,
    /// By this agent. A failure to delete one that never was is no problem.
    is_loaded: bool,
    problem: Option<String>,
}

impl Table {
    const INET: Self =
        Self { name: "inet tidewall", chain: "admit", body: None, is_loaded: false, problem: None };
    const BRIDGE: Self = Self {
        name: "bridge tidewall",
        chain: "entering",
        body: None,
        is_loaded: false,
        problem: None,
    };

    /// In one step. Making it first means that deleting it never fails.
    fn replace(&self, body: &str) -> anyhow::Result<()> {
        let name = self.name;
        let new =
            if body.is_empty() { String::new() } else { format!("table {name} {{\n{body}}}\n") };
        nft::run(&format!("table {name}\ndelete table {name}\n{new}"))
    }

    fn load(&mut self) {
        let Some(body) = &self.body else { return };
        let failure = self.replace(body).err();
        if failure.is_none() {
            self.is_loaded = !body.is_empty();
        }
        let failure = failure.filter(|_| self.is_loaded || !body.is_empty());
        self.problem = failure.map(|error| format!("{error:#}"));
    }

    fn is_whole(&self) -> bool {
        let is_listed = || nft::run(&format!("list chain {} {}\n", self.name, self.chain)).is_ok();
        self.problem.is_none() && (self.body.as_ref().is_none_or(String::is_empty) || is_listed())
    }

    fn hold(&mut self, body: String, check: Check) {
        if self.body.as_ref() != Some(&body) || (check == Check::Kernel && !self.is_whole()) {
            self.body = Some(body);
            self.load();
        }
    }
}

/// Whether what was loaded is taken to be there still.
#[derive(Clone, Copy, PartialEq)]
enum Check {
    Memory,
    Kernel,
}

pub fn remove() -> anyhow::Result<()> {
    super::host_names::remove();
    // The kernel may have no such family.
    let _ = Table::BRIDGE.replace("");
    Table::INET.replace("")
}

/// Those of the interface that has `own`. A connection to another node may come from any of them.
pub fn sources(own: IpAddr) -> BTreeSet<IpAddr> {
    let all = transport::http::address::of_interfaces().unwrap_or_default();
    // An alias is named as in `eth0:1`.
    let all = all.iter().map(|(name, address)| (name.split(':').next(), *address));
    let interface = all.clone().find(|(_, address)| *address == own).map(|(name, _)| name);
    let is_usable = |address: &IpAddr| {
        address.is_ipv4() == own.is_ipv4()
            && !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
    };
    all.filter(|(name, _)| Some(*name) == interface)
        .map(|(_, address)| address)
        .filter(is_usable)
        .chain([own])
        .collect()
}

/// A set that was written by hand has the coordinator's last firewall, which does not know its replicas.
fn cover(firewall: &mut Firewall, replica: &WantedReplica) {
    let ports = || replica.tcp_addresses().map(|it| it.port());
    firewall.ports.extend(ports());
    let Some(isolation) = &mut firewall.isolation else { return };
    let service = replica.service.clone();
    isolation.slots.entry(service.clone()).or_default().extend(ports().map(Destination::local));
    let rights = isolation.rights.entry(replica.id);
    let rights = rights.or_insert(Rights { service, uses: BTreeSet::new() });
    rights.uses.extend(replica.calls.iter().map(|it| Destination::local(it.port())));
}

pub struct FirewallTable {
    reporter: Reporter,
    /// Until then the tables stay as the last agent left them.
    has_wanted_set: bool,
    firewall: Option<Firewall>,
    ports: GuardedPorts,
    callers: Callers,
    inet: Table,
    bridge: Table,
}

impl FirewallTable {
    pub fn new(reporter: Reporter) -> Self {
        Self {
            reporter,
            has_wanted_set: false,
            firewall: None,
            ports: GuardedPorts::default(),
            callers: Callers { users: accounts::service_users(), ..Callers::default() },
            inet: Table::INET,
            bridge: Table::BRIDGE,
        }
    }

    /// Before any of these replicas starts.
    pub fn follow(
        &mut self,
        fence: Fence,
        mut firewall: Option<Firewall>,
        replicas: &[WantedReplica],
    ) {
        if let Some(firewall) = &mut firewall {
            replicas.iter().for_each(|replica| cover(firewall, replica));
            self.ports.want(fence, firewall.ports.clone());
        }
        (self.firewall, self.has_wanted_set) = (firewall, true);
        self.update(Check::Memory);
    }

    /// Before the proxy listens on them.
    pub fn guard(&mut self, fence: Fence, ports: Vec<u16>) {
        self.ports.announce(fence, ports);
        self.update(Check::Memory);
    }

    /// Fails if the replica would run without the rules that it is to have.
    pub fn admit(&mut self, id: ReplicaId, caller: Caller) -> anyhow::Result<()> {
        let is_container = matches!(caller, Caller::Container(_));
        self.callers.insert(id, caller);
        if !self.isolates() {
            return Ok(());
        }
        self.update(Check::Kernel);
        match self.inet.problem.as_ref().or(self.bridge.problem.as_ref().filter(|_| is_container)) {
            Some(problem) => bail!("{problem}"),
            None => Ok(()),
        }
    }

    /// For one that runs, and may have started under another agent or before there was isolation.
    pub fn find(&mut self, id: ReplicaId, dir: &Path) {
        if !self.callers.running.contains_key(&id) {
            self.callers.insert(id, Caller::in_folder(dir));
            self.update(Check::Memory);
        }
    }

    pub fn forget(&mut self, id: ReplicaId) {
        if self.callers.running.remove(&id).is_some() {
            self.update(Check::Memory);
        }
    }

    pub fn repair(&mut self) {
        let unknown: Vec<_> =
            self.callers.unknown().map(|(id, dir, _)| (id, dir.clone())).collect();
        for (id, dir) in unknown {
            self.callers.insert(id, Caller::in_folder(&dir));
        }
        self.update(Check::Kernel);
    }

    fn isolates(&self) -> bool {
        self.firewall.as_ref().is_some_and(|it| it.isolation.is_some())
    }

    fn update(&mut self, check: Check) {
        if !self.has_wanted_set {
            return;
        }
        if let Some(firewall) = &mut self.firewall {
            let reports = self.reporter.watch();
            let listeners = reports.borrow().proxy.as_ref().map(|it| it.listeners.clone());
            firewall.ports.clone_from(self.ports.settle(&listeners.unwrap_or_default()));
        }
        let links = if self.isolates() { bridge::table(&self.callers) } else { String::new() };
        let inet = self.firewall.as_ref().map(|it| rules::table(it, &self.callers));
        self.bridge.hold(links, check);
        self.inet.hold(inet.unwrap_or_default(), check);
        let unknown = self.callers.unknown().next().filter(|_| self.isolates());
        let unknown = unknown.map(|(id, _, why)| format!("it cannot isolate replica {id}: {why}"));
        let problem = self.inet.problem.clone().or(self.bridge.problem.clone()).or(unknown);
        self.reporter.edit_host(|host| {
            host.isolates_replicas = self.isolates() && problem.is_none();
            host.firewall_problem = problem;
        });
    }
}
