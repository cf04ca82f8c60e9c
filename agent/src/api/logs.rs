//! The routes that read a replica's log, while it runs and for a time afterwards.

use actix_web::web::{self, Data, Json, Path, Query};
use shared::base::ids::{ReplicaId, ServiceName};
use shared::wire::logs::{KeptLogs, LogQuery, ReplicaLog, ReplicaLogQuery, line_count};
use shared::wire::{Problem, ProblemCode};
use transport::http::server::Answer;

use super::state::ApiState;
use crate::keeper::log::Reader;
use crate::layout::replica_dir;
use crate::storage::log_archive;

pub async fn of_replica(
    state: Data<ApiState>,
    id: Path<ReplicaId>,
    Query(query): Query<ReplicaLogQuery>,
) -> Answer<Json<ReplicaLog>> {
    let id = *id;
    let is_listed = state.reporter.watch().borrow().workloads.replica(id).is_some();
    let (live, archived) = (replica_dir(&state.dir, id), log_archive::folder(&state.dir, id));
    let read = move || {
        // In this order, since a log is archived before its replica's folder is removed.
        let (is_known, reader) = (is_listed || live.exists(), Reader::open(&live));
        let is_closed = archived.exists();
        let reader = if is_closed { Reader::open(&archived) } else { reader };
        let mut log = match query.after {
            Some(position) => reader.after(position),
            None => reader.last(line_count(query.tail)),
        };
        log.lines.retain(|line| query.since.is_none_or(|since| line.at >= since));
        (is_known || is_closed).then_some(ReplicaLog { is_closed, ..log })
    };
    let log = web::block(read).await.map_err(|why| Problem::new(ProblemCode::Internal, why))?;
    let unknown = || Problem::new(ProblemCode::NotFound, "the node does not have its log");
    Ok(Json(log.ok_or_else(unknown)?))
}

pub async fn of_gone_replicas(
    state: Data<ApiState>,
    name: Path<ServiceName>,
    Query(query): Query<LogQuery>,
) -> Answer<Json<KeptLogs>> {
    let dir = state.dir.clone();
    let logs = web::block(move || log_archive::read(&dir, &name, query)).await;
    Ok(Json(logs.map_err(|why| Problem::new(ProblemCode::Internal, why))?))
}
