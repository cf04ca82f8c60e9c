//! The bytes that a one-line change to a large image sends, and what an unchanged rebuild plans.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use kit::DevFleet;
use kit::docker::{self, Labelled};

use crate::BINARY;

const SIZE: u64 = 500_000_000;
const RECEIVERS: [&str; 2] = ["coordinator", "node-1"];

/// Sizes by inode, since a blob that is sent again is a new file under its old name.
fn blobs(fleet: &DevFleet, daemon: &str) -> BTreeMap<u64, u64> {
    let files = fs::read_dir(fleet.path(format!("fleet/{daemon}/blobs"))).unwrap();
    files.map(|file| file.unwrap().metadata().unwrap()).map(|it| (it.ino(), it.len())).collect()
}

/// Of the whole machine, with TLS, TCP and every other call.
fn loopback_bytes() -> u64 {
    fs::read_to_string("/sys/class/net/lo/statistics/tx_bytes").unwrap().trim().parse().unwrap()
}

/// Returns the bytes that crossed loopback.
fn measure_apply(fleet: &DevFleet, what: &str) -> u64 {
    let (held, carried) = (RECEIVERS.map(|it| blobs(fleet, it)), loopback_bytes());
    fleet.run(&["apply", "--yes"]).ok();
    let carried = loopback_bytes() - carried;
    let [coordinator, node] = [0, 1].map(|index| {
        let now = blobs(fleet, RECEIVERS[index]);
        now.iter().filter(|(inode, _)| !held[index].contains_key(inode)).map(|it| it.1).sum::<u64>()
    });
    println!(
        "{what}: {coordinator} bytes to the coordinator, {node} to the node, {carried} over loopback in all"
    );
    carried
}

pub fn one_line_change() {
    let images = Labelled(docker::unique("large"));
    let fleet = DevFleet::builder(&*BINARY).nodes(1).start();
    let mut data = File::create(fleet.write("base/data", "")).unwrap();
    io::copy(&mut File::open("/dev/urandom").unwrap().take(SIZE), &mut data).unwrap();
    fs::copy(kit::workload(), fleet.path("base/workload")).unwrap();
    fleet.write(
        "Dockerfile",
        format!(
            "FROM scratch\nLABEL test={}\nCOPY base /\nCOPY source /\nCMD [\"/workload\"]\n",
            images.0
        ),
    );
    fleet.write("fleet.toml", "[service.web]\nimage = { build = '.' }\nroute = 'web.test'\n");
    let source: String =
        (0..2000).map(|line| format!("this is line {line} of the source\n")).collect();
    fleet.write("source", &source);
    measure_apply(&fleet, "a new image of 500 MB");

    let changed = source.replacen("line 1000", "the changed line", 1);
    fleet.write("source", &changed);
    let carried = measure_apply(&fleet, "a change of one line");
    assert_eq!(fleet.get("web.test", "/read?/source").body, changed);
    println!("  that is at most {:.3}% of the image", 100.0 * carried as f64 / SIZE as f64);

    let plan = fleet.run(&["plan", "--json"]).ok().json();
    println!("an unchanged rebuild plans {} changes", kit::items(&plan["changes"]).len());
}
