//! Plans that put a secret's value in force, rolling its services, or that delete it.

use std::sync::Arc;

use shared::api::plan::{BlockerCode, Change, ChangeKind, Edit};
use shared::base::digest::Digest;
use shared::base::ids::{ProjectName, SecretVersion};
use shared::base::text::joined;
use shared::spec::secret::SecretName;
use shared::spec::service::{RunSpec, ServiceSpec};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::{Secret, Service, Target};

use super::Proposer;
use super::drafts::Draft;

/// Beside the one in force.
const KEPT_VALUES: usize = 5;

pub struct SecretDraft {
    pub old: Arc<Secret>,
    /// `None` if it is deleted.
    pub new: Option<Secret>,
}

impl Proposer<'_> {
    pub(super) fn set_secret(
        &mut self,
        name: &SecretName,
        version: SecretVersion,
        project: Option<&ProjectName>,
    ) -> Result<(), Problem> {
        let fleet = self.fleet;
        let old = fleet.secret(name).filter(|old| old.sealed.contains_key(&version));
        let old = old.ok_or_else(|| {
            let detail =
                format_args!("the coordinator no longer has that value of {name}. Set it again");
            Problem::new(ProblemCode::StalePlan, detail)
        })?;
        let project = project.or(old.project.as_ref()).cloned();
        let mut earlier = old.earlier.clone();
        earlier.extend(old.current.filter(|it| *it != version));
        earlier.drain(..earlier.len().saturating_sub(KEPT_VALUES));
        self.put_in_force(
            old,
            Secret { project, current: Some(version), earlier, ..Secret::clone(old) },
            version,
        );
        Ok(())
    }

    pub(super) fn roll_back_secret(&mut self, name: &SecretName) -> Result<(), Problem> {
        let old = self.fleet.existing_secret(name)?;
        let mut new = Secret::clone(old);
        let version = new.earlier.pop().filter(|it| old.sealed.contains_key(it));
        let version = version.ok_or_else(|| {
            Problem::new(ProblemCode::NotFound, format_args!("{name} has no earlier value"))
        })?;
        self.put_in_force(old, Secret { current: Some(version), ..new }, version);
        Ok(())
    }

    fn put_in_force(&mut self, old: &Arc<Secret>, new: Secret, version: SecretVersion) {
        let (fleet, name) = (self.fleet, &old.name);
        let revision = fleet.counters().revision.next();
        for holder in fleet.services_with_secret(name).filter(|holder| !holder.leaving) {
            let mut run = RunSpec::clone(&holder.spec.run);
            if run.secret_versions.insert(name.clone(), version) != Some(version) {
                let spec = Arc::new(ServiceSpec {
                    run: Arc::new(run),
                    ..ServiceSpec::clone(&holder.spec)
                });
                // A registry's login is needed only to pull.
                let is_given = spec.secrets_of_program().any(|it| it == name);
                let run_revision = if is_given { revision } else { holder.run_revision };
                let new = Service { revision, run_revision, spec, ..Service::clone(holder) };
                self.drafts.services.push(Draft::after(holder, ChangeKind::Update, new));
            }
        }
        let is_busy = fleet.operation_on(&Target::Secret(name.clone())).is_some();
        if new != **old || is_busy || !self.drafts.services.is_empty() {
            self.drafts.secret = Some(SecretDraft { old: old.clone(), new: Some(new) });
        }
        self.assign_slots(shared::api::plan::Mode::SetSecret);
    }

    pub(super) fn remove_secret(&mut self, name: &SecretName) -> Result<(), Problem> {
        let fleet = self.fleet;
        let old = fleet.existing_secret(name)?;
        if !fleet.versions_in_use(name).is_empty() {
            let holders =
                joined(fleet.services_with_secret(name).map(|holder| holder.name()), ", ");
            let holders =
                if holders.is_empty() { "something that is still running" } else { &holders };
            self.block(BlockerCode::SecretInUse, name, format!("{name} is used by {holders}"));
        }
        self.drafts.secret = Some(SecretDraft { old: old.clone(), new: None });
        Ok(())
    }
}

impl SecretDraft {
    pub fn target(&self) -> Target {
        Target::Secret(self.old.name.clone())
    }

    /// Its `result` is a digest of the sealed value, which tells nothing of the value itself.
    pub fn change(&self) -> Change {
        let Self { old, new } = self;
        let edit = |key: &str, of: fn(&Secret) -> Option<String>| {
            let (from, to) = (of(old), new.as_ref().and_then(of));
            (from != to).then(|| Edit { key: key.into(), from, to })
        };
        let edits = [
            edit("version", |secret| secret.current.map(|version| version.to_string())),
            edit("project", |secret| secret.project.as_ref().map(ToString::to_string)),
        ];
        Change {
            target: self.target().to_string(),
            kind: match (old.current, new) {
                (_, None) => ChangeKind::Remove,
                (None, _) => ChangeKind::Create,
                _ => ChangeKind::Update,
            },
            input_revision: Default::default(),
            result: new
                .as_ref()
                .and_then(|new| Some(Digest::of(&new.sealed.get(&new.current?)?.0))),
            edits: edits.into_iter().flatten().collect(),
            preludes: Vec::new(),
            actions: Vec::new(),
        }
    }

    /// Returns what a roll-back restores.
    pub fn write(self, fleet: &mut Fleet, now: shared::base::units::Now) -> Option<Arc<Secret>> {
        let Some(new) = self.new else {
            fleet.forget_secret(self.old.name.clone());
            return None;
        };
        fleet.set_secret(Secret { set_at: now.wall, ..new });
        Some(self.old)
    }
}
