//! What is applied is what was reviewed.

use std::fs;

use kit::{DevFleet, items, service};
use serde_json::{Value, json};

use crate::{await_wait, fleet};

fn saved(fleet: &DevFleet, text: &str) -> Value {
    fleet.write("fleet.toml", text);
    fleet.run(&["plan", "fleet.toml", "--out", "saved.plan"]).ok();
    serde_json::from_slice(&fs::read(fleet.path("saved.plan")).unwrap()).unwrap()
}

fn apply_plan(fleet: &DevFleet, plan: &Value) -> kit::Run {
    fleet.write("given.plan", plan.to_string());
    fleet.run(&["apply", "given.plan", "--yes"])
}

#[test]
fn the_same_file_again_does_nothing() {
    let fleet = fleet().nodes(2).start();
    let file = format!("[fleet]\nlost_after = \"1m\"\n{}", service("web", "v1", "replicas = 2"));
    fleet.apply(&file).ok();
    let before = fleet.converged();
    fleet.apply(&file).ok().says("No changes");
    fleet
        .apply(&format!("\u{feff}# saved on Windows\n{file}").replace('\n', "\r\n"))
        .ok()
        .says("No changes");
    fleet.run(&["scale", "web", "2"]).ok().says("No changes");
    assert_eq!(fleet.status(), before);
}

#[test]
fn a_coordinator_that_has_only_just_started_plans_as_the_last_one_did() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let before = saved(&fleet, &service("web", "v2", ""));
    assert_eq!(before["proxies"][0]["verdict"], "runtime");
    for _ in 0..3 {
        // The command keeps trying, and so reaches the next coordinator before any report does.
        kit::signal(fleet.daemon_pid("coordinator"), kit::Signal::SIGKILL);
        let after = kit::eventually("a coordinator answers", || {
            let run = fleet.run(&["plan", "fleet.toml", "--json"]);
            if run.code == Some(0) { Ok(run.json()) } else { Err(run) }
        });
        assert_eq!(after["proxies"], before["proxies"]);
    }
}

#[test]
fn a_saved_plan_needs_nothing_else_and_works_once() {
    let fleet = fleet().nodes(1).start();
    fs::create_dir(fleet.path("dist")).unwrap();
    fs::copy(kit::workload(), fleet.path("dist/workload")).unwrap();
    let file = service("web", "v1", "").replace(&format!("{:?}", kit::workload()), "\"dist\"");
    let plan = saved(&fleet, &file);
    for key in ["version", "kind", "mode", "targets", "plan_id", "executable", "moves", "blockers"]
    {
        assert!(!plan[key].is_null(), "{key} is missing");
    }
    assert_eq!(saved(&fleet, &file)["plan_id"], plan["plan_id"], "the id leaves out the time");
    assert!(fleet.replicas("web").is_empty());

    // New content under the same name is a change.
    fleet.write("dist/extra", "");
    assert_ne!(saved(&fleet, &file)["plan_id"], plan["plan_id"]);
    fs::remove_dir_all(fleet.path("dist")).unwrap();
    apply_plan(&fleet, &plan).ok();
    assert_eq!(fleet.get("web.test", "/").word(0), "v1");
    apply_plan(&fleet, &plan).exits(1).says("web has a newer revision");
}

#[test]
fn an_edited_plan_is_refused_even_if_it_is_hashed_again() {
    let fleet = fleet().nodes(2).start();
    let plan = saved(&fleet, &service("web", "v1", ""));
    for (pointer, value) in [
        ("/intent/file/services/0/count", json!({ "fixed": 2 })),
        ("/intent/file/services/0/run/env/VERSION", json!(["other"])),
        ("/intent/file/services/0/drain", json!("1s")),
        ("/changes/0/actions/0/node", json!("node-2")),
        ("/changes/0/edits", json!([])),
        ("/changes", json!([])),
        ("/targets", json!([])),
        ("/fleet_name", json!("staging")),
    ] {
        let mut edited = plan.clone();
        *edited.pointer_mut(pointer).unwrap() = value;
        apply_plan(&fleet, &edited).exits(1).says("edited");
        let hashed_again =
            serde_json::from_value::<shared::api::plan::Plan>(edited).unwrap().sealed();
        apply_plan(&fleet, &hashed_again.to_json()).exits(1).says("out of date");
    }
    assert!(fleet.replicas("web").is_empty());
    apply_plan(&fleet, &plan).ok();
}

#[test]
fn a_plan_that_the_fleet_has_outgrown_is_refused() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let plan = saved(&fleet, &service("web", "v2", ""));
    fleet.run(&["scale", "web", "2", "--yes"]).ok();
    apply_plan(&fleet, &plan).exits(1).says("web has a newer revision");

    // Another service takes the node that the plan chose.
    let plan = saved(&fleet, &service("api", "v1", "cpu = 3"));
    fleet.apply(&service("big", "v1", "cpu = 3")).ok();
    apply_plan(&fleet, &plan).exits(1).says("the actions for api would differ");

    // A change elsewhere that alters nothing leaves a plan good.
    let plan = saved(&fleet, &service("web", "v2", ""));
    fleet.run(&["restart", "big", "--yes"]).ok();
    apply_plan(&fleet, &plan).ok();
    apply_plan(&crate::fleet().nodes(1).start(), &plan).exits(1);
}

#[test]
fn a_plan_names_its_fleet_and_one_from_before_there_were_names_still_runs() {
    let fleet = fleet().nodes(1).start();
    let label = format!("dev ({})", crate::text(&fleet.status()["fleet"]));
    let cordon = fleet.run(&["node", "cordon", "node-1", "--dry-run", "--json"]).ok().json();
    assert_eq!(cordon["fleet_name"], "dev");
    let shown = fleet.run(&["node", "cordon", "node-1", "--dry-run"]).ok().stdout;
    assert!(shown.starts_with(&format!("Fleet {label}\n")), "{shown}");

    let plan: shared::api::plan::Plan = serde_json::from_value(cordon).unwrap();
    let nameless = shared::api::plan::Plan { fleet_name: None, ..plan }.sealed();
    apply_plan(&fleet, &nameless.to_json()).ok();
}

#[test]
fn nothing_changes_without_consent() {
    let fleet = fleet().nodes(1).start();
    fleet.write("fleet.toml", service("web", "v1", ""));
    fleet.run(&["apply"]).exits(2).says("start   web/1 on node-1").says("--yes");
    fleet.run(&["apply", "--dry-run", "--yes"]).ok();
    fleet.run(&["apply", "--out", "saved.plan"]).ok();
    fleet.write("package.json", "{}");
    for other in ["fleet.toml", "package.json"] {
        fleet.run(&["plan", "--out", other]).exits(2).says("is not a plan");
    }
    let loose = fleet.write("loose.plan", std::fs::read(fleet.path("saved.plan")).unwrap());
    fleet.run(&["plan", "--out", "loose.plan"]).ok();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&loose.metadata().unwrap()) & 0o777, 0o600);
    assert_eq!(fleet.run(&["apply", "--json"]).exits(2).json()["error"]["code"], "bad_input");
    assert!(fleet.replicas("web").is_empty());
    assert_eq!(fleet.run(&["apply", "--yes", "--no-wait"]).ok().stdout, "1\n");
    assert_eq!(DevFleet::replicas_in(&fleet.converged(), "web").len(), 1);
}

#[test]
fn a_second_change_to_a_service_is_refused_while_others_run_alongside() {
    let fleet = fleet().nodes(1).start();
    let first =
        fleet.start_apply(&service("web", "v1", &format!("env.GATE = {:?}", fleet.path("gate"))));
    await_wait(&fleet, "web/1 to be ready");
    // The operation does not depend on the terminal that began it.
    drop(first);
    fleet
        .run(&["scale", "web", "3", "--yes"])
        .exits(1)
        .says("operation 1 (apply) is still changing web");
    fleet.apply(&service("api", "v1", "")).ok();
    fleet.write("gate", "");
    fleet.converged();
    assert_eq!(fleet.get("web.test", "/").status, 200);
}

#[test]
fn a_file_changes_only_its_own_tables() {
    let fleet = fleet().nodes(1).start();
    let shop = |services: String| format!("project = \"shop\"\n{services}");
    fleet.apply(&shop(service("web", "v1", "") + &service("api", "v1", ""))).ok();
    fleet.apply(&service("blog", "v1", "")).ok();
    fleet.apply(&service("web", "v1", "")).exits(1).says("web.default wants web.test");

    fleet.run(&["scale", "web", "3", "--yes"]).ok();
    fleet.apply(&shop(service("web", "v2", ""))).ok().says("kept unless you pass --prune: api");
    assert_eq!(fleet.replicas("web").len(), 3, "a count set with `scale` survives");

    fleet.write("fleet.toml", shop(service("web", "v2", "replicas = \"${var.count}\"")));
    fleet.run(&["apply", "--var", "count=2", "--prune", "--yes"]).ok();
    assert_eq!(fleet.replicas("web").len(), 2);
    let names: Vec<_> =
        items(&fleet.status()["services"]).iter().map(|service| service["name"].clone()).collect();
    assert_eq!(names, ["blog", "web"]);
}
