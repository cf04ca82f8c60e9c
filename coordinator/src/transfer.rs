//! Has a node copy volumes, and waits for it. The data does not pass through the coordinator.

use std::time::Duration;

use planner::operations::migrate::Transfer;
use reqwest::Method;
use shared::wire::ProblemCode;
use shared::wire::workload::Copied;
use transport::client::{Client, UNTIMED};
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;

/// An agent that restarts is waited for. Each new try sends only what is still missing.
const TRIES: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);

/// A node that is lost, or an abort, ends it.
pub async fn run(
    Transfer { to, orders, .. }: Transfer,
    credential: LiveCredential,
) -> Result<Copied, String> {
    let target = Client::renewing(to.host.address, &Identity::Node(to.id), &credential)
        .map_err(|error| format!("{error:#}"))?;
    let mut total = Copied::default();
    for order in &orders {
        let mut tries = 1..TRIES;
        let copied: Copied = loop {
            match target
                .call(target.request(Method::POST, "/v1/volume/copy").json(order).timeout(UNTIMED))
                .await
            {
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
