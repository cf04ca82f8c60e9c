//! What a node may do to itself around a shutdown. These need no root and no systemd.

use kit::{DevFleet, Run, service};

use crate::{fleet, homes, node_state};

fn handover(fleet: &DevFleet, node: &str, direction: &str) -> Run {
    let settings = format!("state_dir = {:?}", fleet.path(format!("fleet/{node}")));
    fleet.write("agent.toml", settings);
    fleet.run(&["handover", direction, "--settings", "agent.toml"])
}

#[test]
fn a_node_undoes_only_what_it_asked_for_itself() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&service("web", "v1", "replicas = 2")).ok();
    let state = || node_state(&fleet.status(), "node-1").unwrap().to_owned();

    fleet.run(&["node", "cordon", "node-1", "--yes"]).ok();
    handover(&fleet, "node-1", "back").ok();
    assert_eq!(state(), "cordoned");
    handover(&fleet, "node-1", "away").ok();
    assert_eq!(homes(&fleet, "web"), ["node-2", "node-2"]);
    handover(&fleet, "node-1", "back").ok();
    assert_eq!(state(), "cordoned");

    fleet.run(&["node", "uncordon", "node-1", "--yes"]).ok();
    for _ in 0..2 {
        handover(&fleet, "node-1", "away").ok();
        assert_eq!(state(), "cordoned");
    }
    handover(&fleet, "node-1", "back").ok();
    assert_eq!(state(), "ready");
    fleet.run(&["audit"]).ok().says("node node-1");
}

#[test]
fn a_handover_that_fails_is_tried_once_and_lets_the_host_go() {
    let fleet = fleet().nodes(2).start();
    let table = format!(
        "[service.picky]\ncommand = ['sh', '-c', 'test $TIDEWALL_NODE = node-1 && exec {}']\n\
         health = '/healthz'\nupdate.deadline = '5s'\n",
        kit::workload().display()
    );
    fleet.apply(&table).ok();
    assert_eq!(homes(&fleet, "picky"), ["node-1"]);

    handover(&fleet, "node-1", "away").exits(1).says("not all is handed over: operation 2 failed");
    handover(&fleet, "node-1", "away").exits(1).says("operation 2 failed");
    assert_eq!(homes(&fleet, "picky"), ["node-1"]);
    handover(&fleet, "node-1", "back").ok();
    assert_eq!(node_state(&fleet.status(), "node-1"), Some("ready"));
}
