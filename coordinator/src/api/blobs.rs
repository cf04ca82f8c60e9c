//! Uploads of artifacts.

use actix_web::HttpResponse;
use actix_web::web::{Data, Path, Payload};
use shared::base::digest::Digest;
use shared::base::units::Size;
use transport::http::server::Answer;

use super::Shared;

/// What artifacts must leave free on the disk.
pub const RESERVE: Size = Size(64 << 20);

pub async fn has_blob(shared: Data<Shared>, digest: Path<Digest>) -> HttpResponse {
    shared.blobs.answer_whether_held(*digest)
}

pub async fn put_blob(
    shared: Data<Shared>,
    digest: Path<Digest>,
    body: Payload,
) -> Answer<HttpResponse> {
    // Without room for its store, the coordinator could not even revoke the uploader's token.
    shared.blobs.receive(*digest, body, RESERVE).await?;
    // Now, while the caller allows time for its size. Only a submission insists on it.
    let _ = shared.artifacts.spread(*digest).await;
    Ok(HttpResponse::NoContent().finish())
}
