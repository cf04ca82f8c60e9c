//! What the leader keeps telling its standbys.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use transport::routes::peer::StandbyUpdate;

use crate::actors::FleetHandle;
use crate::artifacts::replication::Replicator;
use crate::coordinators::Coordinators;

const UPDATE_INTERVAL: Duration = Duration::from_secs(5);

/// Fills the gaps of the leader, and of each standby that is new or was down.
pub async fn keep_standbys_current(
    coordinators: Coordinators,
    artifacts: Replicator,
    fleet: FleetHandle,
) -> Infallible {
    let mut changes = coordinators.changes();
    let mut last_complaints = Vec::new();
    loop {
        let mut standbys = coordinators.others();
        standbys.retain(|known| known.is_up);
        if standbys.is_empty() {
            let _ = changes.changed().await;
            continue;
        }
        let update = fleet.read(|engine, _| {
            let artifacts =
                engine.refuse_on_hold().ok().map(|()| engine.fleet().artifacts_in_use());
            Ok(StandbyUpdate { revocations: engine.fleet().revocations(), artifacts })
        });
        if let Ok(update) = update.await {
            let mut complaints = Vec::new();
            for digest in update.artifacts.iter().flatten() {
                complaints.extend(artifacts.fetch(*digest).await.err());
            }
            let updated =
                standbys.iter().map(|known| artifacts.update_standby(&known.member, &update));
            complaints.extend(join_all(updated).await.into_iter().filter_map(Result::err));
            for problem in complaints.iter().filter(|it| !last_complaints.contains(*it)) {
                tracing::warn!("cannot copy artifacts between coordinators: {problem}");
            }
            last_complaints = complaints;
        }
        let _ = tokio::time::timeout(UPDATE_INTERVAL, changes.changed()).await;
    }
}
