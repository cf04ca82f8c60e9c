//! `volumes`, `secrets` and `configs`: as volumes, as folders of the host, and as shipped files.

use std::fs;
use std::path::Path;

use shared::spec::secret::MAX_FILES;

use super::compose::Compose;
use super::draft::{self, NoteKind, TableDraft, key, table, text};
use super::service::ComposeService;
use super::yaml::{LineError, YamlNode};

struct ComposeMount<'a> {
    /// Empty for one without a name.
    source: String,
    target: String,
    is_bind: bool,
    is_read_only: bool,
    from: &'a YamlNode,
}

fn mount<'a>(compose: &Compose, from: &'a YamlNode) -> Result<ComposeMount<'a>, LineError> {
    if from.is_map() {
        let part = |key| Ok::<_, LineError>(compose.text_at(from, key)?.unwrap_or_default());
        let (is_bind, is_read_only) = (part("type")? == "bind", compose.is_on(from, "read_only")?);
        return Ok(ComposeMount {
            source: part("source")?,
            target: part("target")?,
            is_bind,
            is_read_only,
            from,
        });
    }
    // A shell gives Compose this one.
    let written = from.raw()?.replace("${PWD}", ".").replace("$PWD", ".");
    let written = compose
        .text(&YamlNode { line: from.line, value: super::yaml::YamlValue::Text(written) })?;
    let (source, rest) = written.split_once(':').unwrap_or(("", &written));
    let (target, options) = rest.split_once(':').unwrap_or((rest, ""));
    let (is_bind, is_read_only) =
        (source.starts_with(['.', '/', '~']), options.split(',').any(|it| it == "ro"));
    Ok(ComposeMount { source: source.into(), target: target.into(), is_bind, is_read_only, from })
}

/// The paths of the files within a folder. `None` if they are too many to ship.
fn files_within(dir: &Path) -> Option<Vec<String>> {
    let (mut files, mut folders, mut seen) = (Vec::new(), vec![String::new()], 0);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(dir.join(&folder)).into_iter().flatten().flatten() {
            let path = format!("{folder}{}", entry.file_name().to_string_lossy());
            if entry.path().is_dir() {
                folders.push(path + "/")
            } else {
                files.push(path)
            }
            seen += 1;
            if seen > MAX_FILES {
                return None;
            }
        }
    }
    files.sort();
    Some(files)
}

impl ComposeMount<'_> {
    fn as_volume(&self, name: &str, value: toml::Value, draft: &mut TableDraft) {
        let name = draft::name(name);
        let names =
            std::iter::once(name.clone()).chain((2..).map(|number| format!("{name}-{number}")));
        let free = names.map(|name| key("volumes", &name)).find(|key| !draft.has(key));
        draft.set(free.unwrap_or_default(), value, self.from);
        if self.is_read_only {
            draft.note(
                NoteKind::Changed,
                self.from,
                format_args!("{} is no longer read-only", self.target),
            );
        }
    }

    fn as_files(&self, compose: &Compose, within: &[String], draft: &mut TableDraft) {
        for path in within {
            let joined = |outer: &str| {
                format!("{}/{path}", outer.trim_end_matches('/')).trim_end_matches('/').to_owned()
            };
            let source = compose.as_seen_from_out(&joined(&self.source));
            draft.set(key("files", &joined(&self.target)), text(&source), self.from);
        }
        if !self.is_read_only {
            draft.note(
                NoteKind::Changed,
                self.from,
                format_args!("{} is shipped with each `apply`, and is read-only", self.source),
            );
        }
    }

    fn leave_out(&self, why: &str, draft: &mut TableDraft) {
        draft.note(
            NoteKind::Dropped,
            self.from,
            format_args!("the mount at {}: {why}", self.target),
        );
    }

    fn write_bind(&self, compose: &Compose, is_built: bool, draft: &mut TableDraft) {
        let (Self { source, target, from, .. }, on_disk) = (self, compose.on_disk(&self.source));
        let last_part = target.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        if source.starts_with('~') {
            return self.leave_out("nodes do not have your home folder", draft);
        } else if source.starts_with('/') {
            let is_file = on_disk.exists() && !on_disk.is_dir();
            if is_file || source.ends_with(".sock") || source.starts_with("/etc/") {
                return self.leave_out("a `host_path` is a folder of data", draft);
            }
            self.as_volume(
                last_part,
                table([("at", text(target)), ("host_path", text(source))]),
                draft,
            );
            let message = format!("{source} must exist on its node. Pin it there with `placement`");
            return draft.note(NoteKind::ToDo, from, message);
        } else if on_disk.is_file() {
            return self.as_files(compose, &[String::new()], draft);
        }
        let is_configuration =
            self.is_read_only || target.starts_with("/etc/") || target.ends_with(".d");
        let is_empty = fs::read_dir(&on_disk).map_or(true, |mut entries| entries.next().is_none());
        match files_within(&on_disk) {
            _ if is_empty
                && (is_configuration || (!on_disk.exists() && last_part.contains('.'))) =>
            {
                self.leave_out(&format!("{source} is missing or empty"), draft);
            }
            Some(files) if is_configuration => self.as_files(compose, &files, draft),
            _ if is_configuration
                || (is_built && !is_empty)
                || source.trim_end_matches('/') == "." =>
            {
                self.leave_out(&format!("put the files of {source} in the image"), draft);
            }
            _ => {
                self.as_volume(last_part, text(target), draft);
                draft.note(
                    NoteKind::ToDo,
                    from,
                    format_args!(
                        "{source} is now a volume, which starts empty. Bring its data over"
                    ),
                );
            }
        }
    }
}

/// Compose keeps a `VOLUME` of the image that the file does not mention, and so must this file.
pub async fn image_volumes(compose: &Compose, from: &YamlNode, draft: &mut TableDraft) {
    let named =
        |value: &toml::Value, key: &str| value.get(key).unwrap_or(value).as_str().map(String::from);
    let image = draft
        .entries
        .iter()
        .find(|it| it.key == "image")
        .and_then(|it| named(&it.value, "local")?.parse().ok());
    let Some(image) = image else { return };
    let image = super::program::local_image(&image).await.unwrap_or_default();
    let path = |text: &str| format!("/{text}").parse::<shared::spec::volume::MountPath>().ok();
    let listed = draft.entries.iter().filter(|it| it.key.starts_with("volumes."));
    let listed: Vec<_> = listed.filter_map(|it| path(&named(&it.value, "at")?)).collect();
    let temporary = from
        .items_at("tmpfs")
        .iter()
        .filter_map(|it| path(compose.text(it).ok()?.split(':').next()?));
    let temporary: Vec<_> = temporary.collect();
    let (scratch, kept): (Vec<_>, Vec<_>) = image
        .volumes
        .into_iter()
        .filter(|at| !listed.contains(at))
        .partition(|at| temporary.contains(at));
    if !scratch.is_empty() {
        draft.set("scratch", scratch.iter().map(|at| text(at.as_str())).collect::<Vec<_>>(), from);
    }
    for at in kept.iter().map(ToString::to_string) {
        let mount = ComposeMount {
            source: String::new(),
            target: at.clone(),
            is_bind: false,
            is_read_only: false,
            from,
        };
        mount.as_volume(at.rsplit('/').next().unwrap_or_default(), text(&at), draft);
        draft.note(NoteKind::Changed, from, format_args!("the image keeps data in {at}, which is now a volume. List it under `scratch` instead to let it go"));
    }
}

pub fn volumes(
    compose: &Compose,
    service: &ComposeService,
    all: &[ComposeService],
    draft: &mut TableDraft,
) -> Result<(), LineError> {
    for node in service.node.items_at("volumes") {
        let mount = mount(compose, node)?;
        let ComposeMount { source, target, .. } = &mount;
        if mount.is_bind {
            mount.write_bind(compose, service.node.get("build").is_some(), draft);
            continue;
        } else if source.is_empty() {
            mount.leave_out("it has no name, so its data was not meant to last", draft);
            continue;
        }
        mount.as_volume(source, text(target), draft);
        draft.note(
            NoteKind::ToDo,
            node,
            format_args!(
                "the volume {source} starts empty, and each slot has its own. Bring its data over"
            ),
        );
        let has_it = |node| self::mount(compose, node).is_ok_and(|it| it.source == *source);
        let mut others = all.iter().filter(|other| other.name != service.name);
        if let Some(other) = others.find(|other| other.node.items_at("volumes").iter().any(has_it))
        {
            draft.note(
                NoteKind::Changed,
                node,
                format_args!("the volume {source} is no longer shared with {}", other.origin),
            );
        }
        let definition = compose.root.get("volumes").and_then(|all| all.get(source));
        if let Some(driver) = definition.and_then(|it| it.get("driver_opts").or(it.get("driver"))) {
            draft.note(
                NoteKind::Dropped,
                driver,
                format_args!("the driver of the volume {source}"),
            );
        }
    }
    Ok(())
}

pub fn secrets_and_configs(
    compose: &Compose,
    service: &YamlNode,
    draft: &mut TableDraft,
) -> Result<(), LineError> {
    for (kind, folder) in [("secrets", "/run/secrets/"), ("configs", "/")] {
        for node in service.items_at(kind) {
            let name = compose.text(node.get("source").unwrap_or(node))?;
            let target = compose.text_at(node, "target")?.unwrap_or(name.clone());
            let at = key(
                "files",
                &if target.starts_with('/') { target } else { format!("{folder}{target}") },
            );
            let definition = compose.root.get(kind).and_then(|all| all.get(&name));
            let file = definition.map(|it| compose.text_at(it, "file")).transpose()?.flatten();
            match (kind, file.map(|file| compose.as_seen_from_out(&file))) {
                ("configs", Some(file)) => draft.set(at, text(&file), node),
                ("configs", None) => {
                    let message = format!(
                        "the config {name}, which is not a file. Save it as one, and add it to `files`"
                    );
                    draft.note(NoteKind::Dropped, node, message);
                }
                (_, file) => {
                    draft.set(at, table([("secret", text(&name))]), node);
                    let flag = file.map(|file| format!(" --file {file}")).unwrap_or_default();
                    draft.note(
                        NoteKind::ToDo,
                        node,
                        format_args!("`tidewall secret set {name}{flag}`"),
                    );
                }
            }
            if ["uid", "gid", "mode"].iter().any(|key| node.get(key).is_some()) {
                draft.note(
                    NoteKind::Changed,
                    node,
                    format_args!("every user in the container can read {name}"),
                );
            }
        }
    }
    Ok(())
}
