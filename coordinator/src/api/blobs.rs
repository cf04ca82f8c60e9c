//! Uploads of artifacts.

use actix_web::web::{Data, Path, Payload};
use shared::base::digest::Digest;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::content::{Exists, NoContent};
use transport::routes::coordinator::{HasBlob, PutBlob, Who};

use super::ApiState;
use crate::artifacts::RESERVE;

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(HasBlob, has_blob), handle(PutBlob, put_blob)]
}

async fn has_blob(api: Data<ApiState>, digest: Path<Digest>) -> Exists {
    Exists(api.blobs.touch(*digest))
}

async fn put_blob(api: Data<ApiState>, digest: Path<Digest>, body: Payload) -> Answer<NoContent> {
    // Without room for its store, the coordinator could not even revoke the uploader's token.
    api.blobs.receive(*digest, body, RESERVE).await?;
    // Now, while the caller allows time for its size. Only a submission insists on it.
    let _ = api.artifacts.spread(*digest).await;
    Ok(NoContent)
}
