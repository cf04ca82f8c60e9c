//! The example configuration and alerts, in a real Prometheus, and what the metrics count.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use kit::tls::TestCa;
use kit::{DevFleet, Running, Signal, eventually, items, repository, service};
use serde_json::Value;

use crate::daemon::{Daemon, Proof};
use crate::{BRANCHES, Held, fleet, fleet_on, pid, run, text};

fn example(name: &str) -> String {
    fs::read_to_string(repository().join("examples/monitoring").join(name)).unwrap()
}

fn start(dir: &std::path::Path, line: &str) -> Running {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(dir);
    Running::start(command)
}

fn has_prometheus() -> bool {
    let found = Command::new("promtool").arg("--version").output().is_ok();
    found || {
        kit::skip("Prometheus");
        false
    }
}

#[test]
fn every_alert_is_quiet_until_its_fault_and_then_fires() {
    if has_prometheus() {
        let dir = repository().join("examples/monitoring");
        start(&dir, "promtool check rules alerts.yml").wait().ok();
        start(&dir, "promtool test rules alerts.test.yml").wait().ok();
    }
    let (alerts, tests) = (example("alerts.yml"), example("alerts.test.yml"));
    for name in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("- alertname: {name}\n")), "{name} has no test");
    }
}

fn query(prometheus: SocketAddr, query: &str) -> Vec<Value> {
    let output = Command::new("curl")
        .args(["-q", "-s", "--noproxy", "*", "--data-urlencode", &format!("query={query}")])
        .arg(format!("http://{prometheus}/api/v1/query"))
        .output();
    let answer: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap_or_default();
    answer["data"]["result"].as_array().cloned().unwrap_or_default()
}

#[test]
fn prometheus_finds_and_scrapes_a_fleet_with_the_example_and_a_read_token() {
    let Some(fleet) = fleet_on(&BRANCHES).filter(|_| has_prometheus()) else { return };
    let fleet = fleet.nodes(2).start();
    fleet.write("site.pem", TestCa::new().issue(&["web.test"]));
    let web = service("web", "v1", "volumes.data = \"data\"\nstandby = 1\nmax_freeze = \"20s\"");
    let backups = crate::backups_to(&fleet, fleet.path("repository").to_str().unwrap());
    fleet.apply(&(web + &backups + "[proxy]\ncertificates = \"site.pem\"")).ok();
    run(&fleet, "volume backup").ok();
    fleet.status_once("the standby has a copy", |it| {
        it["volumes"][0]["standbys"][0]["copied_at"].is_string()
    });
    for proxy in fleet.proxies() {
        assert_eq!(kit::http::get(proxy, "web.test", "/").unwrap().status, 200);
        assert_eq!(kit::http::get(proxy, "other.test", "/metrics").unwrap().status, 404);
    }

    let coordinator = Daemon::coordinator(&fleet);
    let settings =
        example("prometheus.yml").replace("10.0.0.1:7400", &coordinator.address.to_string());
    fleet.write("prometheus.yml", settings.replace("15s", "2s"));
    fleet.write("alerts.yml", example("alerts.yml"));
    fleet.write(
        "tidewall.token",
        run(&fleet, "token create --role read --name prometheus").ok().stdout,
    );
    fs::copy(fleet.path("fleet/coordinator/ca.pem"), fleet.path("tidewall-ca.pem")).unwrap();
    start(&fleet.path(""), "promtool check config prometheus.yml").wait().ok();
    let address = SocketAddr::from(([127, 0, 0, 1], fleet.ports.first + 9));
    let flags = format!(
        "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={address}"
    );
    let prometheus = start(&fleet.path(""), &format!("prometheus {flags}"));

    let edges = fleet.proxies().len();
    eventually("every daemon and every HAProxy is scraped", || {
        let up = query(address, "up == 1");
        (up.len() == 3 + 2 * edges)
            .then_some(())
            .ok_or_else(|| (query(address, "up"), prometheus.so_far()))
    });
    let served = r#"haproxy_backend_http_responses_total{proxy="svc.web",code="2xx"} == 1"#;
    assert_eq!(query(address, served).len(), edges);
    assert_eq!(
        query(address, r#"tidewall_replicas_ready{instance="node-1",group="dev"} == 1"#).len(),
        1
    );
    assert!(query(address, "haproxy_server_status").is_empty(), "`scope` is ignored");

    let scraped = query(address, r#"count by (__name__) ({__name__=~"(tidewall|haproxy)_.*"})"#);
    let scraped: BTreeSet<_> =
        scraped.iter().map(|series| text(&series["metric"]["__name__"])).collect();
    let alerts = example("alerts.yml");
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("tidewall_") || word.starts_with("haproxy_")) {
        assert!(scraped.contains(name), "an alert uses {name}, which nothing exports");
    }
    let manual = fs::read_to_string(repository().join("docs/monitoring.md")).unwrap();
    for name in scraped.iter().filter_map(|name| name.strip_prefix("tidewall_")) {
        assert!(manual.contains(&format!("`{name}`")), "docs/monitoring.md lacks {name}");
    }

    let direct = coordinator.json("GET /v1/targets?direct=true", &Proof::admin(&fleet), "");
    let node = items(&direct).iter().find(|group| group["labels"]["instance"] == "node-1").unwrap();
    assert_eq!(node["targets"][0], Daemon::agent(&fleet, "node-1").address.to_string());
}

#[track_caller]
fn await_counts(fleet: &DevFleet, expected: [u64; 4]) {
    let (coordinator, admin) = (Daemon::coordinator(fleet), Proof::admin(fleet));
    eventually("the disruptions are counted", || {
        let metrics = coordinator.request("GET /metrics", &admin, "").unwrap().body;
        let counts =
            ["drains_expired", "replica_failures", "persistent_stops", "forced_operations"].map(
                |name| {
                    let samples = metrics
                        .lines()
                        .filter(|line| line.starts_with(&format!("tidewall_{name}_total")));
                    samples
                        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
                        .sum::<u64>()
                },
            );
        (counts == expected).then_some(()).ok_or(counts)
    });
}

#[test]
fn each_exception_to_the_promise_is_counted_and_a_clean_change_is_not() {
    let fleet = fleet().nodes(2).start();
    let pinned = "placement.nodes = \"node-1\"\n";
    let web = service("web", "v1", &format!("{pinned}drain = \"2s\""));
    fleet.apply(&(web + &service("db", "v1", &format!("{pinned}persistent = true")))).ok();
    run(&fleet, "restart web --yes").ok();
    await_counts(&fleet, [0, 0, 0, 0]);

    let _held = Held::begin(&fleet, fleet.proxy(0), "web.test");
    run(&fleet, "restart web --yes").ok();
    await_counts(&fleet, [1, 0, 0, 0]);
    kit::signal(pid(&fleet.replicas("web")[0]), Signal::SIGKILL);
    await_counts(&fleet, [1, 1, 0, 0]);
    run(&fleet, "restart db --yes").ok();
    await_counts(&fleet, [1, 1, 1, 0]);
    run(&fleet, "node rm node-2 --force --yes").ok();
    await_counts(&fleet, [1, 1, 1, 1]);
}
