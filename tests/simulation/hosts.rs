//! A made-up host: the real supervisor, over imagined processes and an imagined disk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use agent::supervisor::{History, Supervisor};
use shared::base::ids::{BootId, ReplicaId, StandbyId};
use shared::base::units::Moment;
use shared::spec::volume::VolumeId;
use shared::wire::node::{HostReport, NodeReport, ReportVersion};
use shared::wire::replica::{Restart, Trouble, WantedReplica, WantedSet};
use shared::wire::standby::WantedStandby;

use crate::copies::Content;
use crate::illness::Health;
use crate::proxy::{Proxy, Setup};

pub struct Process {
    pub replica: Arc<WantedReplica>,
    pub pid: u32,
    pub health: Health,
}

impl Process {
    /// The first word of its command says how it behaves.
    pub fn does(&self, behaviour: &str) -> bool {
        self.replica.command[0] == behaviour
    }

    pub fn is_task(&self) -> bool {
        self.replica.restart == Restart::Never
    }
}

/// What is on the disk for one replica.
#[derive(Default)]
pub struct Folder {
    pub history: History,
    /// How it ended while no agent ran.
    pub ending: Option<Trouble>,
}

#[derive(Default)]
pub struct Host {
    pub name: String,
    pub is_edge: bool,
    pub supervisor: Supervisor,
    /// Each start of the agent has another.
    pub boot: u64,
    pub is_agent_down: bool,
    /// Launches that wait for the local proxy.
    pub waiting: Vec<Arc<WantedReplica>>,
    pub processes: BTreeMap<ReplicaId, Process>,
    pub setup: Setup,
    pub proxy: Option<Proxy>,
    pub is_measuring: bool,
    pub wanted: Option<WantedSet>,
    pub folders: BTreeMap<ReplicaId, Folder>,
    /// The last write that each holds.
    pub volumes: BTreeMap<VolumeId, u64>,
    pub standbys: BTreeMap<StandbyId, Content>,
    /// Volumes that share their files with a standby.
    pub sharing: BTreeMap<VolumeId, StandbyId>,
    /// Each with the boot that has begun on it.
    pub duties: Vec<(u64, WantedStandby)>,
    pub full_until: Moment,
    pub facts: HostReport,
    pub reboot_count: usize,
    pub is_cut_off: bool,
    /// So no tunnel to it comes up.
    pub drops_udp: bool,
    pub was_silent: bool,
    /// The replicas that were given up while this node was lost, when its local proxy did not count.
    pub overlooked: BTreeSet<ReplicaId>,
    pub heard_at: Moment,
    /// When a coordinator last reached it, as of its last check of a replica.
    pub contact_at: Moment,
    pub is_alone: bool,
    sequence: u64,
}

impl Host {
    pub fn new(name: &str, is_edge: bool, setup: Setup) -> Self {
        let facts = HostReport { can_reboot: true, ..HostReport::default() };
        let proxy = is_edge.then(|| Proxy::new(setup));
        Self { name: name.into(), is_edge, setup, proxy, facts, ..Self::default() }
    }

    pub fn answers(&self) -> bool {
        !(self.is_cut_off || self.is_agent_down)
    }

    /// A request through a local proxy ends with its caller, and a caller is promised nothing of a
    /// service that had gone before it started.
    pub fn forget_finished_calls(&mut self, now: Moment) {
        let Some(proxy) = self.proxy.as_mut().filter(|_| !self.is_edge) else { return };
        let calls = self.processes.values().flat_map(|process| &process.replica.calls);
        let called: BTreeSet<_> = calls.filter_map(|call| proxy.called_at(call)).cloned().collect();
        let old = proxy.old_workers.iter_mut().map(|old| &mut old.in_flight);
        for servers in old.chain(proxy.worker.as_mut().map(|worker| &mut worker.servers)) {
            servers.retain(|at, server| called.contains(&at.backend) || !server.is_draining());
        }
        let has_servers =
            |backend: &str| proxy.worker.iter().any(|it| it.servers_of(backend).next().is_some());
        proxy.proven.retain(|backend| called.contains(backend) || has_servers(backend.as_str()));
        proxy.tidy(now);
    }

    pub fn report(&mut self) -> NodeReport {
        self.sequence += 1;
        NodeReport {
            version: ReportVersion { boot: BootId::from_bits(self.boot), sequence: self.sequence },
            agent_version: String::new(),
            workloads: self.supervisor.report(),
            proxy: self.proxy.as_ref().map(Proxy::report),
            host: self.facts.clone(),
            gauges: self.proxy.iter().flat_map(|proxy| proxy.gauges.values().copied()).collect(),
        }
    }
}
