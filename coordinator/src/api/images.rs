//! Pins each tag of a fleet file to a digest, before it is planned.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use shared::base::ids::ProjectName;
use shared::fleet_file::FleetFile;
use shared::spec::image::{Image, ImageName};
use shared::spec::secret::SecretName;
use shared::spec::service::{Role, ServiceSpec};
use shared::wire::{Problem, ProblemCode};

use super::ApiState;
use crate::effects::registry::{self, Pin};

const LOOKUPS_AT_ONCE: usize = 8;

type Source = (ImageName, Option<SecretName>);

fn unpinned(spec: &ServiceSpec) -> Option<Source> {
    match &spec.run.container.as_ref()?.image {
        Image::Registry { name, digest: None, login } => Some((name.clone(), login.clone())),
        _ => None,
    }
}

pub fn has_tags(file: &FleetFile) -> bool {
    file.services.iter().any(|spec| unpinned(spec).is_some())
}

async fn look_up(
    api: &ApiState,
    project: ProjectName,
    (name, login): &Source,
) -> anyhow::Result<Pin> {
    let cache = registry::PinCache::in_folder(&api.state_dir);
    let Some(login) = login.clone() else { return registry::pin(name, None, &cache).await };
    let keys = api.keys.clone();
    let value = api.fleet.read(move |engine, _| {
        Ok(keys.vault(engine.fleet()).reveal(
            engine.fleet(),
            &engine.fleet().secret_in(&project, &login),
            None,
        ))
    });
    registry::pin(name, Some(value.await??.as_text().unwrap_or_default().into()), &cache).await
}

pub async fn pin(api: &ApiState, file: &mut FleetFile) -> Result<(), Problem> {
    let sources =
        file.services.iter().filter_map(|spec| Some((unpinned(spec)?, spec.name.clone())));
    let lookups = sources.collect::<BTreeMap<_, _>>().into_iter().map(async |(source, service)| {
        let pin = look_up(api, file.project.clone(), &source).await.map_err(|error| {
            let detail = format_args!("the image of {service}, {}: {error:#}", source.0);
            Problem::new(ProblemCode::Blocked, detail)
        })?;
        Ok::<_, Problem>((source, pin))
    });
    let pins: BTreeMap<_, _> =
        stream::iter(lookups).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
    for spec in file.services.clone() {
        if let Some(pin) = unpinned(&spec).and_then(|source| pins.get(&source)) {
            file.note_image_volumes(&spec.name, pin.declared.volumes.clone());
        }
    }
    for spec in &mut file.services {
        let Some(pin) = unpinned(spec).and_then(|source| pins.get(&source)) else { continue };
        Arc::make_mut(spec).architectures.clone_from(&pin.declared.architectures);
        let run = Arc::make_mut(&mut Arc::make_mut(spec).run);
        let Some(container) = &mut run.container else { continue };
        let is_published = run.role == Role::Server && !container.options.uses_host_network();
        container.port = container.port.or(pin.declared.port.filter(|_| is_published));
        if let Image::Registry { digest, .. } = &mut container.image {
            *digest = Some(pin.digest);
        }
    }
    Ok(())
}
