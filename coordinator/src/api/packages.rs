//! Reads a package that has been uploaded, for a plan to upgrade.

use actix_web::web::{self, Data, Json, Path};
use shared::base::digest::Digest;
use shared::base::units::Size;
use shared::spec::service::Artifact;
use shared::wire::package::Package;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{InspectPackage, Who};

use super::{ApiState, bad_request, internal};

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(InspectPackage, inspect)]
}

async fn inspect(api: Data<ApiState>, digest: Path<Digest>) -> Answer<Json<Option<Package>>> {
    if !api.blobs.touch(*digest) {
        return Ok(Json(None));
    }
    let (digest, file) = (*digest, api.blobs.path(*digest));
    let size = Size(std::fs::metadata(&file).map_err(internal)?.len());
    let build = web::block(move || files::package::inspect(&file)).await.map_err(internal)?;
    let build = build.map_err(bad_request)?;
    Ok(Json(Some(Package { build, artifact: Artifact { digest, size } })))
}
