//! The part of a render that serves a node's own calls to other services.

use std::net::SocketAddr;

use shared::ids::ServiceName;
use shared::proxy::render::Mode;

use super::backend_name;
use super::core::Writer;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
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

pub fn write(out: &mut Writer, calls: &[(&Call, Mode)]) {
    for (mode, defaults) in [(Mode::Http, HTTP_DEFAULTS), (Mode::Tcp, TCP_DEFAULTS)] {
        let mut calls = calls.iter().filter(|(_, own)| *own == mode).peekable();
        if calls.peek().is_some() {
            out.section(&format!("defaults calls-{mode}"), defaults);
        }
        for (Call { service, listeners }, _) in calls {
            out.core.binds.extend(listeners);
            let binds: String = listeners.iter().map(|at| format!("  bind {at}\n")).collect();
            out.section(
                &format!("frontend call-{service} from calls-{mode}"),
                &format!("{binds}  default_backend {}\n", backend_name(service)),
            );
        }
    }
}
