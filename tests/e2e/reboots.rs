//! Nodes are rebooted in place. A `dev` node only restarts its own processes.

use std::fs;

use kit::{DevFleet, Load, Ports, Signal, http, is_running, service, until};

use crate::{Agent, Held, await_node, await_wait, finish, fleet, homes, node, pid, run};

/// A group's table, whose maintenance command notes its node in the file `maintained`.
fn maintenance(fleet: &DevFleet, group: &str, script: &str) -> String {
    let script =
        format!("cd {}; echo $TIDEWALL_NODE >> maintained; {script}", fleet.path("").display());
    format!(
        "[group.{group}.reboot]\nwhen_required = true\ncommand = [\"sh\", \"-c\", {script:?}]\n"
    )
}

fn maintained(fleet: &DevFleet) -> Vec<String> {
    let names = fs::read_to_string(fleet.path("maintained")).unwrap_or_default();
    names.lines().map(String::from).collect()
}

#[test]
fn an_edge_and_the_workers_reboot_one_by_one() {
    let mut fleet = fleet().nodes(2).proxies(2).start();
    let stall = "until rm go-$TIDEWALL_NODE 2>/dev/null; do sleep 0.02; done";
    let file = [
        "[proxy]\nready_path = \"/_ready\"\ndrain.quiet = \"300ms\"\n".into(),
        maintenance(&fleet, "dev", stall),
        service("web", "v1", "replicas = 2"),
    ];
    fleet.apply(&file.concat()).ok();
    let names = ["edge-1", "node-1", "node-2"];
    let (agents, haproxy) =
        (names.map(|name| fleet.daemon_pid(name)), fleet.status()["proxies"][0].clone());
    let [leaving, load] =
        [0, 1].map(|index| Load::mixed(&[fleet.proxy(index)], "web.test", "/slow?100"));
    let held = Held::begin(&fleet, fleet.proxy(0), "web.test");
    let ready = || http::get(fleet.proxy(0), "10.1.2.3", "/_ready").unwrap().status;

    let reboot = fleet.spawn(&["node", "reboot", "edge-1", "node-1", "node-2", "--yes"]);
    // As a load balancer would.
    until("the edge asks for no more traffic", || ready() == 503);
    finish(leaving);
    await_wait(&fleet, "1 request in flight");
    held.succeeds();

    for (turn, name) in names.into_iter().enumerate().skip(1) {
        until("its maintenance runs", || maintained(&fleet).len() == turn);
        assert!(homes(&fleet, "web").iter().all(|home| home != name));
        assert_eq!(agents.map(is_running), [0, 1, 2].map(|index| index >= turn));
        assert_eq!(ready(), 200);
        fleet.kill_daemons(&["coordinator"]);
        fleet.write(&format!("go-{name}"), "");
    }
    reboot.wait().ok();
    assert_eq!(maintained(&fleet), ["node-1", "node-2"]);
    assert_eq!(agents.map(is_running), [false; 3]);
    assert!(!is_running(haproxy["master_pid"].as_u64().unwrap()));
    assert!(names.iter().all(|name| node(&fleet.converged(), name)["state"] == "ready"));
    assert_eq!(fleet.get("web.test", "/").status, 200);
    finish(load);
    fleet.stop(Signal::SIGTERM).ok().says("node-2 is rebooting");
}

#[test]
fn the_first_failure_stops_the_run_and_the_reboots_that_hosts_ask_for() {
    let fleet = fleet().nodes(3).start();
    let table = maintenance(&fleet, "dev", "test -e mended || { echo no space left; exit 3; }");
    fleet.apply(&(table + &service("web", "v1", "replicas = 3"))).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let agents = ["node-1", "node-2", "node-3"].map(|name| fleet.daemon_pid(name));
    let second = pid(&fleet.replicas("web")[1]);
    run(&fleet, "node reboot edge-1 --yes").exits(1).says("the last");

    let failed = run(&fleet, "node reboot node-1 node-2 --yes").exits(1);
    failed.says("on node-1 exited with status 3").says("| no space left");
    assert_eq!(node(&fleet.converged(), "node-1")["state"], "cordoned");
    assert!(is_running(second));

    fleet.write("mended", "");
    let file = fleet.write("fleet/node-3/reboot-required", "");
    fleet.status_once("it asks", |status| node(status, "node-3")["reboot_required"] == true);
    run(&fleet, "node uncordon node-1 --yes").ok();
    run(&fleet, "group ls").ok().says("until `tidewall resume`");
    assert_eq!(maintained(&fleet), ["node-1"]);

    run(&fleet, "resume").ok();
    until("the file is gone", || !file.exists());
    fleet.converged();
    assert_eq!(maintained(&fleet), ["node-1", "node-3"]);
    assert_eq!(agents.map(is_running), [true, true, false]);
    finish(load);
}

#[test]
fn dev_resumes_although_a_node_reboots_as_it_starts() {
    let mut fleet = fleet().nodes(1).start();
    fleet.apply("[group.dev]\nreboot.when_required = true").ok();
    fleet.stop(Signal::SIGINT).ok();
    let file = fleet.write("fleet/node-1/reboot-required", "");
    fleet.resume();
    until("the file is gone", || !file.exists());
    assert_eq!(node(&fleet.converged(), "node-1")["state"], "ready");
}

#[test]
fn an_agent_without_a_way_to_reboot_is_refused_and_one_whose_command_fails_stays_drained() {
    let (fleet, ports) = (fleet().nodes(1).proxies(0).start(), [Ports::claim(), Ports::claim()]);
    let join = |name: &str, settings: &str, ports| {
        let mut command = Agent::command(&fleet, name, ports);
        command.arg("--settings").arg(fleet.write(&format!("{name}.toml"), settings));
        let agent = Agent::start(&fleet, name, command);
        await_node(&fleet, name, "ready");
        agent
    };
    let _agents = [join("plain", "", &ports[0]), join("broken", "reboot = [\"false\"]", &ports[1])];
    run(&fleet, "node reboot plain --yes").exits(1).says("no `reboot` setting");
    run(&fleet, "node reboot broken --yes").exits(1).says("broken could not reboot");
    assert_eq!(node(&fleet.converged(), "broken")["state"], "cordoned");
}
