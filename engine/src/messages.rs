//! What passes between the engine and the Link to a node.

use std::net::SocketAddr;
use std::sync::Arc;

use shared::base::digest::Digest;
use shared::base::units::Period;
use shared::haproxy::render::Render;
use shared::wire::Problem;
use shared::wire::node::NodeReport;
use shared::wire::proxy::{ApplyAck, ApplyRequest};
use shared::wire::replica::WantedSet;

#[derive(Debug)]
pub enum Order {
    /// Watch this node's agent from now on, and try it at once.
    Watch {
        address: SocketAddr,
        heartbeat: Period,
    },
    /// The node has been removed.
    Forget,
    PutReplicas(Box<WantedSet>),
    ShipBlob(Digest),
    Apply(Box<ApplyRequest>),
    FetchRender,
}

#[derive(Debug)]
pub enum News {
    /// A heartbeat, with a report if anything has changed.
    Heard(Option<Arc<NodeReport>>),
    Silent(Problem),
    ReplicasPut(Result<Arc<NodeReport>, Problem>),
    BlobShipped(Result<Arc<NodeReport>, Problem>),
    Applied(Result<Box<ApplyAck>, Problem>),
    RenderFetched(Result<Arc<Render>, Problem>),
}
