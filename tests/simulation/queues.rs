//! Queues at the proxies: what they report of requests in flight, and what must hold for them.

use std::collections::{BTreeMap, BTreeSet};

use kit::model::{apply, names};
use shared::api::plan::Intent;
use shared::base::ids::{NodeId, QueueId, ReplicaId};
use shared::base::proxy_text::Token;
use shared::base::units::Moment;
use shared::haproxy::queue::{Watch, WatchKind};
use shared::haproxy::render::RenderFormat;
use shared::spec::traffic::Protocol;
use shared::wire::proxy::Activity;
use shared::wire::replica::RunState;
use shared::wire::tally::{RequestCounts, TallyOrder, TallyReport};
use state::records::{Key, QueueStep, Record};

use crate::hosts::Process;
use crate::proxy::Proxy;
use crate::proxying::ProxyEvent;
use crate::world::World;

#[derive(Default)]
pub struct Queues {
    pub activity: BTreeMap<Token, Activity>,
    /// By key of the map: since when the live worker has had it shut.
    shut: BTreeMap<String, (QueueId, Moment)>,
    pub tallies: Vec<TallyReport>,
}

impl Queues {
    pub fn count(&mut self, orders: &[TallyOrder]) {
        let report = |order: &TallyOrder| TallyReport {
            operation: order.operation,
            service_count: 0,
            counts: order.is_final.then(RequestCounts::default),
        };
        self.tallies = orders.iter().map(report).collect();
    }

    pub fn note_quiet(&mut self, backend: &Token, watch: Watch) {
        if let Some(activity) = self.activity.get_mut(backend).filter(|it| it.watch == watch) {
            activity.in_flight = 0;
        }
    }
}

impl Proxy {
    /// Returns the watches that have just begun.
    pub fn follow_queues(&mut self, now: Moment) -> Vec<(Token, Watch)> {
        let (Some(worker), Some(render)) = (&self.worker, &self.render) else { return Vec::new() };
        let id = |value: &str| value.split(':').next()?.parse().ok();
        let shut = worker.queue_map().filter(|(key, _)| !key.starts_with("watch:"));
        let since = |(key, value): (&str, &str)| {
            let known = self.queues.shut.get(key).filter(|it| Some(it.0) == id(value));
            Some((key.to_owned(), known.copied().unwrap_or((id(value)?, now))))
        };
        self.queues.shut = shut.filter_map(since).collect();

        let has_map =
            worker.queue_map().eq(shared::base::proxy_text::map_entries(render.queue_map()));
        let counted = render.watches().filter(|(_, it)| has_map && it.kind != WatchKind::Close);
        let (mut known, mut begun) = (std::mem::take(&mut self.queues.activity), Vec::new());
        for (backend, watch) in counted {
            let calls_wait = render.queues_calls_to(&backend);
            let same = known
                .remove(&backend)
                .filter(|it| (it.watch, it.calls_wait) == (watch, calls_wait));
            let activity = same.unwrap_or_else(|| {
                begun.push((backend.clone(), watch));
                Activity { backend: backend.clone(), watch, calls_wait, in_flight: 1 }
            });
            self.queues.activity.insert(backend, activity);
        }
        begun
    }
}

impl World {
    pub fn end_requests_soon(&mut self, node: NodeId, watches: Vec<(Token, Watch)>) {
        for (backend, watch) in watches {
            let is_slow = self.unlucky(self.weather.long_requests, "long request");
            let delay = self.up_to(if is_slow { 40_000 } else { 300 });
            self.tell_the_proxy(node, delay, ProxyEvent::Quiet(backend, watch));
        }
    }

    /// When the planner withdraws a well replica of `db` to start another in its slot, every node's
    /// calls to it are waiting, and so are the public requests to its callers.
    pub fn check_queued(&mut self, id: ReplicaId) {
        let view = self.engine.view();
        let (fleet, observed) = (view.fleet, view.observed);
        let Some(replica) = fleet.replica(id).filter(|it| it.service.as_str() == "db") else {
            return;
        };
        let Some(service) = fleet.service(&replica.service) else { return };
        let comes_back = service.home_of(replica.slot).is_some_and(|node| {
            !observed.is_absent(fleet, node) && !observed.is_dormant(fleet, service, node)
        });
        let siblings = || fleet.replicas_of(&replica.service);
        let has_stand_in = service.spec.protocol() == Protocol::Http
            && siblings().any(|it| it.exposed && it.phase.is_rendered());
        let is_owed = comes_back
            && !has_stand_in
            && !service.leaving
            && !replica.has_exited
            && observed.replica(replica).is_none_or(|it| it.state != RunState::Stuck)
            && !observed.node(replica.node).lost
            && !self.joins_old_agents
            && fleet.settings().render_format == RenderFormat::V2
            && !self.ledger.is_restoring;
        // One whose port is opened by this very commit has made no call.
        let reaches = |node: &NodeId| {
            self.reachable()
                .any(|(host, it)| host.name == self.hosts[node].name && it.replica == id)
        };
        let callers: Vec<_> =
            observed.callers_of(fleet, &replica.service).filter(reaches).collect();
        // One that comes back under a queue that is shut already has had no request.
        let was_down = matches!(self.store.get(&Key::Queueing(replica.service.clone())),
            Some(Record::Queueing(it)) if !it.is_preparing());
        if !is_owed || callers.is_empty() || was_down {
            return;
        }
        let queueing = fleet.queueing(&replica.service).filter(|it| it.step == QueueStep::Down);
        let queueing = queueing.unwrap_or_else(|| panic!("{id} is withdrawn with no queue"));
        let routed = queueing
            .members()
            .filter(|it| fleet.service(it).is_some_and(|it| !it.published.is_empty()));
        let public = routed
            .flat_map(|name| fleet.edges().map(move |it| (it.id, format!("edge:svc.{name}"))));
        for (node, key) in
            callers.into_iter().map(|it| (it, "call:svc.db".to_owned())).chain(public)
        {
            let host = &self.hosts[&node];
            let Some(proxy) = host.proxy.as_ref().filter(|it| it.is_warm) else { continue };
            let is_shut = proxy.queues.shut.get(&key).is_some_and(|it| it.0 == queueing.id);
            assert!(is_shut, "{id} is withdrawn with no queue under {key} on {}", host.name);
        }
        self.count("stop behind a queue");
    }

    /// Whether it was told to, as a caller with `restart_with`.
    pub fn is_stale(&self, node: NodeId, process: &Process) -> bool {
        let mut wanted = self.hosts[&node].wanted.iter().flat_map(|set| &set.replicas);
        wanted.any(|it| it.id == process.replica.id && it.stale_pid == Some(process.pid))
    }

    pub fn has_no_queue(&self) -> bool {
        let fleet = self.engine.fleet();
        let proxies = self.hosts.values().filter_map(|host| host.proxy.as_ref());
        fleet.services().all(|it| fleet.queueing(it.name()).is_none())
            && proxies.flat_map(|it| &it.worker).all(|it| it.queue_map().next().is_none())
    }
}

/// Three slots of two databases on host-1, and a caller of both.
fn with_databases_on_one_node(seed: u64) -> World {
    let mut world = World::calm(seed);
    let db = |name, count| {
        format!(
            "[service.{name}]\ncommand = [\"works\"]\nvolumes.data = \"data\"\nreplicas = {count}\nseparate_data = true\n"
        )
    };
    let web = "[service.web]\ncommand = [\"works\"]\nroute = \"web.test\"\nuses = [\"db\", \"api\"]\n\
               restart_with = [\"db\"]\n";
    world.complete(Intent::Cordon { nodes: names("host-2 host-3") });
    world.complete(apply(&(db("db", 1) + &db("api", 2) + web)));
    world.complete(Intent::Uncordon { nodes: names("host-2 host-3") });
    world
}

fn drain_with_volumes() -> Intent {
    let (nodes, destinations) = (names("host-1"), Vec::new());
    Intent::Drain { nodes, stop_persistent: false, move_volumes: true, destinations }
}

fn slots_on_host_1(world: &World) -> usize {
    let on_host = world.processes().filter(|(host, _)| host.name == "host-1");
    on_host.filter(|(_, it)| !it.replica.volumes.is_empty()).count()
}

#[test]
fn a_drain_moves_every_volume_whichever_commit_the_coordinator_dies_after() {
    for commit in 1..1000 {
        let mut world = with_databases_on_one_node(commit as u64);
        let fatal = world.commit_count + 1 + commit;
        world.kill_after.insert(fatal);
        let id = world.begin(drain_with_volumes());
        assert_eq!(world.end_of(id).failure, None, "after commit {commit}");
        let has_died = world.commit_count >= fatal;
        world.settle();
        assert_eq!(slots_on_host_1(&world), 0);
        if !has_died {
            return assert!(commit > 20, "it has only {commit} commits");
        }
    }
    panic!("it has no last commit");
}

#[test]
fn an_abort_at_any_step_of_a_drain_leaves_each_slot_with_its_data() {
    let mut left = BTreeSet::new();
    for commits in 0..200 {
        let mut world = with_databases_on_one_node(1);
        let (id, goal) = (world.begin(drain_with_volumes()), world.commit_count + commits);
        world.until(|it| {
            it.commit_count >= goal || it.engine.fleet().running_operations().count() == 0
        });
        if world.engine.abort(id, world.now).is_err() {
            break;
        }
        world.round(false);
        // Each start checks that its volume has the last write.
        world.settle();
        left.insert(slots_on_host_1(&world));
    }
    assert_eq!(left, [0, 1, 2, 3].into());
}

#[test]
fn volumes_can_be_moved_after_a_drain_has_stopped_their_slots() {
    let mut world = with_databases_on_one_node(1);
    let (nodes, destinations) = (names("host-1"), Vec::new());
    world.complete(Intent::Drain {
        nodes,
        stop_persistent: true,
        move_volumes: false,
        destinations,
    });
    world.complete(drain_with_volumes());
    world.settle();
    assert_eq!(world.processes().filter(|(_, it)| !it.replica.volumes.is_empty()).count(), 3);
    assert_eq!(slots_on_host_1(&world), 0);
}
