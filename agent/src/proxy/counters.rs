//! What the live worker has counted of each replica's requests.

use std::collections::BTreeSet;
use std::path::Path;

use shared::base::ids::{ReplicaId, ServiceName};
use shared::base::proxy_text::Token;
use shared::haproxy::names::{Endpoint, ServicePort};
use shared::wire::proxy::WorkerId;

use super::session::{Session, Sockets};
use super::survey;

/// The counts begin afresh with each worker.
pub struct ServerCounters {
    pub replica: ReplicaId,
    pub requests: u64,
    pub errors: u64,
    pub in_flight: u64,
}

pub async fn read(
    dir: &Path,
    services: &[ServiceName],
    further_backends: &[Token],
) -> anyhow::Result<(WorkerId, Vec<ServerCounters>)> {
    let backend = |service| ServicePort::of(service).backend_name();
    let backends: Vec<_> = services.iter().map(backend).collect();
    let backends: BTreeSet<_> = backends.iter().chain(further_backends).collect();
    let mut session = Session::open(&Sockets::new(dir)?).await?;
    let columns = ["pxname", "svname", "stot", "scur", "hrsp_5xx", "eresp", "econ"];
    let rows =
        survey::stats(&mut session, Some(&backends), survey::StatsOf::Servers, columns).await?;
    let counters = |[backend, server, numbers @ ..]: [String; 7]| {
        backends.contains(&backend.parse::<Token>().ok()?).then_some(())?;
        let [requests, in_flight, errors @ ..] = numbers.map(|it| it.parse::<u64>().unwrap_or(0));
        Some(ServerCounters {
            replica: Endpoint::of_server(&server.parse().ok()?)?.replica,
            requests,
            errors: errors.into_iter().fold(0, u64::saturating_add),
            in_flight,
        })
    };
    let mut all: Vec<_> = rows.into_iter().filter_map(counters).collect();
    all.sort_by_key(|it| it.replica);
    // A replica may have several servers.
    all.dedup_by(|second, first| {
        let is_same = first.replica == second.replica;
        if is_same {
            first.requests = first.requests.saturating_add(second.requests);
            first.errors = first.errors.saturating_add(second.errors);
            first.in_flight = first.in_flight.saturating_add(second.in_flight);
        }
        is_same
    });
    Ok((session.worker, all))
}
