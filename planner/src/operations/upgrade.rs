//! `proxy upgrade`, by which a fleet of an earlier release gets the new format of configuration.

use std::sync::Arc;

use shared::api::plan::BlockerCode;
use shared::api::status::Failure;
use shared::haproxy::render::RenderFormat;
use shared::wire::node::Feature;
use state::records::{Operation, Target};

use super::{Kind, runner};
use crate::proposal::Proposer;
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
