//! The coordinator's HTTP routes.

mod absence;
mod access;
mod acme;
mod backup;
mod changes;
mod coordinators;
mod dashboard;
mod exec;
mod explaining;
mod hold;
mod images;
mod issuing;
mod joining;
mod logs;
mod metrics;
mod nodes;
mod releases;
mod renewal;
mod routes;
mod runs;
mod secrets;

use std::sync::Arc;

use access::Caller;
pub use access::admit;
pub use changes::RESERVE;
pub use routes::{Who, api};

use actix_web::web::{self, Data, Json, ReqData};
use shared::ids::NodeName;
use shared::proxy::FileKind;
use shared::status::{ProxyDiff, Status};
use shared::wire::api::{Frozen, Resumed};
use shared::wire::proxy::WireRender;
use shared::wire::{Problem, ProblemCode};
use transport::blobs::Blobs;
use transport::ca::Authority;
use transport::client::Client;
use transport::identity::Identity;
use transport::live::LiveCredential;
use transport::server::Answer;

use crate::fleet_actor::FleetHandle;

#[derive(Clone)]
pub struct Shared {
    pub fleet: FleetHandle,
    pub authority: Arc<Authority>,
    pub credential: LiveCredential,
    pub client_files: Arc<crate::bootstrap::ClientFiles>,
    pub state_dir: std::path::PathBuf,
    pub blobs: Blobs,
    pub exec: exec::Sessions,
    pub vault: Arc<crate::vault::Vault>,
    pub council: crate::ha::Council,
    pub artifacts: crate::ha::Artifacts,
    /// If the store is there.
    pub etcd: Option<crate::etcd::Etcd>,
}

impl Shared {
    fn agent(&self, node: &planner::fleet::Node) -> Result<Client, Problem> {
        Client::renewing(node.host.address, &Identity::Node(node.id), &self.credential)
            .map_err(|error| Problem::new(ProblemCode::Internal, error))
    }
}

async fn status(shared: Data<Shared>) -> Answer<Json<Status>> {
    let mut status = shared.fleet.read(|engine, _| Ok(engine.status())).await?;
    shared.council.describe(&mut status);
    Ok(Json(status))
}

async fn freeze(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<Frozen>> {
    let who = caller.into_inner().name;
    let was_frozen = shared
        .fleet
        .command(|engine, now| {
            engine.audit(&who, "freeze".into(), None, now);
            Ok(engine.set_frozen(Some(who), now))
        })
        .await?;
    Ok(Json(Frozen { was_frozen }))
}

async fn resume(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<Resumed>> {
    let who = caller.into_inner().name;
    let resumed = shared.fleet.command(move |engine, now| {
        engine.refuse_on_hold()?;
        engine.audit(&who, "resume".into(), None, now);
        Ok(Resumed {
            brake: engine.lift_brake(),
            was_frozen: engine.set_frozen(None, now),
            groups: engine.resume_reboots(),
        })
    });
    Ok(Json(resumed.await?))
}

async fn proxy_diffs(shared: Data<Shared>) -> Answer<Json<Vec<ProxyDiff>>> {
    Ok(Json(shared.fleet.read(|engine, _| Ok(engine.proxy_diffs())).await?))
}

/// Without the text of certificates, which holds their keys.
async fn proxy_config(shared: Data<Shared>, name: web::Path<NodeName>) -> Answer<Json<WireRender>> {
    let render = shared.fleet.read(move |engine, _| engine.applied_render(&name)).await?;
    let mut files = WireRender::new(&render, None);
    for file in files.files.iter_mut().filter(|file| file.name.kind() == FileKind::Certificate) {
        file.text = None;
    }
    Ok(Json(files))
}
