//! Bad input gets an error that names the cause and the place, and changes nothing.

use std::io::Write;
use std::net::TcpListener;

use kit::{Load, Ports, items, service};

use crate::{fleet, scratch};

#[test]
fn bad_files_change_nothing() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let before = fleet.converged();
    let web = |more: &str| service("web", "v2", more);
    let absent = web("").replace(&format!("{:?}", kit::workload()), "\"dist/absent\"");
    for (file, exit, messages) in [
        (
            web("replica = 2"),
            2,
            &[".toml:7:1", "service.web.replica: unknown key", "`replicas`"][..],
        ),
        (
            web("replicas = [2]"),
            2,
            &[".toml:7:12", "expected a whole number or \"global\", found a list"],
        ),
        (web("user = \"app\""), 2, &[".toml:7:", "this needs an `image`"]),
        (
            web("") + &service("api", "v1", "route = \"WEB.test/\""),
            2,
            &[".toml:13:", "already a route of service web"],
        ),
        (
            service("api", "v1", "route = \"web.test\""),
            1,
            &["api wants web.test, which is a route of service web"],
        ),
        (absent, 2, &[".toml:3:12", "dist/absent", "No such file"]),
        (web("memory = \"5G\""), 1, &["web/1", "5GiB of memory"]),
        (
            service("api", "v1", "cpu = 3\nreplicas = 3"),
            1,
            &["api/3", "3 cpu", "no node has more than 1 cpu free"],
        ),
        (web(&format!("# {}", "x".repeat(4 << 20))), 2, &["over the limit of 4MiB"]),
    ] {
        messages.iter().fold(fleet.apply(&file).exits(exit), |run, message| run.says(message));
    }
    fleet
        .run(&["scale", "wbe", "2", "--yes"])
        .exits(1)
        .says("there is no service wbe; the nearest is web");
    fleet.run(&["scale", "web", "many", "--yes"]).exits(2);
    fleet.run(&["logs", "api"]).exits(1).says("there is no service api");
    assert_eq!(fleet.status(), before);
}

#[test]
fn a_blocked_plan_is_saved_and_shown_but_never_applied() {
    let fleet = fleet().nodes(1).start();
    fleet.write("fleet.toml", service("web", "v1", "cpu = 5"));
    let plan = fleet.run(&["plan", "--json", "--out", "blocked.plan"]).exits(1).json();
    assert_eq!(
        (&plan["executable"], &plan["blockers"][0]["code"]),
        (&false.into(), &"no_room".into())
    );
    fleet.run(&["apply", "blocked.plan", "--yes"]).exits(1).says("blocked");
    let shown = fleet.run(&["plan", "--out", "blocked.plan"]).exits(1);
    let counts = [&shown.stdout, &shown.stderr].map(|it| it.matches("no room for web/1").count());
    assert!(counts == [0, 1] && !shown.stdout.contains("tidewall apply"), "{shown:?}");

    fleet.apply(&service("web", "v1", "cpu = 3")).ok();
    fleet
        .run(&["restart", "web", "--yes"])
        .exits(1)
        .says("no room to start the new web/1 beside the old one");
    fleet
        .apply(&service("web", "v2", "cpu = 3\nupdate.unavailable = 1"))
        .ok()
        .says("requests to web wait for at most 30s");
}

#[test]
fn errors_are_json_too() {
    let scratch = scratch();
    scratch.write("fleet.toml", "[service.web]\ncommand = \"./server\"\n");
    let error = &scratch.run(&["validate", "--json"]).exits(2).json()["error"];
    assert_eq!(
        (&error["file"], &error["line"], &error["column"]),
        (&"fleet.toml".into(), &2.into(), &11.into())
    );
    assert_eq!(scratch.run(&["scale", "--json"]).exits(2).json()["error"]["code"], "bad_input");
    scratch.run(&["status"]).exits(2).says("client.toml");
    scratch.run(&["validate", "absent.toml"]).exits(2).says("absent.toml: cannot read it");
    scratch.write("agent.toml", "prot = 1");
    scratch.run(&["agent", "--settings", "agent.toml"]).exits(2).says("prot");
}

#[test]
fn dev_refuses_a_port_in_use_and_a_missing_haproxy_before_it_creates_anything() {
    let (scratch, ports) = (scratch(), Ports::claim());
    let (first, second) = (ports.first.to_string(), ports.first + 1);
    let _holder = TcpListener::bind(("127.0.0.1", second)).unwrap();
    let dev = |more: &[&str]| {
        scratch.run(&[&["dev", "--dir", "fleet", "--port", &first], more].concat()).exits(2)
    };
    dev(&["--proxies", "2"]).says(&format!("edge-2 cannot listen on port {second}")).says("in use");
    dev(&["--haproxy", "/absent/haproxy"])
        .says("HAProxy was not found")
        .says("apt-get install haproxy");
    dev(&["--haproxy", "/bin/true"]).says("is not HAProxy");
    dev(&["absent.toml"]).says("absent.toml");
    assert!(!scratch.path("fleet").exists());
}

#[test]
fn a_replica_whose_port_is_in_use_gets_another() {
    let (ports, range) = (Ports::claim(), |first: u16| format!("{first}-{}", first + 5));
    let fleet = fleet().nodes(1).proxies(0).agents("replica_ports", &range(ports.first)).start();
    let squatters: Vec<_> =
        (0..4).map(|n| TcpListener::bind(("127.0.0.1", ports.first + n)).unwrap()).collect();
    fleet.apply(&service("web", "v1", "replicas = 2\nhealth = {}")).ok();
    for replica in fleet.replicas("web") {
        let address = replica["address"].as_str().unwrap().parse().unwrap();
        assert!(squatters.iter().all(|squatter| squatter.local_addr().unwrap() != address));
        assert_eq!(kit::http::get(address, "web", "/").unwrap().word(0), "v1");
    }
    fleet.run(&["scale", "web", "6", "--yes"]).exits(1).says("it needs a port");
}

#[test]
fn files_as_people_save_them_reach_the_program_as_meant() {
    let fleet = fleet().nodes(1).start();
    let more = "memory = \"512 MiB\"\ndrain = \"1m30s\"\nenv.COUNT = 10\nenv.RATIO = 1.10\nenv.DEBUG = true\n\
                env.GREETING = \"grüß 世界 $HOME $${PORT} ${var.who}\"\nenv.URL = \"http://${HOST}/${COUNT}\"";
    fleet.write(
        "flotte ü.toml",
        format!("\u{feff}{}", service("web", "v1", more)).replace('\n', "\r\n"),
    );
    fleet.run(&["apply", "flotte ü.toml", "--var", "who=a=b ${PORT}", "--yes"]).ok();
    let env = ["COUNT", "RATIO", "DEBUG", "GREETING", "URL", "TIDEWALL_NODE"];
    assert_eq!(
        env.map(|name| fleet.get("web.test", &format!("/env?{name}")).body),
        [
            "10",
            "1.10",
            "true",
            "grüß 世界 $HOME ${PORT} a=b ${PORT}",
            "http://127.0.0.1/10",
            "node-1"
        ]
    );
    assert_eq!(items(&fleet.status()["nodes"])[1]["reserved"]["memory"], 512 << 20);
    let same = service("web", "v1", &more.replace("512 MiB", "512M").replace("1m30s", "90s"));
    fleet.write("fleet.toml", same);
    fleet.run(&["apply", "--var", "who=a=b ${PORT}"]).ok().says("No changes");
}

#[test]
fn archives_are_unpacked_unless_they_would_escape() {
    let fleet = fleet().nodes(1).start();
    let program = std::fs::read(kit::workload()).unwrap();
    let tar_of = |name: &str| {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(program.len() as u64);
        header.set_mode(0o755);
        header.set_cksum();
        let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            flate2::Compression::none(),
        ));
        tar.append(&header, &program[..]).unwrap();
        tar.into_inner().unwrap().finish().unwrap()
    };
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("workload", zip::write::SimpleFileOptions::default().unix_permissions(0o755))
        .unwrap();
    zip.write_all(&program).unwrap();
    fleet.write("app.zip", zip.finish().unwrap().into_inner());
    fleet.write("app.tar.gz", tar_of("./workload"));
    fleet.write("escape.tgz", tar_of("../workload"));
    fleet.write("cut.tgz", &tar_of("workload")[..5000]);
    let mut whole = Vec::new();
    std::io::copy(&mut flate2::read::GzDecoder::new(&tar_of("workload")[..]), &mut whole).unwrap();
    fleet.write("between.tar", &whole[..whole.len() - 1024]);
    let mut flipped = tar_of("workload");
    flipped[5000] ^= 1;
    fleet.write("flipped.tgz", flipped);

    let mut vast = tar::Header::new_gnu();
    vast.set_path("vast").unwrap();
    vast.set_size(5 << 30);
    vast.set_cksum();
    fleet.write("vast.tar", vast.as_bytes());

    let from = |archive: &str| {
        service("web", "v1", "").replace(&format!("{:?}", kit::workload()), &format!("{archive:?}"))
    };
    fleet.apply(&from("app.tar.gz")).ok();
    let load = Load::of(&fleet.proxies(), "web.test", &[("GET", "/")]);
    fleet.apply(&from("app.zip")).ok().says("No changes");
    fleet.apply(&from("escape.tgz")).exits(2).says("../workload would be unpacked outside");
    fleet.apply(&from("vast.tar")).exits(2).says("vast is over the limit of 4GiB");
    fleet.apply(&from("flipped.tgz")).exits(2).says("it is damaged");
    fleet.apply(&from("cut.tgz")).exits(2).says("cannot pack cut.tgz");
    fleet.apply(&from("between.tar")).exits(2).says("not a whole tar archive");
    load.finish_without_failures();
}

#[test]
fn a_store_from_a_newer_version_is_refused_untouched() {
    let (scratch, ports) = (scratch(), Ports::claim());
    let path = scratch.write("state/fleet.db", "");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let before = std::fs::read(&path).unwrap();
    let arguments = ["coordinator", "--state-dir", "state", "--port", &ports.first.to_string()];
    scratch.run(&arguments).exits(1).says("format 99, from a newer Tidewall");
    assert_eq!(std::fs::read(&path).unwrap(), before);
}
