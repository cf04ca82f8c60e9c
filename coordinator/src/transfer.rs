//! Carries a volume's data from one agent to another, which take orders only from a coordinator.

use std::time::Duration;

use planner::fleet::Node;
use planner::rollout::Transfer;
use reqwest::{Body, Method, Response};
use shared::ids::Epoch;
use shared::volume::VolumeId;
use shared::wire::workload::{Copied, VolumeQuery};
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::identity::Identity;
use transport::live::LiveCredential;

/// A node that is lost, or an abort, ends a copy long before this.
const LONGEST_COPY: Duration = Duration::from_secs(7 * 24 * 3600);
/// An agent that restarts is waited for. Each new try sends only what is still missing.
const TRIES: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(transfer: Transfer, credential: LiveCredential) -> Result<Copied, String> {
    let connect = |node: &Node| {
        Client::renewing(node.host.address, &Identity::Node(node.id), &credential)
            .map_err(|error| format!("{error:#}"))
    };
    let (source, target) = (connect(&transfer.from)?, connect(&transfer.to)?);
    let mut total = Copied::default();
    for (original, copy) in &transfer.volumes {
        let mut tries = 1..TRIES;
        let copied = loop {
            match one(&source, original, &target, copy, transfer.epoch).await {
                Err(problem)
                    if problem.code == ProblemCode::Unavailable && tries.next().is_some() =>
                {
                    tokio::time::sleep(PAUSE).await
                }
                result => {
                    break result.map_err(|problem| format!("{}: {problem}", copy.original()))?;
                }
            }
        };
        total.sent.0 += copied.sent.0;
        total.size.0 += copied.size.0;
    }
    Ok(total)
}

async fn one(
    source: &Client,
    original: &VolumeId,
    target: &Client,
    copy: &VolumeId,
    epoch: Epoch,
) -> Result<Copied, Problem> {
    let request = |agent: &Client, method, path, volume: &VolumeId| {
        agent
            .request(method, path)
            .query(&VolumeQuery { volume: volume.clone(), epoch })
            .timeout(LONGEST_COPY)
    };
    let piped = |response: Response| Body::wrap_stream(response.bytes_stream());
    let sums = target.send(request(target, Method::GET, "/v1/volume/sums", copy)).await?;
    let ask = request(source, Method::POST, "/v1/volume/changes", original).body(piped(sums));
    let changes = source.send(ask).await?;
    target.call(request(target, Method::PUT, "/v1/volume", copy).body(piped(changes))).await
}
