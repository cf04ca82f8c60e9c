//! One apply: files first, then ops or a reload, then the read-back.

use std::sync::Arc;
use std::time::Instant;

use shared::base::proxy_text::{FileKind, FileName};
use shared::base::text::quoted;
use shared::haproxy::op::{MAX_CHUNKS, MAX_OPS_PER_CHUNK, Op, OpStage, OpSubject};
use shared::haproxy::render::Render;
use shared::wire::proxy::{ApplyMode, ApplyRequest, InPlaceOps, Outcome, Rejection, WireRender};
use shared::wire::tally::TallyOrder;
use shared::wire::{Fence, Problem, ProblemCode};

use super::instance::ProxyInstance;
use super::renders::{ApplyNote, StoredRender};
use super::session::Session;
use super::survey::Scope;

const MAX_FILES: usize = 20_000;

/// A request that has been found in order, and has yet to change anything.
pub struct AdmittedChange {
    /// `None` while HAProxy is not running.
    session: Option<Session>,
    render: Arc<Render>,
    note: ApplyNote,
    mode: ApplyMode,
    ops: Vec<Op>,
    in_place: Option<InPlaceOps>,
    tallies: Option<Vec<TallyOrder>>,
}

impl AdmittedChange {
    pub async fn admit(
        instance: &mut ProxyInstance,
        request: ApplyRequest,
    ) -> Result<Self, Problem> {
        check_limits(&request)?;
        // `api::writes::apply_render` has had the firewall guard the local ports.
        let ApplyRequest {
            fence,
            basis,
            render,
            mode,
            chunks,
            in_place,
            reload_decision,
            tallies,
            local_ports: _,
        } = request;
        let session = instance.contact().await.map_err(|error| {
            instance.went_wrong(&error);
            Problem::new(ProblemCode::Unavailable, error)
        })?;
        if basis != instance.basis() {
            return Err(Problem::new(
                ProblemCode::StaleBaseline,
                "the proxy has moved on since the diff was made",
            ));
        }
        let render = receive(instance, render)?;
        let note = ApplyNote { fence, reload_decision, outgrown: None, fallback: None };
        Ok(Self { session, render, note, mode, ops: chunks.concat(), in_place, tallies })
    }

    pub fn fence(&self) -> Fence {
        self.note.fence
    }

    /// A render that is not taken is an outcome, unless that is for a full disk.
    pub async fn carry_out(self, instance: &mut ProxyInstance) -> Result<Outcome, Problem> {
        let Self { mut session, render, note, mode, ops, in_place, tallies } = self;
        if let Some(orders) = &tallies {
            instance.tallies.follow(orders, session.as_mut()).await;
        }
        let loses_counts = ops.iter().any(|op| matches!(op, Op::BackendDel { .. }))
            || instance.files.render().is_some_and(|it| it.queue_map() != render.queue_map());
        if let Some(session) = session.as_mut().filter(|_| loses_counts) {
            instance.tallies.update(session).await;
        }
        let (id, fence) = (render.id(), note.fence);
        instance.changed_at = Instant::now();
        instance.files.count_apply();
        let outcome = match session {
            None => start_with(instance, render, note).await,
            Some(session) if mode == ApplyMode::Reload || instance.reload_owed() => {
                reload_with(instance, session, render, note, in_place).await
            }
            Some(session) => change_at_run_time(instance, session, render, note, ops).await,
        };
        if let Some(orders) = tallies.filter(|orders| orders.iter().any(|it| it.is_final)) {
            let mut session = instance.contact().await.ok().flatten();
            instance.tallies.conclude(&orders, session.as_mut()).await;
        }
        instance.faults.rejection = None;
        outcome.or_else(|error| {
            let message = format!("{error:#}");
            tracing::warn!("render {} was not taken: {message}", id.short());
            instance.faults.rejection =
                Some(Rejection { fence, render: id, message: message.clone() });
            if files::ballast::is_for_lack_of_space(&error) {
                Err(Problem::new(ProblemCode::Storage, message))
            } else {
                Ok(Outcome::Rejected { message })
            }
        })
    }
}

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

fn receive(instance: &ProxyInstance, files: WireRender) -> Result<Arc<Render>, Problem> {
    match instance.files.render() {
        Some(applied) if applied.id() == files.id => Ok(applied.clone()),
        applied => (files.receive(applied.map(Arc::as_ref)).map(Arc::new))
            .map_err(|why| Problem::new(ProblemCode::BadRequest, why)),
    }
}

/// The folder to return to if a new render turns out not to load.
fn last_good(instance: &ProxyInstance) -> Option<u64> {
    let applied = instance.files.applied()?;
    if instance.reload_owed() { applied.note.fallback } else { Some(applied.folder) }
}

/// Puts the files in force, but only if HAProxy can load them and bind their ports.
async fn switch_checked(
    instance: &mut ProxyInstance,
    render: Arc<Render>,
    note: ApplyNote,
) -> anyhow::Result<()> {
    instance.check_binds(&render)?;
    let staged = instance.files.stage(render, note)?;
    let checked = instance.master.haproxy().check(&instance.files.trial(&staged)?).await;
    checked.map_err(|error| with_line(error, &staged.render))?;
    instance.switch_to(staged)
}

async fn start_with(
    instance: &mut ProxyInstance,
    render: Arc<Render>,
    note: ApplyNote,
) -> anyhow::Result<Outcome> {
    switch_checked(instance, render, note).await?;
    instance.start().await.map(|()| Outcome::Reloaded)
}

async fn reload_with(
    instance: &mut ProxyInstance,
    mut session: Session,
    render: Arc<Render>,
    note: ApplyNote,
    in_place: Option<InPlaceOps>,
) -> anyhow::Result<Outcome> {
    let worker_ops = instance.basis().worker_ops;
    let note =
        ApplyNote { outgrown: Some(session.worker.clone()), fallback: last_good(instance), ..note };
    switch_checked(instance, render.clone(), note).await?;
    instance.worker_ops = worker_ops;
    if instance.may_reload() {
        return instance.reload(session).await.map(|()| Outcome::Reloaded);
    }
    if let (Some(in_place), Some(worker)) = (in_place, &mut instance.worker) {
        let done = worker.execute(&mut session, &in_place.ops, &render).await;
        // The reload that is due delivers whatever these did not.
        instance.worker_ops = done
            .inspect_err(|error| tracing::warn!("{error:#}"))
            .ok()
            .map(|()| in_place.worker_ops);
    }
    Ok(Outcome::Scheduled)
}

async fn change_at_run_time(
    instance: &mut ProxyInstance,
    mut session: Session,
    render: Arc<Render>,
    note: ApplyNote,
    ops: Vec<Op>,
) -> anyhow::Result<Outcome> {
    if instance.files.render().is_some_and(|applied| applied.id() == render.id()) {
        return instance.files.confirm(note.fence).map(|()| Outcome::Unchanged);
    }
    let (fallback, was_surveyed) = (last_good(instance), instance.surveyed);
    let staged = instance.files.stage(render.clone(), note)?;
    let loaded = try_out(instance, &mut session, &staged, &ops).await?;
    instance.switch_unsynced(staged)?;

    // A loss of power ends the worker too, so only the ACK has to wait for the switch's sync.
    let executed = instance.execute(&mut session, &ops[loaded..], &render).await;
    instance.files.sync()?;
    let scope = match executed {
        Ok(()) => Scope::touched_by(&ops),
        Err(error) => {
            tracing::warn!("{error:#}; reading the worker to repair it");
            Scope::default()
        }
    };
    match instance.repair(&mut session, &scope).await {
        Ok(missed) => {
            for op in missed {
                tracing::warn!("the read-back found that the worker lacked {op}");
            }
            instance.surveyed = was_surveyed;
        }
        Err(error) => {
            instance.owe_reload(&error, fallback)?;
            if let Err(unloadable) = instance.check_files().await {
                instance.fall_back()?;
                return Err(unloadable);
            }
            return Ok(Outcome::Scheduled);
        }
    }
    Ok(if ops.is_empty() { Outcome::FileOnly } else { Outcome::Runtime })
}

/// Has HAProxy judge what the operator wrote before it reaches the files in force, which must
/// always load. Certificates are judged by loading them; returns how many ops that took.
async fn try_out(
    instance: &mut ProxyInstance,
    session: &mut Session,
    staged: &StoredRender,
    ops: &[Op],
) -> anyhow::Result<usize> {
    if ops.iter().any(|op| matches!(op.subject(), OpSubject::File(file) if file.is_operators_map()))
    {
        instance.master.haproxy().check(&instance.files.trial(staged)?).await?;
    }
    let count = ops.iter().take_while(|op| op.stage() == OpStage::LoadCertificates).count();
    // If this goes no further, the next survey takes back what was loaded.
    instance.surveyed = false;
    instance.execute(session, &ops[..count], &staged.render).await.map(|()| count)
}
