//! The plan of a rotation: whom it goes on without, and what stops working.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::api::plan::{BlockerCode, Change, Edit};
use shared::base::digest::Digest;
use shared::base::units::Now;
use shared::wire::credentials::FIRST_ADMINISTRATOR;
use shared::wire::node::Feature;
use state::fleet::Fleet;
use state::records::{CaRecord, Lifecycle, Operation, Rotation, RotationStep, Target};

use super::{HOW_TO_REJOIN, listed};
use crate::proposal::Proposer;
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;
use crate::proposal::versions::lacking;

/// The record as the operation begins with it.
struct RotationDraft(CaRecord);

pub(in crate::operations) fn propose(proposer: &mut Proposer, awaits_approver: bool) {
    let (fleet, observed) = (proposer.fleet, proposer.observed);
    let nodes = || fleet.nodes_by_name().filter(|it| it.lifecycle != Lifecycle::Expected);
    if let Some(why) = lacking(nodes().map(Arc::as_ref), Feature::CaRotation) {
        proposer.block(BlockerCode::AgentTooOld, Target::Ca, format!("a new CA {why}"));
    }
    let silent: Vec<_> = nodes().filter(|it| !observed.node(it.id).answers()).collect();
    let down = observed.coordinators.iter().filter(|it| !it.is_up).map(|it| it.name.clone());
    let so_far = fleet.ca().rotation.clone().unwrap_or_default();
    let is_before_switch = so_far.step < RotationStep::Switching;
    let rotation = Rotation {
        awaits_approver: awaits_approver && is_before_switch,
        left_out: down.collect(),
        ..so_far
    };
    proposer.warnings.extend(listed(silent.iter().map(|it| &it.name)).map(|names| {
        format!(
            "it goes on without {names}, from which there is no answer. Afterwards, {HOW_TO_REJOIN}"
        )
    }));
    proposer.warnings.extend(listed(&rotation.left_out).map(|names| {
        format!("it goes on without the coordinator {names}, which is down. Afterwards, run `tidewall ha join` there again")
    }));
    if is_before_switch {
        warn_of_credentials(proposer, awaits_approver);
    }
    warn_of_leaks(proposer);
    proposer.drafts.own = Some(Box::new(RotationDraft(CaRecord {
        trust: fleet.ca().trust,
        rotation: Some(rotation),
        left_out: silent.iter().map(|it| it.id).collect(),
    })));
}

/// Of the ways in which whoever has an earlier backup would get the new keys too.
fn warn_of_leaks(proposer: &mut Proposer) {
    let fleet = proposer.fleet;
    let warnings = [
        (
            fleet.settings().backup_table().spec().is_some(),
            "the new keys go into [backup]'s repository, which a leaked backup opens. After a leak, \
             first give [backup] a new repository, password and credentials",
        ),
        (
            !proposer.observed.coordinators.is_empty(),
            "backups also hold the coordinators' key to etcd, which stays. After a leak, first replace that",
        ),
        (
            fleet.ca().rotation.is_some(),
            "it goes on with the keys that it has made, which any backup since then holds. If one of \
             those has leaked, run it once more afterwards",
        ),
    ];
    let due = warnings.into_iter().filter(|(applies, _)| *applies);
    proposer.warnings.extend(due.map(|(_, text)| text.to_owned()));
}

fn warn_of_credentials(proposer: &mut Proposer, awaits_approver: bool) {
    let (fleet, now) = (proposer.fleet, proposer.now.wall);
    let access = fleet.access_tokens().map(|it| &it.access).filter(|it| it.expires_at > now);
    let joining = fleet.join_tokens().filter(|it| it.expires_at > now);
    let groups: BTreeSet<_> = joining.map(|it| &it.grant.group).collect();
    let others = fleet.administrators().into_iter();
    let others = others.filter(|it| it.name != FIRST_ADMINISTRATOR && it.has_access(now));
    let (but_yours, but_this) = if awaits_approver {
        (", and the files that approve this plan get one by themselves", " other")
    } else {
        ("", "")
    };
    let warnings = [
        listed(access.map(|it| &it.name)).map(|names| {
            format!("these access tokens stop working: {names}. Make new ones afterwards")
        }),
        listed(groups).map(|names| {
            format!("the join tokens of these groups stop working: {names}. Make new ones afterwards")
        }),
        listed(proposer.observed.groups.keys()).map(|names| {
            format!("a provider's new hosts cannot join until its launch template or settings have a new token: {names}")
        }),
        listed(others.map(|it| it.name)).map(|names| {
            format!("these administrators' certificates stop working: {names}. `tidewall cert issue` makes new ones{but_yours}")
        }),
        Some(format!(
            "every{but_this} copy of admin.pem, admin.key and ca.pem stops working, such as a laptop's or \
             Prometheus's. Copy them again from a coordinator afterwards"
        )),
        Some("earlier backups lack the new keys, so on a new host they need `restore --new-ca`".into()),
    ];
    proposer.warnings.extend(warnings.into_iter().flatten());
}

impl OwnDraft for RotationDraft {
    fn targets(&self) -> Vec<Target> {
        vec![Target::Ca]
    }

    fn changes(&self, fleet: &Fleet) -> Vec<Change> {
        let Self(record) = self;
        let nodes: BTreeSet<_> = record.left_out.iter().map(|id| fleet.node_name(*id)).collect();
        let coordinators = record.rotation.iter().flat_map(|it| &it.left_out);
        let (from, to) = match fleet.ca().step() {
            None => ("the present one", "a new one"),
            Some(_) => {
                ("the old one and the new, since a rotation has stopped", "the new one alone")
            }
        };
        let replaced = ["CA", "key that seals secrets", "key that seals recovery records"]
            .map(|key| Edit { key: key.into(), from: Some(from.into()), to: Some(to.into()) });
        let left_out =
            [("nodes left out", listed(&nodes)), ("coordinators left out", listed(coordinators))];
        let left_out = left_out.into_iter().filter(|(_, names)| names.is_some());
        let left_out = left_out.map(|(key, to)| Edit { key: key.into(), from: None, to });
        vec![Change {
            result: Some(Digest::of_json(record)),
            ..update(Target::Ca, replaced.into_iter().chain(left_out).collect())
        }]
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, _: &mut Operation, _: Now) {
        fleet.set_ca(self.0);
    }
}
