//! Changes to definitions: `apply`, `scale`, `restart`, `rollback` and `remove`.

use std::sync::Arc;

use shared::api::plan::{ChangeKind, MAX_UNNAMED_SERVICES};
use shared::api::status::Failure;
use shared::base::ids::{GroupName, ProjectName, Revision, ServiceName};
use shared::fleet_file::FleetFile;
use shared::spec::backup::BackupTable;
use shared::spec::group::{GroupSpec, MAX_GROUPS};
use shared::spec::image::Image;
use shared::spec::rule::BrokenRule;
use shared::spec::service::{Count, ServiceSpec};
use shared::wire::node::NodeRole;
use shared::wire::{Problem, ProblemCode};
use state::fleet::{Fleet, bad_request};
use state::records::Stage;
use state::records::{Operation, Service, Target};

use super::{Kind, runner};
use crate::proposal::drafts::{Draft, Drafts};
use crate::proposal::groups::check_groups;
use crate::proposal::history::rollback_target;
use crate::proposal::slots::assign_slots;
use crate::proposal::{DraftSource, Proposer};
use crate::step::Step;

pub(super) struct Deploy;

impl Kind for Deploy {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::roll_back(step, operation, failure);
    }

    fn on_stage(&self, step: &mut Step, operation: &Operation, stage: Stage) {
        if stage == Stage::Counting && operation.failure.is_none() {
            super::project::forget_secrets(step.fleet, operation);
        }
    }
}

pub(super) fn apply<'a>(
    proposer: &mut Proposer<'a>,
    file: &'a FleetFile,
    prune: bool,
    start_empty: bool,
) -> Result<(), Problem> {
    let fleet = proposer.fleet;
    proposer.drafts = of_file(fleet, file, prune, proposer.revision())?;
    proposer.source = DraftSource::File { file, start_empty };
    let rules = &mut proposer.drafts.rules;
    (rules.runs_before_deploy, rules.has_canaries, rules.keeps_room_to_roll_back) =
        (true, true, true);
    if !prune {
        proposer.unnamed_count = count_unnamed(fleet, file);
        let shown = unnamed(fleet, file).take(MAX_UNNAMED_SERVICES);
        proposer.unnamed = shown.map(|it| fleet.unique_name(it)).collect();
    }
    check_groups(proposer);
    assign_slots(proposer);
    let shortages = proposer.drafts.services.iter().filter_map(|it| too_few_nodes(fleet, &it.new));
    proposer.warnings.extend(shortages);
    let fresh = proposer.drafts.services.iter().filter_map(|it| starts_beside_namesake(fleet, it));
    proposer.warnings.extend(fresh);
    Ok(())
}

/// A `project` that was mistyped, or edited in the hope of a rename, would look like any new service.
fn starts_beside_namesake(fleet: &Fleet, Draft { old, new, .. }: &Draft) -> Option<String> {
    let name = new.name();
    let is_empty =
        old.is_none() && new.has_slot_volumes() && fleet.volumes_of(name).next().is_none();
    (is_empty && name.project().is_some()).then(|| {
        format!(
            "{name} is new, and starts empty; it shares nothing with another project's {}",
            name.bare()
        )
    })
}

fn too_few_nodes(fleet: &Fleet, service: &Service) -> Option<String> {
    let wanted = service.spec.copies.standby.filter(|_| !service.leaving)?.count as usize;
    let fitting = fleet.nodes().filter(|it| it.has_role(NodeRole::Worker) && service.permits(it));
    let possible = fitting.take(wanted + 1).count().saturating_sub(1);
    (possible < wanted).then(|| {
        format!("{} has nodes for only {possible} of its {wanted} standbys", service.name())
    })
}

pub(super) fn scale(
    proposer: &mut Proposer,
    name: &ServiceName,
    count: u32,
) -> Result<(), Problem> {
    let draft = scaled(staying_service(proposer.fleet, name)?, count, proposer.revision())?;
    change_one(proposer, draft);
    Ok(())
}

pub(super) fn restart(proposer: &mut Proposer, name: &ServiceName) -> Result<(), Problem> {
    let (old, revision) = (staying_service(proposer.fleet, name)?, proposer.revision());
    let new = Service { revision, run_revision: revision, leaving: false, ..Service::clone(old) };
    change_one(proposer, Draft::after(old, ChangeKind::Restart, new));
    Ok(())
}

pub(super) fn return_to(
    proposer: &mut Proposer,
    name: &ServiceName,
    to: Option<Revision>,
) -> Result<(), Problem> {
    let fleet = proposer.fleet;
    let project = &staying_service(fleet, name)?.project;
    let draft = declared(fleet, project, &rollback_target(fleet, name, to)?, proposer.revision());
    proposer.source = DraftSource::History;
    change_one(proposer, draft);
    Ok(())
}

pub(super) fn remove(proposer: &mut Proposer, name: &ServiceName) -> Result<(), Problem> {
    let draft = removed(proposer.fleet.existing_service(name)?, proposer.revision());
    change_one(proposer, draft);
    Ok(())
}

fn change_one(proposer: &mut Proposer, draft: Draft) {
    if !is_redundant(&draft, proposer.fleet) {
        proposer.drafts.services.push(draft);
        assign_slots(proposer);
    }
}

/// What is left of a failed first deploy may be a version whose `before_deploy` never ran.
fn staying_service<'a>(fleet: &'a Fleet, name: &ServiceName) -> Result<&'a Arc<Service>, Problem> {
    let service = fleet.existing_service(name)?;
    if service.leaving && fleet.operation_on_service(name).is_none() {
        let detail = format_args!("{name} is being removed; apply its file to keep it");
        return Err(Problem::new(ProblemCode::Conflict, detail));
    }
    Ok(service)
}

fn of_file(
    fleet: &Fleet,
    file: &FleetFile,
    prune: bool,
    revision: Revision,
) -> Result<Drafts, Problem> {
    check(file)?;
    // In full, so that a new table does not compile until it is planned.
    let FleetFile {
        project,
        fleet: fleet_table,
        proxy,
        backup,
        groups,
        services: specs,
        image_volumes: _,
    } = file;
    let settings = fleet.settings();
    let declare = |spec| declared(fleet, project, spec, revision);
    let mut services: Vec<_> =
        specs.iter().map(declare).filter(|draft| !is_redundant(draft, fleet)).collect();
    if prune {
        let unnamed = unnamed(fleet, file).filter_map(|name| fleet.service(name));
        services.extend(unnamed.map(|old| removed(old, revision)));
        services.sort_by(|a, b| a.new.name().cmp(b.new.name()));
    }
    // An operation that is running may yet be rolled back, so "as it is" is not a fact.
    let busy = |target| fleet.operation_on(&target).is_some();
    let is_new = |(name, new): &(&GroupName, &Arc<GroupSpec>)| {
        settings.groups.get(*name).is_none_or(|(_, old)| old != *new)
            || busy(Target::Group((*name).clone()))
    };
    let added = groups.keys().filter(|name| !settings.groups.contains_key(*name)).count();
    if settings.groups.len() + added > MAX_GROUPS {
        return Err(bad_request(format_args!(
            "the fleet would be over the limit of {MAX_GROUPS} group tables"
        )));
    }
    Ok(Drafts {
        services,
        groups: groups
            .iter()
            .filter(is_new)
            .map(|(name, spec)| (name.clone(), spec.clone()))
            .collect(),
        fleet: fleet_table.clone().filter(|new| *new != settings.fleet || busy(Target::FleetTable)),
        proxy: proxy.clone().filter(|new| *new != settings.proxy || busy(Target::ProxyTable)),
        backup: backup
            .clone()
            .filter(|new| new != settings.backup_table() || busy(Target::BackupTable)),
        ..Drafts::default()
    })
}

/// The project's services that the file does not name.
fn unnamed<'a>(fleet: &'a Fleet, file: &'a FleetFile) -> impl Iterator<Item = &'a ServiceName> {
    let own = fleet.services_of_project(&file.project).iter();
    own.filter(|name| file.services.binary_search_by(|spec| spec.name.cmp(name)).is_err())
}

/// Without visiting them.
fn count_unnamed(fleet: &Fleet, file: &FleetFile) -> usize {
    let own = fleet.services_of_project(&file.project);
    own.len().saturating_sub(file.services.iter().filter(|spec| own.contains(&spec.name)).count())
}

/// An image that has not changed keeps what is stored of it: two archives of one image can differ, and
/// the first release noted no architecture.
fn with_known_image(fleet: &Fleet, mut spec: Arc<ServiceSpec>) -> Arc<ServiceSpec> {
    let image = |spec: &ServiceSpec| spec.run.container.as_ref().map(|it| it.image.clone());
    let old = fleet.service(&spec.name).and_then(|old| Some((old, image(&old.spec)?)));
    let old = old.filter(|(_, known)| image(&spec).is_some_and(|new| new.is_same_as(known)));
    if let Some((old, known)) = old {
        let new = Arc::make_mut(&mut spec);
        new.architectures.clone_from(&old.spec.architectures);
        let run = Arc::make_mut(&mut new.run);
        run.artifact = old.spec.run.artifact;
        if let Some(container) = &mut run.container {
            container.image = known;
        }
    }
    spec
}

/// The CLI's reader has checked all this, but the API has other callers too.
fn check(file: &FleetFile) -> Result<(), Problem> {
    let refuse = |table: &str, broken: BrokenRule| bad_request(format_args!("{table}.{broken}"));
    if let Some(spec) = &file.fleet {
        spec.check().map_err(|broken| refuse("fleet", broken))?;
    }
    if let Some(spec) = &file.proxy {
        spec.check().map_err(|broken| refuse("proxy", broken))?;
    }
    if let Some(spec) = file.backup.as_ref().and_then(BackupTable::spec) {
        spec.check().map_err(|broken| refuse("backup", broken))?;
    }
    for (name, spec) in &file.groups {
        spec.check().map_err(|broken| refuse(&format!("group.{name}"), broken))?;
    }
    for spec in &file.services {
        spec.check().map_err(|broken| refuse(&format!("service.{}", spec.name), broken))?;
        let image = spec.run.container.as_ref().map(|container| &container.image);
        if matches!(image, Some(Image::Registry { digest: None, .. })) {
            return Err(bad_request(format_args!(
                "the image of {} is not pinned to a digest",
                spec.name
            )));
        }
    }
    Ok(())
}

pub(super) fn removed(old: &Arc<Service>, revision: Revision) -> Draft {
    Draft::after(
        old,
        ChangeKind::Remove,
        Service { revision, leaving: true, ..Service::clone(old) },
    )
}

fn scaled(old: &Arc<Service>, count: u32, revision: Revision) -> Result<Draft, Problem> {
    if let Err(broken) = old.spec.check_count(Count::Fixed(count)) {
        return Err(bad_request(format_args!(
            "{} cannot have {count} replicas: {}",
            old.name(),
            broken.problem
        )));
    } else if !old.spec.run.is_runnable() {
        return Err(bad_request(format_args!(
            "{} has only external servers, so there is nothing to scale",
            old.name()
        )));
    } else if old.count == Count::Global {
        let name = old.name();
        return Err(bad_request(format_args!("{name} is global: it has one replica on each node")));
    }
    let new =
        Service { revision, count: Count::Fixed(count), leaving: false, ..Service::clone(old) };
    Ok(Draft::after(old, ChangeKind::Update, new))
}

fn declared(
    fleet: &Fleet,
    project: &ProjectName,
    spec: &Arc<ServiceSpec>,
    revision: Revision,
) -> Draft {
    let spec = &with_known_image(fleet, fleet.with_current_secrets(project, spec));
    let mut new = Service {
        project: project.clone(),
        revision,
        spec: spec.clone(),
        count: spec.count,
        run_revision: revision,
        older_runs: Vec::new(),
        slots: Vec::new(),
        published: Vec::new(),
        published_externals: Vec::new(),
        published_weight: 0,
        arrivals: Default::default(),
        leaving: false,
    };
    let Some(old) = fleet.service(&spec.name) else {
        return Draft { kind: ChangeKind::Create, old: None, new, restarted_slot: None };
    };
    if let (Some(rule), Count::Fixed(count)) = (spec.autoscale, old.count) {
        new.count = Count::Fixed(count.clamp(rule.min, rule.max));
    } else if old.spec.count == spec.count
        && old.spec.autoscale.is_none()
        && spec.run.is_runnable()
        && spec.check_count(old.count).is_ok()
    {
        new.count = old.count;
    }
    if old.spec.run == spec.run {
        new.run_revision = old.run_revision;
    }
    new.slots.clone_from(&old.slots);
    Draft::after(old, ChangeKind::Update, new)
}

/// Whether there is nothing to do: the definition is the same, and it is what runs.
fn is_redundant(draft: &Draft, fleet: &Fleet) -> bool {
    let new = &draft.new;
    let same = |old: &Arc<Service>| {
        (&old.spec, old.count, old.run_revision, &old.project, old.leaving, &old.published)
            == (&new.spec, new.count, new.run_revision, &new.project, new.leaving, &new.spec.routes)
    };
    draft.old.as_ref().is_some_and(same) && fleet.operation_on_service(new.name()).is_none()
}
