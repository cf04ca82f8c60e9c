//! Tidewall beside Nomad and Traefik: the same program, load and steps, on three nodes each.

mod floor;
mod nomad;
mod tidewall;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use kit::Load;
use kit::http::Connection;
use kit::network::Namespace;

use crate::process;
use crate::times::{Times, poll, timed};

const NODES: usize = 3;
const REST: Duration = Duration::from_secs(30);

trait Orchestrator {
    fn proxy(&self) -> SocketAddr;
    /// Returns once it is accepted.
    fn submit(&mut self, name: &str, version: &str, replicas: usize);
    /// Until the last submission has succeeded, and its old replicas are gone.
    fn await_rollout(&self, name: &str);
    fn remove(&self, name: &str);
    /// Until nothing runs there.
    fn drain(&self, node: usize);
    fn uncordon(&self, node: usize);
    /// The server, and then each agent.
    fn daemons(&self) -> Vec<u64>;
}

struct UnderLoad {
    times: Times,
    sent: u64,
    failed: usize,
}

struct Figures {
    idle_agent: f64,
    first_answer: Times,
    update: UnderLoad,
    drain: UnderLoad,
    hundred: Times,
    control_memory: f64,
}

/// Until that many slots have answered through the proxy.
fn await_slots(fleet: &dyn Orchestrator, name: &str, count: usize) {
    let (mut client, mut slots) = (Connection::open(fleet.proxy()).unwrap(), BTreeSet::new());
    let mut is_new = |slots: &mut BTreeSet<String>| {
        let response = client.request("GET", &format!("{name}.test"), "/", "").unwrap();
        if response.header("connection") == Some("close") {
            client = Connection::open(fleet.proxy()).unwrap();
        }
        response.status == 200 && slots.insert(response.word(2).into())
    };
    poll(|| {
        for _ in 0..slots.len().max(1) {
            is_new(&mut slots);
        }
        slots.len() == count
    });
}

fn time_to_serve(fleet: &mut dyn Orchestrator, name: &str, replicas: usize) -> Duration {
    let time = timed(|| {
        fleet.submit(name, "v0", replicas);
        await_slots(fleet, name, replicas);
    });
    fleet.await_rollout(name);
    time
}

fn first_answers(fleet: &mut dyn Orchestrator) -> Times {
    let run = |number| {
        let name = format!("new{number}");
        let time = time_to_serve(fleet, &name, 1);
        fleet.remove(&name);
        // Longer than the pause that either side keeps between two changes of its proxy.
        std::thread::sleep(Duration::from_millis(1200));
        time
    };
    (0..15).map(run).collect()
}

/// Each run has six fresh replicas, two on each node.
fn under_load(
    fleet: &mut dyn Orchestrator,
    stem: &str,
    change: impl Fn(&mut dyn Orchestrator, &str),
) -> UnderLoad {
    let (mut sent, mut failed) = (0, 0);
    let run = |number| {
        let name = format!("{stem}{number}");
        time_to_serve(fleet, &name, 6);
        let mut requests = vec![("GET", "/"), ("GET", "/"), ("POST", "/"), ("POST", "/")];
        requests.extend([("POST", "/slow?1000"); 4]);
        let load = Load::of(&[fleet.proxy()], &format!("{name}.test"), &requests);
        poll(|| load.so_far().slow >= 4);
        let time = timed(|| change(fleet, &name));
        let tally = load.finish();
        (sent, failed) = (sent + tally.sent, failed + tally.failures.len());
        fleet.uncordon(0);
        fleet.remove(&name);
        time
    };
    UnderLoad { times: (0..9).map(run).collect(), sent, failed }
}

fn control_memory(fleet: &dyn Orchestrator) -> f64 {
    let daemons = fleet.daemons();
    let helpers = daemons.iter().flat_map(|daemon| process::helpers(*daemon));
    let helpers: Vec<_> = helpers.map(process::proportional).collect();
    assert!(helpers.len() >= 100, "only {} helpers were found", helpers.len());
    daemons.into_iter().map(process::resident).chain(helpers).sum()
}

fn measure(fleet: &mut dyn Orchestrator) -> Figures {
    let first_answer = first_answers(fleet);
    std::thread::sleep(REST);
    let agents = fleet.daemons().into_iter().skip(1).take(NODES);
    let idle_agent = agents.map(process::resident).sum::<f64>() / NODES as f64;
    let update = under_load(fleet, "update", |fleet, name| {
        fleet.submit(name, "v1", 6);
        fleet.await_rollout(name);
    });
    let drain = under_load(fleet, "drain", |fleet, _| fleet.drain(0));
    let mut memory = 0.0;
    let hundred = |number| {
        let name = format!("many{number}");
        let time = time_to_serve(fleet, &name, 100);
        if number == 0 {
            std::thread::sleep(REST);
            memory = control_memory(fleet);
        }
        fleet.remove(&name);
        time
    };
    let hundred = (0..3).map(hundred).collect();
    Figures { idle_agent, first_answer, update, drain, hundred, control_memory: memory }
}

fn compare(what: &str, ours: &Times, theirs: &Times) {
    let ratio = theirs.median() / ours.median();
    println!("{what}: {ratio:.1} times faster\n  Tidewall {ours}\n  Nomad    {theirs}");
}

/// With `TIDEWALL_BENCH_ALONE` set, both columns are Tidewall's, which takes a fifth of the time.
pub fn side_by_side() {
    let Some(network) = Namespace::with_loopback() else { return };
    let [Some(new), Some(old)] = ["3.4", "2.6"].map(kit::haproxy::branch) else { return };
    network.within(|| {
        println!("the program and HAProxy 3.4's socket alone: {}", floor::first_answers(&new));
        let with_reload = first_answers(&mut tidewall::Tidewall::start(old));
        let ours = measure(&mut tidewall::Tidewall::start(new));
        let peer = std::env::var_os("TIDEWALL_BENCH_ALONE").is_none();
        let theirs = peer.then(|| measure(&mut nomad::Nomad::start()));
        let theirs = theirs.as_ref().unwrap_or(&ours);
        compare("a new service → first 200", &ours.first_answer, &theirs.first_answer);
        compare("the same with HAProxy 2.6", &with_reload, &theirs.first_answer);
        for (what, ours, theirs) in [
            ("rolling update of 6", &ours.update, &theirs.update),
            ("drain of 1 node in 3", &ours.drain, &theirs.drain),
        ] {
            compare(what, &ours.times, &theirs.times);
            let failed = |it: &UnderLoad| format!("{} of {}", it.failed, it.sent);
            println!("  failed: Tidewall {}, Nomad {}", failed(ours), failed(theirs));
        }
        compare("0 → 100 replicas serving", &ours.hundred, &theirs.hundred);
        for (what, ours, theirs) in [
            ("an idle agent", ours.idle_agent, theirs.idle_agent),
            ("all control processes with 100 replicas", ours.control_memory, theirs.control_memory),
        ] {
            let ratio = theirs / ours;
            println!("{what}: 1/{ratio:.1}; Tidewall {ours:.1} MiB, Nomad {theirs:.1} MiB");
        }
    });
}
