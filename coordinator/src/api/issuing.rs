//! New certificates for administrators.

use std::time::SystemTime;

use actix_web::HttpRequest;
use actix_web::web::{Data, Json, ReqData};
use shared::base::units::{Period, Timestamp};
use shared::wire::credentials::{FIRST_ADMINISTRATOR, LONGEST_CERTIFICATE_LIFE};
use shared::wire::manual::{AdminCertificate, AdminCertificateRequest};
use shared::wire::{Problem, ProblemCode};
use transport::http::server::Answer;
use transport::pki::ca::SigningRequest;
use transport::pki::certificate::check_caller;
use transport::pki::identity::Identity;

use super::{Caller, Shared, bad_request};

pub async fn issue(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    http: HttpRequest,
    Json(request): Json<AdminCertificateRequest>,
) -> Answer<Json<AdminCertificate>> {
    let name = request.name.to_string();
    if name == FIRST_ADMINISTRATOR {
        let detail =
            format_args!("the certificate of {name} renews itself for ever; choose another name");
        return Err(bad_request(detail).into());
    }
    let life = request
        .valid_for
        .within(Period::seconds(1), LONGEST_CERTIFICATE_LIFE)
        .map_err(bad_request)?;
    let signing = SigningRequest::parse(&request.csr).map_err(bad_request)?;
    // The body may have come long after the headers.
    check_caller(&http, &shared.fleet.revocations())?;
    let who = caller.confirmed(&shared)?.name;

    let certificate = (shared.authority.sign_for(life, &Identity::Admin(name.clone()), &signing))
        .map_err(|error| Problem::new(ProblemCode::Internal, error))?;
    let expires_at = Timestamp::from(SystemTime::now()) + life;
    let noted = shared.fleet.command(move |engine, now| {
        engine.note_certificate(&name, expires_at, now)?;
        engine.audit(
            &who,
            format!("issued a certificate to {name}, until {expires_at}"),
            None,
            now,
        );
        Ok(())
    });
    noted.await?;
    Ok(Json(AdminCertificate { certificate, ca: shared.authority.pem().into(), expires_at }))
}
