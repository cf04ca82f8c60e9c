//! One module for each noun of the command line, with its flags, its action and its display. The
//! doc comments on flags are the help text.

pub mod apply;
pub mod audit;
pub mod backup;
pub mod cert;
pub mod context;
pub mod daemons;
pub mod dashboard;
pub mod diff;
pub mod events;
pub mod exec;
pub mod firewall;
pub mod freeze;
pub mod group;
pub mod ha;
pub mod job;
pub mod logs;
pub mod manuals;
pub mod mesh;
pub mod node;
pub mod op;
pub mod plan;
pub mod project;
pub mod proxy;
pub mod rebalance;
pub mod resume;
pub mod schema;
pub mod secret;
pub mod service;
pub mod status;
pub mod token;
pub mod upgrade;
pub mod validate;
pub mod volume;
pub mod why;
