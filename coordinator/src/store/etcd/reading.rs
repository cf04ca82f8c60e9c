//! Reads the store in etcd as of one revision, a page at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::keys::{self, Changes, PLANS, RECORDS};
use crate::etcd::{CALL_TIMEOUT, Error, Etcd, KeyPage, Range, Revision};
use crate::lease::Lease;
use crate::store::Snapshot;

/// For one read or write, however often it is tried. It is within a request's and the watchdog's.
const PATIENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(50);
const RECORDS_IN_PAGE: usize = 1000;
/// For ranges in which every key may be a whole part.
const PARTS_IN_PAGE: usize = 16;

/// Paces the attempts at one call, and gives each more time than the last.
pub struct Attempts {
    began: Instant,
}

impl Attempts {
    pub fn begin() -> Self {
        Self { began: Instant::now() }
    }

    pub fn timeout(&self) -> Duration {
        CALL_TIMEOUT + self.began.elapsed().min(PATIENCE / 3)
    }

    pub fn may_repeat(&self, lease: &Lease) -> bool {
        std::thread::sleep(PAUSE);
        lease.ending().is_none() && self.began.elapsed() < PATIENCE
    }
}

pub fn read(etcd: &Etcd, lease: &Lease, range: &Range) -> Result<KeyPage, Error> {
    let attempts = Attempts::begin();
    loop {
        let (range, timeout) = (range.clone(), attempts.timeout());
        match etcd.wait(|etcd| async move { etcd.range(&range, timeout).await }) {
            Err(Error::Unanswered(_)) if attempts.may_repeat(lease) => {}
            answer => return answer,
        }
    }
}

type Take<'a> = &'a mut dyn FnMut(&str, &[u8]) -> anyhow::Result<()>;

pub struct StoreReader {
    pub etcd: Etcd,
    pub lease: Lease,
    pub at: Revision,
    /// The commit that is in the journal. Its records may be half written.
    pub unfolded: Arc<Changes>,
    /// No history is compacted while there is a copy of it.
    pub _pin: Arc<()>,
}

impl StoreReader {
    /// Gives each value in the range, with its path.
    fn scan(&self, range: Range, limit: usize, take: Take) -> anyhow::Result<()> {
        let (start, end) = (range.from.clone(), range.until.clone());
        let mut range = Range { at: self.at, limit, ..range };
        let mut take_whole = |whole: Option<(String, Vec<u8>)>| match whole {
            Some((path, value)) if !self.unfolded.contains_key(&path) => take(&path, &value),
            _ => Ok(()),
        };
        let mut growing: Option<(String, Vec<u8>)> = None;
        loop {
            let page = read(&self.etcd, &self.lease, &range)?;
            let next = page.entries.last().filter(|_| page.more).map(|it| format!("{}\0", it.key));
            for entry in page.entries {
                let path = keys::path_of_part(&entry.key);
                match &mut growing {
                    Some((known, value)) if known == path => value.extend(entry.value),
                    _ => take_whole(growing.replace((path.into(), entry.value)))?,
                }
            }
            let Some(next) = next else { break };
            range.from = next;
        }
        take_whole(growing)?;
        for (path, json) in self.unfolded.range(start..end) {
            if let Some(json) = json {
                take(path, json)?;
            }
        }
        Ok(())
    }

    /// All but the plans.
    pub fn records(&self, take: Take) -> anyhow::Result<()> {
        self.scan(Range::under(RECORDS), RECORDS_IN_PAGE, take)
    }

    pub fn value(&self, path: &str) -> anyhow::Result<Option<Bytes>> {
        if let Some(newer) = self.unfolded.get(path) {
            return Ok(newer.clone());
        }
        let mut found = None;
        self.scan(keys::parts_of(path), PARTS_IN_PAGE, &mut |_, value| {
            found = Some(Bytes::copy_from_slice(value));
            Ok(())
        })?;
        Ok(found)
    }
}

impl Snapshot for StoreReader {
    fn for_each(
        self: Box<Self>,
        take: &mut dyn FnMut(&str) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut take = |_: &str, json: &[u8]| take(str::from_utf8(json)?);
        self.records(&mut take)?;
        self.scan(Range::under(PLANS), PARTS_IN_PAGE, &mut take)
    }
}
