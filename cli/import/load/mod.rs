//! A Compose project as one tree: its files merged, with `extends`, `include` and `profiles`
//! followed. Nothing here knows of fleet files.

pub mod forms;
mod keys;
mod merge;
mod missing;
pub mod node;
pub mod source;
pub mod variables;
pub mod yaml;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use forms::{MountSource, VolumeMount};
use missing::Missing;
use node::{Content, Node};
use shared::base::units::Size;
use shared::fleet_file::FileError;
use source::{Position, Source, error_in, folder_of, plain, real_folder_of};
use variables::{Place, Variables};

const MAX_FILE_SIZE: Size = Size(1 << 20);
const MAX_FILES: usize = 500;
/// Of `extends`, and of `include`.
const MAX_CHAIN: usize = 16;
const MAX_SERVICES: usize = 200;
const USUAL_NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];
const PROJECT_NAME: &str = "COMPOSE_PROJECT_NAME";
const SECTIONS: [&str; 5] = ["services", "volumes", "networks", "secrets", "configs"];

pub struct Request {
    /// A folder, or one file, that Compose would find by itself.
    pub found_at: Option<PathBuf>,
    /// Otherwise, just these.
    pub files: Vec<PathBuf>,
    pub env_files: Vec<PathBuf>,
    pub profiles: Vec<String>,
    pub variables: Variables,
}

pub struct Project {
    pub name: String,
    pub root: Node,
    pub files: Vec<PathBuf>,
    /// Those of the profiles that are on.
    pub services: Vec<(String, Node)>,
    pub switched_off: Vec<(String, Node)>,
    /// Variables without a value that the project can do without.
    pub left_empty: BTreeMap<String, Position>,
}

pub fn load(request: &Request) -> Result<Project, FileError> {
    let first = request.found_at.as_ref().or(request.files.first());
    let folder = first.map_or(Path::new("."), |it| if it.is_dir() { it } else { folder_of(it) });
    let env_files = match &request.env_files[..] {
        [] => source::dot_env(folder),
        named => named.to_vec(),
    };
    let mut given = request.variables.clone();
    let working_dir = if request.found_at.is_some() { folder } else { Path::new(".") };
    given.working_dir = working_dir.canonicalize().ok();
    let mut variables = source::variables(&given, &env_files)?;
    let files = match &request.found_at {
        Some(place) => find_files(place, &variables),
        None => request.files.clone(),
    };
    let dir = real_folder_of(files.first().map_or(folder, PathBuf::as_path))?;
    let name = match variables.values.get(PROJECT_NAME).filter(|it| !it.is_empty()) {
        Some(name) => name.clone(),
        None => {
            let name = project_name(&files, &dir, &variables)?;
            Rc::make_mut(&mut variables).values.insert(PROJECT_NAME.into(), as_in_compose(&name));
            name
        }
    };
    let mut loader = Loader::default();
    let root = loader.project(&files, &dir, &variables, &[]);
    // A file that a variable should have named is not the first thing to complain of.
    let root = root.or_else(|error| loader.missing.refuse_needed().and(Err(error)))?;

    let all = root.entries_at("services");
    if all.is_empty() && !loader.missing.has_needed() {
        return Err(root.error("this is not a Compose file: it has no `services`"));
    } else if all.len() > MAX_SERVICES {
        return Err(root.error(format_args!("the limit is {MAX_SERVICES} services")));
    }
    let profiles = match (&request.profiles[..], variables.values.get("COMPOSE_PROFILES")) {
        ([], Some(listed)) => listed.split(',').map(|it| it.trim().to_owned()).collect(),
        (given, _) => given.to_vec(),
    };
    let (mut services, mut switched_off) = (Vec::new(), Vec::new());
    for (name, node) in all {
        keys::refuse_misspelt(node)?;
        let own = node.texts_at("profiles")?;
        if own.is_empty() || profiles.iter().any(|it| it == "*" || own.contains(it)) {
            loader.missing.search(node, &[])?;
            for device in node.items_at("volumes").iter().filter_map(|it| bound_device(it, &root)) {
                loader.missing.search(device, &["volumes"])?;
            }
            services.push((name.clone(), node.clone()));
        } else {
            switched_off.push((name.clone(), node.clone()));
        }
    }
    for key in ["name", "secrets", "configs"] {
        root.get(key).map(|node| loader.missing.search(node, &[key])).transpose()?;
    }
    loader.missing.refuse_needed()?;

    let Loader { files, missing: Missing { left_empty, .. }, .. } = loader;
    Ok(Project { name, root, files, services, switched_off, left_empty })
}

/// It is read ahead of the rest, which may refer to it.
fn project_name(
    files: &[PathBuf],
    dir: &Path,
    variables: &Rc<Variables>,
) -> Result<String, FileError> {
    let (mut loader, mut name) = (Loader::default(), None);
    for file in files {
        let source = Source { file: file.clone(), dir: dir.into(), variables: variables.clone() };
        for document in loader.documents(source)? {
            name = document.text_at("name")?.or(name);
        }
    }
    Ok(name.unwrap_or_else(|| dir.file_name().unwrap_or_default().to_string_lossy().into()))
}

fn as_in_compose(project: &str) -> String {
    let is_left_out = |c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c);
    project.to_lowercase().replace(is_left_out, "").trim_start_matches(['-', '_']).into()
}

/// The folder that a mount's named volume stands for.
fn bound_device<'a>(mount: &Node, root: &'a Node) -> Option<&'a Node> {
    let MountSource::Named(name) = VolumeMount::read(mount).ok()?.source else { return None };
    forms::bound_device(root.get("volumes")?.get(&name)?).ok()?
}

/// The file, and the override file beside it.
fn find_files(place: &Path, variables: &Variables) -> Vec<PathBuf> {
    let file = match variables.values.get("COMPOSE_FILE").filter(|it| !it.is_empty()) {
        _ if !place.is_dir() => place.to_owned(),
        Some(listed) => {
            let separator =
                variables.values.get("COMPOSE_PATH_SEPARATOR").filter(|it| !it.is_empty());
            let names = listed.split(separator.map_or(":", String::as_str));
            return names.map(|name| plain(&place.join(name))).collect();
        }
        None => {
            let name = USUAL_NAMES.into_iter().find(|name| place.join(name).exists());
            plain(&place.join(name.unwrap_or(USUAL_NAMES[0])))
        }
    };
    let is_usual = USUAL_NAMES.iter().any(|name| file.ends_with(name));
    let beside = USUAL_NAMES.map(|name| file.with_file_name(name.replace(".y", ".override.y")));
    let overriding = beside.into_iter().find(|other| is_usual && other.is_file());
    [file].into_iter().chain(overriding).collect()
}

#[derive(Default)]
struct Loader {
    files: Vec<PathBuf>,
    reads: usize,
    size: usize,
    missing: Missing,
}

impl Loader {
    /// `chain` has the files that led here by `include`.
    fn project(
        &mut self,
        files: &[PathBuf],
        dir: &Path,
        variables: &Rc<Variables>,
        chain: &[PathBuf],
    ) -> Result<Node, FileError> {
        let mut whole: Option<Node> = None;
        for file in files {
            let source =
                Source { file: file.clone(), dir: dir.into(), variables: variables.clone() };
            let chain = [chain, &[file.canonicalize().unwrap_or(file.clone())]].concat();
            for written in self.documents(source)? {
                let mut document = written.clone();
                for entry in written.items_at("include") {
                    self.include(&mut document, entry, &chain)?;
                }
                let known = document.clone();
                for (name, _) in written.entries_at("services") {
                    let service = self.extended(&known, name, MAX_CHAIN)?;
                    let own = document.get_mut("services").and_then(|all| all.get_mut(name));
                    own.into_iter().zip(service).for_each(|(own, service)| *own = service);
                }
                match &mut whole {
                    Some(whole) => merge::merge(whole, document, &[]),
                    None => whole = Some(document),
                }
            }
        }
        let first = files.first().map_or(dir, PathBuf::as_path);
        let mut whole = whole
            .ok_or_else(|| error_in(first, "this is not a Compose file: it has no `services`"))?;
        merge::remove_reset(&mut whole);
        Ok(whole)
    }

    fn documents(&mut self, source: Source) -> Result<Vec<Node>, FileError> {
        self.reads += 1;
        if self.reads > MAX_FILES {
            return Err(error_in(&source.file, format_args!("the limit is {MAX_FILES} files")));
        } else if !self.files.contains(&source.file) {
            self.files.push(source.file.clone());
        }
        let text = source::read_text(&source.file, MAX_FILE_SIZE)?;
        let mut documents = yaml::read(&text, Rc::new(source))?;
        for document in &mut documents {
            self.count(document)?;
            if document.entries_at("services").len() > MAX_SERVICES {
                return Err(document.error(format_args!("the limit is {MAX_SERVICES} services")));
            } else if let Some(Content::Map(all)) =
                document.get_mut("services").map(|it| &mut it.value)
            {
                all.iter_mut().try_for_each(|(_, service)| forms::unify(service))?;
            }
        }
        Ok(documents)
    }

    fn count(&mut self, node: &Node) -> Result<(), FileError> {
        self.size += node.size();
        if self.size > 4 * yaml::MAX_EXPANDED_BYTES {
            return Err(node.error("written out, the project is over the limit of 64MiB"));
        }
        Ok(())
    }

    /// The service of that document, on top of all that it extends.
    fn extended(
        &mut self,
        document: &Node,
        name: &str,
        links_left: usize,
    ) -> Result<Option<Node>, FileError> {
        let Some(own) = document.get("services").and_then(|all| all.get(name)) else {
            return Ok(None);
        };
        self.count(own)?;
        let Some(extends) = own.get("extends") else { return Ok(Some(own.clone())) };
        let links_left = links_left.checked_sub(1).ok_or_else(|| {
            extends.error(format_args!("`extends` goes in a circle, or over {MAX_CHAIN} services"))
        })?;
        self.missing.search(extends, &["extends"])?;
        let base_name = extends.get("service").unwrap_or(extends).text()?;
        let base = match extends.get("file") {
            None => self.extended(document, &base_name, links_left)?,
            Some(file) => {
                let (file, variables) = (named_file(file)?, file.position.source.variables.clone());
                let documents =
                    self.documents(Source { dir: real_folder_of(&file)?, file, variables })?;
                let found = documents.iter().map(|it| self.extended(it, &base_name, links_left));
                found.filter_map(Result::transpose).next().transpose()?
            }
        };
        let mut service =
            base.ok_or_else(|| extends.error(format_args!("there is no service {base_name}")))?;
        merge::merge(&mut service, Node { tag: None, ..own.clone() }, &["services", name]);
        if let Content::Map(entries) = &mut service.value {
            entries.retain(|(key, _)| key != "extends");
        }
        Ok(Some(Node { value: service.value, ..own.clone() }))
    }

    /// What the document itself says of an included service is merged on top of that.
    fn include(
        &mut self,
        document: &mut Node,
        entry: &Node,
        chain: &[PathBuf],
    ) -> Result<(), FileError> {
        let mut missing = Missing::default();
        missing.search(entry, &["include"])?;
        if missing.has_needed() {
            return self.missing.search(entry, &["include"]);
        }
        let files = entry.get("path").unwrap_or(entry).items().iter().map(named_file);
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let first = files.first().ok_or_else(|| entry.error("this names no file"))?;
        let is_open = |file: &PathBuf| file.canonicalize().is_ok_and(|it| chain.contains(&it));
        if chain.len() > MAX_CHAIN || files.iter().any(is_open) {
            let message = format_args!("`include` goes in a circle, or over {MAX_CHAIN} files");
            return Err(entry.error(message));
        }
        let dir = match entry.get("project_directory") {
            Some(dir) => dir.path()?,
            None => real_folder_of(first)?,
        };
        let env_files = match entry.items_at("env_file") {
            [] => source::dot_env(&dir),
            named => named.iter().map(named_file).collect::<Result<_, _>>()?,
        };
        let variables = source::variables(&entry.position.source.variables, &env_files)?;
        let included = self.project(files.as_slice(), &dir, &variables, chain)?;
        let sections = included.entries().iter().filter(|(key, _)| SECTIONS.contains(&&**key));
        let mut whole = document.with(Content::Map(sections.cloned().collect()));
        merge::merge(&mut whole, document.clone(), &[]);
        *document = whole;
        Ok(())
    }
}

/// Another file of the project, by its way from the working folder.
fn named_file(node: &Node) -> Result<PathBuf, FileError> {
    let (written, path) = (node.filled(Place::Path)?, node.path()?);
    if written.contains("://") || written.starts_with("git@") {
        return Err(node.error(format_args!("{written} is not on this machine; fetch it first")));
    } else if !path.is_file() {
        return Err(node.error(format_args!("there is no file {written}")));
    }
    Ok(std::env::current_dir().map_or(path.clone(), |here| source::relative(&here, &path).into()))
}
