//! What a fleet of an earlier release turns on by a plan: `proxy upgrade` and `firewall enable`.

use std::sync::Arc;

use shared::api::plan::{BlockerCode, Change, Edit};
use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::units::Now;
use shared::haproxy::render::RenderFormat;
use shared::wire::node::Feature;
use state::fleet::Fleet;
use state::records::{Operation, Settings, Target};

use super::{Kind, runner};
use crate::proposal::Proposer;
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;
use crate::proposal::versions::lacking;
use crate::step::Step;

pub(super) struct Upgrade;

impl Kind for Upgrade {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::roll_back(step, operation, failure);
    }
}

pub(super) fn proxies(proposer: &mut Proposer) {
    let fleet = proposer.fleet;
    let is_under_way = fleet
        .operation_on(&Target::ProxyTable)
        .is_some_and(|it| it.previous.render_format.is_some());
    if fleet.settings().render_format < RenderFormat::default() || is_under_way {
        proposer.drafts.render_format = Some(RenderFormat::default());
        // Any node may come to run a proxy.
        if let Some(why) = lacking(fleet.nodes_by_name().map(Arc::as_ref), Feature::Forwarding) {
            let message = format!("the proxies' new configuration {why}");
            proposer.block(BlockerCode::AgentTooOld, Target::ProxyTable, message);
        }
    }
}

pub(super) fn firewall(proposer: &mut Proposer) {
    let fleet = proposer.fleet;
    if !fleet.settings().has_firewall {
        proposer.drafts.own = Some(Box::new(FirewallDraft));
        if let Some(why) = lacking(fleet.nodes_by_name().map(Arc::as_ref), Feature::Firewall) {
            proposer.block(
                BlockerCode::AgentTooOld,
                Target::FleetTable,
                format!("the firewall {why}"),
            );
        }
    }
}

/// What [`close_ports`] changes.
pub(super) fn firewall_edits(settings: &Settings) -> Vec<Edit> {
    let [from, to] =
        ["any host", "nodes, their containers and `allow_from`"].map(|it| Some(it.into()));
    Vec::from_iter((!settings.has_firewall).then(|| Edit {
        key: "who can reach replicas".into(),
        from,
        to,
    }))
}

pub(super) fn close_ports(fleet: &mut Fleet) {
    fleet.set_settings(Settings { has_firewall: true, ..fleet.settings().clone() });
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
            ..update(Target::FleetTable, firewall_edits(settings))
        }]
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, operation: &mut Operation, _: Now) {
        let fleet_revision = fleet.counters().revision;
        fleet.set_settings(Settings { fleet_revision, ..fleet.settings().clone() });
        close_ports(fleet);
        Arc::make_mut(&mut operation.previous).lacked_firewall = true;
    }
}
