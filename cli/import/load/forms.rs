//! Compose has a short and a long form for most things. Here each gets one.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use shared::base::text::quoted;
use shared::fleet_file::FileError;

use super::node::{Content, Node};
use super::variables::Place;

/// A map, or a list of `NAME=value` and `NAME`.
#[rustfmt::skip]
const MAPS: [&str; 7] =
    ["environment", "labels", "sysctls", "depends_on", "networks", "build.args", "deploy.labels"];
/// A list, or one value.
const LISTS: [&str; 4] = ["env_file", "dns", "dns_search", "tmpfs"];

/// So that two definitions of a service can be merged, however each is written.
pub fn unify(service: &mut Node) -> Result<(), FileError> {
    if let Some(build) = service.get_mut("build").filter(|build| build.raw().is_ok()) {
        build.value = Content::Map(vec![("context".into(), build.with(build.value.clone()))]);
    }
    for path in MAPS {
        let node = path.split('.').try_fold(&mut *service, |node, key| node.get_mut(key));
        if let Some(node) = node.filter(|node| !node.is_map() && !node.is_null()) {
            node.value = Content::Map(pairs(node.items())?);
        }
    }
    for key in LISTS {
        if let Some(node) = service.get_mut(key).filter(|node| node.raw().is_ok()) {
            node.value = Content::List(vec![node.with(node.value.clone())]);
        }
    }
    if let Some(hosts) = service.get_mut("extra_hosts").filter(|hosts| hosts.is_map()) {
        let mut lines = Vec::new();
        for (host, addresses) in hosts.entries() {
            for address in addresses.items() {
                lines.push(address.with(Content::Text(format!("{host}={}", address.raw()?))));
            }
        }
        hosts.value = Content::List(lines);
    }
    Ok(())
}

/// Of two with one name, the later stands.
fn pairs(items: &[Node]) -> Result<Vec<(String, Node)>, FileError> {
    let (mut pairs, mut seen) = (Vec::new(), std::collections::BTreeSet::new());
    for item in items.iter().rev() {
        let (name, value) = match item.raw()?.split_once('=') {
            Some((name, value)) if !name.contains('$') => (name.into(), Some(value.into())),
            Some((name, value)) if name.matches('{').count() == name.matches('}').count() => {
                (item.with(Content::Text(name.into())).text()?, Some(value.into()))
            }
            _ => match item.text()?.split_once('=') {
                Some((name, value)) => (name.into(), Some(value.replace('$', "$$"))),
                None => (item.text()?, None),
            },
        };
        if !name.is_empty() && seen.insert(name.clone()) {
            pairs.push((name, item.with(value.map_or(Content::Null, Content::Text))));
        }
    }
    pairs.reverse();
    Ok(pairs)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Udp,
}

/// An entry of `ports` or `expose`.
#[derive(Debug, PartialEq)]
pub struct PortMapping {
    pub inner: RangeInclusive<u16>,
    pub transport: Transport,
    /// The first on the host, unless Docker chooses.
    pub outer: Option<u16>,
    /// Unless it is every address.
    pub address: Option<IpAddr>,
}

impl PortMapping {
    pub fn read(node: &Node) -> Result<Self, FileError> {
        let written = if node.is_map() {
            let [address, outer, inner, protocol] = ["host_ip", "published", "target", "protocol"]
                .map(|key| node.text_at(key).map(Option::unwrap_or_default));
            format!("{}:{}:{}/{}", address?, outer?, inner?, protocol?)
        } else {
            node.text()?
        };
        Self::parse(&written).ok_or_else(|| {
            node.error(format_args!(
                "{} is not a TCP or UDP port such as 8080:80",
                quoted(&written)
            ))
        })
    }

    pub fn parse(written: &str) -> Option<Self> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?).filter(|it| !it.is_empty())
        };
        let (ports, protocol) = written.trim().split_once('/').unwrap_or((written.trim(), ""));
        let transport = match &*protocol.to_lowercase() {
            "" | "tcp" => Transport::Tcp,
            "udp" => Transport::Udp,
            _ => return None,
        };
        let mut parts = ports.rsplitn(3, ':');
        let inner = range(parts.next()?).filter(|inner| *inner.start() > 0)?;
        let outer = match parts.next() {
            None | Some("" | "0") => None,
            Some(outer) => Some(*range(outer)?.start()),
        };
        let address = match parts.next().map(|address| address.trim_matches(['[', ']'])) {
            None | Some("") => None,
            Some(address) => {
                Some(address.parse::<IpAddr>().ok()?).filter(|it| !it.is_unspecified())
            }
        };
        Some(Self { inner, transport, outer, address })
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum MountSource {
    Anonymous,
    Named(String),
    /// As written.
    Bind(String),
    Tmpfs,
    /// Such as `image` or `npipe`.
    Other(String),
}

/// An entry of a service's `volumes`.
#[derive(Clone)]
pub struct VolumeMount {
    pub source: MountSource,
    pub target: String,
    pub is_read_only: bool,
    /// If it is a volume: while empty, it gets what the image has there.
    pub is_filled: bool,
    pub from: Node,
}

impl VolumeMount {
    pub fn read(from: &Node) -> Result<Self, FileError> {
        let (source, target, options) =
            if from.is_map() { Self::long(from)? } else { Self::short(from)? };
        let parts: Vec<_> = target.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.is_empty() {
            return Err(from.error("this mount names no path in the container"));
        }
        Ok(Self {
            source,
            target: format!("/{}", parts.join("/")),
            is_read_only: options.iter().any(|it| it == "ro"),
            is_filled: options.iter().all(|it| it != "nocopy"),
            from: from.clone(),
        })
    }

    fn long(from: &Node) -> Result<(MountSource, String, Vec<String>), FileError> {
        let source = from.get("source").map(|it| it.filled(Place::Path)).transpose()?;
        let source = match (from.text_at("type")?.as_deref(), source) {
            (Some("bind"), Some(path)) => MountSource::Bind(path),
            (Some("tmpfs"), _) => MountSource::Tmpfs,
            (Some("volume") | None, Some(name)) => MountSource::Named(name),
            (Some("volume") | None, None) => MountSource::Anonymous,
            (Some(other), _) => MountSource::Other(other.into()),
        };
        let options = [(from.is_on("read_only")?, "ro"), (from.is_on("volume.nocopy")?, "nocopy")];
        let options = options.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| name.into());
        Ok((source, from.text_at("target")?.unwrap_or_default(), options.collect()))
    }

    fn short(from: &Node) -> Result<(MountSource, String, Vec<String>), FileError> {
        let written = from.filled(Place::Path)?;
        let has_drive =
            matches!(written.as_bytes(), [letter, b':', b'\\', ..] if letter.is_ascii_alphabetic());
        let (drive, rest) = written.split_at(if has_drive { 2 } else { 0 });
        let (source, rest) = match rest.split_once(':') {
            Some((_, "ro" | "rw")) | None => ("", rest),
            Some(parts) => parts,
        };
        let (target, options) = rest.split_once(':').unwrap_or((rest, ""));
        let source = match source {
            _ if has_drive => MountSource::Other(format!("{drive}{source}")),
            "" => MountSource::Anonymous,
            path if path.starts_with(['.', '/', '~']) => MountSource::Bind(path.into()),
            name => MountSource::Named(name.into()),
        };
        Ok((source, target.into(), options.split(',').map(String::from).collect()))
    }
}

/// An entry of a service's `secrets` or `configs`: its name, and where the container finds it.
pub fn granted(kind: &str, node: &Node) -> Result<(String, String), FileError> {
    let name = node.get("source").unwrap_or(node).text()?;
    let target = node.text_at("target")?.unwrap_or(name.clone());
    let folder = if kind == "secrets" { "/run/secrets/" } else { "/" };
    Ok((name, if target.starts_with('/') { target } else { format!("{folder}{target}") }))
}

/// Of an entry of the top-level `volumes`: the folder that it stands for, if any.
pub fn bound_device(volume: &Node) -> Result<Option<&Node>, FileError> {
    let options = volume.text_at("driver_opts.o")?.unwrap_or_default();
    let is_bind = options.split(',').any(|it| matches!(it.trim(), "bind" | "rbind"));
    Ok(volume.at("driver_opts.device").filter(|_| is_bind))
}
