//! What holds for any fleet and any run of changes.

use std::collections::{BTreeMap, BTreeSet};

use kit::model::{Model, apply, drain, names, resources, table};
use planner::placement::movement::validate;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shared::api::plan::{Intent, Plan, PlanKind};
use shared::base::units::Resources;
use shared::wire::node::NodeRole;
use state::records::Admission;

const REBALANCE: Intent = Intent::Rebalance { max_moves: None };

/// CPUs, GiB and labels.
type Host = (u8, u8, String);

#[derive(Debug, Clone)]
enum Change {
    Apply(BTreeMap<String, String>),
    Join(Host),
    Cordon(usize),
    Uncordon(usize),
    Drain(usize),
    Rebalance(Option<u32>),
}

fn host() -> impl Strategy<Value = Host> {
    (1..9_u8, 1..9_u8, "zone=[abc] disk=(ssd|hdd)")
}

fn change() -> impl Strategy<Value = Change> {
    let keys = "replicas = ([0-7]|\"global\")\ncpu = (0|0\\.25|0\\.5|1)\nmemory = \"(0|256M|1G)\"\n\
                (placement\\.spread = \"zone\"\n)?(placement\\.labels\\.disk = \"ssd\"\n|placement\\.nodes = \\[\"n0\", \"n2\"\\]\n|persistent = true\n|||)";
    prop_oneof![
        5 => proptest::collection::btree_map("s[0-4]", keys, 1..4).prop_map(Change::Apply),
        1 => host().prop_map(Change::Join),
        1 => (0..9_usize).prop_map(Change::Cordon),
        1 => (0..9_usize).prop_map(Change::Uncordon),
        2 => (0..9_usize).prop_map(Change::Drain),
        1 => proptest::option::of(1..4_u32).prop_map(Change::Rebalance),
    ]
}

fn join(model: &mut Model, number: usize, (cpu, memory, labels): &Host) {
    let capacity = resources(&cpu.to_string(), &format!("{memory}G"));
    model.join(&format!("n{number}"), NodeRole::Worker, capacity, labels);
}

fn fleet_of<'a>(hosts: impl Iterator<Item = (usize, &'a Host)>) -> Model {
    let mut model = Model::of("");
    for (number, host) in hosts {
        join(&mut model, number, host);
    }
    model
}

fn carry_out(model: &mut Model, change: &Change) -> Option<Plan> {
    let count = model.fleet.nodes().count();
    let node = |number: &usize| format!("n{}", number % count);
    let intent = match change {
        Change::Join(host) => {
            join(model, count, host);
            return None;
        }
        Change::Apply(tables) => {
            apply(&tables.iter().map(|(name, keys)| table(name, keys)).collect::<String>())
        }
        Change::Cordon(number) => Intent::Cordon { nodes: names(&node(number)) },
        Change::Uncordon(number) => Intent::Uncordon { nodes: names(&node(number)) },
        Change::Drain(number) => drain(&node(number)),
        Change::Rebalance(max_moves) => Intent::Rebalance { max_moves: *max_moves },
    };
    Some(model.carry_out(intent))
}

/// The node of each slot, by service and slot.
fn homes(model: &Model) -> BTreeMap<(String, u32), String> {
    let slots = model
        .fleet
        .services()
        .flat_map(|service| service.slots.iter().map(move |slot| (service, slot)));
    slots
        .map(|(service, slot)| {
            (
                (service.name().to_string(), slot.slot.0),
                model.fleet.node_name(slot.node).to_string(),
            )
        })
        .collect()
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn capacity_and_constraints_always_hold(hosts in vec(host(), 1..7), changes in vec(change(), 1..14)) {
        let mut model = fleet_of(hosts.iter().enumerate());
        for change in &changes {
            let before = homes(&model);
            carry_out(&mut model, change);
            let mut reserved = BTreeMap::<_, Resources>::new();
            for service in model.fleet.services() {
                for slot in &service.slots {
                    let node = model.fleet.node(slot.node).unwrap();
                    let sum = reserved.entry(node.id).or_default();
                    *sum = *sum + service.spec.run.reserve;
                    prop_assert!(sum.fits_in(node.host.capacity), "{} is over its capacity", node.name);
                    prop_assert!(service.permits(node), "{} is on {}", service.name(), node.name);
                    let stayed = before.get(&(service.name().to_string(), slot.slot.0)) == Some(&node.name.to_string());
                    prop_assert!(stayed || node.admission == Admission::Open, "{} got a slot", node.name);
                }
            }
        }
    }

    #[test]
    fn a_slot_moves_only_as_a_plan_says(hosts in vec(host(), 1..7), changes in vec(change(), 1..14)) {
        let mut model = fleet_of(hosts.iter().enumerate());
        for change in &changes {
            let (before, old) = (homes(&model), model.clone());
            let plan = carry_out(&mut model, change);
            if let Some(plan) = plan.as_ref().filter(|plan| plan.kind == PlanKind::Movement) {
                prop_assert_eq!(validate(plan), Ok(()));
            }
            let moves = plan.iter().filter(|plan| plan.executable).flat_map(|plan| &plan.moves);
            let planned: BTreeSet<_> = moves.filter_map(|it| Some(((it.service.to_string(), it.slot.0), it.to.as_ref()?.to_string()))).collect();
            let is_global = |service: &str| model.service(service).count == shared::spec::service::Count::Global;
            let moved = homes(&model).into_iter().filter(|(slot, node)| before.get(slot).is_some_and(|was| was != node) && !is_global(&slot.0));
            prop_assert_eq!(&moved.collect::<BTreeSet<_>>(), &planned);
            for ((service, _), _) in &planned {
                let (was, is) = (&old.service(service).spec, &model.service(service).spec);
                prop_assert!(!was.run.persistent, "{service} is persistent");
                let is_a_movement = matches!(change, Change::Drain(_) | Change::Rebalance(_));
                prop_assert!(is_a_movement || (&was.run, &was.placement) != (&is.run, &is.placement));
            }
        }
    }

    #[test]
    fn the_order_of_joining_changes_nothing(hosts in vec(host(), 2..7), changes in vec(change(), 1..14)) {
        let mut models = [fleet_of(hosts.iter().enumerate()), fleet_of(hosts.iter().enumerate().rev())];
        for change in &changes {
            let [forwards, backwards] = models.each_mut().map(|model| (carry_out(model, change).map(|plan| plan.blockers), homes(model)));
            prop_assert_eq!(forwards, backwards);
        }
    }

    #[test]
    fn a_converged_fleet_plans_nothing(hosts in vec(host(), 1..7), changes in vec(change(), 1..14)) {
        let mut model = fleet_of(hosts.iter().enumerate());
        for change in &changes {
            let done = carry_out(&mut model, change).is_some_and(|plan| plan.executable);
            if done && matches!(change, Change::Apply(_) | Change::Cordon(_) | Change::Uncordon(_)) {
                prop_assert!(carry_out(&mut model, change).unwrap().changes_nothing());
            }
        }
        // Room that a move frees is not used by the same plan, which then asks to be run again.
        for round in 1.. {
            let plan = model.carry_out(REBALANCE);
            prop_assert!(round < 6);
            if !plan.executable {
                break;
            } else if !plan.warnings.iter().any(|warning| warning.contains("again")) {
                prop_assert!(model.plan(REBALANCE).changes_nothing());
                break;
            }
        }
    }

    #[test]
    fn a_rebalance_of_one_service_makes_exactly_the_moves_that_evenness_needs(counts in vec(0..9_usize, 1..7)) {
        let nodes: Vec<_> = (0..counts.len()).map(|number| format!("n{number}")).collect();
        let mut model = Model::of(&nodes.join(" "));
        let slots = nodes.iter().zip(&counts).flat_map(|(node, count)| std::iter::repeat_n(node, *count));
        model.put("shop", "", &slots.zip(1..).map(|(node, slot)| format!("{slot}:{node} ")).collect::<String>());
        let (mut counts, total) = (counts.clone(), counts.iter().sum::<usize>());
        counts.sort_by(|a, b| b.cmp(a));
        let fair = |rank: usize| total / counts.len() + usize::from(rank < total % counts.len());
        let excess: usize = counts.iter().enumerate().map(|(rank, count)| count.saturating_sub(fair(rank))).sum();
        prop_assert_eq!(model.plan(REBALANCE).moves.len(), excess);
    }
}
