//! Requests to the coordinator, made as this host's node.

use agent::JoinedNode;
use shared::api::absence::{Goal, OwnStatus, Progress};
use shared::wire::{Problem, ProblemCode};
use transport::client::Readable;
use transport::routes::Request;
use transport::routes::coordinator::{GetOwnStatus, StepAbsence};

/// The node's certificate is read anew, since the agent may have renewed it.
pub async fn execute<A: Readable>(
    settings: &agent::Settings,
    request: Request<A>,
) -> Result<A::Value, Problem> {
    let internal = |error: anyhow::Error| Problem::new(ProblemCode::Internal, error);
    match JoinedNode::load(settings).map_err(internal)? {
        Some(member) if !member.is_removed => {
            member.call(settings, async |client| client.execute(request.clone()).await).await
        }
        _ => Err(Problem::new(ProblemCode::Removed, "this host is in no fleet")),
    }
}

pub async fn own_status(settings: &agent::Settings) -> Result<OwnStatus, Problem> {
    execute(settings, GetOwnStatus::request()).await
}

pub async fn step_absence(settings: &agent::Settings, goal: Goal) -> Result<Progress, Problem> {
    execute(settings, StepAbsence::request(&goal)).await
}
