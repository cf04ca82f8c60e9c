//! Whatever waits says what for.

use shared::base::ids::{NodeId, ReplicaId, ServiceName, Slot};
use shared::base::text::counted;
use shared::base::units::Moment;
use shared::spec::volume::SlotId;
use shared::wire::proxy::DrainState;
use shared::wire::replica::{RunState, Trouble};
use state::fleet::Fleet;
use state::observed::Observed;

use crate::placement::AssignmentError;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wait {
    pub slot: Slot,
    pub replica: Option<ReplicaId>,
    /// The node of the replica, or of the slot if it has none.
    pub home: NodeId,
    /// The node or proxy whose word is awaited.
    pub on: NodeId,
    pub kind: WaitKind,
    pub since: Moment,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaitKind {
    Ready,
    /// For a stuck replica that has been restarted, which is no operation's to mend.
    Recovery,
    Routing,
    Withdrawal,
    /// The replica is stopped at `until` even if it has not drained.
    Drain {
        drain_state: DrainState,
        until: Moment,
    },
    /// The replica is stuck, and another one's restart has not helped so far.
    Restart {
        until: Moment,
    },
    /// For the callers on a lost node to get no more requests, or until `until`.
    LostCallers {
        until: Moment,
    },
    /// For the slot's next artifact to reach its node, before the replica stops.
    Artifact,
    /// For a proxy to take an order about a queue.
    Queueing,
    /// For the requests to the service and its callers to end, before the replica stops.
    Quiet {
        count: u32,
    },
    /// One of those services is queued for another stop.
    OtherQueue,
    /// For the services that have it in `restart_with`.
    StaleCallers,
    Stop,
    /// The replica is gone; only its port is kept.
    Quarantine,
    /// The replica is on a lost node, and has been replaced. It is stopped if that node returns.
    Stranded,
    /// The slot has no replica of the wanted revision, and its node cannot start one.
    Node,
    /// The slot is on a node that has yet to join. Its group has the deadline for that.
    Arrival,
    /// The slot has its replica, on a node that is lost.
    Return,
    Room,
    /// For the disruption budget, which other slots are using.
    Turn,
    /// A replica that is to go is kept until enough others serve.
    Cover,
    /// A service that is being removed is kept until what calls it has stopped.
    Callers,
    /// For a gate or a canary of its operation, which says which.
    Gate,
    Repair(AssignmentError),
}

impl WaitKind {
    /// Steps that follow others are among them, because the budget counts only what the proxies route.
    pub fn is_on_a_proxy(self) -> bool {
        !matches!(
            self,
            Self::Ready
                | Self::Recovery
                | Self::Restart { .. }
                | Self::Artifact
                | Self::Stop
                | Self::Stranded
                | Self::Node
                | Self::Arrival
                | Self::Return
                | Self::Gate
                | Self::Repair(_)
        )
    }

    /// Whether an operation that changes the service must see it end.
    pub fn is_owed(self) -> bool {
        !matches!(
            self,
            Self::Quarantine
                | Self::Stranded
                | Self::Return
                | Self::Recovery
                | Self::Restart { .. }
        )
    }

    /// Whether it waits for other steps of the roll-out, and so has no deadline while they run.
    pub fn follows_others(self) -> bool {
        matches!(
            self,
            Self::OtherQueue
                | Self::Room
                | Self::Turn
                | Self::Cover
                | Self::Callers
                | Self::Node
                | Self::Gate
        )
    }
}

fn lender_elsewhere(fleet: &Fleet, name: &ServiceName, node: NodeId) -> Option<NodeId> {
    fleet.node_of_borrowed(&fleet.service(name)?.spec.run).filter(|home| *home != node)
}

impl Wait {
    pub fn ends_at(&self) -> Option<Moment> {
        match self.kind {
            WaitKind::Drain { until, .. }
            | WaitKind::LostCallers { until }
            | WaitKind::Restart { until } => Some(until),
            _ => None,
        }
    }

    /// Why its replica is not ready, with what it last printed.
    pub fn trouble<'a>(&self, fleet: &Fleet, observed: &'a Observed) -> Option<&'a Trouble> {
        let report = observed.replica(fleet.replica(self.replica?)?)?;
        report
            .unready
            .as_ref()
            .or(report.last_failure.as_ref())
            .filter(|_| report.state != RunState::Ready)
    }

    pub fn describe(&self, service: &ServiceName, fleet: &Fleet, observed: &Observed) -> String {
        let (slot, on) = (format!("{service}/{}", self.slot), fleet.node_name(self.on));
        let view = observed.node(self.on);
        let report = self.replica.and_then(|id| observed.replica(fleet.replica(id)?));
        let (what, detail) = match self.kind {
            WaitKind::Ready if report.is_some_and(|r| r.state == RunState::AwaitingArtifact) => {
                (format!("the artifact of {slot} to reach {on}"), None)
            }
            WaitKind::Ready
                if report.is_some_and(|r| r.state == RunState::Launching)
                    && fleet.local_ports_on(self.on).next().is_some()
                    && proxy_trouble(observed, self.on).is_some() =>
            {
                (
                    format!("the local proxy of {on} to listen for {slot}"),
                    proxy_trouble(observed, self.on),
                )
            }
            WaitKind::Ready | WaitKind::Recovery => {
                let trouble = self.trouble(fleet, observed);
                let uptime =
                    fleet.service(service).map(|service| service.spec.run.health.min_uptime);
                let uptime = uptime
                    .filter(|uptime| uptime.as_millis() > 0)
                    .map(|uptime| format!("`min_uptime` is {uptime}"));
                (
                    format!("{slot} to be ready on {on}"),
                    trouble.map(|t| format!("it {}", t.cause)).or(uptime),
                )
            }
            WaitKind::Routing => {
                let why = self.replica.and_then(|id| view.why_unrouted(id)).map(str::to_owned);
                (
                    format!("{on} to route to {slot}"),
                    why.or_else(|| proxy_trouble(observed, self.on)),
                )
            }
            WaitKind::Withdrawal => {
                (format!("{on} to withdraw the old {slot}"), proxy_trouble(observed, self.on))
            }
            WaitKind::Drain { drain_state, .. } => {
                (format!("the old {slot} to drain on {on}"), Some(describe_drain(drain_state)))
            }
            WaitKind::LostCallers { .. } => {
                (format!("the callers of the old {slot} on {on} to be replaced"), None)
            }
            WaitKind::Node | WaitKind::Return => {
                return self.describe_absence(service, fleet, observed);
            }
            WaitKind::Artifact => (format!("the artifact of {slot} to reach {on}"), None),
            WaitKind::Queueing => {
                (format!("{on} to queue requests for {slot}"), proxy_trouble(observed, self.on))
            }
            WaitKind::Quiet { count } => (
                format!("requests to {service} and its callers to end on {on}"),
                Some(describe_drain(DrainState::InFlight { count })),
            ),
            WaitKind::OtherQueue => return format!("another queue to open, before {slot} stops"),
            WaitKind::StaleCallers => {
                (format!("the callers of {service} to restart on {on}"), None)
            }
            WaitKind::Stop | WaitKind::Stranded => {
                (format!("the old {slot} to stop on {on}"), None)
            }
            WaitKind::Quarantine => (format!("{on} to forget the port of the old {slot}"), None),
            WaitKind::Arrival => {
                let group =
                    fleet.node(self.on).and_then(|node| observed.groups.get(&node.grant.group));
                let why = group.and_then(|group| group.trouble()).map(|why| format!(" ({why})"));
                return format!("{on} to join, and run {slot}{}", why.unwrap_or_default());
            }
            WaitKind::Callers => (format!("the last caller of {service} on {on} to stop"), None),
            WaitKind::Restart { .. } => {
                return format!(
                    "the replica that was restarted last to be ready, before {slot} is restarted too"
                );
            }
            WaitKind::Room if let Some(home) = lender_elsewhere(fleet, service, self.on) => {
                let slot = fleet.unique_slot(&SlotId::new(service, self.slot));
                return format!(
                    "`tidewall volume migrate {slot} --to {}`, where the volumes that it shares are",
                    fleet.node_name(home)
                );
            }
            WaitKind::Room => return format!("room for {slot} on {on}"),
            WaitKind::Turn => return format!("the turn of {slot}"),
            WaitKind::Gate => {
                return format!(
                    "the images, `before_deploy` commands or canaries that come before {slot}"
                );
            }
            WaitKind::Cover => {
                return format!("enough other replicas to serve before {slot} stops");
            }
            WaitKind::Repair(fault) => {
                return format!("{service} to be removed and applied again, because {fault}");
            }
        };
        match view.trouble(&on).or(detail) {
            Some(detail) => format!("{what} ({detail})"),
            None => what,
        }
    }

    fn describe_absence(&self, name: &ServiceName, fleet: &Fleet, observed: &Observed) -> String {
        let (slot, on, service) = (
            format!("{}/{}", fleet.unique_name(name), self.slot),
            fleet.node_name(self.on),
            fleet.service(name),
        );
        let data = service.and_then(|service| fleet.data_of(service, self.slot).next());
        let elsewhere = format!("room for {slot} on another node");
        let id = SlotId::new(name, self.slot);
        let mut standbys = fleet.standbys_of(&id).filter(|it| observed.node(it.node).answers());
        let remedy = if standbys.any(|it| observed.copy_of(it).is_some()) {
            Some("promote")
        } else {
            fleet.restorable(&id).map(|_| "restore")
        };
        match (fleet.node(self.on), data, remedy) {
            (None, Some(_), Some(verb)) => {
                format!("`tidewall volume {verb} {slot}`; {on} had its data, and has been removed")
            }
            (None, Some(volume), None) => format!(
                "`tidewall volume attach {0}`, or `tidewall volume purge {0}`, after which {slot} starts empty; \
                 {on} had its data, and has been removed",
                fleet.unique_volume(&volume.id)
            ),
            (None, None, _) => format!("{elsewhere}; {on} has been removed"),
            (Some(_), ..) if !observed.node(self.on).lost => {
                format!("{elsewhere}; {on} is being deleted")
            }
            (.., Some(verb)) => {
                format!(
                    "{on} to return, or `tidewall volume {verb} {slot} --host-is-off` once it is off for certain"
                )
            }
            _ if service.is_none_or(|service| !service.can_move()) => {
                format!("{on} to return, or `tidewall node rm --force {on}`; {slot} is persistent")
            }
            _ if fleet.is_frozen() => {
                format!("{on} to return, or `tidewall resume` so that {slot} can move")
            }
            _ if observed.brake.is_engaged() => {
                format!("{on} to return, or the brake to lift so that {slot} can move")
            }
            _ => format!("{on} to return, or {elsewhere}"),
        }
    }
}

/// Why a proxy is not taking renders.
pub fn proxy_trouble(observed: &Observed, edge: NodeId) -> Option<String> {
    let proxy = observed.node(edge).proxy()?;
    let rejection = proxy.rejection.as_ref().map(|rejection| rejection.message.clone());
    rejection.or(proxy.problem.clone())
}

fn describe_drain(drain_state: DrainState) -> String {
    match drain_state {
        DrainState::InFlight { count } => {
            format!("{} in flight", counted(count as usize, "request"))
        }
        DrainState::OldWorker { pid } => {
            format!("HAProxy's old worker {pid} still has connections")
        }
        DrainState::StillRouted => "it is still routed".into(),
    }
}
