//! Calls between a coordinator and an agent, which may be lost, late or repeated, and the watch.

use std::sync::Arc;
use std::time::Duration;

use engine::{News, Order};
use shared::base::ids::NodeId;
use shared::wire::{Problem, ProblemCode};

use crate::world::{Happening, World};

const TIMEOUT_MS: u64 = 10_000;

/// The run of the coordinator that waits for the answer, if one still does.
pub type Caller = Option<u64>;

pub fn timed_out() -> Problem {
    Problem::new(ProblemCode::Unavailable, "timed out")
}

fn failure_of(order: &Order) -> News {
    match order {
        Order::PutReplicas(_) => News::ReplicasPut(Err(timed_out())),
        Order::Apply(_) => News::Applied(Err(timed_out())),
        Order::FetchRender => News::RenderFetched(Err(timed_out())),
        Order::ShipBlob(_) => unreachable!("no service has an artifact"),
        Order::Watch { .. } | Order::Forget => unreachable!("it is no call"),
    }
}

fn twin_of(order: &Order) -> Order {
    match order {
        Order::PutReplicas(set) => Order::PutReplicas(set.clone()),
        Order::Apply(request) => Order::Apply(request.clone()),
        Order::FetchRender => Order::FetchRender,
        Order::ShipBlob(digest) => Order::ShipBlob(*digest),
        Order::Watch { .. } | Order::Forget => unreachable!("it is no call"),
    }
}

impl World {
    /// What has been sent arrives even if its sender has died since.
    pub fn send(&mut self, run: u64, node: NodeId, order: Order) {
        let weather = self.weather;
        match order {
            Order::Forget => return,
            Order::Watch { .. } if self.hosts.contains_key(&node) => return self.publish(node),
            Order::Watch { .. } => {
                return self.after(20, Happening::News(run, node, News::Silent(timed_out())));
            }
            Order::PutReplicas(_) | Order::ShipBlob(_) | Order::Apply(_) | Order::FetchRender => {}
        }
        if self.unlucky(weather.repeats, "order repeated") {
            self.after(40_000, Happening::Order(None, node, twin_of(&order)));
        }
        if self.unlucky(weather.losses, "order lost") {
            self.after(TIMEOUT_MS, Happening::News(run, node, failure_of(&order)));
        } else if self.unlucky(weather.delays / 2.0, "order late") {
            self.after(TIMEOUT_MS, Happening::News(run, node, failure_of(&order)));
            self.after(40_000, Happening::Order(None, node, order));
        } else {
            let delay = self.latency();
            self.at(delay, Happening::Order(Some(run), node, order));
        }
    }

    fn latency(&mut self) -> Duration {
        let most_ms = if self.unlucky(self.weather.delays, "message slow") { 3000 } else { 20 };
        self.up_to(most_ms)
    }

    pub fn deliver(&mut self, caller: Caller, node: NodeId, order: Order) {
        let failure = failure_of(&order);
        let arrives = self.hosts.get(&node).is_some_and(|host| host.answers());
        let answer = arrives.then(|| self.obey(node, order)).flatten();
        let Some(run) = caller else { return };
        match answer.filter(|_| !self.unlucky(self.weather.losses, "answer lost")) {
            Some(news) => {
                let delay = self.latency();
                self.at(delay, Happening::News(run, node, news));
            }
            None => self.after(TIMEOUT_MS, Happening::News(run, node, failure)),
        }
    }

    /// One watch brings these, so they come in order.
    fn tell_the_watch(&mut self, node: NodeId, delay: Duration, news: impl Fn() -> News) {
        let at = self.hosts[&node].heard_at.max(self.now.moment + delay);
        self.host(node).heard_at = at;
        let deposed = self.deposed.as_ref().map(|deposed| deposed.term.run);
        for run in deposed.into_iter().chain([self.term.run]) {
            self.at(at - self.now.moment, Happening::News(run, node, news()));
        }
    }

    pub fn publish(&mut self, node: NodeId) {
        let delay = self.latency();
        if !self.hosts[&node].answers() {
            return self.tell_the_watch(node, delay, || News::Silent(timed_out()));
        } else if self.unlucky(self.weather.losses / 5.0, "report lost") {
            self.last_heartbeat(node);
            self.tell_the_watch(node, delay, || News::Silent(timed_out()));
        }
        let report = Arc::new(self.host(node).report());
        self.tell_the_watch(node, delay, || News::Heard(Some(report.clone())));
    }

    /// Of a node's heartbeats only the last one before a silence matters, so no other is sent.
    pub fn last_heartbeat(&mut self, node: NodeId) {
        if self.hosts[&node].answers() {
            self.tell_the_watch(node, Duration::ZERO, || News::Heard(None));
        }
    }

    /// From the coordinators. Proxies still reach its replicas.
    pub fn set_cut_off(&mut self, node: NodeId, is_cut_off: bool) {
        if !self.hosts.contains_key(&node) {
            return;
        } else if is_cut_off {
            self.last_heartbeat(node);
        }
        let host = self.host(node);
        (host.is_cut_off, host.was_silent) = (is_cut_off, host.was_silent || is_cut_off);
        if is_cut_off && self.unlucky(0.5, "silence noticed late") {
            let delay = self.up_to(15_000);
            return self.tell_the_watch(node, delay, || News::Silent(timed_out()));
        }
        self.publish(node);
    }
}
