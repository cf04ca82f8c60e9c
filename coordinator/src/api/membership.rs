//! A node's joining, its certificate, its address, and its greeting when it starts.

use shared::wire::mesh::{MeshAnswer, MeshOffer};
use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::web::{Data, Json};
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::wire::credentials::{RenewalRequest, Renewed};
use shared::wire::node::{HostFacts, JoinRequest, Joined};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Applicant;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::pki::ca::SigningRequest;
use transport::pki::identity::Identity;
use transport::routes::agent as agent_routes;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{Hello, Join, OfferToMesh, Readdress, RenewNode, Who};

use super::caller::calling_node;
use super::{ApiState, bad_request, internal};

/// For the node at the old address to show that it still runs.
const OLD_ADDRESS_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(Join, join),
        handle(RenewNode, renew),
        handle(Readdress, readdress),
        handle(Hello, hello),
        handle(OfferToMesh, offer_to_mesh),
    ]
}

async fn join(api: Data<ApiState>, Json(request): Json<JoinRequest>) -> Answer<Json<Joined>> {
    let signing = SigningRequest::parse(&request.csr).map_err(bad_request)?;
    let applicant = Applicant {
        secret: Digest::of(&request.secret),
        id: NodeId::from_bits(files::random::random_bits()),
        name: request.name,
        key: signing.key_digest(),
        host: request.host,
        haproxy_problem: request.haproxy_problem,
    };
    let (node, fleet) =
        api.fleet.join(applicant, request.rejoins, request.features, request.mesh).await?;
    let authority = api.keys.authority();
    let certificate =
        (authority.sign(&Identity::Node(node.id), Some(node.host.address.ip()), &signing))
            .map_err(internal)?;
    let (roles, ca) = (node.grant.roles.clone(), authority.pem().to_owned());
    Ok(Json(Joined { fleet, node: node.id, roles, certificate, ca }))
}

async fn hello(
    api: Data<ApiState>,
    request: HttpRequest,
    Json(host): Json<HostFacts>,
) -> Answer<NoContent> {
    let node = calling_node(&request)?;
    api.fleet.hello(node, host).await?;
    Ok(NoContent)
}

async fn offer_to_mesh(
    api: Data<ApiState>,
    request: HttpRequest,
    Json(offer): Json<MeshOffer>,
) -> Answer<Json<MeshAnswer>> {
    let (node, coordinators) = (calling_node(&request)?, api.coordinators.addresses());
    // What a standby has passed on comes from that standby. The node calls the leader next time.
    let is_relayed = |source: &_| {
        !offer.own_addresses.contains(source)
            && coordinators.iter().skip(1).any(|it| it.ip() == *source)
    };
    let source = request.peer_addr().map(|it| it.ip()).filter(|it| !is_relayed(it));
    let mesh = api.fleet.offer_to_mesh(node, offer, source).await?;
    Ok(Json(MeshAnswer { mesh, coordinators }))
}

async fn readdress(
    api: Data<ApiState>,
    request: HttpRequest,
    Json(host): Json<HostFacts>,
) -> Answer<NoContent> {
    let node = calling_node(&request)?;
    let known = api.fleet.read(move |engine, _| engine.fleet().member(node).cloned()).await?;
    let old = api.agent(&known)?;
    if old.execute(agent_routes::Health::request().timeout(OLD_ADDRESS_TIMEOUT)).await.is_ok() {
        let detail = format_args!(
            "{} is running at {}, so this is a copy of it",
            known.name, known.host.address
        );
        return Err(Problem::new(ProblemCode::Conflict, detail).into());
    }
    api.fleet.readdress(node, host).await?;
    Ok(NoContent)
}

/// Nothing is stored, so it works on a full disk and while the fleet is on hold.
async fn renew(
    api: Data<ApiState>,
    request: HttpRequest,
    Json(renewal): Json<RenewalRequest>,
) -> Answer<Json<Renewed>> {
    let id = calling_node(&request)?;
    let signing = SigningRequest::parse(&renewal.csr).map_err(bad_request)?;
    let keys = api.keys.clone();
    let read = api.fleet.read(move |engine, _| {
        Ok((engine.fleet().member(id)?.clone(), keys.authority_for_nodes(engine.fleet())?))
    });
    let (node, authority) = read.await?;
    if node.key != signing.key_digest() {
        let detail = "this is not the key that the node joined with";
        return Err(Problem::new(ProblemCode::Forbidden, detail).into());
    }
    let certificate = authority.sign(&Identity::Node(id), Some(node.host.address.ip()), &signing);
    Ok(Json(Renewed {
        certificate: certificate.map_err(internal)?,
        ca: Some(authority.pem().into()),
    }))
}
