//! How a service runs its image. Whatever must be decided for each key is decided here, by taking
//! the structs apart without `..`, so that a new key does not compile until it has been.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::image::Image;
use super::sandbox::{NameSpace, Reach, Sandbox};
use super::template::{Template, quoted_words};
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
    #[serde(flatten)]
    pub sandbox: Sandbox,
}

impl<Word> ContainerOptions<Word> {
    pub fn uses_host_network(&self) -> bool {
        self.sandbox.network_mode == NameSpace::Host
    }
}

impl Container {
    /// What a plan prints, in order. A key that is at its default is left out.
    pub fn printed_keys(&self) -> impl Iterator<Item = (&'static str, String)> {
        let Self { image, port, options: ContainerOptions { user, entrypoint, init, sandbox } } =
            self;
        let keys = [
            ("image", Some(image.to_string())),
            ("image.login", image.login().map(ToString::to_string)),
            ("entrypoint", entrypoint.as_deref().map(quoted_words)),
            ("port", port.map(|port| port.to_string())),
            ("user", user.as_ref().map(ToString::to_string)),
            ("init", init.then(|| true.to_string())),
        ];
        let keys = keys.into_iter().filter_map(|(key, value)| Some((key, value?)));
        keys.chain(sandbox.set_keys().map(|key| (key.name, key.value)))
    }

    /// The keys that reach so far, with their values. A key that is at its default is left out.
    pub fn keys_that_reach(&self, reach: Reach) -> BTreeMap<&'static str, String> {
        let Self {
            image: _, // It is what a deploy changes. Its login is checked as a secret.
            port: _,  // Inside the container.
            options,
        } = self;
        let ContainerOptions {
            user: _,       // The image could name any user itself.
            entrypoint: _, // As `command`.
            init: _,       // Inside the container.
            sandbox,
        } = options;
        sandbox
            .set_keys()
            .filter(|key| key.reach == reach)
            .map(|key| (key.name, key.value))
            .collect()
    }

    /// The words that have variables, each with its key.
    pub(crate) fn templates(&self) -> impl Iterator<Item = (&'static str, &Template)> {
        // The others are plain values.
        let Self { image: _, port: _, options } = self;
        let ContainerOptions { entrypoint, user: _, init: _, sandbox: _ } = options;
        entrypoint.iter().flatten().map(|word| ("entrypoint", word))
    }
}

impl ContainerOptions<Template> {
    pub fn fill(&self, fill: impl Fn(&[Template]) -> Vec<String>) -> ContainerOptions<String> {
        let Self { user, entrypoint, init, sandbox } = self.clone();
        ContainerOptions { user, entrypoint: entrypoint.as_deref().map(fill), init, sandbox }
    }
}

checked_text!(
    /// `NAME`, `NAME:GROUP`, `UID` or `UID:GID`.
    ContainerUser,
    |text| {
        let plain = |b: u8| b.is_ascii_alphanumeric() || b"_-.:".contains(&b);
        if (1..=128).contains(&text.len()) && text.bytes().all(plain) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not a user such as \"app\" or \"1000:1000\"", quoted(text)))
        }
    }
);
