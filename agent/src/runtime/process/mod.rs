//! Replicas that are processes of the host.

pub(super) mod exec;
mod folder;

use std::path::Path;
use std::process::Stdio;

pub use folder::working_folder;
use shared::base::text::joined;
use shared::base::text::quoted;
use shared::wire::replica::WantedReplica;

use super::secrets;
use crate::keeper::accounts::{self, UnixUser};
use crate::keeper::{self, Keepers, ProcessGroup, inherited_env};
use crate::names;
use crate::storage::artifacts::Artifacts;

/// Fills the working folder. Returns the user to run as, if that is not the agent's. This blocks.
pub fn prepare(
    state_dir: &Path,
    dir: &Path,
    replica: &WantedReplica,
    artifacts: &Artifacts,
    keepers: Keepers,
) -> anyhow::Result<Option<UnixUser>> {
    let (account, work) = (UnixUser::of(replica, keepers)?, working_folder(dir));
    folder::create(dir, replica.artifact.map(|digest| (artifacts, digest)), account.as_ref())?;
    folder::mount(state_dir, replica, &work, account.as_ref())?;
    if account.is_some() {
        keeper::give_hosts(
            dir,
            &joined(names::hosts(&replica.names).map(|(name, at)| format!("{at} {name}\n")), ""),
        )?;
        let of_volumes =
            replica.volumes.values().filter_map(|it| Some(it.host_path.as_ref()?.as_str()));
        keeper::reveal(
            dir,
            of_volumes.chain(replica.mounts.values().map(|it| it.host_path.as_str())),
        )?;
    }
    accounts::with_rights_of(account.as_ref(), || folder::place_files(replica, &work))?;
    Ok(account)
}

/// A health check's command, with the replica's user, folder and environment.
pub async fn run_check(
    command: &[String],
    replica: &WantedReplica,
    dir: &Path,
    keepers: Keepers,
) -> Result<(), String> {
    let folder = &working_folder(dir);
    let (program, arguments) = command.split_first().ok_or("the check's command is empty")?;
    let cannot_run = |error| format!("cannot run {}: {error}", quoted(program));
    let mut check = tokio::process::Command::new(program);
    check.args(arguments).current_dir(folder).env_clear().envs(inherited_env());
    if let Some(account) = UnixUser::of(replica, keepers).map_err(|error| format!("{error:#}"))? {
        account.assume(check.as_std_mut(), folder);
    }
    check
        .envs(secrets::environment(replica).map_err(|error| format!("{error:#}"))?)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0);
    let mut child =
        keeper::beside(dir, keepers == Keepers::Units, || check.spawn()).map_err(cannot_run)?;
    let _group = ProcessGroup(child.id());
    let status = child.wait().await.map_err(cannot_run)?;
    if status.success() { Ok(()) } else { Err(format!("{} ended with {status}", quoted(program))) }
}
