//! Every rule of the diff, as a table: what a proxy has, what it should have, and the decision.

use std::sync::Arc;

use planner::proposal::offline;
use planner::proxy::diff::{Baseline, Decision, diff};
use planner::proxy::render::{Contribution, Renderer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shared::base::digest::Digest;
use shared::base::text::{Invalid, joined};
use shared::base::units::Size;
use shared::fleet_file::{self, Attachments, FleetFile};
use shared::haproxy::decision::Verdict;
use shared::haproxy::op::{Capabilities, Op};
use shared::haproxy::render::{File, Render, shard_of, shard_stem};
use shared::spec::edge::{Certificate, KeyKind};
use shared::spec::service::Artifact;
use shared::spec::traffic::CaBundle;

/// Each file is made up from its name. A certificate's is `NAME,NAME#VERSION`.
struct MadeUp;

impl Attachments for MadeUp {
    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        Ok(Artifact {
            digest: Digest::of(path),
            size: Size(if path.ends_with("big") { 20_000 } else { 2000 }),
        })
    }

    fn certificate(&mut self, chain: &str, _key: Option<&str>) -> Result<Certificate, Invalid> {
        let names = chain
            .split('#')
            .next()
            .unwrap()
            .split(',')
            .map(str::parse)
            .collect::<Result<_, _>>()?;
        Ok(Certificate {
            pem: self.artifact(chain)?,
            names,
            key: KeyKind::Rsa,
            expires_at: Default::default(),
        })
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        format!("-----BEGIN CERTIFICATE-----\n{path}\n-----END CERTIFICATE-----\n").parse()
    }

    fn file(&mut self, path: &str, _limit: Size) -> Result<Vec<u8>, Invalid> {
        Ok(path.replace(',', "\n").into())
    }
}

fn file(text: &str) -> FleetFile {
    fleet_file::read("test", text.replace("; ", "\n").as_bytes(), &Default::default(), &mut MadeUp)
        .unwrap()
}

fn sides(old: &str, new: &str, version: &str) -> (Baseline, Arc<Render>) {
    offline(&file(old), &file(new), Capabilities::of(version.parse().unwrap()))
}

fn decide(old: &str, new: &str, version: &str) -> Decision {
    let (baseline, next) = sides(old, new, version);
    diff(&next, &baseline)
}

/// The verdict, the kinds of its ops in order, and after a bar the codes of its reasons.
fn summary(decision: &Decision) -> String {
    let mut codes: Vec<_> = decision
        .reload_decision
        .reasons
        .iter()
        .map(|reason| format!("{:?}", reason.code))
        .collect();
    codes.dedup();
    let kinds = decision.ops.iter().map(|op| op.kind().to_owned());
    let bar = (!codes.is_empty()).then(|| "|".to_owned());
    joined(
        [decision.reload_decision.verdict.to_string()]
            .into_iter()
            .chain(kinds)
            .chain(bar)
            .chain(codes),
        " ",
    )
}

fn in_place(decision: &Decision) -> String {
    joined(decision.in_place.iter().flat_map(|in_place| &in_place.ops).map(|op| op.kind()), " ")
}

fn service(name: &str, more: &str) -> String {
    let route =
        if more.contains("route") { String::new() } else { format!("route = '{name}.test'; ") };
    format!("[service.{name}]; command = ['x']; {route}{more}; ")
}

fn web(more: &str) -> String {
    service("web", more)
}

#[track_caller]
fn check(rows: &[(String, String, &str, &str)]) {
    for (old, new, version, expected) in rows {
        assert_eq!(summary(&decide(old, new, version)), *expected, "on {version}: {old} → {new}");
    }
}

#[test]
fn servers() {
    let external = |list: &str| format!("[service.old]; route = 'old.test'; external = [{list}]");
    check(&[
        (web(""), web(""), "2.6", "file_only"),
        (web(""), web("drain = '5s'"), "2.6", "file_only"),
        (web(""), web("replicas = 2"), "2.6", "runtime server_add"),
        (web("replicas = 2"), web(""), "2.6", "runtime server_del"),
        (web(""), web("env.V = 2"), "2.6", "runtime server_add server_del"),
        (web(""), web("weight = 5"), "2.6", "runtime server_set_weight"),
        (
            web("health = '/a'"),
            web("health = '/b'"),
            "2.6",
            "runtime map_set server_add server_add server_del server_del",
        ),
        (
            external("'10.0.0.1:80'"),
            external("'10.0.0.2:80'"),
            "2.6",
            "runtime server_add server_del",
        ),
        (web(""), web("backend_tls.ca = 'one'"), "2.6", "runtime ca_new server_add server_del"),
        (
            web("backend_tls.ca = 'one'"),
            web("backend_tls.ca = 'two'"),
            "2.6",
            "runtime ca_new server_add server_del | FileRemoved",
        ),
    ]);
}

#[test]
fn backends() {
    let (one, two) = (web(""), web("") + &service("api", ""));
    let with_api = |more: &str| web("") + &service("api", more);
    let naming = "[proxy]; snippets.frontend = 'use_backend svc.api if TRUE'; ";
    check(&[
        (one.clone(), two.clone(), "3.4", "runtime backend_add server_add backend_publish map_add"),
        (one.clone(), two.clone(), "3.2", "reload | BackendAdded"),
        (two.clone(), one.clone(), "3.4", "runtime map_del server_del backend_del"),
        (two.clone(), one.clone(), "3.2", "reload | BackendRemoved"),
        (
            one.clone(),
            service("store", "route = 'web.test'"),
            "3.4",
            "runtime backend_add server_add backend_publish map_set server_del backend_del",
        ),
        (
            one.clone(),
            with_api("balance = 'leastconn'; health = '/'"),
            "3.4",
            "runtime backend_add map_add server_add server_add backend_publish map_add",
        ),
        (one.clone(), with_api("retries = 1"), "3.4", "reload | ProfileAdded"),
        (
            with_api("retries = 1"),
            one.clone(),
            "3.4",
            "runtime map_del server_del backend_del | ProfileRemoved",
        ),
        (one.clone(), web("balance = 'roundrobin'"), "3.4", "reload | BackendChanged"),
        (one.clone(), web("health = '/'"), "3.4", "reload | BackendChanged"),
        (one.clone(), with_api("snippet = 'fullconn 9'"), "3.4", "reload | BackendHasSnippet"),
        (with_api("snippet = 'fullconn 9'"), one.clone(), "3.4", "reload | BackendHasSnippet"),
        (
            web("snippet = 'fullconn 9'"),
            web("snippet = 'fullconn 8'"),
            "3.4",
            "reload | BackendChanged",
        ),
        (format!("{naming}{two}"), format!("{naming}{one}"), "3.4", "reload | NamedBySnippet"),
        (one.clone(), with_api("route.tcp = 5432"), "3.4", "reload | SectionChanged ProfileAdded"),
    ]);
    for (snippet, expected) in [
        ("fullconn 9", "runtime server_add"),
        ("balance hdr(x)\\nhash-type consistent", "runtime server_add"),
        ("balance hdr(x)", "reload | ServersFixed"),
        ("balance static-rr", "reload | ServersFixed"),
        ("default-server maxconn 5", "reload | ServersFixed"),
    ] {
        let sized = |count| web(&format!("snippet = \"{snippet}\"; replicas = {count}"));
        check(&[(sized(1), sized(2), "3.4", expected)]);
    }
}

#[test]
fn routes_and_sections() {
    let proxy = |keys: &str| format!("[proxy]; {keys}");
    check(&[
        (web(""), web("route = 'new.test'"), "2.6", "runtime map_add map_del"),
        (web(""), web("route = { host = 'web.test', tls = true }"), "2.6", "runtime map_set"),
        (proxy(""), proxy("trusted_proxies = '10.0.0.0/8'"), "2.6", "runtime map_add"),
        (proxy(""), proxy("before_drain = ['x']"), "2.6", "file_only"),
        (proxy(""), proxy("http = 81"), "3.4", "reload | SectionChanged"),
        (proxy(""), proxy("snippets.global = 'maxconn 9'"), "3.4", "reload | SectionChanged"),
        (
            proxy(""),
            proxy("snippets.defaults = 'retries 9'"),
            "3.4",
            "reload | SectionChanged ProfileChanged",
        ),
    ]);
}

#[test]
fn maps() {
    let own = |reader: &str, ordered: bool, entries: &str| {
        format!(
            "[proxy]; snippets.frontend = '{reader}'; maps.m = {{ file = '{entries}', ordered = {ordered} }}"
        )
    };
    let read = "http-request deny if { path,map_reg(current/m.map) -m found }";
    let many = joined((0..300).map(|n| format!("k{n} v")), ",");
    let long = |middle: &str| format!("{many},{middle}{}", many.replace('k', "z"));
    for (ordered, old, new, expected) in [
        (false, "a 1,c 3", "a 1,b 2,c 3", "runtime map_add"),
        (false, "a 1,b 2", "b 2,a 1", "file_only"),
        (false, "a 1,b 2", "a 9", "runtime map_set map_del"),
        (false, "a 1", "a read only", "runtime map_replace"),
        (false, "a 1", "a 1,b;c 2", "runtime map_replace"),
        (false, "a 1", &many, "runtime map_replace"),
        (false, &long(""), &long("b 2,"), "runtime map_add"),
        (true, "a 1,c 3", "a 1,c 3,b 2", "runtime map_add"),
        (true, "a 1,c 3", "a 1,b 2,c 3", "runtime map_replace"),
        (true, &long(""), &long("b 2,"), "runtime map_replace"),
        (true, &long("b 2,"), &long(""), "runtime map_del"),
        (true, "a 1,b 2", "b 2,a 1", "runtime map_replace"),
    ] {
        check(&[(own(read, ordered, old), own(read, ordered, new), "2.6", expected)]);
    }
    let as_acl = "acl listed path -f current/m.map";
    check(&[
        (own("", true, "a 1"), own("", true, "a 2"), "2.6", "file_only | FileNotLoaded"),
        (own(as_acl, true, "a 1"), own(as_acl, true, "b 1"), "2.6", "reload | NamedBySnippet"),
        (
            own("", true, "a 1"),
            "[proxy]; snippets.frontend = ''".into(),
            "2.6",
            "file_only | FileRemoved",
        ),
        (
            own(read, true, "a 1"),
            format!("[proxy]; snippets.frontend = '{read}'"),
            "2.6",
            "reload | NamedBySnippet",
        ),
    ]);
}

#[test]
fn certificates() {
    let serving = |list: &str| format!("[proxy]; https = 443; certificates = [{list}]");
    check(&[
        (serving("'a.test#1'"), serving("'a.test#2'"), "2.6", "runtime cert_set"),
        (serving(""), serving("'a.test'"), "2.6", "runtime cert_new crtlist_add"),
        (serving("'a.test'"), serving("'b.test', 'a.test'"), "2.6", "runtime cert_new crtlist_add"),
        (serving("'a.test', 'b.test'"), serving("'b.test', 'a.test'"), "2.6", "file_only"),
        (serving("'a.test'"), serving(""), "2.6", "runtime crtlist_del cert_del"),
        (
            serving("'a.test'"),
            serving("'a.test,b.test'"),
            "2.6",
            "runtime cert_new crtlist_add crtlist_del cert_del",
        ),
        (serving("'a.test#1'"), serving("'a.test#big'"), "3.2", "reload | FileTooLarge"),
        (serving("'a.test#1'"), serving("'a.test#big'"), "3.4", "runtime cert_set"),
        ("[proxy]".into(), serving("'a.test'"), "3.4", "reload | SectionChanged"),
        // A route goes live only after its certificate, and leaves before it.
        (
            serving("'a.test'") + "; " + &web("route = 'a.test'"),
            serving("'b.test'") + "; " + &web("route = 'b.test'"),
            "2.6",
            "runtime cert_new crtlist_add map_add map_del crtlist_del cert_del",
        ),
    ]);
}

/// The render with one file's text changed, and its structure read again.
fn edited(render: &Render, name: &str, edit: impl Fn(&str) -> String) -> Render {
    let mut files = render.files().clone();
    let text = edit(files[name].text());
    assert_ne!(text, **files[name].text());
    files.insert(name.parse().unwrap(), File::new(text));
    Render::from_files(files, None).unwrap()
}

#[test]
fn renders_that_no_fleet_file_leads_to() {
    let text = format!("[proxy]; certificates = 'a.test'; {}", web("backend_tls.ca = 'one'"));
    let (baseline, render) = sides(&text, &text, "3.4");
    let stem = shard_stem(shard_of("svc.web"));
    let (record, config) = (format!("{stem}.json"), format!("{stem}.cfg"));
    let ca = render.files().keys().find(|name| name.as_str().ends_with(".ca")).unwrap().to_string();
    let server = render.backend("svc.web").unwrap().servers.keys().next().unwrap().to_string();
    let replace =
        |name: &str, from: &str, to: &str| edited(&render, name, |text| text.replace(from, to));
    let disabled = replace(&record, "\"enabled\":true", "\"enabled\":false");
    for (next, expected) in [
        (&disabled, "runtime server_disable"),
        (&replace(&record, "192.0.2.1", "192.0.2.2"), "runtime server_set_address"),
        (&replace(&record, "\"rise\"", "\"maxconn\""), "reload | ServerOptionsChanged"),
        (
            &edited(&render, &record, |text| {
                text.replace("\"rise\"", "\"resolvers\"").replace(&server, "new")
            }),
            "reload | ServerOptionNotDynamic",
        ),
        (&replace(&config, "weight", "weight "), "reload | UndescribedChange"),
        (&replace("00-main.cfg", "global", "global "), "reload | UndescribedChange"),
        (&replace("00-main.json", "\"format\":2", "\"format\":1"), "reload | FormatChanged"),
        (&replace("https.crtlist", " a.test", " b.test"), "reload | CrtListEntryChanged"),
        (&replace(&ca, "one", "two"), "runtime ca_set"),
    ] {
        assert_eq!(summary(&diff(next, &baseline)), expected);
    }
    let from_disabled = Baseline::settled(Arc::new(disabled), baseline.capabilities.clone());
    assert_eq!(summary(&diff(&render, &from_disabled)), "runtime server_enable");

    let mut core = shared::haproxy::render::Core::clone(render.core());
    core.sections.swap(0, 1);
    let reordered = edited(&render, "00-main.json", |_| serde_json::to_string(&core).unwrap());
    assert_eq!(summary(&diff(&reordered, &baseline)), "reload | SectionChanged");
}

#[test]
fn baselines() {
    let (settled, next) = sides(
        &(web("") + &service("old", "")),
        &(web("replicas = 2") + &service("api", "")),
        "3.4",
    );
    let with = |change: fn(&mut Baseline)| {
        let mut baseline = settled.clone();
        change(&mut baseline);
        assert!(!baseline.is_equivalent(&settled));
        summary(&diff(&next, &baseline))
    };
    assert_eq!(diff(&next, &settled).reload_decision.verdict, Verdict::Runtime);
    assert_eq!(with(|baseline| baseline.applied = None), "reload | UnknownBaseline");
    assert_eq!(with(|baseline| baseline.reload_pending = true), "reload | ReloadPending");
    assert_eq!(
        with(|baseline| baseline.capabilities.dynamic_servers = false),
        "reload | ServersFixed"
    );
    assert_eq!(
        with(|baseline| baseline.capabilities.op_kinds.retain(|kind| kind != "map_del")),
        "reload | OpKindMissing"
    );
    assert_eq!(
        with(|baseline| baseline.pending_server_deletes = 10_000),
        "reload | TooManyPendingDeletes"
    );
    assert_eq!(
        with(|baseline| baseline.pending_backend_deletes = ["svc.api".parse().unwrap()].into()),
        "reload | BackendNameInUse"
    );
    assert!(with(|baseline| baseline.inventory.clear()).ends_with("backend_del | FileNotLoaded"));
    assert!(
        with(|baseline| baseline.capabilities.op_kinds.retain(|kind| kind != "cert_set"))
            .starts_with("runtime")
    );
}

#[test]
fn a_tcp_port_that_changes_hands_and_address_has_one_frontend() {
    let mut renderer = Renderer::default();
    let (old, new) = (
        file(&service("a", "route.tcp = '10.0.0.2:5432'")),
        file(&service("b", "route.tcp = 5432")),
    );
    let (old, new) = (&old.services[0], &new.services[0]);
    renderer.set_service(&old.name, Contribution::new(old, &old.routes, &[]));
    renderer.set_service(&new.name, Contribution::new(new, &[], &[]));
    let render = renderer.render(Default::default());
    assert_eq!(render.files()["00-main.cfg"].text().matches("frontend tcp-5432").count(), 1);
    assert!(render.core().binds.contains(&"10.0.0.2:5432".parse().unwrap()));
}

#[test]
fn limits() {
    let grow = |count: u32| decide(&web(""), &web(&format!("replicas = {}", count + 1)), "3.4");
    assert_eq!([1000, 1001, 8000].map(|count| grow(count).chunk_count()), [1, 2, 8]);
    let too_many = grow(8001);
    assert_eq!(
        (summary(&too_many).as_str(), too_many.in_place.is_none()),
        ("reload | TooManyOps", true)
    );

    let services: String = (0..40).map(|number| service(&format!("s{number}"), "")).collect();
    let reload_decision = decide("", &services, "2.6").reload_decision;
    assert_eq!((reload_decision.reasons.len(), reload_decision.omitted_reason_count), (32, 8));
}

#[test]
fn a_decision_lists_every_file_and_carries_only_the_changed_ones() {
    let services: String = (0..200).map(|number| service(&format!("s{number}"), "")).collect();
    let (baseline, next) = sides(&(web("") + &services), &(web("replicas = 2") + &services), "2.6");
    let files = diff(&next, &baseline).files;
    assert_eq!(files.files.len(), next.files().len());
    assert_eq!(files.files.iter().filter(|file| file.text.is_some()).count(), 2);
    assert!(files.files.iter().flat_map(|file| &file.text).all(|text| text.len() < 4000));
    assert!(files.clone().receive(None).is_err());
    assert_eq!(files.receive(baseline.applied.as_deref()).unwrap().id(), next.id());
}

#[test]
fn in_place_ops() {
    let proxy = |keys: &str| format!("[proxy]; certificates = 'a.test#{}'; {keys}; ", keys.len());
    let api = service("api", "");
    for (old, new, expected) in [
        // A new service holds up neither servers nor routes, except its own.
        (web(""), web("env.V = 2") + &api, "server_add server_del"),
        (web("") + &api, web("route = 'new.test'"), "map_add map_del map_del"),
        // While rules wait for the reload, so do the maps that they read.
        (
            proxy("") + &web(""),
            proxy("http = 81") + &web("route = 'new.test'; replicas = 2"),
            "cert_set server_add",
        ),
        // A backend that changes shape is left alone.
        (web(""), web("balance = 'roundrobin'; env.V = 2"), ""),
    ] {
        let (mut baseline, next) = sides(&old, &new, "2.6");
        let decision = diff(&next, &baseline);
        assert_eq!(
            (decision.reload_decision.verdict, in_place(&decision).as_str()),
            (Verdict::Reload, expected)
        );
        assert!(decision.ops.is_empty());

        // Against the worker render that they produce, nothing is left to do in place.
        baseline.worker_ops =
            decision.in_place.map(|in_place| in_place.worker).or(baseline.worker_ops);
        (baseline.applied, baseline.reload_pending) = (Some(next.clone()), true);
        assert_eq!(in_place(&diff(&next, &baseline)), "");
    }
    let (baseline, next) = sides(&web(""), &(web("env.V = 2") + &api), "2.6");
    assert_eq!(in_place(&diff(&next, &Baseline { worker_ops: None, ..baseline })), "");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Long, near-equal maps, so that the shortcuts over common lines are taken.
    #[test]
    fn map_ops_and_spliced_files_give_the_new_map(
        ordered in any::<bool>(),
        edits in prop::collection::vec((0..60usize, 0..60usize, prop::option::of("[aü]{1,2}")), 0..4),
    ) {
        let old: Vec<_> = (0..50).map(|n| (format!("key{}", n * 7 % 50), "v".to_owned())).collect();
        let mut new = old.clone();
        for (key, place, value) in edits {
            new.retain(|(known, _)| *known != format!("key{key}"));
            new.splice(place.min(new.len())..place.min(new.len()), value.map(|value| (format!("key{key}"), value)));
        }
        let table = |entries: &[(String, String)]| {
            let entries = joined(entries.iter().map(|(key, value)| format!("{key} {value}")), ",");
            format!("[proxy]; snippets.frontend = 'map(current/m.map)'; maps.m = {{ file = '{entries}', ordered = {ordered} }}")
        };
        let (baseline, next) = sides(&table(&old), &table(&new), "2.6");
        let (decision, mut held) = (diff(&next, &baseline), old);
        for op in decision.ops {
            match op {
                Op::MapAdd { key, value, .. } => held.push((key.to_string(), value.to_string())),
                Op::MapSet { key, value, .. } => held.iter_mut().find(|(known, _)| known == key.as_str()).unwrap().1 = value.to_string(),
                Op::MapDel { key, .. } => held.retain(|(known, _)| known != key.as_str()),
                _ => held.clone_from(&new),
            }
        }
        if !ordered {
            held.sort();
            new.sort();
        }
        prop_assert_eq!(held, new);
        prop_assert_eq!(decision.files.receive(baseline.applied.as_deref()).unwrap().id(), next.id());
    }
}
