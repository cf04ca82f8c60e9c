//! A service's image: where it comes from, and what can be told of it without building or pulling.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent::docker::Docker;
use serde_json::Value;
use shared::base::units::Size;
use shared::fleet_file::FileError;
use shared::spec::image::ImageName;
use shared::spec::volume::MountPath;

use super::Target;
use super::dockerfile::Stage;
use super::draft::{NoteKind, TableDraft, table, text};
use super::known::KnownImage;
use crate::import::load::forms::PortMapping;
use crate::import::load::node::Node;
use crate::import::load::source::{plain, read_text, relative, with_home};
use crate::import::load::variables::{MARK, Place, looks_secret};

const DOCKER_PATIENCE: Duration = Duration::from_secs(5);
const MAX_DOCKERFILE_SIZE: Size = Size(256 << 10);

pub struct Build {
    pub context: PathBuf,
    dockerfile: Option<PathBuf>,
    inline: Option<String>,
    args: BTreeMap<String, String>,
    target: Option<String>,
    stage: Option<Stage>,
    from: Node,
}

enum Origin {
    Registry(ImageName),
    /// No registry has it.
    Local(ImageName),
    Build(Box<Build>),
}

pub struct Image {
    origin: Origin,
    pub known: Option<&'static KnownImage>,
    pub exposed: Vec<PortMapping>,
    pub volumes: BTreeSet<String>,
    pub health_check: HealthCheck,
    /// The `ENTRYPOINT` and `CMD` that a Dockerfile puts in place of its base's.
    pub command: Vec<String>,
}

#[derive(PartialEq)]
pub enum HealthCheck {
    Unknown,
    None,
    Command(String),
}

/// This machine's Docker, until it fails to answer.
pub struct LocalImages(Option<Docker>);

impl LocalImages {
    pub fn new() -> Self {
        Self(crate::input::image::socket().and_then(|socket| Docker::new(&socket)).ok())
    }

    async fn inspect(&mut self, name: &ImageName) -> Option<Value> {
        let answer = self.0.as_ref()?.inspect("images", name.as_str());
        let answer = tokio::time::timeout(DOCKER_PATIENCE, answer).await;
        self.0.take_if(|_| answer.is_err());
        answer.ok()?.ok()?
    }
}

impl Build {
    /// `None` for one that is not on this machine.
    fn read(from: &Node) -> Result<Option<Self>, FileError> {
        let written = from.text_at("context")?.unwrap_or_default();
        if written.contains("://") || written.starts_with("git@") {
            return Ok(None);
        }
        let context = from.get("context").map_or(Ok(from.resolve(".")), Node::path)?;
        let mut args = BTreeMap::new();
        for (name, node) in from.entries_at("args") {
            let inherited = node.position.source.variables.values.get(name).cloned();
            let value = if node.is_null() { inherited } else { Some(node.text()?) };
            args.extend(value.map(|value| (name.clone(), value)));
        }
        let dockerfile = from.get("dockerfile").map(|it| it.filled(Place::Path)).transpose()?;
        let dockerfile =
            dockerfile.filter(|it| !it.is_empty()).map(|it| plain(&context.join(with_home(&it))));
        let (inline, target) = (from.text_at("dockerfile_inline")?, from.text_at("target")?);
        let file = Some(dockerfile.clone().unwrap_or(context.join("Dockerfile")));
        let on_disk = || read_text(&file.filter(|it| it.is_file())?, MAX_DOCKERFILE_SIZE).ok();
        let recipe = inline.clone().or_else(on_disk);
        let stage = recipe.and_then(|recipe| Stage::read(&recipe, target.as_deref(), &args));
        Ok(Some(Self { context, dockerfile, inline, args, target, stage, from: from.clone() }))
    }

    fn write(&self, platform: Option<String>, out: &Target, draft: &mut TableDraft) {
        let (from, mut keys) = (&self.from, toml::Table::new());
        let inline = self.inline.clone().map(|it| draft.attach(out, "Dockerfile", it));
        if let Some(file) = inline.as_ref().or(self.dockerfile.as_ref()) {
            keys.insert("dockerfile".into(), text(&relative(&self.context, file)));
        }
        keys.extend(self.target.as_ref().map(|target| ("target".into(), text(target))));
        keys.extend(platform.map(|platform| ("platform".into(), text(&platform))));
        if !self.args.is_empty() {
            let args = self.args.iter().map(|(name, value)| (name.clone(), text(value)));
            keys.insert("args".into(), toml::Value::Table(args.collect()));
        }
        super::program::note_secrets(from.items_at("dockerfile_inline"), "a Dockerfile", draft);
        let is_secret = |(name, node): &&(String, Node)| {
            looks_secret(name)
                || (node.is_null() && node.position.source.variables.holds_secret(name))
                || node.filled(Place::Environment).is_ok_and(|it| it.contains(MARK))
        };
        let args = from.entries_at("args").iter().filter(|(name, _)| self.args.contains_key(name));
        for (name, _) in args.filter(is_secret) {
            let message = format!("the build's {name} is written out here, and may be a password");
            draft.note(NoteKind::ToDo, from, message);
        }
        let mut build = text(&out.way_to(&self.context));
        if !keys.is_empty() {
            keys.insert("context".into(), build);
            build = keys.into();
        }
        draft.set("image", table([("build", build)]), from);
        if self.stage.is_none() {
            let message = "its Dockerfile, or the stage that `target` names, is not there, so this file is not valid yet";
            draft.note(NoteKind::ToDo, from, message);
        }
    }
}

impl Image {
    /// `all` are the project's services, one of which may build what this one names.
    pub async fn read(
        service: &Node,
        all: &[(String, Node)],
        docker: &mut LocalImages,
    ) -> Result<Option<Self>, FileError> {
        let named = service.text_at("image")?;
        let builds_it = |other: &&Node| {
            let name = other.text_at("image").ok().flatten();
            name.is_some() && name.map(with_tag) == named.clone().map(with_tag)
        };
        let mut builders = all.iter().map(|(_, node)| node).filter(builds_it);
        let build = service.get("build").or_else(|| builders.find_map(|it| it.get("build")));
        let origin = match (build.map(Build::read).transpose()?.flatten(), &named) {
            (Some(build), _) => Origin::Build(build.into()),
            (None, None) => return Ok(None),
            (None, Some(name)) => Origin::Registry(
                name.parse().map_err(|why| service.get("image").unwrap_or(service).error(why))?,
            ),
        };
        let stage = if let Origin::Build(build) = &origin { build.stage.clone() } else { None };
        let base = stage.as_ref().map(|it| it.base.clone()).or(named).unwrap_or_default();
        let mut image = Self {
            origin,
            known: KnownImage::of(&base),
            exposed: Vec::new(),
            volumes: BTreeSet::new(),
            health_check: if base == "scratch" { HealthCheck::None } else { HealthCheck::Unknown },
            command: Vec::new(),
        };
        let local = match base.parse() {
            Ok(name) => docker.inspect(&name).await,
            Err(_) => None,
        };
        match &local {
            Some(local) => image.learn_from_docker(&local["Config"]),
            // Bitnami's images have the usual names and ports, but keep their data elsewhere.
            None if base.contains("bitnami") => {}
            None => image.add_volumes(image.known.into_iter().flat_map(KnownImage::volumes)),
        }
        let is_unpublished = local.is_some_and(|it| it["RepoDigests"].get(0).is_none());
        let is_never_pulled = service.text_at("pull_policy")?.is_some_and(|it| it == "never");
        match (&image.origin, stage) {
            (Origin::Registry(name), _) if is_unpublished || is_never_pulled => {
                image.origin = Origin::Local(name.clone());
            }
            (_, Some(stage)) => image.learn_from_dockerfile(stage),
            _ => {}
        }
        Ok(Some(image))
    }

    fn add_volumes<'a>(&mut self, paths: impl Iterator<Item = &'a str>) {
        let paths = paths.filter_map(|at| format!("/{at}").parse::<MountPath>().ok());
        self.volumes.extend(paths.map(|at| at.to_string()));
    }

    fn learn_from_docker(&mut self, config: &Value) {
        let keys = |table: &str| config[table].as_object().into_iter().flat_map(|it| it.keys());
        self.exposed = keys("ExposedPorts").filter_map(|it| PortMapping::parse(it)).collect();
        self.exposed.sort_by_key(|it| *it.inner.start());
        self.add_volumes(keys("Volumes").map(String::as_str));
        let test = config["Healthcheck"]["Test"].as_array().into_iter().flatten();
        self.health_check =
            HealthCheck::of(test.filter_map(Value::as_str).collect::<Vec<_>>().join(" "));
    }

    fn learn_from_dockerfile(&mut self, stage: Stage) {
        self.exposed.splice(..0, stage.exposed.iter().filter_map(|it| PortMapping::parse(it)));
        self.add_volumes(stage.volumes.iter().map(String::as_str));
        if let Some(check) = stage.health_check {
            self.health_check = HealthCheck::of(check);
        }
        self.command = stage.command;
    }

    pub fn build(&self) -> Option<&Build> {
        if let Origin::Build(build) = &self.origin { Some(build) } else { None }
    }

    /// Whether the build copies that file or folder to that place.
    pub fn has_copy(&self, path: &Path, at: &str) -> bool {
        let found = self.build().and_then(|build| {
            let within = path.strip_prefix(&build.context).ok()?;
            let dockerfile = build.dockerfile.clone().unwrap_or(build.context.join("Dockerfile"));
            let is_ignored = crate::input::image::is_ignored(&build.context, &dockerfile, within);
            Some((build.stage.as_ref().filter(|_| !is_ignored)?, within))
        });
        found.is_some_and(|(stage, within)| stage.has_copy(within, path.is_file(), at.as_ref()))
    }

    pub fn write(
        &self,
        service: &Node,
        out: &Target,
        draft: &mut TableDraft,
    ) -> Result<(), FileError> {
        let mut platform = service.text_at("platform")?;
        let from = service.get("platform").unwrap_or(service);
        if let Some(other) = platform.take_if(|it| !it.starts_with("linux/")) {
            draft.note(NoteKind::Dropped, from, format_args!("`platform: {other}`"));
        } else if platform.is_some() && self.build().is_none() {
            draft.note(
                NoteKind::Changed,
                from,
                "`platform`: it runs on nodes that its image is built for",
            );
        }
        match &self.origin {
            Origin::Registry(name) => draft.set("image", name.as_str(), service),
            Origin::Local(name) => {
                draft.set("image", table([("local", name.as_str().into())]), service);
                let message = format!(
                    "{name} is not pulled, so this machine's Docker must have it for `apply` to ship"
                );
                draft.note(NoteKind::Changed, service.get("image").unwrap_or(service), message);
            }
            Origin::Build(build) => build.write(platform, out, draft),
        }
        if let Some(build) = service.get("build").filter(|_| self.build().is_none()) {
            draft.note(
                NoteKind::Dropped,
                build,
                "a `build` from a URL. Clone it, and name the folder",
            );
        }
        // The rest only names the result, or speeds the build up.
        #[rustfmt::skip]
        draft.drop_others(service, "build", &[
            "context", "dockerfile", "dockerfile_inline", "args", "target",
            "tags", "labels", "cache_from", "cache_to", "no_cache", "pull", "platforms",
        ]);
        Ok(())
    }
}

impl HealthCheck {
    fn of(test: String) -> Self {
        if test.is_empty() || test.starts_with("NONE") { Self::None } else { Self::Command(test) }
    }
}

fn with_tag(image: String) -> String {
    if super::known::name_and_tag(&image).1.is_empty() { image + ":latest" } else { image }
}
