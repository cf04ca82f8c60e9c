//! Which calls to the CA are due. They follow from the committed records, so a restart goes on with
//! the same account and the same orders.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use shared::base::backoff::Backoff;
use shared::base::units::{Moment, Now, Period};
use shared::spec::acme::AcmeSpec;
use shared::spec::route::Host;
use shared::wire::Fence;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{AcmeAccount, AcmeOrder};

use super::outcomes::{self, Answer, Fault, FaultKind};
use crate::proxy::certificates::{awaited_edge, due_at, impediment};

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
pub enum AcmeStep {
    /// Creates an account, or gives this one the table's e-mail address.
    Register(Option<AcmeAccount>),
    Open(AcmeAccount),
    /// Has the CA check the challenge, and takes the order as far as it can go now.
    Advance(AcmeAccount, AcmeOrder),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AcmeRequest {
    pub spec: AcmeSpec,
    pub host: Host,
    pub call: AcmeStep,
}

/// A call that is repeated waits longer each time, even if no outcome of it could be stored.
#[derive(Debug)]
struct Repeat {
    call: Discriminant<AcmeStep>,
    count: u32,
    not_before: Moment,
}

/// The memory between calls. Losing it costs nothing.
#[derive(Debug, Default)]
pub struct AcmeController {
    in_flight: BTreeMap<Host, AcmeStep>,
    repeats: BTreeMap<Host, Repeat>,
    wake_at: Option<Moment>,
}

impl AcmeController {
    /// `since` is the fence at which the challenges were last rendered.
    pub fn requests_due(
        &mut self,
        fleet: &Fleet,
        observed: &Observed,
        since: Fence,
        now: Now,
    ) -> Vec<AcmeRequest> {
        self.wake_at = None;
        let spec = fleet.settings().proxy.acme.as_ref();
        let Some(spec) = spec.filter(|spec| impediment(fleet, spec).is_none()) else {
            return Vec::new();
        };
        let hosts = fleet.acme_hosts();
        self.repeats.retain(|host, _| hosts.get(host).is_some_and(|record| record.in_use));
        let account = fleet.acme_account().filter(|it| it.directory == spec.directory);
        let ready = account.filter(|account| account.email == spec.email);
        let opening = self.in_flight.values().filter(|call| matches!(call, AcmeStep::Open(_)));
        let mut open = hosts.values().filter(|it| it.order.is_some()).count() + opening.count();

        let mut due = Vec::new();
        for record in hosts.values().filter(|record| record.in_use) {
            match due_at(record, fleet, spec).since(now.wall) {
                Period::ZERO => due.push(record),
                later => self.wake_by(now.moment + later.min(LONGEST_SLEEP)),
            }
        }
        // Orders that are under way, then hosts that have not been failing.
        due.sort_by_key(|it| (it.order.is_none(), it.last_failure.as_ref().map(|it| it.count)));

        let mut requests = Vec::new();
        for record in due {
            let most = if ready.is_some() { MAX_CALLS_IN_FLIGHT } else { 1 };
            if self.in_flight.len() >= most {
                break;
            }
            let call = match (ready, &record.order) {
                _ if self.in_flight.contains_key(&record.host) => continue,
                (None, _) => AcmeStep::Register(account.cloned()),
                (Some(_), None) if open >= MAX_OPEN_ORDERS => continue,
                (Some(account), None) => AcmeStep::Open(account.clone()),
                _ if awaited_edge(record, fleet, observed, since, now).is_some() => continue,
                (Some(account), Some(order)) => AcmeStep::Advance(account.clone(), order.clone()),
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
            open += usize::from(matches!(call, AcmeStep::Open(_)));
            self.in_flight.insert(record.host.clone(), call.clone());
            requests.push(AcmeRequest { spec: spec.clone(), host: record.host.clone(), call });
        }
        requests
    }

    /// The records' changes are left in the fleet's journal.
    pub fn take(
        &mut self,
        fleet: &mut Fleet,
        request: &AcmeRequest,
        mut outcome: Result<Answer, Fault>,
        now: Now,
    ) {
        self.in_flight.remove(&request.host);
        let call = discriminant(&request.call);
        let earlier = self.repeats.remove(&request.host).filter(|repeat| repeat.call == call);
        let count = earlier.map_or(0, |repeat| repeat.count + 1);
        if matches!(outcome, Ok(Answer::Undecided)) && count >= MOST_POLLS {
            let reason = "the CA did not decide the order within ten minutes".into();
            outcome = Err(Fault { kind: FaultKind::Refused, reason });
        }
        // A fault brings its own pause.
        if outcome.is_ok() {
            let is_poll = matches!(outcome, Ok(Answer::Undecided));
            let longest = if is_poll { LONGEST_POLL_PAUSE } else { LONGEST_PAUSE };
            let not_before = now.moment + Backoff::new(FIRST_PAUSE, longest).pause_after(count);
            self.repeats.insert(request.host.clone(), Repeat { call, count, not_before });
        }
        outcomes::record(fleet, request, outcome, now);
    }

    fn wake_by(&mut self, at: Moment) {
        self.wake_at = Some(self.wake_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// `None` once it has passed, since then something else delays the calls.
    pub fn wake_at(&self, now: Moment) -> Option<Moment> {
        self.wake_at.filter(|at| *at > now)
    }
}
