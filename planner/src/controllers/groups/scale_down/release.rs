//! What keeps an unneeded node for now, while its timer runs on.

use shared::api::upkeep::VerdictCode;
use shared::base::units::{Moment, Period};
use state::observed::Condition;

use super::eligibility::Candidate;
use super::{Input, NodeVerdict};

pub(super) fn reason_to_keep(
    input: &Input,
    Candidate { node, rule, is_lost, .. }: &Candidate,
    since: Moment,
) -> Option<NodeVerdict> {
    let Input { fleet, observed, now, .. } = *input;
    let (name, group) = (&node.grant.group, fleet.group(&node.grant.group));
    let left = |end: Moment| (end >= now).then(|| Period::seconds((end - now).as_secs() + 1));
    let keep = |code, detail: &dyn std::fmt::Display| Some(NodeVerdict::new(code, detail));

    let lost_since = fleet.upkeep(node.id).and_then(|upkeep| upkeep.lost_since).unwrap_or(now);
    let is_recycling = || {
        fleet.active_upkeeps().any(|upkeep| {
            upkeep.group == *name
                && upkeep
                    .removal
                    .as_ref()
                    .is_some_and(|removal| !upkeep.shrinks_its_group() || removal.is_detached)
        })
    };
    let busy = || {
        fleet
            .claims()
            .services_on(node.id)
            .find_map(|service| Some((service, fleet.operation_on_service(service)?)))
    };
    let failing = || {
        fleet.replicas_on(node.id).find(|replica| {
            !replica.phase.is_retiring() && observed.condition(replica) == Condition::Unready
        })
    };

    if let Some(left) =
        rule.lost_after.filter(|_| *is_lost).and_then(|time| left(lost_since + time))
    {
        keep(
            VerdictCode::NotLostLongEnough,
            &format_args!("it is lost, and goes in {left} unless it returns"),
        )
    } else if let Some(left) = left(since + rule.after).filter(|_| !is_lost) {
        keep(
            VerdictCode::NotUnneededLongEnough,
            &format_args!("it is unneeded, and must stay so for {left} more"),
        )
    } else if rule.recommend {
        keep(VerdictCode::Recommended, &"it could be deleted now, but `scale_down` only recommends")
    } else if fleet.is_frozen() {
        keep(VerdictCode::Frozen, &"it is unneeded, but the fleet is frozen")
    } else if group.launch.is_some() || is_recycling() {
        keep(
            VerdictCode::GroupIsChanging,
            &format_args!(
                "it is unneeded, but group {name} is adding, replacing or rebooting nodes"
            ),
        )
    } else if let Some(left) = group.grown_at.and_then(|at| left(at + rule.cool_down)) {
        keep(
            VerdictCode::CoolingDown,
            &format_args!(
                "it is unneeded, but group {name} has grown, and does not shrink for {left} more"
            ),
        )
    } else if let Some(failure) = group.last_failure.as_ref().filter(|it| it.applies_at(now)) {
        keep(
            VerdictCode::CoolingDown,
            &format_args!(
                "it is unneeded, but group {name} rests after a failure: {}",
                failure.reason
            ),
        )
    } else if let Some(why) = observed.groups.get(name).and_then(|view| view.trouble()) {
        keep(VerdictCode::CoolingDown, &format_args!("it is unneeded, but {why}"))
    } else if let Some((service, operation)) = busy() {
        keep(
            VerdictCode::ServiceIsChanging,
            &format_args!("it is unneeded, but operation {} is changing {service}", operation.id),
        )
    } else {
        let replica = failing()?;
        keep(
            VerdictCode::ReplicaIsFailing,
            &format_args!(
                "it is unneeded, but {}/{} is not ready, and might not be elsewhere either",
                replica.service, replica.slot
            ),
        )
    }
}
