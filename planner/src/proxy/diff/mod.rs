//! Decides how a proxy gets from what it has to the next render: by files, by ops, or by a reload.

mod backends;
mod comparison;
mod files;
mod in_place;

use std::collections::BTreeSet;
use std::sync::Arc;

use comparison::Comparison;
pub use in_place::InPlace;
use shared::base::digest::Digest;
use shared::base::proxy_text::Token;
use shared::haproxy::decision::{MAX_REASONS, Reason, ReasonCode, ReloadDecision, Verdict};
use shared::haproxy::op::{Capabilities, MAX_CHUNKS, MAX_OPS_PER_CHUNK, Op};
use shared::haproxy::render::{Inventory, Render};
use shared::wire::Fence;
use shared::wire::proxy::{
    ApplyMode, ApplyRequest, Basis, DrainState, InPlaceOps, ProxyReport, WireRender,
};

/// What a proxy has acknowledged. The default is one of which nothing is known.
#[derive(Debug, Clone, Default)]
pub struct Baseline {
    pub applied: Option<Arc<Render>>,
    pub running: Option<Digest>,
    pub worker_ops: Option<Arc<Render>>,
    pub inventory: Inventory,
    pub capabilities: Capabilities,
    pub pending_server_deletes: usize,
    pub pending_backend_deletes: BTreeSet<Token>,
    pub reload_pending: bool,
}

impl Baseline {
    /// A proxy whose worker has just been started from `render`.
    pub fn settled(render: Arc<Render>, capabilities: Capabilities) -> Self {
        Self {
            running: Some(render.id()),
            inventory: render.inventory(),
            applied: Some(render.clone()),
            worker_ops: Some(render),
            capabilities,
            ..Self::default()
        }
    }

    /// `find` gives the render with an id, if the caller has it.
    pub fn reported(report: &ProxyReport, find: impl Fn(Digest) -> Option<Arc<Render>>) -> Self {
        let draining = report
            .lingering
            .iter()
            .filter(|s| matches!(s.drain_state, DrainState::InFlight { .. }));
        Self {
            applied: report.basis.applied.and_then(&find),
            running: report.running,
            worker_ops: report.basis.worker_ops.and_then(&find),
            inventory: report.inventory.clone(),
            capabilities: report.capabilities.clone(),
            pending_server_deletes: draining.count(),
            pending_backend_deletes: report.pending_backend_deletes.iter().cloned().collect(),
            reload_pending: report.reload_pending,
        }
    }

    /// Whether a diff against either gives the same decision.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        let id = |render: &Option<Arc<Render>>| render.as_ref().map(|render| render.id());
        let scalars = |b: &Self| {
            (id(&b.applied), id(&b.worker_ops), b.pending_server_deletes, b.reload_pending)
        };
        scalars(self) == scalars(other)
            && (&self.inventory, &self.capabilities, &self.pending_backend_deletes)
                == (&other.inventory, &other.capabilities, &other.pending_backend_deletes)
    }
}

#[derive(Debug, Clone)]
pub struct Decision {
    pub reload_decision: ReloadDecision,
    /// In make-before-break order. Empty unless the verdict is `runtime`.
    pub ops: Vec<Op>,
    pub in_place: Option<InPlace>,
    /// The complete file set, with the content that the proxy lacks.
    pub files: WireRender,
}

impl Decision {
    pub fn mode(&self) -> ApplyMode {
        match self.reload_decision.verdict {
            Verdict::Reload => ApplyMode::Reload,
            Verdict::Runtime | Verdict::FileOnly => ApplyMode::Auto,
        }
    }

    pub fn chunk_count(&self) -> usize {
        self.ops.len().div_ceil(MAX_OPS_PER_CHUNK)
    }

    pub fn request(&self, fence: Fence, basis: Basis) -> ApplyRequest {
        let in_place = |in_place: &InPlace| InPlaceOps {
            ops: in_place.ops.clone(),
            worker_ops: in_place.worker.id(),
        };
        ApplyRequest {
            fence,
            basis,
            render: self.files.clone(),
            mode: self.mode(),
            chunks: self.ops.chunks(MAX_OPS_PER_CHUNK).map(<[Op]>::to_vec).collect(),
            in_place: self.in_place.as_ref().map(in_place),
            reload_decision: self.reload_decision.clone(),
            tallies: None,
            local_ports: Vec::new(),
        }
    }
}

/// A render carries its own index, by file digest and by name, so the work follows the change.
pub fn diff(next: &Render, baseline: &Baseline) -> Decision {
    let (reload_decision, ops) = judge(next, baseline);
    let has_worker_to_adjust =
        reload_decision.verdict == Verdict::Reload && baseline.applied.is_some();
    let in_place = has_worker_to_adjust.then(|| InPlace::towards(next, baseline)).flatten();
    Decision {
        reload_decision,
        ops,
        in_place,
        files: WireRender::new(next, baseline.applied.as_deref()),
    }
}

/// The part of [`diff`] that a plan shows.
pub fn judge(next: &Render, baseline: &Baseline) -> (ReloadDecision, Vec<Op>) {
    let Some(applied) = &baseline.applied else {
        return (ReloadDecision::reload(Reason::new(ReasonCode::UnknownBaseline, "")), Vec::new());
    };
    let Comparison { mut ops, mut reasons, .. } = Comparison::between(applied, next, baseline);
    if baseline.reload_pending {
        reasons.push(Reason::new(ReasonCode::ReloadPending, ""));
    }
    if ops.len() > MAX_CHUNKS * MAX_OPS_PER_CHUNK {
        reasons.push(Reason::new(ReasonCode::TooManyOps, ""));
    }
    reasons.sort_by_key(|reason| !reason.code.needs_reload());
    let verdict = if reasons.first().is_some_and(|reason| reason.code.needs_reload()) {
        ops.clear();
        Verdict::Reload
    } else if ops.is_empty() {
        Verdict::FileOnly
    } else {
        Verdict::Runtime
    };
    let omitted_reason_count = reasons.len().saturating_sub(MAX_REASONS);
    reasons.truncate(MAX_REASONS);
    (ReloadDecision { verdict, reasons, omitted_reason_count }, ops)
}
