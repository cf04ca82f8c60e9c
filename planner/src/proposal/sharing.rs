//! Keeps the services that share volumes on one node, and their volumes in place.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Add;

use shared::api::plan::{Blocker, BlockerCode, ChangeKind, Intent};
use shared::base::ids::{NodeId, ServiceName};
use shared::base::text::joined;
use shared::base::units::Resources;
use shared::spec::service::Count;
use shared::spec::volume::{LENDING_SLOT, VolumeId};
use state::fleet::Fleet;
use state::records::{Service, Target};

use super::advice::Adviser;
use super::blockers::{blocker, in_progress};
use super::drafts::{Draft, Drafts};
use super::{DraftSource, Proposer};
use crate::placement::Rule;
use crate::placement::{Room, Space};

/// The fleet's services as the plan would leave them.
struct Planned<'a> {
    fleet: &'a Fleet,
    drafts: &'a Drafts,
    drafted_borrowers: Vec<&'a Service>,
}

impl<'a> Planned<'a> {
    fn new(fleet: &'a Fleet, drafts: &'a Drafts) -> Self {
        let drafted = drafts.services.iter().map(|it| &it.new);
        Self {
            fleet,
            drafts,
            drafted_borrowers: drafted.filter(|it| !it.spec.run.borrowed.is_empty()).collect(),
        }
    }

    fn service(&self, name: &ServiceName) -> Option<&'a Service> {
        let drafted = self.drafts.service(name).map(|it| &it.new);
        drafted.or(self.fleet.service(name).map(|it| &**it)).filter(|it| !it.leaving)
    }

    fn borrowers_of(&self, lender: &ServiceName) -> impl Iterator<Item = &'a Service> {
        let known = self.fleet.borrowers_of(lender).filter_map(|it| self.service(it.name()));
        let all = known.chain(self.drafted_borrowers.iter().copied().filter(|it| !it.leaving));
        all.filter(move |it| it.spec.run.borrowed.values().any(|it| it.from == *lender))
    }

    /// Empty for one that shares nothing.
    fn party_of(&self, service: &'a Service) -> Vec<&'a Service> {
        let (mut found, mut open) = (BTreeMap::new(), vec![service]);
        while let Some(next) = open.pop() {
            let lenders = next.spec.run.borrowed.values().filter_map(|it| self.service(&it.from));
            let linked = lenders.chain(self.borrowers_of(next.name()));
            open.extend(linked.filter(|it| found.insert(it.name(), *it).is_none()));
        }
        found.into_values().collect()
    }
}

/// The node of each drafted service that shares volumes. A party that can have none is blocked.
pub(super) fn homes(
    adviser @ Adviser { fleet, .. }: Adviser,
    drafts: &Drafts,
    room: &Room,
    blockers: &mut Vec<Blocker>,
) -> BTreeMap<ServiceName, NodeId> {
    let (planned, mut homes, mut seen) =
        (Planned::new(fleet, drafts), BTreeMap::new(), BTreeSet::new());
    for service in drafts.services.iter().map(|it| &it.new).filter(|it| !it.leaving) {
        let party = planned.party_of(service);
        if party.first().is_some_and(|it| seen.insert(it.name())) {
            match home_of(adviser, room, &party) {
                Ok(node) => homes.extend(party.iter().map(|it| (it.name().clone(), node))),
                Err(why) => blockers.push(why),
            }
        }
    }
    homes
}

fn home_of(
    adviser @ Adviser { fleet, .. }: Adviser,
    room: &Room,
    party: &[&Service],
) -> Result<NodeId, Blocker> {
    let names = joined(party.iter().map(|it| it.name()), ", ");
    let mut tied = party.iter().flat_map(|service| {
        let old = fleet.service(service.name()).filter(|old| old.spec.run.persistent);
        let slots =
            old.into_iter().flat_map(|it| it.slots.clone()).chain(fleet.slots_with_data(service));
        slots.map(|slot| (service.name(), slot))
    });
    let Some((first, home)) = tied.next() else {
        let why = format!("{names} share volumes, and no node both may and can take them all");
        return new_home(room, party).ok_or_else(|| blocker(BlockerCode::NoRoom, &names, why));
    };
    let Some((other, away)) = tied.find(|(_, it)| it.node != home.node) else {
        // Those that have slots are checked as they are placed.
        let is_barred = |it: &&&Service| {
            it.spec.job.is_some() && fleet.node(home.node).is_some_and(|node| !it.permits(node))
        };
        let Some(job) = party.iter().find(is_barred).map(|it| it.name()) else {
            return Ok(home.node);
        };
        let node = fleet.node_name(home.node);
        let why = format!(
            "{names} share volumes on {node}, which the placement of {job} does not permit"
        );
        return Err(blocker(BlockerCode::NoEligibleNode, job, why));
    };
    let (there, slot) = (fleet.node_name(home.node), away.slot);
    let migration = Intent::Migrate { service: other.clone(), slot, to: there.clone() };
    let other = fleet.unique_name(other);
    let advice = format!("; first `tidewall volume migrate {other}/{slot} --to {there}`");
    let message = format!(
        "{names} share volumes, but {first} is on {there} and {other} on {}{}",
        fleet.node_name(away.node),
        adviser.if_taken(&migration, advice)
    );
    Err(blocker(BlockerCode::NeedsVolumeMigration, other, message))
}

/// Where most of them run already, and else the emptiest.
fn new_home(room: &Room, party: &[&Service]) -> Option<NodeId> {
    let rules: Vec<_> = party.iter().map(|it| Rule::of(&it.spec)).collect();
    let slot_count =
        |it: &Service| if let Count::Fixed(count) = it.count { count as usize } else { 0 };
    let running = |space: &Space, it: &Service| {
        it.slots.iter().filter(|slot| slot.node == space.node.id).count()
    };
    let can_take = |space: &&Space| {
        let needs = party.iter().flat_map(|it| {
            std::iter::repeat_n(
                it.spec.run.reserve,
                slot_count(it).saturating_sub(running(space, it)),
            )
        });
        space.eligible
            && rules.iter().all(|rule| space.is_permitted(rule))
            && space.fits(needs.fold(Resources::default(), Add::add))
    };
    let rank = |space: &&Space| {
        (Reverse(party.iter().map(|it| running(space, it)).sum::<usize>()), space.claimed.replicas)
    };
    room.spaces().iter().filter(can_take).min_by_key(rank).map(|it| it.node.id)
}

pub(super) fn check_sharing(proposer: &mut Proposer) {
    let (planned, mut found) = (Planned::new(proposer.fleet, &proposer.drafts), Vec::new());
    for draft in proposer.drafts.services.iter().filter(|it| it.kind != ChangeKind::Move) {
        let (name, own) = (draft.new.name(), Some(&draft.new).filter(|it| !it.leaving));
        let others =
            planned.borrowers_of(name).filter(|it| proposer.drafts.service(it.name()).is_none());
        for borrower in own.into_iter().chain(others) {
            let obstacles = borrower
                .spec
                .run
                .borrowed_volumes()
                .filter_map(|id| obstacle(&planned, borrower, &id));
            found.extend(
                obstacles.map(|why| blocker(BlockerCode::VolumeUnavailable, borrower.name(), why)),
            );
        }
        // Its roll-back may take a volume away, or move it; or bring a borrower back.
        let lenders = own.iter().flat_map(|it| it.spec.run.borrowed.values()).map(|it| &it.from);
        let linked = lenders.chain(proposer.fleet.borrowers_of(name).map(|it| it.name()));
        for other in linked.filter(|it| proposer.drafts.service(it).is_none()) {
            let (first, target) =
                (proposer.fleet.operation_on_service(other), Target::Service(other.clone()));
            found.extend(first.map(|it| {
                blocker(
                    BlockerCode::OperationInProgress,
                    name,
                    in_progress(proposer.fleet, it, &target),
                )
            }));
        }
        if !matches!(proposer.source, DraftSource::File { start_empty: true, .. }) {
            found.extend(switched_data(proposer.fleet, draft));
        }
    }
    found.extend(busy_beside_a_migration(proposer));
    let uncopied = proposer.drafts.services.iter().filter_map(|it| uncopied(&planned, &it.new));
    proposer.warnings.extend(uncopied);
    proposer.blockers.extend(found);
}

/// Backups and standbys are a slot's, and the borrowers write on without one.
fn uncopied(planned: &Planned, lender: &Service) -> Option<String> {
    let (name, copies) = (lender.name(), &lender.spec.copies);
    let is_owed =
        lender.has_standby() || (copies.backup.is_some() && planned.fleet.backup_spec().is_ok());
    let borrower =
        planned.borrowers_of(name).next().filter(|_| is_owed && lender.count == Count::Fixed(0))?;
    Some(format!(
        "while {name} has no replica, what {} writes to its volumes gets no backup and no standby",
        borrower.name()
    ))
}

/// Two operations on one party could each take a part of it to another node, or wait for the other.
fn busy_beside_a_migration(Proposer { fleet, drafts, .. }: &Proposer) -> Option<Blocker> {
    let moving =
        drafts.services.iter().filter(|it| it.kind == ChangeKind::Move && drafts.own.is_some());
    let mut members = moving.flat_map(|it| fleet.party_of(it.new.name()));
    members.find_map(|name| {
        let first =
            fleet.operation_on_service(&name).filter(|_| drafts.service(&name).is_none())?;
        let message = in_progress(fleet, first, &Target::Service(name.clone()));
        Some(blocker(BlockerCode::OperationInProgress, name, message))
    })
}

fn obstacle(planned: &Planned, borrower: &Service, id: &VolumeId) -> Option<String> {
    let (name, volume, lender) = (borrower.name(), &id.name, &id.service);
    let why = match planned.service(lender).filter(|it| it.project == borrower.project) {
        None => "would not be a service of its project",
        Some(it) if it.spec.run.volumes.get(volume).is_none_or(|it| it.host_path.is_some()) => {
            "would have no volume of its own by that name"
        }
        Some(it) if !matches!(it.count, Count::Fixed(0 | 1)) => {
            "would have several slots, each with its own"
        }
        Some(it)
            if it.home_of(LENDING_SLOT).is_none()
                && it.count == Count::Fixed(0)
                && planned.fleet.volume(id).is_none() =>
        {
            "has yet to run and make it"
        }
        Some(it)
            if borrower.spec.run.container.is_none()
                && (it.spec.run.container.is_some() || !it.spec.run.borrowed.is_empty()) =>
        {
            "has no user of its own for a process to run as"
        }
        Some(_) => return None,
    };
    Some(format!("{name} shares the volume {volume} of {lender}, which {why}"))
}

/// A path that had data comes to show another service's, or no longer does.
fn switched_data(fleet: &Fleet, draft: &Draft) -> Option<Blocker> {
    let (old, new) = (draft.old.as_deref()?, Some(&draft.new).filter(|it| !it.leaving)?);
    let data = |service: &Service| {
        let run = &service.spec.run;
        let own =
            service.volumes_of(LENDING_SLOT).zip(run.volumes.values().map(|it| it.at.clone()));
        let borrowed = run.borrowed_volumes().zip(run.borrowed.values().map(|it| it.at.clone()));
        own.chain(borrowed).collect::<Vec<_>>()
    };
    let after = data(new);
    let (before, id) = data(old).into_iter().find_map(|(before, at)| {
        let (id, _) = after.iter().find(|(id, path)| *path == at || id.name == before.name)?;
        let is_same = |it| fleet.twin_of(it).is_some_and(|twin| twin.id == *id);
        let is_left =
            id.service != before.service && fleet.volume(&before).is_some_and(|it| !is_same(it));
        is_left.then_some((before, id))
    })?;
    let message = format!(
        "{} would find {id} where it has had {before}. Copy over what it needs, and apply a file with `--start-empty`",
        new.name()
    );
    Some(blocker(BlockerCode::DataLeftBehind, new.name(), message))
}
