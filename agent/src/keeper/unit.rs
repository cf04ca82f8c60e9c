//! Keepers as systemd units, outside the agent's own. The unit files are in systemd/.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::{ENDING_FILE, inherited_env};

/// Where an agent runs its keepers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Keepers {
    /// As its own children, and all programs as its own user.
    #[default]
    Children,
    /// Each in a unit, and each service as a user of its own.
    Units,
}

impl Keepers {
    pub fn unit(self, unit: Unit) -> Option<Unit> {
        (self == Self::Units).then_some(unit)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Replica,
    /// An administrator's command. It is not confined, and can start while the host shuts down.
    Task,
    Haproxy,
    Mesh,
}

impl Unit {
    fn name(self, dir: &Path) -> String {
        let id = dir.file_name().unwrap_or_default().display();
        match self {
            Self::Replica => format!("tidewall-replica@{id}.service"),
            Self::Task => format!("tidewall-task@{id}.service"),
            Self::Haproxy => "tidewall-haproxy.service".into(),
            Self::Mesh => "tidewall-mesh.service".into(),
        }
    }

    /// Returns once the keeper has started its program, or has recorded why it could not.
    pub(super) async fn start(self, dir: &Path) -> anyhow::Result<()> {
        let name = self.name(dir);
        let mut systemctl = tokio::process::Command::new("systemctl");
        systemctl.args(["start", &name]).env_clear().envs(inherited_env()).stdin(Stdio::null());
        let output = systemctl.output().await.context("cannot run systemctl")?;
        ensure!(
            output.status.success() || dir.join(ENDING_FILE).exists(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ")
        );
        Ok(())
    }
}

fn drop_ins(dir: &Path) -> PathBuf {
    Path::new("/run/systemd/system").join(Unit::Replica.name(dir) + ".d")
}

/// A replica has temporary folders of its own, which would hide a `host_path` among the host's.
pub fn reveal<'a>(dir: &Path, host_paths: impl Iterator<Item = &'a str>) -> anyhow::Result<()> {
    let is_hidden = |path: &&str| {
        ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|it| Path::new(path).starts_with(it))
    };
    let bind = |path: &str| {
        format!(
            "BindPaths=\"{}\"\n",
            path.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%")
        )
    };
    let lines: String = host_paths.filter(is_hidden).map(bind).collect();
    if !lines.is_empty() {
        std::fs::create_dir_all(drop_ins(dir))?;
        std::fs::write(drop_ins(dir).join("host-paths.conf"), format!("[Service]\n{lines}"))?;
    }
    Ok(())
}

/// Has the replica see those lines in /etc/hosts, ahead of the host's own.
pub fn give_hosts(dir: &Path, lines: &str) -> anyhow::Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    let (file, own) =
        (drop_ins(dir).join("hosts"), std::fs::read("/etc/hosts").unwrap_or_default());
    std::fs::create_dir_all(drop_ins(dir))?;
    std::fs::write(&file, [lines.as_bytes(), &own].concat())?;
    std::fs::set_permissions(&file, std::fs::Permissions::from_mode(0o644))?;
    let bind = format!("[Service]\nBindReadOnlyPaths={}:/etc/hosts\n", file.display());
    Ok(std::fs::write(drop_ins(dir).join("hosts.conf"), bind)?)
}

pub(super) fn forget(dir: &Path) {
    let _ = std::fs::remove_dir_all(drop_ins(dir));
}

/// Repeats a line of HAProxy's on standard output, with the mark by which the journal takes its level.
pub(super) fn journal(line: &[u8]) {
    let levels = [("[ALERT]", 3), ("[WARNING]", 4), ("[NOTICE]", 5)];
    let level = levels.iter().find(|(tag, _)| line.starts_with(tag.as_bytes()));
    let mark = format!("<{}>", level.map_or(6, |(_, level)| *level));
    let _ = std::io::stdout().write_all(&[mark.as_bytes(), line, b"\n"].concat());
}
