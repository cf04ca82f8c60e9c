//! What the planner and an agent say to each other about a proxy.

pub mod crt_list;
pub mod decision;
pub mod edit;
pub mod map;
pub mod names;
pub mod op;
pub mod queue;
pub mod render;
pub mod window;

pub const ADMIN_SOCKET: &str = "admin.sock";
/// Where HAProxy's own exporter listens.
pub const METRICS_SOCKET: &str = "metrics.sock";
/// Tells a new worker which servers must pass a check before they get traffic.
pub const HEALTH_STATE_FILE: &str = "health.state";
