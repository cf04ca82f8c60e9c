//! Service to service, through each node's own proxy.

use kit::http::Connection;
use kit::{DevFleet, Load, items, service};

use crate::{Paused, await_wait, begin, each, finish, fleet, homes, run};

fn inner(name: &str, version: &str, more: &str) -> String {
    service(name, version, &format!("route = []\n{more}"))
}

fn local_proxies(fleet: &DevFleet) -> Vec<String> {
    let status = fleet.converged();
    let local = items(&status["proxies"]).iter().filter(|it| !each_call(it).is_empty());
    local.map(|proxy| crate::text(&proxy["name"]).into()).collect()
}

fn each_call(proxy: &serde_json::Value) -> &[serde_json::Value] {
    items(&proxy["calls"])
}

#[test]
fn internal_calls_survive_deploys_and_drains_of_either_side() {
    let fleet = fleet().nodes(3).start();
    let file = |version| {
        inner("api", version, "replicas = 2")
            + &service("web", version, "replicas = 2\nuses = [\"api\"]")
    };
    fleet.apply(&file("v1")).ok();
    let calls = [("POST", "/call?API/"), ("POST", "/call?API/"), ("POST", "/call?API/slow?300")];
    let load = Load::of(&fleet.proxies(), "web.test", &calls);
    fleet.apply(&file("v2")).ok();
    run(&fleet, "restart api --yes").ok();
    run(&fleet, "rm api --yes").exits(1).says("web uses api");
    fleet.kill_daemons(&["coordinator", "node-1", "node-2", "node-3"]);
    fleet.converged();
    for node in ["node-1", "node-2"] {
        run(&fleet, &format!("node drain {node} --yes")).ok();
    }
    assert_eq!(homes(&fleet, "web"), ["node-3"; 2]);
    assert_eq!(local_proxies(&fleet), ["node-3"]);
    assert!(load.so_far().versions.contains_key("v2"));
    finish(load);
}

#[test]
fn only_the_proxies_that_use_a_service_take_part_in_its_handovers() {
    let fleet = fleet().nodes(3).start();
    let on = |node: &str, more: &str| format!("placement.nodes = [{node:?}]\n{more}");
    let file = inner("api", "v1", &on("node-1", ""))
        + &inner("cache", "v1", &on("node-1", ""))
        + &service("web", "v1", &on("node-2", "uses = [\"api\"]"))
        + &service("blog", "v1", &on("node-3", "uses = [\"cache\"]"));
    fleet.apply(&file).ok().says("node-2: starts a proxy for its calls").says("1 proxy reload.");
    assert_eq!(local_proxies(&fleet), ["node-2", "node-3"]);
    let _silent = ["edge-1", "node-3"].map(|name| Paused::new(fleet.daemon_pid(name)));
    run(&fleet, "restart api --yes").ok();
    begin(&fleet, "restart cache");
    await_wait(&fleet, "node-3");
    assert_eq!(each(&fleet.replicas("cache").into(), "node").len(), 2);
}

#[test]
fn a_pooled_connection_survives_a_reload_and_is_closed_at_drain() {
    let fleet = fleet().nodes(1).start();
    let db = inner("db", "v1", "protocol = \"tcp\"\ndrain = \"2s\"");
    fleet.apply(&(db.clone() + &service("web", "v1", "uses = [\"db\"]"))).ok();
    let address = || {
        let [host, port] =
            ["HOST", "PORT"].map(|it| fleet.get("web.test", &format!("/env?DB_{it}")).body);
        format!("{host}:{port}").parse().unwrap()
    };
    let (first, reloads) = (address(), fleet.reloads());
    let mut pooled = Connection::open(first).unwrap();
    let old = pooled.request("GET", "db", "/", "").unwrap();

    let web = service("web", "v2", "uses = [\"db\", \"cache\"]");
    fleet.apply(&(db + &web + &inner("cache", "v1", ""))).ok().says("reload");
    assert_ne!(fleet.reloads(), reloads);
    assert_eq!(address(), first);
    assert_eq!(pooled.request("GET", "db", "/", "").unwrap(), old);

    run(&fleet, "restart db --yes").ok();
    assert!(pooled.request("GET", "db", "/", "").is_err());
    assert_ne!(kit::http::get(first, "db", "/").unwrap().word(3), old.word(3));
}

#[test]
fn an_external_server_without_a_route_is_replaced_only_by_one_that_answers() {
    let fleet = fleet().nodes(1).start();
    let [old, new] = ["old", "new"].map(|name| kit::origin::Origin::start(name, None));
    let api = |address: std::net::SocketAddr, deadline: &str| {
        format!(
            "[service.api]\nexternal = \"{address}\"\nprotocol = \"http\"\nupdate.deadline = {deadline:?}\n"
        )
    };
    fleet.apply(&(api(old.address, "1m") + &service("web", "v1", "uses = [\"api\"]"))).ok();
    let load = Load::of(&fleet.proxies(), "web.test", &[("POST", "/call?API/")]);
    let unused = kit::Ports::claim();
    let dead = ([127, 0, 0, 1], unused.first).into();
    fleet.apply(&api(dead, "4s")).exits(1).says("node-1 to route api to");
    fleet.apply(&api(new.address, "1m")).ok();
    assert_eq!(fleet.get("web.test", "/call?API/").word(0), "new");
    load.finish_without_failures();
}
