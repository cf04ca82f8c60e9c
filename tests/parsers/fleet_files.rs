//! Whole fleet files. One that is accepted must also survive the wire, a plan and a render.

use kit::model::Model;
use shared::api::plan::Intent;
use shared::fleet_file::{self, FleetFile, NoAttachments};

const SAMPLES: [&str; 8] = [
    r#"[backup]
repository = "s3:https://s3.test/shop"
password = "backup-password"
secrets = ["AWS_ACCESS_KEY_ID"]
keep = { last = 3, daily = 7 }
trial = "7d"
[service.db]
command = ["db"]
volumes.data = "data"
standby = { count = 2, every = "5m" }
backup = { schedule = "0 * * * *", command = ["dump", "${PORT}"] }
max_freeze = "5s""#,
    r#"project = "shop"
[fleet]
lost_after = "30s"
removals = { total = 10, draining = 1 }
[proxy]
http = ":80"
trusted_proxies = ["10.0.0.0/8"]
ready_path = "/ready"
drain.quiet = "5s""#,
    r#"[group.dev]
min = 1
max = 10
scale_down = { below = 0.5, after = "10m", headroom = 0.1 }
recycle = { older_than = "30d", surge = "50%", unavailable = 0, window = "* 1-4 * * tue" }"#,
    r#"[service.web]
command = ["server", "--port", "${PORT}", "$${x}", "${var.v}"]
replicas = 3
cpu = 0.25
memory = "128MiB"
limits = { memory = "512MiB", cpu = 2, pids = 100 }
env = { MODE = "production", N = 1 }
health = { path = "/healthz", status = "200-399", interval = "2s", timeout = "1s", min_uptime = "1s" }
drain = "30s"
stop_grace = "10s"
route = ["shop.example.com/api", { host = "*.example.com", path = "/a", strip = true }]"#,
    r#"[service.web]
command = ["x"]
route = "a.test"
replicas = { min = 1, max = 4, in_flight = 10, up_after = "10s", down_after = "5m" }
update = { surge = 2, unavailable = 0, deadline = "5m", canary = { traffic = "10%", replicas = 2, max_errors = 0.05, min_requests = 20, promote_after = "1m" } }
before_deploy = { command = ["migrate"], timeout = "1m" }"#,
    r#"[service.db]
command = ["x"]
route = { tcp = 5432 }
volumes = { data = "data", old = { at = "old", host_path = "/srv/old" } }
placement = { nodes = ["ash"], spread = "zone" }
[job.report]
command = ["x", "${DB_PORT}"]
uses = ["db"]
schedule = "30 2 * * *"
timezone = "Europe/Berlin"
timeout = "1h"
catch_up = "10m"
keep = 5"#,
    r#"[service.old]
route = "old.test"
external = ["192.0.2.1:80", { address = "192.0.2.2:80", weight = 5 }]
balance = "leastconn"
retries = 3
timeouts = { connect = "1s", response = "30s", tunnel = "1h" }
snippet = "http-request set-header x 1""#,
    r#"[service.db]
image = "postgres:${var.v}"
port = 5432
user = "1000:1000"
secrets = { PASSWORD = "db" }
files."/run/key" = { secret = "key" }"#,
];

#[test]
fn any_file_gives_an_error_or_a_plan() {
    let mut model = Model::of("ash elm");
    let capacity = kit::model::resources("1", "1G");
    model.join("edge", shared::wire::node::NodeRole::Edge, capacity, "");
    model.hear_from_edges();
    let vars = [("v".into(), "17".into())].into();
    kit::mutation::feed(&SAMPLES, 8000, |bytes| {
        let read = fleet_file::read("fleet.toml", bytes, &vars, &mut NoAttachments);
        let Ok(file) = read.map_err(|error| error.to_string()) else { return false };
        let sent = serde_json::to_string(&file).unwrap();
        assert_eq!(serde_json::from_str::<FleetFile>(&sent).unwrap(), file);
        let (intent, renderer) =
            (Intent::Apply { file, prune: false, start_empty: false }, Default::default());
        let _ = planner::operations::propose(
            &model.fleet,
            &model.observed,
            &renderer,
            intent,
            model.now,
        );
        true
    });
}
