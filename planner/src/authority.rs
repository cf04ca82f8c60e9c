//! What a role may change.

use std::collections::BTreeSet;

use shared::api::access::Role;
use shared::api::explanation::Explanation;
use shared::api::plan::Intent;
use shared::api::runs::RunStatus;
use shared::api::status::{OperationStatus, Status};
use shared::base::ids::{ProjectName, ServiceName};
use shared::fleet_file::FleetFile;
use shared::spec::placement::Placement;
use shared::spec::route::{Host, Route};
use shared::spec::service::{Count, ServiceSpec};
use shared::spec::settings::Listen;
use shared::spec::traffic::{External, Snippet};
use shared::spec::volume::Mount;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::{Operation, Target};

fn forbidden(what: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Forbidden, format_args!("this token may not {what}"))
}

/// `None` for one that may change anything.
fn scope(role: &Role) -> Result<Option<&BTreeSet<ServiceName>>, Problem> {
    match role {
        Role::Read => Err(forbidden("change anything")),
        Role::Deploy { services } => Ok(Some(services)),
        Role::Admin => Ok(None),
    }
}

fn require_service(services: &BTreeSet<ServiceName>, name: &ServiceName) -> Result<(), Problem> {
    if services.contains(name) {
        Ok(())
    } else {
        Err(forbidden(format_args!("change the service {name}")))
    }
}

/// Asked before a plan is made, since a plan shows the definitions that it changes.
pub fn may_plan(role: &Role, fleet: &Fleet, intent: &Intent) -> Result<(), Problem> {
    let Some(services) = scope(role)? else { return Ok(()) };
    match intent {
        Intent::Scale { service, .. }
        | Intent::Restart { service }
        | Intent::Remove { service } => require_service(services, service),
        Intent::Rollback { service, to } => {
            require_service(services, service)?;
            check_service(
                fleet,
                services,
                &*crate::proposal::history::rollback_target(fleet, service, *to)?,
            )
        }
        Intent::Apply { file, prune, .. } => {
            check_tables(fleet, file)?;
            let members = || fleet.services().filter(|service| service.project == file.project);
            if members().next().is_some()
                && !members().any(|service| services.contains(service.name()))
            {
                return Err(forbidden(format_args!(
                    "add a service to project {}, in which it has none",
                    file.project
                )));
            }
            let pruned = members().filter(|_| *prune);
            pruned
                .map(|service| service.name())
                .chain(file.services.iter().map(|spec| &spec.name))
                .try_for_each(|name| require_service(services, name))?;
            file.services.iter().try_for_each(|spec| check_service(fleet, services, spec))
        }
        other => Err(forbidden(format_args!("run `{}`", other.mode()))),
    }
}

/// To run a command with its environment, or to do what else shows as much of it as a plan.
pub fn may_run(role: &Role, service: &ServiceName) -> Result<(), Problem> {
    scope(role)?.map_or(Ok(()), |services| require_service(services, service))
}

/// To see what a service has printed. A `deploy` token sees that of its own projects.
pub fn may_read(role: &Role, fleet: &Fleet, name: &ServiceName) -> Result<(), Problem> {
    let Role::Deploy { services } = role else { return Ok(()) };
    let project = |name| fleet.service(name).map(|it| &it.project);
    let is_near =
        project(name).is_some_and(|theirs| services.iter().any(|own| project(own) == Some(theirs)));
    if is_near || services.contains(name) {
        Ok(())
    } else {
        Err(forbidden(format_args!("read the output of {name}, which is another project's")))
    }
}

/// An answer that holds lines which programs have printed.
pub trait Printed: Sized {
    fn withhold(&mut self, role: &Role, fleet: &Fleet);

    #[must_use]
    fn seen_by(mut self, role: &Role, fleet: &Fleet) -> Self {
        self.withhold(role, fleet);
        self
    }
}

impl Printed for RunStatus {
    fn withhold(&mut self, role: &Role, fleet: &Fleet) {
        if may_read(role, fleet, &self.service).is_err() {
            self.output.clear();
        }
    }
}

impl Printed for OperationStatus {
    fn withhold(&mut self, role: &Role, fleet: &Fleet) {
        let mut services = fleet.operation(self.id).into_iter().flat_map(|it| it.services());
        if let Some(failure) = &mut self.failure
            && services.any(|name| may_read(role, fleet, name).is_err())
        {
            failure.output.clear();
        }
    }
}

impl Printed for Status {
    fn withhold(&mut self, role: &Role, fleet: &Fleet) {
        for service in
            self.services.iter_mut().filter(|it| may_read(role, fleet, &it.name).is_err())
        {
            service.replicas.iter_mut().for_each(|replica| replica.output.clear());
        }
        self.jobs
            .iter_mut()
            .flat_map(|job| &mut job.last_run)
            .for_each(|run| run.withhold(role, fleet));
        self.operations.iter_mut().for_each(|it| it.withhold(role, fleet));
    }
}

impl Printed for Explanation {
    fn withhold(&mut self, role: &Role, fleet: &Fleet) {
        for subject in self.subjects.iter_mut().filter(|_| matches!(role, Role::Deploy { .. })) {
            let service = subject.name.split(['/', ' ']).next().and_then(|it| it.parse().ok());
            if service.is_none_or(|name| may_read(role, fleet, &name).is_err()) {
                subject.output.clear();
            }
        }
    }
}

/// To abort, pause or resume it.
pub fn may_steer(role: &Role, operation: &Operation) -> Result<(), Problem> {
    let Some(services) = scope(role)? else { return Ok(()) };
    let is_own =
        |target: &Target| matches!(target, Target::Service(name) if services.contains(name));
    let is_deployment = operation.mode.kind() == shared::api::plan::PlanKind::Deployment;
    if is_deployment && operation.targets.iter().all(is_own) {
        Ok(())
    } else {
        Err(forbidden(format_args!("touch operation {}", operation.id)))
    }
}

/// A file may repeat them as they are, so that one file can serve both an administrator and CI.
fn check_tables(fleet: &Fleet, file: &FleetFile) -> Result<(), Problem> {
    let settings = fleet.settings();
    let groups = file.groups.iter().map(|(name, spec)| {
        (Target::Group(name.clone()), settings.groups.get(name).is_some_and(|(_, old)| old == spec))
    });
    let mut tables = (file.fleet.iter().map(|spec| (Target::FleetTable, *spec == settings.fleet)))
        .chain(file.proxy.iter().map(|spec| (Target::ProxyTable, *spec == settings.proxy)))
        .chain(groups);
    // One that is being changed may yet be rolled back.
    match tables.find(|(table, is_same)| !is_same || fleet.operation_on(table).is_some()) {
        Some((table, _)) => Err(forbidden(format_args!("change {table}"))),
        None => Ok(()),
    }
}

/// The parts of a service that reach beyond it. Only an administrator adds, changes or drops them.
#[derive(Default)]
struct Reach<'a> {
    snippet: Option<&'a Snippet>,
    /// Each with what decides whose hosts it is on.
    host_paths: Vec<(&'a Mount, &'a Placement, bool)>,
    externals: &'a [External],
    tcp_routes: Vec<Listen>,
}

impl<'a> Reach<'a> {
    fn of(spec: &'a ServiceSpec) -> Self {
        let mounts = spec.run.volumes.values().filter(|mount| mount.host_path.is_some());
        Self {
            snippet: spec.traffic.snippet.as_ref(),
            host_paths: mounts
                .map(|mount| (mount, &spec.placement, spec.count == Count::Global))
                .collect(),
            externals: &spec.traffic.externals,
            tcp_routes: spec.routes.iter().filter_map(Route::tcp).collect(),
        }
    }
}

fn check_service(
    fleet: &Fleet,
    own: &BTreeSet<ServiceName>,
    spec: &ServiceSpec,
) -> Result<(), Problem> {
    let (name, old) = (&spec.name, fleet.service(&spec.name).map(|service| &*service.spec));
    let (new, known) = (Reach::of(spec), old.map(Reach::of).unwrap_or_default());
    let parts = [
        (new.snippet == known.snippet, "`snippet`"),
        (new.host_paths == known.host_paths, "`host_path`, or where it runs with one"),
        (new.externals == known.externals, "`external` servers"),
        (new.tcp_routes == known.tcp_routes, "`tcp` routes"),
    ];
    if let Some((_, part)) = parts.into_iter().find(|(is_same, _)| !is_same) {
        return Err(forbidden(format_args!("change {name}'s {part}")));
    }
    let own_services = || own.iter().filter_map(|name| fleet.service(name));
    let is_own = |project: &ProjectName| own_services().any(|service| service.project == *project);
    for secret in spec.secrets().into_iter().filter_map(|name| fleet.secret(name)) {
        let has_it =
            own_services().any(|it| it.spec.run.secret_versions.contains_key(&secret.name));
        if !has_it && !secret.project.as_ref().is_some_and(is_own) {
            return Err(forbidden(format_args!(
                "give {name} the secret {}, which is not its project's",
                secret.name
            )));
        }
    }
    for route in
        spec.routes.iter().filter(|route| old.is_none_or(|old| !old.routes.contains(route)))
    {
        let Some(host) = route.http().map(|route| &route.host) else { continue };
        let shares_host =
            |other: &Route| other.http().is_some_and(|other| overlap(host, &other.host));

        let mut foreign = fleet.services().filter(|service| !is_own(&service.project));
        if let Some(owner) = foreign
            .find(|service| service.spec.routes.iter().chain(&service.published).any(shares_host))
        {
            return Err(forbidden(format_args!(
                "route {host}, which project {} serves",
                owner.project
            )));
        }
    }
    Ok(())
}

fn overlap(a: &Host, b: &Host) -> bool {
    let covers = |wide: &Host, other: &Host| other.wildcard().is_some_and(|it| it == wide.as_str());
    a == b || covers(a, b) || covers(b, a)
}
