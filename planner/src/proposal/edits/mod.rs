//! Definitions spelled out key by key, so that a plan can show what differs.
//!
//! Each spec is taken apart without `..`, so a new field does not compile until it is printed, or
//! named with the reason why it is not.

mod keys;
mod nodes;
mod service;
mod tables;

pub use keys::between;
pub use nodes::{of_duty, of_node, of_protection, of_request, of_volume};
pub use service::{hide_earlier_values, is_notable, of_service};
pub use tables::{of_backup, of_fleet, of_group, of_proxy};
