//! The names of services' backends and their servers. They are written and read only here.
//!
//! | Name | Is |
//! |---|---|
//! | `svc.SERVICE`, `svc.SERVICE:PORT` | The backend of a service's main port, or of a further one |
//! | `REPLICA`, `REPLICA:PORT` | A replica's server in it |
//! | `ext-DIGEST` | An external server |
//! | `SERVER.last` | That server's last resort |
//! | `successor`, `successor-…` | Backends by which an old worker reaches the newest |
//! | `tcp-PORT`, `call-SERVICE[:PORT]` | The frontends of a TCP route, and of a node's calls to a service |
//!
//! Any other name is the operator's.

use std::fmt;

use crate::base::digest::Digest;
use crate::base::ids::{PortName, ReplicaId, ServiceName};
use crate::base::proxy_text::Token;
use crate::base::text::Invalid;

const BACKEND_PREFIX: &str = "svc.";
const EXTERNAL_PREFIX: &str = "ext-";
const LAST_RESORT_SUFFIX: &str = ".last";
const TCP_FRONTEND_PREFIX: &str = "tcp-";
const CALLS_FRONTEND_PREFIX: &str = "call-";
const PORT_SEPARATOR: char = ':';

pub const SUCCESSOR: &str = "successor";
pub const SUCCESSOR_FOR_CALLS: &str = "successor-calls";
/// The name of a frontend follows it.
pub const SUCCESSOR_FOR_TCP: &str = "successor-of-";

/// How a request or a connection has come to a proxy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrontendKind {
    Http,
    Tcp,
    Calls,
}

impl FrontendKind {
    pub fn of(frontend: &str) -> Self {
        if frontend.starts_with(TCP_FRONTEND_PREFIX) {
            Self::Tcp
        } else if frontend.starts_with(CALLS_FRONTEND_PREFIX) {
            Self::Calls
        } else {
            Self::Http
        }
    }
}

pub fn tcp_frontend(port: u16) -> String {
    format!("{TCP_FRONTEND_PREFIX}{port}")
}

/// A socket is named after it, so a long one is cut to a digest.
pub fn calls_frontend(called: &ServicePort) -> String {
    const LONGEST: usize = 63;
    let name = with_port(&called.service, called.port.as_ref());
    if name.as_str().len() > LONGEST {
        return format!("{CALLS_FRONTEND_PREFIX}{}", Digest::of(name.as_str()).short());
    }
    format!("{CALLS_FRONTEND_PREFIX}{name}")
}

/// One port of one replica.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub replica: ReplicaId,
    /// `None` is its main port.
    pub port: Option<PortName>,
}

impl Endpoint {
    pub fn of(replica: ReplicaId) -> Self {
        Self { replica, port: None }
    }

    pub fn server_name(&self) -> Token {
        with_port(self.replica, self.port.as_ref())
    }

    /// The endpoint behind a server, or behind its last resort.
    pub fn of_server(server: &Token) -> Option<Self> {
        let name = server.as_str();
        let (replica, port) = split_port(name.strip_suffix(LAST_RESORT_SUFFIX).unwrap_or(name))?;
        Some(Self { replica, port })
    }
}

/// One port of one service, which has a backend.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServicePort {
    pub service: ServiceName,
    /// `None` is its main port.
    pub port: Option<PortName>,
}

impl ServicePort {
    pub fn of(service: &ServiceName) -> Self {
        Self { service: service.clone(), port: None }
    }

    pub fn backend_name(&self) -> Token {
        with_port(format_args!("{BACKEND_PREFIX}{}", self.service), self.port.as_ref())
    }

    pub fn of_backend(backend: &str) -> Option<Self> {
        let (service, port) = split_port(backend.strip_prefix(BACKEND_PREFIX)?)?;
        Some(Self { service, port })
    }
}

fn with_port(owner: impl fmt::Display, port: Option<&PortName>) -> Token {
    let name = match port {
        Some(port) => format!("{owner}{PORT_SEPARATOR}{port}"),
        None => owner.to_string(),
    };
    name.parse().expect("built from checked values")
}

fn split_port<Owner: std::str::FromStr>(name: &str) -> Option<(Owner, Option<PortName>)> {
    match name.split_once(PORT_SEPARATOR) {
        Some((owner, port)) => Some((owner.parse().ok()?, Some(port.parse().ok()?))),
        None => Some((name.parse().ok()?, None)),
    }
}

/// That of the same service's main port.
pub fn main_backend(backend: &str) -> &str {
    backend.split_once(PORT_SEPARATOR).map_or(backend, |(main, _)| main)
}

/// Quicker than [`ServicePort::of_backend`], for a scan of every backend.
pub fn is_service_backend(backend: &str) -> bool {
    backend.starts_with(BACKEND_PREFIX)
}

pub fn is_successor(backend: &str) -> bool {
    backend.starts_with(SUCCESSOR)
}

pub fn external_server(identity: Digest) -> Token {
    with_port(format_args!("{EXTERNAL_PREFIX}{}", identity.short()), None)
}

pub fn is_external(server: &Token) -> bool {
    server.as_str().starts_with(EXTERNAL_PREFIX)
}

/// A second server at the same address. It is not checked, and gets requests only while every
/// checked server is down.
pub fn last_resort_of(server: &Token) -> Result<Token, Invalid> {
    format!("{server}{LAST_RESORT_SUFFIX}").parse()
}

pub fn is_last_resort(server: &Token) -> bool {
    server.as_str().ends_with(LAST_RESORT_SUFFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_they_were_written() {
        let (replica, service) = (ReplicaId::from_bits(7), "web".parse::<ServiceName>().unwrap());
        for (port, suffix) in [(None, ""), (Some("ssh".parse::<PortName>().unwrap()), ":ssh")] {
            let endpoint = Endpoint { replica, port: port.clone() };
            let server = endpoint.server_name();
            let last_resort = last_resort_of(&server).unwrap();
            assert_eq!(last_resort.as_str(), format!("{replica}{suffix}.last"));
            assert_eq!(Endpoint::of_server(&server), Some(endpoint.clone()));
            assert_eq!(Endpoint::of_server(&last_resort), Some(endpoint));

            let served = ServicePort { service: service.clone(), port };
            assert_eq!(served.backend_name().as_str(), format!("svc.web{suffix}"));
            assert_eq!(ServicePort::of_backend(served.backend_name().as_str()), Some(served));
        }
    }

    #[test]
    fn other_names_are_no_replicas_or_services() {
        let external = external_server(Digest::of("10.0.0.1:80"));
        assert!(is_external(&external));
        assert_eq!(Endpoint::of_server(&external), None);
        for backend in [SUCCESSOR, "web", "svc.", "svc.web:"] {
            assert_eq!(ServicePort::of_backend(backend), None, "{backend}");
        }
    }
}
