//! What the data has been, and the verdict on what it is now.

use std::ops::Range;
use std::time::SystemTime;

use anyhow::ensure;
use shared::base::units::{Period, Timestamp};

use super::writer::{Reading, Write};

/// How much later than its stated instant a copy may be, since a snapshot takes a moment.
const SLACK: Period = Period::seconds(3);

/// During that time, the data was a beginning of these writes.
struct Past {
    time: Range<Timestamp>,
    writes: Vec<usize>,
}

/// It names a write by its place in `writes`.
#[derive(Default)]
pub struct History {
    writes: Vec<Write>,
    /// As of the last reading.
    data: Vec<usize>,
    read_at: Timestamp,
    /// A copy may be from before an earlier restore, and bring back what that undid.
    pasts: Vec<Past>,
}

impl History {
    /// With the instant that the data has gone back to since the last reading, if it has. Returns
    /// how many writes that has undone.
    pub fn judge(
        &mut self,
        reading: Reading,
        went_back_to: Option<Timestamp>,
    ) -> anyhow::Result<usize> {
        let new = self.writes.len()..self.writes.len() + reading.writes.len();
        self.writes.extend(reading.writes);
        let is_there = |it: &usize| reading.numbers.contains(&self.writes[*it].number);
        let found: Vec<_> = (0..self.writes.len()).filter(is_there).collect();
        let whole: Vec<_> = self.data.iter().copied().chain(new.clone()).collect();
        let missing: Vec<_> = whole.iter().copied().filter(|it| !is_there(it)).collect();
        let account = self.account_of(&missing);

        let time = self.read_at..SystemTime::now().into();
        self.pasts.push(Past { time: time.clone(), writes: whole.clone() });
        if let Some(at) = went_back_to {
            let mut pasts = self.pasts.iter();
            let fits = |it: &Past| {
                (it.time.start..it.time.end + SLACK).contains(&(at + SLACK))
                    && self.is_resumed_from(&it.writes, at, &found, &new)
            };
            ensure!(pasts.any(fits), "the data is not that of {at} and what followed: {account}");
            let replica = self.writes.last().unwrap().pid;
            let is_its_own = |it: &usize| new.contains(it) && self.writes[*it].pid == replica;
            ensure!(!missing.iter().any(is_its_own), "the new replica lost writes: {account}");
            self.pasts.push(Past { time: time.clone(), writes: found.clone() });
        } else {
            ensure!(missing.is_empty(), "acknowledged writes are lost: {account}");
            ensure!(found == whole, "writes that were undone are back");
        }
        (self.data, self.read_at) = (found, time.end);
        Ok(missing.len())
    }

    /// Whether `found` is `past` up to that instant without a gap, and then the last of the `new`.
    fn is_resumed_from(
        &self,
        past: &[usize],
        at: Timestamp,
        found: &[usize],
        new: &Range<usize>,
    ) -> bool {
        let owed = past.partition_point(|it| self.writes[*it].answered_at < at);
        let allowed = past.partition_point(|it| self.writes[*it].sent_at <= at + SLACK);
        let kept = past[..allowed].iter().zip(found).take_while(|(a, b)| a == b).count();
        let rest = &found[kept..];
        kept >= owed
            && rest.len() <= new.len()
            && rest.iter().copied().eq(new.end - rest.len()..new.end)
    }

    fn account_of(&self, missing: &[usize]) -> String {
        let gaps = missing.chunk_by(|a, b| a + 1 == *b).take(10).map(|gap| {
            let (first, last) = (self.writes[gap[0]], self.writes[gap[gap.len() - 1]]);
            format!(
                "{} ({}) to {} ({})",
                first.number, first.answered_at, last.number, last.sent_at
            )
        });
        format!("{} are missing: {}", missing.len(), gaps.collect::<Vec<_>>().join(", "))
    }
}

#[test]
fn the_judge_accepts_only_an_instant_and_what_followed() {
    let start = Timestamp::from(SystemTime::now()) - Period::seconds(100);
    // One write every ten seconds. The last two are the new replica's.
    let accepts = |numbers: &[usize], seconds: Option<u64>| {
        let write = |number: usize| {
            let at = start + Period::seconds(10 * number as u64);
            Write { number, sent_at: at, answered_at: at, pid: Some((number > 4).into()) }
        };
        let reading = Reading {
            writes: (1..=6).map(write).collect(),
            numbers: numbers.iter().copied().collect(),
        };
        let at = seconds.map(|it| start + Period::seconds(it));
        History::default().judge(reading, at).is_ok()
    };
    assert!(accepts(&[1, 2, 3, 4, 5, 6], None));
    assert!(accepts(&[1, 2, 5, 6], Some(25)));
    assert!(!accepts(&[1, 2, 5, 6], None), "a loss with no restore");
    assert!(!accepts(&[1, 5, 6], Some(25)), "a loss from before the instant");
    assert!(!accepts(&[1, 3, 5, 6], Some(19)), "a torn copy");
    assert!(!accepts(&[1, 2, 6], Some(25)), "a loss from after the restore");
}
