//! Brings a worker, and the files in force, back to the applied render.

use shared::haproxy::decision::{Reason, ReasonCode, ReloadDecision};
use shared::haproxy::op::Op;

use super::Driver;
use crate::proxy::session::Session;
use crate::proxy::survey::Scope;

const MEND_ROUNDS: u64 = 12;
const MAX_DRIFT_SHOWN: usize = 10;

impl Driver {
    /// Runs the ops that the worker lacks within `scope` until it lacks none, and returns them.
    ///
    /// One failure is no cause for a reload: someone else on the socket may be making a further
    /// change, or holding HAProxy's lock on its certificates.
    pub(super) async fn mend(
        &mut self,
        session: &mut Session,
        scope: &Scope<'_>,
    ) -> anyhow::Result<Vec<Op>> {
        let (mut done, mut failure) = (Vec::new(), anyhow::anyhow!("the worker keeps changing"));
        for round in 0..MEND_ROUNDS {
            match self.mend_once(session, scope).await {
                Ok(ops) if ops.is_empty() => return Ok(done),
                Ok(ops) => {
                    failure = anyhow::anyhow!("the worker still lacks {}", ops[0]);
                    done.extend(ops);
                }
                Err(error) if error.is::<tokio::time::error::Elapsed>() => return Err(error),
                Err(error) => {
                    failure = error;
                    tokio::time::sleep(std::time::Duration::from_millis(1 + round)).await;
                }
            }
        }
        Err(failure)
    }

    async fn mend_once(
        &mut self,
        session: &mut Session,
        scope: &Scope<'_>,
    ) -> anyhow::Result<Vec<Op>> {
        let (Some(worker), Some(applied)) = (&mut self.worker, &self.applied) else {
            return Ok(Vec::new());
        };
        let render = &applied.render;
        let ops = worker.differences(session, render, scope).await?;
        if ops.is_empty() {
            return Ok(ops);
        }
        let is_dynamic = |name: &shared::base::proxy_text::Token| {
            worker.capabilities.dynamic_backends
                && render.backend(name.as_str()).is_none_or(|b| b.snippet.is_none())
        };
        for op in &ops {
            if let Op::BackendAdd { backend, .. } | Op::BackendDel { backend } = op {
                anyhow::ensure!(is_dynamic(backend), "only a reload can do {op}");
            }
        }
        worker.execute(session, &ops, render).await.map(|()| ops)
    }

    /// All that no op covers. Returns the commands that it took.
    pub(super) async fn restore_settings(
        &mut self,
        session: &mut Session,
    ) -> anyhow::Result<Vec<String>> {
        let (Some(tunables), Some(applied)) = (&self.lineage.tunables, &self.applied) else {
            return Ok(Vec::new());
        };
        let mut repairs = tunables.restore(session).await?;
        repairs.extend(self.rota.restore(session, &applied.render).await?);
        Ok(repairs)
    }

    /// Gives up on ops for the live worker.
    pub(super) fn owe_reload(
        &mut self,
        why: &anyhow::Error,
        fallback: Option<u64>,
    ) -> anyhow::Result<()> {
        let (Some(worker), Some(applied)) = (&self.worker, &mut self.applied) else {
            return Ok(());
        };
        tracing::warn!("a reload is needed: {why:#}");
        applied.note.reload_decision =
            ReloadDecision::reload(Reason::new(ReasonCode::OpRefused, format_args!("{why:#}")));
        (applied.note.outgrown, applied.note.fallback) = (Some(worker.id.clone()), fallback);
        (self.worker_ops, self.surveyed) = (None, false);
        self.renders.save_note(applied)
    }

    pub(super) fn reloaded_in_vain(&self) -> bool {
        self.applied.as_ref().is_some_and(|applied| {
            let mending = applied
                .note
                .reload_decision
                .reasons
                .iter()
                .any(|reason| reason.code == ReasonCode::OpRefused);
            mending && self.lineage.running == Some(applied.render.id())
        })
    }

    /// Returns whether the files had drifted.
    pub(super) fn restore_files(&mut self) -> anyhow::Result<bool> {
        let Some(applied) = &self.applied else { return Ok(false) };
        let drift = self.renders.drift(applied);
        if drift.is_empty() {
            return Ok(false);
        }
        let restored = self.renders.stage(applied.render.clone(), applied.note.clone(), None)?;
        self.unpruned += 1;
        self.switch_to(restored)?;
        self.note_drift(drift);
        Ok(true)
    }

    pub(super) fn note_drift(&mut self, mut drift: Vec<String>) {
        if !drift.is_empty() {
            drift.truncate(MAX_DRIFT_SHOWN);
            tracing::warn!("drift found and being repaired: {}", drift.join("; "));
            self.drift_count += 1;
            self.last_drift = drift;
        }
    }
}
