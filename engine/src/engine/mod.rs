//! The type that owns the fleet and the engine's parts, and runs the round.

mod commands;
mod keys;
mod queries;

use std::net::IpAddr;
use std::ops::ControlFlow;
use std::time::Duration;

use planner::controllers::acme::{self, AcmeRequest, Answer, Fault};
use planner::controllers::backups::{self, BackupJob};
use planner::operations::migrate::{self, Transfer};
use planner::operations::package::{self, InstallerCall};
use planner::round::Planner;
use planner::step::Step;
use shared::api::recovery::HoldCause;
use shared::base::ids::{BackupNumber, FleetId, Generation, GroupName, NodeId};
use shared::base::units::{Moment, Now};
use shared::spec::backup::Subject;
use shared::wire::backup::BackedUp;
use shared::wire::copy::Copied;
use shared::wire::package::InstallerReport;
use shared::wire::{Fence, Problem};
use state::fleet::disruptions::Disruptions;
use state::fleet::{Fleet, Write};
use state::observed::installers::{CoordinatorHost, InstallerAnswer};
use state::observed::{Coordinator, Observed};
use state::records::{Record, TransferId};

use crate::calls::{NodeCalls, Sign};
use crate::contact::Contact;
use crate::hold::HoldState;
use crate::messages::{News, Order};
use crate::providers::{ProviderAnswer, ProviderRequest, Providers};
use crate::reports::ReportIntake;

/// After a failed commit, how long the planner rests before it tries again by itself.
const STORE_RETRY: Duration = Duration::from_secs(1);

pub struct Engine {
    fleet: Fleet,
    observed: Observed,
    disruptions: Disruptions,
    planner: Planner,
    contact: Contact,
    calls: NodeCalls,
    providers: Providers,
    acme: acme::AcmeController,
    hold: HoldState,
    seed: u64,
    /// For the orders of the present round.
    fence: Fence,
    /// That of the last round.
    now: Now,
    dispatched_at: Moment,
    store_failure: Option<StoreFailure>,
}

struct StoreFailure {
    cause: String,
    retry_at: Moment,
}

/// What a round leaves its caller to do.
#[must_use]
pub struct Effects {
    /// After an error, every change since the last commit has been taken back.
    pub commit: Result<(), String>,
    pub orders: Vec<(NodeId, Order)>,
    /// The volume copies that should be under way now. Any other is to be dropped.
    pub transfers: Vec<Transfer>,
    /// Likewise for backups.
    pub backups: Vec<BackupJob>,
    /// And for an upgrade's calls.
    pub installers: Vec<InstallerCall>,
    pub provider_requests: Vec<(GroupName, ProviderRequest)>,
    pub acme_requests: Vec<AcmeRequest>,
}

impl AsMut<Engine> for Engine {
    fn as_mut(&mut self) -> &mut Engine {
        self
    }
}

fn first_fence(fleet: &Fleet) -> Fence {
    let counters = fleet.counters();
    Fence {
        fleet: counters.fleet,
        epoch: counters.epoch,
        generation: Generation(1),
        history: counters.event,
    }
}

/// Starting.
impl Engine {
    /// `seed` gives a new fleet its id, and every replica its id and port.
    pub fn new(records: Vec<Record>, seed: u64) -> Self {
        let fleet = Fleet::open(FleetId::from_bits(seed.rotate_left(32)), records);
        let (fence, hold) = (first_fence(&fleet), HoldState::new(&fleet));
        Self {
            fleet,
            observed: Observed::default(),
            disruptions: Disruptions::default(),
            planner: Planner::new(fence, seed),
            contact: Contact::new(),
            calls: NodeCalls::new(),
            providers: Providers::default(),
            acme: acme::AcmeController::default(),
            hold,
            seed,
            fence,
            now: Now::default(),
            dispatched_at: Moment::default(),
            store_failure: None,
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

    /// `provider` is its kind, for people to read.
    #[must_use]
    pub fn with_provider(mut self, group: GroupName, provider: &str) -> Self {
        self.providers.add(group, provider, &mut self.observed);
        self
    }

    /// For a store that is known to be empty, damaged or restored.
    #[must_use]
    pub fn holding(mut self, cause: HoldCause, now: Now) -> Self {
        self.hold.begin(cause, &mut self.fleet, now);
        self
    }
}

/// What comes in between rounds.
impl Engine {
    pub fn handle(&mut self, node: NodeId, news: News, now: Now) {
        let Self { fleet, observed, disruptions, calls, contact, .. } = self;
        let report = match calls.take_news(node, news, observed, now.moment) {
            Some(Sign::Heartbeat(report)) => {
                if let Some(report) = &report {
                    self.hold.check_progress(node, report, self.fence, fleet);
                }
                if contact.note_heartbeat(node, observed, now.moment) {
                    calls.hurry(node);
                }
                report
            }
            Some(Sign::Silence(why)) => {
                if contact.note_silence(node, why, fleet, observed, calls.heartbeat(), now.moment) {
                    self.providers.hurry(node, fleet);
                }
                None
            }
            Some(Sign::Report(report)) => Some(report),
            None => None,
        };
        if let Some(report) = report {
            let handovers = &self.planner.rollout.handovers;
            let mut intake =
                ReportIntake { fleet, observed, disruptions, calls, contact, handovers };
            intake.take(node, &report, now);
        }
    }

    pub fn take_provider_answer(&mut self, group: &GroupName, answer: ProviderAnswer, now: Now) {
        let Self { fleet, observed, providers, .. } = self;
        providers.take_provider_answer(group, answer, fleet, observed, now.moment);
    }

    pub fn take_acme_outcome(
        &mut self,
        request: &AcmeRequest,
        outcome: Result<Answer, Fault>,
        now: Now,
    ) {
        self.acme.take(&mut self.fleet, request, outcome, now);
    }

    pub fn take_transfer(&mut self, id: TransferId, result: Result<Copied, String>) {
        let running: Vec<_> =
            self.fleet.running_operations().map(|operation| operation.id).collect();
        self.observed.transfers.retain(|id, _| running.contains(&id.operation));
        self.observed.transfers.insert(id, result);
    }

    pub fn take_backup(
        &mut self,
        subject: Subject,
        number: BackupNumber,
        result: Result<BackedUp, String>,
    ) {
        self.observed.backups.insert(subject, (number, result));
        self.fleet.mark_copies();
    }

    pub fn take_installer_answer(
        &mut self,
        call: &InstallerCall,
        result: Result<InstallerReport, Problem>,
    ) {
        let (operation, host, number) = call.id();
        let answers = &mut self.observed.installers;
        answers.retain(|(earlier, _), _| *earlier >= operation);
        answers.insert((operation, host), InstallerAnswer { count: number + 1, result });
    }

    pub fn observe_coordinator_hosts(&mut self, all: Vec<CoordinatorHost>) {
        self.observed.coordinator_hosts = all;
    }

    pub fn observe_coordinators(&mut self, all: Vec<Coordinator>) {
        if self.observed.coordinators != all {
            self.fleet.mark_upkeep();
        }
        self.observed.coordinators = all;
    }
}

/// The round.
impl Engine {
    /// Plans, commits, and only then acts. `owner` is the engine or whatever holds it, so that
    /// `commit` can reach its store and read the engine.
    ///
    /// `commit` is called once, even with nothing to write, and says whether the writes are stored.
    /// It breaks if this coordinator no longer leads. The engine is then of no further use.
    pub fn round<O: AsMut<Self>, B>(
        owner: &mut O,
        clock: impl Fn(&O) -> Now,
        commit: impl FnOnce(&mut O, &[Write]) -> ControlFlow<B, Result<(), String>>,
    ) -> ControlFlow<B, Effects> {
        let now = clock(owner);
        let writes = owner.as_mut().plan(now);
        let commit = commit(owner, &writes)?;
        let (now, engine) = (clock(owner), owner.as_mut());
        ControlFlow::Continue(Effects {
            orders: engine.act(commit.clone(), now),
            transfers: engine.transfers(),
            backups: engine.backups(),
            installers: engine.installer_calls(),
            provider_requests: engine.provider_requests(now),
            acme_requests: engine.acme_requests(now),
            commit,
        })
    }

    /// Takes every step that is possible now, and returns what must be committed for them.
    fn plan(&mut self, now: Now) -> Vec<Write> {
        self.now = now;
        let Self { fleet, observed, planner, contact, providers, hold, .. } = self;
        contact.watch_for_pause(fleet, observed, planner, now.moment);
        fleet.mark_services(self.calls.take_postponed(now.moment));
        // An operator's change tries the store at once, and all that has waited for it goes along.
        let resting = self.store_failure.as_ref().is_some_and(|it| now.moment < it.retry_at)
            && fleet.uncommitted().is_empty();
        if resting {
            return Vec::new();
        }
        self.store_failure = None;
        if hold.is_holding(fleet) {
            hold.record(fleet, now);
        } else {
            hold.note_planned();
            contact.review(fleet, observed, &mut planner.rollout, providers, now);
            planner.advance(&mut Step { fleet, observed, now, fence: self.fence });
        }
        fleet.uncommitted()
    }

    /// Ends the round. If the commit failed, everything since the last one is taken back.
    fn act(&mut self, commit: Result<(), String>, now: Now) -> Vec<(NodeId, Order)> {
        let disruptions = self.fleet.take_disruptions();
        match commit {
            Ok(()) => {
                self.fleet.confirm();
                // A result has been recorded once its backup no longer runs.
                self.observed.backups.retain(|subject, _| {
                    self.fleet.backups_of(subject).is_some_and(|it| it.running.is_some())
                });
                for disruption in disruptions {
                    self.disruptions.add(disruption, 1, &self.fleet);
                }
                self.fence.history = self.fleet.counters().event;
                if self.store_failure.is_none() {
                    self.contact.clear_arrivals();
                }
                if self.hold.has_new_epoch(&self.fleet) {
                    self.begin_epoch(now.moment);
                }
            }
            Err(cause) => {
                self.fleet.undo();
                self.planner.rollout.revert(&self.fleet, self.fence);
                self.store_failure =
                    Some(StoreFailure { cause, retry_at: now.moment + STORE_RETRY });
            }
        }
        let orders = self.dispatch(now.moment);
        self.dispatched_at = now.moment;
        self.fence.generation = self.fence.generation.next();
        orders
    }

    /// Once the new epoch is on disk. All that the planner remembers is of the time before it.
    fn begin_epoch(&mut self, now: Moment) {
        self.fence = first_fence(&self.fleet);
        self.seed = self.seed.wrapping_add(self.fence.epoch.0);
        self.planner = Planner::new(self.fence, self.seed);
        self.hold.begin_epoch(&self.fleet);
        self.fleet.mark_everything();
        self.contact.begin_epoch(&self.fleet, &mut self.observed, now);
    }

    fn dispatch(&mut self, now: Moment) -> Vec<(NodeId, Order)> {
        let Self { fleet, observed, calls, .. } = self;
        let mut orders = calls.watch_orders(fleet, observed, self.fence, now);
        for (node, order) in &orders {
            if matches!(order, Order::Forget) {
                self.contact.forget(*node);
            }
        }
        if self.hold.allows_orders(fleet) {
            let routing = &mut self.planner.rollout.routing;
            orders.extend(calls.workload_orders(fleet, observed, self.fence, now));
            orders.extend(calls.proxy_orders(fleet, observed, routing, self.fence, now));
        }
        orders
    }

    fn transfers(&self) -> Vec<Transfer> {
        if !self.hold.allows_orders(&self.fleet) {
            return Vec::new();
        }
        migrate::transfers(&self.fleet, &self.observed)
    }

    fn backups(&self) -> Vec<BackupJob> {
        if !self.hold.allows_orders(&self.fleet) {
            return Vec::new();
        }
        backups::jobs(&self.fleet, &self.observed)
    }

    fn installer_calls(&self) -> Vec<InstallerCall> {
        if !self.hold.allows_orders(&self.fleet) {
            return Vec::new();
        }
        package::installer_calls(&self.fleet, &self.observed)
    }

    fn provider_requests(&mut self, now: Now) -> Vec<(GroupName, ProviderRequest)> {
        if !self.hold.allows_orders(&self.fleet) {
            return Vec::new();
        }
        self.providers.requests(&self.fleet, &mut self.observed, now.moment)
    }

    fn acme_requests(&mut self, now: Now) -> Vec<AcmeRequest> {
        if self.store_failure.is_some() || !self.hold.allows_orders(&self.fleet) {
            return Vec::new();
        }
        self.acme.requests_due(
            &self.fleet,
            &self.observed,
            self.planner.rollout.routing.fence_of_certificates(),
            now,
        )
    }

    /// Whether a change to very many nodes is still on its way to them.
    pub fn is_in_wave(&self) -> bool {
        self.calls.is_in_wave()
    }

    /// How long news may wait for its round, if at all.
    pub fn gathering_time(&self) -> Option<Duration> {
        self.calls.gathering_time()
    }

    /// When a round is next needed even if no news comes.
    pub fn wake_at(&self) -> Option<Moment> {
        let Self { fleet, observed, contact, .. } = self;
        let retry_at = self.store_failure.as_ref().map(|failure| failure.retry_at);
        if self.hold.is_holding(fleet) {
            return earliest([retry_at, contact.next_pulse(fleet)]);
        } else if self.hold.is_unplanned() {
            return retry_at.or(Some(self.dispatched_at));
        }
        let planning = retry_at.or_else(|| {
            let loss = contact.next_loss(fleet, observed);
            earliest([self.planner.wake_at(), loss, observed.brake.lifts_at()])
        });
        earliest([
            planning,
            contact.next_pulse(fleet),
            self.calls.wake_at(fleet, self.dispatched_at),
            self.providers.wake_at(),
            self.acme.wake_at(self.dispatched_at),
        ])
    }
}

fn earliest(times: impl IntoIterator<Item = Option<Moment>>) -> Option<Moment> {
    times.into_iter().flatten().min()
}
