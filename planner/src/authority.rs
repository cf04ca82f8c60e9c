//! What a role may change.
//!
//! A file and its services are taken apart without `..`, so a new field does not compile until it is
//! checked, or named with the reason why a `deploy` token may set it.

use std::collections::{BTreeMap, BTreeSet};

use shared::api::access::Role;
use shared::api::explanation::Explanation;
use shared::api::plan::{Intent, PlanKind};
use shared::api::runs::RunStatus;
use shared::api::status::{OperationStatus, Status};
use shared::base::ids::{ProjectName, ServiceName};
use shared::base::units::Resources;
use shared::fleet_file::FleetFile;
use shared::spec::host_mount::HostMounts;
use shared::spec::job::{BeforeDeploy, JobSpec};
use shared::spec::placement::Placement;
use shared::spec::port::Port;
use shared::spec::release::{Autoscale, Canary};
use shared::spec::route::{Host, HttpRoute, Route};
use shared::spec::sandbox::Reach;
use shared::spec::service::{Count, Health, Limits, Probe, RunSpec, ServiceSpec, UpdatePolicy};
use shared::spec::settings::Listen;
use shared::spec::traffic::{BackendTls, External, Snippet, Traffic, Tuning};
use shared::spec::volume::Mount;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::{Operation, Target};

fn forbidden(what: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Forbidden, format_args!("this token may not {what}"))
}

/// The stored names of a token's services. `None` for one that may change anything.
fn scope(role: &Role, fleet: &Fleet) -> Result<Option<BTreeSet<ServiceName>>, Problem> {
    match role {
        Role::Read => Err(forbidden("change anything")),
        Role::Deploy { services } => Ok(Some(stored_names(fleet, services))),
        Role::Admin => Ok(None),
    }
}

/// A bare name in a token is a stored one already.
fn stored_names(fleet: &Fleet, listed: &BTreeSet<ServiceName>) -> BTreeSet<ServiceName> {
    let stored = |name: &ServiceName| {
        let found = name.project().and_then(|_| fleet.find_service(name).ok());
        found.unwrap_or_else(|| name.clone())
    };
    listed.iter().map(stored).collect()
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
    let Some(services) = &scope(role, fleet)? else { return Ok(()) };
    match &crate::names::resolve(fleet, intent)? {
        Intent::Scale { service, count: _ }
        | Intent::Restart { service }
        | Intent::Remove { service } => require_service(services, service),
        Intent::Rollback { service, to } => {
            require_service(services, service)?;
            let past = crate::proposal::history::rollback_target(fleet, service, *to)?;
            let project = &fleet.existing_service(service)?.project;
            check_service(fleet, services, &fleet.with_current_secrets(project, &past))
        }
        // `start_empty` concerns only the data of the file's own services.
        Intent::Apply { file, prune, start_empty: _ } => check_file(fleet, services, file, *prune),
        // Every other intent, and any new one, is an administrator's.
        other => Err(forbidden(format_args!("run `{}`", other.mode()))),
    }
}

/// To run a command with its environment, or to do what else shows as much of it as a plan.
pub fn may_run(role: &Role, fleet: &Fleet, service: &ServiceName) -> Result<(), Problem> {
    scope(role, fleet)?.map_or(Ok(()), |services| require_service(&services, service))
}

/// To begin or stop the backups of a service, or of everything.
pub fn may_back_up(
    role: &Role,
    fleet: &Fleet,
    service: Option<&ServiceName>,
) -> Result<(), Problem> {
    match service {
        Some(name) => may_run(role, fleet, name),
        None => scope(role, fleet)?.map_or(Ok(()), |_| Err(forbidden("back up the whole fleet"))),
    }
}

/// To see what a service has printed. A `deploy` token sees that of its own projects.
pub fn may_read(role: &Role, fleet: &Fleet, name: &ServiceName) -> Result<(), Problem> {
    let Role::Deploy { services } = role else { return Ok(()) };
    let services = stored_names(fleet, services);
    let project = |name| fleet.service(name).map(|it| &it.project);
    let is_near =
        project(name).is_some_and(|theirs| services.iter().any(|own| project(own) == Some(theirs)));
    if is_near || services.contains(name) {
        Ok(())
    } else {
        Err(forbidden(format_args!("read the output of {name}, which is another project's")))
    }
}

/// As [`Fleet::find_service`]. A service that has gone is the one that a token lists by that name.
pub fn find_service(
    role: &Role,
    fleet: &Fleet,
    typed: &ServiceName,
) -> Result<ServiceName, Problem> {
    let found = fleet.find_service(typed)?;
    let (Role::Deploy { services }, None) = (role, fleet.service(&found)) else { return Ok(found) };
    Ok(services.iter().find(|it| it.bare() == *typed).cloned().unwrap_or(found))
}

/// Whose logs of replicas that have gone are meant. A bare name would give those of any project.
pub fn name_in_kept_logs(role: &Role, fleet: &Fleet, name: &ServiceName) -> Option<ServiceName> {
    match fleet.project_of(name) {
        Some(project) => Some(name.within(&project)),
        None => Some(name.clone()).filter(|_| !matches!(role, Role::Deploy { .. })),
    }
}

/// For a name as an answer has it.
fn may_read_shown(role: &Role, fleet: &Fleet, name: &ServiceName) -> Result<(), Problem> {
    match role {
        Role::Deploy { .. } => may_read(role, fleet, &fleet.find_service(name)?),
        Role::Read | Role::Admin => Ok(()),
    }
}

/// An answer with lines which programs have printed.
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
        if may_read_shown(role, fleet, &self.service).is_err() {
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
            self.services.iter_mut().filter(|it| may_read(role, fleet, it.stored_name()).is_err())
        {
            for replica in &mut service.replicas {
                replica.output.clear();
            }
        }
        for run in self.jobs.iter_mut().filter_map(|job| job.last_run.as_mut()) {
            run.withhold(role, fleet);
        }
        for operation in &mut self.operations {
            operation.withhold(role, fleet);
        }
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
pub fn may_steer(role: &Role, fleet: &Fleet, operation: &Operation) -> Result<(), Problem> {
    let Some(services) = scope(role, fleet)? else { return Ok(()) };
    let is_own =
        |target: &Target| matches!(target, Target::Service(name) if services.contains(name));
    let is_deployment = operation.mode.kind() == PlanKind::Deployment;
    if is_deployment && operation.targets.iter().all(is_own) {
        Ok(())
    } else {
        Err(forbidden(format_args!("touch operation {}", operation.id)))
    }
}

fn check_file(
    fleet: &Fleet,
    own: &BTreeSet<ServiceName>,
    file: &FleetFile,
    prune: bool,
) -> Result<(), Problem> {
    let FleetFile {
        project,
        fleet: fleet_table,
        proxy,
        backup,
        groups,
        services,
        image_volumes: _, // They can only block the plan.
    } = file;
    let settings = fleet.settings();
    if let Some(spec) = fleet_table {
        check_table(fleet, Target::FleetTable, *spec == settings.fleet)?;
    }
    if let Some(spec) = proxy {
        check_table(fleet, Target::ProxyTable, *spec == settings.proxy)?;
    }
    if let Some(table) = backup {
        check_table(fleet, Target::BackupTable, table == settings.backup_table())?;
    }
    for (name, spec) in groups {
        let is_same = settings.groups.get(name).is_some_and(|(_, old)| old == spec);
        check_table(fleet, Target::Group(name.clone()), is_same)?;
    }

    let members = || fleet.services().filter(|service| service.project == *project);
    if members().next().is_some() && !has_service_in(fleet, own, project) {
        return Err(forbidden(format_args!(
            "add a service to project {project}, in which it has none"
        )));
    }
    let pruned = members().filter(|_| prune).map(|service| service.name());
    for name in pruned.chain(services.iter().map(|spec| &spec.name)) {
        if !own.contains(&name.within(project)) {
            require_service(own, name)?;
        }
    }
    for spec in services {
        check_service(fleet, own, spec)?;
    }
    Ok(())
}

/// Every key of these tables is an administrator's. A file may repeat one as it is, so that one file
/// can serve both an administrator and CI.
fn check_table(fleet: &Fleet, table: Target, is_same: bool) -> Result<(), Problem> {
    // One that is being changed may yet be rolled back.
    if is_same && fleet.operation_on(&table).is_none() {
        Ok(())
    } else {
        Err(forbidden(format_args!("change {table}")))
    }
}

/// The parts of a service that reach beyond it. Only an administrator adds, changes or drops them.
#[derive(Default)]
struct AdminParts<'a> {
    snippet: Option<&'a Snippet>,
    /// Each with what decides whose hosts it is on.
    host_paths: Vec<(&'a Mount, &'a Placement, bool)>,
    externals: &'a [External],
    tcp_routes: Vec<Listen>,
    udp_ports: Vec<(&'a Port, &'a Placement, bool)>,
    mounts: Option<&'a HostMounts>,
    container_keys: ContainerKeys,
    /// Once it has anything of the host, these say how much it can do with that.
    bounding_keys: ContainerKeys,
    /// Which hosts its `mounts` and `container_keys` give it power over.
    hosts: Option<&'a Placement>,
}

type ContainerKeys = BTreeMap<&'static str, String>;

fn first_difference(new: &ContainerKeys, old: &ContainerKeys) -> Option<&'static str> {
    new.keys().chain(old.keys()).copied().find(|key| new.get(key) != old.get(key))
}

impl<'a> AdminParts<'a> {
    fn of(spec: &'a ServiceSpec) -> Self {
        let ServiceSpec {
            run,
            count,
            routes,
            traffic,
            placement,
            // See `name_harmless_keys`.
            update: _,
            autoscale: _,
            before_deploy: _,
            job: _,
            // The token lists those that it may change.
            name: _,
            // Its owner may open it to others.
            open_to: _,
            // Only its own project's services that use it get them.
            aliases: _,
            // These concern only its own replicas and their data.
            drain: _,
            queue: _,
            restart_with: _,
            copies: _,
            architectures: _,
            separate_data: _,
            scratch: _,
        } = spec;
        let RunSpec {
            volumes,
            container,
            mounts: host_mounts,
            ports,
            // `check_service` covers the lenders.
            borrowed: _,
            // What runs is what a deploy changes.
            command: _,
            artifact: _,
            // `check_secrets` covers the secrets that these name.
            env: _,
            files: _,
            secret_versions: _,
            // The service that is used must be open to it, whoever applies the file.
            uses: _,
            // See `name_harmless_keys`.
            reserve: _,
            limits: _,
            health: _,
            tls: _,
            // These concern only its own replicas.
            role: _,
            stop_grace: _,
            stop_signal: _,
            http2: _,
            persistent: _,
            cluster: _,
        } = &**run;
        let Traffic {
            snippet,
            externals,
            // These concern only its own backend.
            tuning: _,
            weight: _,
            protocol: _,
            sticky: _,
        } = traffic;
        name_harmless_keys(spec);

        let is_global = match count {
            Count::Global => true,
            Count::Fixed(_) => false,
        };
        // The whole mount is compared. Its `at` is absolute only in a container, so a token cannot
        // turn a process into a container, which could open the folder as root.
        let mounts = volumes
            .values()
            .filter(|Mount { host_path, at: _, read_only: _, from_image: _ }| host_path.is_some());
        let host_paths: Vec<_> = mounts.map(|mount| (mount, placement, is_global)).collect();
        let keys =
            |reach| container.as_ref().map(|it| it.keys_that_reach(reach)).unwrap_or_default();
        let container_keys = keys(Reach::Host);
        let has_power = !container_keys.is_empty() || !host_mounts.is_empty();
        let is_bounded = has_power || !host_paths.is_empty();
        Self {
            snippet: snippet.as_ref(),
            host_paths,
            externals,
            udp_ports: ports.udp().map(|port| (port, placement, is_global)).collect(),
            tcp_routes: routes.iter().filter_map(Route::tcp).collect(),
            mounts: Some(host_mounts).filter(|it| !it.is_empty()),
            container_keys,
            bounding_keys: if is_bounded { keys(Reach::Bounds) } else { ContainerKeys::new() },
            hosts: has_power.then_some(placement),
        }
    }

    /// The first that differs, as a refusal names it.
    fn difference(&self, old: &Self) -> Option<String> {
        let Self {
            snippet,
            host_paths,
            externals,
            tcp_routes,
            udp_ports,
            mounts,
            container_keys,
            bounding_keys,
            hosts,
        } = self;
        let parts = [
            (*snippet == old.snippet, "`snippet`"),
            (*host_paths == old.host_paths, "`host_path`, or where it runs with one"),
            (*externals == old.externals, "`external` servers"),
            (*tcp_routes == old.tcp_routes, "`tcp` routes"),
            (*mounts == old.mounts, "`mounts`"),
            (*udp_ports == old.udp_ports, "UDP `ports`, or where it runs with them"),
        ];
        if let Some((_, part)) = parts.into_iter().find(|(is_same, _)| !is_same) {
            return Some(part.into());
        }
        if let Some(key) = first_difference(container_keys, &old.container_keys) {
            return Some(format!("`{key}`"));
        }
        let key = first_difference(bounding_keys, &old.bounding_keys)
            .or((*hosts != old.hosts).then_some("placement"))?;
        Some(format!("`{key}`, which bounds its power over the host"))
    }
}

/// The tables within a service that have no key for an administrator. It checks nothing at run time:
/// it is here so that a new field of one of them does not compile until it has been thought about.
fn name_harmless_keys(spec: &ServiceSpec) {
    // How often and when its own program runs.
    let UpdatePolicy { surge: _, unavailable: _, deadline: _, canary } = spec.update;
    let (None
    | Some(Canary {
        traffic: _,
        replicas: _,
        max_errors: _,
        min_requests: _,
        promote_after: _,
    })) = canary;
    let (None
    | Some(Autoscale { min: _, max: _, cpu: _, in_flight: _, up_after: _, down_after: _ })) =
        spec.autoscale;
    let (None | Some(BeforeDeploy { command: _, each_slot: _, timeout: _ })) = spec.before_deploy;
    let (None | Some(JobSpec { schedule: _, overlap: _, timeout: _, catch_up: _, kept_runs: _ })) =
        spec.job;
    // How its own servers are checked and spoken to.
    let Health { probe, interval: _, timeout: _, min_uptime: _, restart_after: _ } =
        &spec.run.health;
    let (Probe::Implicit
    | Probe::Image
    | Probe::Http { path: _, host: _, status: _ }
    | Probe::Command { command: _ }) = probe;
    let (None | Some(BackendTls { ca: _, name: _ })) = spec.run.tls;
    let Tuning {
        balance: _,
        connect_timeout: _,
        response_timeout: _,
        tunnel_timeout: _,
        retry_count: _,
    } = spec.traffic.tuning;
    // A token is not confined to some of the nodes, or to a share of them.
    let Placement { labels: _, nodes: _, spread: _ } = spec.placement;
    let Resources { cpu: _, memory: _ } = spec.run.reserve;
    let Limits { cpu: _, memory: _, pids: _ } = spec.run.limits;
}

fn check_service(
    fleet: &Fleet,
    own: &BTreeSet<ServiceName>,
    spec: &ServiceSpec,
) -> Result<(), Problem> {
    let old = fleet.service(&spec.name).map(|service| &*service.spec);
    let granted = old.map(AdminParts::of).unwrap_or_default();
    if let Some(part) = AdminParts::of(spec).difference(&granted) {
        return Err(forbidden(format_args!("change {}'s {part}", spec.name)));
    }
    check_secrets(fleet, own, spec)?;
    for (name, volume) in &spec.run.borrowed {
        let lender = &volume.from;
        let is_own = own.contains(lender) || fleet.service(lender).is_none();
        if !is_own && old.is_none_or(|old| old.run.borrowed.get(name) != Some(volume)) {
            return Err(forbidden(format_args!(
                "give {} the volume {name} of {lender}",
                spec.name
            )));
        }
    }
    for route in &spec.routes {
        if old.is_none_or(|old| !old.routes.contains(route)) {
            check_new_route(fleet, own, route)?;
        }
    }
    Ok(())
}

fn has_service_in(fleet: &Fleet, own: &BTreeSet<ServiceName>, project: &ProjectName) -> bool {
    let project_of = |name| fleet.service(name).map(|it| it.project.clone()).or(name.project());
    own.iter().any(|name| project_of(name).as_ref() == Some(project))
}

fn check_secrets(
    fleet: &Fleet,
    own: &BTreeSet<ServiceName>,
    spec: &ServiceSpec,
) -> Result<(), Problem> {
    for secret in spec.secrets().into_iter().filter_map(|name| fleet.secret(name)) {
        let mut own_services = own.iter().filter_map(|name| fleet.service(name));
        let has_it = own_services.any(|it| it.spec.run.secret_versions.contains_key(&secret.name));
        if !has_it && !secret.project.as_ref().is_some_and(|it| has_service_in(fleet, own, it)) {
            return Err(forbidden(format_args!(
                "give {} the secret {}, which is not its project's",
                spec.name, secret.name
            )));
        }
    }
    Ok(())
}

fn check_new_route(
    fleet: &Fleet,
    own: &BTreeSet<ServiceName>,
    route: &Route,
) -> Result<(), Problem> {
    let host = match route {
        // On a host that no other project serves, the rest of a route is the token's to choose.
        Route::Http(HttpRoute { host, path: _, prefix: _, tls: _, port: _ }) => host,
        // It is among the `AdminParts`.
        Route::Tcp { tcp: _, port: _ } => return Ok(()),
    };
    let shares_host = |other: &Route| other.http().is_some_and(|other| overlap(host, &other.host));
    let mut foreign = fleet.services().filter(|it| !has_service_in(fleet, own, &it.project));
    match foreign.find(|it| it.spec.routes.iter().chain(&it.published).any(shares_host)) {
        Some(owner) => {
            Err(forbidden(format_args!("route {host}, which project {} serves", owner.project)))
        }
        None => Ok(()),
    }
}

fn overlap(a: &Host, b: &Host) -> bool {
    let covers = |wide: &Host, other: &Host| other.wildcard().is_some_and(|it| it == wide.as_str());
    a == b || covers(a, b) || covers(b, a)
}
