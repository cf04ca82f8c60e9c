//! A service's output, gathered from the agents of its replicas and runs.

mod follow;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use actix_web::web::{Data, Json, Path, Query, ReqData};
use follow::follow;
use futures_util::{StreamExt, stream};
use planner::authority::may_read;
use planner::views::sources::LogSource;
use shared::api::access::Role;
use shared::base::ids::{NodeId, ServiceName, Slot};
use shared::base::units::Timestamp;
use shared::wire::Problem;
use shared::wire::logs::{
    KeptLog, KeptLogs, LogLine, LogQuery, ReplicaLog, ReplicaLogQuery, ServiceLog, ServiceLogLine,
    line_count, source_name,
};
use state::records::Node;
use transport::client::Client;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::agent as agent_routes;
use transport::routes::coordinator::{FollowServiceLogs, GetServiceLogs, Who};

use super::{ApiState, Caller};

const CALLS_AT_ONCE: usize = 16;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(GetServiceLogs, of_service), handle(FollowServiceLogs, follow)]
}

async fn fetch(
    agent: &Client,
    source: &LogSource,
    query: ReplicaLogQuery,
) -> Result<ReplicaLog, Problem> {
    agent
        .execute(agent_routes::GetReplicaLogs::request(&source.id, &query).timeout(CALL_TIMEOUT))
        .await
}

fn attributed(lines: Vec<LogLine>, source: &LogSource) -> impl Iterator<Item = ServiceLogLine> {
    let LogSource { id, slot, node, .. } = source;
    lines.into_iter().map(|line| ServiceLogLine {
        replica: *id,
        slot: *slot,
        node: node.name.clone(),
        line,
    })
}

fn warning(service: &ServiceName, source: &LogSource, why: impl std::fmt::Display) -> String {
    format!("{} on {}: {why}", source_name(service, source.slot, source.id), source.node.name)
}

/// Keeps the last lines of all, and notes whether earlier ones that were asked for are missing.
fn merge(
    log: &mut ServiceLog,
    query: LogQuery,
    lines: impl Iterator<Item = ServiceLogLine>,
    kept_since: Option<Timestamp>,
) {
    log.lines.extend(lines);
    log.lines.sort_by_key(|line| line.line.at);
    log.lines.drain(..log.lines.len().saturating_sub(line_count(query.tail)));
    log.kept_since =
        log.kept_since.max(kept_since.filter(|at| query.since.is_some_and(|since| since < *at)));
}

/// Returns the nodes that it has warned of.
async fn add_listed(
    api: &ApiState,
    name: &ServiceName,
    query: LogQuery,
    sources: Vec<LogSource>,
    log: &mut ServiceLog,
) -> Result<BTreeSet<NodeId>, Problem> {
    let mut warned_of = BTreeSet::new();
    let mut agents = BTreeMap::<NodeId, Client>::new();
    for LogSource { node, .. } in &sources {
        if let std::collections::btree_map::Entry::Vacant(entry) = agents.entry(node.id) {
            entry.insert(api.agent(node)?);
        }
    }
    let last = ReplicaLogQuery { tail: query.tail, since: query.since, after: None };
    let ask =
        async |source: LogSource| (fetch(&agents[&source.node.id], &source, last).await, source);
    let mut answers = stream::iter(sources).map(ask).buffered(CALLS_AT_ONCE);
    while let Some((answer, source)) = answers.next().await {
        log.positions.insert(source.id, answer.as_ref().ok().map(|answer| answer.position));
        match answer {
            Ok(ReplicaLog { lines, kept_since, .. }) => {
                merge(log, query, attributed(lines, &source), kept_since)
            }
            Err(_) if source.has_ended && source.slot != Slot(0) => {}
            Err(problem) => {
                warned_of.insert(source.node.id);
                log.warnings.push(warning(name, &source, problem));
            }
        }
    }
    Ok(warned_of)
}

async fn add_gone(
    api: &ApiState,
    name: &ServiceName,
    query: LogQuery,
    nodes: Vec<Arc<Node>>,
    warned_of: &BTreeSet<NodeId>,
    log: &mut ServiceLog,
) {
    let fetch = async |node: &Node| -> Result<KeptLogs, Problem> {
        let agent = api.agent(node)?;
        agent.execute(agent_routes::GetKeptLogs::request(name, &query).timeout(CALL_TIMEOUT)).await
    };
    let mut answers =
        stream::iter(nodes).map(async |node| (fetch(&node).await, node)).buffered(CALLS_AT_ONCE);
    while let Some((answer, node)) = answers.next().await {
        match answer {
            Ok(KeptLogs { mut logs, kept_since }) => {
                logs.retain(|it| !log.positions.contains_key(&it.replica));
                let lines = logs.into_iter().flat_map(|KeptLog { replica, slot, lines }| {
                    let node = &node.name;
                    lines.into_iter().map(move |line| ServiceLogLine {
                        replica,
                        slot,
                        node: node.clone(),
                        line,
                    })
                });
                merge(log, query, lines, Some(kept_since));
            }
            Err(_) if warned_of.contains(&node.id) => {}
            Err(problem) => {
                log.warnings.push(format!("earlier replicas on {}: {problem}", node.name))
            }
        }
    }
}

async fn stored_name(
    api: &ApiState,
    typed: ServiceName,
    role: Role,
) -> Result<ServiceName, Problem> {
    api.fleet
        .read(move |engine, _| planner::authority::find_service(&role, engine.fleet(), &typed))
        .await
}

async fn of_service(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
    Query(query): Query<LogQuery>,
) -> Answer<Json<ServiceLog>> {
    let role = caller.into_inner().role;
    let name = stored_name(&api, name.into_inner(), role.clone()).await?;
    let service = name.clone();
    let listing = api.fleet.read(move |engine, _| {
        may_read(&role, engine.fleet(), &service)?;
        let view = engine.view();
        Ok((
            view.check_log_query(&service, query),
            view.log_sources(&service, query),
            view.nodes_with_logs(),
            planner::authority::name_in_kept_logs(&role, engine.fleet(), &service),
        ))
    });
    let ((is_known, sources, nodes, in_kept_logs), mut log) =
        (listing.await?, ServiceLog::default());
    let warned_of = add_listed(&api, &name, query, sources, &mut log).await?;
    if let Some(name) = in_kept_logs.filter(|_| query.run.is_none()) {
        add_gone(&api, &name, query, nodes, &warned_of, &mut log).await;
    }
    // A first deploy that was rolled back leaves nothing but its output.
    if log.lines.is_empty() {
        is_known?;
    }
    Ok(Json(log))
}
