//! The queue: how long it makes requests wait, and how many it keeps.

use std::time::{Duration, Instant};

use kit::http::Connection;
use kit::{DevFleet, haproxy, service};

use crate::pause::longest_request;
use crate::times::{poll, report};
use crate::{BINARY, process};

const RUNS: usize = 30;
const MEBIBYTES: usize = 2048;
const MANY: usize = 5000;
const VOLUME: &str = "volumes.data = \"data\"\n";

pub fn pause_and_capacity() {
    for branch in ["2.6", "3.4"] {
        let Some(program) = haproxy::branch(branch) else { continue };
        println!("HAProxy {branch}:");
        let fleet = DevFleet::builder(&*BINARY).haproxies(&[program]).start();
        let db = service("db", "v1", &format!("{VOLUME}route = []\nprotocol = \"tcp\""));
        let file = service("solo", "v1", VOLUME) + &db + &service("web", "v1", "uses = [\"db\"]");
        fleet.apply(&file).ok();
        for (what, name, host, path) in [
            ("  a restart of a routed service", "solo", "solo.test", "/"),
            ("  a restart of a service behind a caller", "db", "web.test", "/call?DB/"),
        ] {
            let restart = |_| longest_request(&fleet, &["restart", name, "--yes"], host, path);
            report(what, (0..RUNS).map(restart).collect());
        }
        keep_many(&fleet);
    }
}

/// A volume of which only one small file is in use.
pub fn pause_of_a_migration() {
    let fleet = DevFleet::builder(&*BINARY).nodes(2).start();
    fleet.apply(&service("solo", "v1", VOLUME)).ok();
    let (folder, bytes) = (fleet.path("fleet/node-1/volumes/solo/1/data"), vec![1; 1 << 20]);
    for number in 0..MEBIBYTES {
        std::fs::write(folder.join(number.to_string()), &bytes).unwrap();
    }
    // A file that has changed in the last 10 s is read again.
    std::thread::sleep(Duration::from_secs(12));
    let migrate = ["volume", "migrate", "solo/1", "--to", "node-2", "--yes"];
    let pause = longest_request(&fleet, &migrate, "solo.test", "/count?data/count");
    println!("The longest request while {MEBIBYTES} files of 1 MiB are migrated: {pause:.2?}");
}

fn keep_many(fleet: &DevFleet) {
    let gate = fleet.write("gate", "");
    let more = format!("{VOLUME}queue = \"2m\"\nenv.GATE = {gate:?}");
    fleet.apply(&service("busy", "v1", &more)).ok();
    let waiting = || {
        let listing = haproxy::admin(&fleet.proxy_dir(0), "show queues");
        let own = listing.lines().find(|line| line.starts_with("edge:svc.busy "));
        own.and_then(|line| line.split(' ').nth(2)?.parse::<usize>().ok())
    };
    std::fs::remove_file(&gate).unwrap();
    let restart = fleet.spawn(&["restart", "busy", "--yes"]);
    fleet.status_once("it is down", |it| it["operations"].to_string().contains("to be ready"));
    let send = |_| {
        let mut client = Connection::open(fleet.proxy(0)).unwrap();
        client.send("POST", "busy.test", "/", "", "x").unwrap();
        client
    };
    let mut clients: Vec<_> = (0..MANY).map(send).collect();
    poll(|| waiting() == Some(MANY));
    let worker = fleet.status()["proxies"][0]["worker_pid"].as_u64().unwrap();
    let memory = process::resident(worker);

    let began = Instant::now();
    fleet.write("gate", "");
    let answers = clients.iter_mut().map(|it| it.receive().map(|it| it.status));
    let served = answers.filter(|status| matches!(status, Ok(200))).count();
    println!(
        "  {served} of {MANY} queued requests were answered, within {:.2?} of the replica being \
         well; the worker had {memory:.0} MiB meanwhile",
        began.elapsed()
    );
    restart.wait().ok();
}
