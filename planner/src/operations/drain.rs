//! `node drain`. Slots that can move do so by the usual stages, and persistent ones by migrations.
//! Then the node is vacated:
//!
//! cordoned → slots have moved → persistent slots are stopped → global slots are stopped, and runs have ended

use std::collections::BTreeMap;
use std::ops::Add;

use shared::api::plan::{BlockerCode, Destination, Intent};
use shared::api::status::Failure;
use shared::base::ids::ServiceName;
use shared::base::ids::{NodeId, NodeName, Slot};
use shared::base::text::joined;
use shared::spec::service::Count;
use shared::spec::volume::SlotId;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{
    Admission, Assignment, Duty, Gates, Lifecycle, Node, Operation, Phase, Service, Stage, Standby,
    Target,
};

use super::runner::{self, Advance, Context, Turn};
use super::{Kind, migrate};
use crate::handover::Constraints;
use crate::placement::movement::{Evacuee, evacuate_to, move_of, why_immovable};
use crate::placement::{Room, Rule, Space};
use crate::proposal::Proposer;
use crate::proposal::blockers::in_progress;
use crate::proposal::drafts::NodeDraft;
use crate::proposal::moves::draft_moves;
use crate::step::Step;

/// What the operator allows for persistent slots. One that can be migrated is not stopped.
#[derive(Clone, Copy)]
pub(super) struct Persistent {
    pub stop: bool,
    pub migrate: bool,
}

impl Persistent {
    fn may_migrate(self, service: &Service) -> bool {
        (self.migrate || service.has_standby()) && can_migrate(service)
    }
}

/// A global slot belongs to its node, and so does a folder of the host.
fn can_migrate(service: &Service) -> bool {
    service.count != Count::Global
        && service.spec.run.volumes.values().all(|it| it.host_path.is_none())
}

pub(super) fn propose(
    proposer: &mut Proposer,
    names: &[NodeName],
    persistent: Persistent,
    destinations: &[Destination],
) -> Result<(), Problem> {
    let fleet = proposer.fleet;
    let mut room = Room::new(fleet, proposer.observed);
    for node in fleet.existing_nodes(names)? {
        room.close(node.id);
        let is_empty = node.admission == Admission::Emptied
            && fleet.replicas_on(node.id).all(|it| it.phase == Phase::Gone);
        let has_data_to_move =
            fleet.services_on(node.id).into_iter().filter_map(|name| fleet.service(name)).any(
                |it| {
                    it.spec.run.persistent
                        && persistent.may_migrate(it)
                        && it.slots.iter().any(|slot| slot.node == node.id)
                },
            );
        if is_empty && !has_data_to_move && proposer.is_free(node) {
            continue;
        }
        if proposer.observed.node(node.id).lost {
            let advice = super::removal_advice(proposer.adviser, &node.name);
            let message =
                format!("{} is lost, so nothing can be seen to stop there{advice}", node.name);
            proposer.block(BlockerCode::NodeLost, &node.name, message);
        }
        if fleet.edges().any(|edge| edge.id == node.id && edge.duty == Duty::InService) {
            let (name, intent) = (&node.name, Intent::DrainProxy { proxy: node.name.clone() });
            let advice = proposer
                .adviser
                .if_taken(&intent, format!("; `tidewall proxy drain {name}` takes it out"));
            proposer.warnings.push(format!("the proxy on {name} goes on serving{advice}"));
        }
        let new = Node { admission: Admission::Emptied, ..Node::clone(node) };
        // Its stages stop the rest.
        let first_admission = Some(node.admission.max(Admission::Cordoned));
        proposer
            .drafts
            .nodes
            .push(NodeDraft { first_admission, ..NodeDraft::new(node, Some(new)) });
    }
    let (mut evacuees, mut destinations) = (Vec::new(), destinations.to_vec());
    let moving_parties = send_parties(proposer, &room, persistent, &mut destinations);
    for service in proposer.services_on() {
        let leaves = |slot: &Assignment| proposer.drafts.admission_of(slot.node).is_some();
        let mut moves = |slot: &Assignment| {
            if let Some(moves) = moving_parties.get(service.name()) {
                return *moves;
            }
            let standby =
                standby_for(proposer, &room, service, slot.slot, persistent, &destinations);
            if let Some(node) = standby {
                destinations.retain(|it| (&it.service, it.slot) != (service.name(), slot.slot));
                destinations.push(Destination {
                    service: service.name().clone(),
                    slot: slot.slot,
                    node,
                });
            }
            // Where it may stop, a host may be going down, with no time to copy a whole volume.
            let has_time = persistent.migrate || !persistent.stop || standby.is_some();
            service.can_move() || (persistent.may_migrate(service) && has_time)
        };
        let evacuee = Evacuee::of(service, |slot| leaves(slot) && moves(slot));
        let is_moving = |slot: &Assignment| {
            evacuee.as_ref().is_some_and(|it| it.slots.binary_search(slot).is_ok())
        };
        if let Some(staying) = Evacuee::of(service, |slot| leaves(slot) && !is_moving(slot)) {
            stop_in_place(proposer, &room, &staying, persistent.stop);
        }
        // Its roll-back would bring slots back to the node.
        let busy = fleet.operation_on_service(service.name()).filter(|first| {
            let before = first.previous.services.get(service.name());
            before.into_iter().chain([service]).any(|version| version.count != Count::Global)
        });
        match (busy, evacuee) {
            (Some(first), _) => {
                let message = in_progress(fleet, first, &Target::Service(service.name().clone()));
                proposer.block(BlockerCode::OperationInProgress, service.name(), message);
            }
            (None, evacuee) => evacuees.extend(evacuee),
        }
    }
    if evacuees.iter().any(|it| it.service.spec.run.persistent) {
        // Data can be copied only to a node that is there.
        proposer.drafts.rules.never_adds_nodes = true;
        for node in fleet.nodes().filter(|it| it.lifecycle != Lifecycle::Ready) {
            room.close(node.id);
        }
    }
    let outcome = evacuate_to(fleet, &mut room, evacuees, &destinations);
    draft_moves(proposer, outcome);
    migrate::with_moves(proposer);
    proposer.list_bystanders(proposer.services_on());
    Ok(())
}

/// Gives each party that may move one destination. Says of each member whether it moves.
fn send_parties(
    proposer: &mut Proposer,
    room: &Room,
    persistent: Persistent,
    destinations: &mut Vec<Destination>,
) -> BTreeMap<ServiceName, bool> {
    let (fleet, mut moving) = (proposer.fleet, BTreeMap::new());
    for service in proposer.services_on() {
        let party = migrate::party::members(fleet, service.name());
        if party.is_empty() || moving.contains_key(service.name()) {
            continue;
        }
        let mut owners = party.iter().filter(|it| it.spec.run.persistent);
        let may_move =
            owners.all(|it| persistent.may_migrate(it)) && (persistent.migrate || !persistent.stop);
        let slots =
            || party.iter().flat_map(|it| it.slots.iter().map(move |slot| (*it, slot.slot)));
        destinations.retain(|it| party.iter().all(|member| *member.name() != it.service));
        let can_take = |space: &&Space| {
            let others = destinations.iter().filter(|it| it.node == space.node.id);
            let others = others.filter_map(|it| fleet.service(&it.service));
            let needs = others.chain(slots().map(|(it, _)| it)).map(|it| it.spec.run.reserve);
            space.eligible
                && space.node.lifecycle == Lifecycle::Ready
                && party.iter().all(|it| space.is_permitted(&Rule::of(&it.spec)))
                && space.fits(needs.fold(Default::default(), Add::add))
        };
        let rank = |space: &&Space| {
            let mut standbys = fleet.standbys_on(space.node.id).map(|it| &it.slot.service);
            let has_standby = standbys.any(|name| party.iter().any(|it| it.name() == name));
            // A promotion may have left some of them apart.
            let has_member = slots().any(|(it, slot)| it.home_of(slot) == Some(space.node.id));
            (!has_member, !has_standby, space.claimed.replicas)
        };
        let home = room.spaces().iter().filter(can_take).min_by_key(rank).map(|it| it.node.id);
        if let Some(node) = home.filter(|_| may_move) {
            destinations.extend(slots().map(|(it, slot)| Destination {
                service: it.name().clone(),
                slot,
                node,
            }));
        } else if may_move {
            let names = joined(party.iter().map(|it| it.name()), ", ");
            let message =
                format!("{names} share volumes, and no other node both may and can take them all");
            proposer.block(BlockerCode::NoDestination, service.name(), message);
        }
        moving.extend(party.iter().map(|it| (it.name().clone(), may_move && home.is_some())));
    }
    moving
}

/// A node that has a standby of the slot, and can take it beside the others that are to go there.
fn standby_for(
    proposer: &Proposer,
    room: &Room,
    service: &Service,
    slot: Slot,
    persistent: Persistent,
    destinations: &[Destination],
) -> Option<NodeId> {
    service.spec.copies.standby?;
    let (fleet, rule) = (proposer.fleet, Rule::of(&service.spec));
    let is_shared = fleet.active_tasks_of(service.name()).any(|it| it.slot == Some(slot))
        || fleet.data_of(service, slot).any(|it| fleet.twin_of(it).is_some());
    let is_open = |space: &Space| {
        let others = destinations.iter().filter(|it| {
            it.node == space.node.id && (&it.service, it.slot) != (service.name(), slot)
        });
        let needs = others.filter_map(|it| Some(fleet.service(&it.service)?.spec.run.reserve));
        space.eligible
            && space.is_permitted(&rule)
            && space.fits(needs.fold(service.spec.run.reserve, Add::add))
    };
    let (id, is_complete) =
        (SlotId::new(service.name(), slot), |it: &Standby| proposer.observed.copy_of(it).is_some());
    // One that may stop must not block the drain.
    let usable = fleet.standbys_of(&id).filter(|it| {
        room.space(it.node).is_some_and(is_open)
            && (!persistent.stop || (is_complete(it) && !is_shared))
    });
    usable.min_by_key(|it| !is_complete(it)).map(|it| it.node)
}

/// Global slots are stopped last. Persistent ones are stopped only if the operator says so.
fn stop_in_place(
    proposer: &mut Proposer,
    room: &Room,
    Evacuee { service, slots }: &Evacuee,
    stop_persistent: bool,
) {
    let (fleet, name) = (proposer.fleet, service.name());
    let observed = proposer.observed;
    let runs = |slot: &&Assignment| !observed.is_dormant(fleet, service, slot.node);
    if !service.is_tied() {
        let stays = |slot: &Assignment| {
            slots.binary_search(slot).is_err() && !fleet.is_being_drained(slot.node)
        };
        if fleet.is_proxied(service)
            && slots.iter().any(|slot| runs(&slot))
            && !service.slots.iter().filter(runs).any(stays)
        {
            let message = format!("{name} is global and routed, and no other node would run it");
            proposer.block(BlockerCode::LastReplica, name, message);
        }
        return;
    }
    for slot in slots.iter().filter(runs) {
        let staying = move_of(fleet, room, service, *slot, None);
        let (slot, node) = (staying.slot, &staying.from);
        if stop_persistent {
            proposer
                .warnings
                .push(format!("{name}/{slot} stays stopped until `tidewall node uncordon {node}`"));
        } else {
            let rule = Rule::of(&service.spec);
            let target = room.candidates(&rule).find(|it| it.fits(service.spec.run.reserve));
            let name = fleet.unique_name(name);
            let migration = target.map(|it| Intent::Migrate {
                service: name.clone(),
                slot,
                to: it.node.name.clone(),
            });
            let or_move = if migration.is_some_and(|it| proposer.adviser.would_take(&it)) {
                format!(
                    "--move-volumes or `tidewall volume migrate {name}/{slot} --to NODE` moves it; "
                )
            } else {
                String::new()
            };
            let message = format!(
                "{name}/{slot} cannot leave {node}: {}. {or_move}--stop-persistent stops it there until the node is uncordoned",
                why_immovable(&staying)
            );
            proposer.block(BlockerCode::NeedsVolumeMigration, name, message);
            proposer.moves.push(staying);
        }
    }
}

pub(super) struct Drain;

impl Kind for Drain {
    /// A drain can neither finish nor be taken back once its node is lost.
    fn advance(&self, turn: Turn) -> Result<Advance, Failure> {
        let mut nodes = turn.operation.previous.nodes.keys();
        let Some(lost) = nodes.find(|node| turn.step.observed.node(**node).lost) else {
            return runner::advance_stages(turn);
        };
        let name = turn.step.fleet.node_name(*lost);
        let failure =
            Failure::because(format!("{name} was lost before its last process was seen to end"));
        let operation = migrate::call_off(turn.step.fleet, turn.operation);
        runner::end_unfinished(turn.step, &operation, failure);
        Ok(Advance::Changed)
    }

    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        let operation = migrate::call_off(step.fleet, operation);
        runner::roll_back(step, &operation, failure);
    }

    fn advance_gates(
        &self,
        context: &Context,
        step: &mut Step,
        operation: &Operation,
        gates: &mut Gates,
    ) -> Result<(), Failure> {
        // A new replica may need the database in order to start.
        let others_have_moved = operation.services().all(|name| {
            step.fleet.service(name).is_none_or(|it| it.spec.run.persistent)
                || runner::has_rolled(context, operation, name)
        });
        migrate::advance(step, operation, gates, others_have_moved)
    }

    fn describe(&self, fleet: &Fleet, _: &Observed, operation: &Operation) -> Option<String> {
        migrate::describe(fleet, operation).or_else(|| awaited_run(fleet, operation))
    }

    fn constrain(&self, _: &Operation, constraints: &mut Constraints) {
        constraints.must_end = true;
    }

    fn watches_its_nodes(&self, operation: &Operation) -> bool {
        matches!(operation.stage, Stage::Vacating(_)) || operation.failure.is_some()
    }

    fn first_own_stage(&self, operation: &Operation) -> Option<Stage> {
        operation.failure.is_none().then_some(Stage::Vacating(Admission::PersistentStopped))
    }

    fn next_own_stage(&self, fleet: &Fleet, _: &Observed, operation: &Operation) -> Option<Stage> {
        let Stage::Vacating(admission) = operation.stage else { return None };
        let next = if admission == Admission::Emptied {
            Stage::Closing
        } else {
            Stage::Vacating(Admission::Emptied)
        };
        has_vacated(fleet, operation, admission).then_some(next)
    }

    fn on_stage(&self, step: &mut Step, operation: &Operation, stage: Stage) {
        let (fleet, now) = (&mut *step.fleet, step.now);
        if let Stage::Vacating(admission) = stage {
            for id in operation.previous.nodes.keys() {
                let present = fleet.node(*id).map(|node| node.admission).unwrap_or_default();
                fleet.set_admission(*id, admission.max(present));
            }
        } else if stage == Stage::Counting && operation.failure.is_none() {
            for node in operation.subjects() {
                fleet.log(now, Some(operation.id), format!("{node} is drained"));
            }
        }
    }
}

/// Whether the last process that this step of a drain stops is gone.
fn has_vacated(fleet: &Fleet, operation: &Operation, admission: Admission) -> bool {
    let replicas = operation.previous.nodes.keys().flat_map(|node| fleet.replicas_on(*node));
    (admission < Admission::Emptied || awaited_run(fleet, operation).is_none())
        && replicas.filter(|replica| replica.phase != Phase::Gone).all(|replica| {
            admission < Admission::Emptied
                && fleet.service(&replica.service).is_some_and(|service| !admission.stops(service))
        })
}

/// A drain lets runs finish. Each has its own time limit.
fn awaited_run(fleet: &Fleet, operation: &Operation) -> Option<String> {
    let nodes =
        operation.previous.nodes.keys().filter(|_| matches!(operation.stage, Stage::Vacating(_)));
    let task = nodes.flat_map(|node| fleet.tasks_on(*node)).next()?;
    Some(format!("run {0} of {1} to end, or `tidewall job stop {0}`", task.id, task.service))
}
