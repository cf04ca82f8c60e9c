//! The node itself: its place in the fleet, and the host beneath it.

pub mod firewall;
pub mod gauges;
pub mod greeting;
pub mod host_monitor;
pub mod host_names;
pub mod joining;
pub mod manual;
pub mod member;
pub mod membership;
pub mod mesh_offers;
mod programs;
pub mod reboot;
pub mod renewal;
pub mod trust;
pub mod workloads;
