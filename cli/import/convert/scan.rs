//! A bounded look into the user's files and folders.

use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::input::read_up_to;

/// Each of one folder.
const MAX_ENTRIES: usize = 5000;
const MAX_BYTES: usize = 8 << 20;
const MAX_FILE_BYTES: u64 = 256 << 10;
/// Others' code, and what a build leaves.
const FOREIGN_FOLDERS: [&str; 7] = [
    "node_modules",
    "vendor",
    "target",
    "venv",
    "site-packages",
    "__pycache__",
    "bower_components",
];
const NOT_RUN: [&str; 9] =
    [".md", ".rst", ".lock", "-lock.json", ".min.js", ".map", ".css", ".svg", ".log"];

fn name_of(entry: &DirEntry) -> String {
    entry.file_name().to_string_lossy().to_lowercase()
}

/// Those nearest the top first, as far as the limit reaches. `None` stands for what cannot be read.
pub fn files(top: &Path, skipped: &[&Path]) -> Vec<Option<PathBuf>> {
    let is_wanted = |entry: &DirEntry| {
        let name = name_of(entry);
        let is_foreign = name.starts_with('.') || FOREIGN_FOLDERS.contains(&&*name);
        entry.depth() == 0
            || !(skipped.contains(&entry.path()) || (entry.file_type().is_dir() && is_foreign))
    };
    let walk = WalkDir::new(top).sort_by_key(|it| (it.file_type().is_dir(), name_of(it)));
    let entries = walk.into_iter().filter_entry(is_wanted).take(MAX_ENTRIES).map(Result::ok);
    let paths = entries.map(|entry| entry.map(DirEntry::into_path));
    paths.filter(|path| path.as_ref().is_none_or(|path| path.is_file())).collect()
}

/// The text of the files that a program may run or read as its settings.
pub fn texts(top: &Path, skipped: &[&Path]) -> impl Iterator<Item = String> {
    let is_run = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_compose = name.contains("compose") && name.ends_with("ml");
        let is_about_all = is_compose || name.starts_with("readme") || name == "fleet.toml";
        !is_about_all && !NOT_RUN.iter().any(|end| name.ends_with(end))
    };
    let mut total = 0;
    let read = files(top, skipped).into_iter().flatten().filter(is_run);
    read.filter_map(|path| read_up_to(&path, MAX_FILE_BYTES).ok())
        .take_while(move |bytes| {
            total += bytes.len();
            total <= MAX_BYTES
        })
        .filter_map(|bytes| Some(shared::base::text::decode(&bytes).ok()?.replace('\r', "\n")))
}
