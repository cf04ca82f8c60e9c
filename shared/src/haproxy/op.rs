//! Changes that a running HAProxy worker can make.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::render::{Mode, Server};
use crate::base::proxy_text::{CHECKS_MAP, FileName, Token};

pub const MAX_OPS_PER_CHUNK: usize = 1000;
pub const MAX_CHUNKS: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct ServerRef {
    pub backend: Token,
    pub server: Token,
}

impl fmt::Display for ServerRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.backend, self.server)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Op {
    BackendAdd {
        backend: Token,
        profile: Token,
        mode: Mode,
    },
    BackendPublish {
        backend: Token,
    },
    /// Unpublishes it now, and deletes it once its last server is gone.
    BackendDel {
        backend: Token,
    },
    /// An enabled server gets traffic once HAProxy's own check of it has passed.
    ServerAdd {
        at: ServerRef,
        server: Server,
    },
    ServerEnable {
        at: ServerRef,
    },
    ServerDisable {
        at: ServerRef,
    },
    ServerSetAddress {
        at: ServerRef,
        address: SocketAddr,
    },
    ServerSetWeight {
        at: ServerRef,
        weight: u16,
    },
    /// Sends it no new request, and deletes it once the last one has ended.
    ServerDel {
        at: ServerRef,
    },
    MapAdd {
        map: FileName,
        key: Token,
        value: Token,
    },
    MapSet {
        map: FileName,
        key: Token,
        value: Token,
    },
    MapDel {
        map: FileName,
        key: Token,
    },
    /// Swaps in the file's whole content at once.
    MapReplace {
        map: FileName,
    },
    CertNew {
        file: FileName,
    },
    CertSet {
        file: FileName,
    },
    CertDel {
        file: FileName,
    },
    CaNew {
        file: FileName,
    },
    CaSet {
        file: FileName,
    },
    #[serde(rename = "crtlist_add")]
    CrtListAdd {
        list: FileName,
        certificate: FileName,
        names: Vec<Token>,
    },
    #[serde(rename = "crtlist_del")]
    CrtListDel {
        list: FileName,
        certificate: FileName,
    },
}

/// Every kind of op that the planner composes, and that this version's agent executes.
pub const OP_KINDS: &[&str] = &[
    "backend_add",
    "backend_publish",
    "backend_del",
    "server_add",
    "server_enable",
    "server_disable",
    "server_set_address",
    "server_set_weight",
    "server_del",
    "map_add",
    "map_set",
    "map_del",
    "map_replace",
    "cert_new",
    "cert_set",
    "cert_del",
    "ca_new",
    "ca_set",
    "crtlist_add",
    "crtlist_del",
];

/// Make before break: nothing is named before it exists, or removed before its successor is live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpStage {
    LoadCertificates,
    ListCertificates,
    AddBackends,
    /// A server's first check already reads its entry.
    AddCheckTargets,
    SetCheckTargets,
    AddServers,
    Publish,
    WriteMaps,
    PruneMaps,
    UnlistCertificates,
    DropCertificates,
    DisableServers,
    RemoveServers,
    RemoveBackends,
}

impl Op {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::BackendAdd { .. } => "backend_add",
            Self::BackendPublish { .. } => "backend_publish",
            Self::BackendDel { .. } => "backend_del",
            Self::ServerAdd { .. } => "server_add",
            Self::ServerEnable { .. } => "server_enable",
            Self::ServerDisable { .. } => "server_disable",
            Self::ServerSetAddress { .. } => "server_set_address",
            Self::ServerSetWeight { .. } => "server_set_weight",
            Self::ServerDel { .. } => "server_del",
            Self::MapAdd { .. } => "map_add",
            Self::MapSet { .. } => "map_set",
            Self::MapDel { .. } => "map_del",
            Self::MapReplace { .. } => "map_replace",
            Self::CertNew { .. } => "cert_new",
            Self::CertSet { .. } => "cert_set",
            Self::CertDel { .. } => "cert_del",
            Self::CaNew { .. } => "ca_new",
            Self::CaSet { .. } => "ca_set",
            Self::CrtListAdd { .. } => "crtlist_add",
            Self::CrtListDel { .. } => "crtlist_del",
        }
    }

    pub fn stage(&self) -> OpStage {
        match self {
            Self::CertNew { .. }
            | Self::CertSet { .. }
            | Self::CaNew { .. }
            | Self::CaSet { .. } => OpStage::LoadCertificates,
            Self::CrtListAdd { .. } => OpStage::ListCertificates,
            Self::CrtListDel { .. } => OpStage::UnlistCertificates,
            Self::CertDel { .. } => OpStage::DropCertificates,
            Self::BackendAdd { .. } => OpStage::AddBackends,
            Self::MapAdd { map, .. } | Self::MapReplace { map } if map.as_str() == CHECKS_MAP => {
                OpStage::AddCheckTargets
            }
            Self::MapSet { map, .. } if map.as_str() == CHECKS_MAP => OpStage::SetCheckTargets,
            Self::ServerAdd { .. } | Self::ServerEnable { .. } | Self::ServerSetAddress { .. } => {
                OpStage::AddServers
            }
            Self::ServerSetWeight { weight: 0, .. } | Self::ServerDisable { .. } => {
                OpStage::DisableServers
            }
            Self::ServerSetWeight { .. } => OpStage::AddServers,
            Self::BackendPublish { .. } => OpStage::Publish,
            Self::MapAdd { .. } | Self::MapSet { .. } | Self::MapReplace { .. } => {
                OpStage::WriteMaps
            }
            Self::MapDel { .. } => OpStage::PruneMaps,
            Self::ServerDel { .. } => OpStage::RemoveServers,
            Self::BackendDel { .. } => OpStage::RemoveBackends,
        }
    }

    pub fn server(&self) -> Option<&ServerRef> {
        match self {
            Self::ServerAdd { at, .. }
            | Self::ServerEnable { at }
            | Self::ServerDisable { at }
            | Self::ServerSetAddress { at, .. }
            | Self::ServerSetWeight { at, .. }
            | Self::ServerDel { at } => Some(at),
            Self::BackendAdd { .. }
            | Self::BackendPublish { .. }
            | Self::BackendDel { .. }
            | Self::MapAdd { .. }
            | Self::MapSet { .. }
            | Self::MapDel { .. }
            | Self::MapReplace { .. }
            | Self::CertNew { .. }
            | Self::CertSet { .. }
            | Self::CertDel { .. }
            | Self::CaNew { .. }
            | Self::CaSet { .. }
            | Self::CrtListAdd { .. }
            | Self::CrtListDel { .. } => None,
        }
    }

    /// The backend or the file that the op changes.
    pub fn subject(&self) -> OpSubject<'_> {
        match self {
            Self::BackendAdd { backend, .. }
            | Self::BackendPublish { backend }
            | Self::BackendDel { backend } => OpSubject::Backend(backend),
            Self::ServerAdd { at, .. }
            | Self::ServerEnable { at }
            | Self::ServerDisable { at }
            | Self::ServerSetAddress { at, .. }
            | Self::ServerSetWeight { at, .. }
            | Self::ServerDel { at } => OpSubject::Backend(&at.backend),
            Self::MapAdd { map, .. }
            | Self::MapSet { map, .. }
            | Self::MapDel { map, .. }
            | Self::MapReplace { map } => OpSubject::File(map),
            Self::CertNew { file }
            | Self::CertSet { file }
            | Self::CertDel { file }
            | Self::CaNew { file }
            | Self::CaSet { file } => OpSubject::File(file),
            Self::CrtListAdd { list, .. } | Self::CrtListDel { list, .. } => OpSubject::File(list),
        }
    }
}

pub enum OpSubject<'a> {
    Backend(&'a Token),
    File(&'a FileName),
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.kind())?;
        match self {
            Self::BackendAdd { backend, .. }
            | Self::BackendPublish { backend }
            | Self::BackendDel { backend } => write!(f, "{backend}"),
            Self::ServerAdd { at, server } => write!(f, "{at} {}", server.address),
            Self::ServerSetAddress { at, address } => write!(f, "{at} {address}"),
            Self::ServerSetWeight { at, weight } => write!(f, "{at} {weight}"),
            Self::ServerEnable { at } | Self::ServerDisable { at } | Self::ServerDel { at } => {
                write!(f, "{at}")
            }
            Self::MapAdd { map, key, value } | Self::MapSet { map, key, value } => {
                write!(f, "{map} {key} {value}")
            }
            Self::MapDel { map, key } => write!(f, "{map} {key}"),
            Self::MapReplace { map: file }
            | Self::CertNew { file }
            | Self::CertSet { file }
            | Self::CertDel { file }
            | Self::CaNew { file }
            | Self::CaSet { file } => write!(f, "{file}"),
            Self::CrtListAdd { list, certificate, .. } | Self::CrtListDel { list, certificate } => {
                write!(f, "{list} {certificate}")
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HaproxyVersion {
    pub major: u16,
    pub minor: u16,
}

impl HaproxyVersion {
    pub const OLDEST_SUPPORTED: Self = Self { major: 2, minor: 6 };
}

/// Takes "3.4" as well as "2.6.12-1+deb12u3".
impl std::str::FromStr for HaproxyVersion {
    type Err = crate::base::text::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut numbers = text.trim().split(['.', '-']).map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self { major, minor }),
            _ => Err(crate::invalid!(
                "{} is not a version such as 3.4",
                crate::base::text::quoted(text)
            )),
        }
    }
}

impl fmt::Display for HaproxyVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// What a worker and its agent can do at run time.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Capabilities {
    pub dynamic_servers: bool,
    pub init_state: bool,
    pub dynamic_backends: bool,
    /// The largest certificate or CA file, in bytes, that its socket takes.
    pub largest_payload: usize,
    pub op_kinds: BTreeSet<String>,
}

impl Capabilities {
    pub fn of(version: HaproxyVersion) -> Self {
        let since = |major, minor| version >= HaproxyVersion { major, minor };
        Self {
            dynamic_servers: since(2, 6),
            init_state: since(3, 1),
            dynamic_backends: since(3, 4),
            largest_payload: if since(3, 4) { 120_000 } else { 15_000 },
            op_kinds: OP_KINDS.iter().map(|kind| (*kind).to_owned()).collect(),
        }
    }
}
