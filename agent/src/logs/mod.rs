//! The routes that read a replica's log, while it runs and for a time afterwards.

pub mod archive;
pub mod reader;

use actix_web::web::{self, Data, Json, Path, Query};
use reader::Reader;
use shared::base::ids::{ReplicaId, ServiceName};
use shared::wire::logs::{KeptLogs, LogQuery, ReplicaLog, ReplicaLogQuery, line_count};
use shared::wire::{Problem, ProblemCode};
use transport::http::server::Answer;

use crate::api::Shared;
use crate::replicas::replica_dir;

pub async fn of_replica(
    shared: Data<Shared>,
    id: Path<ReplicaId>,
    Query(query): Query<ReplicaLogQuery>,
) -> Answer<Json<ReplicaLog>> {
    let id = *id;
    let is_listed = shared.reporter.watch().borrow().workloads.replica(id).is_some();
    let (live, archived) = (replica_dir(&shared.dir, id), archive::folder(&shared.dir, id));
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
    shared: Data<Shared>,
    name: Path<ServiceName>,
    Query(query): Query<LogQuery>,
) -> Answer<Json<KeptLogs>> {
    let dir = shared.dir.clone();
    let logs = web::block(move || archive::read(&dir, &name, query)).await;
    Ok(Json(logs.map_err(|why| Problem::new(ProblemCode::Internal, why))?))
}
