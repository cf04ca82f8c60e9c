//! From one coordinator to several, and back.

use kit::etcd::Cluster;
use kit::{DevFleet, Load, Ports, Running, Signal, service, until};

use super::{artifact_count, await_seat, release, seat};
use crate::daemon::{Daemon, Proof};
use crate::{Paused, each, finish, fleet, run, text};

pub(super) fn start_coordinator(fleet: &DevFleet, dir: &str, name: &str, port: u16) -> Running {
    let port = port.to_string();
    let flags = ["--state-dir", dir, "--name", name, "--address", "127.0.0.2", "--port", &port];
    fleet.spawn(&[&["coordinator"][..], &flags].concat())
}

#[test]
fn a_running_fleet_moves_to_etcd_and_gains_a_coordinator() {
    let (etcd, ports) = (Cluster::with_tls(), Ports::claim());
    let fleet = fleet().nodes(2).start();
    let secret = fleet.write("password", "hunter2");
    run(&fleet, &format!("secret set password --file {} --yes", secret.display())).ok();
    fleet.apply(&release(&fleet, "v1", "replicas = 2\nsecrets.PASSWORD = \"password\"")).ok();
    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));
    let (first, token) =
        (Daemon::coordinator(&fleet), run(&fleet, "token create --role admin --name ha"));
    let join =
        format!("ha join {} --token {} --state-dir two", first.address, token.ok().stdout.trim());
    run(&fleet, &join).exits(1).says("see `tidewall ha enable`");

    let enable = format!("ha enable {}", etcd.arguments().join(" "));
    run(&fleet, &enable).exits(2).says("pass --yes");
    let without_certificate = format!("ha enable --yes {}", etcd.arguments()[..2].join(" "));
    run(&fleet, &without_certificate).exits(1).says("it wants a client certificate");
    let pid = fleet.daemon_pid("coordinator");
    run(&fleet, &format!("{enable} --yes")).ok().says("tidewall ha join");
    run(&fleet, &format!("{enable} --yes")).ok();
    run(&fleet, &format!("{enable} --yes --prefix /other/")).exits(1).says("in etcd already");
    assert_eq!((fleet.workload_pids(), fleet.daemon_pid("coordinator")), (pids.clone(), pid));
    assert!(!fleet.path("fleet/coordinator/fleet.db").exists());
    let plan = first.json("GET /v1/operations/2/plan", &Proof::admin(&fleet), "");
    assert_eq!(plan["targets"][0], "web");

    run(&fleet, &join).ok();
    let two = start_coordinator(&fleet, "two", "two", ports.first);
    let status = await_seat(&fleet, "two", "standby");
    run(&fleet, "status").ok().says("differ in the provider of dev");
    until("it has the artifact", || artifact_count(&fleet, "two") == 1);
    run(&fleet, &join).ok();
    run(&fleet, "ha rm two").exits(1).says("two is running");
    run(&fleet, &join.replace("two", "twin")).ok();
    let twin = start_coordinator(&fleet, "twin", "two", ports.first + 4);
    until("the twin objects", || twin.so_far().stderr.contains("is also called two"));
    drop(twin);

    // The leader's certificate names the standby's address too, and a token works through it.
    let mut curl = std::process::Command::new("curl");
    curl.current_dir(fleet.path("two")).args(["-sSf", "--noproxy", "*", "--cacert", "ca.pem"]);
    let reader = run(&fleet, "token create --role read --name viewer").ok().stdout;
    curl.args(["--oauth2-bearer", reader.trim()]);
    curl.arg(format!("https://{}/v1/whoami", text(&seat(&status, "two")["address"])));
    assert_eq!(Running::start(curl).wait().ok().json()["name"], "token viewer");

    // The newcomer leads alone: it opens the secret, and ships the artifact.
    let no_restarts = Paused::new(fleet.dev_pid());
    kit::signal(pid, Signal::SIGTERM);
    let at_two = |line: &str| run(&fleet, &format!("{line} --config two/client.toml"));
    at_two("restart web --yes").ok();
    at_two("ha rm coordinator").ok();
    assert_eq!(each(&at_two("ha ls --json").ok().json()["coordinators"], "name"), ["two"]);
    at_two("audit").ok().says("took the keys for a new coordinator");
    drop((no_restarts, two));
    await_seat(&fleet, "coordinator", "leader");
    finish(load);
}

#[test]
fn a_backup_from_etcd_restores_to_sqlite_and_an_emptied_etcd_holds() {
    let etcd = Cluster::of(1, &[]);
    let mut fleet = fleet().nodes(1).coordinators(1, &etcd).start();
    fleet.apply(&service("web", "v1", "")).ok();
    run(&fleet, "backup fleet.backup --plain").ok();
    fleet.stop(Signal::SIGTERM);
    fleet.resume();
    let pids = fleet.workload_pids();

    run(&fleet, "restore fleet.backup --state-dir restored --yes").ok().says("1 service");
    assert!(fleet.path("restored/fleet.db").exists() && !fleet.path("restored/etcd.toml").exists());

    etcd.control(&["del", "--prefix", "/"]).ok();
    fleet.status_once("it holds", |status| status["hold"].is_string());
    fleet.kill_daemons(&["node-1", "edge-1"]);
    until("both nodes have called", || {
        let shown = run(&fleet, "resume --dry-run").stdout;
        shown.contains("node-1") && shown.contains("edge-1")
    });
    run(&fleet, "resume --adopt --yes").ok();
    assert_eq!(fleet.workload_pids(), pids);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let (etcd, ports) = (Cluster::of(1, &[]), Ports::claim());
    let (fleet, other) = (fleet().nodes(0).proxies(0).start(), fleet().nodes(0).proxies(0).start());
    let (url, nowhere) = (etcd.urls(), format!("http://127.0.0.1:{}", ports.first));
    let secure = nowhere.replace("http", "https");
    fleet.write("empty.pem", "");
    for (line, code, cause) in [
        ("dev --dir new --coordinators 3".into(), 2, "need --etcd"),
        (format!("dev --dir new --etcd {nowhere}"), 2, "check its client port"),
        (format!("ha enable --yes --etcd {nowhere}"), 1, "check its client port"),
        (format!("ha enable --yes --etcd 127.0.0.1:{}", ports.first), 2, "is not an etcd URL"),
        (format!("ha enable --yes --etcd {url}/v3"), 2, "is not an etcd URL"),
        (format!("ha enable --yes --etcd {url},{url}"), 2, "given twice"),
        (format!("ha enable --yes --etcd {url} --prefix /open"), 2, "not a valid prefix"),
        (format!("ha enable --yes --etcd {secure}"), 2, "needs the certificate of etcd's CA"),
        (format!("ha enable --yes --etcd {secure} --etcd-ca empty.pem"), 2, "not a certificate"),
        (format!("ha enable --yes --etcd {secure} --etcd-ca gone.pem"), 2, "cannot read gone.pem"),
        ("ha rm coordinator".into(), 1, "store is SQLite"),
    ] {
        run(&fleet, &line).exits(code).says(cause);
    }
    assert!(!fleet.path("new").exists() && fleet.path("fleet/coordinator/fleet.db").exists());
    assert_eq!(fleet.leader(), "coordinator");

    let enable = format!("ha enable --yes --etcd {nowhere},{url}");
    run(&fleet, &enable).ok().says("without https");
    run(&other, &enable).exits(1).says("has a fleet under /tidewall/ already");
    run(&fleet, "ha rm nobody").exits(1).says("there is no coordinator nobody");
    let foreign = other.path("fleet/coordinator");
    run(&fleet, &format!("ha join --state-dir {}", foreign.display()))
        .exits(1)
        .says("another fleet");

    run(&fleet, "ha join --state-dir two").ok();
    std::fs::remove_file(fleet.path("two/secrets.key")).unwrap();
    start_coordinator(&fleet, "two", "two", ports.first)
        .wait()
        .exits(1)
        .says("secrets.key is missing");
    run(&fleet, "ha join --state-dir two").ok();
    let access = std::fs::read_to_string(fleet.path("two/etcd.toml")).unwrap();
    fleet.write("two/etcd.toml", access.replace("\"/tidewall/\"", "\"/before-a-restore/\""));
    run(&fleet, "ha join --state-dir two").ok();
    assert_eq!(std::fs::read_to_string(fleet.path("two/etcd.toml")).unwrap(), access);
    for file in ["ca.pem", "ca.key"] {
        std::fs::copy(foreign.join(file), fleet.path("two").join(file)).unwrap();
    }
    start_coordinator(&fleet, "two", "two", ports.first).wait().exits(1).says("another fleet");
}
