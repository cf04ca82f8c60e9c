//! A slot with a standby and backups is moved, restored and promoted.

use std::fs;

use kit::{Load, items, service};
use serde_json::Value;

use super::Hosts;
use super::disks::{Disk, OnDisks};
use crate::{await_node, backups_to, each, homes, run, text};

const WRITE: &str = "/count?data/count";

impl Hosts {
    fn write_once(&self) -> u64 {
        self.get("db", WRITE).body.parse().unwrap()
    }

    /// Returns the node whose copy is of a moment after this call.
    fn await_standby(&self) -> String {
        let standby = |status: &Value| {
            let mut all = items(&status["volumes"]).iter().filter_map(|it| it["standbys"].get(0));
            all.find(|it| !it["copied_at"].is_null()).cloned()
        };
        let mut last = None;
        // The next one may have been under way already.
        for _ in 0..3 {
            let is_newer = |it: &Value| standby(it).is_some_and(|it| Some(it) != last);
            last = standby(&self.status_once("the standby has a newer copy", is_newer));
        }
        text(&last.unwrap()["node"]).into()
    }
}

fn moves_restores_and_promotes(hosts: &mut Hosts, has_snapshots: bool) {
    hosts.start_coordinator();
    hosts.join("edge", "--edge");
    hosts.join("one", "--worker");
    hosts.join("two", "--worker");
    let keys = format!(
        "volumes.data = \"data\"\nstandby.every = \"1s\"\nmax_freeze = \"20s\"\nqueue = \"80s\"\nenv.LOCK = {:?}",
        hosts.path("lock")
    );
    let backups = backups_to(hosts, &hosts.path("repository").display().to_string());
    hosts.apply(&(backups + "[fleet]\nlost_after = \"8s\"\n" + &service("db", "v1", &keys))).ok();
    let load = Load::of(&[hosts.proxy()], "db.test", &[("POST", WRITE)]);
    for _ in 0..2 {
        let (owner, standby) = (homes(hosts, "db").remove(0), hosts.await_standby());
        let has_mirror = hosts.path(format!("{owner}/volumes/.instants/db/1/mirror/data")).exists();
        assert_eq!(has_mirror, !has_snapshots);
        run(hosts, &format!("node drain {owner} --yes")).ok().says(" 0 failed");
        assert_eq!(homes(hosts, "db"), [standby]);
        run(hosts, &format!("node uncordon {owner} --yes")).ok();
    }
    run(hosts, "volume backup db").ok();
    let sent = load.finish_without_failures().sent;
    assert_eq!(hosts.write_once(), sent + 1);

    run(hosts, "volume backup db").ok();
    assert_eq!(hosts.write_once(), sent + 2);
    // The plan names the instant of the data, and not the later one at which restic began.
    let instant = hosts.status()["volumes"][0]["last_backup_at"].clone();
    let restored = run(hosts, "volume restore db/1 --yes").ok();
    restored.says("keeps the present data").says(&format!("goes back to {}", text(&instant)));
    assert_eq!(hosts.write_once(), sent + 2);
    let listing = run(hosts, "volume ls --json").ok().json();
    let mut names = each(&listing["volumes"], "name");
    names.retain(|it| *it != "db/1/data");
    let [kept] = names[..] else { panic!("{listing}") };
    run(hosts, &format!("volume purge {kept} --yes")).ok();

    let (owner, standby) = (homes(hosts, "db").remove(0), hosts.await_standby());
    run(hosts, "volume promote db/1 --host-is-off --yes").exits(1).says("which is not lost");
    hosts.stop_agent(&owner);
    actix::System::new().block_on(agent::stop_workloads(&hosts.path(&owner)));
    fs::write(hosts.path(format!("{owner}/volumes/db/1/data/late")), "not copied").unwrap();
    await_node(hosts, &owner, "lost");
    run(hosts, "status").says("`tidewall volume promote db/1 --host-is-off`");
    run(hosts, "volume promote db/1 --yes").exits(1).says("Make sure that the host is off");
    run(hosts, "volume promote db/1 --host-is-off --yes")
        .ok()
        .says("It will lack all that was written since");
    assert_eq!(hosts.write_once(), sent + 3);
    assert!(!hosts.path("lock.twice").exists());

    hosts.start_agent(&owner, None);
    assert_eq!((hosts.await_standby(), homes(hosts, "db")), (owner.clone(), vec![standby]));
    assert_eq!(hosts.write_once(), sent + 4);
    let status = hosts.status();
    let kept = items(&status["volumes"]).iter().find(|it| it["state"] == "unused").unwrap();
    let kept = hosts.path(text(&kept["folder"]));
    assert!(kept.join("late").exists() && !kept.is_symlink());
}

#[test]
fn by_rsync_a_move_loses_nothing_and_a_restore_or_a_promotion_keeps_what_it_replaces() {
    let mut all = OnDisks::default();
    for name in ["one", "two"] {
        let Some(disk) = Disk::formatted(all.hosts.path(name), "ext4") else { return };
        all.disks.push(disk);
    }
    moves_restores_and_promotes(&mut all.hosts, false);
}

/// Only the folder of the volumes is on it, as on a host that was given a second disk.
#[test]
fn on_btrfs_the_same_is_done_with_snapshots() {
    let mut all = OnDisks::default();
    for name in ["one", "two"] {
        let Some(disk) = Disk::formatted(all.hosts.path(name).join("volumes"), "btrfs") else {
            return;
        };
        all.disks.push(disk);
    }
    moves_restores_and_promotes(&mut all.hosts, true);
}
