//! Keeps a service's count in step with its load. Each change is an ordinary plan.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use shared::api::plan::Intent;
use shared::base::ids::ServiceName;
use shared::base::units::Moment;
use shared::spec::release::Autoscale;
use shared::spec::service::Count;
use state::records::{Phase, Service};

use super::submit::{Submitter, approval_by, why_blocked};
use crate::rollout::Rollout;
use crate::step::Step;

const TICK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(30);
/// The load may be this far above the target before a replica is added, so that noise adds none.
const TOLERANCE: f64 = 1.1;

/// What is remembered of one service. Losing it only restarts its timers.
#[derive(Debug, Default)]
struct Trend {
    /// The count at which the rest was seen.
    count: u32,
    /// The load, in replicas at their target.
    samples: VecDeque<(Moment, f64)>,
    /// Since when fewer would have done, and the most that were needed in that time.
    slack: Option<(Moment, u32)>,
    not_before: Moment,
}

impl Trend {
    /// Returns the count to go to, if it is time for another.
    pub fn observe(&mut self, rule: &Autoscale, count: u32, load: f64, now: Moment) -> Option<u32> {
        if self.count != count {
            *self = Self { count, ..Self::default() };
        }
        self.samples.push_back((now, load));
        let is_old = |(at, _): &(Moment, f64)| *at + rule.up_after <= now;
        let is_full = self.samples.front().is_some_and(is_old);
        while self.samples.get(1).is_some_and(is_old) {
            self.samples.pop_front();
        }
        let mean =
            self.samples.iter().map(|(_, load)| load).sum::<f64>() / self.samples.len() as f64;
        let needed = (mean.ceil() as u32).clamp(rule.min, rule.max);
        if needed >= count {
            self.slack = None;
            let is_pressing = needed > count && mean > f64::from(count) * TOLERANCE;
            return (is_full && is_pressing).then_some(needed);
        }
        let (since, most) = self.slack.get_or_insert((now, needed));
        *most = needed.max(*most);
        (*since + rule.down_after <= now).then_some(*most)
    }
}

/// `None` while some replica's node is silent, which must never look like a lull.
fn load_of(step: &Step, service: &Service, rule: &Autoscale) -> Option<f64> {
    let (fleet, observed) = (&*step.fleet, step.observed);
    let (mut millicpu, mut milli_in_flight) = (0.0, 0.0);
    for replica in fleet.replicas_of(service.name()).filter(|it| it.phase == Phase::Serving) {
        let heard = |node| observed.node(node).answers() && observed.node(node).report().is_some();
        if !observed.proxies_of(fleet, replica).chain([replica.node]).all(heard) {
            return None;
        }
        let own = observed.node(replica.node).gauge(replica.id).and_then(|gauge| gauge.millicpu);
        millicpu += own.unwrap_or(0) as f64;
        let traffic = observed.traffic_to(fleet, replica);
        milli_in_flight += traffic.map(|gauge| gauge.milli_in_flight as f64).sum::<f64>();
    }
    let by_cpu = rule.cpu.map_or(0.0, |target| millicpu / target.0 as f64);
    let by_requests =
        rule.in_flight.map_or(0.0, |target| milli_in_flight / 1000.0 / f64::from(target));
    Some(by_cpu.max(by_requests))
}

#[derive(Default)]
pub(crate) struct Autoscaler {
    trends: BTreeMap<ServiceName, Trend>,
    pub wake_at: Option<Moment>,
}

impl Autoscaler {
    pub fn forget_trends(&mut self) {
        self.trends.clear();
    }

    pub fn advance(&mut self, step: &mut Step, rollout: &mut Rollout) {
        let now = step.now.moment;
        if self.wake_at.is_some_and(|at| now < at) {
            return;
        }
        let services: Vec<_> = step.fleet.autoscaled().cloned().collect();
        self.wake_at = (!services.is_empty()).then_some(now + TICK);
        let mut trends = std::mem::take(&mut self.trends);
        for service in services {
            let (Some(rule), Count::Fixed(count)) = (service.spec.autoscale, service.count) else {
                continue;
            };
            // A replica that starts or drains says nothing of the load.
            let is_steady = !(step.fleet.is_frozen() || step.observed.brake.is_engaged())
                && step.fleet.operation_on_service(service.name()).is_none();
            let Some(load) = load_of(step, &service, &rule).filter(|_| is_steady) else { continue };
            let mut trend = trends.remove(service.name()).unwrap_or_default();
            let wanted = trend.observe(&rule, count, load, now).filter(|_| trend.not_before <= now);
            if let Some(wanted) = wanted
                && let Err(why) = scale(step, rollout, &service, count, wanted)
            {
                let name = service.name();
                step.fleet.log(
                    step.now,
                    None,
                    format!("{name} should have {wanted} replicas: {why}"),
                );
                trend.not_before = now + RETRY;
            }
            self.trends.insert(service.name().clone(), trend);
        }
    }
}

/// Where there is no room for all that are wanted, it takes half the step, and half of that.
fn scale(
    step: &mut Step,
    rollout: &mut Rollout,
    service: &Service,
    from: u32,
    to: u32,
) -> Result<(), String> {
    let intent = Intent::Scale { service: step.fleet.unique_name(service.name()), count: to };
    let mut submitter = Submitter::new(step, rollout.routing.renderer());
    let proposal = submitter.propose_as_operator(intent).map_err(|problem| problem.detail)?;
    if proposal.plan.executable {
        submitter.accept(proposal, approval_by("autoscaler", &mut rollout.rng));
        Ok(())
    } else if to > from + 1 {
        scale(step, rollout, service, from, from + (to - from) / 2)
    } else {
        Err(why_blocked(&proposal.plan))
    }
}

#[cfg(test)]
mod tests {
    use shared::base::units::Period;
    use shared::spec::release::Autoscale;

    use super::Trend;

    /// Each second at which the count changes, and to what. It begins at 4.
    fn changes(load: impl Fn(u64) -> f64) -> Vec<(u64, u32)> {
        let (up_after, down_after) = (Period::seconds(10), Period::seconds(60));
        let rule =
            Autoscale { min: 2, max: 8, cpu: None, in_flight: Some(1), up_after, down_after };
        let (mut trend, mut count) = (Trend::default(), 4);
        let change = |at: u64| {
            count = trend.observe(&rule, count, load(at), (at * 1000).into())?;
            Some((at, count))
        };
        (0..300).filter_map(change).collect()
    }

    #[test]
    fn it_follows_lasting_load_within_its_bounds_and_ignores_noise() {
        assert_eq!(changes(|_| 5.5), [(10, 6)]);
        assert_eq!(changes(|_| 99.0), [(10, 8)]);
        assert_eq!(changes(|_| 0.0), [(60, 2)]);
        assert_eq!(
            changes(|at| if (20..40).contains(&at) { 2.9 } else { 0.0 }),
            [(60, 3), (121, 2)]
        );
        assert_eq!(changes(|_| 4.3), []);
        assert_eq!(changes(|at| if at % 50 < 20 { 3.9 } else { 0.0 }), []);
    }
}
