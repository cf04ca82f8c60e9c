//! The order within one operation, worked out when it is accepted.

use std::collections::BTreeSet;

use shared::api::plan::{ActionKind, ChangeKind};
use shared::base::ids::{NodeId, ServiceName};
use state::fleet::Fleet;
use state::records::{Gate, Gates, Hook, Phase};

use super::drafts::{Draft, Rules};

/// What a draft does, as far as the order cares.
pub struct Outline {
    name: ServiceName,
    is_new: bool,
    has_hook: bool,
    has_canary: bool,
    starts_any: bool,
    pull_on: BTreeSet<NodeId>,
}

impl Draft {
    pub fn runs_hook(&self, rules: Rules) -> bool {
        rules.runs_before_deploy
            && self.new.spec.before_deploy.is_some()
            && !self.new.leaving
            && (self.old.as_ref().is_none_or(|old| old.leaving) || self.replaces_replicas())
    }

    /// With no old replica serving, there is nothing to protect.
    pub fn has_canary(&self, fleet: &Fleet, rules: Rules) -> bool {
        rules.has_canaries
            && self.new.spec.update.canary.is_some()
            && self.replaces_replicas()
            && !self.final_slots().is_empty()
            && self.old.as_ref().is_some_and(|old| !old.spec.run.persistent)
            && fleet.replicas_of(self.new.name()).any(|replica| replica.phase == Phase::Serving)
    }

    /// The nodes on which it starts a replica.
    pub fn arrivals(&self) -> impl Iterator<Item = NodeId> {
        let starts = self.steps().into_iter().filter(|(_, kind)| *kind != ActionKind::Stop);
        starts.map(|(slot, _)| slot.node)
    }

    pub fn outline(&self, fleet: &Fleet, rules: Rules) -> Outline {
        let run = &self.new.spec.run;
        Outline {
            name: self.new.name().clone(),
            is_new: self.kind == ChangeKind::Create,
            has_hook: self.runs_hook(rules),
            has_canary: self.has_canary(fleet, rules),
            starts_any: self.kind != ChangeKind::Move
                && !run.uses.is_empty()
                && self.arrivals().next().is_some(),
            pull_on: run.container.iter().flat_map(|_| self.arrivals()).collect(),
        }
    }
}

/// `fleet` has the new definitions. Services that use each other wait for neither.
pub fn gates(fleet: &Fleet, outlines: &[Outline]) -> Gates {
    let needs = |outline: &Outline, only_new: bool| -> BTreeSet<ServiceName> {
        let in_plan = |name: &ServiceName| {
            let at = outlines.binary_search_by(|other| other.name.cmp(name));
            at.is_ok_and(|at| outlines[at].is_new || !only_new)
        };
        let mut needs = fleet.needs_of(&outline.name);
        needs.retain(|used| in_plan(used) && !fleet.needs_of(used).contains(&outline.name));
        needs
    };
    let hooked: Vec<_> = outlines.iter().filter(|outline| outline.has_hook).collect();
    // A `before_deploy` may need its database, so one that is new goes ahead of it.
    let ahead: BTreeSet<_> = hooked.iter().flat_map(|outline| needs(outline, true)).collect();
    let mut gates = Gates::default();
    for outline in outlines {
        let goes_ahead = ahead.contains(&outline.name);
        let gate = Gate {
            pull_on: outline.pull_on.clone(),
            hook: if outline.has_hook { Hook::Due } else { Hook::Done },
            hook_needs: if outline.has_hook { needs(outline, true) } else { BTreeSet::new() },
            after: if outline.starts_any { needs(outline, goes_ahead) } else { BTreeSet::new() },
            awaits_all_hooks: !(goes_ahead || hooked.is_empty()),
        };
        gates.services.extend((gate != Gate::default()).then(|| (outline.name.clone(), gate)));
        gates.canaries.extend(outline.has_canary.then(|| outline.name.clone()));
    }
    gates
}
