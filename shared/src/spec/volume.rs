//! Data that stays on one node, and outlives the replicas that use it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{BrokenRule, require};
use crate::base::ids::{ServiceName, Slot, VolumeName};
use crate::base::text::{Invalid, checked_text, quoted};
use crate::{invalid, serde_as_text};

pub const MAX_VOLUMES: usize = 32;
const MAX_PATH_BYTES: usize = 1024;

/// Without `.` and repeated or closing slashes.
fn parts_of(path: &str) -> Result<Vec<&str>, Invalid> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let fault = if path.len() > MAX_PATH_BYTES {
        format!("is over the limit of {MAX_PATH_BYTES} bytes")
    } else if path.contains(char::is_control) {
        "holds a control character".into()
    } else if parts.contains(&"..") {
        "holds \"..\"".into()
    } else if parts.is_empty() {
        "names no folder of its own".into()
    } else {
        return Ok(parts);
    };
    Err(invalid!("{} {fault}", quoted(path)))
}

checked_text!(
    /// Where a replica finds a volume or a file: within its working folder, or absolute in a container.
    MountPath,
    |text| Ok(format!("{}{}", if text.starts_with('/') { "/" } else { "" }, parts_of(text)?.join("/")))
);

impl MountPath {
    pub(crate) fn check(&self, in_container: bool, key: &'static str) -> Result<(), BrokenRule> {
        let path = quoted(self.as_str());
        match (self.as_str().starts_with('/'), in_container) {
            (true, false) if key == "volumes" => require(
                false,
                key,
                format_args!(
                    "{path} must be relative to the replica's working folder, such as \"data\". To use a \
                 folder of the host, write {{ at = \"data\", host_path = {path} }}"
                ),
            ),
            (true, false) => require(
                false,
                key,
                format_args!("{path} must be relative to the replica's working folder"),
            ),
            (false, true) => require(
                false,
                key,
                format_args!("{path} must be an absolute path within the container"),
            ),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_within(&self, outer: &Self) -> bool {
        format!("{self}/").starts_with(&format!("{outer}/"))
    }
}

checked_text!(HostPath, |text| {
    if text.starts_with('/') {
        Ok(format!("/{}", parts_of(text)?.join("/")))
    } else {
        Err(invalid!("{} is not an absolute path", quoted(text)))
    }
});

checked_text!(
    /// Any absolute path, also `/`.
    AbsolutePath,
    |text| match text {
        "/" => Ok(text.to_owned()),
        _ => text.parse::<HostPath>().map(|path| path.to_string()),
    }
);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Mount {
    pub at: MountPath,
    /// A folder that the host already has. It is never created or deleted.
    pub host_path: Option<HostPath>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// While it is empty, it is filled with what the container's image has at that path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub from_image: bool,
}

/// A volume of another service, the *lender*, which has it under the same name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Borrowed {
    pub at: MountPath,
    pub from: ServiceName,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// While it is empty, it is filled with what the container's image has at that path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub from_image: bool,
}

/// A lender has no other.
pub const LENDING_SLOT: Slot = Slot(1);

impl Borrowed {
    pub fn as_mount(&self) -> Mount {
        let Self { at, read_only, from_image, from: _ } = self.clone();
        Mount { at, host_path: None, read_only, from_image }
    }
}

/// Docker mounts one within another; a process has links, which cannot be.
pub(crate) fn check(
    volumes: &BTreeMap<VolumeName, Mount>,
    in_container: bool,
) -> Result<(), BrokenRule> {
    require(volumes.len() <= MAX_VOLUMES, "volumes", format_args!("the limit is {MAX_VOLUMES}"))?;
    for (outer, mount) in volumes {
        for (inner, other) in volumes.iter().filter(|(name, _)| *name != outer) {
            require(
                other.at != mount.at && (in_container || !other.at.is_within(&mount.at)),
                "volumes",
                format_args!("{inner} is at or within the path of {outer}"),
            )?;
        }
    }
    Ok(())
}

/// Written `SERVICE/SLOT`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotId {
    pub service: ServiceName,
    pub slot: Slot,
}

impl SlotId {
    pub fn new(service: &ServiceName, slot: Slot) -> Self {
        Self { service: service.clone(), slot }
    }

    pub fn volume(&self, name: &VolumeName) -> VolumeId {
        VolumeId { service: self.service.clone(), slot: self.slot, name: name.clone(), copy: None }
    }
}

impl fmt::Display for SlotId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.service, self.slot)
    }
}

impl FromStr for SlotId {
    type Err = Invalid;

    /// A volume's whole name will do too, since a slot's volumes stay together.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut parts = text.split('/');
        let service = parts.next().unwrap_or_default().parse()?;
        let slot = parts.next().and_then(|slot| slot.parse().ok()).map(Slot);
        Ok(Self {
            service,
            slot: slot.ok_or_else(|| invalid!("expected SERVICE/SLOT, such as db/1"))?,
        })
    }
}

serde_as_text!(SlotId, "SERVICE/SLOT.");

/// Written `SERVICE/SLOT/NAME`, which is also its path in an agent's folder of volumes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct VolumeId {
    pub service: ServiceName,
    pub slot: Slot,
    pub name: VolumeName,
    /// Written `.N` after the name. It marks a copy that a migration is making, or has left behind.
    pub copy: Option<u32>,
}

impl VolumeId {
    pub fn slot_id(&self) -> SlotId {
        SlotId::new(&self.service, self.slot)
    }

    #[must_use]
    pub fn original(&self) -> Self {
        Self { copy: None, ..self.clone() }
    }

    #[must_use]
    pub fn numbered(&self, copy: u32) -> Self {
        Self { copy: Some(copy), ..self.clone() }
    }

    /// As its node knows it. Each migration gives it a new number, so no order can mistake a copy for it.
    #[must_use]
    pub fn in_folder(&self, folder: u32) -> Self {
        Self { copy: Some(folder).filter(|folder| *folder > 0), ..self.clone() }
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.service, self.slot, self.name)?;
        self.copy.map_or(Ok(()), |copy| write!(f, ".{copy}"))
    }
}

impl FromStr for VolumeId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let whole = || invalid!("{} is not a volume's whole name, such as db/1/data", quoted(text));
        let [service, slot, name] = text.split('/').collect::<Vec<_>>()[..] else {
            return Err(whole());
        };
        let slot = slot.parse().map(Slot).map_err(|_| whole())?;
        let (name, copy) =
            name.split_once('.').map_or((name, None), |(name, copy)| (name, Some(copy)));
        let copy = copy.map(str::parse).transpose().map_err(|_| whole())?;
        Ok(Self { service: service.parse()?, slot, name: name.parse()?, copy })
    }
}

serde_as_text!(VolumeId);
