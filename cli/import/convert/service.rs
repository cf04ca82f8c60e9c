//! A Compose file's service that is carried over, with all that is read of it before any is written.

use std::collections::BTreeSet;

use shared::fleet_file::FileError;

use super::environment::Environment;
use super::image::Image;
use super::known::Kind;
use super::program::Program;
use crate::import::load::forms::VolumeMount;
use crate::import::load::node::Node;

pub struct Service<'a> {
    /// As the Compose file names it.
    pub origin: &'a str,
    pub name: String,
    pub node: &'a Node,
    /// Another waited for it to end.
    pub is_job: bool,
    pub image: Image,
    pub program: Program,
    pub environment: Environment,
    pub mounts: Vec<VolumeMount>,
}

impl Service<'_> {
    pub fn kind(&self) -> Option<Kind> {
        self.image.known.filter(|_| self.runs_base_program()).map(|known| known.kind)
    }

    /// Its command, if any, only gives flags to the image's program.
    pub fn runs_image_program(&self) -> bool {
        let words = self.program.words();
        let only_flags = self.program.entrypoint.is_none()
            && words.first().is_none_or(|word| word.starts_with('-'));
        only_flags || self.image.known.is_some_and(|known| known.is_started_by(&words))
    }

    /// The same, of the well-known image that it is or is built on.
    pub fn runs_base_program(&self) -> bool {
        let is_started_by = |words| self.image.known.is_some_and(|it| it.is_started_by(words));
        let (own, built) = (self.program.words(), &self.image.command);
        is_started_by(&own)
            || (self.runs_image_program() && (built.is_empty() || is_started_by(built)))
    }

    pub fn is_on_host_network(&self) -> bool {
        self.node.text_at("network_mode").is_ok_and(|mode| mode.as_deref() == Some("host"))
    }

    pub fn shares_network_with(&self, other: &Self) -> bool {
        let networks = |node: &'_ Node| -> BTreeSet<String> {
            match node.entries_at("networks") {
                [] => ["default".into()].into(),
                listed => listed.iter().map(|(name, _)| name.clone()).collect(),
            }
        };
        !self.is_on_host_network()
            && !other.is_on_host_network()
            && !networks(self.node).is_disjoint(&networks(other.node))
    }

    /// The host names that it gives itself, beside its own.
    pub fn other_names(&self) -> Result<Vec<String>, FileError> {
        let mut names = vec![self.origin.to_owned()];
        for key in ["container_name", "hostname"] {
            names.extend(self.node.text_at(key)?);
        }
        for (_, network) in self.node.entries_at("networks") {
            names.extend(network.texts_at("aliases")?);
        }
        Ok(names)
    }
}
