//! Reads a package that has been uploaded, for a plan to upgrade.

use actix_web::web::{self, Data, Json, Path};
use shared::api::access::Role;
use shared::api::plan::{Intent, Plan};
use shared::base::digest::Digest;
use shared::base::units::Size;
use shared::spec::service::Artifact;
use shared::wire::Problem;
use shared::wire::package::{MAX_PACKAGES, Package};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{InspectPackage, Who};

use super::{ApiState, bad_request, internal};

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(InspectPackage, inspect)]
}

async fn inspect(api: Data<ApiState>, digest: Path<Digest>) -> Answer<Json<Option<Package>>> {
    Ok(Json(read(&api, *digest).await?))
}

async fn read(api: &ApiState, digest: Digest) -> Result<Option<Package>, Problem> {
    if !api.blobs.touch(digest) {
        return Ok(None);
    }
    let file = api.blobs.path(digest);
    let size = Size(std::fs::metadata(&file).map_err(internal)?.len());
    let build = web::block(move || files::package::inspect(&file)).await.map_err(internal)?;
    Ok(Some(Package { build: build.map_err(bad_request)?, artifact: Artifact { digest, size } }))
}

/// Refuses a plan whose packages are not what it says of them.
pub async fn confirm(api: &ApiState, role: &Role, plan: &Plan) -> Result<(), Problem> {
    // Any other role is refused the plan itself.
    let (Intent::Upgrade { packages }, Role::Admin) = (&plan.intent, role) else { return Ok(()) };
    for claimed in packages.iter().take(MAX_PACKAGES) {
        let digest = claimed.artifact.digest;
        if read(api, digest).await?.as_ref() != Some(claimed) {
            return Err(bad_request(format_args!(
                "the package {digest} is not what the plan says"
            )));
        }
    }
    Ok(())
}
