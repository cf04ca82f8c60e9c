//! Figures of a whole `dev` fleet, taken through the command line.

use std::time::{Duration, Instant};

use kit::http::Connection;
use kit::{DevFleet, service};

use crate::times::report;
use crate::{BINARY, process};

/// From starting the `scale` process to the first answer of the new replica through the proxy.
pub fn scale_to_traffic() {
    let fleet = DevFleet::builder(&*BINARY).start();
    fleet.apply(&service("web", "v1", "replicas = 2")).ok();
    let mut client = Connection::open(fleet.proxy(0)).unwrap();
    let run = |_| {
        let began = Instant::now();
        let scale = fleet.spawn(&["scale", "web", "3", "--yes"]);
        while client.request("GET", "web.test", "/", "").unwrap().word(2) != "3" {
            assert!(began.elapsed() < kit::PATIENCE);
            std::thread::sleep(Duration::from_micros(200));
        }
        let time = began.elapsed();
        scale.wait().ok();
        fleet.run(&["scale", "web", "2", "--yes"]).ok();
        time
    };
    report("scale → first answer of the new replica", (0..50).map(run).collect());
}

/// After a deploy of six replicas, a restart of them, and 30 s of rest.
pub fn idle_memory() {
    let fleet = DevFleet::builder(&*BINARY).start();
    fleet.apply(&service("web", "v1", "replicas = 6")).ok();
    fleet.run(&["restart", "web", "--yes"]).ok();
    std::thread::sleep(Duration::from_secs(30));
    for name in ["node-1", "edge-1", "coordinator"] {
        println!("idle {name}: {:.1} MiB resident", process::resident(fleet.daemon_pid(name)));
    }
    let keeper = kit::parent_of(fleet.replicas("web")[0]["pid"].as_u64().unwrap());
    println!("one keeper: {:.2} MiB proportional set size", process::proportional(keeper));
}
