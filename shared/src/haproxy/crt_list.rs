//! HAProxy crt-lists: on each line a certificate, and the names that it is served for.

use std::collections::BTreeMap;

use super::op::Op;
use crate::base::proxy_text::{FileName, Token};

fn entries(text: &str) -> Option<BTreeMap<FileName, Vec<Token>>> {
    let entry = |line: &str| {
        let mut words = line.split_whitespace();
        let certificate = FileName::from_path(words.next()?)?;
        Some((certificate, words.map(|name| name.parse().ok()).collect::<Option<_>>()?))
    };
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(entry).collect()
}

/// The ops that turn one list into the other. `None` if an entry changes: deleting and adding it
/// would leave its names without a certificate in between.
pub fn edits(list: &FileName, from: &str, to: &str) -> Option<Vec<Op>> {
    let (mut from, mut ops) = (entries(from)?, Vec::new());
    for (certificate, names) in entries(to)? {
        match from.remove(&certificate) {
            None => ops.push(Op::CrtListAdd { list: list.clone(), certificate, names }),
            Some(old) if old != names => return None,
            Some(_) => {}
        }
    }
    ops.extend(
        from.into_keys().map(|certificate| Op::CrtListDel { list: list.clone(), certificate }),
    );
    Some(ops)
}
