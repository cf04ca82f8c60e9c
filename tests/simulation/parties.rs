//! Services that share volumes: what must hold for them, and that each of their moves is carried out.

use std::collections::BTreeSet;
use std::time::Duration;

use kit::model::{apply, names};
use shared::api::plan::{BlockerCode, Intent};
use shared::api::runs::RunRequest;
use shared::base::ids::{NodeId, ReplicaId, Slot};
use shared::spec::volume::{SlotId, VolumeId};
use shared::wire::replica::WantedReplica;
use state::fleet::Fleet;
use state::records::{Key, Migration, Record};

use crate::agents::HostEvent;
use crate::groups::MINUTE;
use crate::proxying::ProxyEvent;
use crate::stacks::party;
use crate::world::{Happening, World};

pub fn mounts(replica: &WantedReplica, slot: &SlotId) -> bool {
    replica.stored_volumes().any(|(it, _)| it.name.slot_id() == *slot)
}

/// A promotion leaves behind a borrower that has data of its own.
pub fn reunion(fleet: &Fleet) -> Option<Intent> {
    fleet.services().filter(|it| it.spec.run.persistent).find_map(|service| {
        let home = fleet.node_of_borrowed(&service.spec.run)?;
        let slot = service.slots.iter().find(|it| it.node != home)?.slot;
        Some(Intent::Migrate { service: service.name().clone(), slot, to: fleet.node_name(home) })
    })
}

impl World {
    /// Whether the store has that folder as the volume itself.
    pub fn is_live(&self, node: NodeId, id: &VolumeId, folder: &VolumeId) -> bool {
        matches!(self.store.get(&Key::Volume(id.clone())),
            Some(Record::Volume(it)) if it.node == node && it.stored_as() == *folder)
    }

    /// Leaves out what an earlier owner runs as it returns, on data that is no longer the slot's.
    pub fn check_unused(&self, slot: &SlotId, when: &str) {
        for (host, process) in self.processes() {
            let WantedReplica { id, service, .. } = &*process.replica;
            assert!(
                !mounts(&process.replica, slot) || self.ledger.written_off.contains(id),
                "{slot} {when} while {id} of {service} runs on {}",
                host.name
            );
        }
    }

    pub fn note_handover(&mut self, migration: &Migration) {
        self.check_unused(&migration.slot_id(), "is handed over");
        if migration.origin.is_past() {
            self.note_going_back(migration);
        }
        if migration.party.len() > 1 {
            let is_past = migration.origin.is_past();
            self.count(if is_past {
                "borrower stopped for a restore"
            } else {
                "party handed over"
            });
        }
    }

    fn homes(&self) -> BTreeSet<&str> {
        self.processes().map(|(host, _)| &*host.name).collect()
    }

    fn home_of_app(&self) -> NodeId {
        self.engine.fleet().owner_of(&"app/1".parse().unwrap()).unwrap()
    }
}

/// On host-1, and without the job, which would stand in the way at times.
pub fn with_a_party(seed: u64) -> World {
    let mut world = World::calm(seed);
    world.turn_on_backups();
    world.complete(apply(&party(1)[..4].concat()));
    world.until(|it| it.ledger.backups.values().filter(|(_, it)| !it.is_empty()).count() >= 2);
    world.settle();
    assert_eq!(world.homes(), ["host-1"].into());
    world
}

pub fn migrate(service: &str, to: &str) -> Intent {
    Intent::Migrate { service: service.parse().unwrap(), slot: Slot(1), to: to.parse().unwrap() }
}

fn restore(world: &World, slot: &str, host_is_off: bool) -> Intent {
    let slot = slot.parse().unwrap();
    let mut all = world.ledger.backups.values().map(|(it, _)| it);
    let backup = all.rfind(|it| it.subject.slot() == Some(&slot)).unwrap().clone();
    Intent::Restore { slot, backup, to: None, host_is_off }
}

fn promotion(world: &mut World) -> Intent {
    let owner = world.home_of_app();
    world.cut_power(owner, 2 * MINUTE);
    world.until(|it| it.has_leader() && it.engine.view().observed.node(owner).lost);
    Intent::Promote { slot: "app/1".parse().unwrap(), to: None, host_is_off: true }
}

/// `begin` readies the world, and gives the change.
fn with_a_kill_at_every_commit(begin: impl Fn(&mut World) -> Intent, leaves_host_1: bool) {
    for kill in 1.. {
        let mut world = with_a_party(1);
        let intent = begin(&mut world);
        world.kill_after.insert(world.commit_count + kill);
        world.complete(intent);
        let was_killed = std::mem::take(&mut world.kill_after).is_empty();
        world.faults_end = world.now.moment;
        world.run();
        let homes = world.homes();
        assert!(homes.len() == 1 && homes.contains("host-1") != leaves_host_1, "{kill}: {homes:?}");
        assert_eq!(world.processes().count(), 5);
        if !was_killed {
            return assert!(kill > 5);
        }
    }
}

#[test]
fn a_party_migrates_whichever_commit_the_coordinator_dies_after() {
    with_a_kill_at_every_commit(|_| migrate("front", "host-3"), true);
}

#[test]
fn a_party_is_drained_whichever_commit_the_coordinator_dies_after() {
    let drain = |_: &mut World| Intent::Drain {
        nodes: names("host-1"),
        stop_persistent: false,
        move_volumes: true,
        destinations: Vec::new(),
    };
    with_a_kill_at_every_commit(drain, true);
}

#[test]
fn a_shared_volume_is_restored_in_place_whichever_commit_the_coordinator_dies_after() {
    with_a_kill_at_every_commit(|world| restore(world, "app/1", false), false);
}

#[test]
fn a_shared_volume_is_promoted_whichever_commit_the_coordinator_dies_after() {
    with_a_kill_at_every_commit(promotion, true);
}

#[test]
fn a_borrower_with_data_follows_a_promotion_by_a_migration_that_stops_nothing_else() {
    let mut world = with_a_party(1);
    let intent = promotion(&mut world);
    world.complete(intent);
    world.await_repairs();
    world.pass(MINUTE);
    let waits: Vec<_> =
        world.engine.status().services.into_iter().flat_map(|it| it.waits).collect();
    assert!(waits[0].contains("`tidewall volume migrate thumbs/1 --to host-"), "{waits:?}");
    let before: Vec<_> = world.processes().map(|(_, it)| it.pid).collect();
    world.complete(reunion(world.engine.fleet()).unwrap());
    world.settle();
    assert_eq!(world.homes().len(), 1);
    assert_eq!(world.processes().filter(|(_, it)| before.contains(&it.pid)).count(), 4);
}

#[test]
fn a_borrower_with_data_is_restored_to_where_its_lender_has_gone() {
    let mut world = with_a_party(1);
    world.complete(Intent::Cordon { nodes: names("host-2") });
    world.complete(migrate("app", "host-3"));
    world.complete(migrate("app", "host-1"));
    world.settle();
    world.complete(Intent::Uncordon { nodes: names("host-2") });
    let intent = promotion(&mut world);
    world.complete(intent);
    world.complete(restore(&world, "thumbs/1", true));
    assert_eq!((world.homes(), world.processes().count()), (["host-3"].into(), 5));
}

#[test]
fn a_party_that_is_apart_has_one_migration_at_a_time() {
    let mut world = with_a_party(1);
    let intent = promotion(&mut world);
    world.complete(intent);
    world.begin(restore(&world, "thumbs/1", true));
    let plan = world.ask(restore(&world, "app/1", false)).unwrap();
    assert!(plan.blockers.iter().any(|it| it.code == BlockerCode::OperationInProgress), "{plan:?}");
}

#[test]
fn a_request_to_a_borrower_gets_the_borrowers_drain_before_the_party_stops() {
    let mut world = with_a_party(1);
    world.complete(apply(&party(1)[1].replace("drain = \"2s\"", "drain = \"50s\"")));
    let (id, began) = (world.begin(migrate("app", "host-3")), world.now.moment);
    while world.processes().any(|(_, it)| it.replica.service.as_str() == "front") {
        world.step();
        let ends = |it: &Happening| matches!(it, Happening::Host(_, HostEvent::Proxy(ProxyEvent::Quiet(to, _))) if to.as_str() == "svc.front");
        world.agenda.retain(|_, it| !ends(it));
    }
    assert!(world.now.moment - began >= Duration::from_secs(50));
    assert_eq!(world.end_of(id).failure, None);
}

#[test]
fn borrowers_leave_a_removed_node_with_a_promotion() {
    let mut world = with_a_party(1);
    world.complete(Intent::Remove { service: "thumbs".parse().unwrap() });
    let (owner, intent) = (world.home_of_app(), promotion(&mut world));
    world.hosts.get_mut(&owner).unwrap().is_cut_off = true;
    world.agenda.retain(|_, it| !matches!(it, Happening::Host(node, _) if *node == owner));
    world.complete(Intent::RemoveNodes { nodes: names("host-1"), force: true });
    world.complete(intent);
    assert_eq!((world.homes().len(), world.processes().count()), (1, 4));
}

#[test]
fn a_run_of_a_borrower_that_was_left_behind_never_gets_the_old_copy() {
    let mut world = with_a_party(1);
    let intent = promotion(&mut world);
    world.complete(intent);
    world.await_repairs();
    let (id, service) = (ReplicaId::from_bits(1), "thumbs".parse().unwrap());
    let request = RunRequest {
        slot: Some(Slot(1)),
        id,
        service,
        command: vec!["works".into()],
        timeout: None,
    };
    world.engine.request_run(request, "someone", world.clock()).unwrap();
    world.round(false);
    world.pass(MINUTE);
    assert!(!world.ledger.spent.contains(&id));
    // It waits for this migration, and so must not block it.
    world.complete(reunion(world.engine.fleet()).unwrap());
    world.settle();
    assert!(world.ledger.spent.contains(&id));
}

#[test]
fn scaling_a_lender_to_zero_tells_that_its_volume_gets_no_copies() {
    let mut world = with_a_party(1);
    let plan = world.ask(Intent::Scale { service: "app".parse().unwrap(), count: 0 }).unwrap();
    assert!(plan.warnings.iter().any(|it| it.contains("no backup and no standby")), "{plan:?}");
    world.ledger.crashed.insert("app".parse().unwrap());
    world.settle();
    assert_eq!(world.engine.status().warnings, [""; 0]);
}
