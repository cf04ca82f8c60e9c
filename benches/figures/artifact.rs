//! A large artifact goes to many nodes while another service is deployed again and again.

use std::io::{Read, Write};

use kit::DevFleet;

use crate::api::{Api, installed};
use crate::times::{Times, timed};
use crate::{BINARY, process};

const NODES: usize = 10;

pub fn large_artifact() {
    let fleet = DevFleet::builder(&*BINARY).nodes(NODES).start();
    let api = Api::of(&fleet.path("fleet/coordinator"));
    // A heartbeat that came a second late would show as a lost node.
    api.apply(&format!("[fleet]\nlost_after = \"1s\"\n{}", installed("small", "v0", 1)));
    let mut version = 0;
    let mut deploy = || {
        version += 1;
        timed(|| api.apply(&installed("small", &format!("v{version}"), 1)))
    };
    let alone: Times = (0..30).map(|_| deploy()).collect();

    let mut noise = Vec::new();
    std::fs::File::open("/dev/urandom").unwrap().take(1_000_000).read_to_end(&mut noise).unwrap();
    let mut file = std::fs::File::create(fleet.path("large")).unwrap();
    for _ in 0..500 {
        file.write_all(&noise).unwrap();
    }
    file.sync_all().unwrap();
    fleet.write("fleet.toml", installed("large", "v1", NODES) + "artifact = \"large\"");
    let peaks = || ["coordinator", "node-1"].map(|it| process::peak_resident(fleet.daemon_pid(it)));
    let (before, mut beside) = (peaks(), Vec::new());
    let time = timed(|| {
        let mut apply = fleet.spawn(&["apply", "--yes"]);
        while !apply.has_ended() {
            beside.push(deploy());
        }
        apply.wait().ok();
    });
    let (after, events) = (peaks(), fleet.run(&["events", "--tail", "5000"]).ok().stdout);
    println!(
        "500 MB to {NODES} nodes: {time:.1?}; {} nodes lost",
        events.matches("is lost").count()
    );
    println!("  peak MiB of the coordinator and an agent: {before:.1?} before, {after:.1?} after");
    println!("  another deploy alone: {alone}\n  meanwhile: {}", Times::from_iter(beside));
}
