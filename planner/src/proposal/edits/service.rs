//! The keys of a service or a job.

use std::collections::BTreeMap;

use shared::api::plan::Edit;
use shared::base::digest::Digest;
use shared::base::ids::VolumeName;
use shared::base::units::{Cpu, Resources, Size};
use shared::spec::backup::{BackupRule, Copies, DEFAULT_FREEZE, DEFAULT_REFRESH, StandbyRule};
use shared::spec::container::Container;
use shared::spec::job::{BeforeDeploy, DEFAULT_TIME_LIMIT, JobSpec};
use shared::spec::placement::Placement;
use shared::spec::release::{Autoscale, Canary};
use shared::spec::secret::{FileKind, Piece, ShippedFile};
use shared::spec::service::{
    Artifact, Count, Health, Limits, Probe, Role, RunSpec, ServiceSpec, UpdatePolicy,
    default_queue, default_restart_after,
};
use shared::spec::template::quoted_words;
use shared::spec::traffic::{BackendTls, External, Http2, Traffic, Tuning};
use shared::spec::volume::Borrowed;
use shared::spec::volume::{Mount, MountPath};

use super::keys::Keys;

/// A variable that is hidden now may have had the same value in clear.
pub fn hide_earlier_values(edits: &mut [Edit], new: &ServiceSpec) {
    for edit in edits {
        let value = edit.key.strip_prefix("env.").and_then(|name| new.run.env.get(name));
        if let (Some(from), Some(value)) = (&mut edit.from, value)
            && value.is_hidden()
            && !from.contains("${")
        {
            *from = "(hidden)".into();
        }
    }
}

/// For a new service, the tuning keys would bury what it is.
pub fn is_notable(edit: &Edit) -> bool {
    let tuning = ["health.", "update.", "drain", "stop_grace"];
    !tuning.iter().any(|prefix| edit.key.starts_with(prefix))
}

/// In the order in which a plan prints them.
pub fn of_service(spec: &ServiceSpec, count: Count) -> Keys {
    let ServiceSpec {
        name: _,          // It is the change's target.
        count: _,         // A service may have been scaled since, so the caller gives it.
        architectures: _, // They follow from the image.
        run,
        routes,
        traffic,
        drain,
        queue,
        restart_with,
        copies,
        update,
        placement,
        before_deploy,
        autoscale,
        job,
        separate_data,
        scratch,
        open_to,
        aliases,
    } = spec;
    let RunSpec {
        command,
        artifact,
        env,
        role,
        health,
        reserve,
        stop_grace,
        stop_signal,
        http2,
        tls,
        limits,
        volumes,
        persistent,
        container,
        uses,
        files,
        secret_versions,
        mounts,
        ports,
        cluster,
        borrowed,
    } = &**run;
    let UpdatePolicy { surge, unavailable, deadline, canary } = update;

    let mut keys = Keys::default();
    if !command.is_empty() {
        keys.add("command", quoted_words(command));
    }
    if let Some(Artifact { digest, size }) = artifact {
        let layers = container.iter().flat_map(|it| it.image.layers());
        let size = layers.fold(*size, |sum, layer| Size(sum.0.saturating_add(layer.size.0)));
        keys.add("artifact", format_args!("{} ({size})", digest.short()));
    }
    for (key, value) in container.iter().flat_map(Container::printed_keys) {
        keys.add(key, value);
    }
    keys.add_each("uses", uses);
    keys.add_each("open_to", open_to);
    keys.add_each("aliases", aliases);
    for port in &ports.0 {
        keys.add(format!("ports.{}", port.name), port);
    }
    keys.add_some("main port", ports.further().next().and(ports.main()).map(|it| &it.name));
    keys.add_unless("cluster", *cluster, false);
    add_files(&mut keys, files);
    for (name, version) in secret_versions {
        keys.add(format!("secret {name}"), format_args!("version {version}"));
    }
    add_before_deploy(&mut keys, before_deploy.as_ref());
    add_canary(&mut keys, *canary);
    add_autoscale(&mut keys, *autoscale);
    if let Some(job) = job {
        add_job(&mut keys, job);
    } else {
        keys.add_some("replicas", run.is_runnable().then_some(count));
        match role {
            Role::Server => {}
            Role::Worker => keys.add("port", false),
        }
    }
    add_resources(&mut keys, *reserve, *limits);
    add_placement(&mut keys, placement);
    keys.add_unless("persistent", *persistent, false);
    keys.add_unless("separate_data", *separate_data, false);
    keys.add_each("scratch", scratch);
    for (at, mount) in mounts {
        keys.add(format!("mounts {at}"), mount);
    }
    add_volumes(&mut keys, volumes, borrowed);
    add_copies(&mut keys, copies);
    for (name, value) in env {
        keys.add(format!("env.{name}"), value.quoted());
    }
    add_health(&mut keys, health);
    keys.add_each("route", routes);
    add_backend_tls(&mut keys, tls.as_ref());
    add_traffic(&mut keys, traffic, *http2);
    keys.add("drain", drain);
    if *queue != default_queue() {
        keys.add_or_never("queue", *queue);
    }
    keys.add_each("restart_with", restart_with);
    keys.add("stop_grace", stop_grace);
    keys.add_some("stop_signal", stop_signal.as_ref());
    keys.add("update.surge", surge);
    keys.add("update.unavailable", unavailable);
    keys.add("update.deadline", deadline);
    keys
}

fn add_files(keys: &mut Keys, files: &BTreeMap<MountPath, Piece>) {
    for (at, content) in files {
        let content = match content {
            Piece::Text(text) => Digest::of(&**text).short(),
            Piece::Secret(name) => format!("secret {name}"),
            Piece::Shipped(ShippedFile { archive, kind, writable }) => {
                let folder = if *kind == FileKind::Folder { "folder, " } else { "" };
                let writable = if *writable { ", writable" } else { "" };
                format!("{} ({folder}{}{writable})", archive.digest.short(), archive.size)
            }
        };
        keys.add(format!("files {at}"), content);
    }
}

fn add_before_deploy(keys: &mut Keys, hook: Option<&BeforeDeploy>) {
    let Some(BeforeDeploy { command, each_slot, timeout }) = hook else { return };
    keys.add("before_deploy", quoted_words(command));
    keys.add_some("before_deploy.each_slot", *each_slot);
    keys.add_unless("before_deploy.timeout", *timeout, DEFAULT_TIME_LIMIT);
}

fn add_canary(keys: &mut Keys, rule: Option<Canary>) {
    let Some(Canary { traffic, replicas, max_errors, min_requests, promote_after }) = rule else {
        return;
    };
    keys.add("update.canary.traffic", traffic);
    keys.add("update.canary.replicas", replicas);
    keys.add("update.canary.max_errors", max_errors);
    keys.add("update.canary.min_requests", min_requests);
    keys.add_some("update.canary.promote_after", promote_after);
}

fn add_autoscale(keys: &mut Keys, rule: Option<Autoscale>) {
    let Some(Autoscale { min, max, cpu, in_flight, up_after, down_after }) = rule else { return };
    keys.add("replicas.min", min);
    keys.add("replicas.max", max);
    keys.add_some("replicas.cpu", cpu);
    keys.add_some("replicas.in_flight", in_flight);
    keys.add("replicas.up_after", up_after);
    keys.add("replicas.down_after", down_after);
}

fn add_job(keys: &mut Keys, job: &JobSpec) {
    let JobSpec { schedule, overlap, timeout, catch_up, kept_runs } = job;
    keys.add(
        "schedule",
        schedule.as_ref().map_or("only by `tidewall run`".into(), ToString::to_string),
    );
    keys.add("overlap", overlap);
    keys.add("timeout", timeout);
    keys.add("catch_up", catch_up);
    keys.add("keep", kept_runs);
}

fn add_resources(keys: &mut Keys, reserve: Resources, limits: Limits) {
    let Resources { cpu, memory } = reserve;
    keys.add_unless("cpu", cpu, Cpu(0));
    keys.add_unless("memory", memory, Size(0));
    let Limits { cpu, memory, pids } = limits;
    keys.add_some("limits.cpu", cpu);
    keys.add_some("limits.memory", memory);
    keys.add_some("limits.pids", pids);
}

fn add_placement(keys: &mut Keys, placement: &Placement) {
    let Placement { labels, nodes, spread } = placement;
    for (key, value) in labels {
        keys.add(format!("placement.labels.{key}"), value);
    }
    keys.add_each("placement.nodes", nodes);
    keys.add_some("placement.spread", spread.as_ref());
}

fn add_volumes(
    keys: &mut Keys,
    own: &BTreeMap<VolumeName, Mount>,
    borrowed: &BTreeMap<VolumeName, Borrowed>,
) {
    let mode = |read_only: &bool, from_image: &bool| {
        let notes = [(*read_only, ", read-only"), (*from_image, ", first filled from the image")];
        notes.into_iter().filter(|(is_set, _)| *is_set).map(|(_, note)| note).collect::<String>()
    };
    for (name, Mount { at, host_path, read_only, from_image }) in own {
        let host =
            host_path.as_ref().map(|path| format!(" (the host's {path})")).unwrap_or_default();
        keys.add(
            format!("volumes.{name}"),
            format_args!("{at}{host}{}", mode(read_only, from_image)),
        );
    }
    for (name, Borrowed { at, from, read_only, from_image }) in borrowed {
        keys.add(
            format!("volumes.{name}"),
            format_args!("{at} (from {from}){}", mode(read_only, from_image)),
        );
    }
}

fn add_copies(keys: &mut Keys, Copies { standby, backup, max_freeze }: &Copies) {
    if let Some(StandbyRule { count, every }) = *standby {
        keys.add("standby", count);
        keys.add_unless("standby.every", every, DEFAULT_REFRESH);
    }
    match backup {
        Some(BackupRule { schedule, command }) => {
            keys.add_some("backup.schedule", schedule.as_ref());
            keys.add_some("backup.command", (!command.is_empty()).then(|| quoted_words(command)));
        }
        None => keys.add("backup", false),
    }
    keys.add_unless("max_freeze", *max_freeze, DEFAULT_FREEZE);
}

fn add_health(keys: &mut Keys, health: &Health) {
    let Health { probe, interval, timeout, min_uptime, restart_after } = health;
    match probe {
        Probe::Implicit => {}
        Probe::Image => keys.add("health", "the image's own"),
        Probe::Command { command } => keys.add("health", quoted_words(command)),
        Probe::Http { path, host, status } => {
            keys.add("health", path);
            keys.add_some("health.host", host.as_ref());
            keys.add("health.status", status);
        }
    }
    keys.add("health.interval", interval);
    keys.add("health.timeout", timeout);
    keys.add("health.min_uptime", min_uptime);
    if *restart_after != default_restart_after() {
        keys.add_or_never("health.restart_after", *restart_after);
    }
}

fn add_backend_tls(keys: &mut Keys, tls: Option<&BackendTls>) {
    let Some(BackendTls { ca, name }) = tls else { return };
    match ca {
        Some(ca) => keys.add("backend_tls", format_args!("CA {}", Digest::of(ca.as_str()).short())),
        None => keys.add("backend_tls", "not verified"),
    }
    keys.add_some("backend_tls.name", name.as_ref());
}

fn add_traffic(keys: &mut Keys, traffic: &Traffic, http2: Option<Http2>) {
    let Traffic { tuning, weight, snippet, externals, protocol, sticky } = traffic;
    let Tuning { balance, connect_timeout, response_timeout, tunnel_timeout, retry_count } =
        *tuning;
    let default = Traffic::default();
    // One key of the file sets both.
    match http2 {
        Some(http2) => keys.add("protocol", http2),
        None => keys.add_some("protocol", *protocol),
    }
    for External { address, weight } in externals {
        keys.add(format!("external {address}"), format_args!("weight {weight}"));
    }
    keys.add_unless("sticky", *sticky, false);
    keys.add_unless("weight", *weight, default.weight);
    keys.add_unless("balance", balance, default.tuning.balance);
    keys.add_unless("timeouts.connect", connect_timeout, default.tuning.connect_timeout);
    keys.add_unless("timeouts.response", response_timeout, default.tuning.response_timeout);
    keys.add_unless("timeouts.tunnel", tunnel_timeout, default.tuning.tunnel_timeout);
    keys.add_unless("retries", retry_count, default.tuning.retry_count);
    if let Some(snippet) = snippet {
        keys.add_snippet("snippet", snippet);
    }
}
