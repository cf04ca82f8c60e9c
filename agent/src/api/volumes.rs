//! The routes that copy a volume from one node to another.

use actix_web::web::{Data, Json, Payload, Query};
use actix_web::{HttpRequest, HttpResponse};
use shared::base::ids::NodeId;
use shared::wire::workload::{Copied, CopyOrder, ReadQuery, Stamp, StampsQuery};
use tokio_util::io::ReaderStream;
use transport::http::server::{Answer, denial};
use transport::pki::identity::Identity;

use super::state::ApiState;
use crate::transfer::{source, target};

pub async fn copy(state: Data<ApiState>, Json(order): Json<CopyOrder>) -> Answer<Json<Copied>> {
    Ok(Json(target::copy(&state.dir, state.wanted.clone(), order).await?))
}

fn reader_of(request: &HttpRequest) -> Answer<NodeId> {
    match request.conn_data() {
        Some(&Identity::Node(reader)) => Ok(reader),
        other => Err(denial(other).into()),
    }
}

pub async fn stamps(
    state: Data<ApiState>,
    request: HttpRequest,
    Query(query): Query<StampsQuery>,
) -> Answer<Json<Option<Vec<Stamp>>>> {
    Ok(Json(source::stamps(&state.dir, state.wanted.clone(), reader_of(&request)?, query).await?))
}

pub async fn read(
    state: Data<ApiState>,
    request: HttpRequest,
    Query(query): Query<ReadQuery>,
    body: Payload,
) -> Answer<HttpResponse> {
    let reader = reader_of(&request)?;
    let output = source::send(&state.dir, state.wanted.clone(), reader, query, body).await?;
    Ok(HttpResponse::Ok()
        .content_type("application/octet-stream")
        .streaming(ReaderStream::with_capacity(output, 256 << 10)))
}
