//! The ops that two renders differ by, and a reason for each difference that no op covers.

use std::collections::BTreeSet;
use std::fmt::Display;

use shared::base::proxy_text::Token;
use shared::haproxy::decision::{Reason, ReasonCode};
use shared::haproxy::op::Op;
use shared::haproxy::render::{CORE_STEM, File, Render};

use super::Baseline;
use crate::proxy::render::forwards_connections;

const MAX_PENDING_SERVER_DELETES: usize = 10_000;
const MAX_PENDING_BACKEND_DELETES: usize = 1000;

pub struct Comparison<'a> {
    pub from: &'a Render,
    pub to: &'a Render,
    pub baseline: &'a Baseline,
    pub ops: Vec<Op>,
    pub reasons: Vec<Reason>,
    /// Backends on both sides whose whole difference is in `ops`.
    pub updated: BTreeSet<Token>,
}

impl<'a> Comparison<'a> {
    pub fn between(from: &'a Render, to: &'a Render, baseline: &'a Baseline) -> Self {
        let mut comparison = Self {
            from,
            to,
            baseline,
            ops: Vec::new(),
            reasons: Vec::new(),
            updated: BTreeSet::new(),
        };
        if from.core().format == to.core().format {
            comparison.core();
            comparison.backends();
            comparison.files();
            comparison.limits();
            comparison.ops.sort_by_key(Op::stage);
        } else {
            comparison.because(ReasonCode::FormatChanged, "");
        }
        comparison
    }

    pub fn because(&mut self, code: ReasonCode, subject: impl Display) {
        self.reasons.push(Reason::new(code, subject));
    }

    fn file_differs(&self, name: &str) -> bool {
        self.from.files().get(name).map(File::digest) != self.to.files().get(name).map(File::digest)
    }

    /// Whether the record of `stem` differs. Text that changes without it cannot be vouched for.
    pub fn record_differs(&mut self, stem: &str) -> bool {
        let (record, text) = (format!("{stem}.json"), format!("{stem}.cfg"));
        let differs = self.file_differs(&record);
        if !differs && self.file_differs(&text) {
            self.because(ReasonCode::UndescribedChange, text);
        }
        differs
    }

    fn core(&mut self) {
        if !self.record_differs(CORE_STEM) {
            return;
        }
        let (old, new) = (self.from.core(), self.to.core());
        let added = new.sections.iter().filter(|section| !old.sections.contains(section));
        let removed = old.sections.iter().filter(|section| !new.sections.contains(section));
        let changed: BTreeSet<_> = added.chain(removed).map(|(name, _)| name).collect();
        if changed.is_empty() && old.sections != new.sections {
            self.because(ReasonCode::SectionChanged, "the order of sections");
        }
        // These come and go with their frontends, which say more.
        let has_frontend = changed.iter().any(|name| name.starts_with("frontend "));
        for name in changed.into_iter().filter(|it| !(has_frontend && forwards_connections(it))) {
            self.because(ReasonCode::SectionChanged, name);
        }
        for (name, body) in &new.profiles {
            match old.profiles.get(name) {
                None => self.because(ReasonCode::ProfileAdded, name),
                Some(old) if old != body => self.because(ReasonCode::ProfileChanged, name),
                Some(_) => {}
            }
        }
        for name in old.profiles.keys().filter(|name| !new.profiles.contains_key(*name)) {
            self.because(ReasonCode::ProfileRemoved, name);
        }
    }

    fn limits(&mut self) {
        let baseline = self.baseline;
        let count = |kind| self.ops.iter().filter(|op| op.kind() == kind).count();
        let over = |kind, pending, most| count(kind) > 0 && pending + count(kind) > most;
        if over("server_del", baseline.pending_server_deletes, MAX_PENDING_SERVER_DELETES)
            || over(
                "backend_del",
                baseline.pending_backend_deletes.len(),
                MAX_PENDING_BACKEND_DELETES,
            )
        {
            self.because(ReasonCode::TooManyPendingDeletes, "");
        }
        let kinds: BTreeSet<_> = self.ops.iter().map(Op::kind).collect();
        for kind in kinds.into_iter().filter(|kind| !baseline.capabilities.op_kinds.contains(*kind))
        {
            self.because(ReasonCode::OpKindMissing, kind);
        }
    }
}
