//! Has requests wait at the proxies while a service is about to have a replica again.
//!
//! A planned stop: watch → shut each layer of callers, and let its requests end → stop and start →
//! release from the inside out. After a crash, only the service's own requests wait.

mod prepare;

use shared::spec::volume::SlotId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) use prepare::may_stop;
use rand::Rng;
use shared::base::ids::{NodeId, QueueId, ServiceName};
use shared::base::proxy_text::QUEUE_MAP;
use shared::base::units::{Moment, Period};
use shared::haproxy::queue::Scope;
use shared::haproxy::render::RenderFormat;
use state::fleet::Fleet;
use state::observed::{Condition, Observed};
use state::records::{Assignment, MigrationStep, QueueStep, Queued, Queueing, Replica, Service};

use super::WaitKind;
use super::pass::Handover;

/// Outlasts the pause between HAProxy's checks of a server that is down.
const RETURN_TIME: Duration = Duration::from_secs(2);
/// Once one restarted replica of a caller serves, its requests wait no longer than this for the others.
const STRAGGLER_TIME: Duration = Duration::from_secs(5);
/// The operation waits this long for restarted callers, also when no request does.
const RESTART_TIME: Duration = Duration::from_secs(30);
/// For a replica whose requests have been waited for before it was withdrawn.
const LAST_DRAIN: Period = Period::seconds(1);

/// Losing it only restarts timers. The proxies keep their own.
#[derive(Debug, Clone, Copy)]
pub(super) struct QueueClock {
    /// Of the first attempt.
    began: Moment,
    /// When the present attempt began, its first layer was shut, or the replica came back from a crash.
    since: Moment,
    /// When it came back in a planned change.
    back_at: Option<Moment>,
    pub wake_at: Option<Moment>,
}

pub(super) type QueueClocks = BTreeMap<ServiceName, QueueClock>;

/// Those that send it requests.
fn proxies_of<'a>(
    fleet: &'a Fleet,
    observed: &'a Observed,
    name: &'a ServiceName,
) -> impl Iterator<Item = NodeId> {
    let is_routed = fleet.service(name).is_some_and(|it| it.has_backend());
    let edges = fleet.edges().filter(move |_| is_routed).map(|edge| edge.id);
    edges.chain(observed.callers_of(fleet, name))
}

/// Who is queued for a planned stop of the services. The error is a proxy that cannot queue.
pub(crate) fn layers(
    fleet: &Fleet,
    observed: &Observed,
    stopping: &[&ServiceName],
) -> Result<Vec<Vec<Queued>>, NodeId> {
    let layers = fleet.queue_layers(stopping);
    let lacks_script = |proxy: &NodeId| {
        let running = observed.node(*proxy).proxy().filter(|it| it.basis.worker.is_some());
        fleet.settings().render_format < RenderFormat::V2
            || running.is_some_and(|it| !it.inventory.contains(QUEUE_MAP))
    };
    let members = layers.iter().flatten();
    let unable = members.flat_map(|it| proxies_of(fleet, observed, &it.service)).find(lacks_script);
    unable.map_or(Ok(layers), Err)
}

/// The `queue` of each service that waits in it.
fn limits(fleet: &Fleet, queueing: &Queueing) -> impl Iterator<Item = Duration> {
    queueing.members().filter_map(|name| Some(fleet.service(name)?.spec.queue?.duration()))
}

/// How long a withdrawn replica of the service may keep its requests.
pub(super) fn drain_of(fleet: &Fleet, service: &Service) -> Period {
    let is_quiet = fleet
        .planned_queueing_of(service.name())
        .is_some_and(|it| it.step == QueueStep::Down && it.stops(service.name()));
    if is_quiet { service.spec.drain.min(LAST_DRAIN) } else { service.spec.drain }
}

/// The same for one that is restarted in place. If requests wait for it, half of their time is kept
/// for its start.
pub(super) fn restart_drain_of(fleet: &Fleet, service: &Service) -> Period {
    let is_quiet = fleet.planned_queueing_of(service.name()).is_some_and(|it| {
        it.step == QueueStep::Releasing
            && service.spec.restart_with.iter().any(|used| it.stops(used))
    });
    let is_awaited = fleet.queueing(service.name()).is_some_and(|it| it.step == QueueStep::Down);
    let half = service.spec.queue.filter(|_| is_awaited).map(|it| Period::from(it.duration() / 2));
    let limits = is_quiet.then_some(LAST_DRAIN).into_iter().chain(half);
    limits.fold(drain_of(fleet, service), Period::min)
}

/// Whether the service's requests are waiting for one that it calls.
pub(super) fn is_queued_caller(fleet: &Fleet, name: &ServiceName) -> bool {
    fleet.planned_queueing_of(name).is_some_and(|it| !it.stops(name) && !it.is_preparing())
}

/// Whether proxies can get an answer from it, as far as anyone knows.
fn is_usable(replica: &Replica) -> bool {
    replica.exposed && replica.phase.is_rendered() && !replica.has_exited
}

impl Handover<'_, '_> {
    fn queue_clock(&mut self) -> &mut QueueClock {
        let now = self.step.now.moment;
        let fresh = QueueClock { began: now, since: now, back_at: None, wake_at: None };
        self.queue_clocks.entry(self.name.clone()).or_insert(fresh)
    }

    /// Whether that time has come. If not, the service is looked at again then.
    fn has_reached(&mut self, at: Moment) -> bool {
        let has_reached = at <= self.step.now.moment;
        if !has_reached {
            let clock = self.queue_clock();
            clock.wake_at = Some(clock.wake_at.map_or(at, |known| known.min(at)));
        }
        has_reached
    }

    fn log_queue(&mut self, what: impl std::fmt::Display) {
        let operation = self.step.fleet.operation_on_service(self.name).map(|it| it.id);
        self.step.fleet.log(self.step.now, operation, format!("{}: {what}", self.name));
    }

    fn new_queue_id(&mut self) -> QueueId {
        QueueId::from_bits(self.rng.random())
    }

    fn end_queueing(&mut self) {
        self.queue_clocks.remove(self.name);
        self.step.fleet.forget_queueing(self.name.clone());
    }
}

/// For the end of a pass, when its replicas are as far as they can come.
pub(super) fn advance(handover: &mut Handover, service: Option<&Service>) {
    if let Some(queueing) = handover.step.fleet.queueing(handover.name).cloned() {
        match service.filter(|service| is_expected(handover, service, &queueing)) {
            Some(_) if queueing.is_preparing() && handover.is_stop_prepared => {}
            Some(service) if !queueing.is_preparing() => follow(handover, service, queueing),
            _ => handover.end_queueing(),
        }
    }
    if let Some(service) = service.filter(|_| handover.step.fleet.queueing(handover.name).is_none())
    {
        begin_if_down(handover, service);
    }
}

/// Whether a replica is meant to run where the queue waits for one, and can. A stateless slot
/// on a lost node is about to fail over.
fn is_expected(handover: &Handover, service: &Service, queueing: &Queueing) -> bool {
    let (fleet, observed) = (&*handover.step.fleet, handover.step.observed);
    // A migration whose target is lost goes back to where the data still is.
    let can_go_back = |slot| {
        fleet.migration_of(&SlotId::new(service.name(), slot)).is_some_and(|it| {
            it.step < MigrationStep::HandedOver && !observed.is_absent(fleet, it.from)
        })
    };
    let can_run = |it: &Assignment| {
        queueing.slot.is_none_or(|slot| slot == it.slot)
            && (service.can_move() || !observed.is_absent(fleet, it.node) || can_go_back(it.slot))
            && !observed.is_dormant(fleet, service, it.node)
    };
    let has_requests = fleet.is_proxied(service) || !queueing.party.is_empty();
    !service.leaving && has_requests && service.slots.iter().any(can_run)
}

fn begin_if_down(handover: &mut Handover, service: &Service) {
    let (fleet, traffic) = (&*handover.step.fleet, &service.spec.traffic);
    let own = || fleet.replicas_of(handover.name);
    if own().any(is_usable) || !own().any(|it| it.exposed) {
        return;
    }
    let has_other_servers = !(traffic.externals.is_empty()
        && service.published_externals.is_empty())
        || traffic.snippet.as_ref().is_some_and(|it| it.has_word("server"));
    let queueing = Queueing {
        service: handover.name.clone(),
        id: QueueId::from_bits(0),
        slot: None,
        layers: vec![vec![Queued { service: handover.name.clone(), scope: Scope::All }]],
        step: QueueStep::Down,
        party: Default::default(),
    };
    if service.spec.queue.is_some()
        && fleet.settings().render_format >= RenderFormat::V2
        && fleet.is_proxied(service)
        && !has_other_servers
        && is_expected(handover, service, &queueing)
    {
        let id = handover.new_queue_id();
        handover.step.fleet.set_queueing(Queueing { id, ..queueing });
    }
}

/// From the time that no replica serves.
fn follow(handover: &mut Handover, service: &Service, queueing: Queueing) {
    let (fleet, facts) = (&*handover.step.fleet, handover.facts());
    let is_back = fleet.replicas_of(handover.name).any(|it| match queueing.slot {
        // The others may have to serve before it can, so each layer waits for its own.
        Some(_) if !queueing.party.is_empty() => !it.phase.is_retiring(),
        // Any replica will do in place of a stateless one.
        Some(slot) => (it.slot == slot || !service.spec.run.persistent) && facts.is_available(it),
        None => is_usable(it) && handover.step.observed.condition(it) == Condition::Ready,
    });
    let limit = limits(fleet, &queueing).max().unwrap_or_default();
    let (since, is_planned) = (handover.queue_clock().since, queueing.slot.is_some());
    let step = match queueing.step {
        QueueStep::Releasing => return release(handover, queueing, since + limit),
        QueueStep::Down | QueueStep::RunOut if is_back && is_planned => {
            restart_stale_callers(handover, &queueing);
            let has_run_out = queueing.step == QueueStep::RunOut;
            let until = if has_run_out { since } else { since + limit };
            return release(handover, Queueing { step: QueueStep::Releasing, ..queueing }, until);
        }
        QueueStep::RunOut if is_back => return handover.end_queueing(),
        QueueStep::Down if is_back => QueueStep::Returning,
        QueueStep::Returning if !is_back => QueueStep::Down,
        QueueStep::Returning if handover.has_reached(since + RETURN_TIME) => {
            return handover.end_queueing();
        }
        QueueStep::Down if handover.has_reached(since + limit) => {
            if !queueing.layers.is_empty() {
                handover.log_queue("no replica is back in time, so its requests wait no longer");
            }
            QueueStep::RunOut
        }
        _ => return,
    };
    handover.queue_clock().since = handover.step.now.moment;
    // A replica that was back has ended the wait, so another crash begins a new one.
    let id = if step == QueueStep::Down { handover.new_queue_id() } else { queueing.id };
    handover.step.fleet.set_queueing(Queueing { id, step, ..queueing });
}

/// Those that stop with it start afresh anyway.
fn callers_to_restart<'a>(fleet: &'a Fleet, queueing: &'a Queueing) -> BTreeSet<&'a ServiceName> {
    let callers = queueing.stopping().flat_map(|it| fleet.restarted_with(it));
    callers.filter(|it| !queueing.stops(it)).collect()
}

/// Their pools still have connections to the replica that has gone.
fn restart_stale_callers(handover: &mut Handover, queueing: &Queueing) {
    let (fleet, observed) = (&*handover.step.fleet, handover.step.observed);
    let callers =
        callers_to_restart(fleet, queueing).into_iter().flat_map(|name| fleet.replicas_of(name));
    let stale = |replica: &Replica| {
        let is_running = !replica.phase.is_retiring() && !observed.node(replica.node).lost;
        let stale_pid = Some(observed.replica(replica)?.pid.filter(|_| is_running)?);
        Some(Replica { stale_pid, ..replica.clone() })
    };
    let stale: Vec<_> = callers.filter_map(stale).collect();
    for replica in stale {
        let operation = handover.constraints.operation;
        let (name, slot, used) = (&replica.service, replica.slot, handover.name);
        let message = format!("{name}/{slot} {}: restarting with {used}", replica.id);
        handover.step.fleet.log(handover.step.now, operation, message);
        handover.step.fleet.set_replica(replica);
    }
}

/// Of the first replica of those services that has yet to restart with the one that it uses.
fn node_of_stale_replica<'a>(
    fleet: &Fleet,
    services: impl Iterator<Item = &'a ServiceName>,
) -> Option<NodeId> {
    let mut replicas = services.flat_map(|name| fleet.replicas_of(name));
    replicas.find(|it| !it.phase.is_retiring() && it.stale_pid.is_some()).map(|it| it.node)
}

/// Opens the innermost layers, as far as none of their replicas is restarting.
fn release(handover: &mut Handover, mut queueing: Queueing, until: Moment) {
    let now = handover.step.now.moment;
    let back_at = *handover.queue_clock().back_at.get_or_insert(now);
    let is_impatient = handover.has_reached(back_at + STRAGGLER_TIME);
    let (fleet, facts) = (&*handover.step.fleet, handover.facts());
    let party = queueing.party.clone();
    let restarting_in = |layer: &[Queued]| {
        let is_served =
            |it: &&Queued| fleet.replicas_of(&it.service).any(|it| facts.is_available(it));
        let awaited = layer.iter().filter(|it| !(is_impatient && is_served(it)));
        let moved = layer.iter().filter(|it| party.contains(&it.service) && !is_served(it));
        let moved =
            moved.filter_map(|it| Some(fleet.service(&it.service)?.slots.first()?.node)).next();
        moved.or_else(|| node_of_stale_replica(fleet, awaited.map(|it| &it.service)))
    };
    while queueing.layers.pop_if(|layer| restarting_in(layer).is_none()).is_some() {}
    let awaited = queueing.layers.last().and_then(|layer| restarting_in(layer));
    let restarting = node_of_stale_replica(fleet, callers_to_restart(fleet, &queueing).into_iter());
    let is_unserved = |name: &&ServiceName| {
        party.contains(*name) && !fleet.replicas_of(name).any(|it| facts.is_available(it))
    };
    let unserved: Vec<_> = queueing.members().filter(is_unserved).cloned().collect();
    let awaited = awaited.filter(|_| !handover.has_reached(until)).or_else(|| {
        for name in unserved {
            let message = format!(
                "{name}: not every proxy has it back in time, so its requests wait no longer"
            );
            handover.step.fleet.log(handover.step.now, handover.constraints.operation, message);
        }
        queueing.layers.clear();
        restarting.filter(|_| !handover.has_reached(back_at + RESTART_TIME))
    });
    match awaited.zip(queueing.slot) {
        Some((node, slot)) => {
            handover.progress.slots_to_go += 1;
            handover.wait_in_slot(Assignment { slot, node }, WaitKind::StaleCallers);
            if handover.step.fleet.queueing(handover.name) != Some(&queueing) {
                handover.step.fleet.set_queueing(queueing);
            }
        }
        None => handover.end_queueing(),
    }
}
