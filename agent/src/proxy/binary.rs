//! The HAProxy program: finding it, and having it check a render.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use shared::base::proxy_text::CURRENT;
use shared::haproxy::op::HaproxyVersion;
use tokio::process::Command;

use super::master::MASTER_SOCKET;
use crate::keeper::inherited_env;

const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_MESSAGE_LINES: usize = 12;

#[derive(Debug, Clone)]
pub struct Haproxy {
    path: PathBuf,
}

impl Haproxy {
    /// Without asking it for its version.
    pub fn find(given: Option<&Path>) -> Option<PathBuf> {
        let name = given.unwrap_or(Path::new("haproxy"));
        if name.components().count() > 1 {
            Some(name.to_owned()).filter(|path| path.is_file())
        } else {
            let path = std::env::var_os("PATH").unwrap_or_default();
            let dirs = std::env::split_paths(&path)
                .chain(["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from));
            dirs.map(|dir| dir.join(name)).find(|path| path.is_file())
        }
    }

    /// `given` is a path, or a name to look for. Users' PATH often lacks /usr/sbin, where it lives.
    pub fn locate(given: Option<&Path>) -> anyhow::Result<Self> {
        let name = given.unwrap_or(Path::new("haproxy"));
        let Some(path) = Self::find(given) else {
            bail!(
                "HAProxy was not found as {}: install it (`apt-get install haproxy`), or give its path \
                 with --haproxy",
                name.display()
            );
        };
        let path = std::path::absolute(path)?;
        let output = std::process::Command::new(&path).arg("-v").stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run HAProxy at {}", path.display()))?;
        let banner = String::from_utf8_lossy(&output.stdout);
        let version = banner.split_once("Proxy version ").and_then(|(_, rest)| rest.parse().ok());
        let version: HaproxyVersion =
            version.with_context(|| format!("{} is not HAProxy", path.display()))?;
        let oldest = HaproxyVersion::OLDEST_SUPPORTED;
        ensure!(
            version >= oldest,
            "{} is HAProxy {version}; Tidewall needs {oldest} or later",
            path.display()
        );
        Ok(Self { path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Relative to the proxy's folder, whose own path may be too long for a socket.
    pub(super) fn command(&self, preamble: Option<&str>) -> Vec<String> {
        let master = format!("unix@{MASTER_SOCKET},mode,600");
        let program = self.path.to_string_lossy();
        let files = preamble.into_iter().chain([CURRENT]).flat_map(|file| ["-f", file]);
        [&*program, "-W", "-S", &master].into_iter().chain(files).map(str::to_owned).collect()
    }

    /// Checks the render that `current` in `folder` leads to. The error is HAProxy's own message.
    pub(super) async fn check(&self, folder: &Path) -> anyhow::Result<()> {
        let mut check = Command::new(&self.path);
        check.args(["-c", "-f", CURRENT]).current_dir(folder).env_clear().envs(inherited_env());
        let output = tokio::time::timeout(
            CHECK_TIMEOUT,
            check.stdin(Stdio::null()).kill_on_drop(true).output(),
        )
        .await;
        let output = output.context("HAProxy's check did not finish")?;
        let output =
            output.with_context(|| format!("cannot run HAProxy at {}", self.path.display()))?;
        let text = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", alerts(text.lines()));
        Ok(())
    }
}

/// The lines of HAProxy's output that say what is wrong.
pub(super) fn alerts<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    let noise = |line: &&str| {
        line.is_empty() || line.starts_with("[NOTICE]") || line.starts_with("[WARNING]")
    };
    let lines = lines.filter(|line| !noise(line)).take(MAX_MESSAGE_LINES);
    let lines: Vec<_> =
        lines.map(|line| line.split_once(") : ").map_or(line, |(_, text)| text).trim()).collect();
    format!("HAProxy says: {}", if lines.is_empty() { "nothing".into() } else { lines.join(" | ") })
}
