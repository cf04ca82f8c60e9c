//! Every example in the repository deploys and serves.

use kit::{Load, repository};

use crate::fleet;

fn example(name: &str) -> String {
    repository().join("examples").join(name).join("fleet.toml").to_str().unwrap().to_owned()
}

#[test]
fn hello_is_served_by_the_time_dev_is_ready() {
    let fleet = fleet().arguments(&[&example("hello"), "--var", "version=v1"]).start();
    assert!(fleet.get("localhost:8080", "/").body.starts_with("v1 from hello/"));
}

#[test]
fn programs_that_we_did_not_write_restart_without_a_failed_request() {
    let fleet = fleet().start();
    for (name, service, text) in
        [("static-site", "site", "python3 -m http.server"), ("nginx", "nginx", "Served by nginx")]
    {
        fleet.run(&["apply", &example(name), "--yes"]).ok();
        let host = format!("{service}.localhost");
        assert!(fleet.get(&host, "/").body.contains(text));
        let load = Load::of(&fleet.proxies(), &host, &[("GET", "/"), ("GET", "/index.html")]);
        fleet.run(&["restart", service, "--yes"]).ok();
        load.finish_without_failures();
    }
}
