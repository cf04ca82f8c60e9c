//! Which nodes answer, when a silent one counts as lost, and the brake on automatic moves.

use std::collections::BTreeSet;
use std::time::Duration;

use planner::rollout::Rollout;
use planner::round::Planner;
use shared::base::ids::NodeId;
use shared::base::units::{Moment, Now, Period};
use shared::wire::node::HostFacts;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Lifecycle;

use crate::providers::Providers;

/// Enough for an agent that hangs at its start to be given up by systemd, and put back.
const UPGRADE_GRACE: Period = Period::seconds(5 * 60);

pub struct Contact {
    /// Members whose last call failed.
    silent: BTreeSet<NodeId>,
    /// Those of them that are not yet lost.
    fading: BTreeSet<NodeId>,
    /// Nodes that have become eligible, and so may lack their global services.
    arrived: BTreeSet<NodeId>,
    /// A round that comes long after it shows that this process was paused.
    planned_at: Option<Moment>,
    longest_gap: Duration,
    was_braking: bool,
}

impl Contact {
    pub fn new() -> Self {
        Self {
            silent: BTreeSet::new(),
            fading: BTreeSet::new(),
            arrived: BTreeSet::new(),
            planned_at: None,
            longest_gap: Duration::MAX,
            was_braking: false,
        }
    }

    /// Returns whether the node was silent, or had never reported.
    pub fn note_heartbeat(&mut self, node: NodeId, observed: &mut Observed, now: Moment) -> bool {
        let Some(view) = observed.nodes.get_mut(&node) else { return false };
        view.heard = now;
        let has_arrived = view.silence.take().is_some() || view.report().is_none();
        if has_arrived {
            self.forget(node);
            self.arrived.insert(node);
        }
        has_arrived
    }

    /// Returns whether the node has just begun to fade.
    pub fn note_silence(
        &mut self,
        node: NodeId,
        why: String,
        fleet: &Fleet,
        observed: &mut Observed,
        heartbeat: Period,
        now: Moment,
    ) -> bool {
        let Some(view) = observed.nodes.get_mut(&node) else { return false };
        let is_member = fleet.node(node).is_some_and(|node| node.lifecycle == Lifecycle::Ready);
        // It may have been well until its next heartbeat was due.
        if view.silence.replace(why).is_none() {
            view.heard = now.min(view.heard + heartbeat);
        }
        let fades = is_member && self.silent.insert(node) && !view.lost;
        if fades {
            self.fading.insert(node);
        }
        fades
    }

    pub fn forget(&mut self, node: NodeId) {
        self.silent.remove(&node);
        self.fading.remove(&node);
    }

    /// What the node can run may have changed.
    pub fn note_arrival(&mut self, node: NodeId) {
        self.arrived.insert(node);
    }

    /// What [`Self::review`] did about them is committed.
    pub fn clear_arrivals(&mut self) {
        self.arrived.clear();
    }

    /// Under a new epoch every node arrives again, and its silence counts from now.
    pub fn begin_epoch(&mut self, fleet: &Fleet, observed: &mut Observed, now: Moment) {
        let nodes = fleet.nodes().map(|node| node.id);
        self.arrived.extend(nodes.filter(|id| observed.node(*id).report().is_some()));
        restart_silences(observed, now);
    }

    pub fn next_loss(&self, fleet: &Fleet, observed: &Observed) -> Option<Moment> {
        self.fading.iter().map(|node| lost_at(*node, fleet, observed)).min()
    }

    /// Rounds come at least this often, so that a longer gap can only be a pause.
    pub fn next_pulse(&self, fleet: &Fleet) -> Option<Moment> {
        let pulse = fleet.settings().fleet.lost_after.duration() / 4;
        self.planned_at.map(|at| at + pulse)
    }

    /// Time that passed while this process did not run counts against no node and no operation.
    pub fn watch_for_pause(
        &mut self,
        fleet: &mut Fleet,
        observed: &mut Observed,
        planner: &mut Planner,
        now: Moment,
    ) {
        let lost_after = fleet.settings().fleet.lost_after;
        let gap = now - self.planned_at.replace(now).unwrap_or(now);
        if gap <= std::mem::replace(&mut self.longest_gap, lost_after.duration() / 2) {
            return;
        }
        restart_silences(observed, now);
        observed.brake.note_pause(gap.into(), now + lost_after);
        planner.forget_timers(fleet);
    }

    pub fn lift_brake(&self, observed: &mut Observed) -> Option<String> {
        let cause = observed.brake.cause()?;
        observed.brake.lift(&self.silent);
        Some(cause.to_string())
    }

    /// Sets the brake, declares overdue nodes lost, and welcomes those that have arrived.
    pub fn review(
        &mut self,
        fleet: &mut Fleet,
        observed: &mut Observed,
        rollout: &mut Rollout,
        providers: &mut Providers,
        now: Now,
    ) {
        // A pause makes every call time out, and the silence that follows would hide the cause.
        self.announce_brake(fleet, observed, rollout, now);
        let lost_after = fleet.settings().fleet.lost_after;
        observed.brake.review(&self.silent, || fleet.members().count(), now.moment, lost_after);
        self.announce_brake(fleet, observed, rollout, now);

        let overdue = |node: &&NodeId| lost_at(**node, fleet, observed) <= now.moment;
        for node in self.fading.iter().filter(overdue).copied().collect::<Vec<_>>() {
            self.fading.remove(&node);
            set_lost(node, true, fleet, observed, now);
        }
        for &node in &self.arrived {
            if observed.node(node).silence.is_none() {
                set_lost(node, false, fleet, observed, now);
                let is_in_mesh =
                    observed.node(node).report().is_some_and(|it| it.host.mesh.is_some());
                if is_in_mesh || fleet.plane().is_host() {
                    fleet.welcome(node);
                }
                fleet.note_in_touch(node);
                if let Some(report) = observed.node(node).report() {
                    fleet.note_abilities(node, &report.host);
                    fleet.note_image_volumes(node, &report.host.image_volumes, now);
                }
                providers.hurry(node, fleet);
                planner::global_slots::cover_node(fleet, observed, node, now);
                rollout.reconsider();
            }
        }
    }

    fn announce_brake(
        &mut self,
        fleet: &mut Fleet,
        observed: &Observed,
        rollout: &mut Rollout,
        now: Now,
    ) {
        let cause = observed.brake.cause();
        if std::mem::replace(&mut self.was_braking, cause.is_some()) != cause.is_some() {
            let message = cause.map_or("the brake is lifted".into(), |cause| {
                format!("the brake holds all automatic moves, because {cause}")
            });
            fleet.log(now, None, message);
            rollout.reconsider();
        }
    }
}

fn lost_at(node: NodeId, fleet: &Fleet, observed: &Observed) -> Moment {
    let grace = if fleet.is_restarting_for_upgrade(node) { UPGRADE_GRACE } else { Period::ZERO };
    observed.node(node).heard + fleet.settings().fleet.lost_after + grace
}

fn restart_silences(observed: &mut Observed, now: Moment) {
    for view in observed.nodes.values_mut() {
        view.heard = now;
    }
}

fn set_lost(node: NodeId, lost: bool, fleet: &mut Fleet, observed: &mut Observed, now: Now) {
    let Some(view) = observed.nodes.get_mut(&node).filter(|view| view.lost != lost) else {
        return;
    };
    view.lost = lost;
    let what = if lost { "is lost" } else { "is back" };
    fleet.log(now, None, format!("{} {what}", fleet.node_name(node)));
    if lost {
        fleet.note_lost_caller(node);
    } else {
        fleet.note_returned_caller(node);
    }
    fleet.mark_services_on(node);
    fleet.mark_upkeep();
}

/// An agent may start at a new address only once the old one is silent.
pub fn refuse_copy(
    node: NodeId,
    host: &HostFacts,
    fleet: &Fleet,
    observed: &Observed,
) -> Result<(), Problem> {
    let (known, view) = (fleet.member(node)?, observed.node(node));
    if known.host.address != host.address && view.silence.is_none() {
        let (name, address) = (&known.name, known.host.address);
        return Err(match view.report() {
            Some(_) => Problem::new(
                ProblemCode::Conflict,
                format_args!(
                    "{name} is running at {address}, so this is a copy of it. Give \
                         a cloned host an empty state folder and a join token"
                ),
            ),
            None => Problem::new(
                ProblemCode::Unavailable,
                format_args!("it is not known yet whether {name} still runs at {address}"),
            ),
        });
    }
    Ok(())
}
