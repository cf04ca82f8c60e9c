//! Join tokens, joining, and an agent's greeting when it starts.

use actix_web::web::{Data, Json, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use shared::api::access::ListedJoinToken;
use shared::api::requests::{IssuedToken, TokenRequest};
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::base::units::Period;
use shared::spec::placement::MAX_LABELS;
use shared::wire::node::{HostFacts, JoinRequest, Joined};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Applicant;
use transport::http::server::Answer;
use transport::pki::ca::SigningRequest;
use transport::pki::identity::Identity;
use transport::pki::token::{Purpose, Token};

use super::{Caller, Shared, bad_request};

const ORIGINAL_PATIENCE: std::time::Duration = std::time::Duration::from_secs(5);
const LONGEST_VALIDITY: Period = Period::seconds(365 * 24 * 3600);

pub fn validity(time: Period) -> Result<Period, Problem> {
    time.within(Period::milliseconds(1), LONGEST_VALIDITY).map_err(bad_request)
}

pub async fn create_token(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Json(request): Json<TokenRequest>,
) -> Answer<Json<IssuedToken>> {
    let valid_for = validity(request.valid_for)?;
    if request.grant.labels.len() > MAX_LABELS {
        return Err(bad_request(format_args!("a node can have at most {MAX_LABELS} labels")).into());
    }
    if request.grant.roles.is_empty() {
        return Err(bad_request("a token needs at least one role").into());
    }
    let token = Token::generate(Purpose::Join, shared.authority.fingerprint());
    let (secret, who) = (Digest::of(&token.secret), caller.confirmed(&shared)?.name);
    let stored = shared.fleet.command(move |engine, now| {
        let expires_at = now.wall + valid_for;
        let action =
            format!("made a join token for group {}, until {expires_at}", request.grant.group);
        engine.add_join_token(
            state::records::JoinToken {
                secret,
                grant: request.grant,
                expires_at,
                created_by: who.clone(),
            },
            now,
        )?;
        engine.audit(&who, action, None, now);
        Ok(expires_at)
    });
    Ok(Json(IssuedToken { expires_at: stored.await?, token: token.to_string() }))
}

pub async fn list_tokens(shared: Data<Shared>) -> Answer<Json<Vec<ListedJoinToken>>> {
    let listed = shared.fleet.read(|engine, now| {
        let valid = engine.fleet().join_tokens().filter(|it| it.expires_at > now.wall);
        Ok(valid
            .map(|it| ListedJoinToken {
                name: it.name(),
                grant: it.grant.clone(),
                created_by: it.created_by.clone(),
                expires_at: it.expires_at,
            })
            .collect())
    });
    Ok(Json(listed.await?))
}

pub async fn join(shared: Data<Shared>, Json(request): Json<JoinRequest>) -> Answer<Json<Joined>> {
    let signing = SigningRequest::parse(&request.csr).map_err(bad_request)?;
    let applicant = Applicant {
        secret: Digest::of(&request.secret),
        id: NodeId::from_bits(files::random::random_bits()),
        name: request.name,
        key: signing.key_digest(),
        host: request.host,
        haproxy_problem: request.haproxy_problem,
    };
    let admitted = shared.fleet.command(move |engine, now| {
        if !planner::proposal::features_in_use(engine.fleet()).is_subset(&request.features) {
            return Err(bad_request(
                "this agent is too old for the fleet; upgrade Tidewall on its host",
            ));
        }
        let node = match request.rejoins {
            Some(node) => engine.rejoin(node, applicant, now)?,
            None => engine.join(applicant, now)?,
        };
        Ok((node, engine.fleet().counters().fleet))
    });
    let (node, fleet) = admitted.await?;
    let certificate =
        (shared.authority.sign(&Identity::Node(node.id), Some(node.host.address.ip()), &signing))
            .map_err(|error| Problem::new(ProblemCode::Internal, error))?;
    let (roles, ca) = (node.grant.roles.clone(), shared.authority.pem().to_owned());
    Ok(Json(Joined { fleet, node: node.id, roles, certificate, ca }))
}

pub async fn hello(
    shared: Data<Shared>,
    request: HttpRequest,
    Json(host): Json<HostFacts>,
) -> Answer<HttpResponse> {
    let node = super::calling_node(&request)?;
    shared.fleet.command(move |engine, _| engine.hello(node, host)).await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn readdress(
    shared: Data<Shared>,
    request: HttpRequest,
    Json(host): Json<HostFacts>,
) -> Answer<HttpResponse> {
    let node = super::calling_node(&request)?;
    let known = shared.fleet.read(move |engine, _| engine.fleet().member(node).cloned()).await?;
    let old = shared.agent(node, &known.host)?;
    if old
        .send(old.request(reqwest::Method::GET, "/healthz").timeout(ORIGINAL_PATIENCE))
        .await
        .is_ok()
    {
        let detail = format_args!(
            "{} is running at {}, so this is a copy of it",
            known.name, known.host.address
        );
        return Err(Problem::new(ProblemCode::Conflict, detail).into());
    }
    shared.fleet.command(move |engine, now| engine.readdress(node, host, now)).await?;
    Ok(HttpResponse::NoContent().finish())
}
