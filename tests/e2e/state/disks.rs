//! Disks that are really full, and disk use that stays level.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use kit::{Signal, service};

use super::Hosts;
use crate::{backups_to, finish, pid, run};

/// A small file system, for as long as this lives.
pub struct Disk(PathBuf);

impl Disk {
    fn mount(at: PathBuf, size: &str) -> Option<Self> {
        fs::create_dir(&at).unwrap();
        let options = format!("size={size},mode=700");
        let mount =
            Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&at).output();
        if mount.is_ok_and(|mount| mount.status.success()) {
            return Some(Self(at));
        }
        kit::skip("root, to mount a tmpfs");
        None
    }

    pub fn formatted(at: PathBuf, kind: &str) -> Option<Self> {
        fs::create_dir_all(&at).unwrap();
        let script = "truncate -s 4G $1.image && mkfs.$0 -q $1.image && mount -o loop $1.image $1 && chmod 700 $1";
        let mount = Command::new("sh").args(["-c", script, kind]).arg(&at).output().unwrap();
        if mount.status.success() {
            return Some(Self(at));
        }
        kit::skip(format_args!("root, a loop device and {kind}: {mount:?}"));
        None
    }

    fn fill(&self) {
        let mut file =
            File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        // Bounded, in case it is not the tmpfs after all.
        let full = (0..2048).find_map(|_| file.write_all(&[1; 64 << 10]).err());
        assert_eq!(full.map(|error| error.kind()), Some(ErrorKind::StorageFull));
    }

    fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

/// The daemons end first, since they must find their workloads on the disks.
pub struct OnDisks {
    pub hosts: Hosts,
    pub disks: Vec<Disk>,
}

impl Default for OnDisks {
    fn default() -> Self {
        Self { hosts: Hosts::new(), disks: Vec::new() }
    }
}

impl Drop for OnDisks {
    fn drop(&mut self) {
        self.hosts.agents.clear();
        for Disk(at) in &self.disks {
            let _ = Command::new("umount").arg("--lazy").arg(at).status();
        }
    }
}

fn on_disks(folders: &[&str], size: &str) -> Option<OnDisks> {
    let mut all = OnDisks::default();
    for name in folders {
        all.disks.push(Disk::mount(all.hosts.path(name), size)?);
    }
    all.hosts.start_coordinator();
    all.hosts.join("edge", "--edge");
    all.hosts.join("one", "--worker");
    all.hosts.apply(&service("web", "v1", "replicas = 2")).ok();
    Some(all)
}

#[test]
fn a_full_disk_on_the_coordinator_fails_the_deploy_while_the_old_version_serves() {
    let Some(mut all) = on_disks(&["fleet"], "96m") else { return };
    let (disk, hosts) = (&all.disks[0], &mut all.hosts);
    let (pids, load) = (hosts.pids(), hosts.load("web"));
    disk.fill();
    hosts.apply(&hosts.release("web", "v2", "replicas = 2")).exits(1).says("disk is full");
    hosts.apply(&service("web", "v2", "replicas = 2")).exits(1).says("disk is full");

    // It starts after a crash and after a clean stop, and can still be backed up and locked.
    hosts.kill_coordinator();
    hosts.start_coordinator();
    hosts.coordinator = None;
    disk.fill();
    hosts.start_coordinator();
    disk.fill();
    run(hosts, "backup saved --plain").ok();
    run(hosts, "freeze").ok();
    assert_eq!((hosts.pids(), hosts.get("web", "/").word(0)), (pids, "v1"));

    disk.free();
    hosts.apply(&hosts.release("web", "v2", "replicas = 2")).ok();
    assert_eq!(hosts.get("web", "/").word(0), "v2");
    finish(load);
}

#[test]
fn a_full_disk_on_a_node_fails_the_deploy_while_the_old_version_serves() {
    let Some(mut all) = on_disks(&["one", "edge"], "32m") else { return };
    let (worker, edge, hosts) = (&all.disks[0], &all.disks[1], &mut all.hosts);
    let (pids, load) = (hosts.pids(), hosts.load("web"));
    let still_serves = |hosts: &Hosts| {
        assert_eq!((&hosts.pids(), hosts.get("web", "/").word(0)), (&pids, "v1"));
    };
    let update = hosts.release("web", "v2", "replicas = 2");
    worker.fill();
    hosts.apply(&update).exits(1).says("one cannot store the change").says("disk is full");
    still_serves(hosts);

    // With its reserve gone too, the agent cannot even store its orders.
    hosts.stop_agent("one");
    fs::remove_file(hosts.path("one/ballast")).unwrap();
    worker.fill();
    hosts.start_agent("one", None);
    still_serves(hosts);
    hosts.apply(&update).exits(1).says("one cannot store the change").says("No space left");
    worker.free();
    still_serves(hosts);

    edge.fill();
    hosts.apply(&update).exits(1).says("edge cannot store the change").says("No space left");
    assert_eq!(hosts.get("web", "/").word(0), "v1");
    edge.free();
    still_serves(hosts);
    hosts.apply(&update).ok();
    finish(load);

    // The reserve, which a start makes again, lets a replica that crashes come back.
    hosts.stop_agent("one");
    hosts.start_agent("one", None);
    kit::until("the reserve is back", || hosts.path("one/ballast").exists());
    hosts.converged();
    worker.fill();
    let crashed = pid(&hosts.replicas("web")[0]);
    kit::signal(crashed, Signal::SIGKILL);
    hosts.status_once("it runs again", |status| {
        let replica = &status["services"][0]["replicas"][0];
        replica["state"] == "serving" && replica["pid"] != crashed
    });
}

fn disk_use(path: &Path) -> u64 {
    let Ok(file) = fs::symlink_metadata(path) else { return 0 };
    let inside = file.is_dir().then(|| fs::read_dir(path).ok()).flatten().into_iter().flatten();
    file.blocks() * 512 + inside.flatten().map(|entry| disk_use(&entry.path())).sum::<u64>()
}

#[test]
fn two_hundred_deploys_and_a_flood_of_logs_leave_disk_use_level() {
    let hosts = Hosts::new().start(&["one"]);
    hosts.apply(&service("loud", "v1", "")).ok();
    // Each release is an artifact of its own, and each flood 20 MB.
    let deploy = |rounds: std::ops::Range<u32>| {
        for round in rounds {
            hosts.apply(&hosts.release("web", &format!("v{round}"), "")).ok();
            if round % 50 == 0 {
                assert_eq!(hosts.get("loud", "/flood").status, 200);
            }
        }
        // Ten revisions of `web`, and `loud`.
        kit::until("old artifacts are gone", || {
            fs::read_dir(hosts.path("fleet/blobs")).unwrap().count() == 11
        });

        ["fleet", "one", "edge"].map(|name| disk_use(&hosts.path(name)) >> 10)
    };
    let (early, late) = (deploy(0..40), deploy(40..200));
    println!(
        "KiB of the coordinator, the worker and the edge: {early:?} after 40, {late:?} after 200"
    );
    // Operations and events have yet to reach their bounds, and the log may be anywhere in its two
    // files. The logs of gone replicas take 12 KiB each, for a week. Unbounded, artifacts would add over 50 MiB to the first two, and logs 60 to the second.
    let slack = [3 << 10, 6 << 10, 256];
    assert!((0..3).all(|at| late[at] <= early[at] + slack[at]), "{early:?} grew to {late:?}");

    // The version before is kept through any number of smaller changes.
    for round in 0..12 {
        run(&hosts, &format!("scale web {} --yes", round % 2)).ok();
    }
    let holds = |version: &str| {
        let blobs = fs::read_dir(hosts.path("fleet/blobs")).unwrap().flatten();
        let mut blobs = blobs.filter_map(|blob| fs::read(blob.path()).ok());
        // A file's content begins one of the archive's blocks.
        blobs.any(|blob| {
            blob.chunks(512).any(|block| block.starts_with(format!("{version}\0").as_bytes()))
        })
    };
    kit::until("older versions are gone", || !holds("v196"));
    assert!(holds("v198") && holds("v199"));
}

#[test]
fn a_full_repository_fails_a_backup_with_its_cause_and_keeps_the_earlier_ones() {
    let Some(all) = on_disks(&["repository"], "64m") else { return };
    let hosts = &all.hosts;
    let backups = backups_to(hosts, hosts.path("repository").to_str().unwrap());
    hosts.apply(&(backups + &service("db", "v1", "volumes.data = \"data\""))).ok();
    let write = || hosts.get("db", "/count?data/count").body;
    write();
    run(hosts, "volume backup").ok();
    write();
    all.disks[0].fill();
    run(hosts, "volume backup db").exits(1).says("no space left");
    all.disks[0].free();
    run(hosts, "volume restore db/1 --yes").ok();
    assert_eq!(write(), "2");
    run(hosts, "volume backup db").ok();
}
