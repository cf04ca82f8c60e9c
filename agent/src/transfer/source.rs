//! Lets the one node that has a grant read a volume.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use actix_web::web::{self, Payload};
use futures_util::StreamExt;
use shared::base::ids::NodeId;
use shared::wire::replica::WantedSet;
use shared::wire::workload::{Pass, ReadGrant, ReadQuery, Stamp, StampsQuery};
use shared::wire::{Problem, ProblemCode};
use tokio::io::AsyncWriteExt;
use tokio::process::ChildStdout;

use super::stamps;
use crate::keeper::ProcessGroup;
use crate::storage::{rsync, volumes};
use crate::wanted::WantedReceiver;

/// The reader's order may be ahead of this node's wanted set.
const GRANT_PATIENCE: Duration = Duration::from_secs(2);

fn is_granted(set: &Option<Arc<WantedSet>>, grant: &ReadGrant) -> bool {
    set.as_ref().is_some_and(|it| it.grants.contains(grant))
}

async fn granted_folder(
    state_dir: &Path,
    wanted: &mut WantedReceiver,
    grant: &ReadGrant,
) -> Result<PathBuf, Problem> {
    let folder = volumes::folder_of(state_dir, &grant.volume);
    let granted = wanted.wait_for(|set| is_granted(set, grant));
    if !matches!(tokio::time::timeout(GRANT_PATIENCE, granted).await, Ok(Ok(_))) {
        Err(Problem::new(ProblemCode::Forbidden, "the source has no grant for this copy"))
    } else if !folder.is_dir() {
        let why = format!("the source has no folder {}", folder.display());
        Err(Problem::new(ProblemCode::NotFound, why))
    } else {
        Ok(folder)
    }
}

pub async fn stamps(
    state_dir: &Path,
    mut wanted: WantedReceiver,
    reader: NodeId,
    StampsQuery { volume, pass }: StampsQuery,
) -> Result<Option<Vec<Stamp>>, Problem> {
    let folder = granted_folder(state_dir, &mut wanted, &ReadGrant { volume, reader }).await?;
    let taken = web::block(move || stamps::take(&folder, pass, SystemTime::now())).await;
    taken.map_err(rsync::cannot_store)?.map_err(rsync::cannot_store)
}

/// `body` and the output that is returned are rsync's own protocol, in both directions at once.
pub async fn send(
    state_dir: &Path,
    mut wanted: WantedReceiver,
    reader: NodeId,
    query: ReadQuery,
    mut body: Payload,
) -> Result<ChildStdout, Problem> {
    let grant = ReadGrant { volume: query.volume, reader };
    let folder = granted_folder(state_dir, &mut wanted, &grant).await?;
    if !query.abilities.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.') {
        return Err(Problem::new(ProblemCode::BadRequest, "`abilities` is not as rsync writes it"));
    }

    let mut command = rsync::command();
    command.args(["--server", "--sender", &format!("-e{}", query.abilities)]);
    command
        .args((query.pass == Pass::Last).then_some("--checksum"))
        .args([".", "./"])
        .current_dir(folder);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(rsync::cannot_store)?;
    let pipes = child.stdin.take().zip(child.stdout.take());
    let (mut input, output) = pipes.ok_or_else(|| rsync::cannot_store("rsync has no pipes"))?;
    actix_web::rt::spawn(async move {
        let _group = ProcessGroup(child.id());
        let feed = async {
            while let Some(Ok(bytes)) = body.next().await
                && input.write_all(&bytes).await.is_ok()
            {}
            drop(input);
            std::future::pending().await
        };
        tokio::select! {
            _ = child.wait() => {}
            () = feed => {}
            _ = wanted.wait_for(|set| !is_granted(set, &grant)) => {}
        }
    });
    Ok(output)
}
