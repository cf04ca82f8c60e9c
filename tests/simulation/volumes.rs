//! Volumes, each as the number of the last write that it holds, and their copies between hosts.

use std::collections::btree_map::Entry;

use planner::operations::migrate::Transfer;
use shared::base::ids::NodeId;
use shared::spec::volume::VolumeId;
use shared::wire::copy::{Copied, CopyOrder, Pass, Purpose, Source};
use shared::wire::replica::MovedVolume;

use crate::hosts::Process;
use crate::world::{Happening, World};

/// As the coordinator makes them. A grant may reach the source after the first.
pub const TRIES: u32 = 5;

/// Each stage passes through the coordinator, so a pause can come between any two.
pub enum Copy {
    Read(Transfer),
    Write(Transfer, Vec<u64>),
    Done(Transfer, Result<Copied, String>),
}

impl World {
    /// A program writes when it starts and when it ends, and must find its last write each time.
    pub fn write_to_volumes(&mut self, node: NodeId, process: &Process) {
        for (MovedVolume { name, stored_as: folder }, _) in process.replica.stored_volumes() {
            // One that was written off may have only the data that was left behind.
            let is_live = self.is_live(node, &name, &folder);
            let counts = is_live || !self.ledger.written_off.contains(&process.replica.id);
            assert!(
                is_live || !counts || self.ledger.is_restoring,
                "{} has {folder} on {node}, which is not where {name} is",
                process.replica.id
            );
            let host = self.hosts.get_mut(&node).unwrap();
            host.tear_standby_sharing(&folder);
            self.ledger.write_count += 1;
            let held =
                host.volumes.insert(folder.clone(), self.ledger.write_count).unwrap_or_default();
            if counts {
                let last = self.ledger.writes.insert(folder.original(), self.ledger.write_count);
                assert_eq!(held, last.unwrap_or_default(), "{folder} on {node} lacks a write");
            }
        }
    }

    pub fn purge(&mut self, node: NodeId, folders: &[VolumeId]) {
        let host = self.host(node);
        let in_use = host.processes.values().flat_map(|process| process.replica.stored_volumes());
        for folder in in_use.map(|(it, _)| it.stored_as) {
            assert!(!folders.contains(&folder), "{folder} is purged while it is in use");
        }
        host.volumes.retain(|folder, _| !folders.contains(folder));
        host.sharing.retain(|folder, _| !folders.contains(folder));
        host.facts.purged = folders.iter().cloned().collect();
    }

    pub fn begin_copies(&mut self, wanted: Vec<Transfer>) {
        self.term.copies.retain(|id, _| wanted.iter().any(|transfer| transfer.id == *id));
        for transfer in wanted {
            if let Entry::Vacant(tries) = self.term.copies.entry(transfer.id) {
                tries.insert(1);
                self.after(1000, Happening::Copy(self.term.run, Box::new(Copy::Read(transfer))));
            }
        }
    }

    pub fn go_on_copying(&mut self, run: u64, copy: Copy) {
        let (Copy::Read(transfer) | Copy::Write(transfer, _) | Copy::Done(transfer, _)) = &copy;
        let leads = run == self.term.run;
        if leads && !self.term.copies.contains_key(&transfer.id) {
            return;
        }
        let is_last =
            |it: &&CopyOrder| it.pass == Pass::Last && matches!(it.source, Source::Node { .. });
        for order in transfer.orders.iter().filter(is_last).filter(|_| leads) {
            self.check_unused(&order.copy.slot_id(), "has its last copy made");
        }
        let next = match copy {
            Copy::Read(transfer) => match self.read_source(&transfer) {
                Some(writes) => Copy::Write(transfer, writes),
                None => Copy::Done(transfer, Err("the source cannot be read".into())),
            },
            Copy::Write(transfer, writes) => {
                let result = self.write_target(&transfer, writes).map_err(str::to_owned);
                Copy::Done(transfer, result)
            }
            Copy::Done(transfer, Err(_)) if leads && self.term.copies[&transfer.id] < TRIES => {
                self.term.copies.entry(transfer.id).and_modify(|tries| *tries += 1);
                Copy::Read(transfer)
            }
            Copy::Done(transfer, result) if leads => {
                self.engine.take_transfer(transfer.id, result);
                self.round(true);
                return;
            }
            Copy::Done(..) => return,
        };
        self.after(2000, Happening::Copy(run, Box::new(next)));
    }

    fn read_source(&self, transfer: &Transfer) -> Option<Vec<u64>> {
        let read = |CopyOrder { source, copy, .. }: &CopyOrder| match source {
            // A folder that an operator has saved holds every write.
            Source::Folder(_) => self.ledger.writes.get(&copy.original()).copied(),
            Source::Node { owner, .. } => {
                let all =
                    self.read_granted(owner.node, (transfer.to.id, Purpose::Move), &copy.slot_id());
                all?.get(&copy.name).copied()
            }
            Source::Standby(id) => {
                self.hosts.get(&transfer.to.id)?.standbys.get(id)?.get(&copy.name).copied()
            }
            Source::Backup { backup, .. } => {
                self.ledger.backups.get(backup)?.1.get(&copy.name).copied()
            }
        };
        transfer.orders.iter().map(read).collect()
    }

    fn write_target(&mut self, transfer: &Transfer, writes: Vec<u64>) -> Result<Copied, &str> {
        self.check_room(transfer.to.id).map_err(|_| "disk full")?;
        let target =
            Some(self.host(transfer.to.id)).filter(|it| it.answers()).ok_or("timed out")?;
        for (CopyOrder { copy, epoch, source, .. }, write) in transfer.orders.iter().zip(writes) {
            let set = target.wanted.as_ref().ok_or("no orders yet")?;
            set.admit_copy(copy, *epoch).map_err(|_| "refused")?;
            target.volumes.insert(copy.clone(), write);
            if let Source::Node { seed: Some(id), .. } | Source::Standby(id) = source {
                target.sharing.insert(copy.clone(), *id);
            }
        }
        Ok(Copied::default())
    }
}
