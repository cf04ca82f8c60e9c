//! Commands within replicas. Each runs under a *visitor*, and the agent only passes its frames on.

pub mod channel;
mod process;
pub mod visitor;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::{Bytes, Data, Json, Path, Payload};
use channel::FrameReader;
use futures_util::stream;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use shared::base::ids::{ReplicaId, RequestId};
use shared::wire::exec::{ExecRequest, Frame, MAX_FRAME_SIZE};
use shared::wire::{Problem, ProblemCode};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use transport::http::server::Answer;

use crate::api::Shared;
use crate::keeper::inherited_env;
use crate::replicas::replica_dir;

const MAX_SESSIONS: usize = 64;
const BEAT: Duration = Duration::from_secs(1);

type Input = Arc<tokio::sync::Mutex<ChildStdin>>;

/// The input of each visitor.
#[derive(Clone, Default)]
pub struct Sessions(Arc<Mutex<BTreeMap<RequestId, Input>>>);

/// Dropping it ends the command.
struct Session {
    all: Sessions,
    id: RequestId,
    visitor: Option<Child>,
    output: FrameReader<ChildStdout>,
}

fn internal(error: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Internal, format_args!("cannot start a visitor: {error}"))
}

impl Sessions {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<RequestId, Input>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&self, id: RequestId, dir: &std::path::Path) -> Result<Session, Problem> {
        let mut all = self.lock();
        if all.len() >= MAX_SESSIONS {
            let detail = format_args!("it is at its limit of {MAX_SESSIONS} commands at a time");
            return Err(Problem::new(ProblemCode::Conflict, detail));
        } else if all.contains_key(&id) {
            return Err(Problem::new(ProblemCode::Conflict, format_args!("the id {id} is taken")));
        }
        let mut command = Command::new("/proc/self/exe");
        command.arg0("tidewall").arg(visitor::COMMAND).arg(dir).current_dir("/");
        command.env_clear().envs(inherited_env()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut visitor = command.spawn().map_err(internal)?;
        let pipes = visitor.stdin.take().zip(visitor.stdout.take());
        let (input, output) = pipes.ok_or_else(|| internal("it has no pipes"))?;
        all.insert(id, Arc::new(input.into()));
        Ok(Session {
            all: self.clone(),
            id,
            visitor: Some(visitor),
            output: FrameReader::new(output),
        })
    }

    async fn feed(&self, id: RequestId, frames: &[u8]) -> Result<(), Problem> {
        let ended = || Problem::new(ProblemCode::NotFound, format_args!("no command {id} runs"));
        let input = self.lock().get(&id).cloned().ok_or_else(ended)?;
        input.lock().await.write_all(frames).await.map_err(|_| ended())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.all.lock().remove(&self.id);
        let Some(mut visitor) = self.visitor.take() else { return };
        if let Some(pid) = visitor.id() {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGTERM);
        }
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { visitor.wait().await });
        }
    }
}

pub async fn begin(
    shared: Data<Shared>,
    id: Path<ReplicaId>,
    Json(request): Json<ExecRequest>,
) -> Answer<HttpResponse> {
    request.check().map_err(|why| Problem::new(ProblemCode::BadRequest, why))?;
    let dir = replica_dir(&shared.dir, *id);
    if files::disk::lock_holder(&dir).is_none() {
        let detail = format_args!("replica {id} is not running");
        return Err(Problem::new(ProblemCode::NotFound, detail).into());
    }
    let session = shared.exec.open(request.id, &dir)?;
    shared.exec.feed(session.id, &Frame::Begin(request).encode()).await?;
    let frames = stream::unfold(session, async |mut session| {
        let frame = tokio::time::timeout(BEAT, session.output.next()).await;
        let frame = frame.unwrap_or(Some(Frame::Beat))?;
        Some((Ok::<_, Infallible>(Bytes::from(frame.encode())), session))
    });
    Ok(HttpResponse::Ok().content_type("application/octet-stream").streaming(frames))
}

pub async fn input(
    shared: Data<Shared>,
    id: Path<RequestId>,
    body: Payload,
) -> Answer<HttpResponse> {
    let frames = transport::http::limits::whole_body(body, MAX_FRAME_SIZE).await?;
    shared.exec.feed(*id, &frames).await?;
    Ok(HttpResponse::NoContent().finish())
}
