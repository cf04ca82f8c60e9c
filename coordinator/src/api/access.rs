//! Who a caller is, which routes its role opens, and the routes for tokens and the audit log.

use std::time::SystemTime;

use actix_web::http::header::AUTHORIZATION;
use actix_web::web::{Data, Json, Path, Query, ReqData};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use schemars::JsonSchema;
use serde::Deserialize;
use shared::api::access::{Access, AccessRequest, AuditEntry, Role};
use shared::api::requests::IssuedToken;
use shared::base::digest::Digest;
use shared::base::ids::TokenName;
use shared::wire::{Problem, ProblemCode};
use state::records::AccessToken;
use transport::http::server::{Answer, denial};
use transport::pki::identity::Identity;
use transport::pki::token::{Purpose, Token};

use super::Shared;
use super::joining::validity;
use super::routes::Who;
use crate::fleet_handle::FleetHandle;

#[derive(Clone)]
pub struct Caller {
    /// As the audit log has it.
    pub name: String,
    pub role: Role,
    /// The digest of its token's secret.
    secret: Option<Digest>,
    certificate: Option<transport::pki::certificate::Certified>,
}

impl Caller {
    fn with_secret(secret: Option<Digest>, fleet: &FleetHandle) -> Result<Self, Problem> {
        let access = secret
            .and_then(|secret| fleet.access(secret))
            .filter(|access| access.expires_at > SystemTime::now().into());
        let Access { name, role, .. } = access.ok_or_else(|| {
            Problem::new(ProblemCode::Unauthenticated, "the token is unknown, expired or revoked")
        })?;
        Ok(Self { name: format!("token {name}"), role, secret, certificate: None })
    }

    /// Once the body has come, which may be long after the headers.
    pub fn confirmed(&self, shared: &Shared) -> Result<Self, Problem> {
        self.certificate.iter().try_for_each(|it| it.check(&shared.fleet.revocations()))?;
        if self.secret.is_some() {
            Self::with_secret(self.secret, &shared.fleet)
        } else {
            Ok(self.clone())
        }
    }
}

fn bearer(request: &HttpRequest, fleet: &FleetHandle) -> Result<Caller, Problem> {
    let header = request.headers().get(AUTHORIZATION).ok_or_else(|| denial(None))?;
    let text = header
        .to_str()
        .ok()
        .and_then(|text| text.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = text.and_then(|(_, token)| Token::parse(Purpose::Access, token).ok());
    Caller::with_secret(token.map(|token| Digest::of(token.secret)), fleet)
}

/// Before any of the body is read, and with no call to the Fleet actor.
pub fn admit(request: &HttpRequest, who: Who, shared: &Shared) -> Result<(), Problem> {
    transport::pki::certificate::check_caller(request, &shared.fleet.revocations())?;
    let caller = match (request.conn_data(), who) {
        (_, Who::Anyone) => return Ok(()),
        (None, Who::Applicant) | (Some(Identity::Node(_)), Who::Node) => return Ok(()),
        (None, _) => bearer(request, &shared.fleet)?,
        (Some(admin @ Identity::Admin(_)), _) => Caller {
            name: admin.to_string(),
            role: Role::Admin,
            secret: None,
            certificate: request.conn_data().cloned(),
        },
        (other, _) => return Err(denial(other)),
    };
    if !who.includes(&caller.role) {
        return Err(Problem::new(
            ProblemCode::Forbidden,
            format_args!("{} ({}) may not do this", caller.name, caller.role),
        ));
    }
    request.extensions_mut().insert(caller);
    Ok(())
}

pub async fn create(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Json(request): Json<AccessRequest>,
) -> Answer<Json<IssuedToken>> {
    let (valid_for, token) = (
        validity(request.valid_for)?,
        Token::generate(Purpose::Access, shared.authority.fingerprint()),
    );
    let (secret, created_by) = (Digest::of(&token.secret), caller.confirmed(&shared)?.name);
    let stored = shared.fleet.command(move |engine, now| {
        let expires_at = now.wall + valid_for;
        let access = Access { name: request.name, role: request.role, created_by, expires_at };
        engine.add_access_token(AccessToken { secret, access }, now).map(|()| expires_at)
    });
    Ok(Json(IssuedToken { expires_at: stored.await?, token: token.to_string() }))
}

pub async fn list(shared: Data<Shared>) -> Answer<Json<Vec<Access>>> {
    Ok(Json(
        shared
            .fleet
            .read(|engine, _| {
                Ok(engine.fleet().access_tokens().map(|token| token.access.clone()).collect())
            })
            .await?,
    ))
}

pub async fn revoke(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<TokenName>,
) -> Answer<HttpResponse> {
    let who = caller.into_inner().name;
    shared.fleet.command(move |engine, now| engine.revoke_access_token(&name, &who, now)).await?;
    Ok(HttpResponse::NoContent().finish())
}

#[derive(Deserialize, JsonSchema)]
pub struct AuditQuery {
    tail: Option<usize>,
}

pub async fn audit_log(
    shared: Data<Shared>,
    Query(query): Query<AuditQuery>,
) -> Answer<Json<Vec<AuditEntry>>> {
    let newest = shared.fleet.read(move |engine, _| {
        Ok(engine
            .fleet()
            .audit_log()
            .rev()
            .take(query.tail.unwrap_or(usize::MAX))
            .cloned()
            .collect())
    });
    let mut entries: Vec<_> = newest.await?;
    entries.reverse();
    Ok(Json(entries))
}
