//! What a node does for its replicas beside running them: pulls, measurements and volume copies.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::ids::{OperationId, ReplicaId, ServiceName};
use crate::image::{ContainerUser, Image};
use crate::secret::{Delivery, SecretName};
use crate::units::Size;

pub type Deliveries = BTreeMap<SecretName, Delivery>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WantedContainer {
    pub image: Image,
    /// Inside the container. The replica's `listen` is where it is published.
    #[serde(default)]
    pub port: Option<u16>,
    #[serde(default)]
    pub user: Option<ContainerUser>,
    #[serde(default)]
    pub entrypoint: Option<Vec<String>>,
    #[serde(default)]
    pub init: bool,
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

/// The answer to a volume's changes, once the copy has been read back and found equal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Copied {
    pub sent: Size,
    pub size: Size,
}

/// Names a volume as its node stores it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct VolumeQuery {
    pub volume: crate::volume::VolumeId,
    /// That of the coordinator which makes the copy.
    pub epoch: crate::ids::Epoch,
}
