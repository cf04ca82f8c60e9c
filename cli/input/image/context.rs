//! A build's context without the fleet file, its files of secrets, and any `dev` fleet's folder. With
//! them, `COPY . .` would give a new image at each apply, and one that holds passwords and keys.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use shared::base::text;
use shared::fleet_file::{Build, MAX_FILE_SIZE};
use walkdir::WalkDir;

use super::ignore::{Ignore, line_for};
use crate::dev_dir;
use crate::input::read_up_to;

const IGNORE_FILE: &str = ".dockerignore";
/// The Dockerfile's name in a context that is sent as a tar stream.
pub const SENT_DOCKERFILE: &str = ".tidewall.Dockerfile";

pub struct BuildContext {
    root: PathBuf,
    left_out: BTreeSet<PathBuf>,
    dockerfile: Vec<u8>,
    ignore_lines: String,
    ignore: Ignore,
}

/// Paths are relative to the root.
enum Found<'a> {
    Wanted(&'a Path),
    Tidewalls(&'a Path),
    Unreadable(walkdir::Error),
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let bytes = read_up_to(path, MAX_FILE_SIZE.0);
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    let is_short = bytes.len() as u64 <= MAX_FILE_SIZE.0;
    ensure!(is_short, "{} is over the limit of {MAX_FILE_SIZE}", path.display());
    Ok(bytes)
}

fn read_ignore_file(root: &Path, dockerfile: &Path) -> anyhow::Result<(String, Ignore)> {
    let own = PathBuf::from(format!("{}{IGNORE_FILE}", dockerfile.display()));
    let file = if own.is_file() { own } else { root.join(IGNORE_FILE) };
    let in_file = || format!("in {}", file.display());
    let bytes = if file.is_file() { read(&file)? } else { Vec::new() };
    let lines = text::decode(&bytes).ok().context("it is not text").with_context(in_file)?;
    Ok((format!("{lines}\n"), Ignore::parse(&lines).with_context(in_file)?))
}

/// Whether a build leaves out that path of its context.
pub fn is_ignored(root: &Path, dockerfile: &Path, path: &Path) -> bool {
    read_ignore_file(root, dockerfile).is_ok_and(|(_, ignore)| ignore.covers(path))
}

impl BuildContext {
    /// `build` has whole paths.
    pub fn survey(build: &Build, left_out: &BTreeSet<PathBuf>) -> anyhow::Result<Self> {
        let root = PathBuf::from(&build.context);
        let (ignore_lines, ignore) = read_ignore_file(&root, build.dockerfile.as_ref())?;
        Ok(Self {
            left_out: left_out.clone(),
            dockerfile: read(build.dockerfile.as_ref())?,
            ignore_lines,
            ignore,
            root,
        })
    }

    /// The files that Docker by itself would have sent.
    pub fn withheld(&self) -> impl Iterator<Item = &Path> {
        let within = self.left_out.iter().filter_map(|it| it.strip_prefix(&self.root).ok());
        within.filter(|it| !self.ignore.covers(it))
    }

    /// Each folder comes before its content.
    fn walk(&self, mut visit: impl FnMut(Found) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let mut walk = WalkDir::new(&self.root).min_depth(1).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    visit(Found::Unreadable(error))?;
                    continue;
                }
            };
            let (path, kind) = (entry.path(), entry.file_type());
            let name = path.strip_prefix(&self.root)?;
            let is_own = self.left_out.contains(path)
                || entry.file_name() == dev_dir::DEFAULT
                || (kind.is_dir() && dev_dir::is_fleet_dir(path));
            let is_ignored = self.ignore.covers(name);
            if kind.is_dir() && (is_own || (is_ignored && !self.ignore.reaches_into(name))) {
                walk.skip_current_dir();
            }
            if is_own {
                visit(Found::Tidewalls(name))?;
            } else if !is_ignored && (kind.is_dir() || kind.is_file() || kind.is_symlink()) {
                visit(Found::Wanted(name))?;
            }
        }
        Ok(())
    }

    /// For BuildKit, which prefers the list beside a Dockerfile to the context's, and reads only
    /// what is copied. Returns the Dockerfile.
    pub fn write_recipe(&self, dir: &Path) -> anyhow::Result<PathBuf> {
        // The classic builder drops the list itself, and both must give the same image.
        let mut lines = self.ignore_lines.clone() + &line_for(Path::new(IGNORE_FILE));
        self.walk(|found| {
            if let Found::Tidewalls(name) = found {
                lines += &line_for(name);
            }
            Ok(())
        })?;
        fs::write(dir.join("Dockerfile"), &self.dockerfile)?;
        fs::write(dir.join(format!("Dockerfile{IGNORE_FILE}")), lines)?;
        Ok(dir.join("Dockerfile"))
    }

    /// For the classic builder, which has no such list. Docker drops the two files that are added.
    pub fn write_tar(&self, to: impl Write) -> anyhow::Result<()> {
        let mut tar = tar::Builder::new(to);
        tar.follow_symlinks(false);
        tar.sparse(false);
        self.walk(|found| match found {
            Found::Wanted(name) if name != Path::new(IGNORE_FILE) => {
                let path = self.root.join(name);
                (tar.append_path_with_name(&path, name))
                    .with_context(|| format!("cannot send {}", path.display()))
            }
            Found::Unreadable(error) => bail!("{error}; list it in {IGNORE_FILE}"),
            Found::Wanted(_) | Found::Tidewalls(_) => Ok(()),
        })?;
        let added = format!("{SENT_DOCKERFILE}\n{IGNORE_FILE}\n");
        for (name, bytes) in
            [(SENT_DOCKERFILE, &self.dockerfile[..]), (IGNORE_FILE, added.as_bytes())]
        {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(bytes.len() as u64);
            tar.append_data(&mut header, name, bytes)?;
        }
        Ok(tar.into_inner()?.flush()?)
    }
}
