//! What a restless operator asks for.

use kit::model::names;
use planner::proposal::Approval;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use shared::api::plan::{BlockerCode, Intent, Plan};
use shared::api::runs::RunRequest;
use shared::api::status::VolumeState;
use shared::base::ids::{ReplicaId, RequestId, Slot};
use shared::haproxy::render::RenderFormat;
use state::fleet::Fleet;

use crate::coordinators::Answer;
use crate::world::{Happening, World};

/// Each may use those before it.
const SERVICES: [&str; 5] = ["db", "api", "queue", "web", "report"];

pub const WATCHED: &str =
    "env.WATCHED = \"yes\"\nhealth.interval = \"2s\"\nhealth.restart_after = \"10s\"\n";

/// Which features this operator uses at all.
#[derive(Debug, Clone, Copy, Default)]
pub struct Habits {
    calls: bool,
    hooks: bool,
    canaries: bool,
    jobs: bool,
    migrations: bool,
    drains: bool,
    short_drains: bool,
    broken_versions: bool,
    /// It changes what no HAProxy can change at run time.
    reloads: bool,
    /// Its services are checked often enough for an illness to show.
    checks: bool,
    /// Standbys, backups and restores.
    pub copies: bool,
}

impl Habits {
    pub fn random(rng: &mut SmallRng, copies: bool) -> Self {
        Self {
            calls: rng.random(),
            hooks: rng.random(),
            canaries: rng.random(),
            jobs: rng.random(),
            migrations: rng.random(),
            drains: rng.random(),
            short_drains: rng.random(),
            broken_versions: rng.random(),
            reloads: rng.random(),
            checks: rng.random(),
            copies,
        }
    }

    fn intent(self, fleet: &Fleet, rng: &mut SmallRng) -> Intent {
        let Some(service) = fleet.services().choose(rng).map(|it| it.name().clone()) else {
            return self.apply(1.0, rng);
        };
        let nodes = names(&format!("host-{}", rng.random_range(1..=3)));
        let unused = fleet.volumes().filter(|it| fleet.volume_state(it) == VolumeState::Unused);
        if fleet.settings().render_format < RenderFormat::V2 && rng.random_bool(0.3) {
            return Intent::UpgradeProxies;
        }
        match (rng.random_range(0..24), unused.choose(rng)) {
            (0..2, _) => Intent::Scale { service, count: rng.random_range(1..7) },
            (2..4, _) => Intent::Restart { service },
            (4, _) => Intent::Remove { service },
            (5..7, _) => Intent::Rollback { service, to: None },
            (7..9, _) if self.drains => Intent::Drain {
                nodes,
                stop_persistent: rng.random(),
                move_volumes: self.migrations && rng.random(),
                destinations: Vec::new(),
            },
            (9..11, _) if self.drains => Intent::Uncordon { nodes },
            (11, _) if self.drains => Intent::Cordon { nodes },
            (12..14, _) => Intent::Rebalance { max_moves: rng.random_bool(0.3).then_some(1) },
            (16..18, _) if self.migrations && self.drains => {
                let home = fleet.volumes().find(|it| fleet.volume_state(it) == VolumeState::InUse);
                Intent::Drain {
                    nodes: home.map_or(nodes, |it| names(&fleet.node_name(it.node).to_string())),
                    stop_persistent: false,
                    move_volumes: true,
                    destinations: Vec::new(),
                }
            }
            (14..18, _) if self.migrations => Intent::Migrate {
                service: "db".parse().unwrap(),
                slot: Slot(1),
                to: nodes[0].clone(),
            },
            (18, Some(volume)) => Intent::PurgeVolumes { volumes: vec![volume.id.to_string()] },
            _ => self.apply(0.4, rng),
        }
    }

    fn apply(self, share: f64, rng: &mut SmallRng) -> Intent {
        let known = SERVICES.into_iter().filter(|name| self.jobs || *name != "report");
        let chosen: Vec<_> = known.filter(|_| rng.random_bool(share)).collect();
        let mut text: String = chosen.into_iter().map(|name| self.table(name, rng)).collect();
        if self.reloads && rng.random() {
            text += &format!("[proxy]\ntimeouts.client = \"{}s\"\n", rng.random_range(60..64));
        }
        Intent::Apply {
            file: kit::model::file(&text),
            prune: rng.random_bool(0.1),
            start_empty: false,
        }
    }

    /// The first word of a command says how the program behaves.
    fn behaviour(self, bad: &[&'static str], rng: &mut SmallRng) -> &'static str {
        bad.choose(rng).filter(|_| self.broken_versions && rng.random_bool(0.2)).unwrap_or(&"works")
    }

    fn table(self, name: &str, rng: &mut SmallRng) -> String {
        let version = rng.random_range(0..6);
        let before = SERVICES[..2].iter().take_while(|used| **used != name);
        let uses: Vec<_> = before.filter(|_| self.calls && rng.random()).collect();
        let cpu = [0.1, 0.25, 0.5, 1.0].choose(rng).unwrap();
        let common = format!("cpu = {cpu}\nuses = {uses:?}\n");
        if name == "report" {
            let behaviour = ["works", "works", "fails", "lingers", "hangs"].choose(rng).unwrap();
            let overlap = ["skip", "wait", "replace", "allow"].choose(rng).unwrap();
            return format!(
                "[job.{name}]\n{common}command = [\"{behaviour}\"]\noverlap = \"{overlap}\"\n\
                 schedule = \"*/20 * * * * *\"\ntimeout = \"30s\"\ncatch_up = \"1m\"\nkeep = 2\n"
            );
        }
        let mut behaviour = self.behaviour(&["crashes", "hangs", "crashes-in-slot-2"], rng);
        let replicas = match rng.random_range(0..12) {
            0 => "\"global\"".into(),
            count => (count % 3 + 1).to_string(),
        };
        let drain =
            if (self.short_drains || self.checks) && rng.random_bool(0.7) { "2s" } else { "1d" };
        let mut more = match name {
            "db" => "volumes.data = \"data\"\nseparate_data = true\n".into(),
            "queue" => "port = false\nhealth.command = [\"true\"]\nhealth.min_uptime = \"1s\"\n\
                        update.unavailable = 1\n"
                .into(),
            "api" if self.calls && rng.random() => String::new(),
            _ => format!("route = \"{name}-{}.test\"\n", rng.random_range(0..2)),
        };
        if self.copies && name == "db" && !replicas.contains("global") && rng.random_bool(0.8) {
            more +=
                &format!("standby = {{ count = {}, every = \"10s\" }}\n", rng.random_range(1..=2));
        }
        if uses.contains(&&"db") && rng.random_bool(0.25) {
            more += "restart_with = [\"db\"]\n";
        }
        if self.canaries && more.starts_with("route") && rng.random_bool(0.6) {
            more += "update.canary = { traffic = \"20%\", min_requests = 20, promote_after = \"5s\" }\n";
            behaviour = if rng.random_bool(0.3) { "errs" } else { behaviour };
        }
        more += if self.checks { WATCHED } else { "health.interval = \"1h\"\n" };
        if self.checks && name != "queue" {
            more += "health.path = \"/healthz\"\n";
        }
        if self.hooks && rng.random_bool(0.4) {
            let hook = self.behaviour(&["fails", "hangs"], rng);
            more += &format!(
                "env.HOOKED = \"yes\"\nbefore_deploy = {{ command = [\"{hook}\", {version}], timeout = \"15s\" }}\n"
            );
        }
        format!(
            "[service.{name}]\n{common}{more}command = [\"{behaviour}\", {version}]\nreplicas = {replicas}\n\
             drain = \"{drain}\"\nupdate.surge = {}\nupdate.deadline = \"30s\"\n",
            rng.random_range(1..3),
        )
    }
}

/// It is sent again, under the same id, until it gets an answer.
pub struct Request {
    plan: Plan,
    id: RequestId,
}

impl World {
    pub fn operate(&mut self) {
        if !self.has_leader() {
            return;
        }
        if self.habits.copies && self.rng.random_bool(0.15) {
            return self.restore_something();
        }
        let (now, fleet, rng) = (self.clock(), self.engine.fleet(), &mut self.rng);
        let running = fleet.running_operations().choose(rng).map(|it| (it.id, it.paused));
        let service = fleet.services().choose(rng).map(|service| service.name().clone());
        // Any of these may be refused, as the pause of a roll-back is.
        let _ = match (rng.random_range(0..24), running, service) {
            (0..2, Some((id, _)), _) => self.engine.abort(id, now),
            (2..8, Some((id, true)), _) => self.engine.set_paused(id, false, now),
            (2, Some((id, false)), _) => self.engine.set_paused(id, true, now),
            (8, Some(_), Some(service)) => self.engine.promote(&service, "someone", now).map(drop),
            (9, _, Some(service)) if self.habits.jobs => {
                let (id, command) = (ReplicaId::from_bits(rng.random()), vec!["lingers".into()]);
                let request = RunRequest { slot: None, id, service, command, timeout: None };
                self.engine.request_run(request, "someone", now)
            }
            _ => {
                let intent = self.habits.intent(fleet, rng);
                return drop(self.ask(intent));
            }
        };
        self.round(true);
    }

    pub fn turn_on_backups(&mut self) {
        let secret = self.stage_secret("password");
        self.complete(secret);
        let table = "[backup]\nrepository = \"/backups\"\npassword = \"password\"\nschedule = \"*/20 * * * * *\"";
        self.complete(kit::model::apply(table));
    }

    pub fn restore_something(&mut self) {
        let all = self
            .ledger
            .backups
            .values()
            .filter_map(|(it, _)| Some((it.subject.slot()?.clone(), it.clone())));
        if let Some((slot, backup)) = all.choose(&mut self.rng) {
            let to = self
                .rng
                .random_bool(0.5)
                .then(|| format!("host-{}", self.rng.random_range(1..=3)).parse().unwrap());
            self.ask(Intent::Restore { slot, backup, to, host_is_off: false });
        }
    }

    /// Approves whatever plan can be carried out.
    pub fn ask(&mut self, intent: Intent) -> Option<Plan> {
        let plan = self.engine.preview(intent, self.clock()).ok().filter(|_| self.has_leader())?;
        if plan.blockers.iter().any(|it| it.code == BlockerCode::AgentTooOld) {
            self.count("plan blocked by an old agent");
        }
        if plan.executable {
            let id = RequestId::from_bits(self.rng.random());
            self.submit(Request { plan: plan.clone(), id });
        }
        Some(plan)
    }

    pub fn submit(&mut self, request: Request) {
        let mut answer = Answer::None;
        if self.has_leader() {
            let approval = Approval { approver: "someone".into(), request: request.id };
            let (plan, now) = (request.plan.clone(), self.clock());
            let Ok(Some(id)) = self.engine.submit(plan, Default::default(), approval, now) else {
                return;
            };
            self.trace(format_args!("operation {id}: {}", serde_json::json!(request.plan.intent)));
            answer = self.round(true);
            if answer == Answer::Stored {
                self.ledger.acknowledged.insert(id, request.id);
                self.check_acknowledged();
            }
        }
        if answer == Answer::None && self.now.moment < self.faults_end {
            self.after(5000, Happening::Retry(Box::new(request)));
        }
    }
}
