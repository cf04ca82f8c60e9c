//! What an operator can ask for, and the kinds of plan that answer it.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Destination;
use crate::api::backups::StoredBackup;
use crate::base::ids::{NodeName, ProjectName, Revision, SecretVersion, ServiceName, Slot};
use crate::fleet_file::FleetFile;
use crate::spec::placement::Label;
use crate::spec::secret::SecretName;
use crate::spec::volume::{SlotId, VolumeId};

/// What the operator asked for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "mode", rename_all = "snake_case")]
pub enum Intent {
    Apply {
        file: FleetFile,
        prune: bool,
        /// Lets a slot begin on other data than it had.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        start_empty: bool,
    },
    Scale {
        service: ServiceName,
        count: u32,
    },
    Restart {
        service: ServiceName,
    },
    Remove {
        service: ServiceName,
    },
    /// Its services and jobs, and its secrets unless it leaves data.
    RemoveProject {
        project: ProjectName,
    },
    DrainProxy {
        proxy: NodeName,
    },
    ReturnProxy {
        proxy: NodeName,
    },
    /// Reloads every proxy into this version's format of configuration.
    UpgradeProxies,
    /// Closes replicas' ports to strangers and to services that do not use them, in a fleet from before there was a firewall.
    EnableFirewall,
    /// Joins the nodes by WireGuard, and replaces every replica with one that listens only there.
    EnableMesh {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        network: Option<crate::wire::mesh::MeshNetwork>,
    },
    /// Replaces the CA and the sealing keys, or goes on with a rotation that has stopped.
    RotateCa {
        /// The old CA stays in use until the approver has a certificate of the new one.
        #[serde(default)]
        awaits_approver: bool,
    },
    /// Takes every host to one of these, each as `GET /v1/packages/{digest}` has given it.
    Upgrade {
        packages: Vec<crate::wire::package::Package>,
    },
    Cordon {
        nodes: Vec<NodeName>,
    },
    Uncordon {
        nodes: Vec<NodeName>,
    },
    Drain {
        nodes: Vec<NodeName>,
        #[serde(default)]
        stop_persistent: bool,
        /// Persistent slots are migrated, where they can be.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        move_volumes: bool,
        /// Where slots must go. The others are placed as usual.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        destinations: Vec<Destination>,
    },
    Recycle {
        nodes: Vec<NodeName>,
        /// Before any other node of their groups.
        #[serde(default)]
        first: bool,
        /// Also outside the window.
        #[serde(default)]
        now: bool,
    },
    Reboot {
        nodes: Vec<NodeName>,
        #[serde(default)]
        now: bool,
        #[serde(default)]
        stop_persistent: bool,
    },
    Protect {
        nodes: Vec<NodeName>,
    },
    Unprotect {
        nodes: Vec<NodeName>,
    },
    Rebalance {
        #[serde(default)]
        max_moves: Option<u32>,
    },
    /// Moves off a node all that has somewhere to go, and leaves the rest.
    Evacuate {
        node: NodeName,
    },
    /// Brings back the slots that a shutdown has moved off a node.
    BringBack {
        node: NodeName,
    },
    /// A label without a value is taken off.
    Label {
        nodes: Vec<NodeName>,
        labels: BTreeMap<Label, Option<Label>>,
    },
    RemoveNodes {
        nodes: Vec<NodeName>,
        #[serde(default)]
        force: bool,
    },
    /// Each is `SERVICE/SLOT/NAME`, or its first one or two parts.
    PurgeVolumes {
        volumes: Vec<String>,
    },
    /// Gives a volume's data another name. What uses the old one runs on.
    RenameVolume {
        from: VolumeId,
        to: VolumeId,
    },
    /// Makes a volume that is lost, or new, from a copy of a folder on a node's host.
    AttachVolume {
        volume: VolumeId,
        to: NodeName,
        from: crate::spec::volume::HostPath,
    },
    /// By default to the last definition that differs and did not fail.
    Rollback {
        service: ServiceName,
        #[serde(default)]
        to: Option<Revision>,
    },
    /// Puts a value in force that `PUT /v1/secrets/{name}` has stored.
    SetSecret {
        name: SecretName,
        version: SecretVersion,
        #[serde(default)]
        project: Option<ProjectName>,
    },
    RemoveSecret {
        name: SecretName,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        project: Option<ProjectName>,
    },
    /// Returns to the value before.
    RollbackSecret {
        name: SecretName,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        project: Option<ProjectName>,
    },
    Migrate {
        service: ServiceName,
        slot: Slot,
        to: NodeName,
    },
    /// Replaces a slot's data with one of those that `GET /v1/backups` lists.
    Restore {
        slot: SlotId,
        backup: StoredBackup,
        /// By default the slot's own node, if that is there.
        #[serde(default)]
        to: Option<NodeName>,
        /// The operator's word that the slot's node, which is lost, runs nothing.
        #[serde(default)]
        host_is_off: bool,
    },
    /// Has a slot whose node is lost go on from a standby copy.
    Promote {
        slot: SlotId,
        /// By default the node with the newest copy.
        #[serde(default)]
        to: Option<NodeName>,
        #[serde(default)]
        host_is_off: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Apply,
    Scale,
    Restart,
    Remove,
    DrainProxy,
    ReturnProxy,
    UpgradeProxies,
    Upgrade,
    Cordon,
    Uncordon,
    Drain,
    Rebalance,
    Label,
    RemoveNodes,
    PurgeVolumes,
    RenameVolume,
    AttachVolume,
    EnableFirewall,
    Recycle,
    Reboot,
    Protect,
    Unprotect,
    Rollback,
    SetSecret,
    RemoveSecret,
    RollbackSecret,
    Migrate,
    Restore,
    Promote,
    EnableMesh,
    RotateCa,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Apply => "apply",
            Self::Scale => "scale",
            Self::Restart => "restart",
            Self::Remove => "remove",
            Self::DrainProxy => "proxy drain",
            Self::ReturnProxy => "proxy return",
            Self::UpgradeProxies => "proxy upgrade",
            Self::Upgrade => "upgrade",
            Self::Cordon => "node cordon",
            Self::Uncordon => "node uncordon",
            Self::Drain => "node drain",
            Self::Rebalance => "rebalance",
            Self::Label => "node label",
            Self::RemoveNodes => "node rm",
            Self::PurgeVolumes => "volume purge",
            Self::Recycle => "node recycle",
            Self::Reboot => "node reboot",
            Self::Protect => "node protect",
            Self::Unprotect => "node unprotect",
            Self::Rollback => "rollback",
            Self::SetSecret => "secret set",
            Self::RemoveSecret => "secret rm",
            Self::Migrate => "volume migrate",
            Self::Restore => "volume restore",
            Self::Promote => "volume promote",
            Self::RenameVolume => "volume rename",
            Self::AttachVolume => "volume attach",
            Self::EnableFirewall => "firewall enable",
            Self::EnableMesh => "mesh enable",
            Self::RollbackSecret => "secret rollback",
            Self::RotateCa => "cert rotate-ca",
        })
    }
}

impl Intent {
    pub fn mode(&self) -> Mode {
        match self {
            Self::Apply { .. } => Mode::Apply,
            Self::Scale { .. } => Mode::Scale,
            Self::Restart { .. } => Mode::Restart,
            Self::Remove { .. } | Self::RemoveProject { .. } => Mode::Remove,
            Self::DrainProxy { .. } => Mode::DrainProxy,
            Self::ReturnProxy { .. } => Mode::ReturnProxy,
            Self::UpgradeProxies => Mode::UpgradeProxies,
            Self::Upgrade { .. } => Mode::Upgrade,
            Self::Cordon { .. } => Mode::Cordon,
            Self::Uncordon { .. } => Mode::Uncordon,
            Self::Drain { .. } => Mode::Drain,
            Self::Rebalance { .. } | Self::Evacuate { .. } | Self::BringBack { .. } => {
                Mode::Rebalance
            }
            Self::Label { .. } => Mode::Label,
            Self::RemoveNodes { .. } => Mode::RemoveNodes,
            Self::PurgeVolumes { .. } => Mode::PurgeVolumes,
            Self::Recycle { .. } => Mode::Recycle,
            Self::Reboot { .. } => Mode::Reboot,
            Self::Protect { .. } => Mode::Protect,
            Self::Unprotect { .. } => Mode::Unprotect,
            Self::Rollback { .. } => Mode::Rollback,
            Self::SetSecret { .. } => Mode::SetSecret,
            Self::RemoveSecret { .. } => Mode::RemoveSecret,
            Self::Migrate { .. } => Mode::Migrate,
            Self::Restore { .. } => Mode::Restore,
            Self::Promote { .. } => Mode::Promote,
            Self::RenameVolume { .. } => Mode::RenameVolume,
            Self::AttachVolume { .. } => Mode::AttachVolume,
            Self::EnableFirewall => Mode::EnableFirewall,
            Self::EnableMesh { .. } => Mode::EnableMesh,
            Self::RollbackSecret { .. } => Mode::RollbackSecret,
            Self::RotateCa { .. } => Mode::RotateCa,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PlanKind {
    Deployment,
    /// It changes nodes, or where slots are, and no definition.
    Movement,
}

impl Mode {
    /// Whether it asks for removals or reboots, each of which has operations of its own.
    pub fn is_upkeep(self) -> bool {
        matches!(self, Self::Recycle | Self::Reboot)
    }

    pub fn kind(self) -> PlanKind {
        match self {
            Self::Apply
            | Self::Scale
            | Self::Restart
            | Self::Remove
            | Self::Upgrade
            | Self::DrainProxy
            | Self::ReturnProxy
            | Self::UpgradeProxies
            | Self::EnableFirewall
            | Self::EnableMesh
            | Self::Rollback
            | Self::SetSecret
            | Self::RollbackSecret
            | Self::RotateCa
            | Self::RemoveSecret => PlanKind::Deployment,
            Self::Cordon
            | Self::Uncordon
            | Self::Drain
            | Self::Rebalance
            | Self::Label
            | Self::RemoveNodes
            | Self::PurgeVolumes
            | Self::Recycle
            | Self::Reboot
            | Self::Protect
            | Self::Unprotect
            | Self::RenameVolume
            | Self::AttachVolume
            | Self::Restore
            | Self::Promote
            | Self::Migrate => PlanKind::Movement,
        }
    }
}
