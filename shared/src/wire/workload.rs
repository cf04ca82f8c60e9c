//! What a node does for its replicas beside running them: pulls, measurements and volume copies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;
use crate::base::ids::{Epoch, NodeId, OperationId, ReplicaId, ServiceName};
use crate::base::units::Size;
use crate::spec::container::ContainerOptions;
use crate::spec::image::Image;
use crate::spec::secret::{Delivery, SecretName};
use crate::spec::volume::{HostPath, MountPath, VolumeId};

pub type Deliveries = BTreeMap<SecretName, Delivery>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WantedContainer {
    pub image: Image,
    /// Inside the container. The replica's `listen` is where it is published.
    #[serde(default)]
    pub port: Option<u16>,
    #[serde(flatten)]
    pub options: ContainerOptions<String>,
    /// Volumes of its image whose data goes with the container.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub scratch: BTreeSet<MountPath>,
}

/// An operation's next try is another pull, so an old failure never counts against it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct PullId {
    pub operation: OperationId,
    pub service: ServiceName,
}

/// An image that the node is to have before any replica needs it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Pull {
    pub id: PullId,
    pub image: Image,
    pub artifact: Option<Digest>,
    pub secrets: Deliveries,
}

/// A pull that has ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Pulled {
    pub id: PullId,
    pub problem: Option<String>,
}

/// What one node has measured of one replica: as its proxy, as its host, or both.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Gauge {
    pub replica: ReplicaId,
    pub request_count: u64,
    /// Answers with a 5xx status, broken answers and failed connections.
    pub error_count: u64,
    /// Thousandths of a request, on average over the last second.
    pub milli_in_flight: u64,
    pub millicpu: Option<u64>,
}

/// What one pass over a volume has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Copied {
    pub sent: Size,
    pub size: Size,
}

/// The body of `POST /v1/volume/copy`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CopyOrder {
    pub source: Source,
    /// As the node that makes it is to store it.
    pub copy: VolumeId,
    pub pass: Pass,
    /// That of the coordinator which orders it.
    pub epoch: Epoch,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// `volume` is named as that node stores it.
    Node { node: NodeId, address: SocketAddr, volume: VolumeId },
    /// On the host that makes the copy.
    Folder(HostPath),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pass {
    /// The data is in use, so it only brings the copy close.
    First,
    /// The data is at rest, and the copy becomes equal to it.
    Last,
}

/// Lets one other node read one volume, for as long as the wanted set has it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReadGrant {
    pub volume: VolumeId,
    pub reader: NodeId,
}

/// Data at a `VOLUME` of an image, which its service neither lists nor gives up.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ImageVolume {
    pub replica: ReplicaId,
    pub at: MountPath,
    /// Where the node puts it once the replica has gone.
    pub kept_as: VolumeId,
    /// It is there by now.
    pub is_left: bool,
    /// Why it is not, though the replica has gone.
    pub problem: Option<String>,
}

/// Of `GET /v1/volume/stamps`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StampsQuery {
    pub volume: VolumeId,
    /// The one that follows.
    pub pass: Pass,
}

/// Hashes of a file's path, and of what changes whenever the file does.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Stamp(pub u64, pub u64);

/// Of `POST /v1/volume/read`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ReadQuery {
    pub volume: VolumeId,
    /// `last` if the reader's rsync compares every file's content.
    pub pass: Pass,
    /// What the reader's rsync says that it can do.
    pub abilities: String,
}
