//! The host's devices and GPUs that a container gets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_ENTRIES;
use crate::base::text::{Invalid, checked_text, is_made_of, joined, quoted};
use crate::spec::rule::{BrokenRule, require};
use crate::spec::volume::AbsolutePath;
use crate::{invalid, serde_as_text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Device {
    Node {
        source: AbsolutePath,
        target: AbsolutePath,
        permissions: String,
    },
    /// By its name in the Container Device Interface, such as `nvidia.com/gpu=0`.
    Named(DeviceWord),
}

impl FromStr for Device {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if !text.starts_with('/') && text.contains('/') && text.contains('=') {
            return text.parse().map(Self::Named);
        }
        let is_permissions =
            |text: &str| (1..=3).contains(&text.len()) && text.chars().all(|c| "rwm".contains(c));
        let (source, target, permissions) = match text.splitn(4, ':').collect::<Vec<_>>()[..] {
            [source] => (source, source, "rwm"),
            [source, permissions] if is_permissions(permissions) => (source, source, permissions),
            [source, target] => (source, target, "rwm"),
            [source, target, permissions] if is_permissions(permissions) => {
                (source, target, permissions)
            }
            _ => {
                return Err(invalid!(
                    "{} is not a device such as \"/dev/dri\" or \"/dev/ttyUSB0:/dev/modem:rw\"",
                    quoted(text)
                ));
            }
        };
        Ok(Self::Node {
            source: source.parse()?,
            target: target.parse()?,
            permissions: permissions.into(),
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node { source, target, permissions } => {
                write!(f, "{source}:{target}:{permissions}")
            }
            Self::Named(name) => name.fmt(f),
        }
    }
}

serde_as_text!(Device, "SOURCE:TARGET:PERMISSIONS, or a name such as `nvidia.com/gpu=0`.");

checked_text!(
    /// A word that Docker passes on to a device's driver.
    DeviceWord,
    |text| {
        if is_made_of(text, "_-.:/=", 256) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not up to 256 letters, digits and \"_-.:/=\"", quoted(text)))
        }
    }
);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GpuChoice {
    #[default]
    All,
    Count(u32),
    Ids(BTreeSet<DeviceWord>),
}

impl FromStr for GpuChoice {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim() {
            "all" | "-1" => Ok(Self::All),
            count => (count.parse().map(Self::Count))
                .map_err(|_| invalid!("{} is not \"all\" or a number of GPUs", quoted(text))),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GpuRequest {
    pub which: GpuChoice,
    pub driver: Option<DeviceWord>,
    /// Beside `gpu`.
    pub capabilities: BTreeSet<DeviceWord>,
    pub options: BTreeMap<DeviceWord, DeviceWord>,
}

impl GpuRequest {
    pub(super) fn check(&self) -> Result<(), BrokenRule> {
        let count = match &self.which {
            GpuChoice::All => 1,
            GpuChoice::Count(count) => *count as usize,
            GpuChoice::Ids(ids) => ids.len(),
        };
        require(
            (1..=MAX_ENTRIES).contains(&count),
            "gpus",
            format_args!("ask for 1 to {MAX_ENTRIES}, or \"all\""),
        )?;
        require(
            self.capabilities.len().max(self.options.len()) <= MAX_ENTRIES,
            "gpus",
            format_args!("the limit for `capabilities` and for `options` is {MAX_ENTRIES}"),
        )
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { which, driver, capabilities, options } = self;
        match which {
            GpuChoice::All => f.write_str("all")?,
            GpuChoice::Count(count) => count.fmt(f)?,
            GpuChoice::Ids(ids) => write!(f, "ids {}", joined(ids, " "))?,
        }
        driver.iter().try_for_each(|driver| write!(f, ", driver {driver}"))?;
        capabilities.iter().try_for_each(|name| write!(f, ", {name}"))?;
        options.iter().try_for_each(|(name, value)| write!(f, ", option {name} {value}"))
    }
}
