//! A worker from before a reload. It takes no op, and stays for its requests and its idle clients.

use std::collections::BTreeMap;

use shared::base::units::Moment;
use shared::haproxy::op::ServerRef;
use shared::wire::proxy::DrainState;

use crate::worker::{Reach, Server, Worker, arguments, frontends};

pub struct OldWorker {
    /// As it was at the reload.
    pub worker: Worker,
    pub since: Moment,
    /// Whether it passes each request that it has not yet begun to the newest worker.
    pub forwards: bool,
    pub in_flight: BTreeMap<ServerRef, Server>,
    /// Each closes its connection after its next request.
    pub idle_clients: usize,
}

impl OldWorker {
    pub fn new(worker: Worker, now: Moment) -> Self {
        let speaks_http =
            |(name, lines): &(&str, &str)| *name == "http" || lines.starts_with("from calls-http");
        let forwards = (frontends(&worker.started_from).filter(speaks_http)).all(|(_, lines)| {
            arguments(lines, "use_backend").any(|it| it.starts_with("successor"))
        });
        let mut in_flight = worker.servers.clone();
        in_flight.retain(|_, server| server.is_up() || server.is_draining());
        for server in in_flight.values_mut().filter(|server| server.is_up()) {
            server.reach = Reach::Draining { since: now };
        }
        Self { worker, since: now, forwards, in_flight, idle_clients: 0 }
    }

    pub fn has_exited(&self) -> bool {
        self.in_flight.is_empty() && self.idle_clients == 0
    }

    pub fn drain_states(&self) -> impl Iterator<Item = (&ServerRef, DrainState)> {
        let (servers, drain_state) = if self.forwards {
            (&self.in_flight, DrainState::InFlight { count: 1 })
        } else {
            (&self.worker.servers, DrainState::OldWorker { pid: self.worker.pid })
        };
        servers.keys().map(move |at| (at, drain_state))
    }
}
