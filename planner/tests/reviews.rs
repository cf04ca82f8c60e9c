//! What a deployment's plan tells its reviewer, and why it is refused later.

use kit::model::{Model, apply, resources, table};
use planner::proposal::confirm;
use shared::api::plan::{Intent, MAX_UNNAMED_SERVICES};
use shared::wire::node::NodeRole;

fn project(name: &str, services: impl IntoIterator<Item = usize>) -> Intent {
    let tables: String = services.into_iter().map(|n| table(&format!("s{n:03}"), "")).collect();
    apply(&format!("project = {name:?}\n{tables}"))
}

fn with_an_edge() -> Model {
    let mut model = Model::of("ash");
    model.join("edge", NodeRole::Edge, resources("1", "1G"), "");
    model.hear_from_edges();
    model
}

#[test]
fn it_counts_the_services_of_its_own_project_that_the_file_leaves_out() {
    let mut model = Model::of("ash");
    model.carry_out(project("shop", 0..150));
    model.carry_out(project("blog", 200..203));

    let plan = model.plan(project("shop", [0, 7, 300]));
    assert_eq!(plan.unnamed_service_count, 148);
    assert_eq!(plan.unnamed_services.len(), MAX_UNNAMED_SERVICES);
    assert_eq!(plan.unnamed_services[0].as_str(), "s001");

    let plan = model.plan(project("blog", [200, 202]));
    assert_eq!(plan.unnamed_service_count, 1);
    assert_eq!(plan.unnamed_services, ["s201".parse().unwrap()]);
    assert_eq!(model.plan(project("new", [400])).unnamed_service_count, 0);
}

#[test]
fn it_forecasts_the_first_entry_of_an_empty_map() {
    let plan = with_an_edge().plan(apply(&table("web", "route = \"web.test\"")));
    let added = plan.proxies[0].ops.iter().find(|ops| ops.kind == "map_add");
    assert_eq!(added.map(|ops| ops.count), Some(1), "{:?}", plan.proxies);
}

#[test]
fn a_reload_that_it_did_not_show_is_refused_with_the_reason() {
    let (mut model, intent) = (with_an_edge(), apply(&table("web", "route = \"web.test\"")));
    let reviewed = model.plan(intent.clone());
    // As for a leader that has only just been elected.
    model.observed = Default::default();
    let refusal = confirm(&reviewed, &model.plan(intent)).unwrap_err().to_string();
    assert!(
        refusal.contains("edge would now reload (what the proxy runs is not known)"),
        "{refusal}"
    );
}

#[test]
fn a_plan_says_when_lets_encrypt_would_not_issue_all_its_certificates_in_a_week() {
    let warnings = |count: usize, domain: fn(usize) -> String| {
        let routes: Vec<_> =
            (0..count).map(|n| format!("{{ host = '{}', tls = true }}", domain(n))).collect();
        let file =
            format!("[proxy.acme]\n{}", table("web", &format!("route = [{}]", routes.join(", "))));
        let all = Model::of("ash").plan(apply(&file)).warnings;
        all.into_iter().filter(|it| it.contains("Let's Encrypt")).collect::<Vec<_>>()
    };
    assert!(
        warnings(51, |n| format!("c{n}.shop.co.uk"))[0].starts_with("51 hosts under shop.co.uk")
    );
    assert!(warnings(50, |n| format!("c{n}.shop.com")).is_empty());
    assert!(warnings(51, |n| format!("shop{n}.co.uk")).is_empty());
}
