//! Which secrets there are, and which of their versions must be kept.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::api::secrets::SecretStatus;
use shared::base::ids::ProjectName;
use shared::base::ids::SecretVersion;
use shared::base::units::{Now, Period};
use shared::spec::secret::{MAX_SECRETS, Opaque, SecretName};
use shared::spec::service::{RunSpec, ServiceSpec};
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{Key, Record, Secret, Service};

/// How long a secret that no plan has put in force waits for one.
const UPLOAD_LIFE: Period = Period::seconds(7 * 24 * 3600);

impl Fleet {
    pub fn secret(&self, name: &SecretName) -> Option<&Arc<Secret>> {
        self.secrets.get(name)
    }

    pub fn has_secrets(&self) -> bool {
        !self.secrets.is_empty()
    }

    /// Those in force.
    pub fn secrets(&self) -> impl Iterator<Item = &Arc<Secret>> {
        self.secrets.values().filter(|secret| secret.current.is_some())
    }

    pub fn services_with_secret<'a>(
        &'a self,
        name: &'a SecretName,
    ) -> impl Iterator<Item = &'a Arc<Service>> {
        self.services().filter(move |service| service.spec.run.secret_versions.contains_key(name))
    }

    /// Also those that have the shared secret of that name, if it is their project's own.
    pub fn services_to_get_secret<'a>(
        &'a self,
        name: &'a SecretName,
    ) -> impl Iterator<Item = &'a Arc<Service>> {
        let (bare, project) = (name.bare(), name.project());
        self.services().filter(move |service| {
            let has = |name| service.spec.run.secret_versions.contains_key(name);
            has(name) || (project.as_ref() == Some(&service.project) && has(&bare))
        })
    }

    pub fn secret_statuses(&self) -> Vec<SecretStatus> {
        let status = |secret: &Arc<Secret>| SecretStatus {
            name: secret.name.bare(),
            project: secret.project.clone(),
            version: secret.current.unwrap_or_default(),
            set_at: secret.set_at,
            services: self
                .services_with_secret(&secret.name)
                .map(|user| self.unique_name(user.name()))
                .collect(),
        };
        self.secrets().map(status).collect()
    }

    /// The definition with the secrets that its names mean in the project now, each in the version in force.
    pub fn with_current_secrets(
        &self,
        project: &ProjectName,
        spec: &Arc<ServiceSpec>,
    ) -> Arc<ServiceSpec> {
        let spec = &spec.with_secrets_renamed(|name| self.secret_in(project, name));
        let current = |name: &SecretName| Some((name.clone(), self.secret(name)?.current?));
        let secret_versions = spec.secrets().into_iter().filter_map(current).collect();
        if spec.run.secret_versions == secret_versions {
            return spec.clone();
        }
        let run = Arc::new(RunSpec { secret_versions, ..RunSpec::clone(&spec.run) });
        Arc::new(ServiceSpec { run, ..ServiceSpec::clone(spec) })
    }

    /// Every version that something runs with, or that a roll-back would need.
    pub fn versions_in_use(&self, name: &SecretName) -> BTreeSet<SecretVersion> {
        let previous = self.running_operations().map(|operation| &operation.previous);
        let previous: Vec<_> = previous.collect();
        let services = self.services().chain(previous.iter().flat_map(|it| it.services.values()));
        let runs = services.flat_map(|service| service.runs());
        let runs = runs.chain(self.active_tasks().map(|task| &task.run));
        let restorable = previous.iter().filter_map(|it| it.secret.as_ref());
        let restorable = restorable
            .filter(|old| old.name == *name)
            .flat_map(|old| old.current.into_iter().chain(old.earlier.first().copied()));
        runs.filter_map(|run| run.secret_versions.get(name).copied()).chain(restorable).collect()
    }

    /// Stores a value for a plan to put in force. `seal` binds it to its version.
    pub fn stage_secret(
        &mut self,
        name: &SecretName,
        seal: impl FnOnce(SecretVersion) -> Opaque,
        now: Now,
    ) -> Result<SecretVersion, Problem> {
        let is_abandoned = |secret: &&Arc<Secret>| {
            secret.current.is_none() && secret.set_at + UPLOAD_LIFE < now.wall
        };
        for old in self.secrets.values().filter(is_abandoned).cloned().collect::<Vec<_>>() {
            self.delete(Key::Secret(old.name.clone()));
        }
        let mut secret = match self.secret(name) {
            Some(known) => Secret::clone(known),
            None if self.secrets.len() >= MAX_SECRETS => {
                let detail = format_args!("the fleet is at its limit of {MAX_SECRETS} secrets");
                return Err(Problem::new(ProblemCode::Conflict, detail));
            }
            None => Secret {
                name: name.clone(),
                project: name.project(),
                current: None,
                set_at: now.wall,
                earlier: Vec::new(),
                sealed: Default::default(),
            },
        };
        let version = secret.sealed.keys().next_back().copied().unwrap_or_default().next();
        let in_use = self.versions_in_use(name);
        secret.sealed.retain(|old, _| {
            in_use.contains(old) || secret.current == Some(*old) || secret.earlier.contains(old)
        });
        secret.sealed.insert(version, seal(version));
        self.put(Record::Secret(Arc::new(secret)));
        Ok(version)
    }
}
