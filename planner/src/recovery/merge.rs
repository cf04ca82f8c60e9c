//! Ends a hold. Either way the store first learns of every node, replica and volume that there is,
//! so that whatever must go leaves through the handover.

use shared::api::recovery::Resolution;
use shared::base::ids::{NodeId, ReplicaId};
use shared::base::units::Now;
use shared::haproxy::names::{Endpoint, is_last_resort};
use shared::wire::Fence;
use shared::wire::credentials::Revocations;
use shared::wire::replica::RunState;
use state::fleet::Fleet;
use state::records::{
    AcmeHost, Counters, Hook, Lifecycle, Node, NodeRecords, Operation, Phase, Replica, Secret,
    Settings, Stage, Task, TaskProgress, Volume,
};

use super::{NodeAnswers, answers, later_records, migrations, services};
use crate::proxy::render::backend_name;

/// The changes are left in the fleet's journal, with an epoch above that of every node that answered.
pub fn resolve(
    fleet: &mut Fleet,
    node_answers: &NodeAnswers,
    revocations: &Revocations,
    resolution: Resolution,
    now: Now,
) {
    let Some(known) = fleet.hold().map(|hold| hold.known) else { return };
    let later = later_records(node_answers, known);
    raise_counters(fleet, node_answers);
    let migrations = migrations::end_all(fleet, now);
    for (name, at) in &revocations.0 {
        if !fleet.revocations().covers(name, *at) {
            fleet.revoke_until(name, *at);
        }
    }
    for records in &later {
        take_node(fleet, node_answers, records, resolution, now);
    }
    let later: Vec<_> = later.into_iter().filter(|it| fleet.node(it.node.id).is_some()).collect();
    if !later.is_empty() {
        call_off_purges(fleet, now);
        end_tasks(fleet, now, |_| true);
        forget_next_runs(fleet);
        take_automatic_certificates(fleet, &later);
        take_render_format(fleet, &later);
        take_firewall(fleet, &later);
        take_mesh(fleet, &later);
        if resolution == Resolution::Adopt {
            end_operations(fleet, now);
            take_proxy_table(fleet, &later);
        }
        for records in &later {
            take_ports_and_secrets(fleet, records, resolution);
        }
        for records in &later {
            take_replicas(fleet, node_answers, records);
        }
        services::merge(fleet, &later, resolution);
    }
    for migration in &migrations {
        migrations::settle(fleet, node_answers, migration);
    }
    note_exposure(fleet, node_answers);
    // An order to stop a run leaves no mark in the counters.
    end_tasks(fleet, now, |task| {
        let answer = task.node.and_then(|node| node_answers.get(&node)?.as_ref().ok());
        answer.is_some_and(|it| it.report.workloads.replica(task.id).is_none())
    });
    fleet.set_settings(Settings { hold: None, ..fleet.settings().clone() });
}

/// So that no epoch, revision or operation number is used twice.
fn raise_counters(fleet: &mut Fleet, node_answers: &NodeAnswers) {
    let mut counters = fleet.counters();
    for (_, answer) in answers(node_answers) {
        let proxy = answer.report.proxy.as_ref().and_then(|proxy| proxy.acknowledged);
        for Fence { epoch, history, .. } in answer.report.workloads.fence.into_iter().chain(proxy) {
            (counters.epoch, counters.event) =
                (counters.epoch.max(epoch), counters.event.max(history));
        }
        if let Some(NodeRecords { counters: theirs, .. }) = &answer.records {
            counters = Counters {
                fleet: theirs.fleet,
                revision: counters.revision.max(theirs.revision),
                operation: counters.operation.max(theirs.operation),
                event: counters.event.max(theirs.event),
                ..counters
            };
        }
    }
    fleet.begin_epoch(counters);
}

fn take_node(
    fleet: &mut Fleet,
    node_answers: &NodeAnswers,
    records: &NodeRecords,
    resolution: Resolution,
    now: Now,
) {
    let id = records.node.id;
    let Some(Ok(answer)) = node_answers.get(&id) else { return };
    let stored = fleet.node(id).filter(|node| node.lifecycle != Lifecycle::Expected);
    if stored.is_none() || resolution == Resolution::Adopt {
        // A host that was rebuilt since has the name of one that no longer answers.
        let namesake = fleet.node_named(records.node.name.as_str()).map(|node| node.id);
        match namesake.filter(|other| *other != id) {
            Some(other) if node_answers.get(&other).is_some_and(Result::is_ok) => return,
            Some(other) => fleet.remove_node(other, now),
            None => {}
        }
        let lifecycle = match records.node.lifecycle {
            Lifecycle::Leaving if fleet.upkeep(id).is_some_and(|it| it.removal.is_some()) => {
                Lifecycle::Leaving
            }
            _ => Lifecycle::Ready,
        };
        let node = Node { host: answer.host.clone(), lifecycle, ..Node::clone(&records.node) };
        fleet.set_node(node);
    }
    for standby in &records.standbys {
        fleet.set_standby(standby.clone());
    }
    for volume in &records.volumes {
        // A node that is off cannot tell of the data that a promotion or a restore has left on it.
        let is_left = |old: &&Volume| {
            old.id.copy.is_none()
                && old.folder < volume.folder
                && !node_answers.get(&old.node).is_some_and(Result::is_ok)
        };
        if let Some(old) = fleet.volume(&volume.id).filter(is_left).cloned() {
            fleet.set_volume(Volume { id: old.id.numbered(old.folder), ..old });
        }
        fleet.set_volume(Volume { purging: false, ..volume.clone() });
        // The store may know it by a name from before a rename.
        let is_former = |it: &&Volume| {
            volume.origin.is_some()
                && it.stored_as() == volume.stored_as()
                && records.volumes.iter().all(|theirs| theirs.id != it.id)
        };
        let former = fleet.volumes_on(id).find(is_former).cloned();
        if let Some(former) = former {
            fleet.set_volume(Volume { renamed_to: Some(volume.id.clone()), ..former });
        }
    }
}

/// A volume of that name may have been made again since, and must not be deleted a second time.
fn call_off_purges(fleet: &mut Fleet, now: Now) {
    for volume in fleet.purging_volumes().cloned().collect::<Vec<_>>() {
        fleet.log(now, None, format!("the purge of {} is called off", volume.id));
        fleet.set_volume(Volume { purging: false, ..volume });
    }
}

/// The fleet has moved on from them, and a roll-back would undo what has just been adopted.
fn end_operations(fleet: &mut Fleet, now: Now) {
    let failure = super::outcome_lost();
    let unsettled = fleet.running_operations().filter(|it| !it.is_settled());
    for operation in unsettled.cloned().collect::<Vec<_>>() {
        take_back_unprepared(fleet, &operation);
        let mut operation = Operation::clone(&operation);
        (operation.failure, operation.paused) = (Some(failure.clone()), false);
        // The group controller ends its own, once it has put their nodes back.
        if !operation.mode.is_upkeep() {
            operation = operation.at(Stage::Ended, now.wall);
        }
        fleet.set_operation(operation);
    }
}

/// Without its operation, a version would start although its `before_deploy` may never have run.
/// If it has, a node has that version, and the merge brings it back.
fn take_back_unprepared(fleet: &mut Fleet, operation: &Operation) {
    for (name, _) in operation.gates.services.iter().filter(|(_, gate)| gate.hook != Hook::Done) {
        match (operation.previous.services.get(name), fleet.service(name)) {
            (Some(old), _) => fleet.set_service(old.clone()),
            (None, Some(_)) => fleet.delete_service(name),
            (None, None) => {}
        }
    }
}

fn take_proxy_table(fleet: &mut Fleet, later: &[&NodeRecords]) {
    let newest = later.iter().rev().find_map(|records| records.edge.as_ref());
    if let Some(edge) = newest.filter(|edge| edge.proxy_revision > fleet.settings().proxy_revision)
    {
        fleet.set_settings(Settings {
            proxy: edge.proxy.clone(),
            proxy_revision: edge.proxy_revision,
            outgoing_certificates: Vec::new(),
            keyring: edge.keyring.clone(),
            ..fleet.settings().clone()
        });
    }
}

/// Only `tidewall proxy upgrade` changes it, whichever way the hold ends.
fn take_render_format(fleet: &mut Fleet, later: &[&NodeRecords]) {
    if let Some(edge) = later.iter().rev().find_map(|records| records.edge.as_ref()) {
        let render_format = edge.render_format;
        fleet.set_settings(Settings { render_format, ..fleet.settings().clone() });
    }
}

/// Whichever way the hold ends, it opens no port.
fn take_firewall(fleet: &mut Fleet, later: &[&NodeRecords]) {
    if let Some(allow_from) = later.iter().rev().find_map(|records| records.allow_from.clone()) {
        let mut settings = fleet.settings().clone();
        (settings.has_firewall, settings.fleet.allow_from) = (true, allow_from);
        settings.isolates_replicas |= later.iter().any(|records| records.isolates_replicas);
        fleet.set_settings(settings);
    }
}

/// Whichever way the hold ends, replicas listen where they do, and no tunnel is cut.
fn take_mesh(fleet: &mut Fleet, later: &[&NodeRecords]) {
    let Some(mesh) = later.iter().rev().find_map(|records| records.mesh) else { return };
    for NodeRecords { node: theirs, .. } in later.iter().filter(|it| it.node.mesh.is_some()) {
        if let Some(node) = fleet.node(theirs.id).filter(|it| it.mesh != theirs.mesh) {
            fleet.set_node(Node { mesh: theirs.mesh.clone(), ..Node::clone(node) });
        }
    }
    fleet.set_mesh(Some(mesh));
}

/// The store's may have expired, and a CA limits how often it issues them.
fn take_automatic_certificates(fleet: &mut Fleet, later: &[&NodeRecords]) {
    let newest = later.iter().rev().find_map(|records| records.edge.as_ref());
    let issued_at = |record: &AcmeHost| record.issued.as_ref().map(|it| it.at);
    for served in newest.iter().flat_map(|edge| &edge.automatic_certificates) {
        if issued_at(served) > fleet.acme_hosts().get(&served.host).and_then(|it| issued_at(it)) {
            fleet.set_acme_host(served.clone());
        }
    }
}

/// They have ended long ago, and a node that was told of one again would run it again.
fn end_tasks(fleet: &mut Fleet, now: Now, is_past: impl Fn(&Task) -> bool) {
    let failure = super::outcome_lost();
    for task in fleet.active_tasks().filter(|task| is_past(task)).cloned().collect::<Vec<_>>() {
        let progress = TaskProgress::Failed { at: now.wall, failure: failure.clone() };
        fleet.put_task(Task { progress, ..Task::clone(&task) }, now);
    }
}

/// It is not known which due times have had their runs, so each job goes on from now.
fn forget_next_runs(fleet: &mut Fleet) {
    for job in fleet.jobs().map(|job| job.name().clone()).collect::<Vec<_>>() {
        fleet.forget_next_run(job);
    }
}

/// What its replicas were started with: their local ports, and their secrets.
fn take_ports_and_secrets(fleet: &mut Fleet, records: &NodeRecords, resolution: Resolution) {
    let node = records.node.id;
    for port in fleet.local_ports_on(node).cloned().collect::<Vec<_>>() {
        fleet.forget_local_port(node, port.service);
    }
    for port in &records.local_ports {
        fleet.set_local_port(port.clone());
    }
    for theirs in &records.secrets {
        let mut secret = fleet.secret(&theirs.name).map_or(theirs, |known| known).clone();
        secret.sealed.extend(theirs.sealed.clone());
        // After a `secret rollback`, the newer value has the lower number.
        let is_newer = theirs.current.is_some_and(|it| secret.sealed.contains_key(&it));
        let current = if is_newer && resolution == Resolution::Adopt {
            theirs.current
        } else {
            secret.current
        };
        let current = current.filter(|it| secret.sealed.contains_key(it)).or(theirs
            .sealed
            .keys()
            .next()
            .copied());
        if current == theirs.current {
            secret.earlier.clone_from(&theirs.earlier);
        }
        fleet.set_secret(Secret { current, ..secret });
    }
}

fn take_replicas(fleet: &mut Fleet, node_answers: &NodeAnswers, records: &NodeRecords) {
    let node = records.node.id;
    let stored: Vec<ReplicaId> = fleet.replicas_on(node).map(|replica| replica.id).collect();
    for id in stored {
        fleet.forget_replica(id);
    }
    for replica in &records.replicas {
        let service = records.services.iter().find(|service| *service.name() == replica.service);
        let exposed = replica.port.is_some() && service.is_some_and(|it| fleet.is_proxied(it));
        let internal_only = exposed && !service.is_some_and(|it| it.has_backend());
        let phase = phase_of(replica, exposed, node, node_answers);
        fleet.set_replica(Replica {
            phase,
            exposed,
            internal_only,
            operation: None,
            ..replica.clone()
        });
    }
}

/// A proxy may have a replica that neither the store nor its node knows to be routed.
fn note_exposure(fleet: &mut Fleet, node_answers: &NodeAnswers) {
    for (node, answer) in answers(node_answers) {
        let is_edge = fleet.edges().any(|edge| edge.id == node);
        let backends = answer.render.iter().flat_map(|render| render.backends());
        let rendered = backends.flat_map(|(_, backend)| backend.servers.keys());
        let lingering = answer.report.proxy.iter().flat_map(|proxy| &proxy.lingering);
        for server in rendered.chain(lingering.map(|it| &it.at.server)) {
            let endpoint = Endpoint::of_server(server).filter(|_| !is_last_resort(server));
            let known = endpoint.and_then(|it| fleet.replica(it.replica));
            if let Some(old) = known.filter(|it| !it.exposed || (it.internal_only && is_edge)) {
                let phase = if old.phase == Phase::Starting { Phase::Routing } else { old.phase };
                let replica =
                    Replica { phase, exposed: true, internal_only: !is_edge, ..old.clone() };
                fleet.set_replica(replica);
            }
        }
    }
}

/// From what the proxies serve, so that the first render after the hold changes nothing.
fn phase_of(replica: &Replica, exposed: bool, node: NodeId, node_answers: &NodeAnswers) -> Phase {
    let (backend, name) = (backend_name(&replica.service), Endpoint::of(replica.id).server_name());
    let renders: Vec<_> = answers(node_answers).filter_map(|(_, it)| it.render.as_ref()).collect();
    let enabled = renders.iter().filter_map(|render| {
        Some(render.backend(backend.as_str())?.servers.get(name.as_str())?.enabled)
    });
    let is_ready =
        node_answers.get(&node).and_then(|answer| answer.as_ref().ok()).is_some_and(|it| {
            it.report.workloads.replica(replica.id).is_some_and(|it| it.state == RunState::Ready)
        });
    match enabled.max() {
        Some(true) => Phase::Serving,
        Some(false) => Phase::Benched,
        None if is_ready && (!exposed || renders.is_empty()) => Phase::Serving,
        None => Phase::Starting,
    }
}
