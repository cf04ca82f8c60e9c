//! Bind mounts of which one is within another on the host, so that both show the same data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::Target;
use super::binds::{Bind, Purpose, is_system, looks_like_file};
use super::draft::{MAX_KEYS, NoteKind, TableDraft};
use super::service::Service;
use crate::import::load::forms::VolumeMount;

pub struct ServiceBind {
    pub service: usize,
    pub bind: Bind,
    pub mount: VolumeMount,
}

/// A volume is shared whole. So the inner folder becomes a volume of its own, and those that have
/// the outer one get a further mount of it. Returns those mounts, and notes where that cannot be.
pub fn share(
    binds: &[ServiceBind],
    services: &[Service],
    out: &Target,
    drafts: &mut [TableDraft],
) -> Vec<ServiceBind> {
    let mut by_path = BTreeMap::<&Path, Vec<&ServiceBind>>::new();
    binds.iter().for_each(|it| by_path.entry(&it.bind.path).or_default().push(it));
    let around = |path: &Path| -> Vec<&ServiceBind> {
        path.ancestors().filter_map(|it| by_path.get(it)).flatten().copied().collect()
    };
    let is_data = |it: &&ServiceBind| matches!(it.bind.purpose, Purpose::Data);
    let is_host_data = |it: &&ServiceBind| matches!(it.bind.purpose, Purpose::HostData);
    let (mut added, mut seen) = (Vec::new(), BTreeSet::new());
    for inner in binds {
        let (path, at) = (&inner.bind.path, &inner.mount.target);
        let is_file = path.is_file() || (!path.exists() && looks_like_file(path));
        let is_servers_own =
            at.starts_with("/var/lib/") || services[inner.service].image.volumes.contains(at);
        for outer in around(path).into_iter().filter(|it| it.bind.path != *path) {
            let Ok(within) = path.strip_prefix(&outer.bind.path) else { continue };
            let target = Path::new(&outer.mount.target).join(within);
            let covers = |it: &VolumeMount| {
                it.target.len() > outer.mount.target.len() && target.starts_with(&it.target)
            };
            if services[outer.service].mounts.iter().any(covers) {
                continue;
            }
            let (shown, whole) = (out.way_to(path), out.way_to(&outer.bind.path));
            let other = &services[outer.service].name;
            let is_in_volume = around(&outer.bind.path).iter().any(is_data);
            // A server's own files are in a mount of the whole project only by chance.
            let is_code = |it: &Service| {
                it.image.build().is_some_and(|it| it.context.starts_with(&outer.bind.path))
            };
            let is_project = outer.mount.from.position.source.dir.starts_with(&outer.bind.path);
            let is_by_chance = is_servers_own && (is_project || services.iter().any(is_code));
            let message = if is_in_volume
                && !is_file
                && outer.service != inner.service
                && added.len() < MAX_KEYS
            {
                let target = target.to_string_lossy().into_owned();
                if seen.insert((outer.service, target.clone())) {
                    added.push(ServiceBind {
                        service: outer.service,
                        bind: Bind { path: path.clone(), purpose: Purpose::Data },
                        mount: VolumeMount { target, ..outer.mount.clone() },
                    });
                }
                continue;
            } else if is_in_volume || (is_data(&inner) && !is_by_chance) {
                format!(
                    "{shown} is within {whole}, which {other} has, and neither sees the other's changes any more. Give both one volume for it"
                )
            } else if (is_host_data(&outer)
                || (is_host_data(&inner) && !is_system(&outer.bind.path)))
                && outer.service != inner.service
            {
                format!(
                    "it shares {} with {other}. Pin both to one node with `placement`",
                    path.display()
                )
            } else {
                continue;
            };
            drafts[inner.service].note(NoteKind::ToDo, &inner.mount.from, message);
        }
    }
    added
}
