//! What a provider says of a group's hosts, and what it can be asked to do. The JSON form of these
//! types is the `command` provider's protocol.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::base::ids::NodeName;
use crate::base::text::{checked_text, quoted};
use crate::base::units::Timestamp;
use crate::invalid;

checked_text!(
    /// A provider's own name for a host.
    InstanceId,
    |text| {
        if (1..=255).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_graphic()) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not an instance id: use up to 255 ASCII characters, with \
                no spaces", quoted(text)))
        }
    }
);

/// A group as its provider has it. The provider keeps `desired` instances attached.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub desired: u32,
    /// The provider's own bounds on `desired`, if it has any.
    #[serde(default)]
    pub min: Option<u32>,
    #[serde(default)]
    pub max: Option<u32>,
    /// Detaching an instance takes it out of a load balancer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub balanced: bool,
    /// Absent if the provider replaces no instance for failing its checks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_checks: Option<HealthChecks>,
    /// One that is left out is gone for good.
    pub instances: Vec<Instance>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HealthChecks {
    Active,
    Suspended,
}

impl Inventory {
    /// Whether the provider would refuse to attach one more.
    pub fn is_full(&self) -> bool {
        self.max.is_some_and(|max| self.desired >= max)
    }
}

/// It is the node of the group that has its `name` or, without one, its `address`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pub id: InstanceId,
    #[serde(default)]
    pub name: Option<NodeName>,
    #[serde(default)]
    pub address: Option<IpAddr>,
    #[serde(default)]
    pub state: InstanceState,
    #[serde(default)]
    pub launched_at: Option<Timestamp>,
    /// The group would launch it differently today.
    #[serde(default)]
    pub outdated: bool,
    /// It runs only to be prepared, and is about to be stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub warm: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InstanceState {
    /// It counts towards `desired`, also while it boots.
    #[default]
    Attached,
    Detached,
    Terminating,
}

/// Each can be repeated: a second one changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Call {
    /// Sets `desired`. It is never set below the number of attached instances.
    Resize {
        desired: u32,
    },
    /// Leaves `desired` as it is, so that a replacement is launched.
    Detach {
        instance: InstanceId,
    },
    /// Takes a detached instance back, and raises `desired` by one.
    Attach {
        instance: InstanceId,
    },
    /// The instance is about to be drained, in order to be terminated.
    PreDrain {
        instance: InstanceId,
    },
    /// With `shrink`, an attached instance takes `desired` down by one; without, it is replaced.
    Terminate {
        instance: InstanceId,
        shrink: bool,
    },
    /// Only for a provider that lists `health_checks`.
    SuspendHealthChecks,
    ResumeHealthChecks,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resize { desired } => write!(f, "set the group's size to {desired}"),
            Self::SuspendHealthChecks => f.write_str("suspend its health checks"),
            Self::ResumeHealthChecks => f.write_str("resume its health checks"),
            Self::Detach { instance } => write!(f, "detach {instance}"),
            Self::Attach { instance } => write!(f, "attach {instance}"),
            Self::PreDrain { instance } => write!(f, "prepare {instance} for its drain"),
            Self::Terminate { instance, .. } => write!(f, "terminate {instance}"),
        }
    }
}
