//! The coordinator's logic, free of I/O. A round goes:
//!
//! 1. any number of [`Engine::handle`] calls, or one command;
//! 2. [`Engine::plan`], whose writes the caller commits;
//! 3. [`Engine::act`] with the outcome, whose orders the caller sends.
//!
//! So no order ever tells of a state that is not on disk.

mod absence;
mod acme;
mod commands;
mod contact;
mod coordinators;
mod dispatch;
mod groups;
mod hold;
mod lane;
mod manual;
mod pacing;
mod proxies;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

pub use groups::{Findings, ProviderRequest};
use lane::Lane;
use planner::round::Planner;
use planner::step::Step;
use planner::views::status::View;
use shared::api::status::Status;
use shared::base::digest::Digest;
use shared::base::ids::{FleetId, Generation, GroupName, NodeId};
use shared::base::units::{Moment, Now, Period};
use shared::haproxy::render::Render;
use shared::wire::node::NodeReport;
use shared::wire::proxy::{ApplyAck, ApplyRequest};
use shared::wire::replica::WantedSet;
use shared::wire::{Fence, Problem};
use state::fleet::disruptions::Disruptions;
use state::fleet::{Fleet, Write};
use state::observed::Observed;
use state::records::Record;

/// After a failed commit, how long the planner rests before it tries again by itself.
const STORE_RETRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Order {
    /// Watch this node's agent from now on, and try it at once.
    Watch {
        address: SocketAddr,
        heartbeat: Period,
    },
    /// The node has been removed.
    Forget,
    PutReplicas(Box<WantedSet>),
    ShipBlob(Digest),
    Apply(Box<ApplyRequest>),
    FetchRender,
}

#[derive(Debug)]
pub enum News {
    /// A heartbeat, with a report if anything has changed.
    Heard(Option<Arc<NodeReport>>),
    Silent(Problem),
    ReplicasPut(Result<Arc<NodeReport>, Problem>),
    BlobShipped(Result<Arc<NodeReport>, Problem>),
    Applied(Result<Box<ApplyAck>, Problem>),
    RenderFetched(Result<Arc<Render>, Problem>),
}

/// The calls to one node: one of each kind at a time, always towards the newest target.
struct Peer {
    replicas: Lane,
    blobs: Lane,
    proxy: Lane,
    /// The fence at which its wanted set last changed.
    wanted: Fence,
    /// The fence of the last set that was sent, unless that call has failed.
    offered: Option<Fence>,
    /// Renders that it may name as its baseline.
    renders: Vec<Arc<Render>>,
    /// The routing fence that its last apply was for.
    attempted: Option<Fence>,
    /// An applied render that it could not hand over.
    unreadable: Option<Digest>,
}

pub struct Engine {
    fleet: Fleet,
    observed: Observed,
    planner: Planner,
    acme: planner::controllers::acme::Caller,
    providers: BTreeMap<GroupName, groups::ProviderLane>,
    /// That of the last round.
    now: Now,
    /// For the orders of the present round.
    fence: Fence,
    peers: BTreeMap<NodeId, Peer>,
    /// Nodes that may be owed a call.
    due: BTreeSet<NodeId>,
    pacing: pacing::Pacing,
    /// Members whose last call failed.
    silent: BTreeSet<NodeId>,
    /// Those of them that are not yet lost.
    fading: BTreeSet<NodeId>,
    /// Nodes that have become eligible, and so may lack their global services.
    arrived: BTreeSet<NodeId>,
    heartbeat: Period,
    /// A round that comes long after it shows that this process was paused.
    planned_at: Option<Moment>,
    longest_gap: Duration,
    was_braking: bool,
    dispatched_at: Moment,
    store_failure: Option<StoreFailure>,
    disruptions: Disruptions,
    hold_state: hold::HoldState,
}

struct StoreFailure {
    cause: String,
    retry_at: Moment,
}

impl Engine {
    /// `seed` gives a new fleet its id, and every replica its id and port.
    pub fn new(records: Vec<Record>, seed: u64) -> Self {
        let fleet = Fleet::open(FleetId::from_bits(seed.rotate_left(32)), records);
        let counters = fleet.counters();
        let fence = Fence {
            fleet: counters.fleet,
            epoch: counters.epoch,
            generation: Generation(1),
            history: counters.event,
        };
        Self {
            fleet,
            observed: Observed::default(),
            planner: Planner::new(fence, seed),
            acme: Default::default(),
            providers: BTreeMap::new(),
            now: Now::default(),
            fence,
            peers: BTreeMap::new(),
            due: BTreeSet::new(),
            pacing: Default::default(),
            silent: BTreeSet::new(),
            planned_at: None,
            longest_gap: Duration::MAX,
            was_braking: false,
            fading: BTreeSet::new(),
            arrived: BTreeSet::new(),
            heartbeat: Period::ZERO,
            dispatched_at: Moment::default(),
            store_failure: None,
            disruptions: Disruptions::default(),
            hold_state: hold::HoldState::new(state::records::Mark::of(counters), seed),
        }
    }

    /// The caller has stored the new epoch, so no failure of a later commit can take it back.
    #[must_use]
    pub fn with_epoch_committed(mut self) -> Self {
        self.fleet.confirm();
        self
    }

    /// A node at this address shares its host with the coordinator, and is never deleted.
    #[must_use]
    pub fn at_address(mut self, address: IpAddr) -> Self {
        self.observed.coordinator = Some(address).filter(|address| !address.is_loopback());
        self
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn disruptions(&self) -> &Disruptions {
        &self.disruptions
    }

    pub fn cannot_store(&self) -> bool {
        self.store_failure.is_some()
    }

    pub fn view(&self) -> View<'_> {
        View {
            fleet: &self.fleet,
            observed: &self.observed,
            rollout: &self.planner.rollout,
            groups: &self.planner.groups,
            now: self.now,
        }
    }

    pub fn status(&self) -> Status {
        let warning =
            |failure: &StoreFailure| format!("no change can be stored: {}", failure.cause);
        self.view()
            .status(self.store_failure.iter().map(warning).chain(self.hold_notice()).collect())
    }

    /// Takes every step that is possible now, and returns what must be committed for them.
    pub fn plan(&mut self, now: Now) -> Vec<Write> {
        self.now = now;
        self.watch_for_pause(now);
        self.fleet.mark_services(self.pacing.take_due(now.moment));
        // An operator's change tries the store at once, and all that has waited for it goes along.
        let resting = self.store_failure.as_ref().is_some_and(|it| now.moment < it.retry_at)
            && self.fleet.uncommitted().is_empty();
        if !resting && self.is_holding() {
            self.store_hold(now);
        } else if !resting {
            self.hold_state.unplanned = false;
            self.review_contacts(now);
            let Self { fleet, observed, fence, .. } = self;
            self.planner.advance(&mut Step { fleet, observed, now, fence: *fence });
        }
        if !resting {
            self.store_failure = None;
        }
        self.fleet.uncommitted()
    }

    /// Ends the round. If the commit failed, everything since the last one is taken back.
    pub fn act(&mut self, commit: Result<(), String>, now: Now) -> Vec<(NodeId, Order)> {
        let disruptions = self.fleet.take_disruptions();
        match commit {
            Ok(()) => {
                self.fleet.confirm();
                disruptions
                    .into_iter()
                    .for_each(|disruption| self.disruptions.add(disruption, 1, &self.fleet));
                self.fence.history = self.fleet.counters().event;
                if self.store_failure.is_none() {
                    self.arrived.clear();
                }
                if self.has_new_epoch() {
                    self.take_charge(now);
                }
            }
            Err(cause) => {
                self.fleet.undo();
                self.planner.rollout.revert(&self.fleet, self.fence);
                self.store_failure =
                    Some(StoreFailure { cause, retry_at: now.moment + STORE_RETRY });
            }
        }
        let orders = self.dispatch(now);
        self.dispatched_at = now.moment;
        self.fence.generation = self.fence.generation.next();
        orders
    }

    /// Whether a change to very many nodes is still on its way to them.
    pub fn is_in_wave(&self) -> bool {
        self.pacing.is_in_wave()
    }

    /// How long news may wait for its round, if at all.
    pub fn gathering_time(&self) -> Option<Duration> {
        self.pacing.gathering_time()
    }

    /// When a round is next needed even if no news comes.
    pub fn wake_at(&self) -> Option<Moment> {
        let retry_at = self.store_failure.as_ref().map(|failure| failure.retry_at);
        if self.is_holding() {
            return retry_at.into_iter().chain(self.next_pulse()).min();
        } else if self.hold_state.unplanned {
            return retry_at.or(Some(self.dispatched_at));
        }
        let planning = match &self.store_failure {
            Some(failure) => Some(failure.retry_at),
            None => [self.planner.wake_at(), self.next_loss(), self.observed.brake.lifts_at()]
                .into_iter()
                .flatten()
                .min(),
        };
        let edges = self.fleet.edges().chain(self.fleet.local_proxies()).map(|proxy| &proxy.id);
        let peers = self.due.iter().chain(edges).filter_map(|node| self.peers.get(node));
        let lanes = peers.flat_map(|peer| [&peer.replicas, &peer.blobs, &peer.proxy]);
        lanes
            .filter_map(|lane| lane.rests_until(self.dispatched_at))
            .chain(planning)
            .chain(self.pacing.wake_at())
            .chain(self.next_pulse())
            .chain(self.next_provider_request())
            .chain(self.acme.wake_at(self.dispatched_at))
            .min()
    }
}
