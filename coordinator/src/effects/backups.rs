//! Makes a backup of the coordinator's own state, or has a node make one of a slot.

use std::io::BufWriter;
use std::time::SystemTime;

use files::disk;
use files::restic::Content;
use shared::spec::backup::Subject;
use shared::wire::backup::{BackedUp, BackupOrder, RepositoryUpkeep};
use state::records::Node;
use transport::pki::live::LiveCredential;
use transport::routes::agent::BackUpSlot;

use super::agent::lengthy;
use super::repositories::Repositories;
use crate::backup::Contents;

const STAGING_DIR: &str = "backing-up";
/// As `tidewall backup --plain` writes it.
const STATE_FILE: &str = "coordinator.tar";

/// By way of a file, since restic would take a stream that broke off for a whole one.
pub async fn of_own_state(
    contents: Contents,
    repositories: Repositories,
    upkeep: RepositoryUpkeep,
    may_create: bool,
) -> anyhow::Result<BackedUp> {
    let (staging, at) = (contents.state_dir.join(STAGING_DIR), SystemTime::now().into());
    let write = move || {
        disk::remove_tree(&staging)?;
        disk::create_private_dir(&staging)?;
        let dir = tempfile::tempdir_in(&staging)?;
        let size =
            contents.artifacts.iter().filter_map(|it| contents.blobs.path(*it).metadata().ok());
        disk::ensure_room(&staging, shared::base::units::Size(size.map(|it| it.len()).sum()))?;
        contents.write(BufWriter::new(std::fs::File::create(dir.path().join(STATE_FILE))?))?;
        anyhow::Ok(dir)
    };
    let dir = tokio::task::spawn_blocking(write).await??;
    repositories.open(&Subject::Coordinator, may_create).await?;
    let content = Content {
        dir: dir.path(),
        names: vec![STATE_FILE.into()],
        tags: Vec::new(),
        at,
        lock: None,
    };
    repositories
        .restic(&Subject::Coordinator)
        .back_up(content, upkeep, &dir.path().join("trial"))
        .await
}

pub async fn of_slot(
    node: &Node,
    mut order: BackupOrder,
    repositories: Repositories,
    credential: LiveCredential,
    may_create: bool,
) -> anyhow::Result<BackedUp> {
    let subject = Subject::Slot(order.data.slot.clone());
    order.repository = Some(repositories.hand_to(&subject, node.id, may_create).await?);
    let done = lengthy(node, &credential, || BackUpSlot::request(&order)).await;
    done.map_err(|problem| anyhow::anyhow!("on {}, {problem}", node.name))
}
