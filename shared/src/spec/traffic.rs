//! How proxies treat a service's traffic.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::route::Host;
use super::rule::{BrokenRule, require, require_period};
use crate::base::text::{Invalid, checked_text, joined, quoted};
use crate::base::units::Period;
use crate::invalid;

pub const MAX_WEIGHT: u16 = 256;
pub const DEFAULT_WEIGHT: u16 = 100;
pub const MAX_RETRIES: u32 = 10;
pub const MAX_EXTERNALS: usize = 1000;
const MAX_SNIPPET_BYTES: usize = 256 << 10;
const MAX_CA_BYTES: usize = 512 << 10;

checked_text!(
    /// An operator's own lines of HAProxy configuration, kept byte for byte.
    Snippet,
    |text| match text.len() {
        _ if text.contains('\0') => Err(invalid!("it holds a NUL character")),
        0..=MAX_SNIPPET_BYTES => Ok(text.to_owned()),
        _ => Err(invalid!("it is over the limit of 256KiB")),
    }
);

checked_text!(
    /// Certificates in PEM. A blank line would end a payload on HAProxy's socket, so there is none.
    CaBundle,
    |text| {
        if text.len() > MAX_CA_BYTES {
            Err(invalid!("the CA file is over the limit of 512KiB"))
        } else if !is_bare_pem(text) || !text.starts_with("-----BEGIN CERTIFICATE-----") {
            Err(invalid!("this is not a list of certificates in PEM"))
        } else {
            Ok(text.to_owned())
        }
    }
);

impl Snippet {
    /// The words of each line, without comments.
    pub fn directives(&self) -> impl Iterator<Item = Vec<&str>> {
        let lines = self.as_str().lines().filter_map(|line| line.split('#').next());
        lines.map(|line| line.split_whitespace().collect())
    }

    pub fn has_word(&self, word: &str) -> bool {
        self.directives().any(|words| words.contains(&word))
    }
}

/// These two send a client to its server whatever state that is in, so no drain could end.
pub(crate) fn check_persistence(
    snippet: Option<&Snippet>,
    key: &'static str,
) -> Result<(), BrokenRule> {
    let forces =
        |words: Vec<&str>| matches!(words[..], ["force-persist", ..] | ["option", "persist", ..]);
    require(
        !snippet.is_some_and(|snippet| snippet.directives().any(forces)),
        key,
        "`force-persist` and `option persist` would keep sending clients to a replica that is being \
 stopped; remove the line",
    )
}

/// Whether the text is PEM blocks and nothing else, each line ended by a line feed.
pub fn is_bare_pem(text: &str) -> bool {
    let plain = |b: u8| b.is_ascii_alphanumeric() || b"+/=- ".contains(&b);
    let line = |line: &str| !line.trim().is_empty() && line.bytes().all(plain);
    text.ends_with("-----\n") && text.split_terminator('\n').all(line)
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Traffic {
    #[serde(flatten)]
    pub tuning: Tuning,
    /// Of each replica.
    pub weight: u16,
    pub snippet: Option<Snippet>,
    pub externals: Vec<External>,
    /// For a service without routes. By default HTTP if its health check is, else TCP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    /// A cookie ties each client to one server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sticky: bool,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            tuning: Tuning::default(),
            weight: DEFAULT_WEIGHT,
            snippet: None,
            externals: Vec::new(),
            protocol: None,
            sticky: false,
        }
    }
}

/// The settings that HAProxy fixes when it creates a backend.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
pub struct Tuning {
    pub balance: Balance,
    pub connect_timeout: Period,
    pub response_timeout: Period,
    pub tunnel_timeout: Period,
    pub retry_count: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            balance: Balance::Auto,
            connect_timeout: Period::seconds(3),
            response_timeout: Period::seconds(60),
            tunnel_timeout: Period::seconds(3600),
            retry_count: 3,
        }
    }
}

/// Only algorithms under which HAProxy can add servers at run time.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Balance {
    #[serde(rename = "always_roundrobin")]
    RoundRobin,
    LeastConn,
    Random,
    Source,
    Uri,
    /// The default: to the least busy server, or in turn where shares have to hold. Stores spell the
    /// default `roundrobin`.
    #[serde(rename = "roundrobin")]
    Auto,
}

impl Balance {
    const ALL: [Self; 6] =
        [Self::Auto, Self::RoundRobin, Self::LeastConn, Self::Random, Self::Source, Self::Uri];
}

impl fmt::Display for Balance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::RoundRobin => "roundrobin",
            Self::LeastConn => "leastconn",
            Self::Random => "random",
            Self::Source => "source",
            Self::Uri => "uri",
        })
    }
}

impl FromStr for Balance {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let known = Self::ALL.into_iter().find(|balance| balance.to_string() == text);
        known.ok_or_else(|| invalid!("{} is not one of {}", quoted(text), joined(Self::ALL, ", ")))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Http,
    Tcp,
}

crate::base::text::shown_as_json_name!(Protocol);

/// What a server speaks in place of HTTP/1.1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Http2 {
    #[serde(rename = "http2")]
    Plain,
    /// Unless it has a check of its own, it is asked through `grpc.health.v1`.
    Grpc,
}

crate::base::text::shown_as_json_name!(Http2);

/// A server that Tidewall routes to and does not run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct External {
    pub address: SocketAddr,
    pub weight: u16,
}

/// The service speaks TLS to the proxies.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackendTls {
    /// Without it, any certificate is accepted.
    pub ca: Option<CaBundle>,
    /// Sent as SNI, and with `ca` required in the certificate.
    pub name: Option<Host>,
}

impl Traffic {
    pub(crate) fn check(&self) -> Result<(), BrokenRule> {
        let Tuning { connect_timeout, response_timeout, tunnel_timeout, retry_count, .. } =
            self.tuning;
        check_persistence(self.snippet.as_ref(), "snippet")?;
        require_period("timeouts.connect", connect_timeout, 1)?;
        require_period("timeouts.response", response_timeout, 1)?;
        require_period("timeouts.tunnel", tunnel_timeout, 1)?;
        require(retry_count <= MAX_RETRIES, "retries", format_args!("the limit is {MAX_RETRIES}"))?;
        require(self.weight <= MAX_WEIGHT, "weight", format_args!("the limit is {MAX_WEIGHT}"))?;
        require(
            self.externals.len() <= MAX_EXTERNALS,
            "external",
            format_args!("the limit is {MAX_EXTERNALS}"),
        )?;
        for (index, External { address, weight }) in self.externals.iter().enumerate() {
            let twice = self.externals[..index].iter().any(|other| other.address == *address);
            let scoped = matches!(address, SocketAddr::V6(v6) if v6.scope_id() != 0);
            let usable = address.port() != 0 && !address.ip().is_unspecified() && !scoped;
            require(!twice, "external", format_args!("{address} is listed twice"))?;
            require(usable, "external", format_args!("a proxy cannot connect to {address}"))?;
            require(
                *weight <= MAX_WEIGHT,
                "external",
                format_args!("a weight is at most {MAX_WEIGHT}"),
            )?;
        }
        Ok(())
    }
}
