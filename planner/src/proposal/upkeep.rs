//! Plans that ask for recycles and reboots, or protect nodes from deletion.

use shared::api::plan::{Blocker, BlockerCode, Intent, Mode};
use shared::api::upkeep::Reason;
use shared::base::ids::{GroupName, NodeName};
use shared::base::schedule::Window;
use shared::spec::group::GroupSpec;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::records::{Duty, Lifecycle, Node, NodeUpkeep, Request, Target};

use super::blockers::blocker;
use super::{Proposal, Proposer, growth};
use crate::controllers::groups::{Exemption, exemption_given};

/// Changes to a node that its removal or its reboot is in charge of.
pub fn interference(fleet: &Fleet, Proposal { plan, drafts }: &Proposal) -> Vec<Blocker> {
    let changed = drafts.nodes.iter().map(|draft| &*draft.old).chain(&drafts.edge);
    let held = changed
        .filter(|_| !matches!(plan.mode, Mode::RemoveNodes | Mode::Label))
        .filter_map(|node| {
            let upkeep = fleet.upkeep(node.id)?;
            let (phase, name) = (upkeep.phase().filter(|phase| phase.owns_the_node())?, &node.name);
            let message = match upkeep.request {
                _ if node.lifecycle == Lifecycle::Leaving => {
                    format!("{name} is being terminated, and never serves again")
                }
                _ if !phase.can_be_called_off() => {
                    format!("{name} is {}; see `tidewall why {name}`", upkeep.state())
                }
                Some(Request { operation, .. }) => format!(
                    "operation {operation} is taking {name} out; `tidewall op abort \
                     {operation}` calls that off"
                ),
                None => format!(
                    "{name} is about to be deleted; `tidewall node protect {name}` \
                     calls that off"
                ),
            };
            Some(blocker(BlockerCode::NodeIsLeaving, name, message))
        });
    held.collect()
}

impl Proposer<'_> {
    fn request(&mut self, node: &Node, request: Request, window: Option<&Window>) {
        let upkeep = self.fleet.upkeep_of(node);
        if let Some(window) = window.filter(|window| !request.now && !window.is_open(self.now.wall))
        {
            self.warnings
                .push(format!("{} waits for the window {window}; --now does not", node.name));
        }
        self.drafts.upkeeps.push((
            Target::Host(node.name.clone()),
            NodeUpkeep { request: Some(request), ..NodeUpkeep::clone(&upkeep) },
        ));
    }

    pub(super) fn recycle(
        &mut self,
        names: &[NodeName],
        first: bool,
        now: bool,
    ) -> Result<(), Problem> {
        let fleet = self.fleet;
        for node in fleet.existing_nodes(names)? {
            let (name, group) = (&node.name, &node.grant.group);
            if let Some(why) = exemption_given(fleet, self.observed, node, true) {
                self.block(
                    BlockerCode::NeverDeleted,
                    name,
                    format!("{name} cannot be recycled: {why}"),
                );
            } else {
                self.check_progress(group, fleet.group_spec(group));
            }
            let request = Request {
                operation: Default::default(),
                reason: Reason::Requested,
                first,
                now,
                stop_persistent: false,
            };
            self.request(node, request, fleet.group_spec(group).recycle.window.as_ref());
        }
        self.blockers.dedup();
        Ok(())
    }

    pub(super) fn reboot(
        &mut self,
        names: &[NodeName],
        now: bool,
        stop_persistent: bool,
    ) -> Result<(), Problem> {
        let (fleet, observed) = (self.fleet, self.observed);
        for node in fleet.existing_nodes(names)? {
            let (name, view, rule) =
                (&node.name, observed.node(node.id), &fleet.group_spec(&node.grant.group).reboot);
            let stop_persistent = stop_persistent || rule.stop_persistent;
            let refusal = match view.report().filter(|_| view.answers()) {
                None => Some("it does not answer".into()),
                Some(report) if !report.host.can_reboot => {
                    Some("its agent has no `reboot` setting".into())
                }
                Some(_)
                    if fleet.upkeep_of(node).removal.is_some()
                        && fleet.upkeep_of(node).request.is_none() =>
                {
                    Some("it is being removed".into())
                }
                Some(_) => (node.duty == Duty::InService
                    && Exemption::is_last_edge(fleet, observed, node))
                .then(|| Exemption::LastEdge.to_string()),
            };
            if let Some(why) = refusal {
                self.block(
                    BlockerCode::CannotReboot,
                    name,
                    format!("{name} cannot be rebooted: {why}"),
                );
                continue;
            }
            let drain = Intent::Drain {
                nodes: vec![name.clone()],
                stop_persistent,
                destinations: Vec::new(),
            };
            let drain =
                growth::propose(fleet, observed, &Default::default(), drain, self.now)?.plan;
            // Those will have ended by its turn.
            self.blockers.extend(
                drain
                    .blockers
                    .into_iter()
                    .filter(|blocker| blocker.code != BlockerCode::OperationInProgress),
            );
            let stopped =
                fleet.services_on(node.id).into_iter().filter_map(|name| fleet.service(name));
            let stopped = stopped.filter(|service| service.spec.run.persistent && stop_persistent);
            self.warnings.extend(
                stopped.map(|service| {
                    format!("{} is down on {name} until that is back", service.name())
                }),
            );
            if !drain.new_nodes.is_empty() {
                self.warnings
                    .push(format!("the drain of {name} will add a node, for lack of room"));
            }
            let request = Request {
                operation: Default::default(),
                reason: Reason::Reboot,
                first: false,
                now,
                stop_persistent,
            };
            self.request(node, request, rule.window.as_ref());
        }
        Ok(())
    }

    pub(super) fn protect(&mut self, names: &[NodeName], protected: bool) -> Result<(), Problem> {
        for node in self.fleet.existing_nodes(names)? {
            let (name, upkeep) = (&node.name, self.fleet.upkeep_of(node));
            if protected && node.lifecycle == Lifecycle::Leaving {
                self.block(
                    BlockerCode::NodeIsLeaving,
                    name,
                    format!("it is too late: {name} is being terminated"),
                );
            } else if upkeep.protected != protected {
                if upkeep
                    .removal
                    .as_ref()
                    .is_some_and(|removal| removal.reason != Reason::Reboot && protected)
                {
                    self.warnings.push(format!("this calls off the removal of {name}"));
                }
                self.drafts.upkeeps.push((
                    Target::Protection(name.clone()),
                    NodeUpkeep { protected, ..NodeUpkeep::clone(&upkeep) },
                ));
            }
        }
        Ok(())
    }

    /// What the reader of a `[group]` table cannot know.
    pub(super) fn check_groups(&mut self) {
        for (name, spec) in self.drafts.groups.clone() {
            let Some(view) = self.observed.groups.get(&name) else {
                if spec.max.is_some()
                    || spec.scale_down.is_some()
                    || spec.recycle.older_than.is_some()
                    || spec.recycle.outdated
                {
                    self.warnings.push(format!(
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
                self.block(BlockerCode::CannotProgress, Target::Group(name.clone()), message);
            }
            self.check_progress(&name, &spec);
        }
    }

    fn check_progress(&mut self, name: &GroupName, spec: &GroupSpec) {
        let inventory = self.observed.groups.get(name).and_then(|view| view.inventory.as_ref());
        let size = inventory
            .map_or(self.fleet.nodes_in(name).count() as u32, |inventory| inventory.desired)
            .max(spec.min)
            .max(1);
        if !spec.recycle.can_progress_at(size) {
            let message = format!(
                "with {size} nodes in group {name}, `surge` {} and \
                 `unavailable` {} both come to 0, so no node could be replaced",
                spec.recycle.surge, spec.recycle.unavailable
            );
            self.block(BlockerCode::CannotProgress, Target::Group(name.clone()), message);
        }
    }
}
