//! One file of a Compose project, and places in it.

use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use shared::base::units::Size;
use shared::fleet_file::{FileError, env_file, to_text};
use shared::spec::secret::MAX_FILES_SIZE;

use super::variables::{Place, Variables, refuse_demanded};
use crate::input::read_named;

/// What a value keeps of its file through every merge.
pub struct Source {
    pub file: PathBuf,
    /// What its paths are relative to, without links.
    pub dir: PathBuf,
    pub variables: Rc<Variables>,
}

impl Source {
    /// Its own folder, and the one where Compose would be run.
    pub fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.dir].into_iter().chain(&self.variables.working_dir)
    }

    /// Whether that path, as written, belongs to the project and not to a host.
    pub fn owns(&self, written: &str) -> bool {
        let path = Path::new(written);
        let has = |dir: &PathBuf| path.starts_with(dir) || plain(path).starts_with(dir);
        !written.starts_with(['/', '~'])
            || self.folders().any(|it| it.parent().is_some() && has(it))
    }
}

#[derive(Clone)]
pub struct Position {
    pub source: Rc<Source>,
    pub line: usize,
}

impl Position {
    pub fn error(&self, message: impl std::fmt::Display) -> FileError {
        FileError { line: Some(self.line), ..error_in(&self.source.file, message) }
    }
}

pub fn error_in(file: &Path, message: impl std::fmt::Display) -> FileError {
    FileError::whole(&file.to_string_lossy(), message.to_string())
}

pub fn read_text(path: &Path, limit: Size) -> Result<String, FileError> {
    let bytes = read_named(path, limit.0)?;
    if bytes.len() as u64 > limit.0 {
        return Err(error_in(path, format_args!("the file is over the limit of {limit}")));
    }
    to_text(&path.to_string_lossy(), &bytes)
}

pub fn read_variables(path: &Path) -> Result<Vec<(String, Option<String>)>, FileError> {
    env_file::read_for_compose(&read_text(path, MAX_FILES_SIZE)?).map_err(|why| error_in(path, why))
}

/// `given`, and beneath those what the files set. Of two files the later wins.
pub fn variables(given: &Variables, files: &[PathBuf]) -> Result<Rc<Variables>, FileError> {
    let mut all = given.clone();
    for file in files {
        for (name, value) in read_variables(file)? {
            let Some(value) = value.filter(|_| !given.values.contains_key(&name)) else { continue };
            all.trace(&value, Place::Path)
                .and_then(|(_, unset)| refuse_demanded(&unset))
                .and_then(|()| all.define(&name, &value))
                .map_err(|why| error_in(file, format_args!("{name}: {why}")))?;
        }
    }
    Ok(Rc::new(all))
}

/// With the user's home folder for a leading `~`.
pub fn with_home(written: &str) -> PathBuf {
    match (Path::new(written).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => written.into(),
    }
}

pub fn dot_env(dir: &Path) -> Vec<PathBuf> {
    Some(plain(&dir.join(".env"))).into_iter().filter(|file| file.is_file()).collect()
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|dir| *dir != "").unwrap_or(Path::new("."))
}

pub fn real_folder_of(file: &Path) -> Result<PathBuf, FileError> {
    let real = folder_of(file).canonicalize();
    real.map_err(|error| error_in(file, format_args!("cannot find its folder: {error}")))
}

/// Without `.`, and without `..` where a folder precedes it. It need not exist.
pub fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components().filter(|part| *part != Component::CurDir) {
        if part != Component::ParentDir || plain.file_name().is_none() {
            plain.push(part);
        } else {
            plain.pop();
        }
    }
    plain
}

/// The way from one absolute path to another.
pub fn relative(from: &Path, to: &Path) -> String {
    let (from, to) = (from.components(), to.components());
    let shared = from.clone().zip(to.clone()).take_while(|(a, b)| a == b).count();
    let way: PathBuf =
        from.skip(shared).map(|_| Component::ParentDir).chain(to.skip(shared)).collect();
    if way == Path::new("") { ".".into() } else { way.to_string_lossy().into() }
}
