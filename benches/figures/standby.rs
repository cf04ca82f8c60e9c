//! The pause of moving a large volume to its standby, beside that of a restart.
//!
//! `TIDEWALL_BENCH_GIB` sets the volume's size.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use kit::{DevFleet, Signal, items, service};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use shared::base::units::Timestamp;

use crate::BINARY;
use crate::disk::{Disk, free_gibibytes};
use crate::pause::longest_request;
use crate::times::report;

const NODES: [&str; 2] = ["node-1", "node-2"];
const RESTARTS: usize = 10;
const MOVES: usize = 3;
const FILE_BYTES: u64 = 256 << 20;
const LONGEST_COPY: Duration = Duration::from_secs(1800);
const HOST: &str = "solo.test";
const WRITE: &str = "/count?data/count";

pub fn pause_of_a_move() {
    let parse = |text: String| text.parse().expect("TIDEWALL_BENCH_GIB is a whole number");
    let gibibytes: u64 = std::env::var("TIDEWALL_BENCH_GIB").map_or(10, parse);
    // On ext4 each node may have the data and its mirror, and one of them a copy on its way.
    let (needed, free) = (5 * gibibytes + 2, free_gibibytes(&std::env::temp_dir()));
    if !nix::unistd::geteuid().is_root() {
        return kit::skip("root, to mount file systems");
    } else if free < needed {
        return kit::skip(format_args!("{needed} GiB in TMPDIR, which has {free}"));
    }
    for kind in ["btrfs", "ext4"] {
        println!("A volume of {gibibytes} GiB with a standby, on {kind}:");
        let mut fleet = DevFleet::builder(&*BINARY).nodes(NODES.len()).start();
        fleet.stop(Signal::SIGTERM);
        let mount =
            |node| Disk::mount_over(&fleet.path(format!("fleet/{node}")), kind, 4 * gibibytes + 4);
        let disks = NODES.map(mount);
        fleet.resume();
        let running = StoppedOnDrop(&mut fleet);
        measure(running.0, &disks, gibibytes << 30);
    }
}

/// The fleet must stop before its disks go, and they before its folder does.
struct StoppedOnDrop<'a>(&'a mut DevFleet);

impl Drop for StoppedOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop(Signal::SIGTERM);
    }
}

fn measure(fleet: &DevFleet, disks: &[Disk], bytes: u64) {
    let table =
        |more| service("solo", "v1", &format!("volumes.data = \"data\"\nqueue = \"80s\"\n{more}"));
    let folder = || fleet.path(volume(fleet)["folder"].as_str().unwrap());
    fleet.apply(&table("")).ok();
    fill(&folder(), bytes);
    fleet.apply(&table("standby = 1")).ok();

    let settle = || {
        disks.iter().for_each(Disk::flush);
        // A file that has changed in the last 10 s is read again by the next copy.
        let node = await_copy(fleet, SystemTime::now() + Duration::from_secs(12));
        disks.iter().for_each(Disk::flush);
        node
    };
    settle();
    let restart = |_| longest_request(fleet, &["restart", "solo", "--yes"], HOST, WRITE);
    report("  a restart", (0..RESTARTS).map(restart).collect());
    let migrate = |_| {
        let to = settle();
        let command = ["volume", "migrate", "solo/1", "--to", &to, "--yes"];
        let pause = longest_request(fleet, &command, HOST, WRITE);
        assert_eq!(volume(fleet)["node"], to);
        let sizes = fs::read_dir(folder()).unwrap().map(|it| it.unwrap().metadata().unwrap().len());
        assert!(sizes.sum::<u64>() > bytes, "the data has not arrived");
        pause
    };
    report("  a move to the standby", (0..MOVES).map(migrate).collect());
}

fn volume(fleet: &DevFleet) -> serde_json::Value {
    let status = fleet.status();
    items(&status["volumes"]).iter().find(|it| it["name"] == "solo/1/data").unwrap().clone()
}

/// With bytes that nothing can compress or share.
fn fill(folder: &Path, bytes: u64) {
    let (mut rng, mut content) = (SmallRng::seed_from_u64(1), vec![0; FILE_BYTES as usize]);
    for number in 0..bytes / FILE_BYTES {
        rng.fill_bytes(&mut content);
        fs::write(folder.join(number.to_string()), &content).unwrap();
    }
}

/// Goes on writing until a standby has a complete copy from after that time, and returns its node.
fn await_copy(fleet: &DevFleet, after: SystemTime) -> String {
    let (began, after) = (Instant::now(), Timestamp::from(after));
    let is_new = |at: &str| at.parse::<Timestamp>().unwrap() > after;
    loop {
        assert_eq!(fleet.get(HOST, WRITE).status, 200);
        let volume = volume(fleet);
        let mut standbys = items(&volume["standbys"]).iter();
        if let Some(standby) = standbys.find(|it| it["copied_at"].as_str().is_some_and(is_new)) {
            return standby["node"].as_str().unwrap().into();
        }
        assert!(began.elapsed() < LONGEST_COPY, "the standby gets no copy: {volume:#}");
        std::thread::sleep(Duration::from_millis(250));
    }
}
