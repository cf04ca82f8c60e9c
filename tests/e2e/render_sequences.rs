//! Random sequences of renders against real HAProxy. After each apply, the live worker must equal
//! a fresh one started from the files. The test itself plays the coordinator.

mod model;

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use kit::http::Connection;
use kit::tls::TestCa;
use kit::{DevFleet, Running, eventually, haproxy};
use model::{HOSTS, Model, PATHS};
use planner::proxy::diff::{Baseline, diff};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use shared::base::ids::{Epoch, Generation};
use shared::haproxy::decision::Verdict;
use shared::haproxy::render::Render;
use shared::wire::proxy::{ApplyAck, Outcome, ProxyReport};
use shared::wire::{Fence, ProblemCode};
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::routes::agent::{ApplyRender, GetState};

use crate::{Paused, fleet};

/// Servers, maps, certificates and crt-lists, as lines that two workers can be compared by.
pub fn worker_state(dir: &Path) -> BTreeSet<String> {
    // HAProxy refuses a question about certificates while it answers the agent's.
    let ask = |command: &str| {
        eventually("its certificates are not locked", || {
            let reply = haproxy::admin(dir, command);
            if reply.contains("locked") { Err(reply) } else { Ok(reply) }
        })
    };
    let mut state = BTreeSet::new();
    for row in ask("show servers state")
        .lines()
        .skip(2)
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .filter(|row| row.len() > 18)
    {
        let admin = row[6].parse::<u8>().unwrap();
        let (maintenance, drain) = (admin & 0x01 != 0, admin & 0x09 == 0x08);
        state.insert(format!(
            "server {}/{} {}:{} weight {} {maintenance} {drain} up {}",
            row[1], row[3], row[4], row[18], row[7], row[5]
        ));
    }
    state.extend(
        ask("show backend")
            .lines()
            .filter(|name| name.starts_with("svc."))
            .map(|name| format!("backend {name}")),
    );
    for path in ask("show map")
        .lines()
        .filter_map(|line| line.split(['(', ')']).nth(1))
        .filter(|path| path.starts_with("current/"))
    {
        let listing = ask(&format!("show map {path}"));
        let entries = listing.lines().filter_map(|line| Some(line.split_once(' ')?.1));
        let mut entries: Vec<_> = entries.collect();
        if !path.contains("ordered") {
            entries.sort();
        }
        state.insert(format!("map {path} {entries:?}"));
    }
    for path in ask("show ssl cert").lines().filter(|line| line.contains("current/")) {
        let details = ask(&format!("show ssl cert {path}"));
        state.insert(format!(
            "certificate {path} {:?}",
            details.lines().find(|line| line.starts_with("SHA1"))
        ));
    }
    let list = ask("show ssl crt-list current/https.crtlist");
    state.extend(
        list.lines()
            .filter(|line| line.starts_with("current/"))
            .map(|line| format!("listed {}", line.trim())),
    );
    state
}

/// What a client gets for every host and path that the model can route, over HTTP and HTTPS.
fn answers(http: SocketAddr, https: SocketAddr, ca: &TestCa) -> Vec<String> {
    let mut answers = Vec::new();
    for host in HOSTS.map(|host| host.replace('*', "any")) {
        for path in PATHS.map(|path| format!("{path}/x")) {
            let response =
                Connection::open(http).unwrap().request("GET", &host, &path, "").unwrap();
            answers.push(format!(
                "{host}{path} {} {:?} {}",
                response.status,
                response.header("x-mapped"),
                response.body
            ));
        }
        let secure = ca.connect(https, &host).ok().map(|(mut connection, certificate)| {
            (
                shared::base::digest::Digest::of(certificate),
                connection.request("GET", &host, "/a/b", "").unwrap().body,
            )
        });
        answers.push(format!("https {host} {secure:?}"));
    }
    answers
}

struct Puppeteer {
    runtime: actix::SystemRunner,
    agent: Client,
    fence: Fence,
    renders: Vec<Arc<Render>>,
}

impl Puppeteer {
    fn new(fleet: &DevFleet) -> Self {
        let (status, runtime) = (fleet.status(), actix::System::new());
        let authority =
            transport::pki::ca::Authority::open_or_create(&fleet.path("fleet/coordinator"))
                .unwrap();
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
        let edge = Identity::Node(text(&status["nodes"][0]["id"]).parse().unwrap());
        let agent = Client::new(
            text(&status["nodes"][0]["address"]),
            &edge,
            &authority.issue(&Identity::Coordinator, None).unwrap(),
        );
        let fence = Fence {
            fleet: text(&status["fleet"]).parse().unwrap(),
            epoch: Epoch(99),
            generation: Generation(0),
            history: Default::default(),
        };
        Self { runtime, agent: agent.unwrap(), fence, renders: Vec::new() }
    }

    fn report(&self) -> ProxyReport {
        self.runtime
            .block_on(self.agent.execute(GetState::request(&Default::default())))
            .unwrap()
            .unwrap()
            .proxy
            .unwrap()
    }

    /// Returns the kinds of the ops that the worker ran.
    fn apply(&mut self, render: &Arc<Render>) -> Vec<&'static str> {
        self.renders.push(render.clone());
        self.fence.generation = self.fence.generation.next();
        eventually("the apply meets the baseline that it was made for", || {
            let report = self.report();
            let decision = diff(
                render,
                &Baseline::reported(&report, |id| {
                    self.renders.iter().find(|r| r.id() == id).cloned()
                }),
            );
            self.renders.extend(decision.in_place.iter().map(|in_place| in_place.worker.clone()));
            let request = decision.request(self.fence, report.basis);
            let ack: ApplyAck = match self
                .runtime
                .block_on(self.agent.execute(ApplyRender::request(&request)))
            {
                Err(problem) if problem.code == ProblemCode::StaleBaseline => return Err(problem),
                answer => answer.unwrap(),
            };
            let ops = match (decision.reload_decision.verdict, &ack.outcome) {
                (Verdict::Runtime, Outcome::Runtime) => decision.ops,
                (Verdict::Reload, Outcome::Scheduled) => {
                    decision.in_place.map(|in_place| in_place.ops).unwrap_or_default()
                }
                (Verdict::Reload, Outcome::Reloaded)
                | (Verdict::FileOnly, Outcome::FileOnly | Outcome::Unchanged) => Vec::new(),
                unplanned => panic!(
                    "{unplanned:?} for {:?}: {:?}",
                    decision.ops,
                    ack.report.proxy.as_ref().map(|proxy| &proxy.last_reload_decision)
                ),
            };
            Ok(ops.iter().map(|op| op.kind()).collect())
        })
    }
}

/// The same files, on other ports.
fn start_fresh(fleet: &DevFleet, program: &Path) -> (Running, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("current")).unwrap();
    for file in fs::read_dir(fleet.proxy_dir(0).join("current")).unwrap().map(Result::unwrap) {
        let moved = |text: String, port: usize| {
            text.replace(
                &format!("bind {}", fleet.proxy(port)),
                &format!("bind {}", fleet.proxy(port + 10)),
            )
        };
        let text = [0, 1].into_iter().fold(fs::read_to_string(file.path()).unwrap(), moved);
        fs::write(dir.path().join("current").join(file.file_name()), text).unwrap();
    }
    let mut command = Command::new(program);
    command.args(["-db", "-f", "current"]).current_dir(dir.path());
    let mut fresh = Running::start(command);
    eventually("the fresh worker answers", || {
        assert!(!fresh.has_ended(), "{:?}", fresh.so_far());
        haproxy::ask(dir.path(), "admin.sock", "show info")
    });
    (fresh, dir)
}

fn run(branch: &str) {
    let Some(program) = haproxy::branch(branch) else { return };
    let seed = std::env::var("TIDEWALL_SEED")
        .map_or(branch.replace('.', "").parse().unwrap(), |seed| seed.parse().unwrap());
    // With no routine repair of drift, only the planned ops can make the two workers equal.
    let fleet = fleet()
        .nodes(0)
        .haproxies(std::slice::from_ref(&program))
        .agents("reload_interval", "300ms")
        .agents("drift_interval", "1h")
        .start();
    let mut puppeteer = Puppeteer::new(&fleet);
    let _deposed = Paused::new(fleet.daemon_pid("coordinator"));
    let (mut rng, mut kinds) = (SmallRng::seed_from_u64(seed), BTreeSet::new());
    let mut model = Model::new(fleet.proxy(0), fleet.proxy(1));
    for step in 0..80 {
        // Some renders come in bursts, so that they meet a pending reload.
        for _ in 0..if step % 5 == 0 { 4 } else { 1 } {
            kinds.extend(puppeteer.apply(&model.change(&mut rng)));
        }
        let report = eventually("the proxy has settled", || {
            let report = puppeteer.report();
            let busy = report.unrouted.len()
                + report.lingering.len()
                + report.pending_backend_deletes.len();
            if busy == 0 && !report.reload_pending && report.acknowledged.is_some() {
                Ok(report)
            } else {
                Err(Box::new(report))
            }
        });
        let (_fresh, dir) = start_fresh(&fleet, &program);
        let (live, fresh) = (worker_state(&fleet.proxy_dir(0)), worker_state(dir.path()));
        assert!(
            live == fresh,
            "seed {seed}, step {step}: only live {:#?}, only fresh {:#?}",
            &live - &fresh,
            &fresh - &live
        );
        let [live, fresh] =
            [0, 10].map(|port| answers(fleet.proxy(port), fleet.proxy(port + 1), &model.ca));
        assert_eq!(live, fresh, "seed {seed}, step {step}");
        let projected = puppeteer
            .renders
            .iter()
            .find(|render| Some(render.id()) == report.basis.applied)
            .unwrap()
            .inventory();
        assert!(
            projected.is_subset(&report.inventory),
            "seed {seed}, step {step}: {projected:?} {:?}",
            report.inventory
        );
    }
    let log = fs::read_to_string(fleet.path("fleet/edge-1/output.log")).unwrap();
    let mended = ["HAProxy refused", "read-back", "a reload is needed"]
        .iter()
        .any(|text| log.contains(text));
    assert!(!mended, "an op was refused, or the read-back had to mend it: {log}");
    let possible = shared::haproxy::op::OP_KINDS
        .iter()
        .filter(|kind| branch == "3.4" || !kind.starts_with("backend"));
    let missed: Vec<_> = possible.filter(|kind| !kinds.contains(*kind)).collect();
    assert!(
        missed.is_empty() || std::env::var_os("TIDEWALL_SEED").is_some(),
        "no render led to {missed:?}"
    );
}

#[test]
fn on_2_6() {
    run("2.6");
}

#[test]
fn on_3_0() {
    run("3.0");
}

#[test]
fn on_3_2() {
    run("3.2");
}

#[test]
fn on_3_4() {
    run("3.4");
}
