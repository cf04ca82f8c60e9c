//! Takes up another node's offer of one volume.

use std::path::Path;
use std::process::Stdio;

use futures_util::TryStreamExt;
use shared::base::units::Size;
use shared::wire::copy::{Copied, Pass, Peer, ReadQuery, Survey};
use shared::wire::{Problem, ProblemCode};
use tokio::process::Command;
use tokio_util::io::StreamReader;
use transport::client::UNTIMED;
use transport::routes::agent::ReadVolume;

use super::copy::Copy;
use super::{client_of, rsync_shim};
use crate::keeper::ProcessGroup;
use crate::storage::{blocking, btrfs, cannot_store, first_line, rsync, trees, while_room_in};

pub fn rsync_from(state_dir: &Path, owner: Peer, query: &ReadQuery) -> Command {
    let mut command = rsync::command();
    rsync_shim::set_source(&mut command, state_dir, (owner, query));
    command
}

/// Readies a copy for [`files`]. With `Pass::First`, the survey's stamps are kept for the next pass.
pub async fn prepare(copy: &Copy, survey: Survey, pass: Pass) -> Result<(), Problem> {
    let copy = copy.clone();
    blocking(move || {
        let missing = copy.keep_proven(&survey, pass, Some(&copy.aside()))?;
        if pass == Pass::First { files::disk::ensure_room(&copy.folder, missing) } else { Ok(()) }
    })
    .await
}

/// Returns once the copy is on disk. `rsync` has its source already.
pub async fn files(mut rsync: Command, copy: &Copy, pass: Pass) -> Result<Copied, Problem> {
    rsync.stdin(copy.lock.stdin().map_err(cannot_store)?);
    let copied = rsync::fill(rsync, &copy.folder, Some(&copy.aside()), pass).await?;
    let folder = copy.folder.clone();
    blocking(move || trees::sync(&folder)).await.map(|()| copied)
}

/// It comes to be within `dir`, under the volume's name.
pub async fn snapshot(
    state_dir: &Path,
    owner: Peer,
    query: &ReadQuery,
    dir: &Path,
) -> Result<Copied, Problem> {
    let received = while_room_in(dir, receive(state_dir, owner, query, dir)).await;
    if received.is_err() {
        let part = dir.join(query.volume.name.as_str());
        blocking(move || trees::remove(&part)).await?;
    }
    received
}

async fn receive(
    state_dir: &Path,
    owner: Peer,
    query: &ReadQuery,
    dir: &Path,
) -> Result<Copied, Problem> {
    let client = client_of(state_dir, owner)?;
    let answer = client
        .execute(ReadVolume::request(query, reqwest::Body::from("")).timeout(UNTIMED))
        .await?;
    let mut stream = StreamReader::new(answer.bytes_stream().map_err(std::io::Error::other));
    let mut receiver = Command::from(btrfs::command());
    receiver.args(["--quiet", "receive"]).arg(dir).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut receiver = receiver.stdout(Stdio::null()).spawn().map_err(cannot_store)?;
    let _group = ProcessGroup(receiver.id());
    let mut input = receiver.stdin.take().ok_or_else(|| cannot_store("btrfs has no pipe"))?;
    let feed = async move { tokio::io::copy_buf(&mut stream, &mut input).await };
    let (sent, output) = tokio::join!(feed, receiver.wait_with_output());
    match (sent, output.map_err(cannot_store)?) {
        (Ok(sent), output) if output.status.success() => {
            Ok(Copied { sent: Size(sent), size: None })
        }
        (Err(error), _) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(Problem::new(
            ProblemCode::Unavailable,
            format_args!("the stream broke off: {error}"),
        )),
        (_, output) => Err(cannot_store(format_args!("btrfs: {}", first_line(&output.stderr)))),
    }
}
