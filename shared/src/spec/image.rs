//! Container images.

use std::collections::BTreeSet;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::secret::SecretName;
use super::service::Artifact;
use super::volume::MountPath;
use crate::base::digest::Digest;
use crate::base::text::{Invalid, checked_text, quoted};
use crate::invalid;

const DOCKER_HUB: &str = "docker.io";
const MAX_REFERENCE_BYTES: usize = 400;
/// Docker itself stops short of this.
pub const MAX_LAYERS: usize = 128;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "source", rename_all = "snake_case")]
pub enum Image {
    Registry {
        name: ImageName,
        /// The coordinator looks it up when it plans.
        digest: Option<Digest>,
        /// A secret that holds `USER:PASSWORD`.
        login: Option<SecretName>,
    },
    /// The service's artifact is its archive, but for the `layers`.
    Shipped {
        id: Digest,
        /// Each is a blob of its own. With none, the archive is whole.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        layers: Vec<Artifact>,
    },
}

impl Image {
    pub fn login(&self) -> Option<&SecretName> {
        match self {
            Self::Registry { login, .. } => login.as_ref(),
            Self::Shipped { .. } => None,
        }
    }

    pub fn layers(&self) -> &[Artifact] {
        match self {
            Self::Registry { .. } => &[],
            Self::Shipped { layers, .. } => layers,
        }
    }

    /// However each is packed.
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Shipped { id, .. }, Self::Shipped { id: other, .. }) => id == other,
            _ => self == other,
        }
    }
}

/// Without the login, which a plan prints as a key of its own.
impl std::fmt::Display for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Registry { name, digest: Some(digest), login: _ } if name.digest().is_none() => {
                write!(f, "{name}@{digest}")
            }
            Self::Registry { name, digest: _, login: _ } => name.fmt(f),
            Self::Shipped { id, layers: _ } => write!(f, "{id} (shipped)"),
        }
    }
}

checked_text!(
    /// As Docker takes it: `[REGISTRY/]PATH[:TAG][@DIGEST]`.
    ImageName,
    |text| Parts::of(text).check().map(|()| text.to_owned()).map_err(|why| {
        invalid!("{} is not an image such as \"postgres:17\": {why}", quoted(text))
    })
);

struct Parts<'a> {
    untagged: &'a str,
    registry: Option<&'a str>,
    path: &'a str,
    tag: Option<&'a str>,
    digest: Option<&'a str>,
}

impl<'a> Parts<'a> {
    fn of(text: &'a str) -> Self {
        let (text, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let tagged = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (untagged, tag) = tagged.map_or((text, None), |(name, tag)| (name, Some(tag)));
        let hosted = untagged.split_once('/');
        let hosted = hosted.filter(|(host, _)| host.contains(['.', ':']) || *host == "localhost");
        let (registry, path) = hosted.map_or((None, untagged), |(host, path)| (Some(host), path));
        Self { untagged, registry, path, tag, digest }
    }

    fn check(&self) -> Result<(), Invalid> {
        let made_of = |text: &str, punctuation: &[u8]| {
            !text.is_empty()
                && text.bytes().all(|b| b.is_ascii_alphanumeric() || punctuation.contains(&b))
        };
        let is_segment = |segment: &str| {
            made_of(segment, b"._-")
                && segment.starts_with(char::is_alphanumeric)
                && !segment.contains(char::is_uppercase)
        };
        let is_tag = |tag: &str| tag.len() <= 128 && made_of(tag, b"._-") && !tag.starts_with('.');
        let is_host = |host: &str| made_of(host, b".-:[]") && !host.starts_with(['.', '-', ':']);
        let is_digest = |text: &str| text.starts_with("sha256:") && text.parse::<Digest>().is_ok();
        if self.untagged.len() > MAX_REFERENCE_BYTES {
            Err(invalid!("it is over the limit of {MAX_REFERENCE_BYTES} bytes"))
        } else if !self.registry.is_none_or(is_host) {
            Err(invalid!("its registry is not a host"))
        } else if !self.path.split('/').all(is_segment) {
            Err(invalid!("its name must be made of a-z, 0-9 and \"._-/\""))
        } else if !self.tag.is_none_or(is_tag) {
            Err(invalid!("its tag must be up to 128 of A-Z, a-z, 0-9 and \"._-\""))
        } else if !self.digest.is_none_or(is_digest) {
            Err(invalid!("its digest must be \"sha256:\" and 64 hex digits"))
        } else {
            Ok(())
        }
    }
}

impl ImageName {
    pub fn untagged(&self) -> &str {
        Parts::of(self.as_str()).untagged
    }

    pub fn digest(&self) -> Option<Digest> {
        Parts::of(self.as_str()).digest?.parse().ok()
    }

    pub fn registry(&self) -> &str {
        let named = Parts::of(self.as_str()).registry;
        named.filter(|host| *host != "index.docker.io").unwrap_or(DOCKER_HUB)
    }

    /// The digest, else the tag.
    pub fn version(&self) -> &str {
        let parts = Parts::of(self.as_str());
        parts.digest.or(parts.tag).unwrap_or("latest")
    }

    pub fn repository(&self) -> String {
        match Parts::of(self.as_str()).path {
            path if self.registry() == DOCKER_HUB && !path.contains('/') => {
                format!("library/{path}")
            }
            path => path.to_owned(),
        }
    }

    /// Its repository in the registry's API. As for Docker, one on loopback speaks plain HTTP.
    pub fn repository_url(&self) -> String {
        let registry = self.registry();
        let host = registry.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
        let host = host.map_or(registry, |(host, _)| host).trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let scheme = if is_local { "http" } else { "https" };
        let registry = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        format!("{scheme}://{registry}/v2/{}", self.repository())
    }
}

/// What an image says of itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Declared {
    /// That of its one `EXPOSE`.
    pub port: Option<u16>,
    pub volumes: BTreeSet<MountPath>,
    pub architectures: BTreeSet<String>,
}

/// A list of platforms names its attestations `unknown`.
pub fn is_architecture(text: &str) -> bool {
    (1..=32).contains(&text.len())
        && text.bytes().all(|b| b.is_ascii_alphanumeric())
        && text != "unknown"
}

pub fn declared(configuration: &[u8]) -> Result<Declared, Invalid> {
    #[derive(Deserialize)]
    struct Document {
        architecture: Option<String>,
        #[serde(default)]
        config: Value,
    }
    let document: Document = serde_json::from_slice(configuration)
        .map_err(|error| invalid!("its configuration cannot be read: {error}"))?;
    let architectures =
        document.architecture.into_iter().filter(|it| is_architecture(it)).collect();
    Ok(Declared { architectures, ..declared_in(&document.config) })
}

/// From the `config` of an image's configuration, which Docker's API calls `Config`. That names no
/// architecture.
pub fn declared_in(config: &Value) -> Declared {
    let keys = |table: &str| config[table].as_object().into_iter().flat_map(|it| it.keys());
    let tcp = keys("ExposedPorts").filter_map(|port| port.trim_end_matches("/tcp").parse().ok());
    let port = match tcp.collect::<Vec<u16>>()[..] {
        [port] if port > 0 => Some(port),
        _ => None,
    };
    let volumes = keys("Volumes").filter_map(|at| format!("/{at}").parse().ok()).collect();
    Declared { port, volumes, architectures: BTreeSet::new() }
}

#[cfg(test)]
mod tests {
    use super::{ImageName, declared};

    #[test]
    fn names_mean_what_they_mean_to_docker() {
        for (name, url, version) in [
            ("postgres", "https://registry-1.docker.io/v2/library/postgres", "latest"),
            ("acme/web:1.2", "https://registry-1.docker.io/v2/acme/web", "1.2"),
            ("docker.io/redis:8", "https://registry-1.docker.io/v2/library/redis", "8"),
            ("ghcr.io/a/b/c:V1", "https://ghcr.io/v2/a/b/c", "V1"),
            ("localhost:5000/web", "http://localhost:5000/v2/web", "latest"),
            ("[::1]:5000/web:x", "http://[::1]:5000/v2/web", "x"),
            ("127.0.0.1.example.com/web", "https://127.0.0.1.example.com/v2/web", "latest"),
        ] {
            let name: ImageName = name.parse().unwrap();
            assert_eq!((name.repository_url().as_str(), name.version()), (url, version));
        }
        for bad in
            ["", "Web", "web:", "web:a b", "a//b", "a/../b", "../b", "web@sha256:12", "a.b?x/c"]
        {
            assert!(bad.parse::<ImageName>().is_err(), "{bad}");
        }
    }

    #[test]
    fn only_a_single_tcp_port_is_a_default() {
        let port = |ports: &str| {
            declared(format!("{{\"config\":{{\"ExposedPorts\":{ports}}}}}").as_bytes())
                .unwrap()
                .port
        };
        assert_eq!(port(r#"{"5432/tcp":{},"53/udp":{}}"#), Some(5432));
        assert_eq!(port(r#"{"80/tcp":{},"443/tcp":{}}"#), None);
        assert_eq!(port("null"), None);
    }
}
