//! Real fleets and real load, on loopback or in network namespaces of their own. Everything here
//! panics with an account of what it saw, and cleans up what it started.

pub mod browser;
pub mod docker;
mod environment;
pub mod etcd;
mod fleet;
pub mod haproxy;
pub mod hosts;
pub mod http;
mod load;
pub mod model;
pub mod mutation;
pub mod network;
pub mod origin;
pub mod pebble;
mod ports;
mod process;
mod run;
pub mod s3;
pub mod tls;
mod wait;
mod workload;

pub use environment::{repository, skip};
pub use fleet::{Builder, DevFleet, items};
pub use load::{Load, Tally};
pub use ports::Ports;
pub use process::{Signal, is_running, parent_of, signal};
pub use run::{Run, Running, Scratch};
pub use wait::{PATIENCE, eventually, until};
pub use workload::{service, workload};
