//! The host's own folders, files and sockets that a replica gets.

use std::io::ErrorKind;

use anyhow::bail;
use shared::spec::host_mount::HostMounts;

/// Whatever else is wrong with one is left to Docker or the program, whose rights are not the agent's.
pub async fn require_present(mounts: &HostMounts) -> anyhow::Result<()> {
    for (at, mount) in mounts {
        // On a thread of its own, since a network file system may not answer.
        if let Err(error) = tokio::fs::metadata(mount.host_path.as_str()).await
            && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
        {
            bail!("the host has no {} to mount at {at}", mount.host_path);
        }
    }
    Ok(())
}
