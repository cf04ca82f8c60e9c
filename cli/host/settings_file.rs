//! A daemon's settings file, edited by the line so that the rest stays as its operator wrote it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use config::{Config, File, FileFormat};
use files::disk::{self, Survives};
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::failure::Failure;

pub const COORDINATOR: &str = "/etc/tidewall/coordinator.toml";
pub const AGENT: &str = "/etc/tidewall/agent.toml";

pub struct SettingsFile {
    path: PathBuf,
    stored: Option<String>,
    text: String,
}

impl SettingsFile {
    /// A file that does not exist is an empty one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Failure> {
        let path = path.as_ref().to_owned();
        let stored = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => Some(read.with_context(|| format!("cannot read {}", path.display()))?),
        };
        Ok(Self { path, text: stored.clone().unwrap_or_default(), stored })
    }

    /// The agent's: the one that was named, which must exist, or the installed one.
    pub fn of_agent(named: Option<&Path>) -> Result<agent::Settings, Failure> {
        let file = Self::open(named.unwrap_or(AGENT.as_ref()))?;
        match (named, &file.stored) {
            (Some(path), None) => {
                Err(Failure::bad_input(format_args!("there is no {}", path.display())))
            }
            _ => file.parse(),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let layers = Config::builder().add_source(File::from_str(&self.text, FileFormat::Toml));
        layers.build().and_then(Config::try_deserialize).map_err(|error| {
            Failure::bad_input(format_args!("bad settings in {}: {error}", self.path.display()))
        })
    }

    pub fn get(&self, key: &str) -> Option<Value> {
        self.text.parse::<Table>().ok()?.remove(key)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        if self.get(key).as_ref() != Some(&value) {
            self.remove(key);
            self.text.insert_str(0, &format!("{key} = {value}\n"));
        }
    }

    /// For a key outside any table, whose value is on one line.
    pub fn remove(&mut self, key: &str) {
        let mut lines: Vec<_> = self.text.split_inclusive('\n').collect();
        let sets_it = |line: &&str| line.parse::<Table>().is_ok_and(|line| line.contains_key(key));
        let mut outside_tables =
            lines.iter().take_while(|line| !line.trim_start().starts_with('['));
        if let Some(index) = outside_tables.position(sets_it) {
            lines.remove(index);
            self.text = lines.concat();
        }
    }

    /// Returns whether it has changed. A new file is readable by all, as the daemon's user needs.
    pub fn save(&self) -> anyhow::Result<bool> {
        if self.stored.as_ref() == Some(&self.text) {
            return Ok(false);
        }
        let old = fs::metadata(&self.path).ok();
        disk::replace(&self.path, self.text.as_bytes(), Survives::PowerLoss)?;
        chown(&self.path, old.as_ref().map(|old| old.uid()), old.as_ref().map(|old| old.gid()))?;
        let mode = old.map_or(fs::Permissions::from_mode(0o644), |old| old.permissions());
        fs::set_permissions(&self.path, mode)?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_comments_tables_and_the_mode() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("settings.toml");
        fs::write(&path, "# ours\nname = 'old' # was\nport = 1\n[more]\nname = 'kept'").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        let mut file = SettingsFile::open(&path).unwrap();
        file.set("port", 1);
        assert!(!file.save().unwrap());
        file.set("name", "new");
        assert!(file.save().unwrap());
        let expected = "name = \"new\"\n# ours\nport = 1\n[more]\nname = 'kept'";
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);
    }
}
