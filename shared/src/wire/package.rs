//! Debian packages of Tidewall, and what a daemon passes to and from its host's installer.

use std::cmp::Ordering;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;
use crate::base::ids::{FleetId, OperationId};
use crate::base::text::{checked_text, is_made_of, quoted, shown_as_json_name};
use crate::base::units::Size;
use crate::invalid;
use crate::spec::service::Artifact;

pub const MAX_PACKAGE_SIZE: Size = Size(512 << 20);
/// In one upgrade, which has one for each architecture.
pub const MAX_PACKAGES: usize = 8;
/// For a message about a daemon that has no installer.
pub const STEP_FROM_THE_FIRST_RELEASE: &str =
    "the step from that goes by `tidewall up`, or by `apt-get install` on the host";

checked_text!(
    /// As Debian writes it.
    PackageVersion,
    |text| {
        let is_valid = is_made_of(text, ".+-~:", 100);
        is_valid.then(|| text.into()).ok_or_else(|| invalid!("{} is no version", quoted(text)))
    }
);
checked_text!(
    /// As Debian names it, such as `amd64`.
    Architecture,
    |text| {
        let is_valid = is_made_of(text, "-", 32);
        is_valid.then(|| text.into()).ok_or_else(|| invalid!("{} is no architecture", quoted(text)))
    }
);

impl PackageVersion {
    /// By dpkg's rules, which deb-version(7) has.
    pub fn is_older_than(&self, other: &Self) -> bool {
        let pairs = self.parts().into_iter().zip(other.parts());
        pairs.map(|(a, b)| compare_part(a, b)).find(|it| it.is_ne()) == Some(Ordering::Less)
    }

    /// The epoch, the upstream version and the revision.
    fn parts(&self) -> [&str; 3] {
        let (epoch, rest) = self.as_str().split_once(':').unwrap_or(("", self.as_str()));
        let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
        [epoch, upstream, revision]
    }
}

fn compare_part(mut a: &str, mut b: &str) -> Ordering {
    /// Takes the leading text and the number after it, in a form that sorts as they do.
    fn take<'a>(part: &mut &'a str) -> (Vec<i16>, usize, &'a str) {
        let (text, rest) =
            part.split_at(part.find(|c: char| c.is_ascii_digit()).unwrap_or(part.len()));
        let (digits, rest) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        *part = rest;
        let weight = |byte: u8| match byte {
            b'~' => -1,
            _ if byte.is_ascii_alphabetic() => byte.into(),
            _ => 256 + i16::from(byte),
        };
        let number = digits.trim_start_matches('0');
        (text.bytes().map(weight).chain([0]).collect(), number.len(), number)
    }
    let mut order = Ordering::Equal;
    while order.is_eq() && !(a.is_empty() && b.is_empty()) {
        order = take(&mut a).cmp(&take(&mut b));
    }
    order
}

/// What a package installs. Two that were built apart may have the same version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PackageBuild {
    pub version: PackageVersion,
    pub architecture: Architecture,
    /// The digest of its list of files and their checksums.
    pub files: Digest,
}

impl fmt::Display for PackageBuild {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, build {})", self.version, self.architecture, self.files.short())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Package {
    pub build: PackageBuild,
    pub artifact: Artifact,
}

/// Where a daemon's program came from, as of its start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Installation {
    Packaged {
        build: PackageBuild,
        /// Stands for this boot. Two daemons that have the same share a host.
        boot: Digest,
    },
    /// `why` is to follow the host's name.
    Unmanaged { why: String },
}

impl Installation {
    pub fn build(&self) -> Option<&PackageBuild> {
        match self {
            Self::Packaged { build, .. } => Some(build),
            Self::Unmanaged { .. } => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct InstallerOrder {
    pub fleet: FleetId,
    pub operation: OperationId,
    pub goal: InstallerGoal,
    /// It is among the daemon's artifacts.
    pub package: Digest,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InstallerGoal {
    /// Check the package, install what it depends on, and save the present one.
    Prepare,
    Install,
    /// End the trial.
    Keep,
    PutBack,
    /// Give up the way back.
    Finish,
}

/// How far a host has come in one operation. It never returns to an earlier phase, except that
/// preparing begins again if it was cut short.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InstallerPhase {
    LacksPackage,
    /// It has taken no order of this operation.
    Unaware,
    Preparing,
    Prepared,
    Installing,
    /// The new daemons run. Unless it is told to keep them, it puts the old package back by itself.
    OnTrial,
    Kept,
    PuttingBack,
    PutBack,
    /// It has failed, with the package unchanged.
    Refused,
    Finished,
    #[serde(other)]
    Other,
}

shown_as_json_name!(InstallerGoal, InstallerPhase);

impl InstallerGoal {
    /// Whether an installer would act on it. So a late or repeated order does nothing.
    pub fn applies_in(self, phase: InstallerPhase) -> bool {
        use InstallerPhase::*;
        match self {
            Self::Prepare => phase == Unaware,
            Self::Install => phase == Prepared,
            Self::Keep => phase == OnTrial,
            Self::PutBack => {
                matches!(phase, Unaware | Preparing | Prepared | Installing | OnTrial | Kept)
            }
            Self::Finish => matches!(phase, Unaware | Preparing | Prepared | Kept),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct InstallerReport {
    pub phase: InstallerPhase,
    /// Why it has failed, or what it waits for.
    pub note: Option<String>,
    /// The last lines of the program that failed.
    pub output: Vec<String>,
}

impl From<InstallerPhase> for InstallerReport {
    fn from(phase: InstallerPhase) -> Self {
        Self { phase, note: None, output: Vec::new() }
    }
}
