//! Counts the requests of each running operation, over all the workers that it sees.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::ids::OperationId;
use shared::base::proxy_text::Token;
use shared::haproxy::names::main_backend;
use shared::haproxy::names::{ServicePort, is_service_backend};
use shared::haproxy::queue::backend_of_key;
use shared::wire::tally::{Counted, RequestCounts, TallyOrder, TallyReport};
use tokio::time::Instant;

use super::queues::{self, QueueRow};
use super::session::Session;
use super::survey::{self, StatsOf};

const FILE: &str = "tallies.json";
/// The proxy takes no other order meanwhile.
const ANSWER_TIME: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(5);

/// What one worker has counted for a backend, since its start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Counters {
    begun: u64,
    served: u64,
    failed: u64,
    queued: u64,
}

struct Reading {
    worker: u32,
    backends: BTreeMap<Token, Counters>,
    queues: Vec<QueueRow>,
}

async fn read(session: &mut Session, only: Option<&BTreeSet<&Token>>) -> anyhow::Result<Reading> {
    let columns = [
        "pxname",
        "mode",
        "stot",
        "econ",
        "hrsp_1xx",
        "hrsp_2xx",
        "hrsp_3xx",
        "hrsp_4xx",
        "hrsp_5xx",
        "hrsp_other",
        "srv_abrt",
        "cli_abrt",
    ];
    let counters = |[name, mode, numbers @ ..]: [String; 12]| {
        let [begun, unconnected, answered @ .., errors, unanswered, cut, given_up] =
            numbers.map(|it| it.parse::<u64>().unwrap_or(0));
        let (served, failed) = if mode == "http" {
            let answered = answered.into_iter().fold(0, u64::saturating_add);
            let unanswered = unanswered.saturating_sub(given_up);
            (answered.saturating_sub(cut), errors.saturating_add(cut).saturating_add(unanswered))
        } else {
            (begun.saturating_sub(unconnected), unconnected)
        };
        let name = name.parse().ok().filter(|_| is_service_backend(&name))?;
        Some((name, Counters { begun, served, failed, queued: 0 }))
    };
    let rows = survey::stats(session, only, StatsOf::Backends, columns).await?;
    let mut backends: BTreeMap<Token, _> = rows.into_iter().filter_map(counters).collect();
    let queues = queues::read(session).await?;
    for row in &queues {
        if let Some(own) = backend_of_key(&row.key).and_then(|name| backends.get_mut(name)) {
            own.queued = own.queued.saturating_add(row.kept);
            own.failed = own.failed.saturating_add(row.dropped);
        }
    }
    Ok(Reading { worker: session.worker.pid, backends, queues })
}

/// An operation ends as it opens a queue. The requests that have waited are the likeliest to fail, so
/// it gives them time to be answered.
async fn await_released(session: &mut Session, backends: &BTreeSet<Token>) -> anyhow::Result<()> {
    let until = Instant::now() + ANSWER_TIME;
    let (only, mut released) = (backends.iter().collect(), None);
    while Instant::now() < until {
        let is_own =
            |it: &QueueRow| backend_of_key(&it.key).is_some_and(|it| backends.contains(it));
        if !queues::read(session).await?.iter().any(|it| it.waiting > 0 && is_own(it)) {
            let columns = ["pxname", "mode", "stot", "scur"];
            let rows = survey::stats(session, Some(&only), StatsOf::Backends, columns).await?;
            let (mut begun, mut open) = (0_u64, 0_u64);
            for [name, mode, all, current] in rows {
                if mode == "http" && backends.contains(name.as_str()) {
                    begun = begun.saturating_add(all.parse().unwrap_or(0));
                    open = open.saturating_add(current.parse().unwrap_or(0));
                }
            }
            if begun.saturating_sub(open) >= *released.get_or_insert(begun) {
                break;
            }
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    Ok(())
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Tally {
    counts_everything: bool,
    backends: BTreeSet<Token>,
    /// Those of further ports. Each counts if its service's main one does.
    #[serde(default)]
    further_backends: BTreeSet<Token>,
    total: RequestCounts,
    /// WebSockets that a queue has closed, and that HAProxy counts as failed.
    excused: u64,
    /// By worker.
    last: BTreeMap<u32, BTreeMap<Token, Counters>>,
    /// By queue, and then by worker. Those that wait through a reload wait in one after the other.
    longest_ms: BTreeMap<String, BTreeMap<u32, u64>>,
    /// The backends for which something has waited.
    queued_for: BTreeSet<Token>,
    /// Workers that may have counted more than has been read.
    unread: BTreeSet<u32>,
    is_final: bool,
}

impl Tally {
    fn covers(&self, backend: &str) -> bool {
        self.counts_everything || self.backends.contains(main_backend(backend))
    }

    /// What the worker has counted so far of the new ones came before the operation.
    fn extend(&mut self, add: &Counted, reading: Option<&Reading>) {
        let earlier = reading.into_iter().flat_map(|it| &it.backends);
        let earlier: Vec<_> = earlier.filter(|(name, _)| !self.covers(name.as_str())).collect();
        self.counts_everything |= *add == Counted::Everything;
        self.backends.extend(backends_in(add));
        let Some(reading) = reading else { return };
        self.unread.insert(reading.worker);
        for (name, counters) in earlier {
            if self.covers(name.as_str()) {
                self.last.entry(reading.worker).or_default().insert(name.clone(), *counters);
            }
        }
    }

    fn take(&mut self, reading: &Reading) {
        let mut has_queued = BTreeSet::new();
        for (name, now) in &reading.backends {
            if !self.covers(name.as_str()) {
                continue;
            }
            let known = self.last.entry(reading.worker).or_default().insert(name.clone(), *now);
            // A backend that was deleted and added again begins afresh.
            let before = known.filter(|it| it.begun <= now.begun).unwrap_or_default();
            let total = &mut self.total;
            for (sum, now, before) in [
                (&mut total.served, now.served, before.served),
                (&mut total.failed, now.failed, before.failed),
                (&mut total.queued, now.queued, before.queued),
            ] {
                *sum = sum.saturating_add(now).saturating_sub(before);
            }
            has_queued.extend((now.queued != before.queued).then_some(name.as_str()));
            self.queued_for.extend((now.queued != before.queued).then(|| name.clone()));
        }
        for row in &reading.queues {
            let (queue, backend) = (format!("{} {}", row.key, row.id), backend_of_key(&row.key));
            let is_own = backend.is_some_and(|name| {
                has_queued.contains(name) || (row.waiting > 0 && self.covers(name))
            });
            if is_own || self.longest_ms.contains_key(&queue) {
                self.longest_ms.entry(queue).or_default().insert(reading.worker, row.longest_ms);
            }
        }
    }

    fn counts(&self) -> RequestCounts {
        let in_all = |it: &BTreeMap<u32, u64>| it.values().copied().fold(0, u64::saturating_add);
        let longest_wait_ms = self.longest_ms.values().map(in_all).max().unwrap_or(0);
        let RequestCounts { served, failed, queued, .. } = self.total;
        let excused = self.excused.min(failed);
        let (served, failed) = (served.saturating_add(excused), failed - excused);
        RequestCounts { served, failed, queued, longest_wait_ms, partial: !self.unread.is_empty() }
    }
}

fn backends_in(counted: &Counted) -> Vec<Token> {
    match counted {
        Counted::Everything => Vec::new(),
        Counted::Services(names) => {
            names.iter().map(|name| ServicePort::of(name).backend_name()).collect()
        }
    }
}

pub struct Tallies {
    path: PathBuf,
    all: BTreeMap<OperationId, Tally>,
    /// With workers from before a reload. A session keeps one from exiting with its counts.
    outgoing: Vec<Session>,
}

impl Tallies {
    pub fn open(dir: &Path) -> Self {
        let path = dir.join(FILE);
        let all = disk::load(&path).ok().flatten().unwrap_or_default();
        Self { path, all, outgoing: Vec::new() }
    }

    fn running(&mut self) -> impl Iterator<Item = &mut Tally> {
        self.all.values_mut().filter(|it| !it.is_final)
    }

    fn is_counting(&self) -> bool {
        self.all.values().any(|it| !it.is_final)
    }

    /// So that the next agent goes on from here.
    fn save(&self) {
        if let Err(error) = disk::save(&self.path, &self.all, Survives::Crash) {
            tracing::warn!("{error:#}");
        }
    }

    pub fn report(&self) -> Vec<TallyReport> {
        let report = |(id, tally): (&OperationId, &Tally)| TallyReport {
            operation: *id,
            service_count: tally.backends.len(),
            counts: tally.is_final.then(|| tally.counts()),
        };
        self.all.iter().map(report).collect()
    }

    /// Takes the orders of an apply. There is no session while HAProxy is not running.
    pub async fn follow(&mut self, orders: &[TallyOrder], mut session: Option<&mut Session>) {
        self.all.retain(|id, _| orders.iter().any(|order| order.operation == *id));
        for TallyOrder { operation, add, further_backends, .. } in orders {
            let is_known = self.all.contains_key(operation);
            let tally = self.all.entry(*operation).or_default();
            tally.further_backends.extend(further_backends.iter().cloned());
            let new: Vec<_> = add.iter().flat_map(backends_in).collect();
            let further = further_backends
                .iter()
                .filter(|it| new.iter().any(|main| main.as_str() == main_backend(it.as_str())));
            let new: BTreeSet<_> =
                new.iter().chain(further).filter(|it| !tally.covers(it.as_str())).collect();
            if let Some(add) = add.as_ref().filter(|_| !is_known || !new.is_empty()) {
                let only = Some(&new).filter(|_| *add != Counted::Everything);
                let reading = match session.as_deref_mut() {
                    Some(session) => read(session, only).await.ok(),
                    None => None,
                };
                tally.extend(add, reading.as_ref());
                self.save();
            }
        }
        if !self.is_counting() {
            self.outgoing.clear();
        }
    }

    /// Ends those that the orders say. Due after the apply's changes, which may open a queue.
    pub async fn conclude(&mut self, orders: &[TallyOrder], mut session: Option<&mut Session>) {
        for TallyOrder { operation, .. } in orders.iter().filter(|it| it.is_final) {
            if let Some((session, tally)) = session.as_deref_mut().zip(self.all.get(operation))
                && !tally.is_final
                && !tally.queued_for.is_empty()
            {
                // `finish` finds a broken session too.
                let _ = await_released(session, &tally.queued_for).await;
            }
            self.finish(Some(*operation), session.as_deref_mut()).await;
        }
        if !self.is_counting() {
            self.outgoing.clear();
        }
    }

    /// Ends one, or with `None` all.
    pub async fn finish(&mut self, operation: Option<OperationId>, live: Option<&mut Session>) {
        let is_meant = |id: &OperationId| operation.is_none_or(|it| it == *id);
        if !self.all.iter().any(|(id, tally)| is_meant(id) && !tally.is_final) {
            return;
        }
        let (mut outgoing, mut workers) = (std::mem::take(&mut self.outgoing), Vec::new());
        for session in outgoing.iter_mut().chain(live) {
            workers.extend(self.update(session).await.then_some(session.worker.pid));
        }
        self.outgoing = outgoing;
        for (_, tally) in self.all.iter_mut().filter(|(id, it)| is_meant(id) && !it.is_final) {
            tally.unread.retain(|worker| !workers.contains(worker));
            (tally.is_final, tally.last) = (true, BTreeMap::new());
        }
        self.save();
    }

    /// Due before a backend or a queue goes, with what it has counted. Returns whether it could read.
    pub async fn update(&mut self, session: &mut Session) -> bool {
        let running = || self.all.values().filter(|it| !it.is_final);
        if running().next().is_none() {
            return true;
        }
        let named: BTreeSet<_> =
            running().flat_map(|it| it.backends.union(&it.further_backends)).collect();
        let only = Some(&named).filter(|_| running().all(|it| !it.counts_everything));
        let Ok(reading) = read(session, only).await else { return false };
        for tally in self.running() {
            tally.take(&reading);
        }
        true
    }

    pub fn excuse(&mut self, backend: &Token, count: u64) {
        for tally in self.running().filter(|it| it.covers(backend.as_str())) {
            tally.excused = tally.excused.saturating_add(count);
        }
    }

    /// For the worker that a reload is about to replace.
    pub async fn hold_on_to(&mut self, mut session: Session) {
        if self.is_counting() && self.update(&mut session).await {
            self.save();
            self.outgoing.push(session);
        }
    }

    /// Notes the live worker, and lets go of each old one whose last client has left.
    pub async fn upkeep(&mut self, live: u32) {
        let noted = self.running().map(|tally| usize::from(tally.unread.insert(live)));
        if noted.sum::<usize>() > 0 {
            self.save();
        }
        // A reload that has failed leaves the same worker live.
        let old = std::mem::take(&mut self.outgoing).into_iter().filter(|it| it.worker.pid != live);
        for mut session in old {
            let Ok(info) = session.ask("show info").await else { continue };
            let has = |line| info.lines().any(|it| it == line);
            if !(has("Stopping: 1") && has("CurrConns: 0")) {
                self.outgoing.push(session);
            } else if self.update(&mut session).await {
                for tally in self.running() {
                    tally.unread.remove(&session.worker.pid);
                    tally.last.remove(&session.worker.pid);
                }
                self.save();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use shared::base::ids::QueueId;

    use super::*;

    fn reading(worker: u32, [served, failed, queued]: [u64; 3], longest_ms: u64) -> Reading {
        let counters = Counters { begun: served + failed, served, failed, queued };
        let (key, id) = ("edge:svc.web".into(), QueueId::from_bits(1));
        Reading {
            worker,
            backends: ["svc.web", "svc.other"].map(|it| (it.parse().unwrap(), counters)).into(),
            queues: vec![QueueRow { key, id, waiting: 0, kept: queued, dropped: 0, longest_ms }],
        }
    }

    fn of_web(baseline: &Reading) -> Tally {
        let mut tally = Tally::default();
        tally.extend(&Counted::Services(vec!["web".parse().unwrap()]), Some(baseline));
        tally.unread.clear();
        tally
    }

    #[test]
    fn a_request_that_waits_through_a_reload_counts_once_with_all_of_its_wait() {
        let mut tally = of_web(&reading(1, [100, 7, 0], 0));
        tally.take(&reading(1, [110, 7, 4], 300));
        tally.take(&reading(1, [112, 8, 0], 320));
        tally.take(&reading(2, [20, 0, 5], 500));
        let expected = RequestCounts {
            served: 32,
            failed: 1,
            queued: 5,
            longest_wait_ms: 820,
            partial: false,
        };
        assert_eq!(tally.counts(), expected);
    }

    #[test]
    fn a_wait_from_before_the_operation_is_not_its_own() {
        let mut tally = of_web(&reading(1, [100, 0, 9], 4000));
        tally.take(&reading(1, [101, 0, 9], 4000));
        assert_eq!(tally.counts(), RequestCounts { served: 1, ..Default::default() });
    }
}
