//! The `[backup]` table, and the copies that a service wants of its volumes.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{BrokenRule, require, require_period};
use super::secret::SecretName;
use super::service::EnvName;
use super::template::Template;
use super::volume::SlotId;
use crate::base::schedule::Timetable;
use crate::base::text::{Invalid, checked_text, quoted};
use crate::base::units::Period;
use crate::{invalid, serde_as_text};

pub const MAX_KEPT_BACKUPS: u32 = 10_000;
pub const MAX_STANDBYS: u32 = 8;
pub const DEFAULT_SCHEDULE: &str = "0 3 * * *";
pub const DEFAULT_TRIAL: Period = Period::seconds(7 * 24 * 3600);
pub const DEFAULT_REFRESH: Period = Period::seconds(60);
pub const DEFAULT_FREEZE: Period = Period::seconds(3);
pub const LONGEST_FREEZE: Period = Period::seconds(60);
const MAX_VARIABLES: usize = 32;
const MAX_LOCATION_BYTES: usize = 1024;
const RESTIC_BACKENDS: [&str; 8] = ["s3", "sftp", "rest", "swift", "b2", "azure", "gs", "rclone"];

checked_text!(
    /// Where the repositories are, as restic writes a place.
    Location,
    |text| {
        let text = text.trim();
        let text = text.strip_prefix("local:").unwrap_or(text).trim_end_matches('/');
        let authority = text.split_once("://").and_then(|(_, rest)| rest.split('/').next());
        let login = authority.and_then(|it| it.rsplit_once('@'));
        let backend = text.split_once(':').map(|(backend, _)| backend);
        if login.is_some_and(|(user, _)| user.contains(':')) {
            Err(invalid!("it holds a password, which plans would show; give that under `secrets`"))
        } else if text.len() > MAX_LOCATION_BYTES || text.contains(char::is_control) {
            Err(invalid!("use up to {MAX_LOCATION_BYTES} bytes, with no control character"))
        } else if text.starts_with('/') || backend.is_some_and(|it| RESTIC_BACKENDS.contains(&it)) {
            Ok(text.to_owned())
        } else {
            Err(invalid!(
                "{} is neither a folder's absolute path nor a place such as \"s3:https://HOST/BUCKET\"",
                quoted(text)
            ))
        }
    }
);

impl Location {
    pub fn repository_of(&self, subject: &Subject) -> String {
        // These name a bucket, and then a path after a colon.
        let is_bucket = matches!(
            self.0.split(':').collect::<Vec<_>>()[..],
            ["swift" | "b2" | "azure" | "gs", _]
        );
        let colon = if is_bucket { ":" } else { "" };
        match subject {
            Subject::Coordinator => format!("{self}{colon}/coordinator"),
            Subject::Slot(slot) => format!("{self}{colon}/volumes/{slot}"),
        }
    }

    pub fn is_folder(&self) -> bool {
        self.0.starts_with('/')
    }
}

/// What a backup is of. Each has a repository of its own.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Coordinator,
    Slot(SlotId),
}

impl Subject {
    pub fn slot(&self) -> Option<&SlotId> {
        match self {
            Self::Coordinator => None,
            Self::Slot(slot) => Some(slot),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coordinator => f.write_str("coordinator"),
            Self::Slot(slot) => slot.fmt(f),
        }
    }
}

impl FromStr for Subject {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text == "coordinator" { Ok(Self::Coordinator) } else { text.parse().map(Self::Slot) }
    }
}

serde_as_text!(Subject, "SERVICE/SLOT, or `coordinator`.");

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BackupTable {
    #[default]
    Off,
    On(Arc<BackupSpec>),
}

impl BackupTable {
    pub fn spec(&self) -> Option<&Arc<BackupSpec>> {
        match self {
            Self::Off => None,
            Self::On(spec) => Some(spec),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupSpec {
    pub repository: Location,
    pub password: SecretName,
    /// Further variables for restic.
    pub secrets: BTreeMap<EnvName, SecretName>,
    pub schedule: Timetable,
    pub keep: Keep,
    /// The time between trial restores. `None` is never.
    pub trial: Option<Period>,
}

/// How many backups stay: the newest ones, and the last of each hour, day, week and month.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Keep {
    pub last: u32,
    pub hourly: u32,
    pub daily: u32,
    pub weekly: u32,
    pub monthly: u32,
}

impl Default for Keep {
    fn default() -> Self {
        Self { last: 10, hourly: 24, daily: 7, weekly: 4, monthly: 6 }
    }
}

impl Keep {
    pub fn named(self) -> [(&'static str, u32); 5] {
        let Self { last, hourly, daily, weekly, monthly } = self;
        [
            ("last", last),
            ("hourly", hourly),
            ("daily", daily),
            ("weekly", weekly),
            ("monthly", monthly),
        ]
    }
}

impl BackupSpec {
    pub fn all_secrets(&self) -> impl Iterator<Item = &SecretName> {
        [&self.password].into_iter().chain(self.secrets.values())
    }

    pub fn check(&self) -> Result<(), BrokenRule> {
        let counts = self.keep.named().map(|(_, count)| count);
        require(
            counts.iter().any(|it| *it > 0),
            "keep",
            "with every count 0, no backup would stay",
        )?;
        require(
            counts.iter().all(|it| *it <= MAX_KEPT_BACKUPS),
            "keep",
            format_args!("the limit is {MAX_KEPT_BACKUPS}"),
        )?;
        require(
            self.secrets.len() <= MAX_VARIABLES,
            "secrets",
            format_args!("the limit is {MAX_VARIABLES}"),
        )?;
        for (variable, secret) in &self.secrets {
            let is_ours = ["RESTIC_PASSWORD", "RESTIC_REPOSITORY", "RESTIC_KEY"]
                .iter()
                .any(|it| variable.as_str().starts_with(it));
            require(!is_ours, "secrets", format_args!("Tidewall sets {variable} itself"))?;
            require(
                *secret != self.password,
                "secrets",
                "nodes are given these, so the password cannot be among them",
            )?;
        }
        let Some(time) = self.trial else { return Ok(()) };
        let checked = time.within(Period::seconds(1), Period::seconds(366 * 24 * 3600));
        checked.map(drop).map_err(|problem| BrokenRule { key: "trial", problem })
    }
}

/// The copies that are kept of each slot's volumes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Copies {
    pub standby: Option<StandbyRule>,
    /// `None` leaves the service out of `[backup]`.
    pub backup: Option<BackupRule>,
    /// The longest that a replica is held still for a copy.
    pub max_freeze: Period,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StandbyRule {
    pub count: u32,
    /// From the end of one copy to the start of the next.
    pub every: Period,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupRule {
    /// In place of that of `[backup]`.
    pub schedule: Option<Timetable>,
    /// If there is one, its output is backed up in place of the volumes.
    pub command: Vec<Template>,
}

impl Default for Copies {
    fn default() -> Self {
        Self { standby: None, backup: Some(BackupRule::default()), max_freeze: DEFAULT_FREEZE }
    }
}

impl Copies {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn check(&self) -> Result<(), BrokenRule> {
        if let Some(StandbyRule { count, every }) = self.standby {
            let is_sound = (1..=MAX_STANDBYS).contains(&count);
            require(is_sound, "standby", format_args!("the limit is {MAX_STANDBYS}"))?;
            require_period("standby.every", every, 1000)?;
        }
        let checked = self.max_freeze.within(Period::milliseconds(1), LONGEST_FREEZE);
        checked.map(drop).map_err(|problem| BrokenRule { key: "max_freeze", problem })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_subject_has_its_repository_beneath_the_location() {
        let slot: Subject = "db/1".parse().unwrap();
        for (location, expected) in [
            ("local:/srv/backups/", "/srv/backups/volumes/db/1"),
            ("s3:https://s3.test/bucket", "s3:https://s3.test/bucket/volumes/db/1"),
            ("sftp:me@host:/srv", "sftp:me@host:/srv/volumes/db/1"),
            ("b2:bucket", "b2:bucket:/volumes/db/1"),
            ("gs:bucket:/", "gs:bucket:/volumes/db/1"),
        ] {
            assert_eq!(location.parse::<Location>().unwrap().repository_of(&slot), expected);
        }
        for refused in ["backups", "/", "https://s3.test/bucket", "rest:https://me:hush@host/"] {
            assert!(!refused.parse::<Location>().unwrap_err().0.contains("hush"));
        }
    }
}
