//! After a reload, an old worker passes every request that it has not begun on to the newest.
//!
//! It applies no rule to such a request. It sends it, in the same version of HTTP and with TLS if
//! it came so, to a socket of the same frontend. So the newest worker sees what the old one saw.

use shared::haproxy::names::{SUCCESSOR, SUCCESSOR_FOR_CALLS, SUCCESSOR_FOR_TCP};
use shared::haproxy::render::RenderFormat;

use super::core::Writer;

/// Their mode is open, since workers do not own them. The proxy's folder lets no one else through.
const PLAIN_SOCKET: &str = "unix@next.sock";
const TLS_SOCKET: &str = "unix@next-tls.sock";
const CALLS_SOCKET: &str = "unix@next-calls.sock";
const TCP_DEFAULTS: &str = "defaults forwarding-tcp";

/// Without `close-spread-time`, an old worker refuses the HTTP/2 streams that are on the wire. A
/// busy connection then leaves it at the limit on streams, which refuses none.
pub const GLOBAL: &str = "  close-spread-time infinite
.if version_atleast(3.0)
  tune.h2.fe.max-total-streams 10000
.endif
";

/// Moves HTTP/1 clients on to the newest worker.
pub const CLOSE: &str =
    "  http-after-response set-header connection close if { stopping } !{ status 101 }\n";

/// Only a connection to a Unix socket has no source.
const IS_FORWARDED: &str = "!{ src -m found }";
const IS_TO_FORWARD: &str = "{ var(txn.forward) -m bool }";

/// These and then [`edge_defaults`] come before every snippet.
pub fn edge_admission() -> String {
    format!(
        "  tcp-request connection expect-proxy layer4 if {IS_FORWARDED}
  tcp-request connection accept if {IS_FORWARDED}
"
    )
}

/// The decision is kept, as the worker may turn old in mid-request.
pub fn edge_defaults() -> String {
    format!(
        "  http-request set-var(txn.forward) stopping
  http-request allow if {IS_TO_FORWARD}
  http-response allow if {IS_TO_FORWARD}
{CLOSE}  http-after-response allow if {IS_TO_FORWARD}
"
    )
}

/// Where a snippet of the edge's stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SnippetPlace {
    Defaults,
    Frontend,
}

/// A few directives add a header with no rule, and so to a forwarded request too, which would then
/// get it twice. They become rules.
pub fn applied_once(snippet: &str, place: SnippetPlace) -> String {
    let rewritten = |line: &str| {
        let words: Vec<_> = line.split('#').next()?.split_whitespace().collect();
        match words[..] {
            ["unique-id-header", name] => {
                Some(format!("  http-request add-header {name} %[unique-id]\n"))
            }
            // Every backend has these from the same snippet.
            ["option", "forwardfor" | "originalto", ..] if place == SnippetPlace::Defaults => {
                Some("\n".into())
            }
            ["option", "forwardfor", ref options @ ..] => {
                address_rule("x-forwarded-for", "src", options)
            }
            ["option", "originalto", ref options @ ..] => {
                address_rule("x-original-to", "dst", options)
            }
            _ => None,
        }
    };
    snippet.split_inclusive('\n').map(|line| rewritten(line).unwrap_or(line.into())).collect()
}

/// `None` leaves an option that is not known to HAProxy's judgement.
fn address_rule(header: &str, address: &str, mut options: &[&str]) -> Option<String> {
    let (mut header, mut condition, mut if_none) = (header.to_owned(), String::new(), false);
    while !options.is_empty() {
        options = match options {
            ["header", name, rest @ ..] => {
                header = (*name).into();
                rest
            }
            ["except", network, rest @ ..] => {
                condition = format!(" !{{ {address} {network} }}");
                rest
            }
            ["if-none", rest @ ..] => {
                if_none = true;
                rest
            }
            _ => return None,
        };
    }
    if if_none {
        condition += &format!(" !{{ req.fhdr({header}) -m found }}");
    }
    Some(format!("  http-request add-header {header} %[{address}] if TRUE{condition}\n"))
}

/// HAProxy 2.6 runs the connection rules of `defaults` only for a frontend that has one of its own.
pub fn edge_bind() -> String {
    format!("  bind {PLAIN_SOCKET} mode 666\n  tcp-request connection accept if {IS_FORWARDED}\n")
}

/// To follow the addresses of the HTTPS listener, whose certificates it then shares.
pub fn tls_address() -> String {
    format!(",{TLS_SOCKET} mode 666")
}

pub fn edge_rule() -> String {
    format!("  use_backend {SUCCESSOR} if {IS_TO_FORWARD}\n")
}

pub fn calls_bind() -> String {
    format!("  bind {CALLS_SOCKET} mode 666 accept-proxy\n")
}

pub fn calls_rule() -> String {
    format!("  use_backend {SUCCESSOR_FOR_CALLS} if {{ stopping }}\n")
}

/// Whether [`of_connections`] has written that section.
pub fn forwards_connections(section: &str) -> bool {
    section == TCP_DEFAULTS
        || section.strip_prefix("backend ").is_some_and(|it| it.starts_with(SUCCESSOR_FOR_TCP))
}

/// Writes the backend by which a TCP connection that has waited through a reload reaches the same
/// frontend in the newest worker. Returns that frontend's lines for it, around its `queue` rules.
pub fn of_connections(out: &mut Writer, frontend: &str, queue: &str) -> String {
    if out.format < RenderFormat::V2 {
        return String::new();
    }
    if !out.core.sections.iter().any(|(name, _)| name == TCP_DEFAULTS) {
        out.section(TCP_DEFAULTS, "  mode tcp\n  timeout connect 10s\n  timeout server 24d\n  timeout tunnel 24d\n  retries 10\n");
    }
    let (backend, socket) =
        (format!("{SUCCESSOR_FOR_TCP}{frontend}"), format!("unix@next-{frontend}.sock"));
    let server = format!("  server next {socket} send-proxy-v2\n");
    out.section(&format!("backend {backend} from forwarding-tcp"), &server);
    format!(
        "  bind {socket} mode 666 accept-proxy\n{queue}  use_backend {backend} if {{ stopping }}\n"
    )
}

/// The newest worker has the timeouts that count. No connection is used twice, or it would keep
/// each worker in turn alive, and pass through them all. Without `proto h2`, HAProxy 3.4 at times
/// speaks HTTP/1 on such a connection, once it has had requests for several hosts.
pub fn write_backends(out: &mut Writer, is_edge: bool) {
    out.section(
        "defaults forwarding",
        "  mode http
  timeout connect 10s
  timeout server 24d
  timeout tunnel 24d
  retries 10
  option http-server-close
  http-reuse never
",
    );
    let plain = |socket| {
        format!(
            "  acl is_h2 fc_http_major 2
  acl upgrades req.hdr(upgrade) -m found
  use-server h2 if is_h2 !upgrades
  default-server send-proxy-v2 max-reuse 0 weight 0
  server h1 {socket} weight 1
  server h2 {socket} proto h2
"
        )
    };
    out.section(&format!("backend {SUCCESSOR_FOR_CALLS} from forwarding"), &plain(CALLS_SOCKET));
    if is_edge {
        let tls = format!("{TLS_SOCKET} ssl verify none sni ssl_fc_sni no-ssl-reuse");
        let body = format!(
            "  use-server tls-h2 if {{ ssl_fc }} {{ fc_http_major 2 }} !{{ req.hdr(upgrade) -m found }}
  use-server tls-h1 if {{ ssl_fc }}
{}  server tls-h1 {tls} alpn http/1.1
  server tls-h2 {tls} alpn h2 proto h2
",
            plain(PLAIN_SOCKET)
        );
        out.section(&format!("backend {SUCCESSOR} from forwarding"), &body);
    }
}
