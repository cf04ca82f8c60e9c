//! The part of a render that serves a node's own calls to other services.

use std::net::SocketAddr;

use shared::base::ids::PortName;
use shared::base::ids::ServiceName;
use shared::base::proxy_text::Token;
use shared::haproxy::names::ServicePort;
use shared::haproxy::names::calls_frontend;
use shared::haproxy::render::{Mode, RenderFormat};
use state::records::{LocalPort, Node};

use super::core::Writer;
use super::forwarding;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LocalService {
    pub service: ServiceName,
    /// `None` is its main one.
    pub port: Option<PortName>,
    pub listeners: Vec<SocketAddr>,
}

impl LocalService {
    pub fn all_of(local: &LocalPort, node: &Node) -> impl Iterator<Item = Self> {
        local.ports().map(|(name, port)| Self {
            service: local.service.clone(),
            port: name.cloned(),
            listeners: local.listeners(node, port),
        })
    }

    fn called(&self) -> ServicePort {
        ServicePort { service: self.service.clone(), port: self.port.clone() }
    }

    pub(super) fn backend_name(&self) -> Token {
        self.called().backend_name()
    }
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
        for call in of_mode(Mode::Http) {
            if let Some(at) = call.listeners.first() {
                let (backend, is_own) =
                    (call.backend_name(), format!(" {{ dst_port {} }}", at.port()));
                queues += out.since_v2(&out.queue.of_http_calls(&backend, &is_own));
                backends += &format!("  use_backend {backend} if{is_own}\n");
            }
        }
        let body = [forwarding::calls_bind(), queues, forward.clone(), backends].concat();
        out.section("frontend forwarded-calls from calls-http", &body);
    }
    for call in of_mode(Mode::Http) {
        let queue = out.queue.of_http_calls(&call.backend_name(), "");
        frontend(out, call, Mode::Http, &[out.since_v2(&queue), &forward].concat());
    }
    if of_mode(Mode::Tcp).next().is_some() {
        out.section("defaults calls-tcp", out.tcp_defaults());
    }
    for call in of_mode(Mode::Tcp) {
        let queue = out.queue.of_tcp_calls(&call.backend_name());
        let rules = forwarding::of_connections(out, &calls_frontend(&call.called()), &queue);
        frontend(out, call, Mode::Tcp, &rules);
    }
}

fn frontend(
    out: &mut Writer,
    call @ LocalService { listeners, .. }: &LocalService,
    mode: Mode,
    rules: &str,
) {
    out.core.binds.extend(listeners);
    let binds: String = listeners.iter().map(|at| format!("  bind {at}\n")).collect();
    out.section(
        &format!("frontend {} from calls-{mode}", calls_frontend(&call.called())),
        &format!("{binds}{rules}  default_backend {}\n", call.backend_name()),
    );
}
