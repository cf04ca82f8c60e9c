//! A Compose file, with the files and the variables around it.

use std::path::{Component, Path, PathBuf};

use shared::base::units::Size;
use shared::fleet_file::{FileError, env_file, to_text};
use shared::spec::secret::MAX_FILES_SIZE;

use super::draft;
use super::variables::{Place, Variables};
use super::yaml::{self, LineError, YamlNode};
use crate::input::read_named;

const MAX_SIZE: Size = Size(1 << 20);

pub struct Compose {
    pub root: YamlNode,
    pub variables: Variables,
    /// Its folder, and that of the fleet file, without links.
    dir: PathBuf,
    pub out_dir: PathBuf,
}

fn read_text(path: &Path, limit: Size) -> Result<String, FileError> {
    let (name, bytes) = (path.to_string_lossy(), read_named(path, limit.0)?);
    if bytes.len() as u64 > limit.0 {
        return Err(FileError::whole(&name, format!("the file is over the limit of {limit}")));
    }
    to_text(&name, &bytes)
}

/// As a fleet file's `env_file` would.
pub fn read_as_text(path: &Path) -> Option<Vec<(String, String)>> {
    env_file::read(&read_text(path, MAX_FILES_SIZE).ok()?).ok()
}

pub fn read_variables(path: &Path) -> Result<Vec<(String, Option<String>)>, FileError> {
    env_file::read_for_compose(&read_text(path, MAX_FILES_SIZE)?)
        .map_err(|why| FileError::whole(&path.to_string_lossy(), why.0))
}

pub fn located(file: &Path, LineError { line, message }: LineError) -> FileError {
    FileError { line: Some(line), ..FileError::whole(&file.to_string_lossy(), message) }
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|dir| *dir != "").unwrap_or(Path::new("."))
}

impl Compose {
    pub fn read(file: &Path, out: &Path, given: &[(String, String)]) -> Result<Self, FileError> {
        let root = yaml::load(&read_text(file, MAX_SIZE)?).map_err(|why| located(file, why))?;
        let real_folder = |file: &Path| {
            folder_of(file).canonicalize().map_err(|error| {
                FileError::whole(
                    &file.to_string_lossy(),
                    format!("cannot find its folder: {error}"),
                )
            })
        };
        let mut variables = Variables(given.iter().cloned().collect());
        let dot_env = file.with_file_name(".env");
        let entries = if dot_env.is_file() { read_variables(&dot_env)? } else { Vec::new() };
        for (name, value) in entries.into_iter().filter(|it| given.iter().all(|own| own.0 != it.0))
        {
            let Some(value) = value else { continue };
            let filled = variables.fill(&value, Place::EnvFile);
            let in_file =
                |why| FileError::whole(&dot_env.to_string_lossy(), format!("{name}: {why}"));
            let filled = filled.map_err(in_file)?;
            variables.0.insert(name, filled);
        }
        Ok(Self { root, variables, dir: real_folder(file)?, out_dir: real_folder(out)? })
    }

    pub fn text(&self, node: &YamlNode) -> Result<String, LineError> {
        self.variables.fill(node.raw()?, Place::Elsewhere).map_err(|why| node.error(why))
    }

    pub fn text_at(&self, node: &YamlNode, path: &str) -> Result<Option<String>, LineError> {
        node.at(path).map(|node| self.text(node)).transpose()
    }

    pub fn is_on(&self, node: &YamlNode, path: &str) -> Result<bool, LineError> {
        let text = self.text_at(node, path)?.unwrap_or_default().to_lowercase();
        Ok(["true", "yes", "on"].contains(&&*text))
    }

    pub fn project(&self) -> Result<String, LineError> {
        let named = self.variables.0.get("COMPOSE_PROJECT_NAME").cloned();
        let folder = || self.dir.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(draft::name(&named.or(self.text_at(&self.root, "name")?).unwrap_or_else(folder)))
    }

    pub fn on_disk(&self, path: &str) -> PathBuf {
        self.dir.join(path)
    }

    /// A path of the Compose file's, as the fleet file must write it.
    pub fn as_seen_from_out(&self, path: &str) -> String {
        let (from, to) = (self.out_dir.components(), self.dir.components());
        let shared = from.clone().zip(to.clone()).take_while(|(a, b)| a == b).count();
        let way = from.skip(shared).map(|_| Component::ParentDir).chain(to.skip(shared));
        let own = Path::new(path).components().filter(|part| *part != Component::CurDir);
        let path = way.chain(own).collect::<PathBuf>().to_string_lossy().into_owned();
        if path.is_empty() { ".".into() } else { path }
    }
}
