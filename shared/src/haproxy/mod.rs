//! What the planner and an agent say to each other about a proxy.

pub mod crt_list;
pub mod decision;
pub mod edit;
pub mod map;
pub mod op;
pub mod render;
pub mod window;

use crate::base::proxy_text::Token;

pub const ADMIN_SOCKET: &str = "admin.sock";
/// Where HAProxy's own exporter listens.
pub const METRICS_SOCKET: &str = "metrics.sock";
/// Tells a new worker which servers must pass a check before they get traffic.
pub const HEALTH_STATE_FILE: &str = "health.state";

/// Starts the name of each service's backend. Other backends are the operator's.
pub const BACKEND_PREFIX: &str = "svc.";
/// Starts the name of an external server. A replica's server is named after its id.
pub const EXTERNAL_PREFIX: &str = "ext-";

/// Ends the name of a replica's second server, which is not checked, and gets requests only while
/// every checked server is down.
pub const LAST_RESORT_SUFFIX: &str = ".last";
/// Starts the name of each backend by which an old worker passes requests on to the newest.
pub const SUCCESSOR_PREFIX: &str = "successor";

/// The replica behind either of its servers.
pub fn replica_of(server: &Token) -> Option<crate::base::ids::ReplicaId> {
    let name = server.as_str();
    name.strip_suffix(LAST_RESORT_SUFFIX).unwrap_or(name).parse().ok()
}
