//! The routes that run a command within a replica.

use std::convert::Infallible;

use actix_web::web::{Bytes, Data, Json, Path, Payload};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::stream;
use shared::base::ids::{ReplicaId, RequestId};
use shared::wire::exec::{ExecRequest, MAX_FRAME_SIZE};
use shared::wire::{Problem, ProblemCode};
use transport::http::server::Answer;
use transport::pki::certificate::Certified;
use transport::routes::content::NoContent;

use super::state::ApiState;
use crate::keeper;
use crate::layout::replica_dir;

pub async fn begin(
    state: Data<ApiState>,
    http: HttpRequest,
    id: Path<ReplicaId>,
    Json(request): Json<ExecRequest>,
) -> Answer<HttpResponse> {
    // The body may have come long after the headers.
    state.trust.check_caller(&http)?;
    request.check().map_err(|why| Problem::new(ProblemCode::BadRequest, why))?;
    let dir = replica_dir(&state.dir, *id);
    if !keeper::runs_in(&dir) {
        let detail = format_args!("replica {id} is not running");
        return Err(Problem::new(ProblemCode::NotFound, detail).into());
    }
    let session = state.exec.begin(request, &dir).await?;
    let caller = http.conn_data::<Certified>().cloned();
    let frames = stream::unfold((session, state, caller), async |mut all| {
        let (session, state, caller) = &mut all;
        let frame = session.next_frame().await?;
        caller.as_ref().filter(|caller| state.trust.takes_ca_of(caller))?;
        Some((Ok::<_, Infallible>(Bytes::from(frame.encode())), all))
    });
    Ok(HttpResponse::Ok().content_type("application/octet-stream").streaming(frames))
}

pub async fn input(state: Data<ApiState>, id: Path<RequestId>, body: Payload) -> Answer<NoContent> {
    let frames = transport::http::limits::whole_body(body, MAX_FRAME_SIZE).await?;
    state.exec.feed(*id, &frames).await?;
    Ok(NoContent)
}
