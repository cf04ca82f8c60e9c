//! The store that several coordinators share. Only the leader writes it.
//!
//! Every transaction requires that the leader's key and the *head* are as this store last knew them,
//! and writes a new head with a random id. So a deposed leader writes nothing, no transaction takes
//! effect twice or late, and the head tells what became of one that got no answer.
//!
//! A commit that is too large for one transaction is first written whole as the *journal*. It counts
//! from the head that says so, and is then folded into the records. Until that is done, by this
//! leader or the next, readers lay the journal over the records.

mod keys;
mod reading;

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use keys::{Changes, JOURNAL};
use reading::{Attempts, StoreReader, read};
use serde::{Deserialize, Serialize};
use state::fleet::Write;
use state::records::{Key, Record};

use super::{Snapshot, Store};
use crate::etcd::{CALL_TIMEOUT, Error, Etcd, KeyValue, Range, Revision, Txn, TxnOp, Unchanged};
use crate::lease::{Lease, LeaseEnd};

const HEAD: &str = "head";
const FORMAT: u32 = 1;
/// History is compacted after this many transactions or bytes, up to the compaction before.
const HISTORY_TXNS: i64 = 1000;
const HISTORY_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Head {
    format: u32,
    #[serde(default)]
    id: u64,
    #[serde(default)]
    has_journal: bool,
}

/// One coordinator's time as the leader.
#[derive(Debug, Clone)]
pub struct Term {
    /// True in etcd for as long as no other has been elected.
    pub fence: Unchanged,
    pub lease: Lease,
}

pub struct EtcdStore {
    etcd: Etcd,
    term: Term,
    /// The one that the head names.
    format: u32,
    /// When the head was written.
    head: Revision,
    /// A revision at which the store was as it is now.
    current: Revision,
    unfolded: Arc<Changes>,
    readers: Arc<()>,
    /// Up to where the next compaction goes, and the bytes written since.
    history: (Revision, usize),
}

fn decode(path: &str, json: &[u8]) -> anyhow::Result<Record> {
    serde_json::from_slice(json).with_context(|| format!("{path} in etcd cannot be read"))
}

impl EtcdStore {
    pub fn open(etcd: Etcd, term: Term) -> anyhow::Result<Self> {
        let mut page = read(&etcd, &term.lease, &Range::key(HEAD))?;
        let (entry, current) = (page.entries.pop(), page.header.revision);
        let head = entry.as_ref().map(|entry| serde_json::from_slice::<Head>(&entry.value));
        let head = head.transpose().context("the head of the store in etcd is damaged")?;
        let format = head.as_ref().map_or(FORMAT, |head| head.format);
        ensure!(
            format <= FORMAT,
            "the store in etcd has format {format}, from a newer Tidewall; this one reads up to \
             {FORMAT}"
        );
        let mut store = Self {
            etcd,
            term,
            format,
            head: entry.unwrap_or_default().written_at,
            current,
            unfolded: Arc::default(),
            readers: Arc::default(),
            history: (current, 0),
        };
        if head.is_some_and(|head| head.has_journal) {
            let journal = store.reader().value(JOURNAL)?.unwrap_or_default();
            store.unfolded = Arc::new(keys::from_journal(&journal)?);
        } else {
            store.discard_journal();
        }
        // Or leaders that each last only briefly would never compact.
        store.compact(Revision(current.0 - HISTORY_TXNS));
        Ok(store)
    }

    fn reader(&self) -> StoreReader {
        StoreReader {
            etcd: self.etcd.clone(),
            lease: self.term.lease.clone(),
            at: self.current,
            unfolded: self.unfolded.clone(),
            _pin: self.readers.clone(),
        }
    }

    /// Reads at the newest revision, which no compaction can have taken. No other writes the store,
    /// unless the term is over.
    fn present_reader(&self) -> anyhow::Result<StoreReader> {
        let page = read(&self.etcd, &self.term.lease, &Range::key(HEAD))?;
        if page.entries.first().map(|head| head.written_at).unwrap_or_default() != self.head {
            return Err(self.give_up("another coordinator has written the store"));
        }
        Ok(StoreReader { at: page.header.revision, ..self.reader() })
    }

    fn fenced(&self, then: Vec<TxnOp>) -> Txn {
        Txn { provided: vec![self.term.fence.clone(), Unchanged(HEAD.into(), self.head)], then }
    }

    fn give_up(&self, why: impl ToString) -> anyhow::Error {
        self.term.lease.end(LeaseEnd::Failed(why.to_string()));
        anyhow!(why.to_string())
    }

    /// One transaction. After an error it has not taken effect and never will, or the term is over.
    fn transact(&mut self, mut ops: Vec<TxnOp>, has_journal: bool) -> anyhow::Result<()> {
        self.term.lease.check()?;
        let head = Head { format: self.format, id: files::random::random_bits(), has_journal };
        let head = serde_json::to_vec(&head)?;
        ops.push(TxnOp::put(HEAD, head.clone()));
        self.history.1 += ops.iter().map(TxnOp::size).sum::<usize>();
        let (txn, attempts) = (Arc::new(self.fenced(ops)), Attempts::begin());
        let mut may_come_late = false;
        let refusal = loop {
            let (txn, timeout) = (txn.clone(), attempts.timeout());
            match self.etcd.wait(|etcd| async move { etcd.txn(&txn, timeout).await }) {
                Ok(outcome) if outcome.succeeded => {
                    (self.head, self.current) = (outcome.header.revision, outcome.header.revision);
                    return Ok(());
                }
                Ok(_) => break None,
                Err(Error::Unanswered(_)) if attempts.may_repeat(&self.term.lease) => {
                    may_come_late = true;
                }
                Err(error @ Error::Unanswered(_)) => return Err(self.give_up(error)),
                Err(error) => break Some(error),
            }
        };
        let stored = read(&self.etcd, &self.term.lease, &Range::key(HEAD));
        let stored = stored.map_err(|error| self.give_up(error))?.entries.pop();
        match (stored, refusal) {
            (Some(KeyValue { value, written_at, .. }), _) if value == head => {
                (self.head, self.current) = (written_at, written_at);
                Ok(())
            }
            (_, None) => Err(self.give_up("another coordinator has been elected")),
            (_, Some(error)) if may_come_late => Err(self.give_up(error)),
            (_, Some(error)) => Err(error.into()),
        }
    }

    fn write_journal(&mut self, changes: &Changes) -> anyhow::Result<()> {
        let batches = keys::batches(keys::ops(JOURNAL, Some(&keys::to_journal(changes))));
        let count = batches.len();
        (1..=count).zip(batches).try_for_each(|(number, ops)| self.transact(ops, number == count))
    }

    fn fold_journal(&mut self) -> anyhow::Result<()> {
        if self.unfolded.is_empty() {
            return Ok(());
        }
        for ops in batches_of(&self.unfolded) {
            // A long commit must not look like a hang.
            transport::systemd::alive();
            self.transact(ops, true)?;
        }
        self.transact(keys::ops(JOURNAL, None), false)?;
        self.unfolded = Arc::default();
        Ok(())
    }

    /// Of one that was never finished. It writes no head, since a full etcd takes only deletions.
    fn discard_journal(&self) {
        // The transaction that would finish it may still be on its way.
        if self.term.lease.ending().is_some() {
            return;
        }
        let txn = self.fenced(keys::ops(JOURNAL, None));
        let _ = self.etcd.wait(|etcd| async move { etcd.txn(&txn, CALL_TIMEOUT).await });
    }

    /// A failure costs only room, until the next time. etcd refuses if it has been done already.
    fn compact(&self, revision: Revision) {
        if revision > Revision::default() && self.term.lease.ending().is_none() {
            let _ = self.etcd.wait(|etcd| async move { etcd.compact(revision).await });
        }
    }

    fn trim_history(&mut self) {
        let (mark, bytes) = self.history;
        let is_long = self.current.0 - mark.0 >= HISTORY_TXNS || bytes >= HISTORY_BYTES;
        if is_long && Arc::strong_count(&self.readers) == 1 {
            self.compact(mark);
            self.history = (self.current, 0);
        }
    }

    fn write(&mut self, changes: Changes) -> anyhow::Result<()> {
        self.fold_journal()?;
        let mut batches = batches_of(&changes);
        if batches.len() <= 1 {
            return self.transact(batches.pop().unwrap_or_default(), false);
        }
        self.write_journal(&changes).inspect_err(|_| self.discard_journal())?;
        self.unfolded = Arc::new(changes);
        if let Err(error) = self.fold_journal() {
            tracing::warn!("a commit stays in the journal for now: {error:#}");
        }
        Ok(())
    }
}

fn batches_of(changes: &Changes) -> Vec<Vec<TxnOp>> {
    keys::batches(changes.iter().flat_map(|(path, json)| keys::ops(path, json.as_ref())))
}

impl Store for EtcdStore {
    fn load(&mut self) -> anyhow::Result<Vec<Record>> {
        let mut records = Vec::new();
        let mut take = |path: &str, json: &[u8]| decode(path, json).map(|it| records.push(it));
        self.present_reader()?.records(&mut take)?;
        Ok(records)
    }

    fn get(&mut self, key: &Key) -> anyhow::Result<Option<Record>> {
        let path = keys::path(key);
        self.present_reader()?.value(&path)?.map(|json| decode(&path, &json)).transpose()
    }

    fn snapshot(&mut self) -> anyhow::Result<Box<dyn Snapshot>> {
        Ok(Box::new(self.present_reader()?))
    }

    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        let written = self.write(keys::changes(writes)?);
        match written.as_ref().err().and_then(anyhow::Error::downcast_ref) {
            // So that defragmenting frees all that it can.
            Some(Error::Full) if Arc::strong_count(&self.readers) == 1 => {
                self.compact(self.current)
            }
            _ => self.trim_history(),
        }
        written
    }

    fn forget_history(&mut self) -> anyhow::Result<()> {
        ensure!(Arc::strong_count(&self.readers) == 1, "a backup is reading it");
        let revision = self.current;
        self.etcd.wait(|etcd| async move { etcd.compact(revision).await })?;
        Ok(())
    }

    fn raise_format(&mut self) -> anyhow::Result<()> {
        // The next transaction's head says so.
        self.format = FORMAT;
        Ok(())
    }
}
