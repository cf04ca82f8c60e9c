//! The route that has an automatic certificate ordered now.

use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::certificates::CertificateStatus;
use shared::spec::route::Host;
use transport::http::server::Answer;

use super::Shared;
use super::access::Caller;

pub async fn renew(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    host: Path<Host>,
) -> Answer<Json<CertificateStatus>> {
    let who = caller.into_inner().name;
    let renewal = shared.fleet.command(move |engine, now| {
        let certificate = engine.renew_certificate(&host, now)?;
        engine.audit(&who, format!("cert renew {host}"), None, now);
        Ok(certificate)
    });
    Ok(Json(renewal.await?))
}
