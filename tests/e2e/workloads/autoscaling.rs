//! A service's count follows its load, between its bounds.

use kit::{DevFleet, Load, service};

use crate::{finish, fleet, run};

#[track_caller]
fn await_count(fleet: &DevFleet, count: usize) {
    fleet.status_once(&format!("it has {count} replicas"), |status| {
        status["converged"] == true && DevFleet::replicas_in(status, "web").len() == count
    });
}

#[test]
fn replicas_follow_the_requests_in_flight_and_the_cpu() {
    let fleet = fleet().nodes(2).start();
    let file = |target: &str| {
        let rule = format!("min = 1, max = 3, {target}, up_after = \"1s\", down_after = \"2s\"");
        service("web", "v1", &format!("replicas = {{ {rule} }}"))
    };
    for (target, request) in [("in_flight = 1", "/slow?300"), ("cpu = 0.01", "/spin?5")] {
        fleet.apply(&file(target)).ok();
        let heavy = Load::of(&fleet.proxies(), "web.test", &[("POST", request); 6]);
        await_count(&fleet, 3);
        fleet.apply(&file(target)).ok().says("No changes");
        finish(heavy);
        await_count(&fleet, 1);
    }
    run(&fleet, "audit").ok().says("autoscaler");
}
