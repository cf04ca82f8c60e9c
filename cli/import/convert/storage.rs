//! A service's `volumes`: as volumes, which several may share, as mounts of the host, and as files.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use shared::fleet_file::FileError;
use toml::Table;

use super::Target;
use super::binds::{Bind, Purpose, data_file, is_socket_or_device};
use super::draft::{self, NoteKind, TableDraft, key, table, text};
use super::nested::{self, ServiceBind};
use super::service::Service;
use crate::import::load::forms::{MountSource, VolumeMount, bound_device};
use crate::import::load::node::Node;
use crate::import::load::variables::Place;

const MAX_VOLUMES_FROM: usize = 8;
/// Others' code, and what a build leaves.
#[rustfmt::skip]
const BUILT_FOLDERS: [&str; 24] = [
    "node_modules", "bower_components", "vendor", "bundle", ".bundle", "deps", ".venv", "venv",
    "site-packages", "__pycache__", "target", "build", "_build", "dist", "bin", "obj", ".gradle",
    ".next", ".nuxt", ".svelte-kit", ".angular", ".turbo", ".parcel-cache", ".pnpm-store",
];

/// Mounts that have the same see the same data.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Data {
    Named(String),
    /// One that is beside the Compose file, or in its user's home.
    Folder(PathBuf),
    OfHost(PathBuf),
    /// By its service and its path.
    Own(usize, String),
}

struct Use<'a> {
    service: usize,
    mount: &'a VolumeMount,
}

/// Its own, after those that `volumes_from` gives it.
pub fn mounts_of(node: &Node, all: &[(String, Node)]) -> Result<Vec<VolumeMount>, FileError> {
    let mut mounts = BTreeMap::new();
    let mut waiting = vec![(node, None::<&str>, false)];
    for step in 0.. {
        let Some((node, lender, is_read_only)) = waiting.pop() else { break };
        if step > MAX_VOLUMES_FROM {
            return Err(node.error(format_args!(
                "`volumes_from` goes in a circle, or over {MAX_VOLUMES_FROM} services"
            )));
        }
        for item in node.items_at("volumes").iter().rev() {
            let mut mount = VolumeMount::read(item)?;
            mount.is_read_only |= is_read_only;
            if mount.source == MountSource::Anonymous
                && let Some(name) = lender.or(lent_as(node, all))
            {
                mount.source = MountSource::Named(format!("{name}{}", mount.target));
            }
            mounts.entry(mount.target.clone()).or_insert(mount);
        }
        for lender in node.texts_at("volumes_from")? {
            let (name, mode) = lender.split_once(':').unwrap_or((&lender, ""));
            let found = all.iter().find(|(it, _)| it == name);
            waiting.extend(
                found.map(|(name, node)| (node, Some(&**name), is_read_only || mode == "ro")),
            );
        }
    }
    Ok(mounts.into_values().collect())
}

/// Its name, if another takes its volumes.
fn lent_as<'a>(node: &Node, all: &'a [(String, Node)]) -> Option<&'a str> {
    let (name, _) = all.iter().find(|(_, it)| std::ptr::eq(it, node))?;
    let lenders = all.iter().flat_map(|(_, it)| it.texts_at("volumes_from").unwrap_or_default());
    lenders.into_iter().any(|it| it.split(':').next() == Some(name)).then_some(name)
}

fn is_within(path: &str, outer: &str) -> bool {
    Path::new(path).starts_with(outer)
}

pub fn write(
    services: &[Service],
    root: &Node,
    out: &Target,
    drafts: &mut [TableDraft],
) -> Result<(), FileError> {
    let (mut kept, mut binds) = (BTreeMap::<Data, Vec<Use>>::new(), Vec::new());
    for (index, (service, draft)) in services.iter().zip(&mut *drafts).enumerate() {
        for mount in &service.mounts {
            let (target, from, used) = (&mount.target, &mount.from, Use { service: index, mount });
            draft.drop_others(from, "volume", &["nocopy"]);
            let data = match &mount.source {
                MountSource::Named(name) => named(name, root, draft)?,
                MountSource::Anonymous if hides_part_of_bind(mount, service) => {
                    let message = format!(
                        "{target} is no volume, since it holds dependencies or a build's output. Each replica has the image's"
                    );
                    draft.note(NoteKind::Changed, from, message);
                    continue;
                }
                MountSource::Anonymous => Data::Own(index, target.clone()),
                MountSource::Bind(written) => {
                    let bind = Bind::of(written, mount, &service.image);
                    binds.push(ServiceBind { service: index, bind, mount: mount.clone() });
                    continue;
                }
                MountSource::Tmpfs => {
                    let size = from.text_at("tmpfs.size")?.map(|size| format!(":size={size}"));
                    draft.push(
                        "tmpfs",
                        text(&format!("{target}{}", size.unwrap_or_default())),
                        from,
                    );
                    continue;
                }
                MountSource::Other(what) => {
                    draft.note(
                        NoteKind::Dropped,
                        from,
                        format_args!("the mount at {target}, of {what}"),
                    );
                    continue;
                }
            };
            kept.entry(data).or_default().push(used);
        }
    }
    let added = nested::share(&binds, services, out, drafts);
    binds.extend(added);
    // What one service writes, another that only reads it must see.
    let data_of = |bind: &Bind| match bind.purpose {
        Purpose::Data => Some(Data::Folder(bind.path.clone())),
        Purpose::HostData => Some(Data::OfHost(bind.path.clone())),
        _ => None,
    };
    let written: BTreeMap<_, _> = binds
        .iter()
        .filter_map(|ServiceBind { bind, .. }| Some((bind.path.clone(), data_of(bind)?)))
        .collect();
    for ServiceBind { service, bind, mount } in &binds {
        let used = Use { service: *service, mount };
        match written.get(&bind.path) {
            Some(data) => kept.entry(data.clone()).or_default().push(used),
            None => write_bind(
                bind,
                used.mount,
                &services[used.service],
                out,
                &mut drafts[used.service],
            ),
        }
    }
    let mut shares = vec![0; services.len()];
    for uses in kept.values().filter(|uses| uses.len() > 1) {
        uses.iter().for_each(|it| shares[it.service] += 1);
    }
    for (data, uses) in &kept {
        // Those that share much should have one owner, since they all follow it.
        let rank = |it: &&Use| {
            let is_single =
                drafts[it.service].get("replicas").is_none_or(|it| it.as_integer() == Some(1));
            // An owner's updates pause it, which a worker minds least.
            let is_routed = drafts[it.service].get("route").is_some();
            (!is_single, it.mount.is_read_only, Reverse(shares[it.service]), is_routed)
        };
        let owner = uses.iter().filter(|it| !services[it.service].is_job).min_by_key(rank);
        write_volume(data, uses, owner, (services, out), drafts);
    }
    Ok(())
}

/// The usual way to keep an image's `node_modules` under a bind of the source. It holds no data.
fn hides_part_of_bind(mount: &VolumeMount, service: &Service) -> bool {
    let is_bind = |it: &&VolumeMount| matches!(it.source, MountSource::Bind(_));
    mount.target.ends_with("/node_modules")
        || (service.image.build().is_some()
            && mount.target.rsplit('/').next().is_some_and(|it| BUILT_FOLDERS.contains(&it))
            && service.mounts.iter().filter(is_bind).any(|it| is_within(&mount.target, &it.target)))
}

fn named(name: &str, root: &Node, draft: &mut TableDraft) -> Result<Data, FileError> {
    let Some(volume) = root.get("volumes").and_then(|all| all.get(name)) else {
        return Ok(Data::Named(name.into()));
    };
    if let Some(device) = bound_device(volume)? {
        let path = device.path()?;
        return Ok(if device.position.source.owns(&device.filled(Place::Path)?) {
            Data::Folder(path)
        } else {
            Data::OfHost(path)
        });
    } else if volume.get("driver_opts").is_some()
        || volume.text_at("driver")?.is_some_and(|it| it != "local")
    {
        let message = format!(
            "the driver of the volume {name}. For NFS or the like, mount it on the nodes and name it in `mounts`"
        );
        draft.note(NoteKind::Dropped, volume, message);
    }
    Ok(Data::Named(name.into()))
}

/// One that none of those tables has.
fn free_name(wish: &str, drafts: &[&TableDraft]) -> String {
    let name = draft::name(wish);
    let numbered = (2..).map(|number| format!("{name}-{number}"));
    let is_free = |name: &String| drafts.iter().all(|it| it.get(&key("volumes", name)).is_none());
    std::iter::once(name.clone()).chain(numbered).find(is_free).unwrap_or_default()
}

fn set_volume(name: &str, mount: &VolumeMount, mut keys: Table, draft: &mut TableDraft) {
    keys.extend(mount.is_read_only.then(|| ("read_only".into(), true.into())));
    let is_volume = matches!(mount.source, MountSource::Named(_) | MountSource::Anonymous);
    if is_volume && mount.is_filled && !keys.contains_key("host_path") {
        keys.insert("from_image".into(), true.into());
    }
    let mut value = text(&mount.target);
    if !keys.is_empty() {
        keys.insert("at".into(), value);
        value = keys.into();
    }
    draft.set(key("volumes", name), value, &mount.from);
}

fn write_volume(
    data: &Data,
    uses: &[Use],
    owner: Option<&Use>,
    (services, out): (&[Service], &Target),
    drafts: &mut [TableDraft],
) {
    let Some(owner) = owner else {
        for Use { service, mount } in uses {
            match data {
                Data::OfHost(path) => set_unpinned_mount(path, mount, &mut drafts[*service]),
                _ => leave_out(
                    mount,
                    "a job can only share a service's volume",
                    &mut drafts[*service],
                ),
            }
        }
        return;
    };
    let (from, lender) = (&owner.mount.from, &services[owner.service].name);
    let wish = if let Data::Named(name) = data {
        name
    } else {
        owner.mount.target.rsplit('/').next().unwrap_or_default()
    };
    // A borrower knows it by the same name.
    let name = free_name(wish, &uses.iter().map(|it| &drafts[it.service]).collect::<Vec<_>>());

    let (draft, mut keys) = (&mut drafts[owner.service], Table::new());
    match data {
        Data::Named(_) | Data::Own(..) => {
            draft.note(
                NoteKind::ToDo,
                from,
                format_args!(
                    "the volume {name} starts without the data that Docker has. Bring that over"
                ),
            );
        }
        Data::Folder(path) => {
            let message = format!(
                "{} is now the volume {name}, which starts without its data. Bring that over",
                out.way_to(path)
            );
            draft.note(NoteKind::ToDo, from, message);
        }
        Data::OfHost(path) => {
            keys.insert("host_path".into(), text(&path.to_string_lossy()));
            let message = format!(
                "{} must exist on its node. Pin it there with `placement`, or use `mounts` if all nodes share it",
                path.display()
            );
            draft.note(NoteKind::ToDo, from, message);
        }
    }
    set_volume(&name, owner.mount, keys, draft);
    match draft.get("replicas").map(toml::Value::as_integer) {
        None | Some(Some(0 | 1)) => {}
        Some(count) if uses.len() == 1 && (count.is_none() || matches!(data, Data::Own(..))) => {
            draft.set("separate_data", true, from);
        }
        Some(_) => {
            draft.remove("replicas");
            let message = format!(
                "it has one replica, and each update pauses it, since its replicas shared the volume {name}. For more, put that on NFS and in `mounts`"
            );
            draft.note(NoteKind::Changed, from, message);
        }
    }
    if !matches!(data, Data::OfHost(_)) && uses.iter().any(|it| it.service != owner.service) {
        let message = format!(
            "others share its volume {name}, so it is limited to one replica, and each update pauses it"
        );
        draft.note(NoteKind::Changed, from, message);
    }
    let mut served = BTreeSet::from([owner.service]);
    for Use { service, mount } in uses.iter().filter(|it| !std::ptr::eq(*it, owner)) {
        let draft = &mut drafts[*service];
        if let Data::OfHost(path) = data {
            set_mount(path, mount, draft);
            let message = format!(
                "it shares {} with {lender}. Pin both to one node with `placement`",
                path.display()
            );
            if *service != owner.service {
                draft.note(NoteKind::ToDo, &mount.from, message);
            }
        } else if served.insert(*service) {
            set_volume(
                &name,
                mount,
                [("from".into(), lender.as_str().into())].into_iter().collect(),
                draft,
            );
            draft.note(
                NoteKind::Changed,
                &mount.from,
                format_args!("it shares a volume of {lender}, and so runs on that one's node"),
            );
        } else {
            leave_out(mount, "a service has a volume at one path", draft);
        }
    }
}

fn leave_out(mount: &VolumeMount, why: &str, draft: &mut TableDraft) {
    draft.note(
        NoteKind::Dropped,
        &mount.from,
        format_args!("the mount at {}: {why}", mount.target),
    );
}

fn set_mount(path: &Path, mount: &VolumeMount, draft: &mut TableDraft) {
    let path = text(&path.to_string_lossy());
    let value = if mount.is_read_only {
        table([("host_path", path), ("read_only", true.into())])
    } else {
        path
    };
    draft.set(key("mounts", &mount.target), value, &mount.from);
}

fn set_unpinned_mount(path: &Path, mount: &VolumeMount, draft: &mut TableDraft) {
    set_mount(path, mount, draft);
    if !mount.is_read_only && !is_socket_or_device(path) {
        let message = format!(
            "what it writes to {} stays on whichever node it runs on. If that is data, pin it with `placement`",
            path.display()
        );
        draft.note(NoteKind::ToDo, &mount.from, message);
    }
}

fn write_bind(
    bind: &Bind,
    mount: &VolumeMount,
    service: &Service,
    out: &Target,
    draft: &mut TableDraft,
) {
    let (VolumeMount { target, from, is_read_only, .. }, shown) = (mount, out.way_to(&bind.path));
    match bind.purpose {
        Purpose::Lost(why) => return leave_out(mount, &format!("{shown}: {why}"), draft),
        Purpose::OfHost | Purpose::HostData | Purpose::Data => {
            return set_unpinned_mount(&bind.path, mount, draft);
        }
        Purpose::InImage => {
            let message = format!(
                "{shown} is not mounted, since the build copies it to {target}. What a replica writes there goes with it"
            );
            draft.note(NoteKind::Changed, from, message);
        }
        Purpose::Shipped => {
            for (at, path) in parts_to_ship(&bind.path, mount, service) {
                let path = text(&out.way_to(&path));
                let value = if *is_read_only {
                    path
                } else {
                    table([("from", path), ("writable", true.into())])
                };
                draft.set(key("files", &at), value, from);
            }
            if !is_read_only {
                let message = format!(
                    "each replica has its own copy of {shown}, and what it writes there goes with it. Use a volume for data"
                );
                draft.note(NoteKind::Changed, from, message);
            }
        }
    }
    if let Some(file) = data_file(&bind.path).filter(|_| !is_read_only) {
        let message = format!(
            "{} looks like data, and each update would lose what is written to it. Move it to a folder of its own, and make that a volume",
            out.way_to(&file)
        );
        draft.note(NoteKind::ToDo, from, message);
    }
}

/// The whole, unless that would cover a folder of the image that Compose left in sight.
fn parts_to_ship(path: &Path, mount: &VolumeMount, service: &Service) -> Vec<(String, PathBuf)> {
    let is_hole = |it: &&VolumeMount| {
        it.source == MountSource::Anonymous
            && Path::new(&it.target).parent() == Some(mount.target.as_ref())
    };
    let (Ok(entries), true) = (
        path.read_dir(),
        service.mounts.iter().any(|it| is_hole(&it) && hides_part_of_bind(it, service)),
    ) else {
        return vec![(mount.target.clone(), path.to_owned())];
    };
    let names: BTreeSet<_> =
        entries.flatten().map(|it| it.file_name().to_string_lossy().into_owned()).collect();
    let parts = names
        .iter()
        .filter(|name| *name != ".git")
        .map(|name| (format!("{}/{name}", mount.target), path.join(name)));
    parts.filter(|(at, _)| service.mounts.iter().all(|it| it.target != *at)).collect()
}

/// Compose keeps a `VOLUME` of the image that the file does not mention, and so must this file.
pub fn write_image_volumes(service: &Service, draft: &mut TableDraft) -> Result<(), FileError> {
    let (node, temporary) = (service.node, service.node.texts_at("tmpfs")?);
    for at in &service.image.volumes {
        let listed = draft.entries.iter().filter(|it| it.key.starts_with("volumes."));
        let mut listed = listed.filter_map(|it| it.value.get("at").unwrap_or(&it.value).as_str());
        let is_covered =
            service.mounts.iter().any(|it| it.target == *at && it.source != MountSource::Anonymous)
                || temporary.iter().any(|it| it.split(':').next() == Some(at));
        if listed.any(|it| it == at) {
            continue;
        } else if is_covered || is_within(at, "/tmp") || is_within(at, "/run") {
            draft.push("scratch", text(at), node);
            continue;
        }
        let name = free_name(at.rsplit('/').next().unwrap_or_default(), &[draft]);
        draft.set(
            key("volumes", &name),
            table([("at", text(at)), ("from_image", true.into())]),
            node,
        );
        if draft.get("replicas").is_some_and(|it| it.as_integer().is_none_or(|count| count > 1)) {
            draft.set("separate_data", true, node);
        }
        let message = format!(
            "the image keeps data in {at}, which is now a volume. List it under `scratch` instead to let it go"
        );
        draft.note(NoteKind::Changed, node, message);
    }
    Ok(())
}
