//! The names of other services and of secrets within a service. A file spells them as its project
//! sees them, and the store as the whole fleet does.

use std::sync::Arc;

use super::{Probe, ServiceSpec};
use crate::base::ids::ServiceName;
use crate::spec::image::Image;
use crate::spec::secret::{Piece, SecretName};
use crate::spec::template::{Hole, Template};

impl ServiceSpec {
    /// Its own name stays.
    #[must_use]
    pub fn with_services_renamed(
        self: &Arc<Self>,
        rename: impl Fn(&ServiceName) -> ServiceName,
    ) -> Arc<Self> {
        let lenders = self.run.borrowed.values().map(|it| &it.from);
        if self.run.uses.iter().chain(lenders).all(|it| rename(it) == *it) {
            return self.clone();
        }
        let mut spec = Self::clone(self);
        spec.restart_with = spec.restart_with.iter().map(&rename).collect();
        spec.map_holes(|hole| match hole {
            Hole::HostOf(used) => Hole::HostOf(rename(used)),
            Hole::PortOf(used) => Hole::PortOf(rename(used)),
            other => other.clone(),
        });
        let run = Arc::make_mut(&mut spec.run);
        run.uses = run.uses.iter().map(&rename).collect();
        for volume in run.borrowed.values_mut() {
            volume.from = rename(&volume.from);
        }
        Arc::new(spec)
    }

    /// The caller sees to `secret_versions`.
    #[must_use]
    pub fn with_secrets_renamed(
        self: &Arc<Self>,
        rename: impl Fn(&SecretName) -> SecretName,
    ) -> Arc<Self> {
        if self.secrets().into_iter().all(|it| rename(it) == *it) {
            return self.clone();
        }
        let mut spec = Self::clone(self);
        spec.map_holes(|hole| match hole {
            Hole::Secret(name) => Hole::Secret(rename(name)),
            Hole::SecretInUrl(name) => Hole::SecretInUrl(rename(name)),
            other => other.clone(),
        });
        let run = Arc::make_mut(&mut spec.run);
        for content in run.files.values_mut() {
            if let Piece::Secret(name) = content {
                *name = rename(name);
            }
        }
        if let Some(Image::Registry { login: Some(name), .. }) =
            run.container.as_mut().map(|it| &mut it.image)
        {
            *name = rename(name);
        }
        Arc::new(spec)
    }

    fn map_holes(&mut self, map: impl Fn(&Hole) -> Hole) {
        let run = Arc::make_mut(&mut self.run);
        let mut texts: Vec<&mut Template> =
            run.command.iter_mut().chain(run.env.values_mut()).collect();
        texts.extend(
            run.container.iter_mut().flat_map(|it| it.options.entrypoint.iter_mut().flatten()),
        );
        if let Probe::Command { command } = &mut run.health.probe {
            texts.extend(command);
        }
        texts.extend(self.before_deploy.iter_mut().flat_map(|it| &mut it.command));
        texts.extend(self.copies.backup.iter_mut().flat_map(|it| &mut it.command));
        for text in texts {
            *text = text.map_holes(&map);
        }
    }
}
