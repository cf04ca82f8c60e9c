//! How the administrator who approves a rotation comes along to the new CA.

use std::time::SystemTime;

use actix_web::HttpRequest;
use actix_web::web::{Data, Json, ReqData};
use planner::operations::rotation::check_approver;
use shared::wire::credentials::{FIRST_ADMINISTRATOR, RenewalRequest, Renewed};
use shared::wire::{Problem, ProblemCode};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::pki::ca::{Authority, SigningRequest};
use transport::pki::certificate::Certified;
use transport::pki::identity::Identity;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{CarryOver, ConfirmCarryOver, GetCa, Who};

use super::{ApiState, Caller, bad_request, internal};

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(GetCa, cas), handle(CarryOver, issue), handle(ConfirmCarryOver, confirm)]
}

async fn cas(api: Data<ApiState>) -> Json<String> {
    Json(api.keys.authority().pem().into())
}

fn conflict(detail: &str) -> Problem {
    Problem::new(ProblemCode::Conflict, detail)
}

fn certificate_of(request: &HttpRequest) -> Result<(&Certified, &str), Problem> {
    match request.conn_data() {
        Some(it @ Certified { identity: Identity::Admin(name), .. }) => Ok((it, name)),
        _ => Err(conflict("only a certificate can be taken through a rotation")),
    }
}

async fn new_ca_for(api: &ApiState, caller: &Caller) -> Result<std::sync::Arc<Authority>, Problem> {
    let who = caller.confirmed(api)?.name;
    let (_, ca) = api.fleet.read(move |engine, _| check_approver(engine.fleet(), &who)).await?;
    api.keys.authority_named(ca).ok_or_else(|| internal("the coordinator lacks the new CA"))
}

/// It lasts no longer than the one that it replaces, unless that renews itself.
async fn issue(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    request: HttpRequest,
    Json(renewal): Json<RenewalRequest>,
) -> Answer<Json<Renewed>> {
    let (old, name) = certificate_of(&request)?;
    let signing = SigningRequest::parse(&renewal.csr).map_err(bad_request)?;
    let authority = new_ca_for(&api, &caller).await?;
    let life = match name {
        FIRST_ADMINISTRATOR => authority.life(),
        _ => old.expires_at.duration_since(SystemTime::now()).unwrap_or_default().into(),
    };
    let certificate = authority.sign_for(life, &old.identity, &signing).map_err(internal)?;
    api.audit(&caller, "took a certificate of the new CA".into()).await?;
    // After signing: a revocation either shows here, or covers the new one too.
    caller.confirmed(&api)?;
    Ok(Json(Renewed { certificate, ca: Some(authority.pem().into()) }))
}

async fn confirm(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    request: HttpRequest,
) -> Answer<NoContent> {
    let (certified, name) = certificate_of(&request)?;
    if !new_ca_for(&api, &caller).await?.has_issued(certified) {
        return Err(conflict("this certificate is from the old CA").into());
    }
    api.fleet.carry_over(caller.into_inner().name, name.into()).await?;
    Ok(NoContent)
}
