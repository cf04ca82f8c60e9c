//! What an operator wants of the edge proxies: the `[proxy]` table.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::acme::{self, AcmeSpec};
use super::route::{Host, HttpRoute, PathPrefix, Route, Tls};
use super::rule::{BrokenRule, require, require_period};
use super::service::{Artifact, MAX_LAUNCH_BYTES};
use super::settings::Listen;
use super::traffic::Snippet;
use crate::base::proxy_text::{BUILT_IN_MAPS, FileName, map_entries};
use crate::base::text::{Invalid, checked_text, quoted};
use crate::base::units::{Period, Size, Timestamp};
use crate::invalid;

pub const MAX_CERTIFICATES: usize = 5000;
pub const MAX_CERTIFICATE_SIZE: Size = Size(64 << 10);
/// A crt-list line may have 2,048 words, and must fit into one payload on HAProxy's socket.
const MAX_CERTIFICATE_NAME_BYTES: usize = 8000;
pub const MAX_MAP_SIZE: Size = Size(4 << 20);
const MAX_MAP_LINE_BYTES: usize = 4096;
const MAX_MAPS: usize = 100;
const MAX_TRUSTED_PROXIES: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ProxySpec {
    pub http: Listen,
    pub https: Option<Listen>,
    /// For each name and kind of key, the first that has it is served.
    pub certificates: Vec<Certificate>,
    /// For the hosts that none of them covers.
    pub acme: Option<AcmeSpec>,
    pub trusted_proxies: Vec<Network>,
    /// Connections from `trusted_proxies` begin with a PROXY header.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub proxy_protocol: bool,
    /// Where clients reach `https`, if something in front of the edges changes the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redirect_port: Option<NonZeroU16>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ipv4_only: bool,
    pub client_timeout: Period,
    pub request_timeout: Period,
    pub keep_alive_timeout: Period,
    #[serde(rename = "snippet")]
    pub snippets: Snippets,
    pub maps: Vec<OwnMap>,
    pub ready_path: Option<PathPrefix>,
    pub before_drain: Vec<String>,
    pub after_return: Vec<String>,
    /// How long an edge must have had no request before its traffic counts as ceased.
    pub drain_quiet: Period,
    pub drain_deadline: Period,
}

impl Default for ProxySpec {
    fn default() -> Self {
        Self {
            http: Listen(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 80))),
            https: None,
            certificates: Vec::new(),
            acme: None,
            trusted_proxies: Vec::new(),
            proxy_protocol: false,
            redirect_port: None,
            ipv4_only: false,
            client_timeout: Period::seconds(60),

            request_timeout: Period::seconds(20),
            keep_alive_timeout: Period::seconds(25),
            snippets: Snippets::default(),
            maps: Vec::new(),
            ready_path: None,
            before_drain: Vec::new(),
            after_return: Vec::new(),
            drain_quiet: Period::seconds(10),
            drain_deadline: Period::seconds(300),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Snippets {
    pub global: Option<Snippet>,
    pub defaults: Option<Snippet>,
    pub frontend: Option<Snippet>,
}

impl Snippets {
    pub fn named(&self) -> impl Iterator<Item = (&'static str, &Snippet)> {
        let Self { global, defaults, frontend } = self;
        let all = [("global", global), ("defaults", defaults), ("frontend", frontend)];
        all.into_iter().filter_map(|(name, snippet)| Some((name, snippet.as_ref()?)))
    }
}

/// What a plan may show of a certificate. The chain and its key travel as a blob.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Certificate {
    pub pem: Artifact,
    pub names: BTreeSet<Host>,
    pub key: KeyKind,
    pub expires_at: Timestamp,
}

/// One name can have a certificate of each kind, and HAProxy picks by what the client supports.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum KeyKind {
    Rsa,
    EllipticCurve,
}

impl Certificate {
    pub fn covers(&self, host: &Host) -> bool {
        let wildcard = host.wildcard();
        self.names.contains(host) || wildcard.is_some_and(|name| self.names.contains(name.as_str()))
    }
}

/// A certificate chain with its private key, in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct SecretPem(pub Arc<str>);

impl fmt::Debug for SecretPem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

/// The content of certificates, by its digest.
pub type Keyring = BTreeMap<crate::base::digest::Digest, SecretPem>;

checked_text!(
    /// An IP address, or a network such as `10.0.0.0/8`.
    Network,
    |text| {
        let (address, bits) = text.trim().split_once('/').map_or((text.trim(), None), |(a, b)| (a, Some(b)));
        let address = address.parse::<IpAddr>().ok();
        let most = if address.is_some_and(|address| address.is_ipv4()) { 32 } else { 128 };
        match (address, bits.map_or(Ok(most), str::parse::<u8>)) {
            (Some(address), Ok(bits)) if bits <= most => Ok(format!("{address}/{bits}")),
            _ => Err(invalid!("{} is not an IP address or a network such as \"10.0.0.0/8\"", quoted(text))),
        }
    }
);

checked_text!(
    /// A map's entries, one on each line, each key once.
    MapText,
    map_text
);

fn map_text(text: &str) -> Result<String, Invalid> {
    if text.len() as u64 > MAX_MAP_SIZE.0 {
        return Err(invalid!("the map is over the limit of {MAX_MAP_SIZE}"));
    }
    let (mut lines_by_key, mut clean) = (BTreeMap::new(), String::new());
    for (line, number) in text.lines().zip(1..) {
        let Some((key, value)) = map_entries(line).next() else { continue };
        if line.len() > MAX_MAP_LINE_BYTES || line.contains(|c: char| c.is_control() && c != '\t') {
            return Err(invalid!(
                "line {number} is over 4,096 bytes, or holds a control character"
            ));
        } else if value.is_empty() {
            return Err(invalid!("line {number} has the key {} and no value", quoted(key)));
        } else if let Some(first) = lines_by_key.insert(key, number) {
            return Err(invalid!("line {number} repeats the key {} of line {first}", quoted(key)));
        }
        clean.extend([key, " ", value, "\n"]);
    }
    Ok(clean)
}

/// A map that the operator's snippets read as `current/NAME.map`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OwnMap {
    pub file: FileName,
    pub text: MapText,
    /// Whether the first match wins, as it does for `map_reg` and `map_end`.
    pub ordered: bool,
}

impl ProxySpec {
    /// Why proxies with this table could not serve the route, to follow "the service".
    pub fn objection_to(&self, route: &Route) -> Option<String> {
        match route {
            Route::Tcp { tcp, .. } => {
                let (port, mut own) =
                    (tcp.0.port(), [Some(self.http), self.https].into_iter().flatten());
                own.any(|own| own.0.port() == port)
                    .then(|| format!("wants port {port}, on which the proxies serve HTTP"))
            }
            // With no `https` of its own, the fleet is behind proxies that end TLS for it.
            Route::Http(_) if self.https.is_none() && !self.trusted_proxies.is_empty() => None,
            Route::Http(HttpRoute { host, tls, .. }) => {
                let covered = *tls == Tls::Off || self.certificates.iter().any(|c| c.covers(host));
                let lack = format!("wants TLS for {host}, but no certificate in [proxy] covers it");
                match (&self.acme, acme::obstacle(host)) {
                    _ if covered => None,
                    (Some(_), None) => None,
                    (Some(_), Some(what)) => Some(format!(
                        "{lack}, and `acme` cannot get one for {what}. Name each host, or add a \
                         file to `certificates`"
                    )),
                    (None, None) => {
                        Some(format!("{lack}. Add `acme`, or a file to `certificates`"))
                    }
                    (None, Some(_)) => Some(lack),
                }
            }
        }
    }

    pub fn check(&self) -> Result<(), BrokenRule> {
        let at_most = |count: usize, most: usize, key| {
            require(count <= most, key, format_args!("the limit is {most}"))
        };
        at_most(self.certificates.len(), MAX_CERTIFICATES, "certificates")?;
        at_most(self.trusted_proxies.len(), MAX_TRUSTED_PROXIES, "trusted_proxies")?;
        at_most(self.maps.len(), MAX_MAPS, "maps")?;
        require(
            !self.proxy_protocol || !self.trusted_proxies.is_empty(),
            "proxy_protocol",
            "it needs `trusted_proxies`, which says who sends it",
        )?;
        crate::spec::traffic::check_persistence(
            self.snippets.defaults.as_ref(),
            "snippets.defaults",
        )?;
        let shared_port = self.https.is_some_and(|https| https.0.port() == self.http.0.port());
        require(!shared_port, "https", "it needs another port than `http`")?;
        require(
            self.https.is_some() || self.certificates.is_empty(),
            "certificates",
            "they need `https`",
        )?;
        require(self.https.is_some() || self.acme.is_none(), "acme", "it needs `https`")?;
        let mut served = BTreeSet::new();
        for (certificate, number) in self.certificates.iter().zip(1..) {
            let refuse = |is_met, why| {
                require(is_met, "certificates", format_args!("certificate {number} {why}"))
            };
            let bytes: usize = certificate.names.iter().map(|name| name.as_str().len() + 1).sum();
            refuse(bytes <= MAX_CERTIFICATE_NAME_BYTES, "has over 8,000 bytes of names")?;
            refuse(certificate.pem.size <= MAX_CERTIFICATE_SIZE, "is over the limit of 64KiB")?;
            let before = served.len();
            served.extend(certificate.names.iter().map(|name| (name, certificate.key)));
            refuse(
                served.len() > before,
                "has no name that an earlier one lacks, so it would never be served",
            )?;
        }
        let mut files = BTreeSet::from(BUILT_IN_MAPS);
        for OwnMap { file, .. } in &self.maps {
            let free = file.as_str().ends_with(".map") && files.insert(file.as_str());
            require(free, "maps", format_args!("the name {file} is taken"))?;
        }
        let root = self.ready_path.as_ref().is_some_and(|path| path.as_str().is_empty());
        require(!root, "ready_path", "it is answered for every host, so it cannot be \"/\"")?;
        for (key, command) in
            [("before_drain", &self.before_drain), ("after_return", &self.after_return)]
        {
            at_most(command.iter().map(String::len).sum(), MAX_LAUNCH_BYTES, key)?;
            require(
                !command.iter().any(|word| word.contains('\0')),
                key,
                "it holds a NUL character",
            )?;
        }
        require_period("timeouts.client", self.client_timeout, 1)?;
        require_period("timeouts.request", self.request_timeout, 1)?;
        require_period("timeouts.keep_alive", self.keep_alive_timeout, 1)?;
        require_period("drain.quiet", self.drain_quiet, 0)?;
        require_period("drain.deadline", self.drain_deadline, 100)
    }
}
