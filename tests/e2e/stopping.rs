//! How a program is asked to stop, and what is said when it has to be made to.

use kit::{DevFleet, service, until};

use crate::{Held, fleet, run};

/// A shell script that makes the file `up` once its traps are set.
fn worker(fleet: &DevFleet, script: &str, more: &str) -> String {
    let script = format!("cd {}; {script}", fleet.path("").display());
    format!(
        "[service.jobs]\ncommand = ['sh', '-c', {script:?}]\nport = false\nhealth.min_uptime = '0s'\n{more}"
    )
}

fn deploy(fleet: &DevFleet, file: &str) -> kit::Run {
    let applied = fleet.apply(file).ok();
    until("it is up", || fleet.path("up").exists());
    applied
}

#[test]
fn only_the_main_process_gets_the_stop_signal_and_the_rest_once_it_has_gone() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let child = "(trap 'echo child >>order; exit' USR1; touch up; while :; do sleep 0.05; done) &";
    let script = format!("trap 'sleep 0.3; echo parent >>order; exit' USR1; {child} wait");
    deploy(&fleet, &worker(&fleet, &script, "stop_signal = 'usr1'\nstop_grace = '10m'"));
    let removal = run(&fleet, "rm jobs --yes").ok();
    assert_eq!(std::fs::read_to_string(fleet.path("order")).unwrap(), "parent\nchild\n");
    assert!(!removal.stdout.contains("killed"), "{removal:?}");
}

#[test]
fn the_plan_names_the_limits_and_the_last_line_what_they_cost() {
    let fleet = fleet().nodes(1).start();
    let stubborn = worker(
        &fleet,
        "trap '' TERM; touch up; exec sleep 600",
        "stop_grace = '200ms'\ndrain = '1m'",
    );
    deploy(&fleet, &(service("web", "v1", "drain = '470ms'") + &stubborn))
        .says("`stop_grace` gives it time");
    let _held = [(); 2].map(|()| Held::begin(&fleet, fleet.proxy(0), "web.test"));

    fleet.write("fleet.toml", service("web", "v2", "drain = '470ms'"));
    let applied = run(&fleet, "apply --prune --yes").ok();
    let applied = applied.says("470ms for its open connections").says("gets 200ms to exit");
    let last = applied.stdout.lines().last().unwrap();
    let cost =
        "but 2 connections were cut after `drain`, and 1 replica was killed after `stop_grace`.";
    assert!(last.contains(cost), "{applied:?}");
}

#[test]
fn a_container_gets_its_stop_signal_and_its_kill_is_reported() {
    if !kit::docker::is_available() {
        return;
    }
    let image = kit::docker::Image::of_workload("v1", "");
    let fleet = fleet().nodes(1).proxies(0).start();
    let file = |name: &str, more: &str| {
        format!(
            "[service.{name}]\nimage.local = {:?}\nport = false\n{more}\n\
             command = ['sh', '-c', 'trap exit USR1; trap : TERM; : >/up; while :; do busybox sleep 0.1; done']\n\
             health = {{ min_uptime = '0s', command = ['busybox', 'test', '-e', '/up'] }}\n",
            image.name
        )
    };
    fleet
        .apply(
            &(file("polite", "stop_signal = 'SIGUSR1'\nstop_grace = '10m'")
                + &file("deaf", "stop_grace = '1s'")),
        )
        .ok();
    assert!(!run(&fleet, "rm polite --yes").ok().stdout.contains("killed"));
    run(&fleet, "rm deaf --yes").ok().says("1 replica was killed");
}
