//! Commands within replicas: checked, audited, and then relayed to and from an agent.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use actix_web::HttpResponse;
use actix_web::web::{Data, Json, Path, Payload, ReqData};
use futures_util::stream;
use shared::base::ids::{RequestId, ServiceName};
use shared::base::text::quoted;
use shared::wire::exec::{ExecRequest, MAX_FRAME_SIZE};
use shared::wire::{Problem, ProblemCode};
use transport::client::{Client, UNTIMED};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::agent as agent_routes;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{BeginExec, SendExecInput, Who};

use super::{ApiState, Caller};

const MAX_SESSIONS: usize = 256;

/// For each command that is running: who began it, and the agent that has it.
#[derive(Clone, Default)]
pub struct Sessions(Arc<Mutex<BTreeMap<RequestId, (String, Client)>>>);

/// The session lasts as long as this does.
struct Session(Sessions, RequestId);

impl Sessions {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<RequestId, (String, Client)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&self, id: RequestId, caller: &Caller, agent: &Client) -> Result<Session, Problem> {
        let mut all = self.lock();
        let refusal = match (all.len(), all.entry(id)) {
            (MAX_SESSIONS.., _) => format!("the limit is {MAX_SESSIONS} commands at a time"),
            (_, Entry::Occupied(_)) => format!("the id {id} is taken"),
            (_, Entry::Vacant(entry)) => {
                entry.insert((caller.name.clone(), agent.clone()));
                return Ok(Session(self.clone(), id));
            }
        };
        Err(Problem::new(ProblemCode::Conflict, refusal))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(BeginExec, begin), handle(SendExecInput, input)]
}

async fn begin(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
    Json(request): Json<ExecRequest>,
) -> Answer<HttpResponse> {
    let caller = caller.confirmed(&api)?;
    let name = api.fleet.own_service(caller.role.clone(), name.into_inner()).await?;
    request.check().map_err(|why| Problem::new(ProblemCode::BadRequest, why))?;
    // Arguments are left out, since people put passwords in them.
    let (who, program) = (caller.name.clone(), quoted(&request.command[0]));
    let replica = api.fleet.begin_exec(name, request.slot, program, who).await?;
    let agent = api.agent(&replica.node)?;
    let session = api.exec.open(request.id, &caller, &agent)?;
    let begin = agent_routes::BeginExec::request(&replica.id, &request);
    let output = agent.open_stream(begin).await.map_err(|problem| {
        let detail = format_args!("the node {} cannot run it: {problem}", replica.node.name);
        Problem::new(ProblemCode::Conflict, detail)
    })?;
    let relay = stream::unfold((output, session, caller, api), async |mut state| {
        let (output, _, caller, api) = &mut state;
        let chunk = transport::client::next_chunk(output).await.ok()??;
        // The agent's beats bring this round every second.
        caller.confirmed(api).ok()?;
        Some((Ok::<_, std::convert::Infallible>(chunk), state))
    });
    Ok(HttpResponse::Ok().content_type("application/octet-stream").streaming(relay))
}

/// Answers once the command has room for it.
async fn input(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    id: Path<RequestId>,
    body: Payload,
) -> Answer<NoContent> {
    let session = api.exec.lock().get(&id).filter(|(owner, _)| *owner == caller.name).cloned();
    let (_, agent) = session.ok_or_else(|| {
        Problem::new(ProblemCode::NotFound, format_args!("you are running no command {id}"))
    })?;
    let frames = transport::http::limits::whole_body(body, MAX_FRAME_SIZE).await?;
    agent.execute(agent_routes::SendExecInput::request(&id, frames).timeout(UNTIMED)).await?;
    Ok(NoContent)
}
