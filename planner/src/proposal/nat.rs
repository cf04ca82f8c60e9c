//! Blocks a plan that needs two nodes behind NAT to reach each other.

use std::collections::BTreeSet;

use shared::api::plan::BlockerCode;
use state::fleet::nat::NatSites;

use super::Proposer;
use super::blockers::blocker;
use super::drafts::Draft;

pub(super) fn check_nat(proposer: &mut Proposer) {
    let (fleet, drafts) = (proposer.fleet, &proposer.drafts);
    let is_lost = |node| proposer.observed.node(node).lost;
    let mut meanwhile = NatSites::of(fleet, is_lost);
    if meanwhile.is_empty() {
        return;
    }
    let all =
        || drafts.services.iter().chain(&drafts.bystanders).filter(|it| it.changes_anything());
    let drafted: BTreeSet<_> = all().map(|it| it.new.name()).collect();
    let mut finally = NatSites::vacant(fleet, is_lost);
    finally.add_services(fleet, |name| !drafted.contains(name));
    for draft in all() {
        for slot in draft.final_slots() {
            meanwhile.add(&draft.new.spec, slot.node);
            finally.add(&draft.new.spec, slot.node);
        }
    }
    // A new replica must also work beside those that the plan has yet to stop.
    let conflict = |draft: &Draft| {
        let arriving = draft.arrivals().map(|node| (&meanwhile, node));
        let staying = draft.final_slots().iter().map(|slot| (&finally, slot.node));
        let (node, other) = (arriving.chain(staying))
            .find_map(|(sites, node)| Some((node, sites.out_of_reach(&draft.new.spec, node)?)))?;
        let (name, node, other) = (draft.new.name(), fleet.node_name(node), fleet.node_name(other));
        let message = format!(
            "{name} on {node} would have to talk to {other}, and both are behind NAT. Keep it off {node} with `placement`"
        );
        Some(blocker(BlockerCode::BehindNat, name, message))
    };
    let found: Vec<_> = all().filter_map(conflict).collect();
    proposer.blockers.extend(found);
}
