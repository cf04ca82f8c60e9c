//! A service's output, gathered from the agents of its replicas and runs.

mod follow;

use std::collections::BTreeMap;
use std::time::Duration;

use actix_web::web::{Data, Json, Path, Query};
pub use follow::follow;
use futures_util::{StreamExt, stream};
use planner::sources::Source;
use reqwest::Method;
use shared::ids::{NodeId, ServiceName, Slot};
use shared::wire::Problem;
use shared::wire::logs::{
    LogLine, LogQuery, ReplicaLog, ReplicaLogQuery, ServiceLog, ServiceLogLine, line_count,
    source_name,
};
use transport::client::Client;
use transport::server::Answer;

use super::Shared;

const CALLS_AT_ONCE: usize = 16;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

async fn fetch(
    agent: &Client,
    source: &Source,
    query: ReplicaLogQuery,
) -> Result<ReplicaLog, Problem> {
    let request = agent.request(Method::GET, &format!("/v1/replicas/{}/logs", source.id));
    agent.call(request.query(&query).timeout(CALL_TIMEOUT)).await
}

fn attributed(lines: Vec<LogLine>, source: &Source) -> impl Iterator<Item = ServiceLogLine> {
    let Source { id, slot, node, .. } = source;
    lines.into_iter().map(|line| ServiceLogLine {
        replica: *id,
        slot: *slot,
        node: node.name.clone(),
        line,
    })
}

fn warning(service: &ServiceName, source: &Source, why: impl std::fmt::Display) -> String {
    format!("{} on {}: {why}", source_name(service, source.slot, source.id), source.node.name)
}

pub async fn of_service(
    shared: Data<Shared>,
    name: Path<ServiceName>,
    Query(query): Query<LogQuery>,
) -> Answer<Json<ServiceLog>> {
    let service = name.clone();
    let sources = shared.fleet.read(move |engine, _| {
        engine.view().check_log_query(&service, query)?;
        Ok(engine.view().log_sources(&service, query))
    });
    let (gone, sources): (Vec<_>, Vec<_>) =
        sources.await?.into_iter().partition(|it| it.has_ended && it.slot != Slot(0));
    let mut agents = BTreeMap::<NodeId, Client>::new();
    for Source { node, .. } in &sources {
        if let std::collections::btree_map::Entry::Vacant(entry) = agents.entry(node.id) {
            entry.insert(shared.agent(node.id, &node.host)?);
        }
    }
    let last = ReplicaLogQuery { tail: query.tail, since: query.since, after: None };
    let ask = async |source: Source| (fetch(&agents[&source.node.id], &source, last).await, source);
    let mut answers = stream::iter(sources).map(ask).buffered(CALLS_AT_ONCE);
    let positions = gone.iter().map(|source| (source.id, None)).collect();
    let mut log = ServiceLog { positions, ..ServiceLog::default() };
    while let Some((answer, source)) = answers.next().await {
        log.positions.insert(source.id, answer.as_ref().ok().map(|answer| answer.position));
        match answer {
            Ok(ReplicaLog { lines, .. }) => {
                log.lines.extend(attributed(lines, &source));
                log.lines.sort_by_key(|line| line.line.at);
                log.lines.drain(..log.lines.len().saturating_sub(line_count(query.tail)));
            }
            Err(problem) => log.warnings.push(warning(&name, &source, problem)),
        }
    }
    Ok(Json(log))
}
