//! What an operator wants of the fleet as a whole: the `[fleet]` table, and where proxies listen.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{BrokenRule, require, require_period};
use crate::base::text::{Invalid, quoted};
use crate::base::units::Period;
use crate::{invalid, serde_as_text};

const MAX_ALLOWED: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FleetSpec {
    pub lost_after: Period,
    #[serde(default)]
    pub removals: RemovalLimits,
    /// Others than members that may reach replicas.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_from: Vec<crate::spec::edge::Network>,
}

/// How many nodes may be on their way out at once, for any reason and in all groups together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RemovalLimits {
    pub total: u32,
    /// Of those, how many may have replicas to move.
    pub draining: u32,
}

impl Default for RemovalLimits {
    fn default() -> Self {
        Self { total: 10, draining: 1 }
    }
}

impl Default for FleetSpec {
    fn default() -> Self {
        Self {
            lost_after: Period::seconds(30),
            removals: RemovalLimits::default(),
            allow_from: Vec::new(),
        }
    }
}

impl FleetSpec {
    pub fn check(&self) -> Result<(), BrokenRule> {
        require(
            self.allow_from.len() <= MAX_ALLOWED,
            "allow_from",
            format_args!("the limit is {MAX_ALLOWED}"),
        )?;
        let never = "with 0, no node could ever be removed";
        require(self.removals.total > 0, "removals.total", never)?;
        require(self.removals.draining > 0, "removals.draining", never)?;
        require_period("lost_after", self.lost_after, 1000)
    }
}

/// Where a proxy listens: `:80` for every interface, or an address and a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listen(pub SocketAddr);

impl Listen {
    pub fn any(port: u16) -> Self {
        Self(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)))
    }
}

impl FromStr for Listen {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let any = |port| Self::any(port).0;
        let port = text.strip_prefix("*:").or(text.strip_prefix(':')).unwrap_or(text);
        match port.parse().map(any).or(text.parse()) {
            Ok(address) if address.port() != 0 => Ok(Self(address)),
            _ => Err(invalid!(
                "{} is not an address to listen on, such as \":80\", \"10.0.0.1:80\" or \"[::]:80\"",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.ip() == IpAddr::from(Ipv4Addr::UNSPECIFIED) {
            write!(f, ":{}", self.0.port())
        } else {
            self.0.fmt(f)
        }
    }
}

serde_as_text!(Listen);

/// How one edge's listeners differ from the fleet's, so that several edges can share a host.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
pub struct ListenOverride {
    pub http: Option<Listen>,
    /// Confines the other listeners to 127.0.0.1, and adds this to their ports.
    pub loopback_offset: Option<u16>,
}

impl ListenOverride {
    /// A confined edge needs no root, so for it a port below 1024 also moves up by 8000.
    pub fn place(self, listen: Listen) -> Listen {
        let Some(offset) = self.loopback_offset else { return listen };
        let port = listen.0.port();
        let port = if port < 1024 { port + 8000 } else { port };
        Listen(SocketAddr::from((Ipv4Addr::LOCALHOST, port.saturating_add(offset))))
    }
}
