//! The coordinator's HTTP handlers. Each file's `routes` pairs its handlers with their declarations in
//! [`transport::routes::coordinator`].

mod absence;
mod administrators;
mod backup;
mod blobs;
mod caller;
mod certificates;
mod coordinators;
mod dashboard;
mod events;
mod exec;
mod explain;
mod fleet;
mod hold;
mod images;
mod logs;
mod membership;
mod meta;
mod metrics;
mod nodes;
mod operations;
mod packages;
mod plans;
mod releases;
mod repositories;
mod rotation;
mod runs;
mod secrets;
mod tokens;

use std::path::PathBuf;
use std::sync::Arc;

use caller::Caller;
pub use caller::admit;
use files::blobs::Blobs;
use shared::base::ids::NodeId;
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::http::handlers::Api;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::routes::coordinator::{Who, declarations};

use crate::actors::FleetHandle;
use crate::artifacts::replication::Replicator;
use crate::client_files::ClientFiles;
use crate::coordinators::Coordinators;
use crate::etcd::Etcd;
use crate::keys::Keys;

pub fn api() -> Api<Who> {
    let handled = [
        absence::routes(),
        administrators::routes(),
        backup::routes(),
        blobs::routes(),
        certificates::routes(),
        coordinators::routes(),
        dashboard::routes(),
        events::routes(),
        exec::routes(),
        explain::routes(),
        fleet::routes(),
        hold::routes(),
        logs::routes(),
        membership::routes(),
        meta::routes(),
        metrics::routes(),
        nodes::routes(),
        operations::routes(),
        packages::routes(),
        plans::routes(),
        releases::routes(),
        repositories::routes(),
        rotation::routes(),
        runs::routes(),
        secrets::routes(),
        tokens::routes(),
    ];
    Api::new(declarations(), handled.into_iter().flatten())
}

/// The OpenAPI document of its routes.
pub fn openapi() -> serde_json::Value {
    api().openapi()
}

/// What every handler has.
#[derive(Clone)]
pub struct ApiState {
    pub fleet: FleetHandle,
    pub keys: Keys,
    pub credential: LiveCredential,
    pub client_files: Arc<ClientFiles>,
    pub state_dir: PathBuf,
    pub blobs: Blobs,
    pub exec: exec::Sessions,
    pub coordinators: Coordinators,
    pub artifacts: Replicator,
    /// If the store is there.
    pub etcd: Option<Etcd>,
}

impl ApiState {
    fn agent(&self, node: &state::records::Node) -> Result<Client, Problem> {
        self.agent_at(node.id, node.control_address())
    }

    fn agent_at(&self, node: NodeId, address: std::net::SocketAddr) -> Result<Client, Problem> {
        Client::renewing(address, &Identity::Node(node), &self.credential).map_err(internal)
    }

    async fn audit(&self, caller: &Caller, action: String) -> Result<(), Problem> {
        self.fleet.audit(caller.confirmed(self)?.name, action).await
    }
}

fn bad_request(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::BadRequest, detail)
}

fn internal(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Internal, detail)
}
