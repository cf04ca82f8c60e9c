//! The leader dies, is paused, cut off or drained, or etcd fails.

use std::collections::BTreeMap;
use std::time::Instant;

use kit::etcd::Cluster;
use kit::{DevFleet, Load, Ports, Signal, items, service, until};
use serde_json::Value;

use super::{COORDINATORS, artifact_count, await_seat, fleet_on, release, seat, settings_for};
use crate::daemon::{Daemon, Proof};
use crate::{
    Agent, Paused, await_node, await_wait, begin, each, finish, fleet, node, run, text, workers,
};

/// An update of `web` to v2 that stops at its first new replica, until the file `gate` exists.
fn begin_update(fleet: &DevFleet) -> (kit::Running, Load) {
    fleet.apply(&service("web", "v1", "replicas = 4")).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let more = format!("replicas = 4\nenv.GATE = {:?}", fleet.path("gate"));
    let update = fleet.start_apply(&release(fleet, "v2", &more));
    await_wait(fleet, "answered 503");
    (update, load)
}

fn proxy_facts(fleet: &DevFleet) -> [Value; 3] {
    let status = fleet.status();
    ["master_pid", "worker_pid", "reloads"].map(|key| status["proxies"][0][key].clone())
}

/// `--nocapture` shows how long it took.
#[track_caller]
fn await_other_leader(fleet: &DevFleet, old: &str, since: Instant) -> String {
    let status = fleet.status_once("another leads", |status| status["leader"] != old);
    println!("another led after {:.2?}", since.elapsed());
    text(&status["leader"]).into()
}

fn others(name: &str) -> Vec<&'static str> {
    COORDINATORS.into_iter().filter(|other| *other != name).collect()
}

#[test]
fn the_leader_dies_in_mid_deploy_and_another_finishes_it() {
    let etcd = Cluster::with_tls();
    let fleet = fleet_on(&etcd);
    let (update, load) = begin_update(&fleet);
    let (proxy, old) = (proxy_facts(&fleet), fleet.leader());

    // As when its host is lost: nothing starts it again.
    let no_restarts = Paused::new(fleet.dev_pid());
    kit::signal(fleet.daemon_pid(&old), Signal::SIGKILL);
    let new = await_other_leader(&fleet, &old, Instant::now());
    fleet.write("gate", "");
    update.wait().ok();
    assert_eq!(fleet.get("web.test", "/").word(0), "v2");
    await_seat(&fleet, &old, "down");
    run(&fleet, "status").ok().says(&format!("the coordinator {old} is down"));

    drop(no_restarts);
    assert_eq!(await_seat(&fleet, &old, "standby")["leader"], new);
    fleet.kill_daemons(&[&new]);
    await_other_leader(&fleet, &new, Instant::now());
    assert!(fleet.replicas("web").iter().all(|replica| replica["failure_count"] == 0));
    fleet.converged();
    assert_eq!(proxy_facts(&fleet), proxy);
    finish(load);
}

/// Short enough to wait out, and too long for a busy machine to depose the successor.
const LEASE_TO_WAIT_OUT: &str = "10s";
/// No stall of a busy machine ends it, so only the test changes the leader.
const STEADY_LEASE: &str = "30s";

fn fleet_with_lease(etcd: &Cluster, lease: &str) -> DevFleet {
    fleet().nodes(2).coordinators(3, etcd).coordinator("lease", lease).start()
}

#[test]
fn a_paused_leader_that_wakes_up_changes_nothing() {
    let etcd = Cluster::start();
    let fleet = fleet_with_lease(&etcd, LEASE_TO_WAIT_OUT);
    depose_and_bring_back(&fleet, |leader| fleet.daemon_pid(leader));
}

/// Unlike a paused one, it still hears from agents and clients all the while.
#[test]
fn a_leader_that_is_cut_off_from_etcd_changes_nothing() {
    let (etcd, ports) = (Cluster::of(1, &[]), Ports::claim());
    let fleet = fleet_with_lease(&etcd, LEASE_TO_WAIT_OUT);
    let mut gateways = BTreeMap::new();
    for (name, port) in COORDINATORS.into_iter().zip(ports.first..) {
        let (gateway, url) = etcd.gateway(port);
        let file = format!("fleet/{name}/etcd.toml");
        let direct = std::fs::read_to_string(fleet.path(&file)).unwrap();
        fleet.write(&file, direct.replace(&etcd.url(0), &url));
        gateways.insert(name, gateway);
    }
    fleet.kill_daemons(&COORDINATORS);
    fleet.converged();
    depose_and_bring_back(&fleet, |leader| gateways[leader].pid());
}

/// `process_to_pause` is given the leader's name.
fn depose_and_bring_back(fleet: &DevFleet, process_to_pause: impl Fn(&str) -> u64) {
    let (update, load) = begin_update(fleet);
    let (status, proxy, old) = (fleet.status(), proxy_facts(fleet), fleet.leader());
    let pid = fleet.daemon_pid(&old);

    // It will have news of a ready replica, in the midst of an update that another finishes.
    let paused = Paused::new(process_to_pause(&old));
    let paused_at = Instant::now();
    fleet.write("gate", "");
    let new = await_other_leader(fleet, &old, paused_at);
    let through_new = settings_for(fleet, &status, &new);
    let at_new = |line: &str| run(fleet, &format!("{line} --config {}", through_new.display()));
    update.wait().ok();
    at_new("scale web 2 --yes").ok();
    let pids = fleet.workload_pids();
    let events = at_new("events --json").ok().json();

    drop(paused);
    await_seat(fleet, &old, "standby");
    let through_old = settings_for(fleet, &status, &old);
    let relayed = kit::eventually("it relays", || {
        let run = run(fleet, &format!("status --json --config {}", through_old.display()));
        if run.code == Some(0) { Ok(run.json()) } else { Err(run) }
    });
    assert_eq!(relayed["leader"], new);
    assert_eq!(fleet.daemon_pid(&old), pid);

    // The next leader reads all from etcd, so this also shows that nothing was written there.
    fleet.kill_daemons(&[&new]);
    await_other_leader(fleet, &new, Instant::now());
    assert_eq!(fleet.workload_pids(), pids);
    let later = run(fleet, "events --json").ok().json();
    let since = |it: &&Value| !items(&events["events"]).contains(it);
    let mut news = items(&later["events"]).iter().filter(since);
    assert!(news.all(|event| text(&event["message"]).ends_with(" leads")), "{later:#}");
    assert_eq!(proxy_facts(fleet), proxy);
    finish(load);
}

#[test]
fn without_a_quorum_traffic_flows_changes_are_refused_and_all_resumes() {
    let mut etcd = Cluster::start();
    let fleet = fleet_on(&etcd);
    let (update, load) = begin_update(&fleet);
    let (proxy, daemons) = (proxy_facts(&fleet), COORDINATORS.map(|name| fleet.daemon_pid(name)));

    let first = etcd.leader();
    etcd.kill(first);
    fleet.apply(&service("other", "v1", "route = []")).ok();

    let second = (first + 1) % 3;
    etcd.kill(second);
    fleet.write("gate", "");
    kit::eventually("the leader gives up", || {
        let logs = COORDINATORS.map(|name| fleet.path(format!("fleet/{name}/output.log")));
        let logs = logs.map(|log| std::fs::read_to_string(log).unwrap());
        // A commit that was on its way may fail after that.
        let is_of_role = |line: &&str| line.contains("leading") || line.contains("standing by");
        let is_adrift =
            |log: &String| log.lines().rfind(is_of_role).unwrap().contains("has no quorum");
        logs.iter().all(is_adrift).then_some(()).ok_or(logs)
    });
    run(&fleet, "scale other 2 --yes").exits(1).says("has no quorum");
    load.await_more(100);

    etcd.revive(first);
    update.wait().ok();
    assert_eq!(fleet.get("web.test", "/").word(0), "v2");
    assert_eq!(fleet.replicas("other").len(), 1);
    run(&fleet, "scale other 2 --yes").ok();
    assert_eq!(COORDINATORS.map(|name| fleet.daemon_pid(name)), daemons);
    assert_eq!(proxy_facts(&fleet), proxy);
    finish(load);
}

#[test]
fn an_artifact_is_on_a_majority_before_its_revision_commits() {
    let etcd = Cluster::of(1, &[]);
    let fleet = fleet_with_lease(&etcd, STEADY_LEASE);
    let old = fleet.leader();
    let [holder, absent] = others(&old)[..] else { unreachable!() };
    let count = |name: &str| artifact_count(&fleet, &format!("fleet/{name}"));
    // A file in the place of the folder fails every write, as a broken disk would.
    let blobs = |name: &str| fleet.path(format!("fleet/{name}/blobs"));
    let mend =
        |name| std::fs::remove_file(blobs(name)).and_then(|()| std::fs::create_dir(blobs(name)));
    for name in [holder, absent] {
        std::fs::remove_dir(blobs(name)).and_then(|()| std::fs::write(blobs(name), "")).unwrap();
    }
    let file = release(&fleet, "v1", "placement.nodes = \"node-1\"");
    fleet.apply(&file).exits(1).says("is on 1 of 3 coordinators, which is no majority");
    assert_eq!(fleet.status()["services"], serde_json::json!([]));

    mend(holder).unwrap();
    fleet.apply(&file).ok();
    assert_eq!(count(holder), 1);

    // The one that lacks it is left to lead, and gets it for a node that lacks it too.
    let no_restarts = Paused::new(fleet.dev_pid());
    for name in [&old, holder] {
        kit::signal(fleet.daemon_pid(name), Signal::SIGTERM);
    }
    await_seat(&fleet, absent, "leader");
    mend(absent).unwrap();
    std::fs::remove_dir_all(blobs(&old)).unwrap();
    drop(no_restarts);
    until("the gaps are filled", || blobs(&old).exists() && count(absent) + count(&old) == 2);
    fleet.apply(&file.replace("node-1", "node-2")).ok();
    assert_eq!(fleet.get("web.test", "/").word(0), "v1");
}

#[test]
fn a_leader_whose_node_is_drained_hands_over_first() {
    let etcd = Cluster::of(1, &[]);
    let fleet = fleet_with_lease(&etcd, STEADY_LEASE);
    let (old, ports) = (fleet.leader(), Ports::claim());
    let _agent = Agent::start(&fleet, &old, Agent::command(&fleet, &old, &ports));
    await_node(&fleet, &old, "ready");
    fleet.apply(&service("web", "v1", "replicas = 3")).ok();
    let (pid, load) =
        (fleet.daemon_pid(&old), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));

    let drain = begin(&fleet, &format!("node drain {old}"));
    let status = fleet.status();
    assert_ne!(status["leader"], old);
    run(&fleet, &format!("op watch {drain}")).ok();
    assert!(!crate::homes(&fleet, "web").contains(&old));
    let status = await_seat(&fleet, &old, "standby");
    assert_eq!(fleet.daemon_pid(&old), pid);

    // Agents are told of all three, and curl can verify the leader through a standby.
    let stored = files::disk::load::<Value>(&fleet.path("fleet/node-1/membership.json"));
    let stored = stored.unwrap().unwrap();
    let mut known: Vec<_> = items(&stored["standbys"]).iter().map(text).collect();
    known.push(text(&stored["coordinator"]));
    let mut all = each(&status["coordinators"], "address");
    for list in [&mut known, &mut all] {
        list.sort_unstable();
    }
    assert_eq!(known, all);
    let mut curl = std::process::Command::new("curl");
    curl.current_dir(fleet.path("fleet").join(&old)).args(["-sSf", "--noproxy", "*"]);
    curl.args(["--cacert", "ca.pem", "--cert", "admin.pem", "--key", "admin.key"]);
    curl.arg(format!("https://{}/v1/status", text(&seat(&status, &old)["address"])));
    assert_eq!(kit::Running::start(curl).wait().ok().json()["leader"], status["leader"]);
    finish(load);
}

#[test]
fn a_cordoned_leader_leads_again_if_its_successor_cannot() {
    let etcd = Cluster::of(1, &[]);
    let fleet = fleet().nodes(0).proxies(0).coordinators(2, &etcd).start();
    let (able, ports) = (fleet.leader(), Ports::claim());
    let _agent = Agent::start(&fleet, &able, Agent::command(&fleet, &able, &ports));
    await_node(&fleet, &able, "ready");
    fleet.write("value", "a secret");
    run(&fleet, "secret set word --file value --yes").ok();
    let unable = others(&able)[0];
    std::fs::remove_file(fleet.path(format!("fleet/{unable}/secrets.key"))).unwrap();

    run(&fleet, &format!("node cordon {able} --yes --no-wait"));
    let log = fleet.path(format!("fleet/{unable}/output.log"));
    until("it has tried", || std::fs::read_to_string(&log).unwrap().contains("cannot lead"));
    kit::eventually("the node can be opened again", || {
        let run = run(&fleet, &format!("node uncordon {able} --yes"));
        if run.code == Some(0) { Ok(()) } else { Err(run) }
    });
    assert_eq!(fleet.leader(), able);
}

#[test]
fn a_coordinators_node_is_recycled_while_a_majority_stays() {
    let (etcd, ports) = (Cluster::of(1, &[]), Ports::claim());
    let fleet = fleet().nodes(2).proxies(0).coordinators(1, &etcd).start();
    let start = |name: &str, port: u16| {
        run(&fleet, &format!("ha join --state-dir on-{name}")).ok();
        let line = format!(
            "coordinator --settings fleet/coordinator-1/settings.toml --state-dir on-{name} \
             --name {name} --port {port}"
        );
        let running = fleet.spawn(&line.split(' ').collect::<Vec<_>>());
        await_seat(&fleet, name, "standby");
        running
    };
    let _leader = start("node-1", ports.first);
    fleet.kill_daemons(&["coordinator-1"]);
    await_seat(&fleet, "node-1", "leader");
    await_seat(&fleet, "coordinator-1", "standby");
    fleet.status_once("the nodes are matched", |it| !node(it, "node-1")["instance"].is_null());
    run(&fleet, "node recycle node-1 --yes").exits(1).says("its host runs a coordinator");

    let _third = start("spare", ports.first + 4);
    run(&fleet, "node recycle node-1 --yes").ok();
    let status = fleet.converged();
    assert_eq!(workers(&status), ["node-2", "node-3"]);
    assert_ne!(status["leader"], "node-1");
}

#[test]
fn an_agent_refuses_the_orders_of_an_earlier_epoch() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let (agent, proof) = (Daemon::agent(&fleet, "node-1"), Proof::coordinator(&fleet));
    let wanted = || agent.json("GET /v1/replicas", &proof, "");
    until("it has had an order", || wanted()["fence"].is_object());
    let mut old = wanted();
    fleet.kill_daemons(&["coordinator"]);
    until("it knows the new epoch", || wanted()["fence"]["epoch"] != old["fence"]["epoch"]);

    old["fence"]["generation"] = 1_000_000.into();
    let copy = serde_json::json!({ "source": { "folder": "/none" }, "copy": "db/1/data.1", "pass": "last", "epoch": old["fence"]["epoch"] });
    for (route, body) in
        [("PUT /v1/replicas", old.to_string()), ("POST /v1/volume/copy", copy.to_string())]
    {
        assert_eq!(agent.json(route, &proof, &body)["code"], "stale_fence", "{route}");
    }
}
