//! The work for one change follows its own size, not the fleet's. These are counts, never times.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use engine::{Engine, News, Order};
use kit::model::{apply, file, instant_report, resources, table};
use planner::proposal::Approval;
use planner::proxy::diff::diff;
use shared::base::digest::Digest;
use shared::base::ids::{NodeId, RequestId};
use shared::base::units::{Now, Period};
use shared::haproxy::op::Capabilities;
use shared::wire::node::{Grant, HostFacts, NodeRole};
use state::fleet::{Applicant, Write};
use state::records::JoinToken;

const MOST_ROUNDS: usize = 1000;

#[derive(Debug, Default, Clone, Copy)]
struct Cost {
    commits: usize,
    records: usize,
    stored_bytes: usize,
    messages: usize,
    sent_bytes: usize,
}

/// The engine, with agents that answer at once.
struct Rig {
    engine: Engine,
    answers: VecDeque<(NodeId, News)>,
    sequence: u64,
    /// Whether its hosts have firewalls.
    is_installed: bool,
}

impl Rig {
    fn joined(nodes: u32) -> Self {
        let (mut engine, now, secret) =
            (Engine::new(Vec::new(), 1), Now::default(), Digest::of("x"));
        let (roles, group) = (vec![NodeRole::Worker], "default".parse().unwrap());
        let grant = Grant { roles, group, labels: Default::default() };
        let expires_at = now.wall + Period::seconds(1);
        engine
            .add_join_token(JoinToken { created_by: String::new(), secret, grant, expires_at }, now)
            .unwrap();
        for number in 1..=nodes {
            let host = HostFacts {
                address: (((127 << 24) + number).to_be_bytes(), 1).into(),
                capacity: resources("4", "4G"),
                port_range: "20000-29999".parse().unwrap(),
                listen: Default::default(),
            };
            let (id, name) = (NodeId::from_bits(number.into()), format!("n{number}"));
            let (key, name) = (Digest::of(&name), name.parse().unwrap());
            engine
                .join(Applicant { secret, id, name, key, host, haproxy_problem: None }, now)
                .unwrap();
        }
        let mut rig = Self { engine, answers: VecDeque::new(), sequence: 0, is_installed: false };
        rig.settle();
        rig
    }

    /// As many services of three replicas as nodes.
    fn of(nodes: u32) -> Self {
        let mut rig = Self::joined(nodes);
        rig.change(
            &(0..nodes).map(|n| table(&format!("s{n}"), "replicas = 3")).collect::<String>(),
        );
        rig
    }

    fn submit(&mut self, file: &str) {
        let plan = self.engine.preview(apply(file), Now::default()).unwrap();
        let approval =
            Approval { approver: "test".into(), request: RequestId::from_bits(self.sequence) };
        self.engine.submit(plan, Default::default(), approval, Now::default()).unwrap();
    }

    fn change(&mut self, file: &str) -> Cost {
        self.submit(file);
        let cost = self.settle();
        assert!(self.engine.status().converged);
        cost
    }

    fn round(&mut self, now: Now, cost: &mut Cost) -> Vec<(NodeId, Order)> {
        let commit = |_: &mut Engine, writes: &[Write]| {
            cost.commits += usize::from(!writes.is_empty());
            cost.records += writes.len();
            cost.stored_bytes += writes.iter().map(|(_, it)| size_of_json(it)).sum::<usize>();
            ControlFlow::<(), _>::Continue(Ok(()))
        };
        Engine::round(&mut self.engine, |_| now, commit).continue_value().unwrap().orders
    }

    fn settle(&mut self) -> Cost {
        let (mut cost, now) = (Cost::default(), Now::default());
        for _ in 0..MOST_ROUNDS {
            for (node, news) in self.answers.drain(..) {
                self.engine.handle(node, news, now);
            }
            for (node, order) in self.round(now, &mut cost) {
                self.sequence += 1;
                let report = |set| {
                    let mut report = instant_report(self.sequence, set);
                    let own = self.engine.fleet().node(node).filter(|_| self.is_installed);
                    report.host.firewall_sources.extend(own.map(|it| it.control_address().ip()));
                    Arc::new(report)
                };
                let news = match &order {
                    Order::Watch { .. } => News::Heard(Some(report(None))),
                    Order::PutReplicas(set) => {
                        cost.sent_bytes += size_of_json(set);
                        News::ReplicasPut(Ok(report(Some(&**set))))
                    }
                    _ => panic!("{order:?} is not needed"),
                };
                cost.messages += 1;
                self.answers.push_back((node, news));
            }
            if self.answers.is_empty() {
                return cost;
            }
        }
        panic!("it does not settle");
    }
}

fn size_of_json(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).unwrap().len()
}

#[test]
fn a_rolling_update_costs_the_same_in_a_fleet_ten_times_the_size() {
    let update = table("s7", "replicas = 3\nenv.VERSION = 2");
    let [small, large] = [20, 200].map(|nodes| Rig::of(nodes).change(&update));
    println!("{small:?}\n{large:?}");
    let counts = |cost: Cost| (cost.commits, cost.records, cost.messages);
    assert_eq!(counts(small), counts(large));
    assert!(large.commits <= 8 && large.records <= 50 && large.messages <= 11, "{large:?}");
    assert!(large.stored_bytes < 20_000 && large.sent_bytes < 80_000, "{large:?}");
}

#[test]
fn with_isolation_a_change_still_costs_by_its_size() {
    let messages = |nodes, is_installed, update: &str| {
        let mut rig = Rig { is_installed, ..Rig::of(nodes) };
        rig.change(&table("everywhere", "replicas = \"global\""));
        let firewall = rig.engine.fleet().firewall_of(NodeId::from_bits(1));
        assert_eq!(firewall.and_then(|it| it.isolation).is_some(), is_installed);
        rig.change(update).messages
    };
    let small = table("s7", "replicas = 3\nenv.VERSION = 2");
    let [few, many] = [20, 120].map(|nodes| messages(nodes, true, &small));
    assert!(few == many && many <= 20, "{few} {many}");
    // Its slots are too many to be told of each other.
    let large = table("everywhere", "replicas = \"global\"\nenv.VERSION = 2");
    let [without, with] = [false, true].map(|is_installed| messages(120, is_installed, &large));
    assert!(with <= without + 120, "{without} {with}");
}

#[test]
fn a_heartbeat_writes_and_sends_nothing() {
    let mut rig = Rig::of(20);
    rig.answers.extend((1..=20).map(|number| (NodeId::from_bits(number), News::Heard(None))));
    let cost = rig.settle();
    assert_eq!((cost.records, cost.messages), (0, 0));
}

#[test]
fn a_route_edit_among_thousands_is_two_ops_and_a_few_kilobytes() {
    let routed = |n| table(&format!("s{n}"), &format!("route = \"s{n}.test/app\""));
    let old: String = (0..2000).map(routed).collect();
    let new = old.replace("\"s999.test/app", "\"s999.test/new");
    let capabilities = Capabilities::of("3.4".parse().unwrap());
    let (baseline, next) = planner::proposal::offline(&file(&old), &file(&new), capabilities);
    let decision = diff(&next, &baseline);
    assert_eq!(decision.ops.len(), 2, "{:?}", decision.ops);
    assert!(size_of_json(&decision.files) < 12_000, "{}", size_of_json(&decision.files));
}

#[test]
fn sets_go_out_a_few_hundred_at_a_time_and_slow_nodes_hold_up_no_others() {
    let (mut rig, mut now) = (Rig::joined(600), Now::default());
    rig.submit(&table("everywhere", "replicas = \"global\""));
    let mut round =
        |now| (rig.round(now, &mut Cost::default()).len(), rig.engine.wake_at().unwrap());
    let (first, wake_at) = round(now);
    assert_eq!((first, round(now).0), (500, 0));
    assert_eq!(wake_at, now.moment + Period::seconds(2));
    now.moment = wake_at;
    assert_eq!(round(now).0, 100);
}
