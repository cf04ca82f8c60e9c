//! Volumes, with their backups and their standby copies.

use shared::api::backups::{BackupStatus, StandbyStatus};
use shared::api::status::{VolumeState, VolumeStatus};
use shared::base::ids::BackupNumber;
use shared::base::units::Now;
use shared::spec::backup::Subject;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Backups, Standby, Volume};

use crate::controllers::backups;

/// Of each kind.
const SHOWN_WARNINGS: usize = 10;

fn folder_of(fleet: &Fleet, observed: &Observed, volume: &Volume) -> Option<String> {
    let own = || {
        let root = observed.node(volume.node).report()?.host.volumes_dir.as_ref()?;
        let stored = volume.stored_as();
        let is_in_use = |it: &&Volume| fleet.volume_state(it) == VolumeState::InUse;
        let name = &fleet.twin_of(volume).filter(is_in_use).unwrap_or(volume).id;
        Some(match name.copy {
            None => format!("{root}/{name}"),
            Some(_) => format!("{root}/{}", stored.numbered(stored.copy.unwrap_or(0))),
        })
    };
    volume.host_path.as_ref().map(ToString::to_string).or_else(own)
}

fn standby_status(fleet: &Fleet, observed: &Observed, standby: &Standby) -> StandbyStatus {
    let node = fleet.node_name(standby.node);
    let reported = observed.standby(standby).and_then(|it| it.problem.clone());
    StandbyStatus {
        copied_at: observed.copy_of(standby).map(|it| it.at),
        problem: observed.node(standby.node).trouble(&node).or(reported),
        node,
    }
}

pub fn volume_status(fleet: &Fleet, observed: &Observed, volume: &Volume) -> VolumeStatus {
    let (slot, state) = (volume.id.slot_id(), fleet.volume_state(volume));
    let is_live =
        volume.id.copy.is_none() && matches!(state, VolumeState::InUse | VolumeState::Lost);
    let service = fleet.service(&slot.service).filter(|it| is_live && it.spec.job.is_none());
    let standbys: Vec<_> = fleet.standbys_of(&slot).filter(|_| is_live).collect();
    let complete =
        standbys.iter().filter(|it| observed.copy_of(it).is_some() && !observed.node(it.node).lost);
    // Borrowers keep a volume in use while its lender has no slot, and so no standby.
    let owner = service.filter(|it| it.home_of(slot.slot).is_some());
    let asked = owner.and_then(|it| it.spec.copies.standby).map_or(0, |rule| rule.count);
    let backups = fleet.backups_of(&Subject::Slot(slot.clone())).filter(|_| is_live);
    VolumeStatus {
        name: fleet.unique_volume(&volume.id),
        node: fleet.node_name(volume.node),
        state,
        host_path: volume.host_path.clone(),
        folder: folder_of(fleet, observed, volume),
        needs_backup: service.is_some_and(|it| it.spec.copies.backup.is_some()),
        last_backup_at: backups.and_then(|it| Some(it.last_good.as_ref()?.at)),
        missing_standby_count: asked.saturating_sub(complete.count() as u32),
        standbys: standbys.iter().map(|it| standby_status(fleet, observed, it)).collect(),
    }
}

pub fn backup_status(fleet: &Fleet, observed: &Observed, it: &Backups, now: Now) -> BackupStatus {
    BackupStatus {
        subject: fleet.unique_subject(&it.subject),
        begun: it.number(),
        ended: BackupNumber(it.number().0.saturating_sub(it.running.is_some().into())),
        wait: backups::is_due(fleet, it, now)
            .then(|| backups::wait_of(fleet, observed, it))
            .flatten(),
        last_good: it.last_good.clone(),
        last_trial_at: it.last_trial_at,
        failure: it.failure.as_ref().map(|(why, _)| why.clone()),
        due_at: it.due_at,
    }
}

pub fn warnings(volumes: &[VolumeStatus], backups: &[BackupStatus]) -> Vec<String> {
    let of_backups =
        backups.iter().filter_map(|BackupStatus { subject, failure, last_good, .. }| {
            let unpruned = last_good.as_ref().and_then(|it| it.prune_problem.as_ref());
            (failure.as_ref().map(|why| format!("the last backup of {subject} failed: {why}")))
                .or(unpruned.map(|why| format!("the backups of {subject} were not pruned: {why}")))
        });
    let of_standbys = volumes.iter().filter_map(|volume| {
        let slot = volume.name.slot_id();
        let failing = volume.standbys.iter().find_map(|it| Some((&it.node, it.problem.as_ref()?)));
        let is_making = volume.standbys.iter().any(|it| it.copied_at.is_none());
        let unplaced = (volume.missing_standby_count > 0 && !is_making)
            .then(|| format!("{slot} is short of standbys, and has no other node for one"));
        failing
            .map(|(node, why)| format!("the standby of {slot} on {node} gets no new copy: {why}"))
            .or(unplaced)
    });
    let mut of_standbys: Vec<_> = of_standbys.collect();
    of_standbys.dedup();
    of_backups.take(SHOWN_WARNINGS).chain(of_standbys.into_iter().take(SHOWN_WARNINGS)).collect()
}
