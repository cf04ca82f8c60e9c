//! Services in images, on the real Docker Engine.

use kit::docker::{self, Image, Registry};
use kit::{DevFleet, Load, Signal, eventually, until};
use serde_json::Value;

use super::set_secret;
use crate::{Paused, await_wait, finish, fleet, pid, run, text};

fn web(image: &str, more: &str) -> String {
    format!("[service.web]\nimage = {image}\nroute = \"web.test\"\n{more}\n")
}

fn local(image: &Image) -> String {
    format!("{{ local = {:?} }}", image.name)
}

fn inspect(replica: &Value) -> Option<Value> {
    let found = docker::run(&["inspect", &format!("tidewall-{}", text(&replica["id"]))]);
    found.json().get(0).cloned()
}

fn load(fleet: &DevFleet) -> Load {
    Load::mixed(&fleet.proxies(), "web.test", "/slow?300")
}

#[test]
fn a_tag_is_pinned_pulled_from_a_private_registry_and_collected() {
    if !docker::is_available() {
        return;
    }
    let fleet = fleet().nodes(2).agents("keep_images", "1s").start();
    let (registry, first) = (Registry::private(&fleet), Image::of_workload("v1", ""));
    let name = registry.publish(&first, "shop/web:latest");
    fleet.apply(&web(&format!("{name:?}"), "")).exits(1).says("needs a `login`");
    let file = web(&format!("{{ name = {name:?}, login = \"registry\" }}"), "replicas = 2");
    set_secret(&fleet, "registry", "ci:wrong").ok();
    fleet.apply(&file).exits(1).says("refuses its login");
    set_secret(&fleet, "registry", Registry::LOGIN).ok();
    fleet.apply(&file).ok().says("sha256:");
    fleet.apply(&file).ok().says("No changes");
    let pids = fleet.workload_pids();
    set_secret(&fleet, "registry", Registry::LOGIN).ok();
    assert_eq!(fleet.workload_pids(), pids, "a new login restarts nothing");

    let load = load(&fleet);
    fleet.apply(&file.replace(":latest", ":missing")).exits(1).says("no such image");
    let second = Image::of_workload("v2", "");
    registry.publish(&second, "shop/web:latest");
    fleet.write("fleet.toml", &file);
    run(&fleet, "plan --out v2.plan").ok();
    // What is applied is what was reviewed, wherever the tag has gone since.
    registry.publish(&Image::of_workload("v3", ""), "shop/web:latest");
    let (old, paused) = (fleet.replicas("web"), Paused::new(registry.pid()));
    let apply = fleet.spawn(&["apply", "v2.plan", "--yes"]);
    await_wait(&fleet, "to pull the image of web");
    assert_eq!(fleet.replicas("web"), old, "nothing starts or stops before the pull");
    drop(paused);
    apply.wait().ok();
    assert_eq!(fleet.get("web.test", "/").word(0), "v2");
    finish(load);

    assert!(old.iter().all(|replica| inspect(replica).is_none()));
    until("the unused image is collected", || !docker::has_image(&first.id));
    assert!(docker::has_image(&second.id));
}

#[test]
fn a_shipped_image_has_all_that_a_process_has() {
    if !docker::is_available() {
        return;
    }
    let image = Image::of_workload("v1", "EXPOSE 8000\nUSER 1234");
    let mut fleet = fleet().nodes(1).start();
    set_secret(&fleet, "KEY", "s3cret-value").ok();
    fleet.write("app.conf", "colour = green\n");
    let more = "limits = { memory = \"32M\" }\nvolumes.data = \"/data\"\nsecrets = [\"KEY\"]\n\
                files = { \"/etc/app.conf\" = \"app.conf\", \"/run/key\" = { secret = \"KEY\" } }\n\
                health = { command = [\"/bin/sh\", \"-c\", \"test -d /data\"] }";
    fleet.apply(&web(&local(&image), more)).ok();
    let get = |fleet: &DevFleet, path: &str| fleet.get("web.test", path).body;
    assert_eq!(
        ["/env?PORT", "/env?KEY", "/read?/run/key", "/read?/etc/app.conf", "/count?/data/n"]
            .map(|path| get(&fleet, path)),
        ["8000", "s3cret-value", "s3cret-value\n", "colour = green\n", "1"]
    );
    run(&fleet, "logs web").ok().says("v1 is starting");

    let replica = fleet.replicas("web").remove(0);
    let container = inspect(&replica).unwrap();
    let published = &container["NetworkSettings"]["Ports"]["8000/tcp"];
    let address = format!("{}:{}", text(&published[0]["HostIp"]), text(&published[0]["HostPort"]));
    assert_eq!((&address[..], &published[1]), (text(&replica["address"]), &Value::Null));
    assert_eq!(container["State"]["Pid"], replica["pid"]);
    let open_files = |pid: u64| {
        let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
        limits.lines().find(|line| line.starts_with("Max open files")).unwrap().to_owned()
    };
    assert_eq!(open_files(pid(&replica)), open_files(fleet.daemon_pid("node-1")));

    let pids = fleet.workload_pids();
    fleet.kill_daemons(&["node-1", "coordinator"]);
    assert_eq!(fleet.workload_pids(), pids, "it is adopted");

    let _ = kit::http::get(fleet.proxy(0), "web.test", "/allocate?200");
    let restarted = eventually("it is restarted", || {
        let now = fleet.replicas("web").remove(0);
        if now["state"] == "serving" && now["pid"] != replica["pid"] { Ok(now) } else { Err(now) }
    });
    run(&fleet, "why web").ok().says("32MiB");
    fleet.stop(Signal::SIGTERM).ok();
    assert!(inspect(&replica).is_none() && !kit::is_running(pid(&restarted)));
    fleet.resume();
    assert_eq!(get(&fleet, "/count?/data/n"), "2");
}

#[test]
fn a_container_is_ready_only_once_its_own_socket_accepts() {
    if !docker::is_available() {
        return;
    }
    let image = Image::of_workload("v1", "");
    let fleet = fleet().nodes(1).start();
    fleet.apply(&web(&local(&image), "")).ok();
    let load = load(&fleet);
    // Docker's proxy accepts on the published port all the while.
    let deaf = "command = [\"/bin/busybox\", \"sleep\", \"600\"]\nupdate.deadline = \"4s\"";
    fleet
        .apply(&web(&local(&image), &format!("{deaf}\ninit = true")))
        .exits(1)
        .says("cannot connect to its HOST and PORT");
    fleet.apply(&web("{ local = \"tidewall-test-none\" }", "")).exits(2).says("has no image");
    fleet.apply(&web(&local(&image), "env.CRASH = \"last words\"")).exits(1).says("last words");
    fleet.apply(&web(&local(&image), "command = [\"/none\"]")).exits(1).says("/none");
    fleet.apply(&web(&local(&image), "entrypoint = []")).ok();
    docker::run(&["save", "-o", fleet.path("web.tar").to_str().unwrap(), &image.name]).ok();
    fleet.apply(&web("{ archive = \"web.tar\" }", "env.VERSION = \"v2\"")).ok();
    assert!(load.finish_without_failures().versions.contains_key("v2"));
}

#[test]
fn an_archives_image_is_collected_with_the_name_that_it_brought() {
    if !docker::is_available() {
        return;
    }
    let image = Image::of_workload("v1", "");
    let fleet = fleet().nodes(1).proxies(0).agents("keep_images", "1s").start();
    docker::run(&["save", "-o", fleet.path("web.tar").to_str().unwrap(), &image.name]).ok();
    docker::run(&["image", "rm", &image.name]).ok();
    fleet.apply(&web("{ archive = \"web.tar\" }", "")).ok();
    assert!(docker::has_image(&image.name));
    run(&fleet, "rm web --yes").ok();
    kit::until("it is gone", || !docker::has_image(&image.id));
}

#[test]
fn each_volume_of_an_image_must_be_kept_or_given_up() {
    if !docker::is_available() {
        return;
    }
    let fleet = fleet().nodes(1).start();
    let image = Image::of_workload("v1", "VOLUME /data/ /cache");
    fleet.apply(&web(&local(&image), "")).exits(1).says("keeps data in /cache");
    let registry = Registry::public(&fleet);
    let name = format!("{:?}", registry.publish(&image, "shop/web:1"));
    fleet.apply(&web(&name, "scratch = '/cache'")).exits(1).says("keeps data in /data.");
    fleet.apply(&web(&name, "scratch = '/cache'\nvolumes.data = '/data'")).ok();
    assert_eq!(fleet.get("web.test", "/count?/data/n").body, "1");
    run(&fleet, "restart web --yes").ok();
    assert_eq!(fleet.get("web.test", "/count?/data/n").body, "2");
}

#[test]
fn a_credential_helper_logs_in_and_a_known_image_is_not_read_again() {
    if !docker::is_available() {
        return;
    }
    let tools = crate::scratch();
    let (registry, image) = (Registry::private(&tools), Image::of_workload("v1", ""));
    let (user, password) = Registry::LOGIN.split_once(':').unwrap();
    let helper = tools.write("docker-credential-test", format!("#!/bin/sh\ncat >/dev/null\necho '{{\"Username\":\"{user}\",\"Secret\":\"{password}\"}}'\n"));
    std::fs::set_permissions(helper, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    tools.write(
        "config.json",
        serde_json::json!({ "credHelpers": { registry.address.to_string(): "test" } }).to_string(),
    );
    let dir = tools.path("").display().to_string();
    let fleet = fleet()
        .nodes(1)
        .env("DOCKER_CONFIG", &dir)
        .env("PATH", &format!("{dir}:{}", std::env::var("PATH").unwrap()))
        .start();
    let name = registry.publish(&image, "shop/web:1");
    let file = web(&format!("{name:?}"), "");
    let plan = fleet.apply(&file).ok().stdout;

    let reads = registry.manifest_reads();
    fleet.kill_daemons(&["coordinator"]);
    fleet.converged();
    fleet.apply(&file).ok().says("No changes");
    assert_eq!(registry.manifest_reads(), reads);
    let digest = &plan[plan.find("@sha256:").unwrap()..][..72];
    drop(registry);
    fleet.write("fleet.toml", web(&format!("\"{name}{digest}\""), ""));
    run(&fleet, "plan").ok();
}

#[test]
fn import_lists_the_volumes_of_an_image_that_it_can_read() {
    if !docker::is_available() {
        return;
    }
    let (scratch, image) =
        (crate::scratch(), Image::of_workload("v1", "VOLUME /var/lib/data/ /listed /cache"));
    scratch.write(
        "compose.yaml",
        format!(
            "services:\n  db:\n    image: {}\n    volumes: ['own:/listed']\n    tmpfs: [/cache]\n",
            image.name
        ),
    );
    run(&scratch, "import").ok();
    let file: toml::Table =
        std::fs::read_to_string(scratch.path("fleet.toml")).unwrap().parse().unwrap();
    assert_eq!(
        file["service"]["db"]["volumes"],
        toml::toml! {
            data = { at = "/var/lib/data", from_image = true }
            own = { at = "/listed", from_image = true }
        }
        .into()
    );
    assert_eq!(file["service"]["db"]["scratch"], vec!["/cache"].into());
}
