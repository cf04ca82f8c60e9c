//! The keys of the `[fleet]`, `[backup]`, `[group]` and `[proxy]` tables.

use serde_json::json;
use shared::base::digest::Digest;
use shared::base::proxy_text::map_entries;
use shared::base::text::joined;
use shared::spec::acme::AcmeSpec;
use shared::spec::backup::{BackupSpec, BackupTable};
use shared::spec::edge::{Certificate, OwnMap, ProxySpec};
use shared::spec::group::{GroupSpec, Reboot, Recycle, ScaleDown, Share};
use shared::spec::settings::{FleetSpec, RemovalLimits};

use super::keys::Keys;

pub fn of_fleet(spec: &FleetSpec) -> Keys {
    let FleetSpec { lost_after, removals: RemovalLimits { total, draining }, allow_from } = spec;
    let mut keys = Keys::default();
    keys.add("lost_after", lost_after);
    keys.add_each("allow_from", allow_from);
    keys.add("removals.total", total);
    keys.add("removals.draining", draining);
    keys
}

pub fn of_backup(table: &BackupTable) -> Keys {
    let mut keys = Keys::default();
    let Some(spec) = table.spec() else { return keys };
    let BackupSpec { repository, password, secrets, schedule, keep, trial } = &**spec;
    keys.add("repository", repository);
    keys.add("password", format_args!("secret {password}"));
    for (variable, secret) in secrets {
        keys.add(format!("secrets.{variable}"), format_args!("secret {secret}"));
    }
    keys.add("schedule", schedule);
    for (name, count) in keep.named() {
        keys.add_unless(&format!("keep.{name}"), count, 0);
    }
    keys.add_or_never("trial", *trial);
    keys
}

pub fn of_group(spec: &GroupSpec) -> Keys {
    let GroupSpec { min, max, removals, deadline, back_off, scale_down, recycle, reboot } = spec;
    let mut keys = Keys::default();
    keys.add("min", min);
    keys.add_some("max", *max);
    keys.add("removals", removals);
    keys.add("deadline", deadline);
    keys.add("back_off", back_off);
    if let Some(rule) = scale_down {
        add_scale_down(&mut keys, *rule);
    }
    add_recycle(&mut keys, recycle);
    add_reboot(&mut keys, reboot);
    keys
}

fn add_scale_down(keys: &mut Keys, rule: ScaleDown) {
    let ScaleDown { below, after, lost_after, headroom, cool_down, discount_global, recommend } =
        rule;
    keys.add("scale_down.below", below);
    keys.add("scale_down.after", after);
    keys.add_or_never("scale_down.lost_after", lost_after);
    keys.add_unless("scale_down.cool_down", cool_down, after);
    keys.add_unless("scale_down.headroom", headroom, Share(0));
    keys.add_unless("scale_down.discount_global", discount_global, false);
    keys.add_unless("scale_down.recommend", recommend, false);
}

fn add_recycle(keys: &mut Keys, rule: &Recycle) {
    let Recycle { older_than, jitter, outdated, surge, unavailable, window, grace, recommend } =
        rule;
    keys.add_some("recycle.older_than", *older_than);
    keys.add("recycle.jitter", jitter);
    keys.add("recycle.outdated", outdated);
    keys.add("recycle.surge", surge);
    keys.add("recycle.unavailable", unavailable);
    keys.add_some("recycle.window", window.as_ref());
    keys.add("recycle.grace", grace);
    keys.add("recycle.recommend", recommend);
}

fn add_reboot(keys: &mut Keys, rule: &Reboot) {
    let Reboot { command, when_required, stop_persistent, window } = rule;
    keys.add_unless("reboot.command", json!(command), json!([]));
    keys.add("reboot.when_required", when_required);
    keys.add("reboot.stop_persistent", stop_persistent);
    keys.add_some("reboot.window", window.as_ref());
}

pub fn of_proxy(spec: &ProxySpec) -> Keys {
    let ProxySpec {
        http,
        https,
        certificates,
        acme,
        trusted_proxies,
        proxy_protocol,
        redirect_port,
        ipv4_only,
        client_timeout,
        request_timeout,
        keep_alive_timeout,
        snippets,
        maps,
        ready_path,
        before_drain,
        after_return,
        drain_quiet,
        drain_deadline,
    } = spec;
    let (mut keys, default) = (Keys::default(), ProxySpec::default());
    keys.add("http", http);
    keys.add_some("https", *https);
    for certificate in certificates {
        add_certificate(&mut keys, certificate);
    }
    if let Some(acme) = acme {
        add_acme(&mut keys, acme);
    }
    keys.add_each("trusted_proxies", trusted_proxies);
    keys.add_unless("proxy_protocol", *proxy_protocol, false);
    keys.add_unless("ipv6", !ipv4_only, true);
    keys.add_some("redirect_port", *redirect_port);
    keys.add_unless("timeouts.client", *client_timeout, default.client_timeout);
    keys.add_unless("timeouts.request", *request_timeout, default.request_timeout);
    keys.add_unless("timeouts.keep_alive", *keep_alive_timeout, default.keep_alive_timeout);
    for (name, snippet) in snippets.named() {
        keys.add_snippet(&format!("snippets.{name}"), snippet);
    }
    for map in maps {
        add_map(&mut keys, map);
    }
    keys.add_some("ready_path", ready_path.as_ref());
    keys.add_unless("before_drain", json!(before_drain), json!([]));
    keys.add_unless("after_return", json!(after_return), json!([]));
    keys.add_unless("drain.quiet", *drain_quiet, default.drain_quiet);
    keys.add_unless("drain.deadline", *drain_deadline, default.drain_deadline);
    keys
}

fn add_certificate(keys: &mut Keys, certificate: &Certificate) {
    let Certificate { pem, names, key, expires_at } = certificate;
    let (names, kind) = (joined(names, ", "), json!(key));
    keys.add(
        format!("certificate {names} ({})", kind.as_str().unwrap_or_default()),
        format_args!("{} until {expires_at}", pem.digest.short()),
    );
}

fn add_acme(keys: &mut Keys, acme: &AcmeSpec) {
    let AcmeSpec { email, directory, ca, renew_before } = acme;
    keys.add("acme.directory", directory);
    keys.add_some("acme.email", email.as_ref());
    keys.add_some("acme.ca", ca.as_ref().map(|ca| Digest::of(ca.as_str()).short()));
    keys.add_some("acme.renew_before", *renew_before);
}

fn add_map(keys: &mut Keys, map: &OwnMap) {
    let OwnMap { file, text, ordered } = map;
    let order = if *ordered { "ordered" } else { "unordered" };
    keys.add(file.as_str(), format_args!("{} ({order})", Digest::of(text.as_str()).short()));
    for (key, value) in map_entries(text.as_str()) {
        keys.add(format!("{file} | {key}"), value);
    }
}
