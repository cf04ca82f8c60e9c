//! The routes that run a command within a replica.

use std::convert::Infallible;

use actix_web::HttpResponse;
use actix_web::web::{Bytes, Data, Json, Path, Payload};
use futures_util::stream;
use shared::base::ids::{ReplicaId, RequestId};
use shared::wire::exec::{ExecRequest, MAX_FRAME_SIZE};
use shared::wire::{Problem, ProblemCode};
use transport::http::server::Answer;
use transport::routes::content::NoContent;

use super::state::ApiState;
use crate::keeper;
use crate::layout::replica_dir;

pub async fn begin(
    state: Data<ApiState>,
    id: Path<ReplicaId>,
    Json(request): Json<ExecRequest>,
) -> Answer<HttpResponse> {
    request.check().map_err(|why| Problem::new(ProblemCode::BadRequest, why))?;
    let dir = replica_dir(&state.dir, *id);
    if !keeper::runs_in(&dir) {
        let detail = format_args!("replica {id} is not running");
        return Err(Problem::new(ProblemCode::NotFound, detail).into());
    }
    let session = state.exec.begin(request, &dir).await?;
    let frames = stream::unfold(session, async |mut session| {
        let frame = session.next_frame().await?;
        Some((Ok::<_, Infallible>(Bytes::from(frame.encode())), session))
    });
    Ok(HttpResponse::Ok().content_type("application/octet-stream").streaming(frames))
}

pub async fn input(state: Data<ApiState>, id: Path<RequestId>, body: Payload) -> Answer<NoContent> {
    let frames = transport::http::limits::whole_body(body, MAX_FRAME_SIZE).await?;
    state.exec.feed(*id, &frames).await?;
    Ok(NoContent)
}
