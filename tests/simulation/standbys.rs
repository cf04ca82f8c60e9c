//! Moves to a standby, restores and promotions. The world's own promises say that none loses a write
//! or tears a copy; these, that each is carried out.

use std::time::Duration;

use kit::model::{apply, drain, names};
use rand::Rng;
use shared::api::plan::Intent;
use shared::api::status::VolumeStatus;
use shared::base::ids::NodeId;
use shared::wire::node::NodeRole::Worker;

use crate::faults::Mishap;
use crate::groups::{MINUTE, SHRINKS, reboot, recycle};
use crate::seeds;
use crate::world::World;

const DB: &str = "[service.db]\ncommand = [\"works\"]\nroute = \"db.test\"\ndrain = \"1d\"\ncpu = 0.1\n\
                  health.interval = \"1h\"\nvolumes.data = \"data\"\nstandby = { every = \"10s\" }\n";

pub fn with_copies(seed: u64) -> World {
    let mut world = World::calm(seed);
    world.turn_on_backups();
    world.complete(apply(DB));
    world.until(|world| world.db().last_backup_at.is_some());
    world.settle();
    world
}

pub fn restore(world: &World, to: Option<&str>) -> Intent {
    let (backup, _) =
        world.ledger.backups.values().rfind(|(_, content)| !content.is_empty()).unwrap();
    let to = to.map(|it| it.parse().unwrap());
    Intent::Restore {
        slot: "db/1".parse().unwrap(),
        backup: backup.clone(),
        to,
        host_is_off: false,
    }
}

pub fn promote(host_is_off: bool) -> Intent {
    Intent::Promote { slot: "db/1".parse().unwrap(), to: None, host_is_off }
}

impl World {
    fn db(&self) -> VolumeStatus {
        self.engine.status().volumes.into_iter().find(|it| it.name.copy.is_none()).unwrap()
    }

    fn owner(&self) -> NodeId {
        self.engine.fleet().owner_of(&"db/1".parse().unwrap()).unwrap()
    }

    fn owner_and_standbys(&self) -> (String, String) {
        let db = self.db();
        (
            db.node.to_string(),
            shared::base::text::joined(db.standbys.iter().map(|it| &it.node), " "),
        )
    }

    pub fn lose_the_owner(&mut self, time: Duration) -> NodeId {
        let owner = self.owner();
        self.cut_power(owner, time);
        self.until(|world| world.has_leader() && world.engine.view().observed.node(owner).lost);
        owner
    }
}

/// `begin` readies the world, and gives the change.
fn with_a_kill_at_every_commit(begin: impl Fn(&mut World) -> Intent, check: impl Fn(&World, &str)) {
    for kill in 1.. {
        let mut world = with_copies(1);
        let (_, standby) = world.owner_and_standbys();
        let intent = begin(&mut world);
        world.kill_after.insert(world.commit_count + kill);
        world.complete(intent);
        let was_killed = world.kill_after.is_empty();
        world.await_repairs();
        world.settle();
        world.check_nothing_is_orphaned();
        check(&world, &standby);
        if !was_killed {
            return assert!(kill > 5);
        }
    }
}

#[test]
fn a_plain_drain_moves_the_slot_to_its_standby_and_leaves_nothing_behind() {
    with_a_kill_at_every_commit(
        |world| drain(&world.owner_and_standbys().0),
        |world, standby| {
            assert_eq!(world.owner_and_standbys().0, standby);
            assert_eq!(world.engine.status().volumes.len(), 1);
        },
    );
}

#[test]
fn a_restore_keeps_what_it_replaces_here_or_on_another_node() {
    for is_in_place in [true, false] {
        with_a_kill_at_every_commit(
            |world| restore(world, (!is_in_place).then_some(&world.owner_and_standbys().1)),
            |world, standby| {
                assert_eq!(world.owner_and_standbys().0 != standby, is_in_place);
                assert_eq!(
                    (world.engine.status().volumes.len(), world.tally["volume restored"]),
                    (2, 1)
                );
            },
        );
    }
}

#[test]
fn an_owner_that_returns_after_a_promotion_runs_nothing_and_keeps_its_data() {
    with_a_kill_at_every_commit(
        |world| {
            world.lose_the_owner(5 * MINUTE);
            promote(true)
        },
        |world, standby| {
            assert_eq!(world.owner_and_standbys().0, standby);
            let holders = world.hosts.values().filter(|it| !it.volumes.is_empty());
            assert_eq!((holders.count(), world.processes().count()), (2, 1));
        },
    );
}

#[test]
fn nothing_is_promoted_by_itself_or_once_the_owner_answers_again() {
    let mut world = with_copies(1);
    let before = world.owner_and_standbys();
    let owner = world.owner();
    world.set_cut_off(owner, true);
    world.ledger.crashed.insert("db".parse().unwrap());
    world.pass(10 * MINUTE);
    assert_eq!(world.owner_and_standbys(), before);
    let removal = Intent::RemoveNodes { nodes: names(&before.1), force: false };
    assert!(world.ask(removal).unwrap().blockers[0].message.contains("has a standby of db/1"));

    let id = world.begin(promote(true));
    world.set_cut_off(owner, false);
    // The copy is slower than the news.
    world.term.copies.clear();
    world.agenda.retain(|_, it| !matches!(it, crate::world::Happening::Copy(..)));
    world.pause(Duration::from_secs(2));
    assert!(world.end_of(id).failure.unwrap().reason.contains("answers again"));
    world.settle();
    assert_eq!(world.owner_and_standbys(), before);
}

#[test]
fn a_promotion_tells_of_a_backup_that_is_newer_than_the_copy() {
    let mut world = with_copies(1);
    world.complete(apply(&DB.replace("10s", "1d")));
    world.pass(5 * MINUTE);
    world.lose_the_owner(5 * MINUTE);
    let plan = world.ask(promote(true)).unwrap();
    assert!(plan.warnings.iter().any(|it| it.contains("is newer than this copy")), "{plan:?}");
}

#[test]
fn a_plan_tells_of_standbys_that_have_no_node() {
    let plan = World::calm(1).ask(apply(&DB.replace("{ every", "{ count = 8, every"))).unwrap();
    assert!(
        plan.warnings.contains(&"db has nodes for only 2 of its 8 standbys".into()),
        "{plan:?}"
    );
}

#[test]
fn a_standby_goes_to_another_zone() {
    let mut world = World::calm(1);
    let label = |nodes, zone: &str| Intent::Label {
        nodes: names(nodes),
        labels: [("zone".parse().unwrap(), Some(zone.parse().unwrap()))].into(),
    };
    world.complete(label("host-1 host-2", "a"));
    world.complete(label("host-3", "b"));
    world.complete(apply(DB));
    world.settle();
    assert_eq!(world.owner_and_standbys(), ("host-1".into(), "host-3".into()));
}

fn in_a_group(size: u32, keys: &str) -> World {
    let mut world = World::in_a_cloud(1, size, &[Worker]);
    world.complete(apply(&format!("[group.cloud]\ndeadline = \"2m\"\n{keys}\n{DB}")));
    world.settle();
    world
}

#[test]
fn recycling_and_reboots_move_a_slot_that_has_a_standby() {
    let mut world = in_a_group(2, "max = 4");
    for change in [reboot, recycle, recycle] {
        let (owner, standby) = world.owner_and_standbys();
        world.complete(change(&owner));
        assert_eq!(world.members().split(' ').count(), 2);
        assert_eq!(world.owner_and_standbys().0, standby);
        world.check_nothing_is_orphaned();
    }
}

#[test]
fn scale_down_leaves_a_node_for_the_slot_and_one_for_its_standby() {
    let mut world = in_a_group(5, SHRINKS);
    world.pass(30 * MINUTE);
    let (members, (owner, standby)) = (world.members(), world.owner_and_standbys());
    assert!(
        [format!("{owner} {standby}"), format!("{standby} {owner}")].contains(&members),
        "{members}"
    );
    world.check_nothing_is_orphaned();
}

#[test]
fn random_moves_restores_and_promotions_under_faults_lose_only_what_was_planned() {
    use Mishap::*;
    let mut counts = ["standby promoted", "volume restored", "standby made from what a move left"]
        .map(|it| (it, 0));
    let count = seeds::each("copies", 30, |seed| {
        let mut world = with_copies(seed);
        world.stir_with(
            6 * MINUTE,
            &[Partition, Crash, Pause, AgentCrash, ReplicaCrash, FullStore, FullNode],
        );
        while world.now.moment < world.faults_end {
            let (owner, time) = (world.owner(), world.up_to(120_000));
            let (name, host) = (world.hosts[&owner].name.clone(), &world.hosts[&owner]);
            // The word that a host is off is given only when it is true.
            let is_off = host.is_agent_down && host.processes.is_empty();
            match world.rng.random_range(0..6) {
                _ if is_off => drop(world.ask(promote(true))),
                0 if host.answers() => world.cut_power(owner, MINUTE + time),
                1 => drop(world.ask(drain(&name))),
                2 => world.restore_something(),
                _ => drop(world.ask(Intent::Uncordon { nodes: names("host-1 host-2 host-3") })),
            }
            world.pass(time / 8);
        }
        world.run();
        for (what, count) in &mut counts {
            *count += world.tally.get(what).unwrap_or(&0);
        }
        world
    });
    assert!(count < 30 || counts.iter().all(|it| it.1 > 10), "{counts:?}");
}
