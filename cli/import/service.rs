//! A Compose file's service that is carried over.

use super::yaml::YamlNode;

pub struct ComposeService<'a> {
    /// As the Compose file names it.
    pub origin: &'a str,
    pub name: String,
    pub node: &'a YamlNode,
    /// Another waited for it to end.
    pub is_job: bool,
}
