//! The faults, one at a time. Every kind has its turn before any has a second.

use std::thread::sleep;
use std::time::{Duration, Instant};

use kit::{Signal, items};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::site::{COORDINATORS, EDGES, Site, Store};
use crate::traffic::PROXY;

pub const LOST_AFTER: Duration = Duration::from_secs(12);
/// HAProxy's checks have found out by then that a host is back without its replicas.
const AFTERMATH: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Killed,
    Paused,
    /// A coordinator's host from all others, and a node from the coordinators.
    CutOff,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Leader(Harm),
    Standby(Harm),
    EtcdMember(Harm),
    EtcdQuorum(Harm),
    Worker(Harm),
    Edge(Harm),
    /// It is cut off from the coordinators until it is lost, and its replicas go on serving.
    WorkerLost,
    /// A replica fails its checks and goes on serving, until it is restarted or replaced.
    ReplicaSick,
    /// A node's `wireguard-go`. Where the kernel has WireGuard, there is nothing to kill.
    TunnelsKilled,
    /// Every process of a worker. This one alone may fail requests.
    HostKilled,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (victim, harm) = match self {
            Self::Leader(harm) => ("leader", harm),
            Self::Standby(harm) => ("standby", harm),
            Self::EtcdMember(harm) => ("one of etcd", harm),
            Self::EtcdQuorum(harm) => ("two of etcd", harm),
            Self::Worker(harm) => ("worker's agent", harm),
            Self::Edge(harm) => ("edge's agent", harm),
            Self::WorkerLost => return f.pad("worker cut off until lost"),
            Self::ReplicaSick => return f.pad("replica failing its checks"),
            Self::TunnelsKilled => return f.pad("wireguard-go killed"),
            Self::HostKilled => return f.pad("host killed"),
        };
        let harm = match harm {
            Harm::Killed => "killed",
            Harm::Paused => "paused",
            Harm::CutOff => "cut off",
        };
        f.pad(&format!("{victim} {harm}"))
    }
}

pub struct Spell {
    pub fault: Fault,
    pub time: std::ops::Range<Instant>,
}

pub fn deck(store: Store, rng: &mut SmallRng) -> Vec<Fault> {
    use Fault::*;
    use Harm::*;
    let mut deck = vec![Leader(CutOff), Worker(Paused), Edge(Paused), Edge(CutOff)];
    deck.extend([Worker(CutOff), WorkerLost, HostKilled, TunnelsKilled]);
    if store == Store::Etcd {
        deck.extend([Standby(Killed), Standby(CutOff), EtcdMember(Killed), EtcdMember(Paused)]);
        deck.extend([EtcdQuorum(Killed), EtcdQuorum(Paused)]);
    }
    deck.shuffle(rng);
    // These come first, so that even a short run has them.
    let mut first = vec![Leader(Killed), Leader(Paused), Worker(Killed), Edge(Killed), ReplicaSick];
    first.shuffle(rng);
    [first, deck].concat()
}

pub fn inflict(site: &Site, seed: u64, end: Instant) -> Vec<Spell> {
    let (mut rng, mut spells) = (SmallRng::seed_from_u64(seed), Vec::new());
    loop {
        for fault in deck(site.store, &mut rng) {
            sleep(Duration::from_millis(rng.random_range(500..3000)));
            if fault == Fault::ReplicaSick && Instant::now() < end {
                spells.push(sicken_a_replica(site));
                continue;
            }
            let (victims, time) = (choose(site, fault, &mut rng), length_of(fault, &mut rng));
            if Instant::now() >= end {
                return spells;
            }
            spells.push(strike(site, fault, &victims, time));
        }
    }
}

pub fn length_of(fault: Fault, rng: &mut SmallRng) -> Duration {
    match fault {
        Fault::WorkerLost => LOST_AFTER + Duration::from_millis(rng.random_range(1000..5000)),
        _ => Duration::from_millis(rng.random_range(200..6000)),
    }
}

/// Returns once the fault is over.
pub fn strike(site: &Site, fault: Fault, victims: &[String], time: Duration) -> Spell {
    let began = Instant::now();
    println!("{} {fault}: {victims:?} for {time:.1?}", crate::report::time_of_day());
    let hosts: Vec<_> = victims.iter().filter_map(|it| begin(site, fault, it)).collect();
    sleep(time);
    for victim in victims {
        revive(site, victim);
    }
    for host in hosts {
        reconnect(site, fault, host);
    }
    if matches!(fault, Fault::HostKilled | Fault::WorkerLost) {
        await_return(site, &victims[0]);
    }
    Spell { fault, time: began..Instant::now() }
}

/// No fault chooses it until [`power_on`].
pub fn power_off(site: &Site, node: &str) {
    println!("{} {node} is powered off", crate::report::time_of_day());
    begin(site, Fault::HostKilled, node).expect("the node has a host");
}

pub fn power_on(site: &Site, node: &str) {
    println!("{} {node} is powered on", crate::report::time_of_day());
    revive(site, node);
    await_return(site, node);
}

fn sicken_a_replica(site: &Site) -> Spell {
    let (began, fault) = (Instant::now(), Fault::ReplicaSick);
    let answer =
        site.network.host(EDGES.start).within(|| kit::http::get(PROXY, "web.test", "/sick"));
    let pid = answer.unwrap().word(3).parse().expect("a replica answers");
    println!("{} {fault}: {pid}", crate::report::time_of_day());
    kit::until("the sick replica is gone", || !kit::is_running(pid));
    Spell { fault, time: began..Instant::now() }
}

pub fn choose(site: &Site, fault: Fault, rng: &mut SmallRng) -> Vec<String> {
    let leader = || match site.store {
        Store::Sqlite => format!("coordinator-{}", COORDINATORS.start),
        Store::Etcd => {
            let status = site.fleet.status_once("one leads", |it| it["leader"].is_string());
            status["leader"].as_str().unwrap().to_owned()
        }
    };
    let (kind, count, spared) = match fault {
        Fault::Leader(_) => return vec![leader()],
        Fault::ReplicaSick => return Vec::new(),
        Fault::Standby(_) => ("coordinator-", 1, leader()),
        Fault::EtcdMember(_) => ("etcd-", 1, String::new()),
        Fault::EtcdQuorum(_) => ("etcd-", 2, String::new()),
        Fault::Edge(_) | Fault::TunnelsKilled => ("edge-", 1, String::new()),
        Fault::Worker(_) | Fault::WorkerLost | Fault::HostKilled => ("node-", 1, String::new()),
    };
    let mut names: Vec<_> =
        site.daemons().iter().filter(|(_, it)| !it.is_held).map(|(name, _)| name.clone()).collect();
    names.retain(|name| name.starts_with(kind) && *name != spared);
    names.shuffle(rng);
    names.truncate(count);
    names
}

fn harm_of(fault: Fault) -> Harm {
    use Fault::*;
    match fault {
        Leader(harm) | Standby(harm) | EtcdMember(harm) | EtcdQuorum(harm) => harm,
        Worker(harm) | Edge(harm) => harm,
        WorkerLost => Harm::CutOff,
        HostKilled | TunnelsKilled => Harm::Killed,
        ReplicaSick => unreachable!("it harms no daemon"),
    }
}

/// Returns the victim's host, unless a recycle has just ended it.
fn begin(site: &Site, fault: Fault, victim: &str) -> Option<usize> {
    let mut daemons = site.daemons();
    let daemon = daemons.get_mut(victim)?;
    match harm_of(fault) {
        Harm::Killed if fault == Fault::TunnelsKilled => kill_tunnels(site, victim),
        Harm::Killed => daemon.kill(),
        Harm::Paused => daemon.signal(Signal::SIGSTOP),
        Harm::CutOff if COORDINATORS.contains(&daemon.host) => site.network.cut_off(daemon.host),
        Harm::CutOff => COORDINATORS.for_each(|other| site.network.sever(daemon.host, other)),
    }
    if fault == Fault::HostKilled {
        site.cut_power(daemon.host);
    }
    Some(daemon.host)
}

fn kill_tunnels(site: &Site, node: &str) {
    let keeper = files::disk::lock_holder(&site.fleet.path(node).join("mesh"));
    for pid in keeper.into_iter().flat_map(agent::keeper::children) {
        kit::signal(pid as u64, Signal::SIGKILL);
    }
}

fn revive(site: &Site, victim: &str) {
    if let Some(daemon) = site.daemons().get_mut(victim) {
        daemon.signal(Signal::SIGCONT);
        daemon.is_held = false;
    }
}

fn reconnect(site: &Site, fault: Fault, host: usize) {
    match harm_of(fault) {
        Harm::CutOff if COORDINATORS.contains(&host) => site.network.reconnect(host),
        Harm::CutOff => COORDINATORS.for_each(|other| site.network.mend(host, other)),
        Harm::Killed | Harm::Paused => {}
    }
}

fn await_return(site: &Site, name: &str) {
    sleep(AFTERMATH);
    site.fleet.status_once("the host is back", |status| {
        let mut own = items(&status["nodes"]).iter().filter(|node| node["name"] == name);
        own.all(|node| node["state"] != "lost" && node["problem"].is_null())
    });
    sleep(AFTERMATH);
}
