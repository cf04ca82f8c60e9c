//! A service's output, gathered from the agents of its replicas.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix_web::web::{Data, Json, Path, Query};
use futures_util::{StreamExt, stream};
use planner::fleet::{Node, Phase, Replica};
use reqwest::Method;
use shared::ids::ServiceName;
use shared::wire::api::{ServiceLog, ServiceLogLine};
use shared::wire::replica::{LogQuery, ReplicaLog};
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::identity::Identity;
use transport::server::Answer;

use super::Shared;

const CALLS_AT_ONCE: usize = 16;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn of_service(
    shared: Data<Shared>,
    name: Path<ServiceName>,
    Query(query): Query<LogQuery>,
) -> Answer<Json<ServiceLog>> {
    let name = name.into_inner();
    let replicas = shared.fleet.read(move |engine, _| {
        let fleet = engine.fleet();
        fleet.existing_service(&name)?;
        let chosen =
            |r: &&Replica| r.phase != Phase::Gone && query.slot.is_none_or(|slot| slot == r.slot);
        let located =
            |replica: &Replica| Some((replica.clone(), fleet.node(replica.node)?.clone()));
        let replicas: Vec<_> =
            fleet.replicas_of(&name).filter(chosen).filter_map(located).collect();
        match query.slot {
            Some(slot) if replicas.is_empty() => {
                Err(Problem::new(ProblemCode::NotFound, format_args!("{name} has no slot {slot}")))
            }
            _ => Ok(replicas),
        }
    });
    let replicas: Vec<(Replica, Arc<Node>)> = replicas.await?;
    let mut agents = BTreeMap::new();
    for (_, node) in &replicas {
        if let std::collections::btree_map::Entry::Vacant(entry) = agents.entry(node.id) {
            let agent = Client::new(
                node.host.address,
                &Identity::Node(node.id),
                &shared.credential.current(),
            );
            entry.insert(agent.map_err(|error| Problem::new(ProblemCode::Internal, error))?);
        }
    }
    let fetch = async |(replica, node): (Replica, Arc<Node>)| {
        let agent = &agents[&node.id];
        let request = agent.request(Method::GET, &format!("/v1/replicas/{}/logs", replica.id));
        let log = agent.call::<ReplicaLog>(request.query(&query).timeout(CALL_TIMEOUT)).await;
        (replica, node, log)
    };
    let mut answers = stream::iter(replicas).map(fetch).buffered(CALLS_AT_ONCE);
    let mut log = ServiceLog { lines: Vec::new(), warnings: Vec::new() };
    while let Some((Replica { id, service, slot, .. }, node, answer)) = answers.next().await {
        match answer {
            Ok(ReplicaLog { lines }) => {
                let line =
                    |line| ServiceLogLine { replica: id, slot, node: node.name.clone(), line };
                log.lines.extend(lines.into_iter().map(line));
                log.lines.sort_by_key(|line| line.line.at);
                log.lines.drain(..log.lines.len().saturating_sub(query.line_count()));
            }
            Err(problem) => {
                log.warnings.push(format!("{service}/{slot} on {}: {problem}", node.name))
            }
        }
    }
    Ok(Json(log))
}
