//! Adds and removes the hosts of a group. A provider decides nothing.

mod aws;
mod command;
pub mod local;
mod provider;
mod settings;

pub use aws::AwsEnvironment;
pub use provider::Provider;
pub use settings::{Settings, open, open_in};
