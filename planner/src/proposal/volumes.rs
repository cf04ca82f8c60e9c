//! The plan that deletes volumes' data, which nothing else ever does.

use std::collections::BTreeMap;

use shared::plan::BlockerCode;
use shared::status::VolumeState;
use shared::wire::{Problem, ProblemCode};

use super::Proposer;
use super::blockers::in_progress;
use super::lookup::bad_request;
use crate::fleet::{Target, Volume};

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
                let name = shared::text::quoted(name);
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

    fn check_purge(&mut self, volume: &Volume) {
        let (fleet, id) = (self.fleet, &volume.id);
        let state = fleet.volume_state(volume);
        if state == VolumeState::InUse {
            let message = format!(
                "{}/{} uses {id}; first remove the service, the slot or the volume's key",
                id.service, id.slot
            );
            self.block(BlockerCode::VolumeInUse, id, message);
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
