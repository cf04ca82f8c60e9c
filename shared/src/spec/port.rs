//! A service's named ports. The first that speaks TCP is its *main port*: health checks, `PORT` and
//! whatever names no port mean that one.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::PortName;
use crate::spec::rule::{BrokenRule, require};
use crate::spec::template::Hole;
use crate::spec::traffic::{Http2, Protocol};

pub const MAX_PORTS: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    pub name: PortName,
    /// As callers know it. A container listens on it; a process is told another.
    pub number: u16,
    #[serde(flatten)]
    pub kind: PortKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "transport", rename_all = "snake_case")]
pub enum PortKind {
    Tcp {
        protocol: Option<Protocol>,
        http2: Option<Http2>,
        /// A replica is ready even if nothing listens there.
        optional: bool,
    },
    /// HAProxy cannot carry it, so it is published on the replica's node.
    Udp {
        /// By default the node's fleet address.
        address: Option<IpAddr>,
        published: u16,
    },
}

impl PortKind {
    pub const TCP: Self = Self::Tcp { protocol: None, http2: None, optional: false };
}

/// In the order of the file.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Ports(pub Vec<Port>);

impl Port {
    /// For UDP, its number on the node.
    pub fn published(&self) -> Option<u16> {
        match self.kind {
            PortKind::Udp { published, .. } => Some(published),
            PortKind::Tcp { .. } => None,
        }
    }

    pub fn is_optional(&self) -> bool {
        matches!(self.kind, PortKind::Tcp { optional: true, .. })
    }

    pub fn protocol(&self) -> (Option<Protocol>, Option<Http2>) {
        match self.kind {
            PortKind::Tcp { protocol, http2, .. } => (protocol, http2),
            PortKind::Udp { .. } => (None, None),
        }
    }
}

impl Ports {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn tcp(&self) -> impl Iterator<Item = &Port> {
        self.0.iter().filter(|it| it.published().is_none())
    }

    pub fn udp(&self) -> impl Iterator<Item = &Port> {
        self.0.iter().filter(|it| it.published().is_some())
    }

    pub fn main(&self) -> Option<&Port> {
        self.tcp().next()
    }

    /// The TCP ports after the main one.
    pub fn further(&self) -> impl Iterator<Item = &Port> {
        self.tcp().skip(1)
    }

    /// The one that stands for a port of another revision, which may have had another name or number.
    pub fn like(&self, other: &Port) -> Option<&Port> {
        let named = self.tcp().find(|it| it.name == other.name);
        named.or_else(|| self.tcp().find(|it| it.number == other.number))
    }

    pub(crate) fn check(&self) -> Result<(), BrokenRule> {
        require(self.0.len() <= MAX_PORTS, "ports", format_args!("the limit is {MAX_PORTS}"))?;
        let (mut variables, mut numbers, mut published) =
            (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for port @ Port { name, number, kind: _ } in &self.0 {
            let variable = Hole::Port(name.clone()).name();
            let is_new = variables.insert(variable.clone());
            require(is_new, "ports", format_args!("two of them would set {variable}"))?;
            require(*number > 0 && port.published() != Some(0), "ports", "use 1 to 65535")?;
            let is_new = numbers.insert((*number, port.published().is_some()))
                && port.published().is_none_or(|it| published.insert(it));
            require(is_new, "ports", format_args!("{name} has the number of another port"))?;
        }
        require(
            !self.main().is_some_and(Port::is_optional),
            "ports",
            "health checks go to the first TCP port, so that one cannot be `optional`",
        )
    }
}

/// As a plan shows it, after its name.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.number)?;
        match self.kind {
            PortKind::Udp { address: Some(ip), published } => {
                write!(f, "/udp, published at {}", std::net::SocketAddr::new(ip, published))
            }
            PortKind::Udp { address: None, published } => {
                write!(f, "/udp, published as {published} at the node's fleet address")
            }
            PortKind::Tcp { protocol, http2, optional } => {
                let spoken = http2.map(|it| it.to_string()).or(protocol.map(|it| it.to_string()));
                let notes = spoken.into_iter().chain(optional.then(|| "optional".into()));
                notes.into_iter().try_for_each(|note| write!(f, ", {note}"))
            }
        }
    }
}
