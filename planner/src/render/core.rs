//! The main configuration file: everything but the backends of services.

use std::collections::BTreeSet;

use shared::digest::Digest;
use shared::edge::ProxySpec;
use shared::proxy::render::{Core, Mode, RENDER_FORMAT, lines};
use shared::proxy::{
    ACME_MAP, ADMIN_SOCKET, CURRENT, EDGE_MAP, HEALTH_STATE_FILE, METRICS_SOCKET, ROUTES_MAP,
    TRUSTED_MAP,
};
use shared::settings::{Listen, ListenOverride};
use shared::traffic::Snippet;

use super::certificates::CRT_LIST;
use super::contribution::TcpPort;
use super::local::{self, Call};
use super::profile::Profile;

#[derive(Default)]
pub struct Writer {
    pub core: Core,
    text: String,
}

impl Writer {
    pub fn section(&mut self, heading: &str, body: &str) {
        let name = heading.split(" from ").next().unwrap_or(heading);
        self.core.sections.push((name.to_owned(), Digest::of(format!("{heading}\n{body}"))));
        self.text.extend([heading, "\n", body, "\n"]);
    }

    fn profile(&mut self, profile: &Profile, snippet: Option<&Snippet>) {
        let (name, body) =
            (profile.name(), profile.body() + &lines(snippet.filter(|_| profile.is_http())));
        self.text.extend(["defaults ", name.as_str(), "\n", &body, "\n"]);
        self.core.profiles.insert(name, Digest::of(body));
    }
}

/// With no `edge`, it serves only its own node's calls.
pub fn write(
    spec: &ProxySpec,
    edge: Option<ListenOverride>,
    profiles: &BTreeSet<Profile>,
    tcp: &BTreeSet<TcpPort>,
    calls: &[(&Call, Mode)],
) -> (Core, String) {
    let mut out = Writer::default();
    out.core.format = RENDER_FORMAT;
    out.core.snippets = spec.snippets.clone();
    out.core.plain_profile = Some(Profile::plain().name());
    out.core.ordered_maps =
        spec.maps.iter().filter(|map| map.ordered).map(|map| map.file.clone()).collect();
    out.section("global", &global(spec));
    edge.into_iter().for_each(|listen| write_edge(&mut out, spec, listen, tcp));
    local::write(&mut out, calls);
    out.section("defaults edge-exporter", "  mode http\n  timeout client 30s\n  maxconn 8\n");
    out.section("frontend exporter from edge-exporter", &exporter());
    profiles.iter().for_each(|profile| out.profile(profile, spec.snippets.defaults.as_ref()));
    (out.core, out.text)
}

fn write_edge(out: &mut Writer, spec: &ProxySpec, listen: ListenOverride, tcp: &BTreeSet<TcpPort>) {
    out.section("defaults edge", &edge_defaults(spec));

    let (http, https) = (
        listen.http.unwrap_or(listen.place(spec.http)),
        spec.https.map(|https| listen.place(https)),
    );
    out.core.binds.extend([Some(http), https].into_iter().flatten().map(|listen| listen.0));
    out.section("frontend http from edge", &frontend(spec, http, https));
    let mut numbers = BTreeSet::new();
    for port in tcp.iter().filter(|port| numbers.insert(port.number)) {
        let (number, address) = (port.number, listen.place(port.listen).0);
        out.core.binds.insert(address);
        // Once connected, the backend's tunnel timeout takes the place of the client's.
        let body = format!(
            "  bind {address}\n  use_backend %[str(tcp:{number}/),map_beg({CURRENT}/{ROUTES_MAP})]\n"
        );
        if !out.core.sections.iter().any(|(name, _)| name == "defaults edge-tcp") {
            out.section("defaults edge-tcp", "  mode tcp\n  timeout client 60s\n");
        }
        out.section(&format!("frontend tcp-{number} from edge-tcp"), &body);
    }

    out.section("defaults answers", "  mode http\n  timeout connect 3s\n  timeout server 3s\n");
    out.section(
        "backend no-route from answers",
        "  http-request return status 404 content-type text/plain string \"No route for this host and path.\\n\"\n",
    );
}

/// `max-spread-checks` makes a new server's first check come at once; it gets traffic after that.
/// `stats timeout` outlasts the longest check of a render, during which the agent's session is idle.
fn global(spec: &ProxySpec) -> String {
    let snippet = lines(spec.snippets.global.as_ref());
    format!(
        "  stats socket unix@{ADMIN_SOCKET} mode 600 level admin
  stats timeout 5m
  server-state-file {HEALTH_STATE_FILE}
  max-spread-checks 2ms
  spread-checks 5
  fd-hard-limit 200000
  hard-stop-after 24h
  mworker-max-reloads 100
{snippet}"
    )
}

/// On a socket that only the agent can open. Not every HAProxy is built with the exporter.
fn exporter() -> String {
    format!(
        "  bind unix@{METRICS_SOCKET} mode 600
.if feature(PROMEX)
  http-request use-service prometheus-exporter
.endif
"
    )
}

/// Without `idle-close-on-response`, a reload closes idle connections under a client's next request.
fn edge_defaults(spec: &ProxySpec) -> String {
    let [client, request, keep_alive] =
        [spec.client_timeout, spec.request_timeout, spec.keep_alive_timeout]
            .map(|timeout| timeout.as_millis());
    let snippet = lines(spec.snippets.defaults.as_ref());
    format!(
        "  mode http
  timeout client {client}ms
  timeout http-request {request}ms
  timeout http-keep-alive {keep_alive}ms
  option idle-close-on-response
  option http-ignore-probes
{snippet}"
    )
}

/// A route's value is `backend`, or `backend|redirect|prefix` with the last two empty if unused.
/// The rules are ordered so that a request for a plain route evaluates few of them.
fn frontend(spec: &ProxySpec, http: Listen, https: Option<Listen>) -> String {
    let mut binds = format!("  bind {}\n", http.0);
    if let Some(Listen(address)) = https {
        // With `strict-sni` there is no default certificate, which could not be removed at run time.
        binds += &format!(
            "  bind {address} ssl crt-list {CURRENT}/{CRT_LIST} strict-sni alpn h2,http/1.1\n"
        );
        // Ahead of every redirect and snippet, and there without `acme` too, to save a reload.
        let answer = format!("path,map_str({CURRENT}/{ACME_MAP})");
        binds += &format!(
            "  http-request return status 200 content-type text/plain lf-string %[{answer}] if {{ {answer} -m found }}\n"
        );
    }
    let out_of_service = format!("{{ str(state),map_str({CURRENT}/{EDGE_MAP}) -m str out }}");
    let ready = spec.ready_path.iter().map(|path| {
        let answer = |status, text| format!("  http-request return status {status} content-type text/plain string \"{text}\\n\" if {{ path '{path}' }}");
        format!("{} {out_of_service}\n{}\n", answer(503, "out of service"), answer(200, "ready"))
    });
    let ready: String = ready.collect();
    let port = https
        .map(|https| https.0.port())
        .filter(|port| *port != 443)
        .map(|port| format!(":{port}"));
    let (port, snippet) = (port.unwrap_or_default(), lines(spec.snippets.frontend.as_ref()));
    let host = "req.fhdr(host),word(1,:/),lower,rtrim(.)";
    let target = format!("{host},concat(,txn.path,/)");
    let routes = format!("map_beg({CURRENT}/{ROUTES_MAP})");
    format!(
        r#"{binds}{ready}  http-request set-var(txn.trusted) src,map_ip({CURRENT}/{TRUSTED_MAP})
  acl trusted var(txn.trusted) -m found
  http-request del-header x-forwarded- -m beg unless trusted
  http-request del-header forwarded unless trusted
  http-request del-header x-real-ip unless trusted
  http-request add-header x-forwarded-for %[src]
  http-request set-header x-forwarded-proto %[ssl_fc,iif(https,http)] unless trusted {{ req.fhdr(x-forwarded-proto) -m found }}
  http-request set-var(txn.path) path
  http-request set-var(txn.route) {target},{routes}
  http-request set-var(txn.route) '{target},regsub("^[^./]+","*"),{routes}' unless {{ var(txn.route) -m found }}
{snippet}  http-request allow unless {{ var(txn.route) -m sub | }}
  http-request redirect code 308 location https://%[{host}]{port}%[pathq] if {{ var(txn.route) -m sub |https| }} !{{ req.hdr(x-forwarded-proto,1) -i https }}
  acl stripped var(txn.route) -m sub |/
  http-request set-header x-forwarded-prefix %[var(txn.route),field(3,|)] if stripped
  http-request set-path '%[var(txn.route),field(3,|),concat(|,txn.path),regsub("^([^|]*)[|]\1/?","/")]' if stripped
  http-after-response set-header connection close if {out_of_service} {{ res.ver -m beg 1 }} !{{ status 101 }}
  use_backend %[var(txn.route),field(1,|)]
  default_backend no-route
"#
    )
}
