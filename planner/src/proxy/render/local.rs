//! The part of a render that serves a node's own calls to other services.

use std::net::SocketAddr;

use shared::base::ids::ServiceName;
use shared::haproxy::render::{Mode, RenderFormat};

use super::core::Writer;
use super::{backend_name, forwarding};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LocalService {
    pub service: ServiceName,
    pub listeners: Vec<SocketAddr>,
}

/// The keep-alive time outlasts that of common client pools, so that the client closes first.
const HTTP_DEFAULTS: &str = "  mode http
  timeout client 1h
  timeout http-keep-alive 2m
  option idle-close-on-response
  option http-ignore-probes
";
/// Once connected, the backend's tunnel timeout takes the place of the client's.
const TCP_DEFAULTS: &str = "  mode tcp\n  timeout client 60s\n";

pub fn write(out: &mut Writer, calls: &[(&LocalService, Mode)]) {
    let of_mode = |mode| calls.iter().filter(move |(_, own)| *own == mode).map(|(call, _)| *call);
    let receives = out.format >= RenderFormat::V1Receiving;
    if receives || of_mode(Mode::Http).next().is_some() {
        out.section(
            "defaults calls-http",
            &[HTTP_DEFAULTS, out.since_v2(forwarding::CLOSE)].concat(),
        );
    }
    let forward = out.since_v2(&forwarding::calls_rule()).to_owned();
    if receives {
        let mut body = forwarding::calls_bind() + &forward;
        for LocalService { service, listeners } in of_mode(Mode::Http) {
            if let Some(at) = listeners.first() {
                body += &format!(
                    "  use_backend {} if {{ dst_port {} }}\n",
                    backend_name(service),
                    at.port()
                );
            }
        }
        out.section("frontend forwarded-calls from calls-http", &body);
    }
    for call in of_mode(Mode::Http) {
        frontend(out, call, Mode::Http, &forward);
    }
    if of_mode(Mode::Tcp).next().is_some() {
        out.section("defaults calls-tcp", TCP_DEFAULTS);
    }
    for call in of_mode(Mode::Tcp) {
        frontend(out, call, Mode::Tcp, "");
    }
}

fn frontend(
    out: &mut Writer,
    LocalService { service, listeners }: &LocalService,
    mode: Mode,
    rules: &str,
) {
    out.core.binds.extend(listeners);
    let binds: String = listeners.iter().map(|at| format!("  bind {at}\n")).collect();
    out.section(
        &format!("frontend call-{service} from calls-{mode}"),
        &format!("{binds}{rules}  default_backend {}\n", backend_name(service)),
    );
}
