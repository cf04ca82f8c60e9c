//! Definitions spelled out key by key, so that a plan can show what differs.

use std::collections::BTreeMap;

use serde_json::json;
use shared::api::plan::Edit;
use shared::api::upkeep::Reason;
use shared::base::digest::Digest;
use shared::base::proxy_text::map_entries;
use shared::base::text::joined;
use shared::spec::edge::ProxySpec;
use shared::spec::group::GroupSpec;
use shared::spec::secret::Piece;
use shared::spec::service::{Count, Probe, Role, ServiceSpec};
use shared::spec::settings::FleetSpec;
use shared::spec::template::Template;
use shared::spec::traffic::{Snippet, Traffic};
use shared::wire::node::NodeRole;
use state::fleet::Fleet;
use state::records::{Admission, Duty, Node, NodeUpkeep, Volume};

/// For one target. The digest of its new definition covers the rest.
const MAX_EDITS: usize = 200;

/// A value is empty where the key says it all, as for one route of several.
#[derive(Default)]
pub struct Keys(Vec<(String, String)>);

impl Keys {
    fn add(&mut self, key: impl Into<String>, value: impl ToString) {
        self.0.push((key.into(), value.to_string()));
    }

    /// A key that is at its default is left out, as it would be in the file.
    fn add_unless<T: PartialEq + ToString>(&mut self, key: &str, value: T, default: T) {
        if value != default {
            self.add(key, value);
        }
    }

    /// Line by line, so that a plan shows the lines that change. The digest tells of a reordering.
    fn add_snippet(&mut self, key: &str, snippet: &Snippet) {
        self.add(key, Digest::of(snippet.as_str()).short());
        for line in snippet.as_str().lines().map(str::trim).filter(|line| !line.is_empty()) {
            self.add(format!("{key} | {line}"), "");
        }
    }
}

pub fn between(before: Keys, after: Keys) -> Vec<Edit> {
    let mut before: BTreeMap<_, _> = before.0.into_iter().collect();
    let (mut edits, mut seen) = (Vec::new(), std::collections::BTreeSet::new());
    for (key, value) in after.0.into_iter().filter(|(key, _)| seen.insert(key.clone())) {
        let (from, to) = (before.remove(&key), Some(value));
        if from != to {
            edits.push(Edit { key, from, to });
        }
    }
    edits.extend(before.into_iter().map(|(key, from)| Edit { key, from: Some(from), to: None }));
    if edits.len() > MAX_EDITS {
        let more = edits.split_off(MAX_EDITS).len();
        edits.push(Edit { key: format!("and {more} more"), from: None, to: Some(String::new()) });
    }
    edits
}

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

fn text(template: &Template) -> String {
    serde_json::Value::from(template.to_string()).to_string()
}

pub fn words(command: &[Template]) -> String {
    format!("[{}]", joined(command.iter().map(text), ", "))
}

pub fn of_service(spec: &ServiceSpec, count: Count) -> Keys {
    let run = &spec.run;
    let mut keys = Keys::default();
    if !run.command.is_empty() {
        keys.add("command", words(&run.command));
    }
    if let Some(artifact) = run.artifact {
        keys.add("artifact", format_args!("{} ({})", artifact.digest.short(), artifact.size));
    }
    add_image_uses_and_files(&mut keys, spec);
    add_release(&mut keys, spec);
    if run.is_runnable() && spec.job.is_none() {
        keys.add("replicas", count);
    }
    if run.role == Role::Worker && spec.job.is_none() {
        keys.add("port", false);
    }
    if run.reserve.cpu.0 > 0 {
        keys.add("cpu", run.reserve.cpu);
    }
    if run.reserve.memory.0 > 0 {
        keys.add("memory", run.reserve.memory);
    }
    add_placement(&mut keys, spec);
    for (name, value) in &run.env {
        keys.add(format!("env.{name}"), text(value));
    }
    match &run.health.probe {
        Probe::Implicit => {}
        Probe::Command { command } => keys.add("health", words(command)),
        Probe::Http { path, host, status } => {
            keys.add("health", path);
            host.iter().for_each(|host| keys.add("health.host", host));
            keys.add("health.status", status);
        }
    }
    keys.add("health.interval", run.health.interval);
    keys.add("health.timeout", run.health.timeout);
    keys.add("health.min_uptime", run.health.min_uptime);
    if run.health.restart_after != shared::spec::service::default_restart_after() {
        keys.add(
            "health.restart_after",
            run.health.restart_after.map_or("false".into(), |time| time.to_string()),
        );
    }
    spec.routes.iter().for_each(|route| keys.add(format!("route {route}"), ""));
    if let Some(tls) = &run.tls {
        keys.add(
            "backend_tls",
            tls.ca.as_ref().map_or("not verified".into(), |ca| {
                format!("CA {}", Digest::of(ca.as_str()).short())
            }),
        );
        tls.name.iter().for_each(|name| keys.add("backend_tls.name", name));
    }
    if let Some(protocol) =
        run.http2.map(|it| it.to_string()).or(spec.traffic.protocol.map(|it| it.to_string()))
    {
        keys.add("protocol", protocol);
    }
    add_traffic(&mut keys, &spec.traffic);
    keys.add("drain", spec.drain);
    keys.add("stop_grace", run.stop_grace);
    if let Some(signal) = &run.stop_signal {
        keys.add("stop_signal", signal);
    }
    keys.add("update.surge", spec.update.surge);
    keys.add("update.unavailable", spec.update.unavailable);
    keys.add("update.deadline", spec.update.deadline);
    keys
}

fn add_image_uses_and_files(keys: &mut Keys, spec: &ServiceSpec) {
    let run = &spec.run;
    if let Some(container) = &run.container {
        keys.add("image", &container.image);
        container.image.login().iter().for_each(|login| keys.add("image.login", login));
        container
            .options
            .entrypoint
            .iter()
            .for_each(|command| keys.add("entrypoint", words(command)));
        container.port.iter().for_each(|port| keys.add("port", port));
        container.options.user.iter().for_each(|user| keys.add("user", user));
        keys.add_unless("init", container.options.init, false);
    }
    run.uses.iter().for_each(|used| keys.add(format!("uses {used}"), ""));
    spec.open_to.iter().for_each(|project| keys.add(format!("open_to {project}"), ""));
    for (at, content) in &run.files {
        keys.add(
            format!("files {at}"),
            match content {
                Piece::Text(text) => Digest::of(&**text).short(),
                Piece::Secret(name) => format!("secret {name}"),
            },
        );
    }
    for (name, version) in &run.secret_versions {
        keys.add(format!("secret {name}"), format_args!("version {version}"));
    }
}

fn add_release(keys: &mut Keys, spec: &ServiceSpec) {
    if let Some(hook) = &spec.before_deploy {
        keys.add("before_deploy", words(&hook.command));
        hook.each_slot.iter().for_each(|each| keys.add("before_deploy.each_slot", each));
        keys.add_unless(
            "before_deploy.timeout",
            hook.timeout,
            shared::spec::job::DEFAULT_TIME_LIMIT,
        );
    }
    if let Some(rule) = spec.update.canary {
        keys.add("update.canary.traffic", rule.traffic);
        keys.add("update.canary.replicas", rule.replicas);
        keys.add("update.canary.max_errors", rule.max_errors);
        keys.add("update.canary.min_requests", rule.min_requests);
        rule.promote_after.iter().for_each(|time| keys.add("update.canary.promote_after", time));
    }
    if let Some(rule) = spec.autoscale {
        keys.add("replicas.min", rule.min);
        keys.add("replicas.max", rule.max);
        rule.cpu.iter().for_each(|cpu| keys.add("replicas.cpu", cpu));
        rule.in_flight.iter().for_each(|count| keys.add("replicas.in_flight", count));
        keys.add("replicas.up_after", rule.up_after);
        keys.add("replicas.down_after", rule.down_after);
    }
    if let Some(job) = &spec.job {
        keys.add(
            "schedule",
            job.schedule.as_ref().map_or("only by `tidewall run`".into(), ToString::to_string),
        );
        keys.add("overlap", job.overlap);
        keys.add("timeout", job.timeout);
        keys.add("catch_up", job.catch_up);
        keys.add("keep", job.kept_runs);
    }
}

fn add_placement(keys: &mut Keys, spec: &ServiceSpec) {
    let (rule, run) = (&spec.placement, &spec.run);
    run.limits.cpu.iter().for_each(|cpu| keys.add("limits.cpu", cpu));
    run.limits.memory.iter().for_each(|memory| keys.add("limits.memory", memory));
    run.limits.pids.iter().for_each(|pids| keys.add("limits.pids", pids));
    rule.labels.iter().for_each(|(key, value)| keys.add(format!("placement.labels.{key}"), value));
    rule.nodes.iter().for_each(|node| keys.add(format!("placement.nodes {node}"), ""));
    rule.spread.iter().for_each(|label| keys.add("placement.spread", label));
    keys.add_unless("persistent", run.persistent, false);
    keys.add_unless("separate_data", spec.separate_data, false);
    spec.scratch.iter().for_each(|at| keys.add(format!("scratch {at}"), ""));
    for (name, mount) in &run.volumes {
        let host = mount.host_path.as_ref().map(|path| format!(" (the host's {path})"));
        keys.add(
            format!("volumes.{name}"),
            format_args!("{}{}", mount.at, host.unwrap_or_default()),
        );
    }
}

pub fn of_node(node: &Node) -> Keys {
    let mut keys = Keys::default();
    keys.add(
        "state",
        match node.admission {
            Admission::Open => "open to new replicas",
            Admission::Cordoned | Admission::PersistentStopped => "cordoned",
            Admission::Emptied => "cordoned and drained",
        },
    );
    node.grant.labels.iter().for_each(|(key, value)| keys.add(format!("label {key}"), value));
    keys
}

pub fn of_volume(fleet: &Fleet, volume: &Volume) -> Keys {
    let (mut keys, node) = (Keys::default(), fleet.node_name(volume.node));
    let what = match &volume.host_path {
        _ if fleet.node(volume.node).is_none() => {
            format!("its tie to {node}, which has been removed")
        }
        Some(path) => format!("its tie to {node}; the data in {path} stays"),
        None if let Some(old) = fleet.twin_of(volume) => {
            format!("its name; the data stays as {}", old.id)
        }
        None => format!("its data on {node}, for good"),
    };
    keys.add(what, "");
    keys
}

pub fn of_fleet(spec: &FleetSpec) -> Keys {
    let mut keys = Keys::default();
    keys.add("lost_after", spec.lost_after);
    spec.allow_from.iter().for_each(|network| keys.add(format!("allow_from {network}"), ""));
    keys.add("removals.total", spec.removals.total);
    keys.add("removals.draining", spec.removals.draining);
    keys
}

pub fn of_group(spec: &GroupSpec) -> Keys {
    let (mut keys, recycle, reboot) = (Keys::default(), &spec.recycle, &spec.reboot);
    keys.add("min", spec.min);
    spec.max.iter().for_each(|max| keys.add("max", max));
    keys.add("removals", spec.removals);
    keys.add("deadline", spec.deadline);
    keys.add("back_off", spec.back_off);
    if let Some(rule) = spec.scale_down {
        keys.add("scale_down.below", rule.below);
        keys.add("scale_down.after", rule.after);
        keys.add(
            "scale_down.lost_after",
            rule.lost_after.map_or("false".into(), |time| time.to_string()),
        );
        keys.add_unless("scale_down.cool_down", rule.cool_down, rule.after);
        keys.add_unless("scale_down.headroom", rule.headroom, Default::default());
        keys.add_unless("scale_down.discount_global", rule.discount_global, false);
        keys.add_unless("scale_down.recommend", rule.recommend, false);
    }
    recycle.older_than.iter().for_each(|age| keys.add("recycle.older_than", age));
    keys.add("recycle.jitter", recycle.jitter);
    keys.add("recycle.outdated", recycle.outdated);
    keys.add("recycle.surge", recycle.surge);
    keys.add("recycle.unavailable", recycle.unavailable);
    recycle.window.iter().for_each(|window| keys.add("recycle.window", window));
    keys.add("recycle.grace", recycle.grace);
    keys.add("recycle.recommend", recycle.recommend);
    keys.add_unless("reboot.command", json!(reboot.command), json!([]));
    keys.add("reboot.when_required", reboot.when_required);
    keys.add("reboot.stop_persistent", reboot.stop_persistent);
    reboot.window.iter().for_each(|window| keys.add("reboot.window", window));
    keys
}

pub fn of_protection(protected: bool) -> Keys {
    let mut keys = Keys::default();
    keys.add("protected", protected);
    keys
}

/// The steps of a recycle or a reboot.
pub fn of_request(fleet: &Fleet, upkeep: &NodeUpkeep) -> Keys {
    let (mut keys, spec) = (Keys::default(), fleet.group_spec(&upkeep.group));
    let is_reboot = upkeep.request.is_some_and(|request| request.reason == Reason::Reboot);
    if !is_reboot {
        keys.add(
            format!(
                "have its provider replace it (surge {}, unavailable {})",
                spec.recycle.surge, spec.recycle.unavailable
            ),
            "",
        );
    }
    if fleet.node(upkeep.node).is_some_and(|node| node.has_role(NodeRole::Edge)) {
        keys.add("take its proxy out of service", "");
    }
    keys.add("drain it, by a plan that is made when its turn comes", "");
    if !is_reboot {
        let id = upkeep.instance.as_ref().map(|id| format!(", {id}")).unwrap_or_default();
        keys.add(format!("terminate its instance{id}"), "");
        return keys;
    }
    if !spec.reboot.command.is_empty() {
        keys.add(format!("run {}", json!(spec.reboot.command)), "");
    }
    keys.add("reboot it, wait until it is healthy, and put it back in service", "");
    keys
}

pub fn of_proxy(spec: &ProxySpec) -> Keys {
    let mut keys = Keys::default();
    let default = ProxySpec::default();
    keys.add("http", spec.http);
    spec.https.iter().for_each(|https| keys.add("https", https));
    for certificate in &spec.certificates {
        let (names, kind) = (joined(&certificate.names, ", "), json!(certificate.key));
        keys.add(
            format!("certificate {names} ({})", kind.as_str().unwrap_or_default()),
            format_args!("{} until {}", certificate.pem.digest.short(), certificate.expires_at),
        );
    }
    if let Some(acme) = &spec.acme {
        keys.add("acme.directory", &acme.directory);
        acme.email.iter().for_each(|email| keys.add("acme.email", email));
        acme.ca.iter().for_each(|ca| keys.add("acme.ca", Digest::of(ca.as_str()).short()));
        acme.renew_before.iter().for_each(|time| keys.add("acme.renew_before", time));
    }
    spec.trusted_proxies
        .iter()
        .for_each(|network| keys.add(format!("trusted_proxies {network}"), ""));
    keys.add_unless("proxy_protocol", spec.proxy_protocol, false);
    keys.add_unless("ipv6", !spec.ipv4_only, true);
    if let Some(port) = spec.redirect_port {
        keys.add("redirect_port", port);
    }
    keys.add_unless("timeouts.client", spec.client_timeout, default.client_timeout);
    keys.add_unless("timeouts.request", spec.request_timeout, default.request_timeout);
    keys.add_unless("timeouts.keep_alive", spec.keep_alive_timeout, default.keep_alive_timeout);
    spec.snippets
        .named()
        .for_each(|(name, snippet)| keys.add_snippet(&format!("snippets.{name}"), snippet));
    for own in &spec.maps {
        let order = if own.ordered { "ordered" } else { "unordered" };
        keys.add(
            own.file.as_str(),
            format_args!("{} ({order})", Digest::of(own.text.as_str()).short()),
        );
        map_entries(own.text.as_str())
            .for_each(|(key, value)| keys.add(format!("{} | {key}", own.file), value));
    }
    spec.ready_path.iter().for_each(|path| keys.add("ready_path", path));
    keys.add_unless("before_drain", json!(spec.before_drain), json!([]));
    keys.add_unless("after_return", json!(spec.after_return), json!([]));
    keys.add_unless("drain.quiet", spec.drain_quiet, default.drain_quiet);
    keys.add_unless("drain.deadline", spec.drain_deadline, default.drain_deadline);
    keys
}

fn add_traffic(keys: &mut Keys, traffic: &Traffic) {
    let (tuning, default) = (traffic.tuning, Traffic::default());
    for external in &traffic.externals {
        keys.add(
            format!("external {}", external.address),
            format_args!("weight {}", external.weight),
        );
    }
    keys.add_unless("sticky", traffic.sticky, false);
    keys.add_unless("weight", traffic.weight, default.weight);
    keys.add_unless("balance", tuning.balance, default.tuning.balance);
    keys.add_unless("timeouts.connect", tuning.connect_timeout, default.tuning.connect_timeout);
    keys.add_unless("timeouts.response", tuning.response_timeout, default.tuning.response_timeout);
    keys.add_unless("timeouts.tunnel", tuning.tunnel_timeout, default.tuning.tunnel_timeout);
    keys.add_unless("retries", tuning.retry_count, default.tuning.retry_count);
    traffic.snippet.iter().for_each(|snippet| keys.add_snippet("snippet", snippet));
}

/// The steps that give an edge its `duty`.
pub fn of_duty(spec: &ProxySpec, duty: Duty) -> Keys {
    let mut keys = Keys::default();
    let (state, status, hook) = match duty {
        Duty::InService => ("in service", 200, &spec.after_return),
        Duty::OutOfService => ("out of service", 503, &spec.before_drain),
    };
    keys.add("state", state);
    spec.ready_path.iter().for_each(|path| keys.add(format!("answer {status} on {path}"), ""));
    if !hook.is_empty() {
        keys.add(format!("run {}", json!(hook)), "");
    }
    if duty == Duty::OutOfService {
        keys.add(format!("wait until it has had no request for {}", spec.drain_quiet), "");
    }
    keys
}
