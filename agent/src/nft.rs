//! Runs the host's `nft`.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

/// Only root has its folder in `PATH`.
pub fn path() -> Option<&'static str> {
    ["/usr/sbin/nft", "/sbin/nft", "/usr/bin/nft"].into_iter().find(|it| Path::new(it).exists())
}

/// All of the script takes effect at once, or none of it.
pub fn run(script: &str) -> anyhow::Result<()> {
    // In memory, since a replica can fill /tmp.
    let mut file = std::fs::File::from(memfd_create("nft", MemfdFlags::CLOEXEC)?);
    file.write_all(script.as_bytes())?;
    file.rewind()?;
    let mut nft = Command::new("nft");
    let output = nft
        .args(["-f", "-"])
        .stdin(file)
        .stdout(Stdio::null())
        .output()
        .context("cannot run nft")?;
    ensure!(
        output.status.success(),
        "nft says: {}",
        String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default()
    );
    Ok(())
}
