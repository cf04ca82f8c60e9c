//! `cert rotate-ca` with several coordinators.

use std::fs;

use kit::etcd::Cluster;
use kit::{Load, Ports, Signal, service};

use super::growth::start_coordinator;
use super::{COORDINATORS, await_seat, fleet_on};
use crate::{Paused, await_wait, begin, finish, run, set_secret};

#[test]
fn leaders_die_at_each_step_and_a_coordinator_that_was_down_joins_again() {
    let etcd = Cluster::start();
    let (fleet, ports) = (fleet_on(&etcd), Ports::claim());
    set_secret(&fleet, "key", "value").ok();
    let file = service("web", "v1", "replicas = 2\nsecrets.KEY = \"key\"");
    fleet.apply(&format!("[fleet]\nlost_after = \"5m\"\n{file}")).ok();
    run(&fleet, "ha join --state-dir fourth").ok();
    let fourth = start_coordinator(&fleet, "fourth", "fourth", ports.first);
    await_seat(&fleet, "fourth", "standby");
    kit::signal(fourth.pid(), Signal::SIGTERM);
    fourth.wait();
    await_seat(&fleet, "fourth", "down");
    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?50"));
    let keys_of = |dir: &str| {
        ["ca.pem", "ca.key", "secrets.key"].map(|it| fs::read(fleet.path(dir).join(it)).unwrap())
    };
    let old = keys_of("fourth");
    let kill_leader = || {
        fleet.kill_daemons(&[fleet.leader()]);
        for name in COORDINATORS {
            fleet.status_once("all are up", |it| super::seat(it, name)["state"] != "down");
        }
    };

    // The leader has made keys that no commit names, and a standby cannot store them.
    let standby = COORDINATORS.into_iter().find(|it| *it != fleet.leader()).unwrap();
    let obstacle = fleet.path(format!("fleet/{standby}/rotation.key.new"));
    fs::create_dir(&obstacle).unwrap();
    run(&fleet, "cert rotate-ca --dry-run").ok().says("without the coordinator fourth");
    let id = begin(&fleet, "cert rotate-ca");
    await_wait(&fleet, &format!("the coordinator {standby} to store the new keys (cannot write"));
    kill_leader();
    let mut paused = Paused::new(fleet.daemon_pid("node-2"));
    fs::remove_dir(&obstacle).unwrap();
    for deed in ["trust the new CA", "get a certificate of the new CA", "drop the old CA"] {
        await_wait(&fleet, &format!("node-2 to {deed}"));
        kill_leader();
        run(&fleet, &format!("op pause {id}")).ok();
        drop(paused);
        fleet.status_once("all have taken the step", |it| {
            !it["operations"].to_string().contains(deed)
        });
        paused = Paused::new(fleet.daemon_pid("node-2"));
        run(&fleet, &format!("op resume {id}")).ok();
    }
    drop(paused);
    run(&fleet, &format!("op watch {id}"))
        .ok()
        .says("the coordinator fourth was down; run `tidewall ha join`");
    assert!(!run(&fleet, &format!("op watch {id}")).stdout.contains("warning"));
    let new = keys_of("fleet/coordinator-1");
    assert!(new.iter().zip(&old).all(|(new, old)| new != old));
    assert!(COORDINATORS.iter().all(|name| keys_of(&format!("fleet/{name}")) == new));
    assert_eq!(fleet.workload_pids(), pids);

    start_coordinator(&fleet, "fourth", "fourth", ports.first)
        .wait()
        .exits(1)
        .says("run `tidewall ha join` again");
    run(&fleet, "ha join --state-dir fourth").ok();
    let _fourth = start_coordinator(&fleet, "fourth", "fourth", ports.first);
    await_seat(&fleet, "fourth", "standby");
    assert!(keys_of("fourth") == new);
    kill_leader();
    run(&fleet, "restart web --yes").ok();
    finish(load);
}
