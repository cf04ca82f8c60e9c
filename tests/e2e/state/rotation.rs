//! `cert rotate-ca`: nothing restarts, and nothing of the old keys opens anything afterwards.

use std::collections::BTreeSet;
use std::fs;

use coordinator::store::{Sqlite, Store};
use coordinator::vault::Vault;
use kit::{Running, items, service};
use reqwest::Method;
use serde_json::Value;
use shared::base::ids::FleetId;
use shared::wire::ProblemCode;
use state::fleet::Fleet;
use transport::client::Client;
use transport::pki::identity::{Credential, Identity};
use transport::pki::tls;

use super::Hosts;
use super::certificates::{copy_client_files, node_credential};
use crate::{
    BACKUP_PASSWORD, Paused, await_node, await_wait, backups_to, each, finish, node, pid, run,
    set_secret, text,
};

/// It has a secret with an earlier value, and a variable from an `env_file`.
fn shop(hosts: &Hosts, colour: &str) -> String {
    hosts.write("web.env", format!("COLOUR={colour}\n"));
    service("web", "v1", "replicas = 2\nenv_file = \"web.env\"\nsecrets.KEY = \"key\"")
}

/// As a replica that starts now gets it.
fn variable(hosts: &Hosts, name: &str) -> String {
    let file = hosts.path("variable");
    let script = format!("echo \"${name}\" > {}", file.display());
    hosts.run(&["run", "web", "--", "sh", "-c", &script]).ok();
    fs::read_to_string(file).unwrap().trim().into()
}

/// Every sealed value of every record, in hex.
fn sealed_values(hosts: &Hosts) -> BTreeSet<String> {
    fn gather(json: &Value, is_sealed: bool, found: &mut BTreeSet<String>) {
        match json {
            Value::String(text) if is_sealed && !text.is_empty() => found.extend([text.clone()]),
            Value::Array(all) => all.iter().for_each(|it| gather(it, is_sealed, found)),
            Value::Object(all) => {
                all.iter().for_each(|(key, it)| gather(it, is_sealed || key == "sealed", found));
            }
            _ => {}
        }
    }
    let (mut store, mut found) =
        (Sqlite::open(&hosts.path("fleet/fleet.db")).unwrap(), BTreeSet::new());
    let mut take =
        |json: &str| Ok(serde_json::from_str(json).map(|it| gather(&it, false, &mut found))?);
    store.snapshot().unwrap().for_each(&mut take).unwrap();
    found
}

fn restic_keys(hosts: &Hosts) -> BTreeSet<String> {
    let mut restic = std::process::Command::new("restic");
    restic.args(["--no-cache", "key", "list", "--json", "--no-lock", "-r"]);
    restic.arg(hosts.path("repository/volumes/db/1")).env("RESTIC_PASSWORD", BACKUP_PASSWORD);
    let keys = Running::start(restic).wait().ok().json();
    let of_nodes =
        items(&keys).iter().filter(|it| text(&it["userName"]).starts_with("tidewall-node"));
    of_nodes.map(|it| text(&it["id"]).into()).collect()
}

fn cas_in(hosts: &Hosts, dir: &str) -> String {
    fs::read_to_string(hosts.path(dir).join("ca.pem")).unwrap()
}

fn web_and_proxy(hosts: &Hosts) -> (Vec<u64>, Value, Vec<u64>) {
    let agents = hosts.agents.values().map(|(it, _)| it.process.as_ref().unwrap().pid());
    let worker = hosts.converged()["proxies"][0]["worker_pid"].clone();
    (hosts.replicas("web").iter().map(pid).collect(), worker, agents.collect())
}

#[test]
fn under_load_and_with_the_coordinator_killed_at_each_step_every_key_is_replaced() {
    let mut hosts = Hosts::new().start(&["one", "two"]);
    set_secret(&hosts, "key", "earlier").ok();
    set_secret(&hosts, "key", "present").ok();
    let rest = "[fleet]\nlost_after = \"5m\"\n".to_owned()
        + &backups_to(&hosts, hosts.path("repository").to_str().unwrap())
        + &service("db", "v1", "volumes.data = \"data\"");
    hosts.apply(&(rest.clone() + &shop(&hosts, "red"))).ok();
    let file = rest + &shop(&hosts, "blue");
    hosts.apply(&file).ok();
    hosts.write("fleet.toml", file.replace("v1", "v2"));
    run(&hosts, "apply fleet.toml --out saved.plan").ok();
    run(&hosts, "volume backup db").ok();
    let (old_admin, old_node) = (copy_client_files(&hosts), node_credential(&hosts, "one"));
    let token = hosts.token("--role deploy --name ci --service web");
    hosts.write("ci.toml", format!("coordinator = \"{}\"\ntoken = \"{token}\"", hosts.address));
    run(&hosts, "cert issue --admin --name alice --out alice").ok();
    hosts.write("old/secrets.key", fs::read(hosts.path("fleet/secrets.key")).unwrap());
    let (sealed, repository_keys) = (sealed_values(&hosts), restic_keys(&hosts));
    let (before, load) = (web_and_proxy(&hosts), hosts.load("web"));

    let (runtime, edge) = (actix::System::new(), node(&hosts.status(), "edge").clone());
    let call = |client: &Client| {
        let answer = runtime.block_on(async {
            client.send(client.request(Method::GET, "/healthz")).await?.bytes().await.unwrap();
            Ok(())
        });
        answer.map_err(|problem: shared::wire::Problem| (problem.code, problem.detail))
    };
    let edge_id = Identity::Node(text(&edge["id"]).parse().unwrap());
    let to_edge = |it: &Credential| Client::new(text(&edge["address"]), &edge_id, it).unwrap();
    let open = to_edge(&old_admin);

    run(&hosts, "cert rotate-ca --out ca.plan").ok().says("first give [backup] a new repository");
    run(&hosts, "apply ca.plan --yes --config laptop/client.toml").exits(2).says("lock you out");

    // The first step is held up by a file that cannot be written, and each other by a node.
    fs::create_dir(hosts.path("fleet/rotation.key.new")).unwrap();
    let rotation = hosts.spawn(&["cert", "rotate-ca", "--yes", "--config", "laptop/client.toml"]);
    await_wait(&hosts, "the coordinator to store the new keys (cannot write");
    let id = hosts.status()["operations"][0]["id"].to_string();
    hosts.kill_coordinator();
    fs::remove_dir(hosts.path("fleet/rotation.key.new")).unwrap();
    let agent = hosts.agents["two"].0.process.as_ref().unwrap().pid();
    let mut paused = Paused::new(agent);
    hosts.start_coordinator();
    let mut coordinator_client = None;
    for deed in ["trust the new CA", "get a certificate of the new CA", "drop the old CA"] {
        let wait = format!("two to {deed}");
        await_wait(&hosts, &wait);
        hosts.kill_coordinator();
        hosts.start_coordinator();
        await_wait(&hosts, &wait);
        run(&hosts, &format!("op pause {id}")).ok();
        drop(paused);
        let is_waiting = |status: &Value| status["operations"].to_string().contains(deed);
        hosts.status_once("every node has taken the step", |it| !is_waiting(it));
        if deed != "drop the old CA" {
            let to = if crate::homes(&hosts, "db") == ["one"] { "two" } else { "one" };
            run(&hosts, &format!("volume migrate db/1 --to {to} --yes")).ok();
            assert_eq!(call(&open), Ok(()));
            // A holder of the old key would take any server for the fleet's.
            let thief = Credential { ca: cas_in(&hosts, "fleet"), ..old_admin.clone() };
            let client = Client::new(hosts.address, &Identity::Coordinator, &thief).unwrap();
            assert_eq!(call(coordinator_client.insert(client)), Ok(()));
        }
        if deed == "get a certificate of the new CA" {
            run(&hosts, "backup midway.backup --plain").ok();
            hosts.write("alice/ca.pem", cas_in(&hosts, "fleet"));
            let by_alice = run(&hosts, "token create --config alice/client.toml");
            by_alice.exits(1).says("the CA that is being replaced");
        }
        paused = Paused::new(agent);
        run(&hosts, &format!("op resume {id}")).ok();
        if deed == "get a certificate of the new CA" {
            await_wait(&hosts, "two to drop");
            for client in [&open, coordinator_client.as_ref().unwrap()] {
                let (code, why) = call(client).unwrap_err();
                assert!(
                    code == ProblemCode::Unauthenticated && why.contains("a CA that was replaced"),
                    "{why}"
                );
            }
        }
    }
    drop(paused);
    let said = rotation.wait().ok().says("these access tokens stop working: ci");
    said.says("certificates stop working: alice");
    assert_eq!(web_and_proxy(&hosts), before);

    // Only the laptop that ran it has come along, with a new key and without the old CA.
    let new_ca = cas_in(&hosts, "fleet");
    assert!(tls::trust_of(&new_ca).unwrap().other.is_none() && new_ca != old_admin.ca);
    assert_eq!(cas_in(&hosts, "laptop"), new_ca);
    assert_eq!(node_credential(&hosts, "two").ca, new_ca);
    run(&hosts, "audit --config laptop/client.toml")
        .ok()
        .says("went from the CA")
        .says("retired the old CA");
    for dir in ["fleet", "laptop"] {
        assert!(fs::read_to_string(hosts.path(dir).join("admin.key")).unwrap() != old_admin.key);
    }
    run(&hosts, "status --config ci.toml").exits(1).says("cert rotate-ca");
    run(&hosts, "status --config alice/client.toml").exits(1);
    run(&hosts, "restore midway.backup --state-dir elsewhere --yes").ok();
    assert_eq!(
        cas_in(&hosts, "elsewhere"),
        new_ca,
        "it would have the nodes trust the old one again"
    );
    assert!(!run(&hosts, "token ls").ok().stdout.contains("deploy"));
    for old in [&old_admin, &old_node] {
        let old = Credential { ca: new_ca.clone(), ..old.clone() };
        let to_coordinator = Client::new(hosts.address, &Identity::Coordinator, &old).unwrap();
        for client in [to_edge(&old), to_coordinator] {
            assert!(call(&client).is_err_and(|(code, _)| code != ProblemCode::Forbidden));
        }
    }

    let now_sealed = sealed_values(&hosts);
    assert!(sealed.len() == 5 && now_sealed.len() == 5 && now_sealed.is_disjoint(&sealed));
    let records = Sqlite::open(&hosts.path("fleet/fleet.db")).unwrap().load().unwrap();
    let (fleet, key) = (Fleet::open(FleetId::from_bits(0), records), "key".parse().unwrap());
    assert!(Vault::open(&hosts.path("old"), true).unwrap().reveal(&fleet, &key, None).is_err());
    assert!(!hosts.path("fleet/rotation.key").exists());
    let on_disk =
        ["fleet/fleet.db", "fleet/fleet.db-wal"].map(|it| fs::read(hosts.path(it)).unwrap());
    let on_disk = String::from_utf8_lossy(&on_disk.concat()).into_owned();
    assert!(!sealed.iter().any(|old| on_disk.contains(old)), "a free page has one");

    hosts.apply(&file).ok().says("No changes");
    run(&hosts, "apply saved.plan --yes").exits(1).says("has been replaced. Plan again");
    assert_eq!([variable(&hosts, "KEY"), variable(&hosts, "COLOUR")], ["present", "blue"]);
    run(&hosts, "rollback web --yes").ok();
    run(&hosts, "secret rollback key --yes").ok();
    assert_eq!([variable(&hosts, "KEY"), variable(&hosts, "COLOUR")], ["earlier", "red"]);
    kit::until("the backup that follows has replaced the node's key to its repository", || {
        let keys = restic_keys(&hosts);
        keys.len() == 1 && keys.is_disjoint(&repository_keys)
    });
    run(&hosts, "volume backup db").ok();
    finish(load);
}

#[test]
fn a_node_that_was_off_comes_back_and_an_earlier_backup_restores() {
    let mut hosts = Hosts::new().start(&["one"]);
    set_secret(&hosts, "key", "present").ok();
    let rest = service("db", "v1", "volumes.data = \"data\"");
    let file = rest.clone() + &shop(&hosts, "red");
    hosts.apply(&file).ok();
    run(&hosts, "backup old.backup --plain").ok();
    let (pids, before, old_token) = (hosts.pids(), hosts.converged(), hosts.token("--worker"));
    let load = hosts.load("web");
    hosts.stop_agent("one");
    hosts.status_once("one is silent", |it| !node(it, "one")["problem"].is_null());
    let said = run(&hosts, "cert rotate-ca --yes").ok().says("it goes on without one");
    said.says("one missed the change of CA. To bring one back, run `tidewall join` there");
    run(&hosts, "status").says("one missed the change of CA");

    hosts.start_agent("one", Some(&old_token));
    kit::until("the agent says what to do", || hosts.agent_log("one").contains("fresh join token"));
    hosts.stop_agent("one");
    hosts.start_agent("one", Some(&hosts.token("--worker")));
    assert_eq!(hosts.pids(), pids);
    let status = hosts
        .status_once("nothing is left to do", |it| !it["warnings"].to_string().contains("missed"));
    assert_eq!(each(&status["nodes"], "id"), each(&before["nodes"], "id"));
    assert_eq!(status["fleet"], before["fleet"]);

    // Into the folder that has the later keys. What was deployed since is adopted.
    let later = rest + &shop(&hosts, "blue");
    hosts.apply(&later).ok();
    let (pids, ca) = (hosts.pids(), cas_in(&hosts, "fleet"));
    hosts.kill_coordinator();
    run(&hosts, "restore old.backup --state-dir fleet --yes").ok().says("later keys stay");
    hosts.start_coordinator();
    run(&hosts, "cert rotate-ca --yes").exits(1).says("restored from a backup");
    run(&hosts, "resume --adopt --yes").ok();
    assert_eq!((hosts.pids(), cas_in(&hosts, "fleet")), (pids, ca));
    hosts.apply(&later).ok().says("No changes");
    assert_eq!(variable(&hosts, "KEY"), "present");

    // On a new host. No node goes back to the backup's CA.
    run(&hosts, "backup old.backup --plain").ok();
    run(&hosts, "cert rotate-ca --yes").ok();
    let pids = hosts.pids();
    hosts.kill_coordinator();
    fs::remove_dir_all(hosts.path("fleet")).unwrap();
    run(&hosts, "restore old.backup --state-dir fleet --yes").ok();
    hosts.start_coordinator();
    hosts.stop_agent("one");
    hosts.start_agent("one", Some(&hosts.token("--worker")));
    kit::until("the agent names the way", || hosts.agent_log("one").contains("--new-ca"));
    hosts.kill_coordinator();
    run(&hosts, "restore old.backup --state-dir fleet --new-ca --yes").ok().says("has a new CA");
    hosts.start_coordinator();
    for name in ["edge", "one"] {
        hosts.stop_agent(name);
        hosts.start_agent(name, Some(&hosts.token("--worker")));
    }
    let ca = cas_in(&hosts, "fleet");
    kit::until("both have rejoined", || {
        ["edge", "one"].iter().all(|it| node_credential(&hosts, it).ca == ca)
    });
    run(&hosts, "resume --adopt --yes").ok();
    await_node(&hosts, "one", "ready");
    assert_eq!(hosts.pids(), pids);
    hosts.apply(&later).ok().says("No changes");
    assert_eq!([variable(&hosts, "KEY"), variable(&hosts, "COLOUR")], ["present", "blue"]);
    finish(load);
}
