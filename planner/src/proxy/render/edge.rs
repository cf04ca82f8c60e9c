//! The part of a render that takes public traffic: an edge's listeners, and the rules of its routes.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};

use shared::base::proxy_text::{ACME_MAP, CURRENT, EDGE_MAP, ROUTES_MAP, TRUSTED_MAP};
use shared::haproxy::names::tcp_frontend;
use shared::haproxy::render::{RenderFormat, lines};
use shared::spec::edge::ProxySpec;
use shared::spec::settings::Listen;
use shared::spec::traffic::Snippet;

use super::Site;
use super::certificates::CRT_LIST;
use super::contribution::TcpPort;
use super::core::Writer;
use super::forwarding::{self, SnippetPlace};

const HOST: &str = "req.fhdr(host),word(1,:/),lower,rtrim(.)";
/// `..` as a whole segment, in each spelling that some server takes for one.
const DOT_SEGMENT: &str = r"(/|\\|%2f|%5c)([.]|%2e){2}(/|\\|%2f|%5c|;|%3b|$)";

pub fn write(out: &mut Writer, spec: &ProxySpec, site: &Site, tcp: &BTreeSet<TcpPort>) {
    out.section("defaults edge", &defaults(out, spec));
    let frontend = listeners(out, spec, site) + &rules(out, spec, site);
    out.section("frontend http from edge", &frontend);

    let mut numbers = BTreeSet::new();
    for port in tcp.iter().filter(|port| numbers.insert(port.number)) {
        if !out.core.sections.iter().any(|(name, _)| name == "defaults edge-tcp") {
            out.section("defaults edge-tcp", out.tcp_defaults());
        }
        let number = port.number;
        let (name, queue) = (tcp_frontend(number), out.queue.of_tcp_route(number));
        let forwarded = forwarding::of_connections(out, &name, &queue);
        let body = format!(
            "  bind {}\n{}{forwarded}  use_backend %[str(tcp:{number}/),map_beg({CURRENT}/{ROUTES_MAP})]\n",
            bind(out, spec, site, site.listen.place(port.listen), ""),
            expect_proxy(spec),
        );
        out.section(&format!("frontend {name} from edge-tcp"), &body);
    }

    out.section("defaults answers", "  mode http\n  timeout connect 3s\n  timeout server 3s\n");
    out.section(
        "backend no-route from answers",
        "  http-request return status 404 content-type text/plain string \"No route for this host and path.\\n\"\n",
    );
}

/// What follows `bind`. IPv6 gets a socket of its own, so that a reload keeps the one for IPv4.
fn bind(out: &mut Writer, spec: &ProxySpec, site: &Site, listen: Listen, more: &str) -> String {
    let Listen(address) = listen;
    out.core.binds.insert(address);
    let takes_ipv6 = out.format >= RenderFormat::V2 && site.has_ipv6 && !spec.ipv4_only;
    if !takes_ipv6 || listen != Listen::any(address.port()) {
        return format!("{address}{more}");
    }
    let twin = SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port()));
    out.core.binds.insert(twin);
    format!("{address},{twin}{more} v6only")
}

fn expect_proxy(spec: &ProxySpec) -> String {
    if !spec.proxy_protocol {
        return String::new();
    }
    let is_trusted = format!("{{ src,map_ip({CURRENT}/{TRUSTED_MAP}) -m found }}");
    format!("  tcp-request connection expect-proxy layer4 if {is_trusted}\n")
}

fn snippet_lines(out: &Writer, snippet: Option<&Snippet>, place: SnippetPlace) -> String {
    let text = lines(snippet);
    if out.format >= RenderFormat::V2 { forwarding::applied_once(&text, place) } else { text }
}

/// Without `idle-close-on-response`, a reload closes idle connections under a client's next request.
fn defaults(out: &Writer, spec: &ProxySpec) -> String {
    let [client, request, keep_alive] =
        [spec.client_timeout, spec.request_timeout, spec.keep_alive_timeout]
            .map(|timeout| timeout.as_millis());
    format!(
        "  mode http
  timeout client {client}ms
  timeout http-request {request}ms
  timeout http-keep-alive {keep_alive}ms
  option idle-close-on-response
  option http-ignore-probes
{}{}{}{}",
        out.if_receiving(&forwarding::edge_admission()),
        out.since_v2(&out.queue.of_routes(spec)),
        out.since_v2(&forwarding::edge_defaults()),
        snippet_lines(out, spec.snippets.defaults.as_ref(), SnippetPlace::Defaults),
    )
}

fn listeners(out: &mut Writer, spec: &ProxySpec, site: &Site) -> String {
    let http = site.listen.http.unwrap_or(site.listen.place(spec.http));
    let mut text = format!("  bind {}\n", bind(out, spec, site, http, ""));
    if let Some(https) = spec.https {
        let forwarded = out.if_receiving(&forwarding::tls_address()).to_owned();
        // With `strict-sni` there is no default certificate, which could not be removed at run time.
        text += &format!(
            "  bind {} ssl crt-list {CURRENT}/{CRT_LIST} strict-sni alpn h2,http/1.1\n",
            bind(out, spec, site, site.listen.place(https), &forwarded)
        );
    }
    text + out.if_receiving(&forwarding::edge_bind()) + &expect_proxy(spec)
}

/// What the edge answers itself, ahead of every redirect and snippet.
fn own_answers(spec: &ProxySpec, out_of_service: &str) -> String {
    let mut text = String::new();
    // It is there without `acme` too, to save a reload.
    if spec.https.is_some() {
        let answer = format!("path,map_str({CURRENT}/{ACME_MAP})");
        text += &format!(
            "  http-request return status 200 content-type text/plain lf-string %[{answer}] if {{ {answer} -m found }}\n"
        );
    }
    if let Some(path) = &spec.ready_path {
        let answer = |status, text| {
            format!(
                "  http-request return status {status} content-type text/plain string \"{text}\\n\" if {{ path '{path}' }}"
            )
        };
        text += &format!(
            "{} {out_of_service}\n{}\n",
            answer(503, "out of service"),
            answer(200, "ready")
        );
    }
    text
}

/// Sets `txn.VARIABLE` to the route of the request's host and `path`, by its name or its wildcard.
fn lookup(variable: &str, path: &str, only_if: &str) -> String {
    let (target, routes) =
        (format!("{HOST},concat(,{path},/)"), format!("map_beg({CURRENT}/{ROUTES_MAP})"));
    format!(
        r#"  http-request set-var(txn.{variable}) {target},{routes}{only_if}
  http-request set-var(txn.{variable}) '{target},regsub("^[^./]+","*"),{routes}' unless {{ var(txn.{variable}) -m found }}"#
    )
}

/// Servers disagree on how to resolve `..`, so no path with it is safe to pass on, unless the whole
/// host has the same route.
fn refuse_dot_segments() -> String {
    format!(
        r#"  http-request set-var(txn.climbs) bool(true) if {{ var(txn.route) -m found }} {{ path -m reg -i '{DOT_SEGMENT}' }}
  acl climbs var(txn.climbs) -m found
{} || !climbs
  http-request return status 400 content-type text/plain string "A path under a route's prefix cannot have .. in it.\n" if climbs !{{ var(txn.root),strcmp(txn.route) eq 0 }}
"#,
        lookup("root", "", " if climbs")
    )
}

/// A route's value is `backend`, or `backend|redirect|prefix` with the last two empty if unused.
/// The rules are ordered so that a request for a plain route evaluates few of them.
fn rules(out: &Writer, spec: &ProxySpec, site: &Site) -> String {
    let out_of_service = format!("{{ str(state),map_str({CURRENT}/{EDGE_MAP}) -m str out }}");
    let answers = own_answers(spec, &out_of_service);
    let own_port = spec.https.map(|https| site.listen.place(https).0.port());
    let port = spec.redirect_port.map(u16::from).or(own_port).filter(|port| *port != 443);
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();

    // A listener on `[::]` knows IPv4 clients by mapped addresses.
    let may_map = [Some(spec.http), spec.https, site.listen.http]
        .into_iter()
        .flatten()
        .any(|it| it.0.is_ipv6());
    let plain = out.since_v2(if may_map { ",regsub(^::ffff:,)" } else { "" });
    let route = lookup("route", "txn.path", "");

    // The first `use_backend` that matches wins, but HAProxy warns of each rule that follows one.
    let forward = out.since_v2(&forwarding::edge_rule()).to_owned();
    let snippet = spec.snippets.frontend.as_ref();
    let (early, late) = if snippet.is_some_and(|it| it.has_word("use_backend")) {
        (&*forward, "")
    } else {
        ("", &*forward)
    };
    let snippet = snippet_lines(out, snippet, SnippetPlace::Frontend);
    let snippet = [out.since_v2(&refuse_dot_segments()), early, &snippet].concat();
    format!(
        r#"{answers}  http-request set-var(txn.trusted) src,map_ip({CURRENT}/{TRUSTED_MAP})
  acl trusted var(txn.trusted) -m found
  http-request del-header x-forwarded- -m beg unless trusted
  http-request del-header forwarded unless trusted
  http-request del-header x-real-ip unless trusted
  http-request add-header x-forwarded-for %[src{plain}]
  http-request set-header x-forwarded-proto %[ssl_fc,iif(https,http)] unless trusted {{ req.fhdr(x-forwarded-proto) -m found }}
  http-request set-var(txn.path) path
{route}
{snippet}  http-request allow unless {{ var(txn.route) -m sub | }}
  http-request redirect code 308 location https://%[{HOST}]{port}%[pathq] if {{ var(txn.route) -m sub |https| }} !{{ req.hdr(x-forwarded-proto,1) -i https }}
  acl stripped var(txn.route) -m sub |/
  http-request set-header x-forwarded-prefix %[var(txn.route),field(3,|)] if stripped
  http-request set-path '%[var(txn.route),field(3,|),concat(|,txn.path),regsub("^([^|]*)[|]\1/?","/")]' if stripped
  http-after-response set-header connection close if {out_of_service} {{ res.ver -m beg 1 }} !{{ status 101 }}
{late}  use_backend %[var(txn.route),field(1,|)]
  default_backend no-route
"#
    )
}
