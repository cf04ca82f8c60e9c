//! Who a caller is, and which routes its role opens.

use std::time::SystemTime;

use actix_web::http::header::AUTHORIZATION;
use actix_web::{HttpMessage, HttpRequest};
use shared::api::access::{Access, Role};
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::wire::{Problem, ProblemCode};
use transport::http::server::denial;
use transport::pki::identity::Identity;
use transport::pki::token::{Purpose, Token};
use transport::routes::coordinator::Who;

use super::ApiState;
use crate::actors::FleetHandle;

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

    pub fn has_token(&self) -> bool {
        self.secret.is_some()
    }

    /// Its name. A certificate of a CA that is on its way out gets no credential of the new one.
    pub fn confirmed_as_maker(&self, api: &ApiState) -> Result<String, Problem> {
        if self.certificate.as_ref().is_some_and(|it| api.keys.is_retiring(it)) {
            let detail = "this certificate is from the CA that is being replaced";
            return Err(Problem::new(ProblemCode::Forbidden, detail));
        }
        Ok(self.confirmed(api)?.name)
    }

    /// Once the body has come, which may be long after the headers.
    pub fn confirmed(&self, api: &ApiState) -> Result<Self, Problem> {
        if let Some(certificate) = &self.certificate {
            api.credential.check(certificate, &api.fleet.revocations())?;
        }
        if self.secret.is_some() {
            Self::with_secret(self.secret, &api.fleet)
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
pub fn admit(request: &HttpRequest, who: Who, api: &ApiState) -> Result<(), Problem> {
    api.credential.check_caller(request, &api.fleet.revocations())?;
    let caller = match (request.conn_data(), who) {
        (_, Who::Anyone) => return Ok(()),
        (None, Who::Applicant) | (Some(Identity::Node(_)), Who::Node) => return Ok(()),
        (None, _) => bearer(request, &api.fleet)?,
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

/// The one that the certificate names, so that no node can speak for another.
pub fn calling_node(request: &HttpRequest) -> Result<NodeId, Problem> {
    match request.conn_data() {
        Some(&Identity::Node(node)) => Ok(node),
        _ => Err(Problem::new(ProblemCode::Forbidden, "only a node can ask this")),
    }
}
