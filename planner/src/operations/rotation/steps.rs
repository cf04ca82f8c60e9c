//! What each step of a rotation waits for, and what it writes.

use std::sync::Arc;

use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::ids::OperationId;
use shared::base::units::{Now, Period};
use shared::wire::credentials::CaTrust;
use shared::wire::{Problem, ProblemCode};
use state::fleet::{Fleet, Resealer};
use state::observed::Observed;
use state::records::{
    CaRecord, Lifecycle, Node, Operation, Rotation, RotationStep, Settings, Stage, Target,
};

use super::{advice_for_left_out, listed};
use crate::operations::runner::{Advance, Turn};

const STEP_DEADLINE: Period = Period::seconds(180);

/// One that is neither paused nor settled.
fn active(fleet: &Fleet) -> Option<&Arc<Operation>> {
    fleet.operation_on(&Target::Ca).filter(|it| !it.paused && !it.is_settled())
}

/// What every coordinator is to go by, once the leader does.
fn target(fleet: &Fleet, observed: &Observed) -> Option<CaTrust> {
    let own = *observed.keys.own.as_ref()?.as_ref().ok()?;
    let is_target = match fleet.ca().step()? {
        RotationStep::Sharing => own.other.is_some(),
        _ => fleet.ca().trust == Some(own),
    };
    is_target.then_some(own)
}

/// Those that have yet to take the present step.
fn nodes_behind<'a>(
    fleet: &'a Fleet,
    observed: &'a Observed,
) -> impl Iterator<Item = &'a Arc<Node>> {
    let ca = fleet.ca();
    fleet.nodes_by_name().filter(move |node| {
        let reported = observed.node(node.id).report().and_then(|it| it.host.ca_trust);
        ca.step() != Some(RotationStep::Sharing)
            && node.lifecycle != Lifecycle::Expected
            && !ca.left_out.contains(&node.id)
            && reported != ca.trust
    })
}

/// To follow "it waits for". `None` once the present step is complete.
pub(super) fn awaited(fleet: &Fleet, observed: &Observed) -> Option<String> {
    let rotation = fleet.ca().rotation.as_ref()?;
    let deed = match rotation.step {
        RotationStep::Sharing => "store the new keys",
        RotationStep::Trusting => "trust the new CA",
        RotationStep::Switching => "get a certificate of the new CA",
        RotationStep::Retiring => "drop the old CA",
    };
    let wait = |who: &dyn std::fmt::Display, why: Option<String>| {
        Some(format!("{who} to {deed}{}", why.map(|why| format!(" ({why})")).unwrap_or_default()))
    };
    let problem = |report: Option<&Result<CaTrust, String>>| report?.clone().err();
    let Some(target) = target(fleet, observed) else {
        return wait(&"the coordinator", problem(observed.keys.own.as_ref()));
    };
    for it in
        observed.coordinators.iter().filter(|it| it.is_up || !rotation.left_out.contains(&it.name))
    {
        let report = observed.keys.by_name.get(&it.name);
        if report != Some(&Ok(target)) {
            let why = if it.is_up { problem(report) } else { Some("it is down".into()) };
            return wait(&format_args!("the coordinator {}", it.name), why);
        }
    }
    if let Some(node) = nodes_behind(fleet, observed).next() {
        return wait(&node.name, observed.node(node.id).trouble(&node.name));
    }
    let is_approvers_turn = rotation.step == RotationStep::Trusting && rotation.awaits_approver;
    let approver = &fleet.operation_on(&Target::Ca).filter(|_| is_approvers_turn)?.approver;
    Some(format!("{approver} to get a certificate of the new CA, with `tidewall cert rotate-ca`"))
}

fn enter(fleet: &mut Fleet, step: RotationStep, trust: Option<CaTrust>) {
    let ca = fleet.ca().clone();
    let rotation = ca.rotation.map(|it| Rotation { step, ..it });
    fleet.set_ca(CaRecord { trust, rotation, ..ca });
}

pub(super) fn advance(Turn { step, operation, clock, .. }: Turn) -> Result<Advance, Failure> {
    let (fleet, observed, now, id) = (&mut *step.fleet, step.observed, step.now, operation.id);
    let stage = fleet.ca().step().map_or(Stage::Counting, Stage::Rotating);
    let Some(present) = fleet.ca().step().filter(|_| stage == operation.stage) else {
        fleet.set_operation(operation.clone().at(stage, now.wall));
        return Ok(Advance::Changed);
    };
    let deadline = clock.active_at + STEP_DEADLINE;
    clock.wake_at = Some(deadline);
    match (awaited(fleet, observed), present) {
        (None, RotationStep::Sharing) => {
            fleet.log(now, Some(id), "new keys are made and stored".into());
            enter(fleet, RotationStep::Trusting, target(fleet, observed));
        }
        (None, RotationStep::Switching) => {
            fleet.log(now, Some(id), "every daemon has a certificate of the new CA".into());
            let trust = fleet.ca().trust.map(|it| CaTrust::only(it.issuer));
            enter(fleet, RotationStep::Retiring, trust);
            let rotation = fleet.ca().rotation.clone().unwrap_or_default();
            fleet.end_certificates_of_old_ca(&rotation.carried_over);
        }
        (None, RotationStep::Retiring) => finish(fleet, observed, operation, now),
        // The step from `Trusting` is `switch`, which needs the keys.
        (what, _) => {
            let what = what.unwrap_or_else(|| "the secrets to be sealed anew".into());
            let lost = nodes_behind(fleet, observed).filter(|it| observed.node(it.id).lost);
            return match listed(lost.map(|it| &it.name)) {
                Some(names) => Err(Failure::because(format!("it has lost touch with {names}"))),
                None if now.moment < deadline => Ok(Advance::Waits),
                None => Err(Failure::because(format!(
                    "gave up after {STEP_DEADLINE} of waiting for {what}"
                ))),
            };
        }
    }
    Ok(Advance::Changed)
}

fn finish(fleet: &mut Fleet, observed: &Observed, operation: &Operation, now: Now) {
    let ca = fleet.ca().clone();
    let has_backups = fleet.settings().backup_table().spec().is_some();
    let lacks_keys = |name: &&_| observed.keys.by_name.get(*name) != observed.keys.own.as_ref();
    let coordinators = listed(observed.coordinators.iter().map(|it| &it.name).filter(lacks_keys));
    let messages = [
        Some("the old keys are deleted, and nothing that they signed is trusted".into()),
        advice_for_left_out(fleet),
        coordinators.map(|names| {
            format!("the coordinator {names} was down; run `tidewall ha join` there again")
        }),
        Some(match has_backups {
            true => "backups begin now, since the earlier ones lack the new keys".into(),
            false => {
                "earlier backups lack the new keys; take another with `tidewall backup`".into()
            }
        }),
    ];
    for message in messages.into_iter().flatten() {
        fleet.log(now, Some(operation.id), message);
    }
    fleet.audit(now, &operation.approver, "retired the old CA".into(), Some(operation.id));
    fleet.bring_backups_forward(now);
    fleet.set_settings(Settings {
        ca: CaRecord { rotation: None, ..ca }.into(),
        ..fleet.settings().clone()
    });
    fleet.set_operation(operation.clone().at(Stage::Counting, now.wall));
}

/// The new CA, once [`switch`] is all that the rotation waits for.
pub fn due_switch(fleet: &Fleet, observed: &Observed) -> Option<Digest> {
    let is_ready = fleet.ca().step() == Some(RotationStep::Trusting)
        && active(fleet).is_some()
        && awaited(fleet, observed).is_none();
    fleet.ca().trust.filter(|_| is_ready)?.other
}

/// In one commit, so that the store is always under the keys that its record names.
pub fn switch(fleet: &mut Fleet, resealer: &dyn Resealer, now: Now) {
    let (Some(operation), Some(CaTrust { issuer: old, other: Some(new) })) =
        (active(fleet).cloned(), fleet.ca().trust)
    else {
        return;
    };
    fleet.reseal(resealer);
    // Each pins the old CA.
    fleet.forget_tokens();
    enter(fleet, RotationStep::Switching, Some(CaTrust { issuer: new, other: Some(old) }));
    let message =
        "every daemon trusts the new CA. Secrets are sealed anew, and all tokens have ended";
    fleet.log(now, Some(operation.id), message.into());
    let action =
        format!("went from the CA {} to {}, which ended all tokens", old.short(), new.short());
    fleet.audit(now, &operation.approver, action, Some(operation.id));
}

/// Of all that the old CA has certified, only whoever approved the rotation may come along.
/// Returns the operation, and the new CA.
pub fn check_approver(fleet: &Fleet, who: &str) -> Result<(OperationId, Digest), Problem> {
    let is_due = |it: &&Rotation| it.step == RotationStep::Trusting && it.awaits_approver;
    let operation =
        fleet.operation_on(&Target::Ca).filter(|it| !it.is_settled() && it.approver == who);
    let new =
        fleet.ca().rotation.as_ref().filter(is_due).and(fleet.ca().trust).and_then(|it| it.other);
    operation.map(|it| it.id).zip(new).ok_or_else(|| {
        Problem::new(ProblemCode::Conflict, format_args!("no rotation is waiting for {who}"))
    })
}

/// `who` has shown a certificate of the new CA, for the administrator `name`.
pub fn carry_over(fleet: &mut Fleet, who: &str, name: String, now: Now) -> Result<(), Problem> {
    let (id, _) = check_approver(fleet, who)?;
    let mut settings = fleet.settings().clone();
    if let Some(rotation) = &mut Arc::make_mut(&mut settings.ca).rotation {
        rotation.awaits_approver = false;
        rotation.carried_over.insert(name);
    }
    fleet.set_settings(settings);
    fleet.log(now, Some(id), format!("{who} has a new key, and a certificate of the new CA"));
    Ok(())
}
