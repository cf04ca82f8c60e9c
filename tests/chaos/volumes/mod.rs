//! The campaign about data: a service with a standby is backed up, moved, restored and promoted under
//! a stream of writes. Each change meets one fault, and the data is judged after each.

mod history;
mod operator;
mod writer;

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use history::History;
use operator::{Change, LOCK_FILE, Task};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use writer::Writer;

use crate::faults::{self, Fault};
use crate::on_a_site;
use crate::site::{EDGES, Site};

/// The volume gains files all the time, and each is looked at during a freeze.
const LONGEST: Duration = Duration::from_secs(3600);
/// Even a run that is short of time has these.
const FIRST: [Change; 4] = [Change::Backup, Change::Migrate, Change::Restore, Change::Promote];

#[derive(Default)]
struct Row {
    made: usize,
    /// Of those, how many were made at the try that met the fault.
    at_once: usize,
    undone_writes: usize,
}

struct Campaign<'a> {
    site: &'a Site<'a>,
    writer: &'a Writer<'a>,
    rng: SmallRng,
    /// The faults that are yet to have their turn, the next one last.
    deck: Vec<Fault>,
    history: History,
    rows: BTreeMap<Change, Row>,
    /// How often a host that came back after a promotion started its old replica.
    revival_count: usize,
}

#[test]
fn copies_of_a_volume_are_whole_and_lose_only_what_came_after_them() {
    if std::process::Command::new("restic").arg("version").output().is_err() {
        return kit::skip("restic, which `make test` installs");
    }
    on_a_site(30, |site, seed, length| {
        operator::deploy(site);
        let (writer, end) = (Writer::new(site), Instant::now() + length.min(LONGEST));
        let mut campaign = Campaign {
            site,
            writer: &writer,
            rng: SmallRng::seed_from_u64(seed),
            deck: Vec::new(),
            history: History::default(),
            rows: BTreeMap::new(),
            revival_count: 0,
        };
        writer.while_writing(|| campaign.run(end));
        campaign.report();
    });
}

impl Campaign<'_> {
    fn run(&mut self, end: Instant) {
        // So that the first backup has something to hold.
        operator::await_new_copy(self.site);
        for change in FIRST {
            self.take_turn(change);
        }
        while Instant::now() < end {
            let change = Change::ALL[self.rng.random_range(..Change::ALL.len())];
            self.take_turn(change);
        }
        // Copies go on, and the last freeze has left the service answering at every edge.
        operator::await_new_copy(self.site);
        for edge in EDGES {
            self.history.judge(self.writer.read_through(edge), None).unwrap();
        }
        assert!(!self.have_two_run(), "two replicas ran at once");
    }

    fn take_turn(&mut self, change: Change) {
        let site = self.site;
        let mut task = Task::prepare(site, change, &mut self.rng);
        if change == Change::Promote {
            faults::power_off(site, &task.owner);
            operator::await_loss(site, &task.owner);
        }
        let fault = self.next_fault(change);
        let victims = faults::choose(site, fault, &mut self.rng);
        let time = faults::length_of(fault, &mut self.rng);
        let delay = Duration::from_millis(self.rng.random_range(0..1500));
        let is_made = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(delay);
                faults::strike(site, fault, &victims, time);
            });
            task.attempt().is_ok()
        });
        // The fault may fail it, but must leave nothing behind that fails it for good.
        if !is_made {
            kit::eventually("the change is made", || task.attempt());
        }
        let undone =
            self.history.judge(self.writer.read_through(EDGES.start), task.data_as_of).unwrap();
        assert!(!self.have_two_run(), "two replicas ran at once");
        if change == Change::Promote {
            faults::power_on(site, &task.owner);
            site.fleet.converged();
            // It follows its old orders until it gets new ones. A write that its replica took would
            // be missing from the data.
            self.revival_count += usize::from(self.have_two_run());
            self.history.judge(self.writer.read_through(EDGES.start), None).unwrap();
        }
        task.tidy_up();
        let row = self.rows.entry(change).or_default();
        row.made += 1;
        row.at_once += usize::from(is_made);
        row.undone_writes += undone;
    }

    fn next_fault(&mut self, change: Change) -> Fault {
        loop {
            match self.deck.pop() {
                None => {
                    self.deck = faults::deck(self.site.store, &mut self.rng);
                    self.deck.reverse();
                }
                // It needs the other campaign's service.
                Some(Fault::ReplicaSick) => {}
                // One host is lost already, and the standby's is needed.
                Some(Fault::HostKilled | Fault::WorkerLost) if change == Change::Promote => {}
                Some(fault) => return fault,
            }
        }
    }

    /// Since it was last asked.
    fn have_two_run(&self) -> bool {
        assert!(self.site.fleet.path(LOCK_FILE).exists(), "no replica has taken the lock");
        std::fs::remove_file(self.site.fleet.path(format!("{LOCK_FILE}.twice"))).is_ok()
    }

    fn report(&self) {
        println!("\n{:<12}{:>7}{:>15}{:>15}", "change", "made", "at first try", "writes undone");
        for (change, it) in &self.rows {
            let change = format!("{change:?}").to_lowercase();
            println!("{change:<12}{:>7}{:>15}{:>15}", it.made, it.at_once, it.undone_writes);
        }
        let (sent, acknowledged) = self.writer.counts();
        println!("writes: {sent} sent, {acknowledged} acknowledged");
        println!("old replicas started by a host that came back: {}", self.revival_count);
    }
}
