//! Finds where two large texts differ, at the speed of comparing memory.

const BLOCK: usize = 64;

/// The bytes of the whole lines that both start with.
fn common_head(a: &str, b: &str) -> usize {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let blocks =
        a.chunks_exact(BLOCK).zip(b.chunks_exact(BLOCK)).take_while(|(a, b)| a == b).count();
    let rest = a.iter().zip(b).skip(blocks * BLOCK).take_while(|(a, b)| a == b).count();
    a[..blocks * BLOCK + rest].iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1)
}

/// Two texts less whole lines that they start and end with in common.
pub struct ChangedSpan<'a> {
    pub old: &'a str,
    pub new: &'a str,
    /// The bytes before and after it, the same in both.
    pub head: usize,
    pub tail: usize,
}

impl<'a> ChangedSpan<'a> {
    pub fn between(old: &'a str, new: &'a str) -> Self {
        let head = common_head(old, new);
        let (a, b) = (&old.as_bytes()[head..], &new.as_bytes()[head..]);
        let blocks =
            a.rchunks_exact(BLOCK).zip(b.rchunks_exact(BLOCK)).take_while(|(a, b)| a == b).count();
        let common = &a[a.len() - blocks * BLOCK..];
        let tail =
            common.iter().position(|byte| *byte == b'\n').map_or(0, |at| common.len() - at - 1);
        Self { old: &old[head..old.len() - tail], new: &new[head..new.len() - tail], head, tail }
    }
}

/// The lines of each text that were not matched with an equal line of the other. For sorted texts
/// these are exactly the differences; for others, some lines may be on both sides.
pub fn unmatched_lines<'a>(mut old: &'a str, mut new: &'a str) -> [Vec<&'a str>; 2] {
    let mut unmatched = [Vec::new(), Vec::new()];
    loop {
        let head = common_head(old, new);
        (old, new) = (&old[head..], &new[head..]);
        let (side, text) = match [old, new].map(|text| text.split_inclusive('\n').next()) {
            [None, None] => return unmatched,
            [Some(a), b] if b.is_none_or(|b| a <= b) => (0, &mut old),
            _ => (1, &mut new),
        };
        let (line, rest) = text.split_at(text.find('\n').map_or(text.len(), |at| at + 1));
        unmatched[side].push(line);
        *text = rest;
    }
}
