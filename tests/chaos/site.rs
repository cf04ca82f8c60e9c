//! The hosts and their daemons. The workers are a group whose `local` provider is answered here.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use files::disk::{self, Survives};
use kit::network::Network;
use kit::{Run, Scratch, eventually, items};
use providers::local::{HOSTS_FILE, Host, ORDERS_FILE, Orders};
use shared::wire::provider::InstanceState;

use crate::daemons::Daemon;

pub const OPERATOR: usize = 0;
/// Each also has a member of etcd.
pub const COORDINATORS: Range<usize> = 1..4;
pub const EDGES: Range<usize> = 4..6;
/// The others are for workers.
pub const HOST_COUNT: usize = 12;
pub const PROXY_PORT: u16 = 8080;
const WORKER_COUNT: u32 = 3;
/// The hosts share one file system, and each needs a folder of its own for the socket of `wireguard-go`.
const WITH_OWN_SOCKETS: &str =
    r#"mkdir -p "$0" /run/wireguard; mount --bind "$0" /run/wireguard; exec "$@""#;
/// It has the join token, as a launch template would.
const WORKER_SETTINGS: &str = "worker.toml";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Etcd,
    Sqlite,
}

impl std::str::FromStr for Store {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text {
            "etcd" => Ok(Self::Etcd),
            "sqlite" => Ok(Self::Sqlite),
            _ => Err(()),
        }
    }
}

struct Pool {
    workers: Vec<Host>,
    free: VecDeque<usize>,
    launch_count: usize,
}

pub struct Site<'a> {
    pub network: &'a Network,
    pub fleet: Scratch,
    pub store: Store,
    daemons: Mutex<BTreeMap<String, Daemon>>,
}

impl<'a> Site<'a> {
    pub fn new(network: &'a Network, binary: String, store: Store) -> Self {
        let fleet = Scratch::new(binary);
        let group = format!("[groups.pool]\nprovider = \"local\"\ndir = {:?}\n", fleet.path(""));
        fleet.write("coordinator.toml", group);
        let orders = Orders { desired: WORKER_COUNT, ..Orders::default() };
        disk::save(&fleet.path(ORDERS_FILE), &orders, Survives::Crash).unwrap();
        disk::save(&fleet.path(HOSTS_FILE), &Vec::<Host>::new(), Survives::Crash).unwrap();
        Self { network, fleet, store, daemons: Mutex::default() }
    }

    pub fn daemons(&self) -> MutexGuard<'_, BTreeMap<String, Daemon>> {
        self.daemons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a command whose arguments hold no spaces.
    pub fn run(&self, line: &str) -> Run {
        self.fleet.run(&line.split(' ').collect::<Vec<_>>())
    }

    fn command(&self, line: &str) -> Command {
        self.fleet.command(&line.split(' ').collect::<Vec<_>>())
    }

    fn add(&self, name: &str, host: usize, command: Command) {
        let log = self.fleet.path(format!("{name}.log"));
        self.daemons().insert(name.into(), Daemon::new(host, command, log));
    }

    fn add_coordinator(&self, host: usize, dir: &str) {
        let (name, address) = (format!("coordinator-{host}"), Network::address(host));
        let flags = format!("--settings coordinator.toml --state-dir {dir} --address {address}");
        self.add(&name, host, self.command(&format!("coordinator --name {name} {flags}")));
    }

    fn add_etcd_member(&self, host: usize) {
        let url = |host, port| format!("http://{}:{port}", Network::address(host));
        let all: Vec<_> = COORDINATORS.map(|it| format!("etcd-{it}={}", url(it, 2380))).collect();
        let mut command = Command::new("etcd");
        command.current_dir(self.fleet.path("")).args([
            format!("--name=etcd-{host}"),
            format!("--listen-client-urls={}", url(host, 2379)),
            format!("--advertise-client-urls={}", url(host, 2379)),
            format!("--listen-peer-urls={}", url(host, 2380)),
            format!("--initial-advertise-peer-urls={}", url(host, 2380)),
            format!("--initial-cluster={}", all.join(",")),
        ]);
        self.add(&format!("etcd-{host}"), host, command);
    }

    /// A new host is given a coordinator that is up, as a name in DNS would be.
    fn add_agent(&self, name: &str, host: usize, flags: &str) {
        let agent = self.command(&format!(
            "agent --state-dir {name} --name {name} {flags} --coordinator {} --address {} \
             --cpu 4 --memory 4GiB --http 127.0.0.1:{PROXY_PORT}",
            Network::address(COORDINATORS.start),
            Network::address(host),
        ));
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", WITH_OWN_SOCKETS, &format!("{name}-sockets")]);
        command.arg(agent.get_program()).args(agent.get_args()).current_dir(self.fleet.path(""));
        command.envs(agent.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("TIDEWALL_AGENT_SHARES_HOST", "true");
        command.env("TIDEWALL_AGENT_DOCKER_SOCKET", self.fleet.path("no-docker.sock"));
        self.add(name, host, command);
    }

    pub fn build(&self) {
        // The CLI finds its settings in the first one's folder.
        self.add_coordinator(COORDINATORS.start, "fleet");
        if self.store == Store::Etcd {
            for host in COORDINATORS {
                self.add_etcd_member(host);
            }
        }
        self.fleet.status_once("the coordinator answers", |_| true);
        if self.store == Store::Etcd {
            self.move_to_etcd();
        }
        self.run("mesh enable --yes").ok();
        for (number, host) in (1..).zip(EDGES) {
            self.add_agent(
                &format!("edge-{number}"),
                host,
                &format!("--token {}", self.token("--edge")),
            );
        }
        self.renew_worker_token();
        self.fleet.status_once("every node is ready", |status| {
            let ready = items(&status["nodes"]).iter().filter(|node| node["state"] == "ready");
            ready.count() == EDGES.len() + WORKER_COUNT as usize
        });
    }

    fn token(&self, flags: &str) -> String {
        eventually("a token is made", || {
            match self.run(&format!("token create --valid-for 25h {flags}")) {
                run if run.code == Some(0) => Ok(run.stdout.trim().to_owned()),
                run => Err(run),
            }
        })
    }

    pub fn renew_worker_token(&self) {
        let settings = format!("token = {:?}", self.token("--worker --group pool"));
        disk::replace(&self.fleet.path(WORKER_SETTINGS), settings.as_bytes(), Survives::Crash)
            .unwrap();
    }

    fn move_to_etcd(&self) {
        let urls = COORDINATORS.map(|host| format!("http://{}:2379", Network::address(host)));
        let enable = format!("ha enable --yes --etcd {}", urls.collect::<Vec<_>>().join(","));
        eventually("the store is in etcd", || match self.run(&enable) {
            run if run.code == Some(0) => Ok(()),
            run => Err(run),
        });
        for host in COORDINATORS.skip(1) {
            let dir = format!("coordinator-{host}");
            self.run(&format!("ha join --state-dir {dir}")).ok();
            self.add_coordinator(host, &dir);
        }
        self.fleet.status_once("every coordinator is up", |status| {
            let up = items(&status["coordinators"]).iter().filter(|it| it["state"] != "down");
            up.count() == COORDINATORS.len()
        });
    }

    /// Meanwhile daemons that end are started again, and the provider's orders are followed.
    pub fn while_tended(&self, work: impl FnOnce()) {
        let (working, done) = channel::<()>();
        let free = (EDGES.end..HOST_COUNT).collect();
        let mut pool = Pool { workers: Vec::new(), free, launch_count: 0 };
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while done.recv_timeout(Duration::from_millis(100))
                    == Err(RecvTimeoutError::Timeout)
                {
                    self.follow_orders(&mut pool);
                    for it in self.daemons().values_mut() {
                        it.keep_running(self.network);
                    }
                }
            });
            let _working = working;
            work();
        });
    }

    /// Ends the host's processes, and with them its end of the mesh.
    pub fn cut_power(&self, host: usize) {
        self.network.host(host).kill_all();
        let mut delete = Command::new("ip");
        delete.args(["link", "delete", "tidewall0"]);
        self.network.host(host).start(delete).wait();
    }

    fn follow_orders(&self, pool: &mut Pool) {
        let orders: Orders = disk::load(&self.fleet.path(ORDERS_FILE)).unwrap().unwrap();
        let before = pool.workers.clone();
        let is_doomed = |host: &mut Host| orders.state_of(host) == InstanceState::Terminating;
        for worker in pool.workers.extract_if(.., is_doomed) {
            let mut daemon = self.daemons().remove(worker.name.as_str()).unwrap();
            daemon.kill();
            self.cut_power(daemon.host);
            pool.free.push_back(daemon.host);
        }
        let attached =
            pool.workers.iter().filter(|it| orders.state_of(it) == InstanceState::Attached);
        if self.fleet.path(WORKER_SETTINGS).exists()
            && attached.count() < orders.desired as usize
            && let Some(host) = pool.free.pop_front()
        {
            pool.launch_count += 1;
            let (name, launched_at) =
                (format!("node-{}", pool.launch_count), SystemTime::now().into());
            self.add_agent(&name, host, &format!("--settings {WORKER_SETTINGS}"));
            pool.workers.push(Host { name: name.parse().unwrap(), launched_at });
        }
        if pool.workers != before {
            disk::save(&self.fleet.path(HOSTS_FILE), &pool.workers, Survives::Crash).unwrap();
        }
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        for (name, daemon) in self.daemons().iter_mut() {
            daemon.kill();
            if std::thread::panicking() {
                eprintln!("--- {name}\n{}", daemon.last_lines(15));
            }
        }
        for host in COORDINATORS.start..HOST_COUNT {
            self.network.host(host).kill_all();
        }
    }
}
