//! Whatever a provider or the coordinator does, a node ends up deleted, in service, or visibly
//! waiting, and no instance is left without its node.

use kit::{DevFleet, Load, Run, service, until};

use crate::cloud::{Fault, Site};
use crate::{await_wait, begin, finish, homes, node, run, stalling};

fn serving(workers: usize, provider_timeout: &str, group: &str) -> (Site, Load) {
    let site = Site::start(workers, provider_timeout);
    let web = stalling(&site, "web", "v1", &format!("replicas = {workers}\ncpu = 1"));
    site.apply(&format!("[group.pool]\n{group}\n{web}")).ok();
    let load = site.load();
    (site, load)
}

#[track_caller]
fn await_replica(site: &Site, node: &str, state: &str) {
    site.status_once(&format!("a replica on {node} is {state}"), |status| {
        let replicas = DevFleet::replicas_in(status, "web");
        replicas.iter().any(|replica| replica["node"] == node && replica["state"] == state)
    });
}

#[track_caller]
fn await_output(site: &Site, line: &str, text: &str) {
    kit::eventually(text, || {
        let run = run(site, line).ok();
        if run.stdout.contains(text) { Ok(()) } else { Err(run) }
    });
}

/// Shortens the deadline only now, so that it cannot pass before what the test is about.
#[track_caller]
fn run_out_of_time(site: &Site, operation: &str) -> Run {
    site.apply("[group.pool]\ndeadline = \"1s\"\nmax = 2").ok();
    let watch = run(site, &format!("op watch {operation}")).exits(1);
    site.apply("[group.pool]\nmax = 2").ok();
    watch
}

fn release(site: &Site, file: &str) {
    std::fs::remove_file(site.path(file)).unwrap();
}

#[test]
fn the_coordinator_is_killed_at_each_step_of_a_recycle() {
    let (mut site, load) = serving(2, "90s", "");
    let held = ["detach", "pre_drain", "terminate"].map(|action| (action, Fault::Hangs));
    site.cloud().faults.extend(held);
    site.cloud().boots = false;
    site.write("web.start", "");
    site.write("web.stop", "");
    // Once before the call takes effect, and once after.
    let kill_around = |site: &mut Site, action| {
        site.await_calls(&format!("{action} vm-1"), 1);
        site.kill_coordinator(|cloud| cloud.faults.extend([(action, Fault::LosesItsAnswer)]));
        site.await_calls(&format!("{action} vm-1"), 2);
        site.kill_coordinator(|cloud| cloud.faults.retain(|other, _| *other != action));
    };

    let recycle = begin(&site, "node recycle vm-1");
    kill_around(&mut site, "detach");
    await_wait(&site, "a replacement to join");
    site.kill_coordinator(|cloud| cloud.boots = true);
    kill_around(&mut site, "pre_drain");
    await_replica(&site, "vm-3", "starting");
    site.kill_coordinator(|_| {});
    release(&site, "web.start");
    await_replica(&site, "vm-1", "stopping");
    site.kill_coordinator(|_| {});
    await_replica(&site, "vm-1", "stopping");
    load.await_more(200);
    assert!(site.cloud().runs_a_replica("vm-1"));
    assert!(!site.cloud().calls.contains(&"terminate vm-1".into()));
    release(&site, "web.stop");
    kill_around(&mut site, "terminate");

    run(&site, &format!("op watch {recycle}")).ok();
    assert_eq!(site.settled(), ["vm-2", "vm-3"]);
    assert_eq!(site.cloud().launched, 3);
    finish(load);
}

#[test]
fn the_coordinator_is_killed_at_each_step_of_a_scale_down() {
    let (mut site, load) = serving(2, "90s", "");
    site.cloud().faults.extend([("pre_drain", Fault::Hangs), ("terminate", Fault::LosesItsAnswer)]);
    site.write("web.start", "");
    site.write("web.stop", "");
    site.apply("[group.pool]\nscale_down = { after = \"1s\" }").ok();
    await_output(&site, "node ls", "unneeded");
    site.kill_coordinator(|_| {});
    site.await_calls("pre_drain vm-2", 1);
    site.kill_coordinator(|cloud| cloud.faults.retain(|action, _| *action != "pre_drain"));
    await_replica(&site, "vm-1", "starting");
    site.kill_coordinator(|_| {});
    release(&site, "web.start");
    await_replica(&site, "vm-2", "stopping");
    site.kill_coordinator(|_| {});
    release(&site, "web.stop");
    site.await_calls("terminate vm-2", 1);
    site.kill_coordinator(|cloud| cloud.faults.clear());

    assert_eq!(site.settled(), ["vm-1"]);
    assert_eq!(site.cloud().launched, 2);
    finish(load);
}

#[test]
fn a_call_that_fails_returns_the_node_until_it_is_to_be_terminated() {
    let (site, load) = serving(2, "90s", "");
    let replicas = site.replicas("web");
    site.cloud().faults.insert("detach", Fault::Fails);
    let recycle = begin(&site, "node recycle vm-1");
    await_wait(&site, "the cloud is out of order");
    run_out_of_time(&site, &recycle).says("the cloud is out of order");
    assert_eq!(site.settled(), ["vm-1", "vm-2"]);
    assert_eq!(site.replicas("web"), replicas);
    run(&site, "why vm-1").ok().says("could not detach vm-1");

    site.cloud().faults = [("terminate", Fault::Fails)].into();
    let recycle = begin(&site, "node recycle vm-1");
    await_output(&site, "why vm-1", "could not terminate vm-1");
    run(&site, "node ls").ok().says("deleting (requested)").says("the cloud is out of order");
    run(&site, &format!("op abort {recycle} --yes")).exits(1).says("past the point of return");
    run(&site, &format!("op watch {recycle}")).exits(1).says("past the point of return");
    run(&site, "node uncordon vm-1 --yes").exits(1);
    site.cloud().faults.clear();
    assert_eq!(site.settled(), ["vm-2", "vm-3"]);
    finish(load);
}

#[test]
fn a_call_that_hangs_is_cut_off_shown_and_made_again() {
    let (site, load) = serving(1, "1s", "");
    site.cloud().faults.extend([("pre_drain", Fault::Hangs), ("terminate", Fault::Hangs)]);
    let recycle = begin(&site, "node recycle vm-1");
    await_output(&site, "why vm-1", "could not prepare vm-1 for its drain: no answer within 1s");
    run(&site, &format!("op abort {recycle} --yes")).ok();
    assert_eq!(site.settled(), ["vm-1", "vm-2"]);
    assert_eq!(homes(&site, "web"), ["vm-1"]);

    // The replacement that had joined is used, and the group ends at its first size.
    site.cloud().faults.remove("pre_drain");
    let recycle = begin(&site, "node recycle vm-1");
    await_output(&site, "group ls", "could not terminate vm-1: no answer within 1s");
    site.cloud().faults.clear();
    run(&site, &format!("op watch {recycle}")).ok();
    assert_eq!(site.settled(), ["vm-2"]);
    finish(load);
}

#[test]
fn a_host_that_never_joins_is_terminated_and_the_group_returns_to_its_size() {
    let (site, load) = serving(1, "90s", "max = 2");
    let replicas = site.replicas("web");
    site.cloud().boots = false;
    for (change, launched) in [("scale web 6", 2), ("node recycle vm-1", 3)] {
        let operation = begin(&site, change);
        until("a host is launched", || site.cloud().launched == launched);
        run_out_of_time(&site, &operation).says("no new host of group pool joined");
        assert_eq!(site.settled(), ["vm-1"]);
        assert_eq!(site.cloud().launched, launched);
        assert_eq!(site.replicas("web"), replicas);
    }
    finish(load);
}

#[test]
fn protecting_a_node_midway_takes_it_back_and_holds_up_no_other() {
    let (site, load) = serving(2, "90s", "recycle.surge = 2");
    site.cloud().faults.insert("terminate", Fault::Fails);
    begin(&site, "node recycle vm-2");
    await_wait(&site, "could not terminate vm-2");
    site.cloud().boots = false;
    let recycle = begin(&site, "node recycle vm-1");
    site.await_calls("detach vm-1", 1);
    run(&site, "node protect vm-1 --yes").ok().says("this calls off the removal of vm-1");

    // That another instance cannot be terminated leaves nothing of this roll-back undone.
    let watch = run(&site, &format!("op watch {recycle}")).exits(1).says("it is protected");
    assert!(!watch.stderr.contains("has not finished"), "{watch:?}");
    site.cloud().faults.clear();
    assert_eq!(site.settled(), ["vm-1", "vm-3"]);
    let groups = run(&site, "group ls").ok();
    assert!(!groups.stdout.contains("rests"), "{groups:?}");
    run(&site, "node recycle vm-1 --yes").exits(1).says("it is protected");
    finish(load);
}

#[test]
fn the_host_of_the_coordinator_is_never_deleted() {
    let site = Site::start(0, "90s");
    site.cloud().shares_host = false;
    site.add_workers(1);
    site.cloud().shares_host = true;
    site.add_workers(2);
    let web = service("web", "v1", "cpu = 3\nplacement.nodes = [\"vm-2\"]");
    site.apply(&web).ok();
    site.apply("[group.pool]\nscale_down = { after = \"1s\" }").ok();

    until("the other empty node is gone", || site.cloud().names().len() < 3);
    assert_eq!(site.settled(), ["vm-1", "vm-2"]);
    assert_eq!(node(&site.status(), "vm-1")["verdict"], "runs_control_plane");
    run(&site, "node recycle vm-1 --yes").exits(1).says("its host runs a coordinator");
}
