//! Renewing certificates, and listing and revoking those of administrators.

use actix_web::web::{Data, Json, Path, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use shared::wire::credentials::{Administrator, FIRST_ADMINISTRATOR, RenewalRequest, Renewed};
use shared::wire::{Problem, ProblemCode};
use transport::http::server::Answer;
use transport::pki::ca::SigningRequest;
use transport::pki::certificate::check_caller;
use transport::pki::identity::Identity;

use super::{Caller, Shared};

fn forbidden(detail: &str) -> Problem {
    Problem::new(ProblemCode::Forbidden, detail)
}

fn signing_request(request: &RenewalRequest) -> Result<SigningRequest, Problem> {
    SigningRequest::parse(&request.csr).map_err(|why| Problem::new(ProblemCode::BadRequest, why))
}

fn renewed(certificate: anyhow::Result<String>) -> Answer<Json<Renewed>> {
    let certificate = certificate.map_err(|error| Problem::new(ProblemCode::Internal, error))?;
    Ok(Json(Renewed { certificate }))
}

/// Nothing is stored, so it works on a full disk and while the fleet is on hold.
pub async fn of_node(
    shared: Data<Shared>,
    request: HttpRequest,
    Json(renewal): Json<RenewalRequest>,
) -> Answer<Json<Renewed>> {
    let id = super::calling_node(&request)?;
    let signing = signing_request(&renewal)?;
    let node = shared.fleet.read(move |engine, _| engine.fleet().member(id).cloned()).await?;
    if node.key != signing.key_digest() {
        return Err(forbidden("this is not the key that the node joined with").into());
    }
    renewed(shared.authority.sign(&Identity::Node(id), Some(node.host.address.ip()), &signing))
}

/// Others are issued for a time that someone has chosen, and so end then.
pub async fn of_administrator(
    shared: Data<Shared>,
    request: HttpRequest,
    Json(renewal): Json<RenewalRequest>,
) -> Answer<Json<Renewed>> {
    let first = Identity::Admin(FIRST_ADMINISTRATOR.into());
    if request.conn_data() != Some(&first) {
        return Err(forbidden("only the certificate from the coordinator's folder renews").into());
    }
    let certificate = shared.authority.sign(&first, None, &signing_request(&renewal)?);
    // Asked of the actor after signing: a revocation either shows here, or covers the new one too.
    let revocations = shared.fleet.read(|engine, _| Ok(engine.fleet().revocations())).await?;
    check_caller(&request, &revocations)?;
    renewed(certificate)
}

pub async fn list(shared: Data<Shared>) -> Answer<Json<Vec<Administrator>>> {
    Ok(Json(shared.fleet.read(|engine, _| Ok(engine.fleet().administrators())).await?))
}

pub async fn revoke(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<String>,
) -> Answer<HttpResponse> {
    let who = caller.into_inner().name;
    shared.fleet.command(move |engine, now| engine.revoke_certificates(&name, &who, now)).await?;
    shared.client_files.refresh(&shared.fleet.revocations()).map_err(|error| {
        let detail = error.context("they are revoked, but new client files cannot be written");
        Problem::new(ProblemCode::Storage, detail)
    })?;
    Ok(HttpResponse::NoContent().finish())
}
