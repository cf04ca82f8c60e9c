//! What the reader of a `[group]` table cannot know.

use shared::api::plan::BlockerCode;
use shared::base::ids::GroupName;
use shared::spec::group::GroupSpec;
use state::records::Target;

use super::Proposer;

pub(crate) fn check_groups(proposer: &mut Proposer) {
    for (name, spec) in proposer.drafts.groups.clone() {
        let Some(view) = proposer.observed.groups.get(&name) else {
            if spec.max.is_some()
                || spec.scale_down.is_some()
                || spec.recycle.older_than.is_some()
                || spec.recycle.outdated
            {
                proposer.warnings.push(format!(
                    "group {name} has no provider in the coordinator's settings, so \
                     it will not grow, shrink or be recycled"
                ));
            }
            continue;
        };
        if let Some(most) = view
            .inventory
            .as_ref()
            .and_then(|inventory| inventory.max)
            .filter(|most| spec.min > *most)
        {
            let message = format!(
                "`min` is {}, and the provider allows group {name} at most {most} nodes",
                spec.min
            );
            proposer.block(BlockerCode::CannotProgress, Target::Group(name.clone()), message);
        }
        check_progress(proposer, &name, &spec);
    }
}

pub(crate) fn check_progress(proposer: &mut Proposer, name: &GroupName, spec: &GroupSpec) {
    let inventory = proposer.observed.groups.get(name).and_then(|view| view.inventory.as_ref());
    let size = inventory
        .map_or(proposer.fleet.nodes_in(name).count() as u32, |inventory| inventory.desired)
        .max(spec.min)
        .max(1);
    if !spec.recycle.can_progress_at(size) {
        let message = format!(
            "with {size} nodes in group {name}, `surge` {} and \
             `unavailable` {} both come to 0, so no node could be replaced",
            spec.recycle.surge, spec.recycle.unavailable
        );
        proposer.block(BlockerCode::CannotProgress, Target::Group(name.clone()), message);
    }
}
