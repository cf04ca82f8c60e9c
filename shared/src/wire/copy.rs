//! Copies of volumes: the order to make one, and what its two nodes say to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{Epoch, InstantId, NodeId, StandbyId, VolumeName};
use crate::base::text::{Invalid, checked_text, quoted};
use crate::base::units::{Period, Size, Timestamp};
use crate::spec::secret::Opaque;
use crate::spec::volume::{HostPath, SlotId, VolumeId};
use crate::{invalid, serde_as_text};

/// What one pass over a volume has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Copied {
    pub sent: Size,
    /// Unknown for a snapshot.
    pub size: Option<Size>,
}

impl std::iter::Sum for Copied {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self { sent: Size(0), size: Some(Size(0)) }, |sum, it| Self {
            sent: Size(sum.sent.0.saturating_add(it.sent.0)),
            size: sum.size.zip(it.size).map(|(a, b)| Size(a.0.saturating_add(b.0))),
        })
    }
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Peer {
    pub node: NodeId,
    pub address: SocketAddr,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Node {
        owner: Peer,
        /// One on the node that makes the copy, so that only what it lacks is sent.
        seed: Option<StandbyId>,
    },
    /// On the host that makes the copy.
    Folder(HostPath),
    /// On that host too.
    Standby(StandbyId),
    /// The planner names the backup; only the sender adds the repository.
    Backup { backup: BackupId, repository: Option<Repository> },
}

checked_text!(
    /// restic's id of a snapshot, or its beginning.
    BackupId,
    |text| {
        let is_hex = text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        if is_hex && (4..=64).contains(&text.len()) {
            return Ok(text.to_owned());
        }
        Err(invalid!("{} is not a backup's id; `tidewall volume backups` lists them", quoted(text)))
    }
);

impl BackupId {
    pub fn short(&self) -> &str {
        self.0.get(..8).unwrap_or(&self.0)
    }
}

/// All that restic needs to open one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Repository {
    pub place: String,
    pub password: Opaque,
    pub env: BTreeMap<String, Opaque>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pass {
    /// The data is in use, so it only brings the copy close.
    First,
    /// The data is at rest, and the copy becomes equal to it.
    Last,
}

/// A slot's volumes, as their node has them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SlotData {
    pub slot: SlotId,
    pub volumes: BTreeMap<VolumeName, StoredVolume>,
    pub max_freeze: Period,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StoredVolume {
    pub stored_as: VolumeId,
    pub host_path: Option<HostPath>,
}

/// What a slot's volumes are read for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Move,
    Backup,
    Standby(StandbyId),
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Move => f.write_str("move"),
            Self::Backup => f.write_str("backup"),
            Self::Standby(id) => id.fmt(f),
        }
    }
}

impl FromStr for Purpose {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text {
            "move" => Ok(Self::Move),
            "backup" => Ok(Self::Backup),
            id => id.parse().map(Self::Standby),
        }
    }
}

serde_as_text!(Purpose, "`move`, `backup`, or a standby's id.");

/// Lets one other node read one slot's volumes, for as long as the wanted set has it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReadGrant {
    pub reader: NodeId,
    pub purpose: Purpose,
    pub data: SlotData,
}

/// Hashes of how a file looks, which a copy shares, and of what changes whenever the file does.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Stamp(pub u64, pub u64);

pub type Stamps = BTreeSet<Stamp>;

/// The instants that a reader has as btrfs snapshots. `None` if it cannot receive one.
pub type Received = Option<BTreeSet<InstantId>>;

/// The body of `POST /v1/volume/pass`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PassRequest {
    pub volume: VolumeId,
    pub pass: Pass,
    pub received: Received,
}

/// The body of `POST /v1/volume/instant`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct InstantRequest {
    pub slot: SlotId,
    pub standby: StandbyId,
    pub received: Received,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct OfferedInstant {
    pub id: InstantId,
    pub at: Timestamp,
    pub volumes: BTreeMap<VolumeName, Offer>,
}

/// How a volume can be read.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Offer {
    /// By btrfs's own stream, of what differs from `parent`.
    Snapshot { instant: InstantId, parent: Option<InstantId> },
    /// By rsync.
    Files(Survey),
}

/// What is known of a folder's files without reading them.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Survey {
    /// Any later change to a file changes its stamp. One for which that is not certain has none.
    pub stamps: Stamps,
    /// The room that they all take.
    pub size: Size,
}

/// Of `POST /v1/volume/read`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ReadQuery {
    pub volume: VolumeId,
    pub purpose: Purpose,
    /// Without it, the volume itself is read, which only a move may do.
    pub instant: Option<InstantId>,
    pub parent: Option<InstantId>,
    /// What the reader's rsync says that it can do. Without it, the answer is btrfs's stream.
    pub abilities: Option<String>,
}
