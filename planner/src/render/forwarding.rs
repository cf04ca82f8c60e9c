//! After a reload, an old worker passes every request that it has not begun on to the newest.
//!
//! It applies no rule to such a request. It sends it, in the same version of HTTP and with TLS if
//! it came so, to a socket of the same frontend. So the newest worker sees what the old one saw.

use shared::proxy::SUCCESSOR_PREFIX;

use super::core::Writer;

/// Their mode is open, since workers do not own them. The proxy's folder lets no one else through.
const PLAIN_SOCKET: &str = "unix@next.sock";
const TLS_SOCKET: &str = "unix@next-tls.sock";
const CALLS_SOCKET: &str = "unix@next-calls.sock";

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

/// These come before every snippet. The decision is kept, as the worker may turn old in mid-request.
pub fn edge_defaults() -> String {
    format!(
        "  tcp-request connection expect-proxy layer4 if {IS_FORWARDED}
  tcp-request connection accept if {IS_FORWARDED}
  http-request set-var(txn.forward) stopping
  http-request allow if {IS_TO_FORWARD}
  http-response allow if {IS_TO_FORWARD}
{CLOSE}  http-after-response allow if {IS_TO_FORWARD}
"
    )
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
    format!("  use_backend {SUCCESSOR_PREFIX} if {IS_TO_FORWARD}\n")
}

pub fn calls_bind() -> String {
    format!("  bind {CALLS_SOCKET} mode 666 accept-proxy\n")
}

pub fn calls_rule() -> String {
    format!("  use_backend {SUCCESSOR_PREFIX}-calls if {{ stopping }}\n")
}

/// The newest worker has the timeouts that count. No connection is used twice, or it would keep
/// each worker in turn alive, and pass through them all.
pub fn write_backends(out: &mut Writer, is_edge: bool) {
    out.section(
        "defaults forwarding",
        "  mode http
  timeout connect 10s
  timeout server 24d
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
    out.section(&format!("backend {SUCCESSOR_PREFIX}-calls from forwarding"), &plain(CALLS_SOCKET));
    if is_edge {
        let tls = format!("{TLS_SOCKET} ssl verify none sni ssl_fc_sni no-ssl-reuse");
        let body = format!(
            "  use-server tls-h2 if {{ ssl_fc }} {{ fc_http_major 2 }} !{{ req.hdr(upgrade) -m found }}
  use-server tls-h1 if {{ ssl_fc }}
{}  server tls-h1 {tls} alpn http/1.1
  server tls-h2 {tls} alpn h2
",
            plain(PLAIN_SOCKET)
        );
        out.section(&format!("backend {SUCCESSOR_PREFIX} from forwarding"), &body);
    }
}
