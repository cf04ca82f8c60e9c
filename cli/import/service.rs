//! A Compose file's service that is carried over.

use super::yaml::Node;

pub struct Service<'a> {
    /// As the Compose file names it.
    pub origin: &'a str,
    pub name: String,
    pub node: &'a Node,
    /// Another waited for it to end.
    pub is_job: bool,
}
