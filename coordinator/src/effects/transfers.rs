//! Has a node copy volumes, and waits for it. The data does not pass through the coordinator.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use planner::operations::migrate::Transfer;
use shared::wire::ProblemCode;
use shared::wire::workload::Copied;
use state::records::TransferId;
use tokio::sync::oneshot;
use transport::client::{Client, UNTIMED};
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::routes::agent::CopyVolume;

/// An agent that restarts is waited for. Each new try sends only what is still missing.
const TRIES: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);

/// Those under way. Dropping its sender ends one.
#[derive(Default)]
pub struct Transfers(BTreeMap<TransferId, oneshot::Sender<()>>);

impl Transfers {
    /// Ends those that are no longer wanted, as when a node is lost or an operation aborted. Returns the
    /// work of the new ones, which gives `None` if it is ended so.
    pub fn reconcile(
        &mut self,
        wanted: Vec<Transfer>,
        credential: &LiveCredential,
    ) -> Vec<(TransferId, impl Future<Output = Option<Result<Copied, String>>> + use<>)> {
        self.0.retain(|id, _| wanted.iter().any(|transfer| transfer.id == *id));
        let mut begun = Vec::new();
        for transfer in wanted {
            let Entry::Vacant(entry) = self.0.entry(transfer.id) else { continue };
            let (keep, dropped) = oneshot::channel();
            entry.insert(keep);
            let (id, copy) = (transfer.id, run(transfer, credential.clone()));
            begun.push((id, async move {
                tokio::select! {
                    result = copy => Some(result),
                    _ = dropped => None,
                }
            }));
        }
        begun
    }
}

async fn run(
    Transfer { to, orders, .. }: Transfer,
    credential: LiveCredential,
) -> Result<Copied, String> {
    let target = Client::renewing(to.host.address, &Identity::Node(to.id), &credential)
        .map_err(|error| format!("{error:#}"))?;
    let mut total = Copied::default();
    for order in &orders {
        let mut tries = 1..TRIES;
        let copied = loop {
            match target.execute(CopyVolume::request(order).timeout(UNTIMED)).await {
                Err(problem)
                    if problem.code == ProblemCode::Unavailable && tries.next().is_some() =>
                {
                    tokio::time::sleep(PAUSE).await
                }
                result => {
                    break result
                        .map_err(|problem| format!("{}: {problem}", order.copy.original()))?;
                }
            }
        };
        total.sent.0 += copied.sent.0;
        total.size.0 += copied.size.0;
    }
    Ok(total)
}
