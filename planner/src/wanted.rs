//! A node's complete wanted set, with every variable filled in.

use shared::base::digest::Digest;
use shared::base::ids::{NodeId, ReplicaId, ServiceName, Slot};
use shared::base::units::Period;
use shared::spec::container::Container;
use shared::spec::port::Port;
use shared::spec::secret::Delivery;
use shared::spec::service::{Health, Probe, Role, RunSpec};
use shared::spec::template::Hole;
use shared::spec::traffic::Http2;
use shared::spec::volume::SlotId;
use shared::wire::Fence;
use shared::wire::node::NodeRole;
use shared::wire::replica::{
    Check, Method, MovedVolume, Restart, RunAs, Scheme, WantedReplica, WantedSet,
};
use shared::wire::replica::{PortPurpose, WantedPort};
use shared::wire::workload::{Deliveries, Pull, PullId, WantedContainer};
use state::fleet::Fleet;
use state::records::{Node, RemovalPhase, Replica, Service, Task, TaskProgress};

use crate::controllers::{backups, standbys};
use crate::host_names;
use crate::operations::{edge, migrate};
use crate::variables::Program;
use crate::variables::slot_name;

pub fn wanted_set(fleet: &Fleet, node: NodeId, fence: Fence) -> WantedSet {
    let purge =
        fleet.volumes_on(node).filter(|volume| volume.purging).map(|volume| volume.stored_as());
    let reboot = match fleet.upkeep(node).and_then(|upkeep| upkeep.phase()) {
        Some(RemovalPhase::Rebooting(id)) => Some(id),
        _ => None,
    };
    let dropped = fleet.standbys().filter(|it| it.node == node && it.dropping);
    let gauged = gauged(fleet, node);
    WantedSet {
        fence,
        replicas: wanted_replicas(fleet, node),
        purge: purge.collect(),
        moved_volumes: moved_volumes(fleet, node),
        pulls: pulls(fleet, node),
        upcoming_artifacts: upcoming_artifacts(fleet, node),
        gauged_backends: gauged
            .iter()
            .filter_map(|it| fleet.service(it))
            .flat_map(|it| it.further_backends())
            .collect(),
        gauged,
        local_proxy: fleet.local_ports_on(node).next().is_some(),
        kept_logs: fleet.tasks_given_to(node).collect(),
        grants: migrate::grants(fleet, node).chain(standbys::grants(fleet, node)).collect(),
        standbys: standbys::wanted_on(fleet, node),
        dropped_standbys: dropped.map(|it| it.id).collect(),
        backups: backups::running_on(fleet, node),
        firewall: fleet.firewall_of(node),
        mesh: fleet.mesh_of(node),
        reboot,
        ca_trust: fleet.ca().trust,
        revocations: fleet.revocations(),
        recovery_snapshot: state::fleet::snapshots::snapshot_for(fleet, node),
    }
}

/// One that still has two names goes to that of the replica which starts on it.
fn moved_volumes(fleet: &Fleet, node: NodeId) -> Vec<MovedVolume> {
    let settled = fleet.volumes_on(node).filter(|it| !it.purging && fleet.twin_of(it).is_none());
    let all = settled.map(|it| MovedVolume { name: it.id.clone(), stored_as: it.stored_as() });
    // A numbered one may have been the live data, and still be at that name.
    all.filter(|it| it.name != it.stored_as || it.name.copy.is_some()).collect()
}

pub fn wanted_replicas(fleet: &Fleet, node: NodeId) -> Vec<WantedReplica> {
    let wanted = fleet.replicas_on(node).filter(|replica| replica.phase.is_wanted_on_node());
    let resolve =
        |r: &Replica| Some(resolve(fleet, fleet.node(node)?, fleet.service(&r.service)?, r));
    let tasks = fleet
        .tasks_on(node)
        .filter(|task| task.progress == TaskProgress::Running)
        .filter_map(|task| Some(resolve_task(fleet, fleet.node(node)?, task)));
    let hook = fleet.node(node).and_then(|node| {
        let (id, command) = edge::hook_command(fleet, node)?;
        task(id, "proxy-hook", node, command)
    });
    wanted.filter_map(resolve).chain(tasks).chain(hook).chain(maintenance(fleet, node)).collect()
}

pub fn artifacts_for(fleet: &Fleet, node: NodeId) -> Vec<Digest> {
    let (replicas, pulls) = (wanted_replicas(fleet, node), pulls(fleet, node));
    let of_replicas = replicas.iter().flat_map(WantedReplica::artifacts);
    let of_pulls = pulls.iter().flat_map(Pull::artifacts);
    of_replicas.chain(of_pulls).chain(upcoming_artifacts(fleet, node)).collect()
}

fn upcoming_artifacts(fleet: &Fleet, node: NodeId) -> Vec<Digest> {
    let all = fleet.planned_queueings();
    let all = all.filter_map(|it| fleet.service(&it.service)?.upcoming_artifact(it.slot?));
    all.filter(|(home, _)| *home == node).map(|(_, digest)| digest).collect()
}

fn pulls(fleet: &Fleet, node: NodeId) -> Vec<Pull> {
    let gates = fleet.running_operations().flat_map(|operation| {
        let gates =
            operation.gates.services.iter().filter(move |(_, gate)| gate.pull_on.contains(&node));
        gates.map(|(name, _)| PullId { operation: operation.id, service: name.clone() })
    });
    let pull = |id: PullId| {
        let run = &fleet.service(&id.service)?.spec.run;
        let (image, mut secrets) = (run.container.as_ref()?.image.clone(), deliveries(run));
        secrets.retain(|name, _| image.login() == Some(name));
        let artifact = run.artifact.map(|artifact| artifact.digest);
        let files = run.shipped_files().map(|archive| archive.digest).collect();
        Some(Pull { id, image, artifact, secrets, files })
    };
    gates.filter_map(pull).collect()
}

fn gauged(fleet: &Fleet, node: NodeId) -> Vec<ServiceName> {
    let is_edge = fleet.node(node).is_some_and(|node| node.has_role(NodeRole::Edge));
    let canaries = fleet.running_operations().flat_map(|operation| &operation.gates.canaries);
    let is_here = |name: &&ServiceName| {
        is_edge
            || fleet.local_port(node, name).is_some()
            || fleet.replicas_on(node).any(|replica| replica.service == **name)
    };
    fleet
        .autoscaled()
        .map(|service| service.name())
        .chain(canaries)
        .filter(is_here)
        .cloned()
        .collect()
}

fn deliveries(run: &RunSpec) -> Deliveries {
    let delivery = |(name, version): (&_, &_)| {
        (Clone::clone(name), Delivery { version: *version, value: None })
    };
    run.secret_versions.iter().map(delivery).collect()
}

fn maintenance(fleet: &Fleet, node: NodeId) -> Option<WantedReplica> {
    let (node, RemovalPhase::Maintaining(id)) = (fleet.node(node)?, fleet.upkeep(node)?.phase()?)
    else {
        return None;
    };
    task(id, "maintenance", node, &fleet.group_spec(&node.grant.group).reboot.command)
}

/// An operator's command, which the node runs at most once.
fn task(id: ReplicaId, name: &str, node: &Node, command: &[String]) -> Option<WantedReplica> {
    let env = [("HOST", node.host_ip().to_string()), ("TIDEWALL_NODE", node.name.to_string())];

    Some(WantedReplica {
        id,
        service: name.parse().ok()?,
        slot: Slot(1),
        listen: None,
        command: command.to_vec(),
        env: env.map(|(name, value)| (name.to_owned(), value)).into(),
        artifact: None,
        check: no_check(),
        stop_grace: Period::seconds(10),
        stop_signal: None,
        restart_pid: None,
        stale_pid: None,
        restart: Restart::Never,
        run_as: RunAs::Agent,
        limits: Default::default(),
        volumes: Default::default(),
        volume_folders: Default::default(),
        volume_origins: Default::default(),
        container: None,
        secret_env: Default::default(),
        files: Default::default(),
        secrets: Default::default(),
        calls: Vec::new(),
        mounts: Default::default(),
        further_ports: Vec::new(),
        names: Vec::new(),
        slot_name: None,
        lenders: Default::default(),
        project: None,
    })
}

fn wanted(program: &Program, check: Check, restart: Restart) -> WantedReplica {
    // In full, so that a new key does not compile until it is sent.
    let RunSpec {
        command,
        artifact,
        env,
        stop_grace,
        stop_signal,
        limits,
        volumes,
        container,
        uses,
        files,
        mounts,
        cluster,
        borrowed,
        // As `further_ports`.
        ports: _,
        // As `secrets`.
        secret_versions: _,
        // As `check` and `listen`.
        role: _,
        health: _,
        http2: _,
        tls: _,
        // Only placement and the handover go by these.
        reserve: _,
        persistent: _,
    } = program.run;
    let (run, value) = (program.run, |hole: &Hole| program.value(hole));
    let (secret, plain): (Vec<_>, Vec<_>) = env.iter().partition(|(_, text)| text.is_hidden());
    let plain = plain.into_iter().map(|(name, text)| (name.to_string(), text.fill(value)));
    let ports = uses.iter().filter_map(|used| program.fleet.local_port(program.node.id, used));
    let own = volumes.keys().map(|name| SlotId::new(program.service, program.slot).volume(name));
    let records = own.chain(run.borrowed_volumes());
    let records: Vec<_> =
        records.filter_map(|id| Some((id.name.clone(), program.fleet.volume(&id)?))).collect();
    let records = records.into_iter();
    let folders = records.clone().filter_map(|(name, it)| Some((name, it.stored_as().copy?)));
    let origins = records.filter_map(|(name, it)| Some((name, it.origin.clone()?)));
    WantedReplica {
        id: program.id,
        service: program.service.clone(),
        slot: program.slot,
        listen: program.port().map(|port| (program.ip(), port).into()),
        command: program.fill(command),
        env: program.given().into_iter().chain(plain).collect(),
        secret_env: secret
            .into_iter()
            .map(|(name, text)| (name.to_string(), text.pieces(value)))
            .collect(),
        secrets: deliveries(run),
        files: files.clone(),
        mounts: mounts.clone(),
        artifact: artifact.map(|artifact| artifact.digest),
        container: container.as_ref().map(|Container { image, port, options }| WantedContainer {
            image: image.clone(),
            port: *port,
            options: options.fill(|words| program.fill(words)),
            scratch: program
                .fleet
                .service(program.service)
                .map(|it| it.spec.scratch.clone())
                .unwrap_or_default(),
        }),
        calls: ports.map(|port| port.address_for(program.node, run)).collect(),
        check,
        stop_grace: *stop_grace,
        stop_signal: stop_signal.clone(),
        restart_pid: None,
        stale_pid: None,
        restart,
        run_as: RunAs::Service,
        limits: *limits,
        further_ports: further_ports(program),
        names: host_names::of(program),
        slot_name: program
            .port()
            .filter(|_| *cluster)
            .and_then(|_| slot_name(program.service, program.slot)),
        lenders: borrowed.iter().map(|(name, it)| (name.clone(), it.from.clone())).collect(),
        project: program.fleet.project_of(program.service),
        volumes: run.all_volumes(),
        volume_folders: folders.collect(),
        volume_origins: origins.collect(),
    }
}

fn further_ports(program @ Program { replica, run, .. }: &Program) -> Vec<WantedPort> {
    let Some(replica) = replica else { return Vec::new() };
    let wanted = |port: &Port| {
        let (listen, purpose) = match host_names::published(port, program.ip()) {
            Some(at) => (at, PortPurpose::Udp),
            None => (
                (program.ip(), *replica.further_ports.get(&port.name)?).into(),
                if port.is_optional() {
                    PortPurpose::OptionalTcp
                } else {
                    PortPurpose::RequiredTcp
                },
            ),
        };
        Some(WantedPort { listen, number: port.number, purpose })
    };
    run.ports.0.iter().filter_map(wanted).collect()
}

fn no_check() -> Check {
    let once = Period::seconds(1);
    Check {
        method: Method::Running,
        interval: once,
        timeout: once,
        min_uptime: Period::ZERO,
        ready_within: once,
        restart_after: None,
        unattended_delay: Period::ZERO,
        http2: None,
    }
}

fn resolve_task(fleet: &Fleet, node: &Node, task: &Task) -> WantedReplica {
    let Task { id, service, run, .. } = task;
    let slot = task.slot.unwrap_or(Slot(0));
    wanted(
        &Program { fleet, node, id: *id, service, slot, replica: None, run },
        no_check(),
        Restart::Never,
    )
}

fn resolve(fleet: &Fleet, node: &Node, service: &Service, replica: &Replica) -> WantedReplica {
    let (&Replica { id, slot, .. }, run) = (replica, service.run_of(replica.revision));
    let program =
        Program { fleet, node, id, service: service.name(), slot, replica: Some(replica), run };
    let over = if run.tls.is_some() { Scheme::Https } else { Scheme::Http };
    let Health { probe, interval, timeout, min_uptime, restart_after } = &run.health;
    let implicit = match run.role {
        Role::Server if run.http2 == Some(Http2::Grpc) => Method::Grpc { over },
        Role::Server => Method::Connect,
        Role::Worker => Method::Running,
    };
    let method = match probe {
        Probe::Implicit => implicit,
        Probe::Image => Method::Image { otherwise: implicit.into() },
        Probe::Command { command } => Method::Command { command: program.fill(command) },
        Probe::Http { path, status, host: _ } => Method::Http {
            path: path.clone(),
            origin: replica.origin.clone(),
            status: *status,
            over,
        },
    };
    let check = Check {
        method,
        interval: *interval,
        timeout: *timeout,
        min_uptime: *min_uptime,
        // Later than the operation's own deadline, which gives the better account.
        ready_within: (2 * service.spec.update.deadline.duration()).into(),
        restart_after: *restart_after,
        unattended_delay: unattended_delay(service, run, slot),
        http2: run.http2,
    };
    WantedReplica {
        restart_pid: replica.restart_pid,
        stale_pid: replica.drained_stale_pid(),
        ..wanted(&program, check, Restart::Always)
    }
}

/// Agents do not know of each other, so with no coordinator they take turns by slot. Each first
/// gives the requests that a proxy may have sent their time.
fn unattended_delay(service: &Service, run: &RunSpec, slot: Slot) -> Period {
    const TURNS: u32 = 10;
    let turn = run.health.restart_after.unwrap_or_default().duration();
    let drain = if run.role == Role::Server { service.spec.drain } else { Period::ZERO };
    (drain.duration() + turn * (slot.0.saturating_sub(1) % TURNS)).into()
}
