//! Names that people choose, and ids that the fleet chooses.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{Invalid, checked_text, quoted};
use crate::{invalid, serde_as_text};

const MAX_NAME_LENGTH: usize = 63;

fn name(kind: &str, text: &str, punctuation: &str) -> Result<String, Invalid> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let valid = text.len() <= MAX_NAME_LENGTH
        && text.starts_with(plain)
        && text.chars().all(|c| plain(c) || punctuation.contains(c));
    if valid {
        return Ok(text.to_owned());
    }
    Err(invalid!(
        "{} is not a valid {kind} name: use up to {MAX_NAME_LENGTH} of a-z, 0-9 and \
         \"{punctuation}\", starting with a letter or digit",
        quoted(text)
    ))
}

checked_text!(
    /// `NAME`, or in full `NAME.PROJECT`.
    ServiceName,
    |text| {
        let (bare, project) = text.split_once('.').map_or((text, None), |(a, b)| (a, Some(b)));
        name("service", bare, "-_")?;
        project.map(str::parse::<ProjectName>).transpose()?;
        Ok(text.to_owned())
    }
);
checked_text!(ProjectName, |text| name("project", text, "-_"));
checked_text!(GroupName, |text| name("group", text, "-_"));
checked_text!(TokenName, |text| name("token", text, "-_.@"));
checked_text!(VolumeName, |text| name("volume", text, "-_"));
checked_text!(PortName, |text| name("port", text, "-_"));
checked_text!(FleetName, |text| name("fleet", text, "-_."));
checked_text!(NodeName, |text| name("node", text, "-_."));

impl ServiceName {
    /// Without any project.
    #[must_use]
    pub fn bare(&self) -> Self {
        self.0.split_once('.').map_or_else(|| self.clone(), |(bare, _)| Self(bare.into()))
    }

    /// The one that it spells out.
    pub fn project(&self) -> Option<ProjectName> {
        self.0.split_once('.').map(|(_, project)| ProjectName(project.into()))
    }

    /// The full name.
    #[must_use]
    pub fn within(&self, project: &ProjectName) -> Self {
        Self(format!("{}.{project}", self.bare()).into())
    }
}

impl Default for ProjectName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl Default for GroupName {
    fn default() -> Self {
        Self("default".into())
    }
}

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident, $digits:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u64);

        impl $name {
            pub const fn from_bits(bits: u64) -> Self {
                Self(bits & (u64::MAX >> (64 - 4 * $digits)))
            }

            pub const fn bits(self) -> u64 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:01$x}", self.0, $digits)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                let hex = text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
                match u64::from_str_radix(text, 16) {
                    Ok(bits) if hex && text.len() == $digits => Ok(Self(bits)),
                    _ => Err(invalid!("{} is not an id of {} hex digits", quoted(text), $digits)),
                }
            }
        }

        serde_as_text!($name, concat!($digits, " hex digits, in lower case."));
    };
}

random_id!(FleetId, 16);
random_id!(
    /// Permanent: a rebuilt host that reuses a name gets another.
    NodeId, 16
);

impl From<NodeId> for NodeName {
    fn from(id: NodeId) -> Self {
        Self(id.to_string().into())
    }
}

random_id!(ReplicaId, 12);
random_id!(StandbyId, 12);
random_id!(
    /// A slot's volumes as they were at one moment.
    InstantId, 12
);
random_id!(
    /// One time that a queue is shut.
    QueueId, 8
);
random_id!(
    /// Chosen by a client, so that a request repeated after a timeout takes effect once.
    RequestId, 16
);
random_id!(
    /// One order to reboot a host, which an agent obeys at most once.
    RebootId,
    16
);
random_id!(
    /// One run of an agent process.
    BootId, 16
);

macro_rules! counter {
    ($(#[$doc:meta])* $name:ident($bits:ty)) => {
        $(#[$doc])*
        #[derive(
            Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
        )]
        #[serde(transparent)]
        pub struct $name(pub $bits);

        impl $name {
            #[must_use]
            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

counter!(
    /// A service's replica number, from 1.
    Slot(u32)
);
counter!(
    /// A version of what the operator wants. Counted across the fleet; 0 means "does not exist".
    Revision(u64)
);
counter!(OperationId(u64));
counter!(EventId(u64));
counter!(AuditId(u64));
counter!(SecretVersion(u64));
counter!(
    /// Counts the backups that have been begun of one subject.
    BackupNumber(u64)
);
counter!(
    /// Rises each time a coordinator takes charge.
    Epoch(u64)
);
counter!(
    /// Rises with each batch of orders within an epoch.
    Generation(u64)
);
