//! Issuing, renewing, listing and revoking administrators' certificates.

use std::time::SystemTime;

use actix_web::HttpRequest;
use actix_web::web::{Data, Json, Path, ReqData};
use anyhow::Context;
use shared::base::units::{Period, Timestamp};
use shared::wire::credentials::{
    Administrator, FIRST_ADMINISTRATOR, LONGEST_CERTIFICATE_LIFE, RenewalRequest, Renewed,
};
use shared::wire::manual::{AdminCertificate, AdminCertificateRequest};
use shared::wire::{Problem, ProblemCode};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::pki::ca::SigningRequest;
use transport::pki::identity::Identity;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{
    IssueAdministrator, ListAdministrators, RenewAdministrator, RevokeAdministrator, Who,
};

use super::{ApiState, Caller, bad_request, internal};

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(ListAdministrators, list),
        handle(IssueAdministrator, issue),
        handle(RenewAdministrator, renew),
        handle(RevokeAdministrator, revoke),
    ]
}

async fn issue(
    api: Data<ApiState>,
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
    api.credential.check_caller(&http, &api.fleet.revocations())?;
    let who = caller.confirmed_as_maker(&api)?;

    let authority = api.keys.authority();
    let certificate =
        (authority.sign_for(life, &Identity::Admin(name.clone()), &signing)).map_err(internal)?;
    let expires_at = Timestamp::from(SystemTime::now()) + life;
    api.fleet.note_administrator(name, expires_at, who).await?;
    Ok(Json(AdminCertificate { certificate, ca: authority.pem().into(), expires_at }))
}

/// Others are issued for a time that someone has chosen, and so end then.
async fn renew(
    api: Data<ApiState>,
    request: HttpRequest,
    Json(renewal): Json<RenewalRequest>,
) -> Answer<Json<Renewed>> {
    let first = Identity::Admin(FIRST_ADMINISTRATOR.into());
    if request.conn_data() != Some(&first) {
        let detail = "only the certificate from the coordinator's folder renews";
        return Err(Problem::new(ProblemCode::Forbidden, detail).into());
    }
    let signing = SigningRequest::parse(&renewal.csr).map_err(bad_request)?;
    // Under the CA that it has, so that no renewal takes a certificate through a rotation.
    let issuer = request.conn_data().and_then(|it| api.keys.issuer_of(it));
    let certificate =
        issuer.context("its CA was replaced").and_then(|it| it.sign(&first, None, &signing));
    // Asked of the actor after signing: a revocation either shows here, or covers the new one too.
    let revocations = api.fleet.read(|engine, _| Ok(engine.fleet().revocations())).await?;
    api.credential.check_caller(&request, &revocations)?;
    Ok(Json(Renewed { certificate: certificate.map_err(internal)?, ca: None }))
}

async fn list(api: Data<ApiState>) -> Answer<Json<Vec<Administrator>>> {
    Ok(Json(api.fleet.read(|engine, _| Ok(engine.fleet().administrators())).await?))
}

async fn revoke(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<String>,
) -> Answer<NoContent> {
    let who = caller.into_inner().name;
    api.fleet.revoke_administrator(name.into_inner(), who).await?;
    api.client_files.refresh(&api.fleet.revocations()).map_err(|error| {
        let detail = error.context("they are revoked, but new client files cannot be written");
        Problem::new(ProblemCode::Storage, detail)
    })?;
    Ok(NoContent)
}
