//! Several ports, host names, UDP and clusters.

use std::net::UdpSocket;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kit::docker::{self, Image};
use kit::{DevFleet, Load, Ports, eventually, service};

use super::shell;
use crate::{Held, Paused, finish, fleet, fleet_on, homes, run};

/// The workload once for each port, which answers with that port's name. The others listen late.
fn listening_on(version: &str, ports: &[&str], more: &str) -> String {
    let start = |name: &&str| {
        format!("(sleep 0.3; PORT=$PORT_{} VERSION={name} ./workload) & ", name.to_uppercase())
    };
    let script = ports.iter().map(start).collect::<String>() + "exec ./workload";
    service("git", version, more).replace("[\"./workload\"]", &shell(&script))
}

#[test]
fn each_port_has_its_own_routes_and_a_replica_is_drained_on_all() {
    let Some(fleet) = fleet_on(&["2.6", "3.4"]).map(|it| it.nodes(2).start()) else { return };
    let routes =
        "route = [\"git.test\", { host = \"admin.test\", port = \"admin\" }]\nreplicas = 2\n";
    let ports = "ports = { http = 80, admin = 9090, debug = { port = 9229, optional = true }";
    let first = |version| listening_on(version, &["admin"], &format!("{routes}{ports} }}"));
    fleet.apply(&(first("v1") + &service("web", "v1", "uses = \"git\""))).ok();
    let loads =
        ["git.test", "admin.test"].map(|host| Load::mixed(&fleet.proxies(), host, "/slow?100"));

    let held = Held::begin(&fleet, fleet.proxy(0), "admin.test");
    let update = fleet.start_apply(&first("v2"));
    crate::await_wait(&fleet, "1 request in flight");
    held.succeeds();
    update.wait().ok();

    // A port that is new, and one under a new name.
    let more = format!("{routes}{ports}, ssh = 22 }}")
        .replace("admin =", "manage =")
        .replace("\"admin\"", "\"manage\"");
    fleet.apply(&listening_on("v3", &["manage", "ssh"], &more)).ok();
    run(&fleet, "restart web --yes").ok();
    let port = fleet.get("web.test", "/env?GIT_PORT_SSH").body;
    let address = format!("{}:{port}", fleet.get("web.test", "/env?GIT_HOST").body);
    assert_eq!(kit::http::get(address.parse().unwrap(), "git", "/").unwrap().word(0), "ssh");
    run(&fleet, "node drain node-1 --yes").ok();

    let [main, admin] =
        loads.map(|load| Vec::from_iter(load.finish_without_failures().versions.into_keys()));
    assert_eq!(main, ["v1", "v2", "v3"]);
    assert_eq!(admin, ["admin", "manage"]);
    let reordered = more.replace("http = 80, manage = 9090", "manage = 9090, http = 80");
    fleet.apply(&listening_on("v3", &["http"], &reordered)).exits(1).says("keep it first");
}

fn inside(fleet: &DevFleet, service: &str, script: &str) -> kit::Run {
    fleet.run(&["exec", service, "--", "/bin/sh", "-c", script])
}

#[test]
fn a_container_finds_what_it_uses_by_name_also_with_every_daemon_down() {
    if !docker::is_available() {
        return;
    }
    let (image, fleet, udp) =
        (Image::of_workload("v1", ""), fleet().nodes(1).start(), Ports::claim());
    let table = |name: &str, more: &str| {
        format!("[service.{name}]\nimage.local = {:?}\n{more}\n", image.name)
    };
    let listen =
        shell("PORT=9187 VERSION=metrics /bin/workload & ECHO_PORT=$PORT_LOG exec /bin/workload");
    let ports = format!(
        "ports = {{ pg = 5432, metrics = 9187, log = {{ port = 514, protocol = \"udp\", published = {} }} }}",
        udp.first
    );
    let db = table(
        "db",
        &format!("command = {listen}\nenv.VERSION = \"db\"\naliases = \"postgres\"\n{ports}"),
    );
    let web = "port = 5432\nroute = \"web.test\"\nuses = [\"db\", \"prices.shop\"]\nenv = { DB_HOST = \"db\", DB_PORT = 5432 }";
    fleet
        .apply(&format!(
            "project = \"shop\"\n{}",
            service("prices", "prices", "open_to = \"blog\"")
        ))
        .ok();
    fleet.apply(&format!("project = \"blog\"\n{db}{}", table("web", web))).ok();

    for (address, answer) in [
        ("db:5432", "db"),
        ("postgres:9187", "metrics"),
        ("db.blog.internal:5432", "db"),
        ("prices.shop.internal", "prices"),
    ] {
        let said =
            inside(&fleet, "web", &format!("busybox wget -qO- http://{address}/")).ok().stdout;
        assert!(said.starts_with(answer), "{address}: {said}");
    }
    inside(&fleet, "web", "busybox wget -qO- http://db:5433/").exits(1).says("refused");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    let echoed = eventually("the datagram has come back", || {
        socket.send_to(b"hello", ("127.0.0.1", udp.first)).unwrap();
        socket.recv(&mut [0; 512])
    });
    assert_eq!(echoed, "hello".len());
    let namesake = format!("project = \"other\"\n{db}");
    fleet.apply(&namesake).exits(1).says(&format!("needs the port {}/udp of node-1", udp.first));

    let load = Load::of(&fleet.proxies(), "web.test", &[("POST", "/call?DB/")]);
    run(&fleet, "restart db --yes").ok();
    run(&fleet, "restart web --yes").ok();
    let paused = ["coordinator", "node-1"].map(|name| Paused::new(fleet.daemon_pid(name)));
    load.await_more(20);
    drop(paused);
    finish(load);

    let holder = format!("tidewall-{}-network", crate::text(&fleet.replicas("web")[0]["id"]));
    docker::run(&["inspect", &holder]).ok();
    run(&fleet, "rm web --yes").ok();
    docker::run(&["inspect", &holder]).exits(1);
}

/// Debian's etcd, with the libraries that it needs.
fn etcd_image() -> Image {
    let (context, name) = (tempfile::tempdir().unwrap(), docker::unique("etcd"));
    let script = "mkdir root; (echo /usr/bin/etcd; ldd /usr/bin/etcd | grep -o '/[^ ]*') | tar -chT - | tar -xC root";
    let mut copy = Command::new("sh");
    copy.args(["-ec", script]).current_dir(&context);
    kit::Running::start(copy).wait().ok();
    let recipe =
        format!("FROM scratch\nLABEL test={name}\nCOPY root /\nENTRYPOINT [\"/usr/bin/etcd\"]\n");
    std::fs::write(context.path().join("Dockerfile"), recipe).unwrap();
    docker::run(&["build", "--quiet", "--tag", &name, context.path().to_str().unwrap()]).ok();
    Image::named(name)
}

/// The example in the manual, with our image and a route.
fn etcd_file(image: &Image, more: &str) -> String {
    let manual = std::fs::read_to_string(kit::repository().join("docs/calls.md")).unwrap();
    let example = manual.split("```toml\n").find(|it| it.starts_with("[service.etcd]")).unwrap();
    let lines = example.lines().take_while(|it| *it != "```").filter(|it| !it.starts_with("image"));
    let table = lines.collect::<Vec<_>>().join("\n");
    format!("{table}\nimage.local = {:?}\nroute = \"etcd.test\"\n{more}\n", image.name)
}

#[test]
fn three_members_of_etcd_form_a_cluster_and_keep_their_quorum_through_an_update_and_a_drain() {
    if !docker::is_available() {
        return;
    }
    let (image, fleet) = (etcd_image(), fleet().nodes(3).start());
    fleet.apply(&etcd_file(&image, "")).ok();
    let call = |path: &str, body: &str| {
        let mut connection = kit::http::Connection::open(fleet.proxy(0)).unwrap();
        let answer = connection.request("POST", "etcd.test", path, body).unwrap();
        if answer.status == 200 {
            return Ok(serde_json::from_str::<serde_json::Value>(&answer.body).unwrap());
        }
        Err(answer.body)
    };
    let members = || call("/v3/cluster/member/list", "{}").unwrap()["members"].clone();
    let before = members();
    assert_eq!(kit::items(&before).len(), 3);

    // A write needs a quorum.
    let is_over = AtomicBool::new(false);
    let write = || {
        let mut outcomes = Vec::new();
        while !is_over.load(Ordering::Relaxed) && outcomes.len() < 20_000 {
            outcomes.push(call("/v3/kv/put", r#"{"key": "aw==", "value": "dg=="}"#).map(drop));
            std::thread::sleep(Duration::from_millis(10));
        }
        outcomes
    };
    let fewest_running = || {
        let filter = format!("label=test={}", image.name);
        let running =
            || docker::run(&["ps", "--quiet", "--filter", &filter]).ok().stdout.lines().count();
        let samples = (0..3_000).take_while(|_| !is_over.load(Ordering::Relaxed));
        samples.map(|_| running()).inspect(|_| std::thread::sleep(Duration::from_millis(100))).min()
    };
    let (outcomes, fewest, changes) = std::thread::scope(|scope| {
        let (writer, counter) = (scope.spawn(write), scope.spawn(fewest_running));
        let update = fleet.apply(&etcd_file(&image, "env.ETCD_SNAPSHOT_COUNT = 5000"));
        let drain = run(&fleet, "node drain node-1 --move-volumes --yes");
        is_over.store(true, Ordering::Relaxed);
        (writer.join().unwrap(), counter.join().unwrap(), [update, drain])
    });
    for change in changes {
        change.ok();
    }
    assert!(fewest >= Some(2), "{fewest:?} members ran");
    // A leader that hands over drops a write that is on its way to it. The next one must pass.
    let failures: Vec<_> = outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
    assert!(failures.iter().all(|it| it.starts_with(r#"{"error":"#)), "{failures:?}");
    assert!(outcomes.windows(2).all(|pair| pair.iter().any(Result::is_ok)), "{failures:?}");
    let key = call("/v3/kv/range", r#"{"key": "aw=="}"#).unwrap();
    let stored: usize = key["kvs"][0]["version"].as_str().unwrap().parse().unwrap();
    assert!((outcomes.len() - failures.len()..=outcomes.len()).contains(&stored), "{stored}");
    assert_eq!(members(), before);
    assert!(!homes(&fleet, "etcd").contains(&"node-1".into()));
    println!("{} writes; etcd dropped {failures:?}", outcomes.len());
}
