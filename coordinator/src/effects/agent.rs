//! The requests to an agent that take more than its route: reports, artifacts and renders.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use shared::base::digest::Digest;
use shared::base::text::joined;
use shared::base::units::Period;
use shared::haproxy::render::Render;
use shared::wire::node::{NodeReport, ReportVersion, StateQuery};
use shared::wire::proxy::{ApplyAck, ApplyRequest, Outcome};
use shared::wire::{Problem, ProblemCode};
use state::records::Node;
use transport::client::{CALL_TIMEOUT, Client, Readable, UNTIMED};
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::routes::Request;
use transport::routes::agent::{ApplyRender, GetRender, GetState, PutBlob};

use crate::coordinators::Coordinators;

/// Covers HAProxy's check of a large configuration and its reload.
const APPLY_TIMEOUT: Duration = Duration::from_secs(150);

/// For an order that takes as long as its data does, and is safe to repeat. An agent that restarts
/// is waited for.
pub async fn lengthy<A: Readable>(
    node: &Node,
    credential: &LiveCredential,
    request: impl Fn() -> Request<A>,
) -> Result<A::Value, Problem> {
    const TRIES: u32 = 5;
    let agent = Client::renewing(node.control_address(), &Identity::Node(node.id), credential);
    let agent = agent.map_err(|error| Problem::new(ProblemCode::Internal, error))?;
    for _ in 1..TRIES {
        match agent.execute(request().timeout(UNTIMED)).await {
            Err(problem) if problem.code == ProblemCode::Unavailable => {}
            result => return result,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    agent.execute(request().timeout(UNTIMED)).await
}

pub async fn current_report(agent: &Client, timeout: Duration) -> Result<NodeReport, Problem> {
    let report = agent.execute(GetState::request(&StateQuery::default()).timeout(timeout)).await?;
    report.ok_or_else(|| {
        Problem::new(ProblemCode::Internal, format_args!("{} gave no report", agent.address()))
    })
}

/// `None` if none that is newer than `seen` comes within `wait`.
pub async fn next_report(
    agent: &Client,
    coordinators: &Coordinators,
    seen: Option<ReportVersion>,
    wait: Period,
) -> Result<Option<Arc<NodeReport>>, Problem> {
    let standbys = joined(coordinators.others().iter().map(|known| known.member.address), ",");
    let query = StateQuery {
        boot: seen.map(|v| v.boot),
        sequence: seen.map(|v| v.sequence),
        wait: Some(wait),
        coordinator: Some(coordinators.own().address),
        standbys: Some(standbys).filter(|list| !list.is_empty()),
    };
    let request = GetState::request(&query).timeout(2 * wait.duration());
    Ok(agent.execute(request).await?.map(Arc::new))
}

/// Returns a report that has the artifact.
pub async fn ship(agent: &Client, digest: Digest, file: &Path) -> Result<Arc<NodeReport>, Problem> {
    agent.upload_blob(PutBlob, digest, file).await?;
    current_report(agent, CALL_TIMEOUT).await.map(Arc::new)
}

pub async fn apply(agent: &Client, request: &ApplyRequest) -> Result<Box<ApplyAck>, Problem> {
    let ack = Box::new(agent.execute(ApplyRender::request(request).timeout(APPLY_TIMEOUT)).await?);
    let address = agent.address();
    let (verdict, render) = (request.reload_decision.verdict, request.render.id.short());
    let reasons =
        joined(request.reload_decision.reasons.iter().map(|reason| &reason.message), "; ");
    let ops = request.chunks.iter().map(Vec::len).sum::<usize>();
    match &ack.outcome {
        Outcome::Unchanged => {}
        Outcome::Rejected { message } => {
            tracing::warn!(%address, render, "proxy refused a render: {message}")
        }
        outcome => {
            tracing::info!(%address, render, %verdict, ops, reasons, ?outcome, "proxy took a render")
        }
    }
    Ok(ack)
}

pub async fn fetch_render(agent: &Client) -> Result<Arc<Render>, Problem> {
    let files = agent.execute(GetRender::request()).await?;
    files.receive(None).map(Arc::new).map_err(|why| Problem::new(ProblemCode::Internal, why))
}
