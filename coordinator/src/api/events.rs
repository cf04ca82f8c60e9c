//! The events, and the audit log.

use actix_web::web::{Data, Json, Query};
use shared::api::access::AuditEntry;
use shared::api::requests::WatchQuery;
use shared::api::status::Event;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{AuditQuery, GetAuditLog, ListEvents, Who};

use super::ApiState;

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(ListEvents, events), handle(GetAuditLog, audit_log)]
}

async fn events(api: Data<ApiState>, query: Query<WatchQuery>) -> Answer<Json<Vec<Event>>> {
    let after = query.after.unwrap_or_default();
    Ok(Json(
        api.fleet
            .read(move |engine, _| Ok(engine.fleet().events_after(after).cloned().collect()))
            .await?,
    ))
}

async fn audit_log(
    api: Data<ApiState>,
    Query(query): Query<AuditQuery>,
) -> Answer<Json<Vec<AuditEntry>>> {
    let newest = api.fleet.read(move |engine, _| {
        Ok(engine
            .fleet()
            .audit_log()
            .rev()
            .take(query.tail.unwrap_or(usize::MAX))
            .cloned()
            .collect())
    });
    let mut entries: Vec<_> = newest.await?;
    entries.reverse();
    Ok(Json(entries))
}
