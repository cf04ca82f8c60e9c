//! Ordinary Compose stacks of real programs: imported, applied, and updated under load.

use std::process::Command;

use kit::docker::{self, Labelled};
use kit::http::Connection;
use kit::{DevFleet, Load, Running, eventually, repository};

use crate::{fleet, homes, run, set_secret};

const HOST: &str = "example.test";

struct Stack {
    fleet: DevFleet,
    /// With all that is built on them.
    _images: Labelled,
}

impl Stack {
    /// With no edit but its secret and its public host. `parts` are the images that it names.
    fn start(name: &str, parts: &[&str], secret: Option<&str>) -> Option<Self> {
        if !docker::is_available() {
            return None;
        }
        let (stacks, prefix) =
            (repository().join("tests/e2e/workloads/compose"), docker::unique(name));
        let _images = Labelled(prefix.clone());
        for part in parts {
            let mut build = Command::new(stacks.join("images/build"));
            build.args([&prefix, *part]);
            Running::start(build).wait().ok();
        }
        let fleet = fleet().nodes(2).start();
        let mut copy = Command::new("cp");
        copy.arg("-rT").args([stacks.join(name), fleet.path(".")]);
        Running::start(copy).wait().ok();
        fleet.write(".env", format!("IMAGES={prefix}\n"));

        let imported = run(&fleet, "import --json").ok().json();
        let notes = kit::items(&imported["notes"]);
        assert!(notes.iter().all(|note| note["kind"] != "dropped"), "{notes:#?}");
        let stack = Self { fleet, _images };
        let file: toml::Table = stack.read("fleet.toml").parse().unwrap();
        let services = file["service"].as_table().unwrap().values();
        let route = services.filter_map(|it| it.get("route")?.as_str()).collect::<String>();
        stack.edit("fleet.toml", &route, HOST);
        secret.inspect(|name| _ = set_secret(&stack.fleet, name, "a-long-phrase").ok());
        stack.apply();
        Some(stack)
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.fleet.path(file)).unwrap()
    }

    #[track_caller]
    fn edit(&self, file: &str, old: &str, new: &str) {
        let text = self.read(file);
        assert!(text.contains(old), "{text}");
        self.fleet.write(file, text.replace(old, new));
    }

    fn apply(&self) {
        run(&self.fleet, "apply --yes").ok();
    }

    /// Applies the edits, which must replace those services' replicas. Returns how many requests
    /// were sent meanwhile.
    fn update_under_load(&self, request: (&'static str, &str), services: [&str; 2]) -> u64 {
        let replicas = || services.map(|name| self.fleet.replicas(name)[0]["id"].to_string());
        let (before, load) = (replicas(), Load::of(&self.fleet.proxies(), HOST, &[request; 2]));
        load.await_more(10);
        self.apply();
        let sent = load.finish_without_failures().sent;
        assert!(before.iter().all(|id| !replicas().contains(id)), "{before:?}");
        println!("{sent} requests, 0 failed");
        sent
    }

    fn await_answer(&self, path: &str, expected: &str) {
        eventually(&format!("{path} has {expected}"), || {
            let body = self.fleet.get(HOST, path).body;
            if body.contains(expected) { Ok(()) } else { Err(body) }
        });
    }
}

#[test]
fn wordpress_runs_on_mariadb_behind_an_nginx_that_names_its_upstream() {
    let parts = ["mariadb", "wordpress", "nginx"];
    let Some(stack) = Stack::start("wordpress", &parts, Some("DB_PASSWORD")) else { return };
    let form = "weblog_title=Tides&user_name=admin&admin_email=admin@example.test&blog_public=0\
                &admin_password=x&admin_password2=x";
    let kind = "content-type: application/x-www-form-urlencoded\r\n";
    let mut browser = Connection::open(stack.fleet.proxy(0)).unwrap();
    browser.send("POST", HOST, "/wp-admin/install.php?step=2", kind, form).unwrap();
    let installed = browser.receive().unwrap().body;
    assert!(installed.contains("Success!"), "{installed}");
    // nginx serves this from the volume that WordPress has filled.
    assert_eq!(stack.fleet.get(HOST, "/wp-includes/css/buttons.css").status, 200);

    stack.edit("fleet.toml", "RELEASE = \"1\"", "RELEASE = \"2\"");
    stack.edit("nginx/default.conf", "X-Release 1", "X-Release 2");
    stack.update_under_load(("GET", "/"), ["wordpress", "nginx"]);
    let page = stack.fleet.get(HOST, "/");
    assert!(page.body.contains("<title>Tides</title>"), "{}", page.body);
    assert_eq!(page.header("x-release"), Some("2"));
}

#[test]
fn django_and_its_worker_share_their_uploads() {
    let parts = ["python", "postgres", "redis"];
    let Some(stack) = Stack::start("django", &parts, Some("POSTGRES_PASSWORD")) else { return };
    assert_eq!(homes(&stack.fleet, "web"), homes(&stack.fleet, "worker"));

    stack.edit("app/gallery.py", "RELEASE = 1", "RELEASE = 2");
    let sent = stack.update_under_load(("POST", "/upload"), ["web", "worker"]);
    stack
        .await_answer("/report", &format!("release 2: {sent} rows, {sent} files, converted: True"));
}

#[test]
fn prometheus_scrapes_by_name() {
    let Some(stack) = Stack::start("prometheus", &["prometheus", "exporter"], None) else { return };
    let scraped = |job: &str| format!(r#""instance":"node-exporter:9100","job":"{job}""#);
    stack.await_answer("/api/v1/query?query=node_time_seconds", &scraped("release-1"));

    stack.edit("fleet.toml", "RELEASE = \"1\"", "RELEASE = \"2\"");
    stack.edit("prometheus/prometheus.yml", "release-1", "release-2");
    stack.update_under_load(("GET", "/api/v1/query?query=up"), ["prometheus", "exporter"]);
    for job in ["release-1", "release-2"] {
        stack.await_answer(
            "/api/v1/query?query=last_over_time(node_time_seconds[1h])",
            &scraped(job),
        );
    }
}
