//! The plan that moves a persistent slot, with its data, to another node.

use shared::ids::{NodeName, ServiceName, Slot};
use shared::plan::BlockerCode;
use shared::service::Count;
use shared::wire::{Problem, ProblemCode};

use super::Proposer;
use super::drafts::Draft;
use super::lookup::bad_request;
use crate::fleet::{Lifecycle, Migration, MigrationStep, Volume};
use crate::movement::move_of;
use crate::placement::{Assignment, Room};

impl Proposer<'_> {
    pub(super) fn migrate(
        &mut self,
        name: &ServiceName,
        slot: Slot,
        to: &NodeName,
    ) -> Result<(), Problem> {
        let fleet = self.fleet;
        let (service, target) = (fleet.existing_service(name)?, fleet.existing_node(to)?);
        let from = service.home_of(slot).ok_or_else(|| {
            Problem::new(ProblemCode::NotFound, format_args!("{name} has no slot {slot}"))
        })?;
        if service.count == Count::Global {
            return Err(bad_request(format_args!("{name} is global, so its slots never move")));
        } else if !service.spec.run.persistent {
            return Err(bad_request(format_args!(
                "{name} has no volume; `tidewall node drain` and `tidewall rebalance` move it"
            )));
        } else if from == target.id && fleet.operation_on_service(name).is_none() {
            return Ok(());
        }
        let (source, to) = (fleet.node_name(from), &target.name);
        if self.observed.is_absent(fleet, from) || !self.observed.node(from).answers() {
            let message = format!("{name}/{slot} has its data on {source}, which does not answer");
            self.block(BlockerCode::NodeLost, name, message);
        }
        let mut room = Room::new(fleet, self.observed);
        let is_open = target.lifecycle == Lifecycle::Ready
            && room.candidates(&service.spec.placement).any(|space| space.node.id == target.id);
        if !is_open {
            let message =
                format!("{to} is cordoned, silent, no worker, or not in {name}'s `placement`");
            self.block(BlockerCode::NoDestination, name, message);
        } else if let Err(shortage) = room.claim_on(target.id, service.spec.run.reserve) {
            self.block(BlockerCode::NoRoom, name, format!("no room for {name}/{slot}: {shortage}"));
        }
        let mut mounts = service.spec.run.volumes.values();
        if let Some(path) = mounts.find_map(|mount| mount.host_path.as_ref()) {
            let message = format!("{name} uses the host's own {path}, which Tidewall never copies");
            self.block(BlockerCode::VolumeUnavailable, name, message);
        }
        if let Some(task) = fleet.active_tasks_of(name).find(|it| it.slot == Some(slot)) {
            let message = format!(
                "run {0} has the volumes of {name}/{slot}; wait for it, or `tidewall job stop {0}`",
                task.id
            );
            self.block(BlockerCode::VolumeInUse, name, message);
        }
        if let Some(twin) = fleet.data_of(service, slot).find_map(|it| fleet.twin_of(it)) {
            self.block(
                BlockerCode::VolumeUnavailable,
                name,
                format!("its data is also {}; finish that rename first", twin.id),
            );
        }
        let copy_of = |volume: &Volume| {
            let folder = fleet.next_folder(&volume.id);
            Volume {
                id: volume.id.numbered(folder),
                node: target.id,
                folder,
                origin: None,
                ..volume.clone()
            }
        };
        let copies: Vec<_> = fleet.data_of(service, slot).map(copy_of).collect();
        self.warnings.push(format!(
            "{name}/{slot} is down while the last changes are copied and all its data is verified"
        ));
        self.warnings.extend(fleet.data_of(service, slot).map(|volume| {
            let kept = volume.id.numbered(volume.folder);
            format!("{source} keeps its copy until `tidewall volume purge {kept}`")
        }));
        let mut draft = Draft::moving(service);
        draft.new.rehome(slot, target.id);
        self.drafts.services.push(draft);
        self.moves.push(move_of(
            fleet,
            &room,
            service,
            Assignment { slot, node: from },
            Some(target.id),
        ));
        let migration = Migration {
            service: name.clone(),
            slot,
            from,
            to: target.id,
            copies: copies.iter().map(|copy| copy.id.clone()).collect(),
            step: MigrationStep::Copying,
        };
        self.drafts.migration = Some((migration, copies));
        Ok(())
    }
}
