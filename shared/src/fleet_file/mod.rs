//! Reads a fleet file into the model, or says exactly where it is wrong.

mod acme;
mod backup;
mod build;
mod command;
mod container;
mod decode;
pub mod env_file;
mod files;
mod group;
mod health;
mod host_mount;
mod interpolate;
mod job;
mod keys;
mod placement;
mod ports;
mod program;
mod proxy;
mod sandbox;
mod service;
mod settings;
mod shape;
mod source;
mod traffic;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use build::Build;
pub use decode::to_text;
pub use keys::json_schema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use source::FileError;
use source::{Located, SourceText};
use toml::de::DeTable;
use value::{Table, Value};

use crate::base::digest::Digest;
use crate::base::ids::{GroupName, ProjectName, ServiceName};
use crate::base::schedule::Timetable;
use crate::base::text::Invalid;
use crate::base::units::Size;
use crate::spec::backup::BackupTable;
use crate::spec::edge::{Certificate, ProxySpec};
use crate::spec::group::{GroupSpec, MAX_GROUPS};
use crate::spec::image::{Declared, ImageName};
use crate::spec::placement::Placement;
use crate::spec::secret::FileKind;
use crate::spec::service::{Artifact, ServiceSpec};
use crate::spec::settings::FleetSpec;
use crate::spec::traffic::CaBundle;
use crate::spec::volume::MountPath;

pub const MAX_FILE_SIZE: Size = Size(4 << 20);

/// The values given with `--var`.
pub type Vars = BTreeMap<String, String>;

/// A fleet file with its variables filled in and its artifacts resolved to digests.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FleetFile {
    pub project: ProjectName,
    pub fleet: Option<FleetSpec>,
    pub proxy: Option<Arc<ProxySpec>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupTable>,
    #[serde(default)]
    pub groups: BTreeMap<GroupName, Arc<GroupSpec>>,
    /// In order of name, and with the jobs among them.
    pub services: Vec<Arc<ServiceSpec>>,
    /// Each `VOLUME` of the services' images, as far as those have been read.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub image_volumes: BTreeMap<ServiceName, BTreeSet<MountPath>>,
}

impl FleetFile {
    pub fn note_image_volumes(&mut self, service: &ServiceName, paths: BTreeSet<MountPath>) {
        if !paths.is_empty() {
            self.image_volumes.insert(service.clone(), paths);
        }
    }
}

/// An image that is shipped, and so needs no registry.
pub enum ImageFile {
    /// In the Docker of the machine that reads the fleet file.
    Local(ImageName),
    Archive(String),
    /// For the nodes that the placement permits.
    Build(Build, Placement),
}

#[derive(Clone)]
pub struct ShippedImage {
    pub archive: Artifact,
    /// Those that the archive lacks.
    pub layers: Vec<Artifact>,
    pub id: Digest,
    pub declared: Declared,
}

impl ShippedImage {
    /// Stands for one that is not packed, where a file is only checked.
    pub fn stand_in() -> Self {
        let id = Digest::of("");
        let archive = Artifact { digest: id, size: Size(0) };
        Self { archive, layers: Vec::new(), id, declared: Declared::default() }
    }
}

/// The files that a fleet file names. The caller does the I/O.
pub trait Attachments {
    /// The file holds secrets.
    fn keep_out_of_artifacts(&mut self, _path: &str) {}

    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid>;

    /// With no `key` file, the key is in the chain's.
    fn certificate(&mut self, chain: &str, key: Option<&str>) -> Result<Certificate, Invalid>;

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid>;

    fn file(&mut self, path: &str, limit: Size) -> Result<Vec<u8>, Invalid>;

    fn image(&mut self, image: &ImageFile) -> Result<ShippedImage, Invalid> {
        match image {
            ImageFile::Local(name) => unattached(name.as_str()),
            ImageFile::Archive(path) => unattached(path),
            ImageFile::Build(build, _) => unattached(&build.context),
        }
    }

    /// Whether its bytes alone would not do, as for a folder or a program.
    fn needs_shipping(&mut self, _path: &str) -> bool {
        false
    }

    /// Packs an entry of `files`, as [`crate::spec::secret::ShippedFile`] has it.
    fn ship(&mut self, path: &str) -> Result<(Artifact, FileKind), Invalid> {
        unattached(path)
    }
}

/// For a fleet file that has no files beside it. Naming one is an error.
pub struct NoAttachments;

fn unattached<T>(path: &str) -> Result<T, Invalid> {
    Err(crate::invalid!("{path} cannot be read here"))
}

impl Attachments for NoAttachments {
    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        unattached(path)
    }

    fn certificate(&mut self, chain: &str, _key: Option<&str>) -> Result<Certificate, Invalid> {
        unattached(chain)
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        unattached(path)
    }

    fn file(&mut self, path: &str, _limit: Size) -> Result<Vec<u8>, Invalid> {
        unattached(path)
    }
}

pub fn read(
    name: &str,
    bytes: &[u8],
    vars: &Vars,
    attachments: &mut dyn Attachments,
) -> Result<FleetFile, FileError> {
    let text = decode::to_text(name, bytes)?;
    let source = SourceText { name, text: &text, vars, looked_up: Default::default() };
    let document = DeTable::parse(&text).map_err(|error| source.syntax_error(&error))?;
    let root = Table::root(&source, document.get_ref());
    let file = (keys::ROOT.refuse_unknown_keys(&root))
        .and_then(|()| read_root(&root, attachments))
        .map_err(|located| source.error(located))?;
    debug_assert_eq!(keys::ROOT.disagreement(&root), None, "the reader and keys.rs differ");
    Ok(file)
}

/// From a table's `schedule` and `timezone`.
fn timetable(table: &Table) -> Result<Option<Timetable>, Located> {
    match (table.read("schedule", Value::parsed)?, table.read("timezone", Value::parsed)?) {
        (None, Some(_)) => Err(table.blame("timezone", "this needs a `schedule`")),
        (pattern, zone) => Ok(pattern.map(|pattern| Timetable { pattern, zone })),
    }
}

/// The key of a service's or a job's table.
fn own_name(value: &Value) -> Result<ServiceName, Located> {
    let name: ServiceName = value.parsed_key()?;
    match name.project() {
        Some(_) => Err(value.blame_key("a name has no dot; `project` gives the file's project")),
        None => Ok(name),
    }
}

fn read_root(root: &Table, attachments: &mut dyn Attachments) -> Result<FleetFile, Located> {
    let mut file = FleetFile {
        project: root.read("project", Value::parsed)?.unwrap_or_default(),
        fleet: root.read("fleet", settings::fleet)?,
        proxy: root.read("proxy", |value| proxy::read(value, attachments))?.map(Arc::new),
        backup: root.read("backup", backup::table)?,
        groups: BTreeMap::new(),
        services: Vec::new(),
        image_volumes: BTreeMap::new(),
    };
    for value in root.entries("group")? {
        if file.groups.len() == MAX_GROUPS {
            return Err(value.blame(format_args!("the limit is {MAX_GROUPS} groups")));
        }
        file.groups.insert(value.parsed_key()?, Arc::new(group::read(&value)?));
    }
    let mut owners = BTreeMap::new();
    for value in root.entries("service")? {
        let (spec, image_volumes) = service::read(&value, attachments)?;
        file.note_image_volumes(&spec.name, image_volumes);
        for route in &spec.routes {
            if let Some(objection) = file.proxy.as_ref().and_then(|proxy| proxy.objection_to(route))
            {
                return Err(value.table()?.blame("route", format_args!("the service {objection}")));
            }
            if let Some(owner) = owners.insert(route.claim(), spec.name.clone()) {
                let problem = format!("{} is already a route of service {owner}", route.claim());
                return Err(value.table()?.blame("route", problem));
            }
        }
        file.services.push(Arc::new(spec));
    }
    for value in root.entries("job")? {
        let spec = job::read(&value, attachments)?;
        if file.services.iter().any(|other| other.name == spec.name) {
            return Err(value.blame_key("a service has this name already"));
        }
        file.services.push(Arc::new(spec));
    }
    file.services.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(file)
}
