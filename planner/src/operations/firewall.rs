//! `firewall enable`, by which a fleet of the first release shuts out strangers and isolates its replicas.

use std::sync::Arc;

use shared::api::plan::{BlockerCode, Change, Edit};
use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::text::joined;
use shared::base::units::Now;
use shared::wire::node::Feature;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Lifecycle, Operation, Settings, Target};

use super::{Kind, runner};
use crate::proposal::Proposer;
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;
use crate::proposal::versions::lacking;
use crate::step::Step;

pub(super) fn enable(proposer: &mut Proposer) {
    if !edits(proposer.fleet).is_empty() {
        proposer.drafts.own = Some(Box::new(FirewallDraft));
        check(proposer);
    }
}

/// Adds the blockers and the warnings of a plan that will [`switch_on`].
pub(super) fn check(proposer: &mut Proposer) {
    let fleet = proposer.fleet;
    if fleet.settings().isolates_replicas {
        return;
    }
    let hosts = fleet.nodes_by_name().filter(|it| it.lifecycle != Lifecycle::Expected);
    if let Some(why) = lacking(hosts.map(Arc::as_ref), Feature::Isolation) {
        proposer.block(BlockerCode::AgentTooOld, Target::FleetTable, format!("the firewall {why}"));
    }
    if fleet.services().nth(1).is_some() {
        proposer.warnings.push("a replica that calls a service which is not in its `uses` is cut off from it, open connections included; calls to an edge's listeners go on".into());
    }
    let on_host = fleet
        .services()
        .filter(|it| it.spec.run.container.is_some() && !it.spec.run.is_on_bridge());
    let on_host = joined(on_host.map(|it| it.name()), ", ");
    if !on_host.is_empty() {
        proposer.warnings.push(format!(
            "a container on the host's network still reaches all that its host does: {on_host}"
        ));
    }
}

/// What [`switch_on`] changes, as a plan shows it.
pub(super) fn edits(fleet: &Fleet) -> Vec<Edit> {
    let settings = fleet.settings();
    let edit = |key: &str, from: &str, to: &str| Edit {
        key: key.into(),
        from: Some(from.into()),
        to: Some(to.into()),
    };
    let firewall = (!settings.has_firewall)
        .then(|| edit("who can reach replicas", "any host", "nodes and `allow_from`"));
    let isolation = (!settings.isolates_replicas).then(|| {
        let to = "what it `uses`, its own service's slots and the outside world";
        edit("what a replica can reach", "every service", to)
    });
    firewall.into_iter().chain(isolation).collect()
}

/// A roll-back of the operation switches off what was off.
pub(super) fn switch_on(fleet: &mut Fleet, operation: &mut Operation) {
    let (settings, previous) = (fleet.settings().clone(), Arc::make_mut(&mut operation.previous));
    previous.lacked_firewall = !settings.has_firewall;
    previous.lacked_isolation = !settings.isolates_replicas;
    fleet.set_settings(Settings { has_firewall: true, isolates_replicas: true, ..settings });
}

pub(super) struct EnableFirewall;

impl Kind for EnableFirewall {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::roll_back(step, operation, failure);
    }

    /// A lost node loads the rules when it returns.
    fn awaited_cleanup(&self, fleet: &Fleet, observed: &Observed, _: &Operation) -> Option<String> {
        let installed = fleet.nodes_by_name().filter(|it| !it.firewall_sources.is_empty());
        installed.take_while(|_| fleet.settings().isolates_replicas).find_map(|node| {
            let view = observed.node(node.id);
            let host = view.report().map(|it| &it.host);
            if view.lost || host.is_some_and(|it| it.isolates_replicas) {
                return None;
            }
            let why = view.trouble(&node.name).or_else(|| host?.firewall_problem.clone());
            let why = why.map(|it| format!(" ({it})")).unwrap_or_default();
            Some(format!("{} to load its firewall{why}", node.name))
        })
    }
}

struct FirewallDraft;

impl OwnDraft for FirewallDraft {
    fn targets(&self) -> Vec<Target> {
        vec![Target::FleetTable]
    }

    fn changes(&self, fleet: &Fleet) -> Vec<Change> {
        let settings = fleet.settings();
        vec![Change {
            input_revision: settings.fleet_revision,
            result: Some(Digest::of_json(&settings.fleet)),
            ..update(Target::FleetTable, edits(fleet))
        }]
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, operation: &mut Operation, _: Now) {
        let fleet_revision = fleet.counters().revision;
        fleet.set_settings(Settings { fleet_revision, ..fleet.settings().clone() });
        switch_on(fleet, operation);
    }
}
