//! The verdict on a canary, from what the proxies have measured.

use shared::api::status::Failure;
use shared::base::ids::ServiceName;
use shared::base::text::counted;
use shared::spec::release::Canary;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Gates, Operation, Phase, Replica};

use super::deadlines::Clock;
use crate::step::Step;

struct Tally {
    rule: Canary,
    is_serving: bool,
    requests: u64,
    errors: u64,
}

impl Tally {
    fn of(fleet: &Fleet, observed: &Observed, name: &ServiceName) -> Option<Self> {
        let service = fleet.service(name)?;
        let rule = fleet.canary_rule(service)?;
        let is_canary = |replica: &&Replica| replica.revision == service.run_revision;
        let canaries: Vec<_> = fleet.replicas_of(name).filter(is_canary).collect();
        let serving = canaries.iter().filter(|replica| replica.phase == Phase::Serving).count();
        let gauges = || canaries.iter().flat_map(|replica| observed.traffic_to(fleet, replica));
        Some(Self {
            rule,
            is_serving: serving >= (rule.replicas as usize).min(service.slots.len()),
            requests: gauges().map(|gauge| gauge.request_count).fold(0, u64::saturating_add),
            errors: gauges().map(|gauge| gauge.error_count).fold(0, u64::saturating_add),
        })
    }

    fn has_evidence(&self) -> bool {
        self.requests >= self.rule.min_requests.into()
    }

    fn describe(&self) -> String {
        format!("{} of {} failed", self.errors, counted(self.requests as usize, "request"))
    }
}

/// Also asked while the operation is paused, since the canaries go on serving.
pub(crate) fn failure(step: &Step, operation: &Operation) -> Option<Failure> {
    operation.gates.canaries.iter().find_map(|name| {
        let tally = Tally::of(step.fleet, step.observed, name).filter(Tally::has_evidence)?;
        let limit = tally.rule.max_errors;
        (tally.errors as f64 > f64::from(limit) * tally.requests as f64).then(|| {
            Failure::because(format!(
                "the canary of {name} is over its limit of {limit} errors: {}",
                tally.describe()
            ))
        })
    })
}

pub(crate) fn promote_proven(
    step: &mut Step,
    operation: &Operation,
    clock: &mut Clock,
    gates: &mut Gates,
) {
    gates.canaries.retain(|name| {
        let Some(tally) = Tally::of(step.fleet, step.observed, name) else { return false };
        let Some(wait) = tally.rule.promote_after.filter(|_| tally.is_serving) else { return true };
        let end = *clock.canaries.entry(name.clone()).or_insert(step.now.moment) + wait;
        if step.now.moment < end {
            clock.look_again_at(end);
            return true;
        } else if tally.has_evidence() {
            let message =
                format!("{name}: the canary is promoted after {wait}; {}", tally.describe());
            step.fleet.log(step.now, Some(operation.id), message);
        }
        !tally.has_evidence()
    });
}

pub(crate) fn describe(fleet: &Fleet, observed: &Observed, operation: &Operation) -> Vec<String> {
    let describe = |name: &ServiceName| {
        let tally = Tally::of(fleet, observed, name).filter(|tally| tally.is_serving)?;
        let Canary { traffic, min_requests, promote_after, .. } = tally.rule;
        let or = promote_after.map(|wait| format!(", or {wait} and {min_requests} requests"));
        let name = fleet.unique_name(name);
        Some(format!(
            "`tidewall promote {name}`{} (the canary has {traffic} of the traffic; {})",
            or.unwrap_or_default(),
            tally.describe()
        ))
    };
    operation.gates.canaries.iter().filter_map(describe).collect()
}
