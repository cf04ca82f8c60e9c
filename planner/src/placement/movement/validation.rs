//! Whether a movement plan agrees with itself. A plan that was edited and hashed again either
//! fails here, or differs from the one that is made afresh when it is applied.

use std::collections::{BTreeMap, BTreeSet};

use shared::api::plan::{ActionKind, Assignments, Mode, Placed, Plan};
use shared::base::ids::{NodeName, ServiceName, Slot};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PlanFault {
    #[error("its kind or mode is not that of its request")]
    WrongMode,
    #[error("`executable` does not agree with its blockers")]
    WrongExecutable,
    #[error("`requires_review` does not agree with its changes")]
    WrongReview,
    #[error("{0} is listed twice, or has a slot twice")]
    Repeated(ServiceName),
    #[error("the impact on {0}/{1} is not that of a cordon on its node")]
    BadImpact(ServiceName, Slot),
    #[error("a cordon moves nothing")]
    CordonMoves,
    #[error("the move of {0}/{1} does not agree with `current` and `proposed`")]
    BadMove(ServiceName, Slot),
    #[error("`proposed` for {0} is not `current` with the plan's moves, starts and stops")]
    BadProposal(ServiceName),
}

type Homes<'a> = BTreeMap<Slot, &'a NodeName>;

fn homes<'a>(service: &ServiceName, slots: &'a [Placed]) -> Result<Homes<'a>, PlanFault> {
    let homes: Homes = slots.iter().map(|placed| (placed.slot, &placed.node)).collect();
    let sound = homes.len() == slots.len() && !homes.contains_key(&Slot(0));
    sound.then_some(homes).ok_or_else(|| PlanFault::Repeated(service.clone()))
}

fn require(is_sound: bool, fault: impl FnOnce() -> PlanFault) -> Result<(), PlanFault> {
    if is_sound { Ok(()) } else { Err(fault()) }
}

/// Returns the first fault.
pub fn validate(plan: &Plan) -> Result<(), PlanFault> {
    require(plan.mode == plan.intent.mode() && plan.kind == plan.mode.kind(), || {
        PlanFault::WrongMode
    })?;
    require(plan.executable == plan.blockers.is_empty(), || PlanFault::WrongExecutable)?;
    require(plan.requires_review != plan.changes_nothing(), || PlanFault::WrongReview)?;

    let mut services = BTreeMap::new();
    for Assignments { service, current, proposed } in &plan.services {
        let lists = (homes(service, current)?, homes(service, proposed)?);
        require(services.insert(service, lists).is_none(), || {
            PlanFault::Repeated(service.clone())
        })?;
    }
    let home =
        |service, slot| services.get(service).and_then(|(current, _)| current.get(&slot).copied());

    let mut seen = BTreeSet::new();
    for impact in &plan.impacts {
        let sound = plan.mode == Mode::Cordon
            && plan.targets.iter().any(|target| target == impact.node.as_str())
            && home(&impact.service, impact.slot) == Some(&impact.node)
            && seen.insert((&impact.service, impact.slot));
        require(sound, || PlanFault::BadImpact(impact.service.clone(), impact.slot))?;
    }
    require(plan.mode != Mode::Cordon || plan.moves.is_empty(), || PlanFault::CordonMoves)?;

    let mut expected: BTreeMap<_, _> =
        services.iter().map(|(name, (current, _))| (name.as_str(), current.clone())).collect();
    for moved in &plan.moves {
        let after =
            services.get(&moved.service).and_then(|(_, proposed)| proposed.get(&moved.slot));
        let arrives = moved.to.as_ref().is_none_or(|to| {
            (*to != moved.from || moved.to_id != Some(moved.from_id)) && after == Some(&to)
        });
        // A slot that a drain has stopped is in neither list, and can still be held.
        let leaves = home(&moved.service, moved.slot).map_or(
            moved.to.is_none()
                || matches!(
                    plan.mode,
                    Mode::Migrate
                        | Mode::AttachVolume
                        | Mode::Restore
                        | Mode::Promote
                        | Mode::Drain
                ),
            |node| *node == moved.from,
        );
        let sound = leaves
            && arrives
            && moved.needs_volume_migration == moved.to.is_none()
            && seen.insert((&moved.service, moved.slot));
        require(sound, || PlanFault::BadMove(moved.service.clone(), moved.slot))?;
        if let (Some(to), Some(homes)) = (&moved.to, expected.get_mut(moved.service.as_str())) {
            homes.insert(moved.slot, to);
        }
    }
    for change in &plan.changes {
        let Some(homes) = expected.get_mut(change.target.as_str()) else { continue };
        for action in &change.actions {
            match action.kind {
                ActionKind::Start => drop(homes.insert(action.slot, &action.node)),
                ActionKind::Stop => drop(homes.remove(&action.slot)),
                ActionKind::Replace => {}
            }
        }
    }
    for (name, (_, proposed)) in &services {
        require(expected.get(name.as_str()) == Some(proposed), || {
            PlanFault::BadProposal((*name).clone())
        })?;
    }
    Ok(())
}
