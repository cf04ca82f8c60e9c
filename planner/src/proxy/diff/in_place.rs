//! The part of a change that the outgoing worker can take while its reload waits its turn.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::base::proxy_text::{CHECKS_MAP, EDGE_MAP, FileName, QUEUE_MAP, ROUTES_MAP};
use shared::haproxy::decision::ReasonCode;
use shared::haproxy::op::{MAX_OPS_PER_CHUNK, Op, OpSubject};
use shared::haproxy::render::{Render, shard_of, shard_stem};

use super::Baseline;
use super::comparison::Comparison;
use crate::proxy::render::{file_name, record_file};

#[derive(Debug, Clone)]
pub struct InPlace {
    pub ops: Vec<Op>,
    /// What the worker holds after them. It serves as a baseline and is never written to disk.
    pub worker: Arc<Render>,
}

impl InPlace {
    /// Each backend and each file is taken whole or not at all, so no op is parted from its partner.
    pub(super) fn towards(next: &Render, baseline: &Baseline) -> Option<Self> {
        let worker = baseline.worker_ops.as_deref()?;
        let comparison = Comparison::between(worker, next, baseline);
        let caused_by = |code| comparison.reasons.iter().any(|reason| reason.code == code);
        // With a file too large to load, a server or a list entry could name one that is missing.
        if [ReasonCode::OpKindMissing, ReasonCode::TooManyPendingDeletes, ReasonCode::FileTooLarge]
            .into_iter()
            .any(caused_by)
        {
            return None;
        }
        let files = safe_files(&comparison);
        let safe = |op: &&Op| match op.subject() {
            OpSubject::Backend(name) => comparison.updated.contains(name),
            OpSubject::File(name) => files.contains(name),
        };
        let ops: Vec<_> = comparison.ops.iter().filter(safe).cloned().collect();
        if ops.is_empty() || ops.len() > MAX_OPS_PER_CHUNK {
            return None;
        }

        let (mut worker_files, mut shards) = (worker.files().clone(), worker.shards().clone());
        for name in files {
            match next.files().get(&name) {
                Some(file) => worker_files.insert(name, file.clone()),
                None => worker_files.remove(&name),
            };
        }
        let mut changed_shards = BTreeSet::new();
        for name in &comparison.updated {
            let index = shard_of(name.as_str());
            Arc::make_mut(&mut shards[index])
                .insert(name.clone(), next.backend(name.as_str())?.clone());
            changed_shards.insert(index);
        }
        for index in changed_shards {
            let stem = shard_stem(index);
            worker_files.insert(file_name(format!("{stem}.json")), record_file(&shards[index]));
            // Where the record now equals the next render's, so must the text, or it would look
            // like an undescribed change.
            let text = file_name(format!("{stem}.cfg"));
            worker_files.extend(next.files().get(&text).map(|file| (text, file.clone())));
        }
        Some(Self {
            ops,
            worker: Arc::new(Render::new(worker_files, worker.core().clone(), shards)),
        })
    }
}

/// A map's entries mean what the rules that read them say, so maps change early only while no rule
/// is waiting for the reload, and no route goes to a backend that the worker lacks.
fn safe_files(comparison: &Comparison) -> BTreeSet<FileName> {
    let rules_stay = comparison.reasons.iter().all(|reason| {
        use ReasonCode::{BackendAdded, BackendRemoved, ProfileAdded};
        !reason.code.needs_reload()
            || matches!(reason.code, BackendAdded | BackendRemoved | ProfileAdded)
    });
    let mut safe = BTreeSet::new();
    let mut unsafe_files = BTreeSet::new();
    for op in &comparison.ops {
        let OpSubject::File(name) = op.subject() else { continue };
        let can_go = match op {
            _ if [CHECKS_MAP, EDGE_MAP, QUEUE_MAP].contains(&name.as_str()) => true,
            Op::CertSet { .. } | Op::CaNew { .. } | Op::CaSet { .. } => true,
            Op::MapAdd { value, .. } | Op::MapSet { value, .. } if name.as_str() == ROUTES_MAP => {
                let backend = value.as_str().split('|').next().unwrap_or_default();
                rules_stay && comparison.from.backend(backend).is_some()
            }
            Op::MapReplace { .. } if name.as_str() == ROUTES_MAP => false,
            _ => rules_stay,
        };
        if can_go { &mut safe } else { &mut unsafe_files }.insert(name.clone());
    }
    &safe - &unsafe_files
}
