//! The commands that set up, check and retire the host that they run on.

pub mod address;
pub mod coordinator;
pub mod doctor;
pub mod handover;
pub mod init;
pub mod join;
pub mod leave;
mod node_client;
pub mod readdress;
mod settings_file;
mod systemd;
