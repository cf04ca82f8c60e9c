//! Turns the names in an intent, as an operator or a file spells them, into stored ones. A plan keeps
//! the intent as it was given, so this is done once for each use of it.

use std::sync::Arc;

use shared::api::plan::Intent;
use shared::base::ids::{ProjectName, ServiceName};
use shared::fleet_file::FleetFile;
use shared::spec::backup::{BackupSpec, BackupTable, Subject};
use shared::spec::secret::SecretName;
use shared::spec::service::ServiceSpec;
use shared::wire::Problem;
use state::fleet::{Fleet, bad_request};

pub fn resolve(fleet: &Fleet, intent: &Intent) -> Result<Intent, Problem> {
    let mut intent = intent.clone();
    let find_data = |name: &mut ServiceName| fleet.find_owner_of_data(name).map(|it| *name = it);
    match &mut intent {
        Intent::Apply { file, .. } => resolve_file(fleet, file)?,
        Intent::Scale { service, .. }
        | Intent::Restart { service }
        | Intent::Remove { service }
        | Intent::Rollback { service, .. }
        | Intent::Migrate { service, .. } => *service = fleet.find_service(service)?,
        Intent::RemoveSecret { name, project } | Intent::RollbackSecret { name, project } => {
            *name = fleet.find_secret(name, project.as_ref())?;
        }
        Intent::RenameVolume { from, to } => {
            find_data(&mut from.service)?;
            find_data(&mut to.service)?;
        }
        Intent::AttachVolume { volume, .. } => find_data(&mut volume.service)?,
        Intent::Promote { slot, .. } => find_data(&mut slot.service)?,
        Intent::Restore { slot, backup, .. } => {
            find_data(&mut slot.service)?;
            if let Subject::Slot(of) = &mut backup.subject {
                find_data(&mut of.service)?;
            }
        }
        Intent::PurgeVolumes { volumes } => {
            for volume in volumes {
                let (service, rest) = volume.split_at(volume.find('/').unwrap_or(volume.len()));
                if let Ok(service) = service.parse() {
                    *volume = format!("{}{rest}", fleet.find_owner_of_data(&service)?);
                }
            }
        }
        Intent::SetSecret { name, version, project } => {
            // The upload has said which it is, but a caller may repeat the name that it gave there.
            if !fleet.secret(name).is_some_and(|it| it.sealed.contains_key(version)) {
                *name = fleet.find_secret(name, project.as_ref())?;
            }
        }
        Intent::RemoveProject { .. }
        | Intent::DrainProxy { .. }
        | Intent::ReturnProxy { .. }
        | Intent::UpgradeProxies
        | Intent::EnableFirewall
        | Intent::EnableMesh { .. }
        | Intent::RotateCa { .. }
        | Intent::Upgrade { .. }
        | Intent::Cordon { .. }
        | Intent::Uncordon { .. }
        | Intent::Drain { .. }
        | Intent::Recycle { .. }
        | Intent::Reboot { .. }
        | Intent::Protect { .. }
        | Intent::Unprotect { .. }
        | Intent::Rebalance { .. }
        | Intent::Evacuate { .. }
        | Intent::BringBack { .. }
        | Intent::Label { .. }
        | Intent::RemoveNodes { .. } => {}
    }
    Ok(intent)
}

fn resolve_file(fleet: &Fleet, file: &mut FleetFile) -> Result<(), Problem> {
    let FleetFile { project, services, image_volumes, backup, .. } = file;
    if let Some(BackupTable::On(spec)) = backup {
        let BackupSpec { password, secrets, .. } = Arc::make_mut(spec);
        for name in secrets.values_mut().chain([password]) {
            *name = backup_secret(fleet, project, name);
        }
    }
    if !services.is_sorted_by(|a, b| a.name < b.name) {
        return Err(bad_request("services must be listed once each, in order of name"));
    } else if let Some(spec) = services.iter().find(|it| it.name.project().is_some()) {
        return Err(bad_request(format_args!("{} must have its bare name in a file", spec.name)));
    }
    let is_in_file = |name: &ServiceName| services.binary_search_by(|it| it.name.cmp(name)).is_ok();
    let resolve = |spec: &Arc<ServiceSpec>| {
        let own = fleet.name_in(project, &spec.name);
        let mut spec = spec
            .with_services_renamed(|typed| used_name(fleet, project, &own, typed, is_in_file))
            .with_secrets_renamed(|name| fleet.secret_in(project, name));
        if spec.name != own {
            Arc::make_mut(&mut spec).name = own;
        }
        spec
    };
    *services = services.iter().map(resolve).collect();
    services.sort_by(|a, b| a.name.cmp(&b.name));
    let stored = |(name, paths)| (fleet.name_in(project, &name), paths);
    *image_volumes = std::mem::take(image_volumes).into_iter().map(stored).collect();
    Ok(())
}

/// The table is the whole fleet's, so the file of another project does not switch it to a namesake.
fn backup_secret(fleet: &Fleet, project: &ProjectName, typed: &SecretName) -> SecretName {
    let mut in_use =
        fleet.settings().backup_table().spec().into_iter().flat_map(|it| it.all_secrets());
    match in_use.find(|it| it.bare() == *typed) {
        Some(known) => known.clone(),
        None if fleet.secret(typed).is_some_and(|it| it.current.is_some()) => typed.clone(),
        None => fleet.secret_in(project, typed),
    }
}

/// A bare name means the project's own service. Failing that, it is the one of that name which `user`
/// has been using, or the only one in the fleet.
fn used_name(
    fleet: &Fleet,
    project: &ProjectName,
    user: &ServiceName,
    typed: &ServiceName,
    is_in_file: impl Fn(&ServiceName) -> bool,
) -> ServiceName {
    let meant = typed.project().unwrap_or_else(|| project.clone());
    let stored = fleet.name_in(&meant, typed);
    if fleet.service(&stored).is_some() || (meant == *project && is_in_file(&typed.bare())) {
        return stored;
    }
    let mut used = fleet.service(user).into_iter().flat_map(|it| &it.spec.run.uses);
    match used.find(|it| it.bare() == *typed) {
        Some(known) => known.clone(),
        None if meant != *project || typed.project().is_some() => typed.clone(),
        None => fleet.find_service(typed).unwrap_or(stored),
    }
}
