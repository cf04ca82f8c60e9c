//! The commands that back up the slot's data, move it, and take it back to an earlier instant.

use std::fs::File;
use std::time::SystemTime;

use kit::{Run, Running, eventually, items, service};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use serde_json::Value;
use shared::base::units::Timestamp;

use super::writer::LEDGER_FILE;
use crate::changes::ended_operations;
use crate::faults::LOST_AFTER;
use crate::report::time_of_day;
use crate::site::Site;

pub const LOCK_FILE: &str = "db.lock";
const VOLUME: &str = "db/1/data";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Backup,
    Migrate,
    Drain,
    Restore,
    Promote,
}

impl Change {
    pub const ALL: [Self; 5] =
        [Self::Backup, Self::Migrate, Self::Drain, Self::Restore, Self::Promote];
}

pub fn deploy(site: &Site) {
    let mut set = site.fleet.command(&["secret", "set", "backup-password", "--yes"]);
    set.stdin(File::open(site.fleet.write("password", "a long phrase")).unwrap());
    Running::start(set).wait().ok();
    // The freeze has time to spare, for a machine that is busy with other tests.
    let more = format!(
        "volumes.data = \"data\"\nstandby = {{ count = 1, every = \"2s\" }}\nmax_freeze = \"10s\"\n\
         queue = \"20s\"\nenv.RECEIPTS = \"data/{LEDGER_FILE}\"\nenv.LOCK = {:?}",
        site.fleet.path(LOCK_FILE)
    );
    let file = format!(
        "[fleet]\nlost_after = \"{}s\"\n[backup]\nrepository = {:?}\npassword = \"backup-password\"\n{}{}",
        LOST_AFTER.as_secs(),
        site.fleet.path("repository"),
        service("db", "1", &more),
        service("files", "1", "volumes.data = { at = \"data\", from = \"db\" }\nqueue = \"20s\"")
    );
    site.fleet.apply(&file).ok();
    site.fleet.converged();
}

fn volume_in(status: &Value) -> &Value {
    items(&status["volumes"]).iter().find(|it| it["name"] == VOLUME).expect("the volume is known")
}

fn time_in(value: &Value) -> Option<Timestamp> {
    value.as_str().map(|it| it.parse().unwrap())
}

/// The node of a standby that has a complete copy from after that time.
fn standby_in(status: &Value, after: Timestamp) -> Option<&str> {
    let volume = volume_in(status);
    let is_good =
        |it: &&Value| it["node"] != volume["node"] && time_in(&it["copied_at"]) > Some(after);
    items(&volume["standbys"]).iter().find(is_good)?["node"].as_str()
}

pub fn await_new_copy(site: &Site) {
    let now = SystemTime::now().into();
    site.fleet.status_once("the standby has a new copy", |it| standby_in(it, now).is_some());
}

pub fn await_loss(site: &Site, name: &str) {
    site.fleet.status_once("the node is lost", |status| {
        items(&status["nodes"]).iter().any(|node| node["name"] == name && node["state"] == "lost")
    });
}

/// One change, which is tried until it is made.
pub struct Task<'a> {
    site: &'a Site<'a>,
    change: Change,
    line: String,
    /// The slot's node before the change.
    pub owner: String,
    /// The instant that its plan said the data goes back to.
    pub data_as_of: Option<Timestamp>,
}

impl<'a> Task<'a> {
    pub fn prepare(site: &'a Site, change: Change, rng: &mut SmallRng) -> Self {
        // Any copy will do, also one from before the last restore.
        let ever = Timestamp::default();
        let status = site.fleet.status_once("all is calm, and a standby is complete", |it| {
            it["converged"] == true && standby_in(it, ever).is_some()
        });
        let owner = volume_in(&status)["node"].as_str().unwrap().to_owned();
        let names = items(&status["nodes"]).iter().map(|node| node["name"].as_str().unwrap());
        let others: Vec<_> = names.filter(|it| it.starts_with("node-") && *it != owner).collect();
        let (other, is_usual) = (*others.choose(rng).unwrap(), rng.random_bool(0.5));
        let line = match change {
            Change::Backup => "volume backup db".into(),
            Change::Migrate if is_usual => {
                format!("volume migrate db/1 --to {}", standby_in(&status, ever).unwrap())
            }
            Change::Migrate => format!("volume migrate db/1 --to {other}"),
            Change::Drain => format!("node drain {owner}"),
            Change::Restore if is_usual => "volume restore db/1".into(),
            Change::Restore => format!("volume restore db/1 --to {other}"),
            Change::Promote => "volume promote db/1 --host-is-off".into(),
        };
        Self { site, change, line, owner, data_as_of: None }
    }

    pub fn attempt(&mut self) -> Result<(), String> {
        let outcome = match self.change {
            Change::Backup => succeeded(&self.site.run(&self.line)),
            _ => self.operate(),
        };
        let words = outcome.as_ref().map_or_else(|why| why.trim(), |()| "made");
        println!("{} {}: {words}", time_of_day(), self.line);
        outcome
    }

    fn operate(&mut self) -> Result<(), String> {
        let answer = self.site.run(&format!("{} --yes --no-wait --json", self.line)).json();
        self.data_as_of = time_in(&answer["data_as_of"]).or(self.data_as_of);
        let all = ended_operations(self.site);
        let own = all.iter().find(|it| it["id"] == answer["operation"]["id"]);
        let is_made = match self.change {
            Change::Restore => own.is_some_and(|it| it["state"] == "succeeded"),
            // Once the slot is handed over it stays there, however the operation ends.
            _ => {
                let status = self.site.fleet.status_once("a coordinator answers", |_| true);
                volume_in(&status)["node"] != self.owner
            }
        };
        match own {
            _ if is_made => Ok(()),
            Some(own) => {
                Err(format!("{} {} {}", own["id"], own["state"], own["failure"]["reason"]))
            }
            None => Err(format!("not begun {}", answer["error"])),
        }
    }

    /// So that a long run is short of neither nodes nor disk.
    pub fn tidy_up(&self) {
        let carry_out = |line: String| succeeded(&self.site.run(&format!("{line} --yes")));
        match self.change {
            Change::Drain => eventually("the node is open again", || {
                carry_out(format!("node uncordon {}", self.owner))
            }),
            Change::Restore | Change::Promote => eventually("the old data is purged", || {
                let status = self.site.fleet.converged();
                let mut kept =
                    items(&status["volumes"]).iter().filter(|it| it["state"] == "unused");
                kept.try_for_each(|it| {
                    carry_out(format!("volume purge {}", it["name"].as_str().unwrap()))
                })
            }),
            Change::Backup | Change::Migrate => {}
        }
    }
}

fn succeeded(run: &Run) -> Result<(), String> {
    if run.code == Some(0) { Ok(()) } else { Err(run.stderr.clone()) }
}
