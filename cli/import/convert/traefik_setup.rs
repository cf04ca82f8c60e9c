//! What Traefik's own settings say of who can reach its routers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use shared::fleet_file::FileError;
use shared::spec::secret::MAX_FILES_SIZE;

use super::draft::TableDraft;
use super::environment::Environment;
use super::known::name_and_tag;
use super::program::Program;
use crate::import::load::forms::{MountSource, PortMapping, VolumeMount, granted};
use crate::import::load::node::Node;
use crate::import::load::source::{Source, read_text};
use crate::import::load::{Project, yaml};

const PUBLIC_ENTRY_POINTS: [&str; 4] = ["web", "websecure", "http", "https"];
/// That of the entry point which it has if none is declared.
const DEFAULT_PORT: u16 = 80;
const FILE_NAMES: [&str; 3] = ["traefik.yml", "traefik.yaml", "traefik.toml"];

#[derive(Default)]
pub struct TraefikSetup {
    /// From its flags, its variables and its file, by dotted names in lower case.
    settings: BTreeMap<String, String>,
    published: Vec<PortMapping>,
}

pub fn is_traefik(service: &Node) -> Result<bool, FileError> {
    Ok(service.text_at("image")?.is_some_and(|it| name_and_tag(&it).0 == "traefik"))
}

pub fn is_off(value: &str) -> bool {
    ["false", "f", "0"].contains(&&*value.trim().to_lowercase())
}

/// Each of the project's files and folders that it has, by where it finds it.
fn mounted(service: &Node, root: &Node) -> Result<Vec<(String, PathBuf)>, FileError> {
    let mut all = Vec::new();
    for item in service.items_at("volumes") {
        let mount = VolumeMount::read(item)?;
        if let MountSource::Bind(written) = &mount.source {
            all.push((mount.target, item.resolve(written)));
        }
    }
    for item in service.items_at("configs") {
        let (name, at) = granted("configs", item)?;
        let file = root.get("configs").and_then(|all| all.get(&name)?.get("file"));
        all.extend(file.map(Node::path).transpose()?.map(|file| (at, file)));
    }
    Ok(all)
}

impl TraefikSetup {
    pub fn read(compose: &Project) -> Result<Self, FileError> {
        let mut setup = Self::default();
        for (_, service) in &compose.services {
            if is_traefik(service)? {
                setup.add_service(service, &compose.root)?;
            }
        }
        Ok(setup)
    }

    fn add_service(&mut self, service: &Node, root: &Node) -> Result<(), FileError> {
        for (name, value) in Environment::read(service, &mut TableDraft::default())?.values() {
            if let Some(name) = name.strip_prefix("TRAEFIK_") {
                self.add(&name.replace('_', "."), value);
            }
        }
        for port in service.items_at("ports") {
            self.published.push(PortMapping::read(port)?);
        }
        let words = Program::read(service)?.words();
        for (index, word) in words.iter().enumerate() {
            let Some(flag) = word.strip_prefix("--") else { continue };
            let next = words.get(index + 1).map_or("", String::as_str);
            let (name, value) = flag.split_once('=').unwrap_or((flag, next));
            self.add(name, value);
        }
        let usual = ["/etc/traefik", "/"].map(|dir| FILE_NAMES.map(|it| Path::new(dir).join(it)));
        let places =
            [usual.concat(), Vec::from_iter(self.settings.get("configfile").map(PathBuf::from))]
                .concat();
        for (at, path) in mounted(service, root)? {
            for place in &places {
                let Ok(within) = place.strip_prefix(&at) else { continue };
                let file: PathBuf = path.join(within).components().collect();
                if file.is_file() {
                    self.add_file(file, place, service)?;
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, value: &str) {
        self.settings.insert(name.trim_start_matches('.').to_lowercase(), value.into());
    }

    fn add_file(&mut self, file: PathBuf, place: &Path, service: &Node) -> Result<(), FileError> {
        let text = read_text(&file, MAX_FILES_SIZE)?;
        if place.extension().is_some_and(|it| it == "toml") {
            let table = text.parse::<toml::Table>().map_err(|why| {
                service.error(format_args!("{}: {}", file.display(), why.message()))
            })?;
            self.add_toml("", &table.into());
        } else {
            let dir = service.position.source.dir.clone();
            let documents =
                yaml::read(&text, Rc::new(Source { file, dir, variables: Rc::default() }))?;
            documents.iter().for_each(|it| self.add_yaml("", it));
        }
        Ok(())
    }

    fn add_toml(&mut self, name: &str, value: &toml::Value) {
        match value {
            toml::Value::Table(all) => {
                all.iter().for_each(|(key, it)| self.add_toml(&format!("{name}.{key}"), it));
            }
            toml::Value::Array(all) => all.iter().for_each(|it| self.add_toml(name, it)),
            toml::Value::String(text) => self.add(name, text),
            other => self.add(name, &other.to_string()),
        }
    }

    fn add_yaml(&mut self, name: &str, node: &Node) {
        if let Ok(text) = node.raw() {
            self.add(name, text);
        } else if node.is_map() {
            node.entries().iter().for_each(|(key, it)| self.add_yaml(&format!("{name}.{key}"), it));
        } else {
            node.children().for_each(|it| self.add_yaml(name, it));
        }
    }

    /// Whether it heeds the labels of a service without `traefik.enable`.
    pub fn exposes_by_default(&self) -> bool {
        !self
            .settings
            .iter()
            .any(|(name, value)| name.ends_with(".exposedbydefault") && is_off(value))
    }

    fn is_published_on_one_address(&self, port: u16) -> bool {
        let mut mappings = self.published.iter().filter(|it| it.inner.contains(&port)).peekable();
        mappings.peek().is_some() && mappings.all(|it| it.address.is_some())
    }

    /// It has a middleware, or listens on one address only.
    fn is_restricted(&self, entry_point: &str) -> bool {
        let start = format!("entrypoints.{entry_point}.");
        let address =
            self.settings.get(&format!("{start}address")).and_then(|it| it.rsplit_once(':'));
        let port = address.and_then(|(_, port)| port.split('/').next()?.parse().ok());
        address.is_some_and(|(host, _)| !["", "0.0.0.0", "[::]"].contains(&host))
            || self.is_published_on_one_address(port.unwrap_or(DEFAULT_PORT))
            || self.settings.keys().any(|it| it.starts_with(&format!("{start}http.middlewares")))
    }

    /// Whether a router on those entry points may have been kept from strangers. None means all.
    pub fn may_guard(&self, entry_points: &str) -> bool {
        let listed = entry_points.to_lowercase();
        let mut names: Vec<_> =
            listed.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
        let is_public = |name: &&str| PUBLIC_ENTRY_POINTS.contains(name);
        if names.is_empty() {
            let all = self
                .settings
                .keys()
                .filter_map(|it| it.strip_prefix("entrypoints.")?.split('.').next());
            names = all.collect();
            names.dedup();
        } else if !names.iter().any(is_public) {
            return true;
        }
        if names.iter().any(is_public) {
            names.retain(is_public);
        }
        names.iter().any(|it| self.is_restricted(it))
            || (names.is_empty() && self.is_published_on_one_address(DEFAULT_PORT))
    }
}
