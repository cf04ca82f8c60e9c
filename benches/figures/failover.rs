//! How long a fleet of three coordinators is without a leader.

use std::time::{Duration, Instant};

use kit::etcd::Cluster;
use kit::{DevFleet, Signal, items, service, signal};

use crate::BINARY;
use crate::times::report;

/// From the signal until a `tidewall status` has ended that names another leader.
pub fn leader_to_leader() {
    let etcd = Cluster::start();
    let fleet = DevFleet::builder(&*BINARY).coordinators(3, &etcd).start();
    fleet.apply(&service("web", "v1", "replicas = 6")).ok();
    let cases = [
        ("killed, with its host", Signal::SIGKILL, false),
        ("paused", Signal::SIGSTOP, false),
        ("killed, and started again", Signal::SIGKILL, true),
        ("stopped", Signal::SIGTERM, false),
    ];
    for (what, fault, is_restarted) in cases {
        let run = |round: u64| {
            fleet.status_once("all are up", |status| {
                items(&status["coordinators"]).iter().all(|it| it["state"] != "down")
            });
            // Past a newcomer's deference, and at varying points between two renewals.
            std::thread::sleep(Duration::from_millis(1200 + 53 * round));
            let old = fleet.leader();
            let pid = fleet.daemon_pid(&old);
            if !is_restarted {
                signal(fleet.dev_pid(), Signal::SIGSTOP);
            }
            let began = Instant::now();
            signal(pid, fault);
            fleet.status_once("another leads", |status| status["leader"] != old);
            let time = began.elapsed();
            if fault == Signal::SIGSTOP {
                signal(pid, Signal::SIGCONT);
            }
            signal(fleet.dev_pid(), Signal::SIGCONT);
            time
        };
        report(&format!("the leader is {what} → another answers"), (0..10).map(run).collect());
    }
}
