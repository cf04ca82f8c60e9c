//! What the edge does with requests, on every supported HAProxy.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use kit::http::{self, Connection};
use kit::origin::Origin;
use kit::tls::{TestCa, leaf};
use kit::{DevFleet, Load, is_running, service};

use crate::{BRANCHES, Held, await_wait, fleet, fleet_on, pid};

/// Where each proxy has a listener that the fleet file puts `offset` above the first HTTP port.
pub fn listeners(fleet: &DevFleet, offset: usize) -> Vec<SocketAddr> {
    (0..fleet.proxies().len()).map(|index| fleet.proxy(offset + index)).collect()
}

fn ask(proxy: SocketAddr, host: &str, path: &str, headers: &str) -> http::Response {
    let mut connection = Connection::open(proxy).unwrap();
    connection.send("GET", host, path, headers, "").unwrap();
    connection.receive().unwrap()
}

#[test]
fn https_with_redirects_http2_and_rotation() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    let (ca, https) = (TestCa::new(), listeners(&fleet, 5));
    let routes = "route = [{ host = \"shop.test\", tls = true }, { host = \"*.shop.test\", tls = true, redirect = false }]";
    let file = |certificates: &str| {
        format!(
            "[proxy]\nhttps = {}\ncertificates = {certificates}\n{}",
            https[0].port(),
            service("web", "v1", routes)
        )
    };
    fleet.write("apex.pem", ca.issue(&["shop.test"]));
    fleet.apply(&file("[\"apex.pem\"]")).exits(2).says("no certificate in [proxy] covers it");
    fleet.apply(&service("web", "v1", routes)).exits(1).says("no certificate in [proxy] covers it");

    // As people have them: the key apart, with a comment, a blank line and Windows line ends.
    let first = ca.issue(&["shop.test", "*.shop.test"]);
    let (chain, key) = first.split_at(first.find("-----BEGIN PRIVATE").unwrap());
    fleet.write("chain.pem", format!("subject=shop\n{chain}\n{}", ca.pem()).replace('\n', "\r\n"));
    fleet.write("key.pem", key);
    fleet
        .apply(&file("[{ certificate = \"chain.pem\", key = \"apex.pem\" }]"))
        .exits(2)
        .says("does not belong");
    let file = file("[{ certificate = \"chain.pem\", key = \"key.pem\" }]");
    fleet.apply(&file).ok();
    fleet.write("ca.pem", ca.pem());
    for (proxy, secure) in fleet.proxies().into_iter().zip(&https) {
        let redirect = http::get(proxy, "shop.test:80", "/cart?x=1").unwrap();
        let location = format!("https://shop.test:{}/cart?x=1", secure.port());
        assert_eq!((redirect.status, redirect.header("location")), (308, Some(&*location)));
        assert_eq!(ask(proxy, "shop.test", "/", "x-forwarded-proto: https\r\n").status, 308);
        assert_eq!(http::get(proxy, "eu.shop.test", "/").unwrap().status, 200);
        let echo = ca
            .connect(*secure, "shop.test")
            .unwrap()
            .0
            .request("GET", "shop.test", "/?echo", "")
            .unwrap();
        assert!(echo.body.contains("x-forwarded-proto: https"), "{echo:?}");
        assert!(ca.connect(*secure, "other.test").is_err());

        let mut curl = Command::new("curl");
        curl.args([
            "-q",
            "-sS",
            "--noproxy",
            "*",
            "--http2",
            "-o",
            "/dev/null",
            "-w",
            "%{http_version} %{http_code}",
            "--cacert",
        ]);
        curl.arg(fleet.path("ca.pem")).args([
            "--resolve",
            &format!("shop.test:{}:127.0.0.1", secure.port()),
            &location,
        ]);
        assert_eq!(String::from_utf8_lossy(&curl.output().unwrap().stdout), "2 200");
    }

    let (pids, load) = (fleet.workload_pids(), Load::over_tls(&https, "shop.test", &ca));
    let second = ca.issue(&["shop.test", "*.shop.test"]);
    fleet.write("chain.pem", &second);
    fleet.write("key.pem", &second);
    fleet.write("fleet.toml", &file);
    fleet.run(&["plan", "--out", "rotation.plan"]).ok().says("at run time: 1 cert_set");
    fleet.run(&["apply", "rotation.plan", "--yes"]).ok();
    assert!(
        https.iter().all(|secure| ca.connect(*secure, "eu.shop.test").unwrap().1 == leaf(&second))
    );
    assert_eq!(fleet.workload_pids(), pids);
    load.finish_without_failures();
    let store = rusqlite::Connection::open(fleet.path("fleet/coordinator/fleet.db")).unwrap();
    let settings = "SELECT value FROM records WHERE kind = 'settings'";
    let settings: String = store.query_row(settings, [], |row| row.get(0)).unwrap();
    assert_eq!(settings.matches("BEGIN PRIVATE KEY").count(), 1, "the old key is forgotten");

    let shown = [
        &["proxy", "config"][..],
        &["proxy", "config", "--json"],
        &["status", "--json"],
        &["validate", "--json"],
    ];
    let mut texts = shown.map(|command| fleet.run(command).ok().stdout).to_vec();
    texts.push(std::fs::read_to_string(fleet.path("rotation.plan")).unwrap());
    assert!(texts.iter().all(|text| !text.contains("PRIVATE KEY")));
}

#[test]
fn prefixes_forwarded_headers_and_retries() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    let routes =
        "route = [\"web.test\", { host = \"web.test\", path = \"/a.b/v1\", strip = true }]";
    let web = service(
        "web",
        "v1",
        &format!("replicas = 2\nretries = 2\ntimeouts.response = \"1s\"\n{routes}"),
    );
    fleet.apply(&web).ok();
    let forged =
        "X-Forwarded-For: 203.0.113.9\r\nX-Forwarded-Proto: https\r\nX-Real-IP: 203.0.113.9\r\n";
    for (index, proxy) in fleet.proxies().into_iter().enumerate() {
        for (sent, seen) in [
            ("/a.b/v1/x/a.b/v1", "/x/a.b/v1"),
            ("/a.b/v1", "/"),
            ("/a.b/v1/", "/"),
            ("/a.b/v1/a|b", "/a|b"),
            ("/a.b/v11", "/a.b/v11"),
        ] {
            let echo = ask(proxy, "web.test", &format!("{sent}?echo"), "").body;
            assert!(echo.contains(&format!("GET {seen}?echo ")), "{sent}: {echo}");
            assert_eq!(echo.contains("x-forwarded-prefix: /a.b/v1\r"), sent != seen);
        }
        let echo = ask(proxy, "web.test", "/?echo", forged).body;
        assert!(
            echo.contains("x-forwarded-for: 127.0.0.1")
                && echo.contains("x-forwarded-proto: http\r")
                && !echo.contains("203."),
            "{echo}"
        );

        // The workload counts each delivery, and hangs up.
        for (method, deliveries) in [("POST", 1), ("PATCH", 1), ("GET", 3)] {
            let counter = fleet.path(format!("{method}-{index}"));
            let answer = Connection::open(proxy).unwrap().request(
                method,
                "web.test",
                &format!("/hang-up?{}", counter.display()),
                "",
            );
            assert!(!answer.is_ok_and(|response| response.status == 200));
            assert_eq!(std::fs::read(counter).unwrap().len(), deliveries, "{method}");
        }
        assert_eq!(ask(proxy, "web.test", "/slow?60000", "").status, 504);
    }

    fleet
        .apply("[proxy]\ntrusted_proxies = [\"127.0.0.0/8\", \"::1\"]")
        .ok()
        .says("0 proxy reloads");
    for proxy in fleet.proxies() {
        let echo = ask(proxy, "web.test", "/?echo", forged).body;
        assert!(
            echo.contains("for: 203.0.113.9")
                && echo.contains("for: 127.0.0.1")
                && echo.contains("proto: https"),
            "{echo}"
        );
    }
}

#[test]
fn websockets_and_tcp_connections_hold_back_a_stop() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    let tcp = listeners(&fleet, 5);
    fleet
        .apply(
            &(service("web", "v1", "")
                + &service("db", "v1", &format!("route = {{ tcp = {} }}", tcp[0].port()))),
        )
        .ok();
    let (old, reloads) = (["web", "db"].map(|name| pid(&fleet.replicas(name)[0])), fleet.reloads());
    let upgrade = "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n";
    let open = |address: &SocketAddr| {
        let mut connection = Connection::open(*address).unwrap();
        connection.send("GET", "web.test", "/", upgrade, "").unwrap();
        assert_eq!(connection.receive().unwrap().status, 101);
        connection
    };
    let mut tunnels: Vec<_> = fleet.proxies().iter().chain(&tcp).map(open).collect();
    let restarts = ["web", "db"].map(|name| fleet.spawn(&["restart", name, "--yes"]));
    await_wait(&fleet, "the old web/1 to drain");
    await_wait(&fleet, "the old db/1 to drain");
    for tunnel in &mut tunnels {
        let mut echo = [0; 4];
        tunnel.0.get_mut().write_all(b"ping").unwrap();
        tunnel.0.read_exact(&mut echo).unwrap();
        assert_eq!(&echo, b"ping");
    }
    assert_ne!(http::get(tcp[0], "any", "/").unwrap().word(3), old[1].to_string());
    drop(tunnels);
    for restart in restarts {
        restart.wait().ok();
    }
    assert!(!old.into_iter().any(is_running));
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn a_service_moves_in_from_external_servers_and_out_again() {
    let fleet = fleet().nodes(1).proxies(2).agents("drift_interval", "200ms").start();
    let origin = Origin::start("legacy", None);
    let external = |address: SocketAddr| format!("external = \"{address}\"");
    let outside = |address| {
        format!("[service.web]\nroute = \"web.test\"\nhealth = \"/healthz\"\n{}", external(address))
    };
    fleet.apply(&outside(origin.address)).ok();
    let (reloads, load) =
        (fleet.reloads(), Load::of(&fleet.proxies(), "web.test", &[("GET", "/"), ("POST", "/")]));
    let unreachable = outside(fleet.proxy(9)) + "\nupdate.deadline = '3s'";
    fleet.apply(&unreachable).exits(1).says("HAProxy's own check of it gives L4CON");
    let seen = |count| (0..count).filter(|_| fleet.get("web.test", "/").word(0) == "v1").count();

    let inside =
        |more: &str| service("web", "v1", &format!("env.GATE = {:?}\n{more}", fleet.path("gate")));
    let moving_in = fleet.start_apply(&inside(""));
    await_wait(&fleet, "answered 503");
    assert_eq!(seen(5), 0);
    fleet.write("gate", "");
    moving_in.wait().ok();
    assert_eq!(seen(5), 5);

    let held = Held::begin(&fleet, fleet.proxy(0), "web.test");
    let moving_out = fleet.start_apply(&outside(origin.address));
    await_wait(&fleet, "1 request in flight");
    held.succeeds();
    moving_out.wait().ok();
    assert_eq!(seen(5), 0);
    assert_eq!(load.finish_without_failures().versions.len(), 2);
    assert_eq!(fleet.reloads(), reloads);

    fleet.apply(&inside(&format!("weight = 25\n{}", external(origin.address)))).ok();
    assert!((18..=22).contains(&seen(100)), "25 beside 100 is a fifth");
    drop(origin);
    fleet.status_once("its loss shows", |status| {
        status["services"][0]["externals"][0]["problem"].is_string()
    });
}

#[test]
fn balancing_by_source_sticks_and_still_takes_servers_at_run_time() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "replicas = 3\nbalance = \"source\"")).ok();
    let reloads = fleet.reloads();
    fleet.run(&["restart", "web", "--yes"]).ok();
    let first = fleet.get("web.test", "/").body;
    assert!((0..10).all(|_| fleet.get("web.test", "/").body == first));
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn backend_tls_is_verified_and_a_wrong_ca_never_takes_traffic() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(0).start()) else { return };
    let (ca, other) = (TestCa::new(), TestCa::new());
    let origin = Origin::start("secure", Some(ca.server("inner.test")));
    let file = |tls: &str| {
        format!(
            "[service.web]\nroute = \"web.test\"\nhealth = \"/\"\nexternal = \"{}\"\nbackend_tls = {tls}",
            origin.address
        )
    };
    // Only these get a short deadline, since the first apply reloads four proxies.
    let doomed = |tls: &str| file(tls) + "\nupdate.deadline = \"3s\"";
    fleet.write("ca.pem", ca.pem());
    fleet.write("other.pem", other.pem());
    fleet.write("both.pem", other.pem() + &ca.pem());
    fleet.apply(&file("{ verify = false }")).ok();
    let (reloads, load) =
        (fleet.reloads(), Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]));
    fleet.apply(&file("{ ca = \"ca.pem\", name = \"inner.test\" }")).ok();
    fleet.apply(&doomed("{ ca = \"other.pem\", name = \"inner.test\" }")).exits(1).says("L6RSP");
    fleet.apply(&doomed("{ ca = \"ca.pem\", name = \"wrong.test\" }")).exits(1).says("L6RSP");
    fleet.apply(&file("{ ca = \"both.pem\", name = \"inner.test\" }")).ok();
    load.finish_without_failures();
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn a_replica_can_speak_tls() {
    let fleet = fleet().nodes(1).start();
    let ca = TestCa::new();
    fleet.write("ca.pem", ca.pem());
    fleet.write("app/tls.pem", ca.issue(&["inner.test"]));
    fleet.write(
        "app/serve.py",
        "import http.server as h, os, ssl\n\
         server = h.ThreadingHTTPServer((os.environ['HOST'], int(os.environ['PORT'])), h.SimpleHTTPRequestHandler)\n\
         tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)\n\
         tls.load_cert_chain('tls.pem')\n\
         server.socket = tls.wrap_socket(server.socket, server_side=True)\n\
         server.serve_forever()\n",
    );
    let keys = "artifact = \"app\"\nroute = \"web.test\"\nhealth = \"/\"\nbackend_tls = { ca = \"ca.pem\", name = \"inner.test\" }";
    fleet.apply(&format!("[service.web]\ncommand = [\"python3\", \"serve.py\"]\n{keys}")).ok();
    assert!(fleet.get("web.test", "/").body.contains("serve.py"));
}

#[test]
fn snippets_and_maps_work_and_what_haproxy_rejects_changes_nothing() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    let frontend =
        "\thttp-request   deny if { src,map_ip(current/banned.map) -m found }  # café $x \\ 'y'";
    let file = |global: &str, banned: &str| {
        let proxy = format!(
            "[proxy]\nmaps.banned.entries = {{ {banned} }}\n[proxy.snippets]\nglobal = {global:?}\nfrontend = {frontend:?}\n"
        );
        format!(
            "{proxy}defaults = \"option dontlognull\"\n{}",
            service("web", "v1", "snippet = 'http-response set-header x-own yes'")
        )
    };
    let good = file("maxconn 900", "\"192.0.2.1\" = \"a b\"");
    fleet.apply(&good).ok();
    assert!(
        fleet
            .run(&["proxy", "config", "edge-1", "--file", "00-main.cfg"])
            .ok()
            .stdout
            .contains(&format!("\n{frontend}\n"))
    );
    assert_eq!(fleet.get("web.test", "/").header("x-own"), Some("yes"));

    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));
    let rendered = |index| {
        std::fs::read_dir(fleet.proxy_dir(index).join("trial"))
            .unwrap()
            .flatten()
            .map(|link| link.path().read_link().unwrap())
            .collect::<Vec<_>>()
    };
    let tried_before: Vec<_> = (1..fleet.proxies().len()).map(rendered).collect();
    fleet
        .apply(&file("maxconnn 900", ""))
        .exits(1)
        .says("edge-1 refused the change")
        .says("unknown keyword 'maxconnn'")
        .says("in the line \"maxconnn 900\"");
    assert_eq!(
        (1..fleet.proxies().len()).map(rendered).collect::<Vec<_>>(),
        tried_before,
        "it reached a second proxy"
    );
    fleet.apply(&file("maxconn 900", "nonsense = 1")).exits(1).says("'nonsense' is not a valid IP");

    let _holder = TcpListener::bind(fleet.proxy(10)).unwrap();
    let taken = service("db", "v1", &format!("route = {{ tcp = {} }}", fleet.proxy(10).port()));
    fleet
        .apply(&taken)
        .exits(1)
        .says(&format!("cannot listen on {}", fleet.proxy(10)))
        .says("Rolled back");
    fleet
        .apply(&service("new", "v1", "snippet = 'nonsense'"))
        .exits(1)
        .says("unknown keyword 'nonsense'")
        .says("Rolled back");
    assert_eq!(fleet.workload_pids(), pids);
    load.finish_without_failures();

    fleet.apply(&file("maxconn 900", "\"127.0.0.0/8\" = 1")).ok().says("0 proxy reloads");
    assert!(
        fleet
            .proxies()
            .iter()
            .all(|proxy| http::get(*proxy, "web.test", "/").unwrap().status == 403)
    );
    assert_eq!(fleet.workload_pids(), pids);
}

#[test]
fn diff_answers_offline_for_a_version() {
    let scratch = crate::scratch();
    scratch.write("old.toml", service("web", "v1", ""));
    scratch.write("new.toml", service("web", "v1", "") + &service("api", "v1", ""));
    let diff = |version| {
        scratch.run(&["diff", "old.toml", "new.toml", "--haproxy-version", version, "--json"])
    };
    let (old, new) = (diff("3.2").ok().json(), diff("3.4").ok().json());
    assert_eq!(
        (&old["verdict"], &old["reasons"][0]["code"], &old["ops"]),
        (&"reload".into(), &"backend_added".into(), &serde_json::json!([]))
    );
    assert_eq!(
        (&new["verdict"], &new["ops"][0]["kind"]),
        (&"runtime".into(), &"backend_add".into())
    );
    diff("2.4").exits(2).says("2.6 or later");
    scratch.run(&["diff", "old.toml", "old.toml"]).ok().says("HAProxy 2.6: file_only");
}
