//! The installed units, driven through `systemctl`.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, bail, ensure};
use files::disk::Lock;

use crate::failure::Failure;

pub const COORDINATOR: &str = "tidewall-coordinator.service";
pub const AGENT: &str = "tidewall-agent.service";
pub const HANDOVER: &str = "tidewall-handover.service";
/// Root's alone, and empty at each boot.
pub const RUNTIME_DIR: &str = "/run/tidewall";

fn output_of(program: &str, arguments: &[&str]) -> anyhow::Result<Output> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    output.with_context(|| format!("cannot run {program}"))
}

/// What it prints, whatever its exit status.
pub fn answer_of(program: &str, arguments: &[&str]) -> String {
    let printed = output_of(program, arguments).map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).trim().to_owned()
}

pub fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    let output = output_of("systemctl", arguments)?;
    let complaint = String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ");
    ensure!(output.status.success(), "systemctl {}: {complaint}", arguments.join(" "));
    Ok(())
}

pub fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", unit]).is_ok()
}

pub fn is_enabled(unit: &str) -> bool {
    systemctl(&["is-enabled", unit]).is_ok()
}

pub fn is_shutting_down() -> bool {
    answer_of("systemctl", &["is-system-running"]) == "stopping"
}

/// Enables a daemon, and returns once it is ready. The error has its own last words.
pub fn bring_up(unit: &str, afresh: bool) -> anyhow::Result<()> {
    systemctl(&["enable", unit])?;
    if let Err(error) = systemctl(&[if afresh { "restart" } else { "start" }, unit]) {
        answer_of("journalctl", &["--sync"]);
        let only_its_own = format!("_SYSTEMD_UNIT={unit}");
        let last =
            ["--boot", "--priority=err", "--lines=1", "--output=cat", "--quiet", &only_its_own];
        match answer_of("journalctl", &last).trim_start_matches("error: ") {
            "" => return Err(error),
            words => bail!("{unit} did not start: {words}"),
        }
    }
    Ok(())
}

/// Checks that this is an installed host, and keeps other such commands off it.
pub fn take_host(command: &str) -> Result<Lock, Failure> {
    let refuse = |why: &str| {
        Err(Failure::new("unsuitable_host", format_args!("`tidewall {command}` {why}")))
    };
    if !nix::unistd::geteuid().is_root() {
        return refuse("must be run as root");
    } else if !Path::new("/run/systemd/system").exists() {
        return refuse(
            "needs systemd. Without it, run `tidewall coordinator` and `tidewall agent` yourself",
        );
    } else if systemctl(&["cat", AGENT]).is_err() {
        return refuse("needs Tidewall's units: install the package");
    }
    Ok(Lock::on_state_dir(RUNTIME_DIR.as_ref())?)
}
