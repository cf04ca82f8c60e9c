//! `limits`, beneath a replica's unit in the one hierarchy of cgroup v2.

use kit::DevFleet;

use crate::machines::eventually;
use crate::{Machines, apply, get, replica_on, service, settled, status_once, text};

pub fn are_enforced(machines: &Machines) {
    let limited = |limits: &str| {
        apply(machines, &service("small", "v1", &format!("placement.nodes = 'vm-2'\n{limits}")), "")
    };
    let threads = || get(machines, "small", "/threads?40").ok().stdout.parse::<u32>().unwrap();
    limited("limits = { memory = '32M', pids = 20, cpu = 0.2 }");
    let (status, worker) = (settled(machines), &machines[1]);
    assert!(!status.to_string().contains("is not enforced"), "{status}");
    assert!((1..20).contains(&threads()));

    let replica = replica_on(&status, "small", worker);
    let group = worker.sh(&format!("cut -d : -f 3 /proc/{}/cgroup", replica["pid"])).stdout;
    let group = format!("/sys/fs/cgroup{}", group.trim());
    let caps = worker.sh(&format!("cd {group}; cat memory.max pids.max cpu.max")).stdout;
    assert_eq!(caps, "33554432\n20\n20000 100000\n");
    eventually("the kernel has throttled it", || {
        get(machines, "small", "/spin?1000").ok();
        let counts = worker.sh(&format!("grep nr_throttled {group}/cpu.stat")).stdout;
        (counts != "nr_throttled 0\n").then_some(()).ok_or(counts)
    });

    get(machines, "small", "/allocate?8").ok();
    // Not through the edge, which would repeat the request.
    let too_much = worker.try_sh(&format!("curl -sS '{}/allocate?64'", text(&replica["address"])));
    assert_ne!(too_much.code, Some(0), "{too_much:?}");
    status_once(machines, "it serves again", |status| {
        status["converged"] == true
            && DevFleet::replicas_in(status, "small")[0]["failure_count"] == 1
    });
    machines[0].sh("tidewall why small/1").says("was killed for passing its memory limit of 32MiB");

    limited("");
    assert_eq!(threads(), 40, "the control");
    get(machines, "small", "/allocate?64").ok();
    worker.sh(&format!("test ! -e {group}"));
    machines[0].sh("tidewall rm small --yes");
}
