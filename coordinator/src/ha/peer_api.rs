//! Answers the other coordinators, on a port of its own that is never relayed.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use actix_web::dev::Server;
use actix_web::web::{Data, Json, Path, Payload};
use actix_web::{HttpRequest, HttpResponse};
use files::blobs::Blobs;
use files::installer::Installer;
use shared::base::digest::Digest;
use shared::wire::credentials::{CaTrust, Revocations};
use shared::wire::package::{InstallerOrder, InstallerReport};
use shared::wire::{Problem, ProblemCode};
use transport::http::handlers::{Api, handle};
use transport::http::server::{self, Answer};
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::pki::tls::{self, Strangers};
use transport::routes::content::{Exists, NoContent};
use transport::routes::peer::{
    self, GetBlob, HasBlob, KeyUpdate, PutBlob, PutKeys, StandbyUpdate, UpdateStandby, Who,
};

use crate::artifacts::{RESERVE, retention};
use crate::client_files::ClientFiles;
use crate::keys::Keys;

#[derive(Clone)]
pub struct PeerState {
    pub blobs: Blobs,
    pub keys: Keys,
    pub installer: Installer,
    pub client_files: Arc<ClientFiles>,
}

pub fn serve(
    address: SocketAddr,
    credential: &LiveCredential,
    request_rate: NonZeroU32,
    state: PeerState,
) -> anyhow::Result<Server> {
    let listener = transport::http::address::listen(address)?;
    let tls = tls::server_config(credential, Strangers::Refused)?;
    Ok(server::serve(listener, tls, api, admit, state, request_rate)?)
}

fn api() -> Api<Who> {
    let handled = [
        handle(HasBlob, has_blob),
        handle(GetBlob, get_blob),
        handle(PutBlob, put_blob),
        handle(peer::InstructInstaller, instruct_installer),
        handle(UpdateStandby, take_update),
        handle(PutKeys, take_keys),
    ];
    Api::new(peer::declarations(), handled)
}

fn admit(request: &HttpRequest, _: Who, state: &PeerState) -> Result<(), Problem> {
    state.keys.credential().check_caller(request, &Revocations::default())?;
    match request.conn_data() {
        Some(Identity::Coordinator) => Ok(()),
        other => Err(server::denial(other)),
    }
}

async fn has_blob(state: Data<PeerState>, digest: Path<Digest>) -> Exists {
    Exists(state.blobs.touch(*digest))
}

async fn get_blob(state: Data<PeerState>, digest: Path<Digest>) -> Answer<HttpResponse> {
    let read = files::blobs::chunks(&state.blobs.path(*digest)).await;
    let (_, chunks) = read.map_err(|why| Problem::new(ProblemCode::NotFound, why))?;
    Ok(HttpResponse::Ok().streaming(chunks))
}

async fn put_blob(
    state: Data<PeerState>,
    digest: Path<Digest>,
    body: Payload,
) -> Answer<NoContent> {
    state.blobs.receive(*digest, body, RESERVE).await?;
    Ok(NoContent)
}

async fn instruct_installer(
    state: Data<PeerState>,
    Json(order): Json<InstallerOrder>,
) -> Answer<Json<InstallerReport>> {
    Ok(Json(state.installer.instruct(&order)?))
}

async fn take_update(
    state: Data<PeerState>,
    Json(update): Json<StandbyUpdate>,
) -> Json<Vec<Digest>> {
    if let Err(error) = state.client_files.refresh(&update.revocations) {
        tracing::error!("cannot renew the administrator's files: {error:#}");
    }
    let Some(in_use) = update.artifacts else { return Json(Vec::new()) };
    // One that has come since the update was written is within the grace of spare ones.
    state.blobs.sweep(&in_use, retention::SPARE);
    Json(in_use.difference(&state.blobs.list()).copied().collect())
}

async fn take_keys(
    state: Data<PeerState>,
    request: HttpRequest,
    Json(KeyUpdate { keys, epoch, sequence, revocations }): Json<KeyUpdate>,
) -> Answer<Json<CaTrust>> {
    // The body may have come long after the headers.
    admit(&request, Who::Coordinator, &state)?;
    let taken = state.keys.take(keys, (epoch, sequence));
    let taken = taken.and_then(|()| state.client_files.refresh(&revocations));
    taken.map_err(|error| Problem::new(ProblemCode::Storage, error))?;
    Ok(Json(state.keys.trust()))
}
