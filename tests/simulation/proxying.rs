//! The shell around each proxy: how long admissions, requests, idle clients and paced reloads take.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::Rng;
use shared::base::ids::NodeId;
use shared::base::proxy_text::Token;
use shared::haproxy::names::Endpoint;
use shared::haproxy::op::{Op, ServerRef};
use shared::haproxy::queue::Watch;
use shared::wire::proxy::{ApplyRequest, Outcome};
use shared::wire::{Problem, ProblemCode};

use crate::agents::HostEvent;
use crate::proxy::Proxy;
use crate::worker::{NEW, Reach};
use crate::world::{Happening, World};

const DOWN_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_secs(5);
/// Longer than any `drain`, so the fleet must converge while such a client keeps its worker.
const FOR_GOOD: Duration = Duration::from_secs(2 * 24 * 3600);

/// Each `u32` is a worker.
pub enum ProxyEvent {
    Settle(u32, ServerRef, Reach),
    ChecksFail,
    IdleClientAsks(u32),
    ReloadDue,
    /// The requests that a queue waits for have ended.
    Quiet(Token, Watch),
}

impl World {
    pub fn apply(&mut self, node: NodeId, request: ApplyRequest) -> Result<Outcome, Problem> {
        self.check_room(node)?;
        if self.hosts[&node].proxy.is_none() {
            return Err(Problem::new(ProblemCode::NotFound, "this node runs no proxy"));
        }
        let (now, has_in_place) = (self.now.moment, request.in_place.is_some());
        let adds = request.chunks.iter().flatten().any(|op| matches!(op, Op::BackendAdd { .. }));
        let outcome = self.change_proxy(node, |proxy| proxy.apply(request, now))?;
        self.check_format(node);
        if outcome == Outcome::Scheduled {
            self.count(if has_in_place { "ops before a paced reload" } else { "paced reload" });
            let wait = self.hosts[&node].proxy.as_ref().unwrap().next_reload - now;
            self.tell_the_proxy(node, wait, ProxyEvent::ReloadDue);
        } else if outcome == Outcome::Runtime {
            self.count(if adds { "backend added at run time" } else { "change at run time" });
        }
        Ok(outcome)
    }

    pub fn tell_the_proxy(&mut self, node: NodeId, delay: Duration, event: ProxyEvent) {
        self.at(delay, Happening::Host(node, HostEvent::Proxy(event)));
    }

    pub fn in_the_proxy(&mut self, node: NodeId, event: ProxyEvent) {
        let (now, host) = (self.now.moment, self.host(node));
        let Some(proxy) = &mut host.proxy else { return };
        match event {
            ProxyEvent::ChecksFail => self.fail_checks(node),
            ProxyEvent::Quiet(backend, watch) => {
                self.change_proxy(node, |proxy| proxy.queues.note_quiet(&backend, watch))
            }
            ProxyEvent::Settle(pid, at, begun) => {
                let passes = self.passes_checks(Endpoint::of_server(&at.server).unwrap().replica);
                let mut servers = self.hosts[&node].proxy.iter().flat_map(Proxy::servers);
                if !servers.any(|(own, place, it)| (own, place, it.reach) == (pid, &at, begun)) {
                    return;
                }
                drop(servers);
                match (begun, passes) {
                    (Reach::Admitting, Some(false)) => self.fail_checks(node),
                    (Reach::Down, None | Some(false)) => {
                        self.tell_the_proxy(node, DOWN_INTERVAL, ProxyEvent::Settle(pid, at, begun))
                    }
                    _ => self.change_proxy(node, |proxy| proxy.settle(pid, &at, begun, now)),
                }
            }
            ProxyEvent::IdleClientAsks(pid) if proxy.old_worker(pid).is_some() => {
                self.check_idle_client(node, pid);
                self.change_proxy(node, |proxy| proxy.old_worker(pid).unwrap().idle_clients -= 1);
            }
            ProxyEvent::ReloadDue
                if proxy.owes_reload() && proxy.next_reload <= now && !host.is_agent_down =>
            {
                self.change_proxy(node, |proxy| proxy.reload(now));
            }
            ProxyEvent::IdleClientAsks(_) | ProxyEvent::ReloadDue => {}
        }
    }

    fn fail_checks(&mut self, node: NodeId) {
        let ill = self
            .processes()
            .filter(|(_, it)| self.is_ill(it))
            .map(|(_, it)| it.replica.id)
            .collect();
        let is_last_resort = self.change_proxy(node, |proxy| {
            let Some(worker) = &mut proxy.worker else { return false };
            worker.fail_checks(&ill);
            let mut choices = worker.routes().flat_map(|(_, backend)| worker.choices(backend));
            choices.any(|it| it.spec.is_last_resort() && ill.contains(&it.replica))
        });
        if is_last_resort {
            self.count("last resort");
        }
    }

    pub fn wake_idle_clients(&mut self) {
        let is_idle = |it: &Happening| {
            matches!(it, Happening::Host(_, HostEvent::Proxy(ProxyEvent::IdleClientAsks(_))))
        };
        let idle: Vec<_> = self.agenda.extract_if(.., |_, it| is_idle(it)).collect();
        for (_, happening) in idle {
            self.happen(happening);
        }
    }

    /// Gives an end to all that the change begins, and makes it known.
    fn change_proxy<T>(&mut self, node: NodeId, change: impl FnOnce(&mut Proxy) -> T) -> T {
        let states = |proxy: &Proxy| -> BTreeSet<_> {
            proxy.servers().map(|(pid, at, server)| (pid, at.clone(), server.reach)).collect()
        };
        let (now, proxy) = (self.now.moment, self.host(node).proxy.as_mut().unwrap());
        let (before, live) = (states(proxy), proxy.worker.as_ref().map(|worker| worker.pid));
        let result = change(proxy);
        if let Some(pid) = live.filter(|pid| proxy.old_worker(*pid).is_some()) {
            self.note_reload(node, pid);
        }
        let host = self.host(node);
        host.proxy.as_mut().unwrap().tidy(now);
        host.forget_finished_calls(now);
        for (pid, at, reach) in &states(host.proxy.as_ref().unwrap()) - &before {
            self.trace(format_args!("{}, worker {pid}: {at} {reach:?}", self.hosts[&node].name));
            let delay = match reach {
                Reach::Draining { .. }
                    if self.unlucky(self.weather.long_requests, "long request") =>
                {
                    self.up_to(40_000)
                }
                Reach::Admitting | Reach::Draining { .. } => self.up_to(1500),
                Reach::StillRouted => LONGEST_HOLD,
                Reach::Down => DOWN_INTERVAL,
                Reach::Routed | Reach::Disabled => continue,
            };
            self.tell_the_proxy(node, delay, ProxyEvent::Settle(pid, at, reach));
        }
        let watches = self.host(node).proxy.as_mut().unwrap().follow_queues(now);
        self.end_requests_soon(node, watches);
        self.hosts_changed = true;
        self.publish(node);
        self.retry_launches(node);
        result
    }

    fn note_reload(&mut self, node: NodeId, outgoing: u32) {
        let is_new = self.hosts[&node].setup.version == NEW;
        self.count(if is_new { "reload of HAProxy 3.4" } else { "reload of HAProxy 2.6" });
        for _ in 0..3 {
            if self.unlucky(self.weather.idle_clients, "idle client on an old worker") {
                let proxy = self.host(node).proxy.as_mut().unwrap();
                let old = proxy.old_worker(outgoing).unwrap();
                old.idle_clients += 1;
                let may_stay = old.worker.started_from.core().format > 1;
                let delay = if may_stay && self.rng.random_bool(0.2) {
                    FOR_GOOD
                } else {
                    self.up_to(90_000)
                };
                self.tell_the_proxy(node, delay, ProxyEvent::IdleClientAsks(outgoing));
            }
        }
    }
}
