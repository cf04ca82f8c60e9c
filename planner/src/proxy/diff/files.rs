//! The rules for the files that the configuration names: maps, certificates, CA files, crt-lists.

use shared::base::proxy_text::{FileKind, FileName, map_entries};
use shared::haproxy::crt_list;
use shared::haproxy::decision::ReasonCode;
use shared::haproxy::map::{self, MatchOrder};
use shared::haproxy::op::Op;
use shared::haproxy::render::File;
use shared::haproxy::window::{ChangedSpan, unmatched_lines};

use super::comparison::Comparison;

impl Comparison<'_> {
    pub fn files(&mut self) {
        let (from, to) = (self.from.files(), self.to.files());
        for (name, new) in to {
            let old = from.get(name);
            if old.map(File::digest) == Some(new.digest()) {
                continue;
            }
            let (file, loaded) = (name.clone(), self.baseline.inventory.contains(name));
            let too_large = new.size() > self.baseline.capabilities.largest_payload;
            match name.kind() {
                FileKind::Config | FileKind::Structure => {}
                FileKind::Other => self.because(ReasonCode::UndescribedChange, name),
                FileKind::Map | FileKind::CrtList if !loaded => self.not_loaded(name),
                FileKind::Map => self.map(name, old, new),
                FileKind::CrtList => self.crt_list(name, old, new),
                // It is named after its content, and has only been out of the render for a while.
                FileKind::CaFile if too_large && loaded && old.is_none() => {}
                FileKind::Certificate | FileKind::CaFile if too_large => {
                    self.because(ReasonCode::FileTooLarge, name);
                }
                FileKind::Certificate if loaded => self.ops.push(Op::CertSet { file }),
                FileKind::Certificate => self.ops.push(Op::CertNew { file }),
                FileKind::CaFile if loaded => self.ops.push(Op::CaSet { file }),
                FileKind::CaFile => self.ops.push(Op::CaNew { file }),
            }
        }
        for name in from.keys().filter(|name| !to.contains_key(*name)) {
            match name.kind() {
                FileKind::Config | FileKind::Structure => {}
                _ if self.to.mentions(&name.path()) => {
                    self.because(ReasonCode::NamedBySnippet, name)
                }
                FileKind::Certificate if self.baseline.inventory.contains(name) => {
                    self.ops.push(Op::CertDel { file: name.clone() });
                }
                // That includes a CA file, which servers that are draining may still need.
                _ => self.because(ReasonCode::FileRemoved, name),
            }
        }
    }

    /// A snippet can read a map in ways that no op reaches, such as for an ACL.
    fn not_loaded(&mut self, name: &FileName) {
        // The reload that is already needed may well be what loads it.
        if self.reasons.iter().any(|reason| reason.code == ReasonCode::SectionChanged) {
            return;
        }
        let read = self.to.mentions(&name.path());
        self.because(
            if read { ReasonCode::NamedBySnippet } else { ReasonCode::FileNotLoaded },
            name,
        );
    }

    fn map(&mut self, name: &FileName, old: Option<&File>, new: &File) {
        let Some(old) = old else {
            return self.ops.push(Op::MapReplace { map: name.clone() });
        };
        // Keys are unique in every rendered map, so lines that both sides have cannot matter.
        let entries = |lines: Vec<_>| lines.into_iter().flat_map(map_entries).collect::<Vec<_>>();
        self.ops.extend(if self.to.core().ordered_maps.contains(name) {
            let ChangedSpan { old, new, tail, .. } = ChangedSpan::between(old.text(), new.text());
            map::edits(
                name,
                &entries(vec![old]),
                &entries(vec![new]),
                MatchOrder::FirstMatchWins,
                tail == 0,
            )
        } else {
            let [old, new] = unmatched_lines(old.text(), new.text()).map(entries);
            map::edits(name, &old, &new, MatchOrder::Ignored, true)
        });
    }

    fn crt_list(&mut self, name: &FileName, old: Option<&File>, new: &File) {
        let window = ChangedSpan::between(old.map_or("", |old| old.text()), new.text());
        match crt_list::edits(name, window.old, window.new) {
            Some(ops) => self.ops.extend(ops),
            None => self.because(ReasonCode::CrtListEntryChanged, name),
        }
    }
}
