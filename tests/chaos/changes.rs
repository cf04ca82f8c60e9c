//! The operator, who deploys, reloads, drains, recycles and replaces the CA without a break, and notes what was acknowledged.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kit::{items, service};
use serde_json::Value;

use crate::faults::LOST_AFTER;
use crate::report::time_of_day;
use crate::site::{EDGES, Site};
use crate::traffic::{PROXY, RECEIPTS_FILE};

/// Past every deadline that the fleet file sets, also for a roll-back.
const LONGEST_OPERATION: Duration = Duration::from_secs(300);
/// A coordinator keeps somewhat more ended operations than this.
const KEPT_OPERATIONS: u64 = 150;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Deploy,
    /// A deploy that also reloads the edges and the local proxies.
    Reload,
    Drain,
    Uncordon,
    Recycle,
    Rotate,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub asked: usize,
    pub acknowledged: usize,
    pub succeeded: usize,
}

#[derive(Default)]
pub struct Changes {
    pub counts: BTreeMap<Change, Counts>,
    pub losses: Vec<String>,
    pub reload_count: u64,
    /// The plan of each acknowledged operation.
    plans: BTreeMap<u64, Value>,
    /// That of the last deploy that succeeded.
    version: u64,
}

/// Another `edition` takes a reload of every proxy.
fn fleet_file(site: &Site, version: u64, edition: u64) -> String {
    let table = |name, more| {
        let receipts = site.fleet.path(RECEIPTS_FILE);
        let more = format!(
            "env.RECEIPTS = {receipts:?}\nupdate.deadline = \"40s\"\ntimeouts.response = \"{}ms\"\n\
             health = {{ path = \"/healthz\", restart_after = \"2s\" }}\n{more}",
            60_000 + edition
        );
        service(name, &version.to_string(), &more)
    };
    let api = "replicas = 2\nports = { http = 80, admin = 9090 }\n\
               route = [\"api.test\", { host = \"admin.test\", port = \"admin\" }]";
    let on_both_ports = r#"["sh", "-c", "PORT=$PORT_ADMIN ./workload & exec ./workload"]"#;
    format!(
        "[fleet]\nlost_after = \"{}s\"\n[group.pool]\nmax = 5\ndeadline = \"60s\"\nback_off = \"5s\"\n{}{}{}",
        LOST_AFTER.as_secs(),
        table("api", api).replace("[\"./workload\"]", on_both_ports),
        table("web", "replicas = 3\nuses = [\"api\"]"),
        table("solo", "update.surge = 0\nupdate.unavailable = 1\nqueue = \"80s\""),
    )
}

pub fn deploy_the_first_version(site: &Site) {
    site.fleet.apply(&fleet_file(site, 0, 0)).ok();
    site.fleet.converged();
}

pub fn await_convergence(site: &Site) {
    site.fleet.converged();
}

pub fn reloads_of_edges(site: &Site) -> u64 {
    let status = site.fleet.converged();
    let is_edge = |proxy: &&Value| proxy["name"].as_str().unwrap().starts_with("edge-");
    let edges = items(&status["proxies"]).iter().filter(is_edge);
    edges.map(|proxy| proxy["reloads"].as_u64().unwrap()).sum()
}

fn operations(site: &Site) -> Option<Vec<Value>> {
    let run = site.run("op ls --json");
    (run.code == Some(0)).then(|| items(&run.json()["operations"]).to_vec())
}

/// Once none is running. One whose start was not acknowledged may be among them.
pub fn ended_operations(site: &Site) -> Vec<Value> {
    let (began, has_ended) = (Instant::now(), |it: &Value| !it["ended_at"].is_null());
    loop {
        match operations(site) {
            Some(all) if all.iter().all(has_ended) => return all,
            _ => assert!(began.elapsed() < LONGEST_OPERATION, "stuck: {:?}", site.run("status")),
        }
        std::thread::sleep(Duration::from_millis(300));
    }
}

pub fn make(site: &Site, end: Instant) -> Changes {
    use Change::*;
    let (mut changes, mut edition) = (Changes::default(), 0);
    let turns = (1..).zip([Reload, Drain, Uncordon, Deploy, Recycle, Rotate].into_iter().cycle());
    // Even a run that is short of time has one of each.
    for (turn, change) in turns.take_while(|(turn, _)| *turn <= 6 || Instant::now() < end) {
        let status = site.fleet.status_once("a coordinator answers", |_| true);
        let mut workers: Vec<_> =
            items(&status["nodes"]).iter().filter(|node| node["group"] == "pool").collect();
        workers.sort_by_key(|node| node["replica_count"].as_u64());
        let names: Vec<_> = workers.iter().map(|node| node["name"].as_str().unwrap()).collect();
        let busiest = names.last().unwrap();
        let line = match change {
            Deploy | Reload => {
                if change == Reload {
                    edition = turn;
                }
                site.fleet.write("fleet.toml", fleet_file(site, turn, edition));
                "apply fleet.toml".into()
            }
            Drain => format!("node drain {busiest}"),
            Uncordon => format!("node uncordon {}", names.join(" ")),
            Recycle => format!("node recycle {busiest}"),
            Rotate => plan_a_rotation(site),
        };
        if changes.carry_out(site, change, &line) && matches!(change, Deploy | Reload) {
            changes.version = turn;
            changes.check_version(site);
        } else if change == Rotate {
            site.renew_worker_token();
        }
    }
    changes
}

/// Returns the command for one that leaves no daemon out, since that would need a token to return.
fn plan_a_rotation(site: &Site) -> String {
    kit::eventually("every daemon answers", || match site.run("cert rotate-ca --out ca.plan") {
        run if run.code == Some(0) && !run.stdout.contains("left out") => {
            Ok("apply ca.plan".into())
        }
        run => Err(run),
    })
}

impl Changes {
    /// Returns whether it has succeeded.
    fn carry_out(&mut self, site: &Site, change: Change, line: &str) -> bool {
        let run = site.run(&format!("{line} --yes --no-wait --json"));
        let started = Some(run.json()["operation"].clone()).filter(|_| run.code == Some(0));
        let started = started.and_then(|it| Some((it["id"].as_u64()?, it["plan_id"].clone())));
        if let Some((id, plan)) = started.clone()
            && self.plans.insert(id, plan).is_some()
        {
            self.losses.push(format!("operation {id} was acknowledged twice"));
        }
        let all = ended_operations(site);
        self.compare_with(&all);
        let own = started.as_ref().and_then(|(id, _)| all.iter().find(|it| it["id"] == *id));
        let outcome = match own {
            Some(own) => format!("{} {} {}", own["id"], own["state"], own["failure"]["reason"]),
            None => format!("not begun {}", run.json()["error"]),
        };
        println!("{} {line}: {}", time_of_day(), outcome.trim_end_matches(" null"));
        let has_succeeded = own.is_some_and(|own| own["state"] == "succeeded");
        let counts = self.counts.entry(change).or_default();
        counts.asked += 1;
        counts.acknowledged += usize::from(started.is_some());
        counts.succeeded += usize::from(has_succeeded);
        has_succeeded
    }

    fn compare_with(&mut self, stored: &[Value]) {
        let newest = self.plans.keys().next_back().copied().unwrap_or(0);
        let is_lost = |id: &u64, plan: &mut Value| {
            !stored.iter().any(|it| it["id"] == *id && it["plan_id"] == *plan)
        };
        let lost = self.plans.extract_if(newest.saturating_sub(KEPT_OPERATIONS).., is_lost);
        self.losses.extend(lost.map(|(id, _)| format!("operation {id} is gone from the store")));
    }

    /// No edge may serve a version from before the last one that was reported as deployed.
    fn check_version(&mut self, site: &Site) {
        for (host, path) in EDGES.flat_map(|host| [(host, "/"), (host, "/call?API/")]) {
            let answer = site.network.host(host).within(|| kit::http::get(PROXY, "web.test", path));
            let served = answer.ok().and_then(|answer| answer.word(0).parse::<u64>().ok());
            if let Some(served) = served.filter(|served| *served < self.version) {
                self.losses.push(format!("{path} is at version {served} after {}", self.version));
            }
        }
    }

    pub fn count_reloads(&mut self, site: &Site, before: u64) {
        self.reload_count = reloads_of_edges(site) - before;
    }

    pub fn look_for_losses(&mut self, site: &Site) {
        self.compare_with(&ended_operations(site));
        self.check_version(site);
    }
}
