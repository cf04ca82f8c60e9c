//! The route that has an automatic certificate ordered now.

use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::certificates::CertificateStatus;
use shared::spec::route::Host;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{RenewHostCertificate, Who};

use super::{ApiState, Caller};

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(RenewHostCertificate, renew)]
}

async fn renew(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    host: Path<Host>,
) -> Answer<Json<CertificateStatus>> {
    Ok(Json(api.fleet.renew_host_certificate(host.into_inner(), caller.into_inner().name).await?))
}
