//! One apply: files first, then ops or a reload, then the read-back.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use shared::base::proxy_text::{FileKind, FileName};
use shared::base::text::quoted;
use shared::haproxy::op::{MAX_CHUNKS, MAX_OPS_PER_CHUNK, Op, Stage, Subject};
use shared::haproxy::render::Render;
use shared::wire::proxy::{ApplyMode, ApplyRequest, InPlaceOps, Outcome, Rejection, WireRender};
use shared::wire::{Problem, ProblemCode};

use super::Driver;
use crate::proxy::renders::{Note, Stored};
use crate::proxy::session::Session;
use crate::proxy::survey::Scope;

const MAX_FILES: usize = 20_000;

fn check_limits(request: &ApplyRequest) -> Result<(), Problem> {
    let mut batches =
        request.chunks.iter().chain(request.in_place.as_ref().map(|in_place| &in_place.ops));
    if request.chunks.len() > MAX_CHUNKS
        || batches.any(|ops| ops.len() > MAX_OPS_PER_CHUNK)
        || request.render.files.len() > MAX_FILES
    {
        let detail = format_args!(
            "an apply has at most {MAX_CHUNKS} chunks of {MAX_OPS_PER_CHUNK} ops, and {MAX_FILES} files"
        );
        return Err(Problem::new(ProblemCode::TooLarge, detail));
    }
    Ok(())
}

/// HAProxy blames a line of a file that the operator never sees, so this quotes the line.
fn with_line(error: anyhow::Error, render: &Render) -> anyhow::Error {
    let message = error.to_string();
    let line = message.split(['[', ']']).find_map(|place| {
        let (path, number) = place.split_once(':')?;
        let file = render
            .files()
            .get(&FileName::from_path(path).filter(|name| name.kind() == FileKind::Config)?)?;
        file.text().lines().nth(number.parse::<usize>().ok()?.checked_sub(1)?)
    });
    match line {
        Some(line) => error.context(format!("in the line {}", quoted(line.trim()))),
        None => error,
    }
}

impl Driver {
    pub async fn apply(&mut self, request: ApplyRequest) -> Result<Outcome, Problem> {
        request.fence.admit(self.highest_fence)?;
        check_limits(&request)?;
        let session = self.contact().await.map_err(|error| {
            self.went_wrong(&error);
            Problem::new(ProblemCode::Unavailable, error)
        })?;
        if request.basis != self.basis() {
            return Err(Problem::new(
                ProblemCode::StaleBaseline,
                "the proxy has moved on since the diff was made",
            ));
        }
        let ApplyRequest { fence, render, mode, chunks, in_place, reload_decision, .. } = request;
        let render = self.receive(render)?;
        self.highest_fence = Some(fence);
        self.changed_at = Instant::now();
        self.unpruned += 1;

        let (id, note) =
            (render.id(), Note { fence, reload_decision, outgrown: None, fallback: None });
        let outcome = match session {
            None => self.start_with(render, note).await,
            Some(session) if mode == ApplyMode::Reload || self.reload_owed() => {
                self.reload_with(session, render, note, in_place).await
            }
            Some(session) => self.change_at_run_time(session, render, note, chunks.concat()).await,
        };
        self.rejection = None;
        let is_full = outcome.as_ref().is_err_and(files::ballast::is_for_lack_of_space);
        let outcome = outcome.unwrap_or_else(|error| {
            let message = format!("{error:#}");
            tracing::warn!("render {} was not taken: {message}", id.short());
            self.rejection = Some(Rejection { fence, render: id, message: message.clone() });
            Outcome::Rejected { message }
        });
        self.tend().await;
        match outcome {
            Outcome::Rejected { message } if is_full => {
                Err(Problem::new(ProblemCode::Storage, message))
            }
            outcome => Ok(outcome),
        }
    }

    fn receive(&self, files: WireRender) -> Result<Arc<Render>, Problem> {
        match self.render() {
            Some(applied) if applied.id() == files.id => Ok(applied.clone()),
            applied => (files.receive(applied.map(Arc::as_ref)).map(Arc::new))
                .map_err(|why| Problem::new(ProblemCode::BadRequest, why)),
        }
    }

    /// The folder to return to if a new render turns out not to load.
    fn last_good(&self) -> Option<u64> {
        let applied = self.applied.as_ref()?;
        if self.reload_owed() { applied.note.fallback } else { Some(applied.folder) }
    }

    pub(super) fn switch_to(&mut self, stored: Stored) -> anyhow::Result<()> {
        self.switch_unsynced(stored)?;
        self.renders.sync_switch()
    }

    fn switch_unsynced(&mut self, stored: Stored) -> anyhow::Result<()> {
        // Until the worker has been read again, nothing is known of it relative to this render.
        self.surveyed = false;
        self.renders.switch_to(&stored)?;
        self.applied = Some(stored);
        Ok(())
    }

    /// Puts the files in force, but only if HAProxy can load them and bind their ports.
    async fn switch_checked(&mut self, render: Arc<Render>, note: Note) -> anyhow::Result<()> {
        self.check_binds(&render)?;
        let staged = self.renders.stage(render, note, self.applied.as_ref())?;
        let checked = self.haproxy.check(&self.renders.trial(&staged)?).await;
        checked.map_err(|error| with_line(error, &staged.render))?;
        self.switch_to(staged)
    }

    async fn start_with(&mut self, render: Arc<Render>, note: Note) -> anyhow::Result<Outcome> {
        self.switch_checked(render, note).await?;
        self.start().await.map(|()| Outcome::Reloaded)
    }

    async fn reload_with(
        &mut self,
        mut session: Session,
        render: Arc<Render>,
        note: Note,
        in_place: Option<InPlaceOps>,
    ) -> anyhow::Result<Outcome> {
        let held = self.basis().worker_ops;
        let note =
            Note { outgrown: Some(session.worker.clone()), fallback: self.last_good(), ..note };
        self.switch_checked(render.clone(), note).await?;
        self.worker_ops = held;
        if Instant::now() >= self.next_reload {
            return self.reload(session).await.map(|()| Outcome::Reloaded);
        }
        if let (Some(in_place), Some(worker)) = (in_place, &mut self.worker) {
            let done = worker.execute(&mut session, &in_place.ops, &render).await;
            // The reload that is due delivers whatever these did not.
            self.worker_ops = done
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .ok()
                .map(|()| in_place.worker_ops);
        }
        Ok(Outcome::Scheduled)
    }

    async fn change_at_run_time(
        &mut self,
        mut session: Session,
        render: Arc<Render>,
        note: Note,
        ops: Vec<Op>,
    ) -> anyhow::Result<Outcome> {
        if let Some(applied) =
            self.applied.as_mut().filter(|applied| applied.render.id() == render.id())
        {
            applied.note.fence = note.fence;
            // A full disk must not stop a proxy from confirming what it already has.
            if let Err(error) = self.renders.save_note(applied) {
                tracing::warn!("{error:#}");
            }
            return self.renders.sync_switch().map(|()| Outcome::Unchanged);
        }
        let (fallback, was_surveyed) = (self.last_good(), self.surveyed);
        let staged = self.renders.stage(render.clone(), note, self.applied.as_ref())?;
        let loaded = self.vet(&mut session, &staged, &ops).await?;
        self.switch_unsynced(staged)?;

        // A loss of power ends the worker too, so only the ACK has to wait for the switch's sync.
        let executed = self.execute(&mut session, &ops[loaded..], &render).await;
        self.renders.sync_switch()?;
        let scope = match executed {
            Ok(()) => Scope::touched_by(&ops),
            Err(error) => {
                tracing::warn!("{error:#}; reading the worker to mend it");
                Scope::default()
            }
        };
        match self.mend(&mut session, &scope).await {
            Ok(missed) => {
                missed.iter().for_each(|op| {
                    tracing::warn!("the read-back found that the worker lacked {op}")
                });
                self.surveyed = was_surveyed;
            }
            Err(error) => {
                self.owe_reload(&error, fallback)?;
                if let Err(unloadable) = self.haproxy.check(&self.dir).await {
                    self.fall_back()?;
                    return Err(unloadable);
                }
                return Ok(Outcome::Scheduled);
            }
        }
        Ok(if ops.is_empty() { Outcome::FileOnly } else { Outcome::Runtime })
    }

    /// Has HAProxy judge what the operator wrote before it reaches the files in force, which must
    /// always load. Certificates are judged by loading them; returns how many ops that took.
    async fn vet(
        &mut self,
        session: &mut Session,
        staged: &Stored,
        ops: &[Op],
    ) -> anyhow::Result<usize> {
        if ops
            .iter()
            .any(|op| matches!(op.subject(), Subject::File(file) if file.is_operators_map()))
        {
            self.haproxy.check(&self.renders.trial(staged)?).await?;
        }
        let count = ops.iter().take_while(|op| op.stage() == Stage::LoadCertificates).count();
        // If this goes no further, the next survey takes back what was loaded.
        self.surveyed = false;
        self.execute(session, &ops[..count], &staged.render).await.map(|()| count)
    }

    async fn execute(
        &mut self,
        session: &mut Session,
        ops: &[Op],
        render: &Render,
    ) -> anyhow::Result<()> {
        self.worker.as_mut().context("HAProxy has no worker")?.execute(session, ops, render).await
    }
}
