//! HAProxy map files: one key and its value on each line.

use std::collections::{BTreeMap, BTreeSet};

use super::op::Op;
use crate::base::proxy_text::{FileName, MapEntry, Token};

/// Beyond this many edits, one atomic replacement is cheaper.
const MAX_EDITS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MatchOrder {
    /// Looked up in a tree: exact, prefix or address matches.
    Ignored,
    FirstMatchWins,
}

/// The ops that turn the entries `from` into `to`. A key that stays is never absent in between.
///
/// Both lists may be the same window of longer ones; `at_end` says that nothing follows it.
pub fn edits(
    map: &FileName,
    from: &[MapEntry],
    to: &[MapEntry],
    order: MatchOrder,
    at_end: bool,
) -> Vec<Op> {
    single_edits(map, from, to, order, at_end)
        .filter(|ops| ops.len() <= MAX_EDITS)
        .unwrap_or_else(|| vec![Op::MapReplace { map: map.clone() }])
}

fn single_edits(
    map: &FileName,
    from: &[MapEntry],
    to: &[MapEntry],
    order: MatchOrder,
    at_end: bool,
) -> Option<Vec<Op>> {
    let old: BTreeMap<_, _> = from.iter().copied().collect();
    let new: BTreeSet<_> = to.iter().map(|(key, _)| *key).collect();
    // HAProxy versions disagree on what deleting a repeated key does.
    if old.len() != from.len() || new.len() != to.len() {
        return None;
    }
    if order == MatchOrder::FirstMatchWins {
        let kept: Vec<_> =
            from.iter().map(|(key, _)| key).filter(|key| new.contains(*key)).collect();
        let in_order = kept.iter().copied().eq(to.iter().map(|(key, _)| key).take(kept.len()));
        // `add map` can only append.
        if !in_order || (kept.len() < to.len() && !at_end) {
            return None;
        }
    }
    let token = |text: &str| text.parse::<Token>().ok();
    let mut ops = Vec::new();
    for (key, value) in to {
        let map = map.clone();
        match old.get(key) {
            None => ops.push(Op::MapAdd { map, key: token(key)?, value: token(value)? }),
            Some(old) if old != value => {
                ops.push(Op::MapSet { map, key: token(key)?, value: token(value)? });
            }
            Some(_) => {}
        }
    }
    for key in old.keys().filter(|key| !new.contains(*key)) {
        ops.push(Op::MapDel { map: map.clone(), key: token(key)? });
    }
    Some(ops)
}
