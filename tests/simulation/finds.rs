//! What seeds and the fault campaign have found, each as a plain test. The world checks its promises in these too.

use std::time::Duration;

use kit::model::apply;
use planner::fleet::MigrationStep;
use shared::ids::Slot;
use shared::plan::Intent;
use shared::status::OperationState;

use crate::groups::{CALLER, MINUTE, reboot, recycle, serving};
use crate::volumes::Copy;
use crate::world::{Happening, World};

const API: &str = "[service.api]\ncommand = [\"works\"]\n";
const WEB: &str = "[service.web]\ncommand = [\"works\"]\nuses = [\"api\"]\nroute = \"web.test\"\n";

impl World {
    fn runs(&self, service: &str) -> bool {
        self.processes().any(|(_, process)| process.replica.service.as_str() == service)
    }

    fn cut_off(&mut self, name: &str, is_cut_off: bool) {
        self.set_cut_off(self.node(name).id, is_cut_off);
    }
}

#[test]
fn a_service_outlives_its_users_after_a_roll_back_has_given_up() {
    let mut world = World::calm(1);
    let id = world.begin(apply(&format!("{API}{WEB}[service.bad]\ncommand = [\"hangs\"]")));
    world.pass(Duration::from_secs(10));
    world.cut_off("host-5", true);
    world.engine.abort(id, world.now).unwrap();
    world.round(false);
    world.end_of(id);
    world.pass(MINUTE);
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
        let migration = &world.engine.fleet().operation(id).unwrap().holds.migration;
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
    let only = |world: &World, service: &str| {
        let (host, process) =
            world.processes().find(|(_, it)| it.replica.service.as_str() == service).unwrap();
        (host.name.to_string(), process.replica.id)
    };
    let ((host, caller), (other_host, callee)) = (only(&world, "web"), only(&world, "api"));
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
