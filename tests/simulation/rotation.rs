//! `cert rotate-ca`, with fingerprints for keys. No daemon may be shut out that a plan has not named.

use std::time::Duration;

use kit::model::apply;
use shared::api::plan::{Intent, Mode};
use shared::api::status::OperationState;
use shared::base::digest::Digest;
use shared::base::ids::{NodeId, ReplicaId, SecretVersion, ServiceName};
use shared::spec::secret::{Opaque, SecretName};
use shared::spec::service::EnvName;
use shared::wire::credentials::CaTrust;
use state::fleet::Resealer;
use state::records::RotationStep;

use crate::agents::HostEvent;
use crate::groups::MINUTE;
use crate::seeds;
use crate::world::{Happening, World};

const ROTATE: Intent = Intent::RotateCa { awaits_approver: false };

pub fn first_ca() -> CaTrust {
    CaTrust::only(Digest::of("the first CA"))
}

/// What it seals is the fingerprint of its CA.
struct SealsFor(Digest);

impl Resealer for SealsFor {
    fn secret(&self, _: &SecretName, _: SecretVersion, _: &Opaque) -> Option<Opaque> {
        Some(Opaque((*self.0.as_bytes()).into()))
    }

    fn variable(&self, _: &ServiceName, _: &EnvName, _: &Opaque) -> Option<Opaque> {
        None
    }
}

fn trust_each_other(one: CaTrust, other: CaTrust) -> bool {
    one.includes(other.issuer) && other.includes(one.issuer)
}

impl World {
    /// As the Fleet actor does after each round.
    pub fn tend_keys(&mut self, may_fail: bool) {
        let record = self.engine.fleet().ca().clone();
        if record.is_untouched() || !self.has_leader() {
            return;
        }
        self.keys = match (record.step(), record.trust) {
            (Some(RotationStep::Sharing), _) => {
                let new = Digest::of(self.keys.issuer.as_bytes());
                CaTrust { other: Some(new), ..self.keys }
            }
            (_, trust) => trust.unwrap(),
        };
        self.check_trust();
        let mut has_news = self.engine.observe_own_keys(Ok(self.keys));
        if let Some(new) = self.engine.due_switch() {
            self.engine.switch_keys(&SealsFor(new), Vec::new(), self.clock());
            has_news = true;
        }
        if has_news {
            self.round(may_fail);
        }
    }

    fn trust_of(&self, node: NodeId) -> CaTrust {
        self.hosts[&node].facts.ca_trust.unwrap_or(first_ca())
    }

    pub fn renew_certificate(&mut self, node: NodeId) {
        let is_heard = self.has_leader() && self.hosts[&node].answers();
        if !is_heard || self.check_room(node).is_err() {
            return self.at(Duration::from_secs(1), Happening::Host(node, HostEvent::Renew));
        }
        // One that has missed the switch comes back here as it would with a token.
        self.host(node).facts.ca_trust = Some(self.keys);
        self.publish(node);
    }

    fn check_trust(&mut self) {
        let left_out = &self.engine.fleet().ca().left_out;
        self.ledger.left_out.extend(left_out);
        let others = self.hosts.keys().filter(|id| !self.ledger.left_out.contains(id));
        let all: Vec<_> = others.map(|id| self.trust_of(*id)).chain([self.keys]).collect();
        for one in &all {
            assert!(all.iter().all(|other| trust_each_other(*one, *other)), "{all:?}");
        }
    }

    fn check_rotated(&self) {
        assert!(self.keys.other.is_none() && self.keys != first_ca());
        assert!(self.hosts.keys().all(|node| self.trust_of(*node) == self.keys));
        let secret = self.engine.fleet().secret(&"key".parse().unwrap()).unwrap();
        assert!(secret.sealed.values().all(|it| *it.0 == *self.keys.issuer.as_bytes()));
    }

    fn rotations(&self) -> Vec<OperationState> {
        let all = self.engine.fleet().operations().filter(|it| it.mode == Mode::RotateCa);
        all.map(|it| it.state()).collect()
    }

    fn pids(&self) -> Vec<(ReplicaId, u32)> {
        self.processes().map(|(_, process)| (process.replica.id, process.pid)).collect()
    }
}

fn serving() -> World {
    let mut world = World::calm(2);
    let secret = world.stage_secret("key");
    world.complete(secret);
    world.complete(apply(
        "[service.web]\ncommand = [\"works\"]\nroute = \"web.test\"\nreplicas = 3\nsecrets.KEY = \"key\"",
    ));
    world.settle();
    world
}

#[test]
fn a_rotation_outlasts_a_kill_after_any_commit_and_replaces_no_replica() {
    let run = |kill_after: Option<usize>| {
        let mut world = serving();
        let (pids, before) = (world.pids(), world.commit_count);
        world.kill_after.extend(kill_after.map(|count| before + count));
        world.ask(ROTATE);
        world.settle();
        assert_eq!(world.rotations(), [OperationState::Succeeded], "{kill_after:?}");
        world.check_rotated();
        assert_eq!(world.pids(), pids);
        world.commit_count - before
    };
    let commit_count = run(None);
    assert!(commit_count >= 5);
    for count in 1..=commit_count {
        run(Some(count));
    }
}

#[test]
fn a_node_that_falls_silent_stops_it_until_a_plan_names_that_node() {
    let mut world = serving();
    let node = *world.hosts.keys().next().unwrap();
    world.set_cut_off(node, true);
    world.crash_agent(node, Duration::from_secs(1));
    world.ask(ROTATE);
    world.pass(2 * MINUTE);
    assert_eq!(world.rotations(), [OperationState::Failed]);
    assert_eq!(world.keys.issuer, first_ca().issuer);
    let warns = |world: &World, text| world.engine.status().warnings.concat().contains(text);
    assert!(warns(&world, "the rotation of the CA has stopped"));

    let plan = world.ask(ROTATE).unwrap();
    assert!(plan.warnings.concat().contains("it goes on without host-1"));
    world.pass(MINUTE);
    assert_eq!(world.rotations(), [OperationState::Failed, OperationState::Succeeded]);
    assert!(warns(&world, "host-1 missed the change of CA") && !warns(&world, "has stopped"));
    world.set_cut_off(node, false);
    world.await_repairs();
    world.settle();
    world.check_rotated();
    assert!(!warns(&world, "missed"));
}

#[test]
fn the_old_ca_stays_in_use_until_the_approver_has_come_along() {
    let mut world = serving();
    world.ask(Intent::RotateCa { awaits_approver: true });
    world.pass(MINUTE);
    assert_eq!(world.keys.issuer, first_ca().issuer);
    let now = world.clock();
    assert!(world.engine.carry_over("another", "another".into(), now).is_err());
    world.engine.carry_over("someone", "someone".into(), now).unwrap();
    world.settle();
    world.check_rotated();
}

#[test]
fn rotations_among_random_changes_and_faults_shut_nobody_out() {
    seeds::each("rotation", 10, |seed| {
        let mut world = World::restless(seed);
        let secret = world.stage_secret("key");
        world.ask(secret);
        while world.now.moment < world.faults_end {
            world.ask(ROTATE);
            world.pass(Duration::from_secs(7));
        }
        world.run();
        world.complete(ROTATE);
        world.settle();
        world.check_rotated();
        world
    });
}
