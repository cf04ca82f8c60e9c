//! Which requests reach a service. These values end up in HAProxy's maps, so each is allow-listed.

use std::fmt::{self, Write};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::settings::Listen;
use crate::base::ids::PortName;
use crate::base::text::{Invalid, checked_text, quoted};
use crate::invalid;
use crate::spec::traffic::Protocol;

const MAX_HOST_LENGTH: usize = 253;
/// What a health check sends in the place of a wildcard.
const EXAMPLE_LABEL: &str = "health-check";
const MAX_PATH_LENGTH: usize = 512;

checked_text!(
    /// A host name in lower-case ASCII, or `*.` and one.
    Host, host
);
checked_text!(
    /// Whole path segments with no final slash; empty for the root.
    PathPrefix, path_prefix
);
checked_text!(
    /// A path with an optional query, as a health check requests it.
    RequestPath, |text| url_path(text, "?&=")
);

fn host(text: &str) -> Result<String, Invalid> {
    let refuse = |why: &str| Err(invalid!("{} is not a valid host: {why}", quoted(text)));
    if text.contains(':') {
        return refuse("leave out the port; a host matches on any port");
    }
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    let name = name.strip_suffix('.').unwrap_or(name);
    if name.contains('*') {
        return refuse("\"*\" stands for the whole first label, as in \"*.example.com\"");
    }
    if name.len() > 4 * MAX_HOST_LENGTH {
        return refuse("it is longer than 253 characters");
    }
    let Ok(name) = idna::domain_to_ascii(name) else {
        return refuse("it has no ASCII form");
    };
    let label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
    };
    if name.len() > MAX_HOST_LENGTH || !name.split('.').all(label) {
        return refuse("use up to 253 letters, digits and hyphens, in labels joined by dots");
    }
    if !wildcard.is_empty() && EXAMPLE_LABEL.len() + 1 + name.len() > MAX_HOST_LENGTH {
        return refuse("at most 240 characters may follow \"*.\"");
    }
    Ok(format!("{wildcard}{name}"))
}

/// Encodes spaces and non-ASCII text the way browsers send them.
fn url_path(text: &str, also_allowed: &str) -> Result<String, Invalid> {
    let refuse = |why: String| Err(invalid!("{} is not a valid path: {why}", quoted(text)));
    if !text.starts_with('/') {
        return refuse("it must start with \"/\"".into());
    }
    let mut path = String::new();
    for c in text.chars() {
        if c.is_ascii_alphanumeric() || "/-._~%+@:!$=".contains(c) || also_allowed.contains(c) {
            path.push(c);
        } else if c == ' ' || !(c.is_ascii() || c.is_control()) {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(path, "%{byte:02X}");
            }
        } else if c == '*' {
            return refuse("a path already covers everything below it, so leave out \"*\"".into());
        } else {
            return refuse(format!("{c:?} is not allowed; percent-encode it"));
        }
    }
    if path.len() > MAX_PATH_LENGTH {
        return refuse(format!("it is longer than {MAX_PATH_LENGTH} characters"));
    }
    Ok(path)
}

fn path_prefix(text: &str) -> Result<String, Invalid> {
    match text.trim_end_matches('/') {
        "" => Ok(String::new()),
        path => url_path(path, ""),
    }
}

impl Host {
    /// A name that this host matches, for a health check to send.
    #[must_use]
    pub fn example(&self) -> Self {
        Self(self.0.replacen('*', EXAMPLE_LABEL, 1).into())
    }

    /// The one that matches it, such as `*.example.com` for `shop.example.com`.
    pub fn wildcard(&self) -> Option<String> {
        self.0.split_once('.').map(|(_, parent)| format!("*.{parent}"))
    }
}

impl Default for PathPrefix {
    fn default() -> Self {
        Self("".into())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Route {
    Http(HttpRoute),
    /// Every connection to a port of the edge proxies.
    Tcp {
        tcp: Listen,
        /// `None` is the service's main port.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        port: Option<PortName>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct HttpRoute {
    pub host: Host,
    pub path: PathPrefix,
    #[serde(default)]
    pub prefix: Prefix,
    #[serde(default)]
    pub tls: Tls,
    /// `None` is the service's main port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<PortName>,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Prefix {
    #[default]
    Kept,
    Stripped,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Tls {
    #[default]
    Off,
    /// It needs a certificate, and is served over plain HTTP too.
    Offered,
    /// Plain HTTP is redirected.
    Required,
}

impl Route {
    /// What the route takes for itself. No two routes in a fleet may have the same.
    pub fn claim(&self) -> String {
        match self {
            Self::Http(route) => format!("{}{}", route.host, route.path),
            Self::Tcp { tcp, .. } => format!("tcp:{}", tcp.0.port()),
        }
    }

    /// `None` is the service's main port.
    pub fn port(&self) -> Option<&PortName> {
        let (Self::Http(HttpRoute { port, .. }) | Self::Tcp { port, .. }) = self;
        port.as_ref()
    }

    pub fn protocol(&self) -> Protocol {
        if self.tcp().is_some() { Protocol::Tcp } else { Protocol::Http }
    }

    pub fn http(&self) -> Option<&HttpRoute> {
        match self {
            Self::Http(route) => Some(route),
            Self::Tcp { .. } => None,
        }
    }

    pub fn tcp(&self) -> Option<Listen> {
        match self {
            Self::Http(_) => None,
            Self::Tcp { tcp, .. } => Some(*tcp),
        }
    }
}

impl FromStr for Route {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if let Some((_, rest)) = text.split_once("://") {
            return Err(invalid!(
                "a route has no scheme: write {}, or for HTTPS a table with `host` and `tls = true`",
                quoted(rest)
            ));
        }
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        if host.is_empty() {
            return Err(invalid!("a route starts with a host, as in \"example.com/api\""));
        }
        let (host, path) = (host.parse()?, path.parse()?);
        Ok(Self::Http(HttpRoute { host, path, prefix: Prefix::Kept, tls: Tls::Off, port: None }))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.port().map(|it| format!(" (port {it})")).unwrap_or_default();
        let HttpRoute { host, path, prefix, tls, port: _ } = match self {
            Self::Http(route) => route,
            Self::Tcp { tcp, port: _ } => return write!(f, "tcp {tcp}{port}"),
        };
        let scheme = match tls {
            Tls::Off => "",
            Tls::Offered => "http(s)://",
            Tls::Required => "https://",
        };
        let stripped = match prefix {
            Prefix::Kept => "",
            Prefix::Stripped => " (stripped)",
        };
        write!(f, "{scheme}{host}{path}{stripped}{port}")
    }
}
