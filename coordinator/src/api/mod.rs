//! The coordinator's HTTP routes.

mod absence;
mod access;
mod acme;
mod backup;
mod blobs;
mod changes;
mod coordinators;
mod dashboard;
mod exec;
mod explaining;
mod fleet;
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
use actix_web::HttpRequest;
pub use blobs::RESERVE;
use files::blobs::Blobs;
pub use routes::{Who, api};
use shared::base::ids::NodeId;
use shared::wire::node::HostFacts;
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::pki::ca::Authority;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;

use crate::fleet_handle::FleetHandle;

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
    pub artifacts: crate::ha::Replicator,
    /// If the store is there.
    pub etcd: Option<crate::etcd::Etcd>,
}

impl Shared {
    fn agent(&self, node: NodeId, host: &HostFacts) -> Result<Client, Problem> {
        Client::renewing(host.address, &Identity::Node(node), &self.credential)
            .map_err(|error| Problem::new(ProblemCode::Internal, error))
    }

    async fn audit(&self, caller: &Caller, action: String) -> Result<(), Problem> {
        let who = caller.confirmed(self)?.name;
        let audited = self.fleet.command(move |engine, now| {
            engine.audit(&who, action, None, now);
            Ok(())
        });
        audited.await
    }
}

/// The one that the certificate names, so that no node can speak for another.
fn calling_node(request: &HttpRequest) -> Result<NodeId, Problem> {
    match request.conn_data() {
        Some(&Identity::Node(node)) => Ok(node),
        _ => Err(Problem::new(ProblemCode::Forbidden, "only a node can ask this")),
    }
}

fn bad_request(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::BadRequest, detail)
}
