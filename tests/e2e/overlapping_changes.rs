//! A drain that starts at each step of a deploy, and a deploy at each step of a drain.

use std::path::PathBuf;

use kit::{DevFleet, Load, http, items, service};

use crate::{Held, Paused, await_wait, begin, each, fleet, homes, run, stalling};

#[derive(Clone, Copy, Debug)]
enum Step {
    Starting,
    Routing,
    Draining,
    Stopping,
}

const STEPS: [Step; 4] = [Step::Starting, Step::Routing, Step::Draining, Step::Stopping];

/// Keeps a service's next handover at one step.
enum Stall {
    File(PathBuf),
    Edge(Paused),
    Request(Held),
}

impl Step {
    fn stall(self, fleet: &DevFleet, name: &str) -> Stall {
        match self {
            Self::Starting => Stall::File(fleet.write(&format!("{name}.start"), "")),
            Self::Routing => Stall::Edge(Paused::new(fleet.daemon_pid("edge-1"))),
            Self::Draining => {
                Stall::Request(Held::begin(fleet, fleet.proxy(0), &format!("{name}.test")))
            }
            Self::Stopping => Stall::File(fleet.write(&format!("{name}.stop"), "")),
        }
    }

    #[track_caller]
    fn reached(self, fleet: &DevFleet, stall: &Stall) {
        // The load's own requests hold other replicas for a moment too.
        if let Stall::Request(held) = stall {
            let shell = kit::parent_of(held.pid);
            fleet.status_once("the replica with the request drains", |status| {
                let mut replicas =
                    items(&status["services"]).iter().flat_map(|s| items(&s["replicas"]));
                replicas.any(|replica| replica["pid"] == shell && replica["state"] == "draining")
            });
        }
        let wait = match self {
            Self::Starting => "to be ready on",
            Self::Routing => "edge-1 to route to",
            Self::Draining => "1 request in flight",
            Self::Stopping => "to stop on",
        };
        await_wait(fleet, wait);
    }
}

impl Stall {
    fn release(self) {
        match self {
            Self::File(path) => std::fs::remove_file(path).unwrap(),
            Self::Edge(paused) => drop(paused),
            Self::Request(held) => drop(held.succeeds()),
        }
    }
}

/// Three nodes under load, with one replica each of `web` and `api`, and the global `probe`.
struct Scene {
    loads: [Load; 3],
    fleet: DevFleet,
    version: usize,
}

impl Scene {
    fn new() -> Self {
        let fleet = fleet().nodes(3).start();
        let file = ["web", "api", "probe"].map(|name| Self::table(&fleet, name, "v0"));
        fleet.apply(&file.concat()).ok();
        let requests = [("GET", "/"), ("POST", "/slow?50")];
        let load = |host| Load::of(&fleet.proxies(), host, &requests);
        Self { loads: ["web.test", "api.test", "probe.test"].map(load), fleet, version: 0 }
    }

    fn table(fleet: &DevFleet, name: &str, version: &str) -> String {
        match name {
            "api" => service(name, version, ""),
            "probe" => stalling(fleet, name, version, "replicas = \"global\""),
            _ => stalling(fleet, name, version, ""),
        }
    }

    /// The command that deploys the present version.
    fn deploy(&self, name: &str) -> String {
        let table = Self::table(&self.fleet, name, &format!("v{}", self.version));
        self.fleet.write(&format!("{name}.toml"), table);
        format!("apply {name}.toml")
    }

    fn home(&self, name: &str) -> String {
        homes(&self.fleet, name).remove(0)
    }

    #[track_caller]
    fn is_refused(&self, command: &str, reason: &str) {
        run(&self.fleet, &format!("{command} --yes")).exits(1).says(reason);
    }

    /// Awaits the operations, checks what runs where, and opens the node again.
    #[track_caller]
    fn settle(&mut self, operations: &[String], drained: &str, deployed: &[&str]) {
        let fleet = &self.fleet;
        for id in operations.iter() {
            run(fleet, &format!("op watch {id}")).ok();
        }
        let status = fleet.status();
        assert_eq!(status["converged"], true, "{status}");
        assert_eq!(each(&status["services"], "name"), ["api", "probe", "web"]);
        for (name, count) in [("web", 1), ("api", 1), ("probe", 2)] {
            let nodes = homes(fleet, name);
            assert!(nodes.len() == count && !nodes.iter().any(|node| node == drained), "{status}");
        }
        assert_eq!(kit::haproxy::servers(&fleet.proxy_dir(0)).len(), 4);

        run(fleet, &format!("node uncordon {drained} --yes")).ok();
        assert_eq!(homes(fleet, "probe"), ["node-1", "node-2", "node-3"]);
        for replica in deployed.iter().flat_map(|name| fleet.replicas(name)) {
            let address = crate::text(&replica["address"]).parse().unwrap();
            assert_eq!(
                http::get(address, "any", "/").unwrap().word(0),
                format!("v{}", self.version)
            );
        }
    }

    fn finish(self) {
        for load in self.loads {
            load.finish_without_failures();
        }
    }
}

#[test]
fn a_drain_at_every_step_of_a_deploy_is_refused_only_where_that_service_runs() {
    let mut scene = Scene::new();
    for step in STEPS {
        scene.version += 1;
        let (busy, stall) = (scene.home("web"), step.stall(&scene.fleet, "web"));
        let deploy = begin(&scene.fleet, &scene.deploy("web"));
        step.reached(&scene.fleet, &stall);
        let reason = format!("operation {deploy} (apply) is still changing web");
        scene.is_refused(&format!("node drain {busy}"), &reason);
        let other = scene.home("api");
        let drain = begin(&scene.fleet, &format!("node drain {other}"));
        stall.release();
        scene.settle(&[deploy, drain], &other, &["web"]);
    }
    scene.finish();
}

#[test]
fn a_drain_at_every_step_of_a_global_services_deploy_runs_beside_it() {
    let mut scene = Scene::new();
    // The drain meets the first slot to be handed over, and the last.
    for (step, node) in STEPS.into_iter().flat_map(|step| [(step, "node-1"), (step, "node-3")]) {
        scene.version += 1;
        let stall = step.stall(&scene.fleet, "probe");
        let deploy = begin(&scene.fleet, &scene.deploy("probe"));
        step.reached(&scene.fleet, &stall);
        let drain = begin(&scene.fleet, &format!("node drain {node}"));
        stall.release();
        scene.settle(&[deploy, drain], node, &["probe"]);
    }
    scene.finish();
}

#[test]
fn a_deploy_at_every_step_of_a_drain_is_refused_only_for_a_service_that_moves() {
    let mut scene = Scene::new();
    for step in STEPS {
        scene.version += 1;
        let (node, stall) = (scene.home("web"), step.stall(&scene.fleet, "web"));
        let drain = begin(&scene.fleet, &format!("node drain {node}"));
        step.reached(&scene.fleet, &stall);
        let reason = format!("operation {drain} (node drain) is still changing");
        scene.is_refused(&scene.deploy("web"), &format!("{reason} web"));
        scene.is_refused(&format!("node uncordon {node}"), &reason);
        let deploys = ["api", "probe"].map(|name| begin(&scene.fleet, &scene.deploy(name)));
        stall.release();
        scene.settle(&[&deploys[..], &[drain]].concat(), &node, &["api", "probe"]);
    }
    scene.finish();
}

/// A drain stops global slots where they are, so none of them may turn into one that must move.
#[test]
fn a_service_that_stops_being_global_never_stays_on_a_drained_node() {
    let fleet = fleet().nodes(2).start();
    let probe = |version, count| stalling(&fleet, "probe", version, &format!("replicas = {count}"));
    fleet.apply(&(stalling(&fleet, "web", "v1", "") + &probe("v1", "\"global\""))).ok();
    let load = Load::mixed(&fleet.proxies(), "probe.test", "/slow?100");
    let stall = Step::Starting.stall(&fleet, "web");
    let drain = begin(&fleet, "node drain node-1");
    fleet.apply(&probe("v1", "2")).ok();
    assert_eq!(homes(&fleet, "probe"), ["node-2"; 2]);
    stall.release();
    run(&fleet, &format!("op watch {drain}")).ok();

    // Nor may a roll-back turn it into one.
    run(&fleet, "node uncordon node-1 --yes").ok();
    let stall = Step::Starting.stall(&fleet, "probe");
    let deploy = fleet.start_apply(&probe("v2", "\"global\""));
    Step::Starting.reached(&fleet, &stall);
    run(&fleet, "node drain node-2 --dry-run").exits(1).says("is still changing probe");
    stall.release();
    deploy.wait().ok();

    run(&fleet, "node drain node-2 --yes").ok();
    fleet.apply(&probe("v2", "2")).ok();
    assert_eq!(homes(&fleet, "probe"), ["node-1"; 2]);
    load.finish_without_failures();
}
