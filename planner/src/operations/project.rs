//! `project rm`: every service and job of a project in one operation, and then its secrets.

use shared::api::plan::{Change, ChangeKind};
use shared::base::ids::ProjectName;
use shared::base::units::Now;
use shared::spec::secret::SecretName;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::records::{Operation, Target};

use super::deploy::removed;
use crate::proposal::Proposer;
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;

pub(super) fn remove(proposer: &mut Proposer, project: &ProjectName) -> Result<(), Problem> {
    let (fleet, revision) = (proposer.fleet, proposer.revision());
    let services = fleet.services_of_project(project).iter().filter_map(|it| fleet.service(it));
    proposer.drafts.services = services.map(|old| removed(old, revision)).collect();

    let is_needed = |name: &SecretName| {
        let of_backups = fleet.settings().backup_table().spec();
        fleet.services_with_secret(name).any(|it| it.project != *project)
            || of_backups.is_some_and(|spec| spec.all_secrets().any(|it| it == name))
    };
    let own = fleet.secrets().filter(|it| it.project.as_ref() == Some(project));
    let secrets: Vec<_> = own.map(|it| it.name.clone()).filter(|it| !is_needed(it)).collect();
    let mut owners: Vec<_> = fleet.volumes().map(|it| &it.id.service).collect();
    owners.dedup();
    owners.retain(|it| fleet.project_of(it).as_ref() == Some(project));

    if proposer.drafts.services.is_empty() && secrets.is_empty() && owners.is_empty() {
        let known = fleet.services().map(|it| it.project.as_str());
        return Err(Fleet::not_found("project", project.as_str(), known));
    }
    for owner in &owners {
        let name = fleet.unique_name(owner);
        proposer
            .warnings
            .push(format!("the data of {name} is kept until `tidewall volume purge {name}`"));
    }
    if owners.is_empty() && !secrets.is_empty() {
        proposer.drafts.own = Some(Box::new(OwnSecrets(secrets)));
    } else if !secrets.is_empty() {
        proposer.warnings.push(format!(
            "the secrets of {project} stay, since its data may need them; once that is purged, `tidewall project rm {project}` removes them"
        ));
    }
    Ok(())
}

struct OwnSecrets(Vec<SecretName>);

impl OwnDraft for OwnSecrets {
    fn targets(&self) -> Vec<Target> {
        self.0.iter().cloned().map(Target::Secret).collect()
    }

    fn changes(&self, _: &Fleet) -> Vec<Change> {
        let removal = |target| Change { kind: ChangeKind::Remove, ..update(target, Vec::new()) };
        self.targets().into_iter().map(removal).collect()
    }

    /// They stay to the end, since a roll-back would need them.
    fn accept(self: Box<Self>, _: &mut Fleet, _: &mut Operation, _: Now) {}
}

/// For a removal that has succeeded.
pub(super) fn forget_secrets(fleet: &mut Fleet, operation: &Operation) {
    for target in &operation.targets {
        if let Target::Secret(name) = target {
            fleet.forget_secret(name.clone());
        }
    }
}
