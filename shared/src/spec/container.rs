//! How a service runs its image.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::image::Image;
use super::template::Template;
use crate::base::text::{checked_text, quoted};
use crate::invalid;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Container {
    pub image: Image,
    /// Where the program listens inside. Without it, that is the port that the replica is given.
    pub port: Option<u16>,
    #[serde(flatten)]
    pub options: ContainerOptions<Template>,
}

// The fleet file has these with templates for words, and the agent gets them filled in. A plan's id
// depends on the JSON, so a new field goes last, and is left out while it has its default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ContainerOptions<Word> {
    pub user: Option<ContainerUser>,
    pub entrypoint: Option<Vec<Word>>,
    /// Docker's own process 1 runs the program.
    #[serde(default)]
    pub init: bool,
}

impl ContainerOptions<Template> {
    pub fn fill(&self, fill: impl Fn(&[Template]) -> Vec<String>) -> ContainerOptions<String> {
        let Self { user, entrypoint, init } = self.clone();
        ContainerOptions { user, entrypoint: entrypoint.as_deref().map(fill), init }
    }
}

checked_text!(
    /// `NAME`, `NAME:GROUP`, `UID` or `UID:GID`.
    ContainerUser,
    |text| {
        let plain = |b: u8| b.is_ascii_alphanumeric() || b"_-.:".contains(&b);
        match (1..=128).contains(&text.len()) && text.bytes().all(plain) {
            true => Ok(text.to_owned()),
            false => Err(invalid!("{} is not a user such as \"app\" or \"1000:1000\"", quoted(text))),
        }
    }
);
