//! The routes that copy a volume from one node to another, or to a repository.

use actix_web::web::{Data, Json, Payload, Query};
use actix_web::{HttpRequest, HttpResponse};
use shared::base::ids::NodeId;
use shared::wire::backup::{BackedUp, BackupOrder};
use shared::wire::copy::{
    Copied, CopyOrder, InstantRequest, Offer, OfferedInstant, PassRequest, ReadQuery,
};
use tokio_util::io::ReaderStream;
use transport::http::server::{Answer, denial};
use transport::pki::identity::Identity;

use super::state::ApiState;
use crate::transfer::{backup, source, target};

pub async fn copy(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(order): Json<CopyOrder>,
) -> Answer<Json<Copied>> {
    // The body may have come long after the headers.
    state.trust.check_caller(&request)?;
    Ok(Json(target::copy(&state.dir, state.wanted.clone(), order).await?))
}

fn reader_of(request: &HttpRequest) -> Answer<NodeId> {
    match request.conn_data() {
        Some(&Identity::Node(reader)) => Ok(reader),
        other => Err(denial(other).into()),
    }
}

pub async fn back_up(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(order): Json<BackupOrder>,
) -> Answer<Json<BackedUp>> {
    state.trust.check_caller(&request)?;
    Ok(Json(backup::run(&state.dir, state.wanted.clone(), &state.exec, order).await?))
}

pub async fn begin_pass(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(pass): Json<PassRequest>,
) -> Answer<Json<Offer>> {
    Ok(Json(
        source::begin_pass(state.dir.clone(), state.wanted.clone(), reader_of(&request)?, pass)
            .await?,
    ))
}

pub async fn take_instant(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(asked): Json<InstantRequest>,
) -> Answer<Json<OfferedInstant>> {
    Ok(Json(
        source::take_instant(state.dir.clone(), state.wanted.clone(), reader_of(&request)?, asked)
            .await?,
    ))
}

pub async fn read(
    state: Data<ApiState>,
    request: HttpRequest,
    Query(query): Query<ReadQuery>,
    body: Payload,
) -> Answer<HttpResponse> {
    let reader = reader_of(&request)?;
    let output = source::send(state.dir.clone(), state.wanted.clone(), reader, query, body).await?;
    Ok(HttpResponse::Ok()
        .content_type("application/octet-stream")
        .streaming(ReaderStream::with_capacity(output, 256 << 10)))
}
