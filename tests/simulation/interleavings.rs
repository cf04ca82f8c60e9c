//! One change begun at each step of another.

use kit::model::{apply, drain};
use shared::api::plan::{BlockerCode, Intent};
use shared::api::status::ReplicaState;

use crate::world::World;

fn version(number: u32) -> Intent {
    let table = |name: &str, keys: &str| {
        format!(
            "[service.{name}]\ncommand = [\"works\", {number}]\nroute = \"{name}.test\"\ndrain = \"1d\"\ncpu = 0.5\n{keys}\n"
        )
    };
    apply(&(table("api", "replicas = 3") + &table("web", "replicas = \"global\"")))
}

/// Returns how often the second was carried out, and how often it was refused.
fn at_every_step(first: &Intent, second: &Intent) -> (usize, usize) {
    let (mut done, mut refused) = (0, 0);
    for steps in 0.. {
        let mut world = World::calm(1);
        world.ask(version(1));
        world.settle();
        assert!(world.ask(first.clone()).unwrap().executable);
        for _ in 0..steps {
            world.step();
        }
        let is_last = world.engine.fleet().running_operations().next().is_none();

        let plan = world.ask(second.clone()).unwrap();
        assert!(
            plan.blockers.iter().all(|blocker| blocker.code == BlockerCode::OperationInProgress),
            "{plan:?}"
        );
        *(if plan.executable { &mut done } else { &mut refused }) += 1;
        world.settle();

        let drained = plan.executable || matches!(first, Intent::Drain { .. });
        let status = world.engine.status();
        let counts: Vec<_> = status.services.iter().map(|service| service.replicas.len()).collect();
        assert_eq!(counts, [3, 3 - usize::from(drained)], "after {steps} steps");
        for replica in status.services.iter().flat_map(|service| &service.replicas) {
            assert!(
                replica.state == ReplicaState::Serving
                    && !(drained && replica.node.as_str() == "host-1")
            );
        }
        assert_eq!(world.roll_backs(), 0, "after {steps} steps");
        if is_last {
            break;
        }
    }
    (done, refused)
}

#[test]
fn a_drain_at_every_step_of_a_deploy_and_the_reverse_end_exactly_or_are_refused() {
    let (deploy, drain) = (version(2), drain("host-1"));
    for (first, second) in [(&deploy, &drain), (&drain, &deploy)] {
        let (done, refused) = at_every_step(first, second);
        assert!(done >= 1 && refused >= 20, "{done} done, {refused} refused");
    }
}

#[test]
fn a_global_service_is_restarted_alongside_a_drain_whichever_begins_when() {
    let (restart, drain) = (Intent::Restart { service: "web".parse().unwrap() }, drain("host-1"));
    for (first, second) in [(&restart, &drain), (&drain, &restart)] {
        let (done, refused) = at_every_step(first, second);
        assert!(done >= 20 && refused == 0, "{done} done, {refused} refused");
    }
}
