//! What a change of the fleet's keys does to its records.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::base::ids::{NodeId, SecretVersion, ServiceName};
use shared::base::units::Now;
use shared::spec::secret::{Opaque, SecretName};
use shared::spec::service::{EnvName, RunSpec, ServiceSpec};
use shared::spec::template::{Hole, Template};
use shared::wire::credentials::Administrator;

use super::Fleet;
use crate::records::{Backups, CaRecord, Record, RotationStep, Secret, Service, Settings};

/// Opens a value with an earlier key, and seals it with the one in force. `None` leaves it as it is.
pub trait Resealer {
    fn secret(&self, name: &SecretName, version: SecretVersion, sealed: &Opaque) -> Option<Opaque>;

    /// It gives what the next apply of the same value would.
    fn variable(&self, service: &ServiceName, name: &EnvName, sealed: &Opaque) -> Option<Opaque>;
}

fn reseal_run(with: &dyn Resealer, service: &ServiceName, run: &mut Arc<RunSpec>) {
    if !run.env.values().any(Template::is_hidden) {
        return;
    }
    for (name, text) in &mut Arc::make_mut(run).env {
        *text = text.map_holes(|hole| match hole {
            Hole::Sealed(old) => {
                with.variable(service, name, old).map_or(hole.clone(), Hole::Sealed)
            }
            _ => hole.clone(),
        });
    }
}

fn reseal_spec(with: &dyn Resealer, spec: &mut Arc<ServiceSpec>) {
    let ServiceSpec { name, run, .. } = Arc::make_mut(spec);
    reseal_run(with, name, run);
}

fn reseal_service(with: &dyn Resealer, service: &mut Arc<Service>) {
    let Service { spec, older_runs, published_externals, .. } = Arc::make_mut(service);
    reseal_spec(with, spec);
    let older = older_runs.iter_mut().map(|(_, run)| run);
    for run in older.chain(published_externals.iter_mut().map(|it| &mut it.run)) {
        reseal_run(with, &spec.name, run);
    }
}

fn reseal_secret(with: &dyn Resealer, secret: &mut Arc<Secret>) {
    let Secret { name, sealed, .. } = Arc::make_mut(secret);
    for (version, value) in sealed {
        if let Some(new) = with.secret(name, *version, value) {
            *value = new;
        }
    }
}

impl Fleet {
    pub fn ca(&self) -> &CaRecord {
        &self.settings.ca
    }

    /// Every node hears of it, and gets a recovery snapshot under the keys in force.
    pub fn set_ca(&mut self, ca: CaRecord) {
        self.put(Record::Settings(Settings { ca: ca.into(), ..self.settings.clone() }));
        self.dirty.wanted_sets.extend(self.nodes.keys());
    }

    /// A node that answers can follow a rotation by itself.
    pub fn note_in_touch(&mut self, node: NodeId) {
        if self.ca().left_out.contains(&node) {
            let mut settings = self.settings.clone();
            Arc::make_mut(&mut settings.ca).left_out.remove(&node);
            self.put(Record::Settings(settings));
        }
    }

    /// Every sealed value but those of stored plans. No revision changes, so no replica is replaced.
    pub fn reseal(&mut self, with: &dyn Resealer) {
        let records = (self.secrets.values().cloned().map(Record::Secret))
            .chain(self.services.values().cloned().map(Record::Service))
            .chain(self.revisions.values().cloned().map(Record::Revision))
            .chain(self.tasks.values().cloned().map(Record::Task))
            .chain(self.running_operations().cloned().map(Record::Operation));
        for old in records.collect::<Vec<_>>() {
            let mut new = old.clone();
            match &mut new {
                Record::Secret(secret) => reseal_secret(with, secret),
                Record::Service(service) => reseal_service(with, service),
                Record::Revision(past) => reseal_spec(with, &mut past.spec),
                Record::Task(task) => {
                    let task = Arc::make_mut(task);
                    reseal_run(with, &task.service, &mut task.run);
                }
                Record::Operation(operation) => {
                    let previous = Arc::make_mut(&mut Arc::make_mut(operation).previous);
                    previous.services.values_mut().for_each(|it| reseal_service(with, it));
                    previous.secret.iter_mut().for_each(|it| reseal_secret(with, it));
                }
                _ => {}
            }
            if new != old {
                self.put(new);
            }
        }
    }

    /// For one that is given a certificate. After the switch, that is of the new CA.
    pub(super) fn note_certified(&mut self, name: &str) {
        if self.ca().step() == Some(RotationStep::Switching) {
            let mut settings = self.settings.clone();
            if let Some(rotation) = &mut Arc::make_mut(&mut settings.ca).rotation {
                rotation.carried_over.insert(name.into());
            }
            self.put(Record::Settings(settings));
        }
    }

    /// Once the old CA is no longer trusted. It has issued those of all but `carried_over`.
    pub fn end_certificates_of_old_ca(&mut self, carried_over: &BTreeSet<String>) {
        let ended = self.administrators.values().filter(|it| !carried_over.contains(&it.name));
        for old in ended.cloned().collect::<Vec<_>>() {
            self.put(Record::Administrator(Administrator { expires_at: None, ..old }));
        }
    }

    /// So that a backup has the new keys, and each repository loses the key that the old ones gave.
    pub fn bring_backups_forward(&mut self, now: Now) {
        for backups in self.backups.values().cloned().collect::<Vec<_>>() {
            let next_at = backups.next_at.map(|_| now.wall);
            self.set_backups(Backups { next_at, ..Backups::clone(&backups) });
        }
    }
}
