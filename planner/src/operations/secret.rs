//! `secret set`, `rollback` and `rm`: putting a value in force, which rolls its services, or deleting it.

use std::sync::Arc;

use shared::api::plan::{BlockerCode, Change, ChangeKind, Edit};
use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::ids::{ProjectName, SecretVersion};
use shared::base::text::{joined, nearest};
use shared::base::units::Now;
use shared::spec::secret::SecretName;
use shared::spec::service::{RunSpec, ServiceSpec};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::{Operation, Secret, Service, Target};

use super::{Kind, runner};
use crate::proposal::Proposer;
use crate::proposal::drafts::{Draft, OwnDraft};
use crate::proposal::slots::assign_slots;
use crate::step::Step;

/// Beside the one in force.
const KEPT_VALUES: usize = 5;

struct SecretDraft {
    old: Arc<Secret>,
    /// `None` if it is deleted.
    new: Option<Secret>,
}

pub(super) fn set(
    proposer: &mut Proposer,
    name: &SecretName,
    version: SecretVersion,
    project: Option<&ProjectName>,
) -> Result<(), Problem> {
    let fleet = proposer.fleet;
    let old = fleet.secret(name).filter(|old| old.sealed.contains_key(&version));
    let old = old.ok_or_else(|| {
        let detail =
            format_args!("the coordinator no longer has that value of {name}. Set it again");
        Problem::new(ProblemCode::StalePlan, detail)
    })?;
    let project = name.project().or(project.or(old.project.as_ref()).cloned());
    let is_empty = |project: &ProjectName| fleet.services().all(|it| it.project != *project);
    if let Some(project) = project.as_ref().filter(|it| old.current.is_none() && is_empty(it)) {
        let known = fleet.services().map(|it| it.project.as_str());
        if let Some(near) = nearest(project.as_str(), known) {
            proposer
                .warnings
                .push(format!("no service is in project {project}; the nearest is {near}"));
        }
    }
    let mut earlier = old.earlier.clone();
    earlier.extend(old.current.filter(|it| *it != version));
    earlier.drain(..earlier.len().saturating_sub(KEPT_VALUES));
    put_in_force(
        proposer,
        old,
        Secret { project, current: Some(version), earlier, ..Secret::clone(old) },
        version,
    );
    Ok(())
}

pub(super) fn return_to_earlier(proposer: &mut Proposer, name: &SecretName) -> Result<(), Problem> {
    let old = proposer.fleet.existing_secret(name)?;
    let mut new = Secret::clone(old);
    let version = new.earlier.pop().filter(|it| old.sealed.contains_key(it));
    let version = version.ok_or_else(|| {
        Problem::new(ProblemCode::NotFound, format_args!("{name} has no earlier value"))
    })?;
    put_in_force(proposer, old, Secret { current: Some(version), ..new }, version);
    // Its slots are placed as for a new value, but the earlier one needs no canary.
    proposer.drafts.rules.has_canaries = false;
    Ok(())
}

fn put_in_force(proposer: &mut Proposer, old: &Arc<Secret>, new: Secret, version: SecretVersion) {
    let (fleet, name) = (proposer.fleet, &old.name);
    let revision = proposer.revision();
    for user in fleet.services_to_get_secret(name).filter(|user| !user.leaving) {
        let own = |it: &SecretName| name.in_place_of(it);
        let spec = user.spec.with_secrets_renamed(own);
        let mut run = RunSpec::clone(&spec.run);
        run.secret_versions.retain(|it, _| own(it) == *it);
        if run.secret_versions.insert(name.clone(), version) != Some(version) {
            let spec = Arc::new(ServiceSpec { run: Arc::new(run), ..ServiceSpec::clone(&spec) });
            // A registry's login is needed only to pull.
            let is_given = spec.secrets_of_program().any(|it| it == name);
            let run_revision = if is_given { revision } else { user.run_revision };
            let new = Service { revision, run_revision, spec, ..Service::clone(user) };
            proposer.drafts.services.push(Draft::after(user, ChangeKind::Update, new));
        }
    }
    let is_password = fleet.settings().backup_table().spec().is_some_and(|it| it.password == *name);
    if is_password && old.current != Some(version) {
        proposer.warnings.push(format!(
            "{name} opens the backups, which keep their present password; `restic key add` gives each repository the new one"
        ));
    }
    let is_busy = fleet.operation_on(&Target::Secret(name.clone())).is_some();
    if new != **old || is_busy || !proposer.drafts.services.is_empty() {
        proposer.drafts.own = Some(Box::new(SecretDraft { old: old.clone(), new: Some(new) }));
    }
    proposer.drafts.rules.sets_secret = true;
    proposer.drafts.rules.has_canaries = true;
    assign_slots(proposer);
}

pub(super) fn remove(proposer: &mut Proposer, name: &SecretName) -> Result<(), Problem> {
    let fleet = proposer.fleet;
    let old = fleet.existing_secret(name)?;
    if !fleet.versions_in_use(name).is_empty() {
        let users = joined(fleet.services_with_secret(name).map(|user| user.name()), ", ");
        let users = if users.is_empty() { "something that is still running" } else { &users };
        proposer.block(BlockerCode::SecretInUse, name, format!("{name} is used by {users}"));
    } else if fleet
        .settings()
        .backup_table()
        .spec()
        .is_some_and(|it| it.all_secrets().any(|it| it == name))
    {
        proposer.block(BlockerCode::SecretInUse, name, format!("{name} is used by [backup]"));
    }
    proposer.drafts.own = Some(Box::new(SecretDraft { old: old.clone(), new: None }));
    Ok(())
}

impl OwnDraft for SecretDraft {
    fn targets(&self) -> Vec<Target> {
        vec![Target::Secret(self.old.name.clone())]
    }

    fn comes_first(&self) -> bool {
        true
    }

    /// Its `result` is a digest of the sealed value, which tells nothing of the value itself.
    fn changes(&self, _: &Fleet) -> Vec<Change> {
        let Self { old, new } = self;
        let edit = |key: &str, of: fn(&Secret) -> Option<String>| {
            let (from, to) = (of(old), new.as_ref().and_then(of));
            (from != to).then(|| Edit { key: key.into(), from, to })
        };
        let edits = [
            edit("version", |secret| secret.current.map(|version| version.to_string())),
            edit("project", |secret| secret.project.as_ref().map(ToString::to_string)),
        ];
        vec![Change {
            target: Target::Secret(old.name.clone()).to_string(),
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
            project: None,
            actions: Vec::new(),
        }]
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, operation: &mut Operation, now: Now) {
        let Some(new) = self.new else { return fleet.forget_secret(self.old.name.clone()) };
        fleet.set_secret(Secret { set_at: now.wall, ..new });
        Arc::make_mut(&mut operation.previous).secret = Some(self.old);
    }
}

pub(super) struct Secrets;

impl Kind for Secrets {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::roll_back(step, operation, failure);
    }
}
