//! Which calls to the CA are due. They follow from the committed records, so a restart goes on with
//! the same account and the same orders.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::time::Duration;

use shared::acme::AcmeSpec;
use shared::ids::NodeId;
use shared::route::Host;
use shared::units::{Moment, Period, Timestamp};
use shared::wire::Fence;

use super::outcomes::{self, Answer, Fault, FaultKind};
use crate::Now;
use crate::fleet::{AcmeAccount, AcmeHost, AcmeOrder, Fleet, Node};
use crate::observed::Observed;

const MAX_CALLS_IN_FLIGHT: usize = 4;
const MAX_OPEN_ORDERS: usize = 50;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_POLL_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// About ten minutes.
const MOST_POLLS: u32 = 45;
/// Due times are on the wall clock, which may jump.
const LONGEST_SLEEP: Period = Period::seconds(600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Call {
    /// Creates an account, or gives this one the table's e-mail address.
    Register(Option<AcmeAccount>),
    Open(AcmeAccount),
    /// Has the CA check the challenge, and takes the order as far as it can go now.
    Pursue(AcmeAccount, AcmeOrder),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Errand {
    pub spec: AcmeSpec,
    pub host: Host,
    pub call: Call,
}

/// A call that is repeated waits longer each time, even if no outcome of it could be stored.
#[derive(Debug)]
struct Repeat {
    call: Discriminant<Call>,
    count: u32,
    not_before: Moment,
}

/// The memory between calls. Losing it costs nothing.
#[derive(Debug, Default)]
pub struct Caller {
    in_flight: BTreeMap<Host, Call>,
    repeats: BTreeMap<Host, Repeat>,
    wake_at: Option<Moment>,
}

impl AcmeHost {
    /// When its next call may be made.
    pub(super) fn due_at(&self, fleet: &Fleet, spec: &AcmeSpec) -> Timestamp {
        let issued = self.issued.as_ref();
        let resting = issued.filter(|_| self.order.is_none() && !self.renewal_requested);
        let revision = fleet.settings().proxy_revision;
        let pause = self.setback.as_ref().filter(|it| it.proxy_revision == revision);
        let renewal = resting.map(|issued| issued.renews_at(spec));
        renewal.max(pause.map(|it| it.retry_at)).unwrap_or_default()
    }

    /// A proxy that could answer the CA's request wrongly. The challenges were last rendered at
    /// `since`. A lost proxy may still serve, but it is not allowed to let a certificate expire.
    pub(super) fn awaited_edge(
        &self,
        fleet: &Fleet,
        observed: &Observed,
        since: Fence,
        now: Now,
    ) -> Option<NodeId> {
        self.order.as_ref()?.challenge.as_ref()?;
        let is_urgent = self.issued.as_ref().is_some_and(|issued| {
            issued.certificate.expires_at.since(now.wall).as_millis()
                < issued.life().as_millis() / 6
        });
        fleet.edges().map(|edge| edge.id).find(|edge| {
            let view = observed.node(*edge);
            !(view.holds(since) || (view.lost && is_urgent))
        })
    }
}

/// Why no order could succeed, so that none is made.
pub(crate) fn impediment(fleet: &Fleet, spec: &AcmeSpec) -> Option<&'static str> {
    let is_dev = |edge: &Arc<Node>| edge.host.listen.loopback_offset.is_some();
    if fleet.edges().next().is_none() {
        Some("an edge proxy to join")
    } else {
        (spec.directory.is_lets_encrypt() && fleet.edges().all(is_dev))
            .then_some("a proxy that Let's Encrypt can reach; these listen on loopback")
    }
}

impl Caller {
    /// `since` is the fence at which the challenges were last rendered.
    pub fn errands(
        &mut self,
        fleet: &Fleet,
        observed: &Observed,
        since: Fence,
        now: Now,
    ) -> Vec<Errand> {
        self.wake_at = None;
        let spec = fleet.settings().proxy.acme.as_ref();
        let Some(spec) = spec.filter(|spec| impediment(fleet, spec).is_none()) else {
            return Vec::new();
        };
        let hosts = fleet.acme_hosts();
        self.repeats.retain(|host, _| hosts.get(host).is_some_and(|record| record.in_use));
        let account = fleet.acme_account().filter(|it| it.directory == spec.directory);
        let ready = account.filter(|account| account.email == spec.email);
        let opening = self.in_flight.values().filter(|call| matches!(call, Call::Open(_)));
        let mut open = hosts.values().filter(|it| it.order.is_some()).count() + opening.count();

        let mut due = Vec::new();
        for record in hosts.values().filter(|record| record.in_use) {
            match record.due_at(fleet, spec).since(now.wall) {
                Period::ZERO => due.push(record),
                later => self.wake_by(now.moment + later.min(LONGEST_SLEEP)),
            }
        }
        // Orders that are under way, then hosts that have not been failing.
        due.sort_by_key(|it| (it.order.is_none(), it.setback.as_ref().map(|it| it.count)));

        let mut errands = Vec::new();
        for record in due {
            let most = if ready.is_some() { MAX_CALLS_IN_FLIGHT } else { 1 };
            if self.in_flight.len() >= most {
                break;
            }
            let call = match (ready, &record.order) {
                _ if self.in_flight.contains_key(&record.host) => continue,
                (None, _) => Call::Register(account.cloned()),
                (Some(_), None) if open >= MAX_OPEN_ORDERS => continue,
                (Some(account), None) => Call::Open(account.clone()),
                _ if record.awaited_edge(fleet, observed, since, now).is_some() => continue,
                (Some(account), Some(order)) => Call::Pursue(account.clone(), order.clone()),
            };
            let repeat = self.repeats.get(&record.host).filter(|it| it.call == discriminant(&call));
            if let Some(at) = repeat.map(|it| it.not_before).filter(|at| *at > now.moment) {
                self.wake_by(at);
                // One account serves them all, so no other host asks for it meanwhile.
                if ready.is_none() {
                    break;
                }
                continue;
            }
            open += usize::from(matches!(call, Call::Open(_)));
            self.in_flight.insert(record.host.clone(), call.clone());
            errands.push(Errand { spec: spec.clone(), host: record.host.clone(), call });
        }
        errands
    }

    /// The records' changes are left in the fleet's journal.
    pub fn take(
        &mut self,
        fleet: &mut Fleet,
        errand: &Errand,
        mut outcome: Result<Answer, Fault>,
        now: Now,
    ) {
        self.in_flight.remove(&errand.host);
        let call = discriminant(&errand.call);
        let earlier = self.repeats.remove(&errand.host).filter(|repeat| repeat.call == call);
        let count = earlier.map_or(0, |repeat| repeat.count + 1);
        if matches!(outcome, Ok(Answer::Undecided)) && count >= MOST_POLLS {
            let reason = "the CA did not decide the order within ten minutes".into();
            outcome = Err(Fault { kind: FaultKind::Refused, reason });
        }
        // A fault brings its own pause.
        if outcome.is_ok() {
            let is_poll = matches!(outcome, Ok(Answer::Undecided));
            let longest = if is_poll { LONGEST_POLL_PAUSE } else { LONGEST_PAUSE };
            let not_before = now.moment + (FIRST_PAUSE * (1 << count.min(16))).min(longest);
            self.repeats.insert(errand.host.clone(), Repeat { call, count, not_before });
        }
        outcomes::record(fleet, errand, outcome, now);
    }

    fn wake_by(&mut self, at: Moment) {
        self.wake_at = Some(self.wake_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// `None` once it has passed, since then something else is holding the calls back.
    pub fn wake_at(&self, now: Moment) -> Option<Moment> {
        self.wake_at.filter(|at| *at > now)
    }
}
