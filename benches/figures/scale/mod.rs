//! The real coordinator, store and TLS, with thousands of simulated agents.

mod agents;

use std::process::Stdio;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use agents::Agents;
use kit::network::Namespace;
use kit::{Running, Scratch, Signal};
use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};

use crate::api::Api;
use crate::times::{Times, poll, timed};
use crate::{BINARY, process};

const REPLICAS: u32 = 30;
const REST: Duration = Duration::from_secs(30);
const SETTLING: Duration = Duration::from_secs(3);

fn service(number: u32, version: u32) -> String {
    let (cpu, memory) =
        [(0.1, "128M"), (0.25, "1G"), (0.5, "512M"), (0.25, "2G")][number as usize % 4];
    format!(
        "[service.s{number}]\ncommand = [\"/srv/server\", \"--port\", \"${{PORT}}\"]\n\
         replicas = {REPLICAS}\ncpu = {cpu}\nmemory = \"{memory}\"\nenv.VERSION = \"{version}\"\n\
         health = \"/healthz\"\n"
    )
}

fn start_coordinator(scratch: &Scratch) -> Running {
    let mut command = scratch.command(&["coordinator", "--state-dir", "fleet"]);
    // All the nodes join from one address.
    command.env("TIDEWALL_COORDINATOR_REQUEST_RATE", "1000000");
    Running::start(command)
}

/// As many services as nodes. Returns the times of one service's rolling update.
fn measure(nodes: u32) -> Times {
    println!("{nodes} simulated nodes and {} replicas:", nodes * REPLICAS);
    let scratch = Scratch::new(&*BINARY);
    let coordinator = start_coordinator(&scratch);
    let pid = coordinator.pid();
    kit::until("it listens", || coordinator.so_far().stderr.contains("listening on"));
    let token = scratch.run(&["token", "create"]).ok().stdout;
    let agents = Agents::join("127.0.0.1:7400", token.trim(), nodes);
    poll(|| agents.count_past(0) == nodes as usize);

    scratch.write("fleet.toml", (0..nodes).map(|n| service(n, 0)).collect::<String>());
    let mut apply = scratch.command(&["apply", "--yes"]);
    let sets = agents.counts.sets.load(Relaxed);
    let time = timed(|| assert!(apply.stdout(Stdio::null()).status().unwrap().success()));
    assert_eq!(agents.counts.starts.load(Relaxed), u64::from(nodes * REPLICAS));
    println!(
        "  `apply` → all acknowledged: {time:.2?}, {} wanted sets; coordinator at most {:.0} MiB",
        agents.counts.sets.load(Relaxed) - sets,
        process::peak_resident(pid)
    );

    let before = process::cpu_time(pid);
    std::thread::sleep(REST);
    let cores = (process::cpu_time(pid) - before).div_duration_f64(REST);
    println!("  at rest: {cores:.3} cores, {:.0} MiB", process::resident(pid));

    let api = Api::of(&scratch.path("fleet"));
    let updates: Times = (0..21).map(|n| timed(|| api.apply(&service(n * 7, 1)))).collect();
    println!("  a rolling update of one service's {REPLICAS} replicas: {updates}");

    let moves = || agents.counts.starts.load(Relaxed) + agents.counts.stops.load(Relaxed);
    let (before, epoch) = (moves(), agents.highest_epoch());
    kit::signal(pid, Signal::SIGKILL);
    coordinator.wait();
    let (began, coordinator) = (Instant::now(), start_coordinator(&scratch));
    poll(|| api.answers());
    let serving = began.elapsed();
    poll(|| agents.count_past(epoch) == nodes as usize);
    let in_charge = began.elapsed();
    // A move would follow the reports, which have all come by now.
    std::thread::sleep(SETTLING);
    assert!(api.is_converged());
    println!(
        "  after SIGKILL: serving in {serving:.2?}, every node has the new epoch in {in_charge:.2?}, \
         {} replicas started or stopped; at most {:.0} MiB",
        moves() - before,
        process::peak_resident(coordinator.pid())
    );
    updates
}

pub fn large_fleet() {
    let Some(network) = Namespace::with_loopback() else { return };
    let (_, most) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, most, most).unwrap();
    let [small, large] = network.within(|| [500, 5000].map(measure));
    let ratio = large.median() / small.median();
    println!("one service's change takes {ratio:.2} times as long in the larger fleet");
}
