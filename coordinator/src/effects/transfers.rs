//! Has a node copy volumes, and waits for it. The data does not pass through the coordinator.

use planner::operations::migrate::Transfer;
use shared::spec::backup::Subject;
use shared::wire::copy::{Copied, Source};
use transport::pki::live::LiveCredential;
use transport::routes::agent::CopyVolume;

use super::agent::lengthy;
use super::repositories::Repositories;

/// `repositories` is needed only for a restore.
pub async fn run(
    Transfer { to, orders, .. }: Transfer,
    credential: LiveCredential,
    repositories: anyhow::Result<Repositories>,
) -> Result<Copied, String> {
    let mut all = Vec::new();
    for mut order in orders {
        if let Source::Backup { repository, .. } = &mut order.source {
            let repositories = repositories.as_ref().map_err(|why| format!("{why:#}"))?;
            let lent = repositories.lend(&Subject::Slot(order.copy.slot_id()), to.id).await;
            *repository = Some(lent.map_err(|why| why.to_string())?);
        }
        let copied = lengthy(&to, &credential, || CopyVolume::request(&order)).await;
        all.push(copied.map_err(|problem| format!("{}: {problem}", order.copy.original()))?);
    }
    Ok(all.into_iter().sum())
}
