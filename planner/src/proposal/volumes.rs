//! The plans that rename a volume, and that delete its data, which nothing else ever does.

use std::collections::{BTreeMap, BTreeSet};

use shared::api::plan::BlockerCode;
use shared::api::status::VolumeState;
use shared::base::ids::Slot;
use shared::spec::volume::VolumeId;
use shared::wire::node::Feature;
use shared::wire::{Problem, ProblemCode};
use state::fleet::bad_request;
use state::records::{Target, Volume};

use super::Proposer;
use super::blockers::{blocker, in_progress};

impl Proposer<'_> {
    pub(super) fn purge(&mut self, names: &[String]) -> Result<(), Problem> {
        if names.is_empty() {
            return Err(bad_request("name at least one volume"));
        }
        let mut chosen = BTreeMap::new();
        for name in names {
            let prefix = format!("{}/", name.trim_end_matches('/'));
            let mut named = self
                .fleet
                .volumes()
                .filter(|volume| format!("{}/", volume.id).starts_with(&prefix))
                .peekable();
            if named.peek().is_none() {
                let name = shared::base::text::quoted(name);
                return Err(Problem::new(
                    ProblemCode::NotFound,
                    format_args!("there is no volume {name}; `tidewall volume ls` lists them"),
                ));
            }
            chosen.extend(named.map(|volume| (&volume.id, volume)));
        }
        for volume in chosen.into_values() {
            self.check_purge(volume);
            self.drafts.purges.push(volume.clone());
        }
        Ok(())
    }

    pub(super) fn rename_volume(&mut self, from: &VolumeId, to: &VolumeId) -> Result<(), Problem> {
        let fleet = self.fleet;
        let old = fleet.volume(from).ok_or_else(|| {
            Problem::new(
                ProblemCode::NotFound,
                format_args!("there is no volume {from}; `tidewall volume ls` lists them"),
            )
        })?;
        if old.renamed_to.as_ref() == Some(to) {
            return Ok(());
        } else if to.copy.is_some() || to.slot == Slot(0) {
            return Err(bad_request(format_args!(
                "{to} is not a name that a slot's volume can have"
            )));
        } else if fleet.volume(to).is_some() {
            return Err(bad_request(format_args!("{to} exists; purge or rename it first")));
        }
        let node = fleet.node_name(old.node);
        let obstacle = match fleet.node(old.node) {
            None => Some(format!("{from} was on {node}, which has been removed")),
            _ if old.purging => Some(format!("{from} is being purged")),
            _ if old.host_path.is_some() => Some(format!(
                "{from} is the host's own folder; give the new name that `host_path`, and apply with `--start-empty`"
            )),
            _ if fleet
                .service(&to.service)
                .and_then(|it| it.home_of(to.slot))
                .is_some_and(|home| home != old.node) =>
            {
                Some(format!("{from} is on {node}, and {}/{} is not", to.service, to.slot))
            }
            _ => fleet.twin_of(old).map(|twin| {
                format!("{from} is still known as {} too; apply the file first", twin.id)
            }),
        };
        self.blockers
            .extend(obstacle.map(|why| blocker(BlockerCode::VolumeUnavailable, from, why)));
        if fleet.node(old.node).is_some_and(|it| !it.features.contains(&Feature::RenamedVolumes)) {
            self.block(
                BlockerCode::AgentTooOld,
                from,
                format!("a rename needs a newer agent; upgrade Tidewall on {node} first"),
            );
        }
        for name in BTreeSet::from([&from.service, &to.service]) {
            if let Some(first) = fleet.operation_on_service(name) {
                self.block(
                    BlockerCode::OperationInProgress,
                    from,
                    in_progress(first, &Target::Service(name.clone())),
                );
            }
        }
        let new = Volume {
            id: to.clone(),
            folder: fleet.next_folder(to),
            origin: Some(old.stored_as()),
            left_by: None,
            ..old.clone()
        };
        self.drafts.rename = Some([Volume { renamed_to: Some(to.clone()), ..old.clone() }, new]);
        Ok(())
    }

    fn check_purge(&mut self, volume: &Volume) {
        let (fleet, id) = (self.fleet, &volume.id);
        let state = fleet.volume_state(volume);
        let shares_folder = |it: &&Volume| {
            it.id != *id
                && it.stored_as() == volume.stored_as()
                && fleet.twin_of(volume) != Some(it)
        };
        if state == VolumeState::InUse {
            let message = format!(
                "{}/{} uses {id}; first remove the service, the slot or the volume's key",
                id.service, id.slot
            );
            self.block(BlockerCode::VolumeInUse, id, message);
        } else if let Some(twin) = fleet
            .twin_of(volume)
            .filter(|_| volume.renamed_to.is_some() && state != VolumeState::Lost)
        {
            self.block(
                BlockerCode::VolumeInUse,
                id,
                format!("{id} has been renamed to {}", twin.id),
            );
        } else if let Some(other) = fleet.volumes_on(volume.node).find(shares_folder) {
            self.block(BlockerCode::VolumeInUse, id, format!("{id} is the data of {}", other.id));
        } else if state == VolumeState::Lost {
            // No roll-back can use it, and the operation may be waiting for this very purge.
        } else if let Some(first) = fleet.operation_on_service(&id.service) {
            self.block(
                BlockerCode::OperationInProgress,
                id,
                in_progress(first, &Target::Service(id.service.clone())),
            );
        } else if !self.observed.node(volume.node).answers() {
            self.block(
                BlockerCode::NodeLost,
                id,
                format!("{id} is on {}, which does not answer", fleet.node_name(volume.node)),
            );
        }
    }
}
