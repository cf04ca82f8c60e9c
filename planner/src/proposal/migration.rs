//! The plans that copy data to a node: a persistent slot's from another node, or a folder of its own.

use shared::api::plan::BlockerCode;
use shared::base::ids::{NodeId, NodeName, ServiceName, Slot};
use shared::spec::service::Count;
use shared::spec::volume::{HostPath, VolumeId};
use shared::wire::{Problem, ProblemCode};
use state::fleet::bad_request;
use state::records::{Assignment, Lifecycle, Migration, MigrationStep, Node, Service, Volume};

use super::Proposer;
use super::drafts::Draft;
use crate::placement::movement::move_of;
use crate::placement::{Room, Rule};

impl Proposer<'_> {
    fn claim_destination(&mut self, room: &mut Room, service: &Service, slot: Slot, target: &Node) {
        let (name, to) = (service.name(), &target.name);
        let is_open = target.lifecycle == Lifecycle::Ready
            && room.candidates(&Rule::of(&service.spec)).any(|space| space.node.id == target.id);
        if !is_open {
            let message =
                format!("{to} is cordoned, silent, no worker, or not in {name}'s `placement`");
            self.block(BlockerCode::NoDestination, name, message);
        } else if let Err(shortage) = room.claim_on(target.id, service.spec.run.reserve) {
            self.block(BlockerCode::NoRoom, name, format!("no room for {name}/{slot}: {shortage}"));
        }
    }

    fn check_rsync(&mut self, name: &ServiceName, nodes: &[NodeId]) {
        for node in nodes {
            if let Some(why) =
                self.observed.node(*node).report().and_then(|it| it.host.rsync_problem.as_ref())
            {
                self.block(
                    BlockerCode::NodeCannotRun,
                    name,
                    format!(
                        "{} needs rsync to copy a volume, and {why}",
                        self.fleet.node_name(*node)
                    ),
                );
            }
        }
    }

    pub(super) fn attach(
        &mut self,
        id: &VolumeId,
        to: &NodeName,
        from: &HostPath,
    ) -> Result<(), Problem> {
        let (fleet, name) = (self.fleet, &id.service);
        let target = fleet.existing_node(to)?;
        if id.copy.is_some() || id.slot == Slot(0) {
            return Err(bad_request(format_args!(
                "{id} is not a name that a slot's volume can have"
            )));
        }
        if let Some(holder) = fleet.volume(id).and_then(|it| fleet.node(it.node)) {
            self.block(BlockerCode::VolumeInUse, id, format!("{id} is on {0}. If that is gone for good, first `tidewall node rm --force {0}`", holder.name));
        }
        if !self.observed.node(target.id).answers() {
            self.block(BlockerCode::NodeLost, id, format!("{to} does not answer"));
        } else if !target.has_role(shared::wire::node::NodeRole::Worker) {
            self.block(BlockerCode::NoDestination, id, format!("{to} is no worker"));
        }
        self.check_rsync(name, &[target.id]);
        if let Some(path) =
            fleet.service(name).and_then(|it| it.spec.run.volumes.get(&id.name)?.host_path.as_ref())
        {
            self.block(
                BlockerCode::VolumeUnavailable,
                id,
                format!("{name} uses the host's own {path}; copy the data there, and purge {id}"),
            );
        }
        // A slot goes there with the last of its volumes.
        let service = fleet.service(name).filter(|it| {
            it.spec.run.volumes.contains_key(&id.name) && it.home_of(id.slot).is_some()
        });
        let others = || {
            service.into_iter().flat_map(|it| fleet.data_of(it, id.slot)).filter(|it| it.id != *id)
        };
        if let Some(other) =
            others().find(|it| it.node != target.id && fleet.node(it.node).is_some())
        {
            self.block(
                BlockerCode::VolumeUnavailable,
                id,
                format!(
                    "{} is on {}, and a slot's volumes stay together",
                    other.id,
                    fleet.node_name(other.node)
                ),
            );
        }
        if let Some(service) = service.filter(|_| others().all(|it| it.node == target.id)) {
            let (mut room, mut draft) = (Room::new(fleet, self.observed), Draft::moving(service));
            self.claim_destination(&mut room, service, id.slot, target);
            // A global service has had a new slot on the node since it joined.
            draft.new.slots.retain(|it| {
                service.count != Count::Global || it.slot == id.slot || it.node != target.id
            });
            draft.new.rehome(id.slot, target.id);
            let left = service.slots.iter().filter(|it| it.slot == id.slot && it.node != target.id);
            self.moves.extend(left.map(|it| move_of(fleet, &room, service, *it, Some(target.id))));
            self.drafts.services.push(draft);
        }
        let folder = fleet.next_folder(id).max(1);
        let volume = Volume {
            id: id.clone(),
            node: target.id,
            host_path: None,
            purging: false,
            folder,
            origin: None,
            renamed_to: None,
            left_by: None,
        };
        let copy = Volume { id: id.numbered(folder), ..volume.clone() };
        let migration = Migration {
            service: name.clone(),
            slot: id.slot,
            from: target.id,
            to: target.id,
            copies: vec![copy.id.clone()],
            step: MigrationStep::CopyingTheRest,
            folder: Some(from.clone()),
        };
        self.drafts.attachment = Some((volume, from.clone()));
        self.drafts.migration = Some((migration, vec![copy]));
        Ok(())
    }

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
        let source = fleet.node_name(from);
        if self.observed.is_absent(fleet, from) || !self.observed.node(from).answers() {
            let message = format!("{name}/{slot} has its data on {source}, which does not answer");
            self.block(BlockerCode::NodeLost, name, message);
        }
        let mut room = Room::new(fleet, self.observed);
        self.claim_destination(&mut room, service, slot, target);
        self.check_rsync(name, &[from, target.id]);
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
            folder: None,
        };
        self.drafts.migration = Some((migration, copies));
        Ok(())
    }
}
