//! What coordinators ask of each other, on a port of its own that is never relayed.

use std::collections::BTreeSet;

use actix_web::dev::Server;
use actix_web::web::{Data, Json, Path, Payload};
use actix_web::{HttpRequest, HttpResponse};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::units::Size;
use shared::spec::service::MAX_ARTIFACT_SIZE;
use shared::wire::credentials::Revocations;
use shared::wire::{Problem, ProblemCode};
use transport::http::routes::{Api, Audience, Proof, route};
use transport::http::server::{self, Answer};
use transport::pki::identity::Identity;
use transport::pki::tls::{self, Strangers};

use crate::api::RESERVE;
use crate::station::Station;

const DIGESTS_OF_ALL_ARTIFACTS: Size = Size(64 << 20);

/// What a standby needs to know of the fleet, since it does not read the store.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Briefing {
    pub revocations: Revocations,
    /// Those in use. A leader that is on hold does not know them.
    pub artifacts: Option<BTreeSet<Digest>>,
}

#[derive(Clone, Copy)]
struct Peer;

impl Audience for Peer {
    const OF_UNKNOWN_ROUTES: Self = Self;

    fn description(self) -> &'static str {
        "another coordinator"
    }

    fn proofs(self) -> &'static [Proof] {
        &[Proof::Certificate]
    }
}

fn admit(request: &HttpRequest, _: Peer, _: &Station) -> Result<(), Problem> {
    transport::pki::certificate::check_caller(request, &Revocations::default())?;
    match request.conn_data() {
        Some(Identity::Coordinator) => Ok(()),
        other => Err(server::denial(other)),
    }
}

#[rustfmt::skip]
fn api() -> Api<Peer> {
    let routes = vec![
        route("HEAD /v1/blobs/{digest}", Peer, has_blob, "Says whether it has an artifact"),
        route("GET /v1/blobs/{digest}", Peer, get_blob, "An artifact"),
        route("PUT /v1/blobs/{digest}", Peer, put_blob, "Stores an artifact").body_up_to(MAX_ARTIFACT_SIZE),
        route("POST /v1/briefing", Peer, brief, "Answers with the artifacts in use that it lacks").body_up_to(DIGESTS_OF_ALL_ARTIFACTS),
    ];
    Api { title: "Tidewall coordinator, to its peers", routes }
}

pub fn serve(station: &Station) -> anyhow::Result<Server> {
    let listener = transport::http::address::listen(station.council.own().peer_address)?;
    let tls = tls::server_config(&station.credential, Strangers::Refused)?;
    Ok(server::serve(listener, tls, api, admit, station.clone(), station.settings.request_rate)?)
}

async fn has_blob(station: Data<Station>, digest: Path<Digest>) -> HttpResponse {
    station.blobs.answer_whether_held(*digest)
}

async fn get_blob(station: Data<Station>, digest: Path<Digest>) -> Answer<HttpResponse> {
    let read = files::blobs::chunks(&station.blobs.path(*digest)).await;
    let (_, chunks) = read.map_err(|why| Problem::new(ProblemCode::NotFound, why))?;
    Ok(HttpResponse::Ok().streaming(chunks))
}

async fn put_blob(
    station: Data<Station>,
    digest: Path<Digest>,
    body: Payload,
) -> Answer<HttpResponse> {
    station.blobs.receive(*digest, body, RESERVE).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn brief(station: Data<Station>, Json(briefing): Json<Briefing>) -> Json<Vec<Digest>> {
    if let Err(error) = station.client_files.refresh(&briefing.revocations) {
        tracing::error!("cannot renew the administrator's files: {error:#}");
    }
    let Some(in_use) = briefing.artifacts else { return Json(Vec::new()) };
    // One that has come since the briefing was written is within the grace of spare ones.
    station.blobs.sweep(&in_use, crate::retention::SPARE);
    Json(in_use.difference(&station.blobs.list()).copied().collect())
}
