//! Servers that are only busy: their checks wait in line behind the requests, and time out.

use kit::Load;

use super::{GUNICORN, fleet_with, gunicorn};
use crate::{finish, pid};

/// gunicorn serves one request at a time, so each of three has a line of 12 s, and a check has 5 s.
/// Even if all were to wait for one, they would be within `timeouts.response`.
const CLIENT_COUNT: usize = 120;
const REQUEST: (&str, &str) = ("POST", "/slow?300");

#[test]
fn three_gunicorns_whose_checks_time_out_fail_no_request_and_are_not_restarted() {
    let Some(fleet) = fleet_with(&[GUNICORN]) else { return };
    fleet.apply(&gunicorn("v1", "replicas = 3\nroute = \"shop.test\"")).ok();
    let (before, edges) = (fleet.workload_pids(), fleet.proxies());
    let pids: Vec<_> = fleet.replicas("shop").iter().map(pid).collect();

    let load = Load::of(&edges, "shop.test", &vec![REQUEST; CLIENT_COUNT / edges.len()]);
    kit::until("a replica has missed its checks", || {
        assert!(pids.iter().all(|pid| kit::is_running(*pid)), "a busy replica was stopped");
        fleet.replicas("shop").iter().any(|replica| replica["state"] == "unhealthy")
    });
    // The others follow, as they are left with its share.
    load.await_more(CLIENT_COUNT as u64 / 2);
    finish(load);
    assert_eq!(fleet.workload_pids(), before);
}
