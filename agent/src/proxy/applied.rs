//! The render whose files are in force, and the one to go back to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use shared::haproxy::decision::ReloadDecision;
use shared::haproxy::render::Render;
use shared::wire::Fence;
use shared::wire::proxy::WorkerId;

use super::renders::{ApplyNote, Renders, StoredRender};

/// So many applies' old folders are removed even if no quiet moment comes.
const MAX_UNPRUNED: usize = 8;

pub struct AppliedFiles {
    renders: Renders,
    applied: Option<StoredRender>,
    /// Applies whose old folders are still on disk. Removing them waits for a quiet moment.
    unpruned: usize,
}

impl AppliedFiles {
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let renders = Renders::open(dir)?;
        let applied = renders.current_folder().and_then(|folder| {
            let complain =
                |error: &_| tracing::error!("the stored render is not usable: {error:#}");
            renders.load(folder).inspect_err(complain).ok()
        });
        Ok(Self { renders, applied, unpruned: 1 })
    }

    pub fn applied(&self) -> Option<&StoredRender> {
        self.applied.as_ref()
    }

    pub fn render(&self) -> Option<&Arc<Render>> {
        self.applied.as_ref().map(|applied| &applied.render)
    }

    pub fn note(&self) -> Option<&ApplyNote> {
        self.applied.as_ref().map(|applied| &applied.note)
    }

    /// Writes a render beside the one in force.
    pub fn stage(&self, render: Arc<Render>, note: ApplyNote) -> anyhow::Result<StoredRender> {
        self.renders.stage(render, note, self.applied.as_ref())
    }

    /// A folder in which HAProxy can check a staged render.
    pub fn trial(&self, staged: &StoredRender) -> anyhow::Result<PathBuf> {
        self.renders.trial(staged)
    }

    /// It is not durable until [`Self::sync`].
    pub fn switch_to(&mut self, stored: StoredRender) -> anyhow::Result<()> {
        self.renders.switch_to(&stored)?;
        self.applied = Some(stored);
        Ok(())
    }

    pub fn sync(&self) -> anyhow::Result<()> {
        self.renders.sync_switch()
    }

    /// For an order to apply what is applied already.
    pub fn confirm(&mut self, fence: Fence) -> anyhow::Result<()> {
        if let Some(applied) = &mut self.applied {
            applied.note.fence = fence;
            // A full disk must not stop a proxy from confirming what it already has.
            if let Err(error) = self.renders.save_note(applied) {
                tracing::warn!("{error:#}");
            }
        }
        self.sync()
    }

    /// Records that this worker cannot take the applied render.
    pub fn note_outgrown(
        &mut self,
        worker: WorkerId,
        decision: ReloadDecision,
        fallback: Option<u64>,
    ) -> anyhow::Result<()> {
        let Some(applied) = &mut self.applied else { return Ok(()) };
        applied.note.reload_decision = decision;
        (applied.note.outgrown, applied.note.fallback) = (Some(worker), fallback);
        self.renders.save_note(applied)
    }

    /// The last render that is known to load, while the applied one is not.
    pub fn fallback(&self) -> anyhow::Result<Option<StoredRender>> {
        let Some(folder) = self.note().and_then(|note| note.fallback) else { return Ok(None) };
        let mut good = self.renders.load(folder)?;
        (good.note.outgrown, good.note.fallback) = (None, None);
        Ok(Some(good))
    }

    /// If the files in force have drifted: a fresh copy of them, and how they have.
    pub fn stage_if_drifted(&mut self) -> anyhow::Result<Option<(StoredRender, Vec<String>)>> {
        let Some(applied) = &self.applied else { return Ok(None) };
        let drift = self.renders.drift(applied);
        if drift.is_empty() {
            return Ok(None);
        }
        let copy = self.renders.stage(applied.render.clone(), applied.note.clone(), None)?;
        self.unpruned += 1;
        Ok(Some((copy, drift)))
    }

    pub fn count_apply(&mut self) {
        self.unpruned += 1;
    }

    pub fn prune(&mut self, is_quiet: bool) {
        let is_due = self.unpruned > if is_quiet { 0 } else { MAX_UNPRUNED };
        if is_due && self.sync().is_ok() {
            self.unpruned = 0;
            self.renders.prune(self.applied.as_ref());
        }
    }

    pub fn clear(&mut self) {
        if self.applied.take().is_some() {
            self.renders.clear();
        }
    }
}
