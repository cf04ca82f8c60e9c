//! A deploy goes on after a power cut, and nothing that was acknowledged is lost.

use kit::{DevFleet, items};
use serde_json::Value;

use crate::machines::{Machine, eventually};
use crate::{Machines, apply, exec, get, replica_on, settled, status_once, web};

/// A new replica is ready only on a machine that has the gate.
const GATED: &str =
    "env.GATE = '/srv/gate'\nupdate = { surge = 2, deadline = '30m' }\nsecrets = ['WORD']";

fn cut_power(machines: &mut [Machine]) {
    machines.iter_mut().for_each(Machine::cut_power);
    machines.iter_mut().for_each(Machine::power_on);
    machines.iter_mut().for_each(Machine::await_boot);
}

fn ends_with_only(machines: &Machines, operation: &str, version: &str) {
    status_once(machines, "the coordinator answers", |_| true);
    machines[0].sh(&format!("tidewall op watch {operation}"));
    let status = settled(machines);
    assert_eq!(DevFleet::replicas_in(&status, "web").len(), 2, "{status}");
    assert_eq!(status["warnings"], Value::Array(Vec::new()));
    for machine in machines {
        let address = &replica_on(&status, "web", machine)["address"];
        machine.sh(&format!("curl -fsS {address}")).says(&format!("{version} web"));
        let count = |service: &Value| {
            items(&service["replicas"]).iter().filter(|it| it["node"] == *machine.name).count()
        };
        let units = machine.sh("systemctl list-units --no-legend 'tidewall-replica@*'").stdout;
        assert_eq!(
            units.lines().count(),
            items(&status["services"]).iter().map(count).sum::<usize>(),
            "{units}"
        );
    }
    get(machines, "web", "/").ok().says(&format!("{version} web"));
    assert_eq!(get(machines, "web", "/env?WORD").ok().stdout, "hush");
    assert_eq!(get(machines, "web", "/call?DB/read?data/row").ok().stdout, "kept\n");
}

pub fn both_machines_lose_it_half_way_through_a_deploy(machines: &mut Machines) {
    exec(machines, "db", "sh -c 'echo kept >data/row; sync data/row data/'").ok();
    machines[0]
        .sh("touch /srv/gate; sync /srv/gate /srv; printf hush | tidewall secret set WORD --yes");
    let operation = apply(machines, &web("v2", GATED), "--no-wait").stdout;
    eventually("one machine serves the new version", || {
        let answer = get(machines, "web", "/");
        if answer.stdout.starts_with("v2") { Ok(()) } else { Err(answer) }
    });
    status_once(machines, "the other runs both versions", |status| {
        let is_there = |it: &&Value| it["node"] == "vm-2" && it["pid"].is_u64();
        DevFleet::replicas_in(status, "web").iter().filter(is_there).count() == 2
    });
    for machine in machines.iter() {
        machine.sh("echo lost >unsynced");
    }
    cut_power(machines);
    for machine in machines.iter() {
        // The control: the cut does lose what is only in memory.
        machine.sh("test ! -s unsynced");
    }

    for version in ["v1", "v2"] {
        eventually("both versions serve, as before the cut", || {
            let answer = get(machines, "web", "/");
            if answer.stdout.starts_with(version) { Ok(()) } else { Err(answer) }
        });
    }
    machines[1].sh("touch /srv/gate; sync /srv/gate /srv");
    ends_with_only(machines, &operation, "v2");
}

/// The artifact is new, so the coordinator must have kept that too.
pub fn the_coordinator_loses_it_as_a_deploy_begins(machines: &mut Machines) {
    machines[0].sh("echo another >>workload; rm /srv/gate; sync /srv");
    let operation = apply(machines, &web("v3", GATED), "--no-wait").stdout;
    cut_power(&mut machines[..1]);
    machines[0].sh("touch /srv/gate");
    ends_with_only(machines, &operation, "v3");
    for machine in machines.iter() {
        machine.sh("tail -q -c 8 /var/lib/tidewall/agent/replicas/*/work/workload").says("another");
    }
}
