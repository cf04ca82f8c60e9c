//! The part of a render that serves a node's own calls to other services.

use std::net::SocketAddr;

use shared::base::ids::ServiceName;
use shared::haproxy::names::calls_frontend;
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
        let (mut queues, mut backends) = (String::new(), String::new());
        for LocalService { service, listeners } in of_mode(Mode::Http) {
            if let Some(at) = listeners.first() {
                let (backend, is_own) =
                    (backend_name(service), format!(" {{ dst_port {} }}", at.port()));
                queues += out.since_v2(&out.queue.of_http_calls(&backend, &is_own));
                backends += &format!("  use_backend {backend} if{is_own}\n");
            }
        }
        let body = [forwarding::calls_bind(), queues, forward.clone(), backends].concat();
        out.section("frontend forwarded-calls from calls-http", &body);
    }
    for call in of_mode(Mode::Http) {
        let queue = out.queue.of_http_calls(&backend_name(&call.service), "");
        frontend(out, call, Mode::Http, &[out.since_v2(&queue), &forward].concat());
    }
    if of_mode(Mode::Tcp).next().is_some() {
        out.section("defaults calls-tcp", out.tcp_defaults());
    }
    for call in of_mode(Mode::Tcp) {
        let queue = out.queue.of_tcp_calls(&backend_name(&call.service));
        let rules = forwarding::of_connections(out, &calls_frontend(&call.service), &queue);
        frontend(out, call, Mode::Tcp, &rules);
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
        &format!("frontend {} from calls-{mode}", calls_frontend(service)),
        &format!("{binds}{rules}  default_backend {}\n", backend_name(service)),
    );
}
