//! Requests to the coordinator, made as this host's node.

use agent::Member;
use shared::api::absence::{Goal, Progress, Standing};
use shared::wire::{Problem, ProblemCode};

/// The node's certificate is read anew, since the agent may have renewed it.
pub async fn send<T>(
    settings: &agent::Settings,
    request: impl AsyncFn(&transport::client::Client) -> Result<T, Problem>,
) -> Result<T, Problem> {
    let internal = |error: anyhow::Error| Problem::new(ProblemCode::Internal, error);
    match Member::load(settings).map_err(internal)? {
        Some(member) if !member.is_removed => member.call(settings, request).await,
        _ => Err(Problem::new(ProblemCode::Removed, "this host is in no fleet")),
    }
}

pub async fn standing(settings: &agent::Settings) -> Result<Standing, Problem> {
    send(settings, async |client| client.get("/v1/node", &()).await).await
}

pub async fn step_towards(settings: &agent::Settings, goal: Goal) -> Result<Progress, Problem> {
    send(settings, async |client| client.post("/v1/node/absence", &goal).await).await
}
