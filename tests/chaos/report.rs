//! The figures of a campaign, and the verdict on them.

use std::collections::BTreeMap;
use std::time::SystemTime;

use shared::base::units::Timestamp;

use crate::changes::{Change, Changes};
use crate::faults::{Fault, LOST_AFTER, Spell};
use crate::site::{EDGES, Site};
use crate::traffic::{Kind, RECEIPTS_FILE, Request};

/// As in the daemons' logs.
pub fn time_of_day() -> String {
    Timestamp::from(SystemTime::now()).to_string()[11..23].to_owned()
}

#[derive(Debug, Clone, Copy, Default)]
struct Row {
    sent: u64,
    failed: u64,
    /// More than one replica took it.
    doubled: u64,
}

impl Row {
    fn add(&mut self, request: &Request, receipt_count: u32) {
        self.sent += 1;
        self.failed += u64::from(request.failure.is_some());
        self.doubled += u64::from(receipt_count > 1);
    }

    fn print(self, cause: impl std::fmt::Display, times: impl std::fmt::Display) {
        println!("{cause:<34}{times:>7}{:>9}{:>8}{:>9}", self.sent, self.failed, self.doubled);
    }
}

fn receipts(site: &Site) -> BTreeMap<u64, u32> {
    let mut counts = BTreeMap::new();
    for line in std::fs::read_to_string(site.fleet.path(RECEIPTS_FILE)).unwrap().lines() {
        *counts.entry(line.parse().unwrap()).or_default() += 1;
    }
    counts
}

/// The last fault that it was in flight with.
fn cause_of(request: &Request, spells: &[Spell]) -> Option<Fault> {
    let overlaps =
        |it: &&Spell| it.time.start <= request.time.end && request.time.start <= it.time.end;
    // An only replica is gone from the death of its host until that is lost.
    let has_killed_it = |it: &&Spell| {
        let until = it.time.end + 2 * LOST_AFTER;
        (request.kind, it.fault) == (Kind::Queued, Fault::HostKilled)
            && (it.time.start..until).contains(&request.time.end)
    };
    spells.iter().rfind(has_killed_it).or(spells.iter().rfind(overlaps)).map(|spell| spell.fault)
}

pub fn judge(site: &Site, requests: &[Request], spells: &[Spell], changes: &Changes) {
    let (receipts, mut rows) = (receipts(site), BTreeMap::<_, Row>::new());
    let [mut promised, mut killed_hosts] = [Row::default(); 2];
    for request in requests {
        let (cause, count) = (cause_of(request, spells), receipts.get(&request.number).copied());
        let (number, count) = (request.number, count.unwrap_or(0));
        let is_owed = request.failure.is_none() && request.kind.leaves_a_receipt();
        assert!(!is_owed || count > 0, "no replica took request {number}");
        assert!(request.kind == Kind::Get || count <= 1, "request {number}, a POST, was doubled");
        if cause == Some(Fault::HostKilled) {
            killed_hosts.add(request, count);
        } else {
            rows.entry(cause).or_default().add(request, count);
            promised.add(request, count);
        }
    }
    let times = |fault| spells.iter().filter(|spell| spell.fault == fault).count();
    println!("\n{:<34}{:>7}{:>9}{:>8}{:>9}", "during", "times", "sent", "failed", "doubled");
    for (cause, row) in rows {
        match cause {
            Some(fault) => row.print(fault, times(fault)),
            None => row.print("no fault", ""),
        }
    }
    promised.print("all of these", spells.len() - times(Fault::HostKilled));
    killed_hosts.print("apart: host killed", times(Fault::HostKilled));

    println!("\n{:<12}{:>7}{:>14}{:>11}", "change", "asked", "acknowledged", "succeeded");
    for (change, it) in &changes.counts {
        let change = format!("{change:?}").to_lowercase();
        println!("{change:<12}{:>7}{:>14}{:>11}", it.asked, it.acknowledged, it.succeeded);
    }
    println!("acknowledged changes lost: {}", changes.losses.len());
    println!("reloads of edges: {}", changes.reload_count);
    let exit_count: usize = site.daemons().values().map(|daemon| daemon.exit_count).sum();
    println!("daemons that ended by themselves: {exit_count}");

    assert_eq!(changes.losses, [""; 0]);
    assert_eq!((promised.failed, promised.doubled), (0, 0), "requests failed, and were doubled");
    for (change, it) in &changes.counts {
        assert!(it.asked < 5 || it.succeeded > 0, "no {change:?} has ever succeeded");
    }
    let reloading = changes.counts[&Change::Reload].succeeded as u64;
    assert!(changes.reload_count >= reloading * EDGES.len() as u64, "a reload reloaded nothing");
    let succeeded: usize = changes.counts.values().map(|counts| counts.succeeded).sum();
    assert!(succeeded > 0 && promised.sent > 0 && !spells.is_empty(), "nothing was exercised");
}
