//! The commands that run within replicas. Each has an exec shim, whose frames the agent passes on.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use shared::base::ids::RequestId;
use shared::wire::exec::{ExecRequest, Frame};
use shared::wire::{Problem, ProblemCode};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::exec_channel::FrameReader;
use super::exec_shim;
use crate::keeper::inherited_env;

const MAX_SESSIONS: usize = 64;
const BEAT: Duration = Duration::from_secs(1);

type Input = Arc<tokio::sync::Mutex<ChildStdin>>;

/// The input of each shim.
#[derive(Clone, Default)]
pub struct ExecSessions(Arc<Mutex<BTreeMap<RequestId, Input>>>);

/// Dropping it ends the command.
pub struct ExecSession {
    all: ExecSessions,
    id: RequestId,
    shim: Option<Child>,
    output: FrameReader<ChildStdout>,
}

fn internal(error: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Internal, format_args!("cannot start the command: {error}"))
}

impl ExecSessions {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<RequestId, Input>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts the command within the replica whose folder is `dir`.
    pub async fn begin(&self, request: ExecRequest, dir: &Path) -> Result<ExecSession, Problem> {
        let session = self.open(request.id, dir)?;
        self.feed(session.id, &Frame::Begin(request).encode()).await?;
        Ok(session)
    }

    fn open(&self, id: RequestId, dir: &Path) -> Result<ExecSession, Problem> {
        let mut all = self.lock();
        if all.len() >= MAX_SESSIONS {
            let detail = format_args!("it is at its limit of {MAX_SESSIONS} commands at a time");
            return Err(Problem::new(ProblemCode::Conflict, detail));
        } else if all.contains_key(&id) {
            return Err(Problem::new(ProblemCode::Conflict, format_args!("the id {id} is taken")));
        }
        let mut command = Command::new("/proc/self/exe");
        command.arg0("tidewall").arg(exec_shim::COMMAND).arg(dir).current_dir("/");
        command.env_clear().envs(inherited_env()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shim = command.spawn().map_err(internal)?;
        let pipes = shim.stdin.take().zip(shim.stdout.take());
        let (input, output) = pipes.ok_or_else(|| internal("it has no pipes"))?;
        all.insert(id, Arc::new(input.into()));
        Ok(ExecSession {
            all: self.clone(),
            id,
            shim: Some(shim),
            output: FrameReader::new(output),
        })
    }

    pub async fn feed(&self, id: RequestId, frames: &[u8]) -> Result<(), Problem> {
        let ended = || Problem::new(ProblemCode::NotFound, format_args!("no command {id} runs"));
        let input = self.lock().get(&id).cloned().ok_or_else(ended)?;
        input.lock().await.write_all(frames).await.map_err(|_| ended())
    }
}

impl ExecSession {
    /// `None` at the end. While the command is silent, there are beats.
    pub async fn next_frame(&mut self) -> Option<Frame> {
        tokio::time::timeout(BEAT, self.output.next()).await.unwrap_or(Some(Frame::Beat))
    }
}

impl Drop for ExecSession {
    fn drop(&mut self) {
        self.all.lock().remove(&self.id);
        let Some(mut shim) = self.shim.take() else { return };
        if let Some(pid) = shim.id() {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGTERM);
        }
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { shim.wait().await });
        }
    }
}
