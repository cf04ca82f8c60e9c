//! What seeds and the fault campaign have found, each as a plain test. The world checks its promises in these too.

use std::time::Duration;

use engine::News;
use kit::model::{apply, names};
use shared::api::plan::{BlockerCode, Intent};
use shared::api::status::{NodeState, OperationState};
use shared::base::ids::{OperationId, ReplicaId, Slot};
use state::records::MigrationStep;

use crate::groups::{CALLER, MINUTE, reboot, recycle, serving};
use crate::network::timed_out;
use crate::volumes::Copy;
use crate::world::{Happening, World};

const API: &str = "[service.api]\ncommand = [\"works\"]\n";
const WEB: &str = "[service.web]\ncommand = [\"works\"]\nuses = [\"api\"]\nroute = \"web.test\"\n";
const SITE: &str = "[service.site]\ncommand = [\"works\"]\nroute = \"site.test\"\n";
pub const HANGS: &str = "[service.bad]\ncommand = [\"hangs\"]\n";

impl World {
    fn runs(&self, service: &str) -> bool {
        self.processes().any(|(_, process)| process.replica.service.as_str() == service)
    }

    /// The host and the id of a service's one process.
    fn only(&self, service: &str) -> (String, ReplicaId) {
        let (host, process) =
            self.processes().find(|(_, it)| it.replica.service.as_str() == service).unwrap();
        (host.name.clone(), process.replica.id)
    }

    pub fn abort(&mut self, id: OperationId) {
        self.engine.abort(id, self.now).unwrap();
        self.round(false);
    }

    /// The file's services are left half removed, since the edge `host-5` is cut off.
    fn after_an_abandoned_roll_back(file: &str) -> Self {
        let mut world = Self::calm(1);
        let id = world.begin(apply(&format!("{file}{HANGS}")));
        world.pass(Duration::from_secs(10));
        world.cut_off("host-5", true);
        world.abort(id);
        world.end_of(id);
        world.pass(MINUTE);
        world
    }

    fn cut_off(&mut self, name: &str, is_cut_off: bool) {
        self.set_cut_off(self.node(name).id, is_cut_off);
    }
}

#[test]
fn a_service_outlives_its_users_after_a_roll_back_has_given_up() {
    let mut world = World::after_an_abandoned_roll_back(&format!("{API}{WEB}"));
    assert!(world.runs("web") && world.runs("api"), "the silent edge still sends requests");
    world.cut_off("host-5", false);
    world.settle();
    assert_eq!(world.processes().count(), 0);
}

#[test]
fn a_node_with_a_local_proxy_is_recycled_and_rebooted() {
    let mut world = serving(2, CALLER);
    world.complete(apply("[service.other]\ncommand = [\"works\"]\nroute = \"other.test\""));
    world.complete(recycle("vm-1"));
    world.complete(reboot("vm-2"));
    assert_eq!(world.members(), "vm-2 vm-3");
}

#[test]
fn a_clock_that_is_set_back_does_not_hold_up_a_recycle() {
    let mut world = serving(2, "");
    world.weather.wall_lead = 600 * MINUTE;
    world.complete(recycle("vm-1"));
    world.weather.wall_lead = Duration::ZERO;
    world.complete(recycle("vm-3"));
    assert_eq!(world.members(), "vm-2 vm-4");
}

#[test]
fn the_copy_of_a_deposed_leader_never_reaches_a_volume_that_has_been_handed_over() {
    let mut world = World::calm(1);
    world.complete(apply("[service.db]\ncommand = [\"works\"]\nvolumes.data = \"data\""));
    let (service, to) = ("db".parse().unwrap(), "host-2".parse().unwrap());
    let id = world.begin(Intent::Migrate { service, slot: Slot(1), to });
    let has_read =
        |it: &Happening| matches!(it, Happening::Copy(_, it) if matches!(**it, Copy::Write(..)));
    world.until(|world| world.agenda.values().any(has_read));
    world.weather.has_standbys = true;
    world.pause(10 * MINUTE);
    world.until(|world| {
        let migration = &world.engine.fleet().operation(id).unwrap().gates.migration;
        migration.as_ref().is_some_and(|it| it.step == MigrationStep::HandedOver)
    });
    // Before the target has been told that the data is its own.
    let deposed = world.term.run - 1;
    world.agenda.retain(|_, it| !matches!(it, Happening::Wake(_)));
    world.wake(deposed);
    assert_eq!(world.end_of(id).state, OperationState::Succeeded);
    world.settle();
}

#[test]
fn a_callee_outlives_the_requests_to_its_callers_on_a_lost_node() {
    let mut world = World::calm(1);
    world.complete(apply(&format!("{API}{WEB}")));
    let ((host, caller), (other_host, callee)) = (world.only("web"), world.only("api"));
    assert_ne!(host, other_host);
    world.cut_off(&host, true);
    // With nowhere to fail over to yet, the edges go on sending requests to the caller.
    world.engine.set_frozen(Some("an operator".into()), world.now);
    world.pass(MINUTE);
    let id = world.begin(Intent::Restart { service: "api".parse().unwrap() });
    let runs = |world: &World| world.processes().any(|(_, it)| it.replica.id == callee);
    world.pass(Duration::from_secs(20));
    assert!(runs(&world));

    world.engine.set_frozen(None, world.now);
    world.round(false);
    world.until(|world| !runs(world));
    assert!(!world.engine.fleet().replica(caller).unwrap().exposed);
    assert_eq!(world.end_of(id).state, OperationState::Succeeded);
    assert!(!world.tally.contains_key("drain expired"));
}

#[test]
fn a_paused_drain_of_an_edge_can_be_aborted_and_the_last_live_edge_stays() {
    let mut world = World::calm(1);
    let drain = || Intent::DrainProxy { proxy: "host-4".parse().unwrap() };
    let id = world.begin(drain());
    world.engine.set_paused(id, true, world.now).unwrap();
    world.abort(id);
    world.pass(MINUTE);
    assert_eq!(world.engine.fleet().operation(id).unwrap().state(), OperationState::Failed);

    world.cut_off("host-5", true);
    world.pass(MINUTE);
    let blockers = world.engine.preview(drain(), world.now).unwrap().blockers;
    assert_eq!(blockers[0].code, BlockerCode::LastProxy);
}

#[test]
fn a_slot_with_two_outdated_replicas_is_replaced() {
    let mut world = World::calm(1);
    world.complete(apply(SITE));
    let (host, _) = world.only("site");
    // The silent edge keeps the fail-over from finishing.
    for name in [&host, "host-5"] {
        world.cut_off(name, true);
    }
    world.pass(MINUTE);
    let id = world.begin(Intent::Restart { service: "site".parse().unwrap() });
    for name in [&host, "host-5"] {
        world.cut_off(name, false);
    }
    assert_eq!(world.end_of(id).state, OperationState::Succeeded);
}

#[test]
fn a_service_without_replicas_keeps_its_local_port_while_a_caller_runs() {
    let api = format!("{API}persistent = true\nqueue = false\n");
    let mut world = World::after_an_abandoned_roll_back(&format!("{api}{WEB}"));
    let id = world.begin(apply(&api.replace("works", "hangs")));
    world.abort(id);
    world.end_of(id);
    world.pass(MINUTE);
    assert!(world.runs("web") && !world.runs("api"));
    assert!(world.engine.fleet().is_called(&"api".parse().unwrap()));
    world.cut_off("host-5", false);
    world.settle();
    assert_eq!(world.engine.fleet().services().count(), 0);
}

#[test]
fn a_service_that_a_roll_back_would_remove_gets_no_new_user() {
    let mut world = World::after_an_abandoned_roll_back(&format!("{API}{WEB}"));
    world.begin(apply(&API.replace("works", "hangs")));
    let user = apply("[service.user]\ncommand = [\"works\"]\nuses = [\"api\"]");
    let blockers = world.engine.preview(user, world.now).unwrap().blockers;
    assert_eq!(blockers[0].code, BlockerCode::OperationInProgress);
}

#[test]
fn a_roll_back_fills_a_full_node_again() {
    let mut world = World::calm(1);
    let site = |more| format!("{SITE}placement.nodes = \"host-1\"\n{more}\n");
    world.complete(apply(&site("replicas = 4\ncpu = 1")));
    let id = world.begin(apply(&(site("replicas = 2\ncpu = 0.1") + HANGS)));
    world.pass(MINUTE);
    world.abort(id);
    assert_eq!(world.end_of(id).failure.unwrap().leftovers, [""; 0]);
}

#[test]
fn a_roll_back_keeps_no_slot_where_only_the_smaller_version_fits() {
    let mut world = World::calm(1);
    world.complete(apply(&format!("{SITE}cpu = 3")));
    world.complete(apply(&format!("{API}replicas = 2\ncpu = 2")));
    let (host, _) = world.only("site");
    let id = world.begin(apply(&format!("{SITE}cpu = 0.1\n{HANGS}")));
    world.pass(MINUTE);
    world.cut_off(&host, true);
    world.pass(MINUTE);
    world.abort(id);
    world.cut_off(&host, false);
    world.settle();
    assert_eq!(world.only("site").0, host);
}

#[test]
fn a_route_comes_back_only_once_the_edges_have_checked_its_replicas_again() {
    let mut world = World::calm(1);
    for file in [SITE, &SITE.replace("\"site.test\"", "[]"), SITE] {
        world.complete(apply(file));
        world.settle();
    }
    assert!(world.runs("site"));
}

#[test]
fn a_new_leader_returns_no_route_to_replicas_that_it_has_not_heard_of() {
    let mut world = World::calm(1);
    world.complete(apply(SITE));
    let id = world.begin(Intent::Remove { service: "site".parse().unwrap() });
    world.until(|world| {
        let proxies = world.hosts.values().filter_map(|host| host.proxy.as_ref());
        proxies.flat_map(|it| it.servers()).any(|(.., it)| it.is_deleted())
    });
    world.abort(id);
    world.restart_coordinator();
    assert_eq!(world.engine.fleet().service(&"site".parse().unwrap()).unwrap().published, []);
    world.settle();
}

#[test]
fn the_last_replica_that_serves_stays_routed_on_a_lost_node() {
    let mut world = World::calm(1);
    world.complete(apply(SITE));
    let (host, replica) = world.only("site");
    world.begin(apply(&format!("{}replicas = \"global\"", SITE.replace("works", "hangs"))));
    world.cut_off(&host, true);
    world.pass(MINUTE);
    assert!(!world.engine.fleet().replica(replica).unwrap().phase.is_retiring());
}

#[test]
fn a_service_that_was_leaving_loses_its_new_route_before_its_replicas() {
    let mut world = World::after_an_abandoned_roll_back(SITE);
    let id = world.begin(apply(&format!("{SITE}{API}")));
    world.cut_off("host-5", false);
    let site = "site".parse().unwrap();
    world.until(|world| world.stored_service(&site).is_some_and(|it| !it.published.is_empty()));
    world.abort(id);
    assert!(world.engine.fleet().replicas_of(&site).any(|it| !it.phase.is_retiring()));
    world.settle();
    assert_eq!(world.processes().count(), 0);
}

#[test]
fn what_is_left_of_a_failed_first_deploy_starts_only_after_its_before_deploy() {
    let hooked = format!("{SITE}before_deploy = [\"works\", \"1\"]\n")
        .replace("[\"works\"]", "[\"works\", \"1\"]");
    let mut world = World::after_an_abandoned_roll_back(&hooked);
    let service: shared::base::ids::ServiceName = "site".parse().unwrap();
    for intent in
        [Intent::Restart { service: service.clone() }, Intent::Scale { service, count: 2 }]
    {
        let refusal = world.engine.preview(intent, world.now).unwrap_err();
        assert_eq!(refusal.detail, "site is being removed; apply its file to keep it");
    }
    world.cut_off("host-5", false);
    world.complete(apply(&hooked));
    assert_eq!(world.tally["before_deploy"], 2);
}

#[test]
fn a_route_that_a_roll_back_had_to_leave_comes_back_by_itself() {
    let mut world = World::calm(1);
    world.complete(apply(SITE));
    let (id, site) =
        (world.begin(Intent::Remove { service: "site".parse().unwrap() }), "site".parse().unwrap());
    world.until(|world| world.engine.fleet().replicas_of(&site).all(|it| it.phase.is_retiring()));
    world.cut_off("host-5", true);
    world.abort(id);
    assert!(!world.end_of(id).failure.unwrap().leftovers.is_empty());
    world.cut_off("host-5", false);
    world.settle();
    assert_eq!(world.stored_service(&site).unwrap().published.len(), 1);
}

#[test]
fn no_roll_back_returns_to_a_first_deploy_that_failed() {
    let mut world = World::after_an_abandoned_roll_back(&format!("{SITE}env.VERSION = \"1\"\n"));
    let id = world.begin(apply(SITE));
    world.cut_off("host-5", false);
    assert_eq!(world.end_of(id).state, OperationState::Succeeded);
    let back = Intent::Rollback { service: "site".parse().unwrap(), to: None };
    assert!(world.engine.preview(back, world.now).is_err());
}

#[test]
fn a_service_that_was_leaving_starts_no_version_whose_before_deploy_was_cut_short() {
    let mut world = World::calm(1);
    world.complete(apply(&format!("{API}route = \"api.test\"")));
    let Intent::Apply { file, .. } = apply(SITE) else { unreachable!() };
    let (id, api) = (
        world.begin(Intent::Apply { file, prune: true, start_empty: false }),
        "api".parse().unwrap(),
    );
    world.until(|world| world.engine.fleet().replicas_of(&api).all(|it| it.phase.is_retiring()));
    world.cut_off("host-5", true);
    world.abort(id);
    world.end_of(id);
    let left = world.stored_service(&"site".parse().unwrap()).unwrap().clone();
    assert!(left.leaving && !left.published.is_empty());

    let id = world.begin(apply(&format!("{SITE}env.NEW = \"1\"\nbefore_deploy = [\"hangs\"]")));
    world.abort(id);
    world.pass(MINUTE);
    assert_eq!(world.stored_service(left.name()).unwrap().spec, left.spec);
    assert!(world.processes().all(|(_, it)| !it.replica.env.contains_key("NEW")));
}

#[test]
fn the_last_replica_outlives_a_roll_back_to_global_slots_on_lost_nodes() {
    let (mut world, workers) = (World::calm(1), ["host-1", "host-2", "host-3"]);
    world.complete(apply(&format!("{SITE}replicas = \"global\"")));
    let id = world.begin(apply(&format!("{SITE}env.NEW = \"1\"\n{HANGS}")));
    world.pass(MINUTE);
    for host in &workers {
        world.cut_off(host, true);
    }
    world.pass(MINUTE);
    let (_, last) = world.only("site");
    world.abort(id);
    world.pass(MINUTE);
    assert!(!world.engine.fleet().replica(last).unwrap().phase.is_retiring());
    for host in &workers {
        world.cut_off(host, false);
    }
    world.settle();
    assert_eq!(world.processes().count(), 3);
}

#[test]
fn a_lost_node_that_returns_just_after_a_failed_commit_is_back() {
    let mut world = World::calm(1);
    world.cut_off("host-1", true);
    world.pass(MINUTE);
    world.store_full_until = world.now.moment + MINUTE;
    world.ask(apply(API));
    world.cut_off("host-1", false);
    let node = world.node("host-1").id;
    world.until(|world| world.engine.view().observed.node(node).silence.is_none());
    assert!(world.engine.cannot_store() && world.node("host-1").state == NodeState::Lost);
    world.engine.set_frozen(Some("someone".into()), world.now);
    world.store_full_until = world.now.moment;
    world.round(false);
    world.pass(MINUTE);
    assert_eq!(world.node("host-1").state, NodeState::Ready);
}

#[test]
fn a_node_that_dies_just_before_a_heartbeat_is_lost_no_sooner_than_lost_after() {
    let mut world = World::calm(1);
    let node = *world.hosts.keys().next().unwrap();
    world.tell(world.term.run, node, News::Heard(None));
    let death = world.now.moment + Duration::from_millis(7400);
    world.host(node).is_cut_off = true;
    let silence = News::Silent(timed_out());
    world.at(death - world.now.moment, Happening::News(world.term.run, node, silence));
    world.until(|world| world.engine.view().observed.node(node).lost);
    assert_eq!(world.now.moment - death, Duration::from_secs(30));
}

#[test]
fn a_port_that_is_kept_for_a_lost_caller_is_let_go_though_its_proxy_never_started() {
    let mut world = World::calm(1);
    world.complete(Intent::Cordon { nodes: names("host-2 host-3") });
    world.complete(apply(API));
    world.complete(Intent::Uncordon { nodes: names("host-2") });
    world.complete(Intent::Cordon { nodes: names("host-1") });
    let host = *world.hosts.iter().find(|(_, it)| it.name == "host-2").unwrap().0;
    world.crash_agent(host, 20 * MINUTE);
    let id = world.begin(apply(&format!("{API}{WEB}")));
    world.pass(MINUTE);
    let _ = world.engine.abort(id, world.now);
    world.end_of(id);
    world.complete(Intent::Restart { service: "api".parse().unwrap() });
    let count = |world: &World| world.engine.fleet().replicas_of(&"api".parse().unwrap()).count();
    assert_eq!(count(&world), 2, "the old one's port is kept");
    world.await_repairs();
    world.settle();
    assert_eq!(count(&world), 1);
}
