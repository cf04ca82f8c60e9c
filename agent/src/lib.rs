//! The agent: it runs one node's replicas and its HAProxy, as it is told. It never plans.

mod api;
mod daemon;
pub mod keeper;
mod layout;
mod mesh;
mod names;
mod nft;
mod node;
mod program;
pub mod proxy;
mod replicas;
mod reports;
mod runtime;
mod settings;
mod storage;
mod tcp_table;
mod timer;
mod transfer;
mod wanted;

pub use api::openapi;
pub use daemon::{Exit, run};
pub use keeper::log::Reader as LogReader;
pub use node::firewall::remove as remove_firewall;
pub use node::member::{JoinedNode, erase, unenforced_limits, was_removed};
pub use node::membership::Membership;
pub use node::reboot::{RebootRecord, last_reboot};
pub use node::workloads::{proxy_is_running, runs_replicas, stop_workloads};
pub use replicas::supervisor;
pub use runtime::docker::{self, container_shim};
pub use runtime::exec_shim;
pub use settings::Settings;
pub use transfer::rsync_shim;
