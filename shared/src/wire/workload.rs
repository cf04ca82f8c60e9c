//! What a node does for its replicas beside running them: pulls, measurements and images' volumes.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;
use crate::base::ids::{OperationId, ReplicaId, ServiceName};
use crate::spec::container::ContainerOptions;
use crate::spec::image::Image;
use crate::spec::secret::{Delivery, SecretName};
use crate::spec::volume::{MountPath, VolumeId};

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
    /// The archives of the service's shipped files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<Digest>,
}

impl Pull {
    pub fn artifacts(&self) -> impl Iterator<Item = Digest> {
        let layers = self.image.layers().iter().map(|layer| layer.digest);
        self.artifact.into_iter().chain(layers).chain(self.files.iter().copied())
    }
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
