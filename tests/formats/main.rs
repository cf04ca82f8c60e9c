//! Opens what the first release has stored. `scripts/write-samples` had it write the folder `v1`,
//! which is never edited: when a test here fails, a user's files would have stopped working.
//!
//! No daemon is started on a sample, since its ports and process ids are now those of others.

mod agents;
mod backups;
mod plans;
mod renders;
mod secrets;
mod stores;
mod whole;

use std::fs;
use std::path::{Path, PathBuf};

use kit::Scratch;
use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_tidewall");
const NODES: [&str; 6] = ["edge-1", "edge-2", "node-1", "node-2", "node-3", "node-5"];

fn sample(name: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/v1").join(name)
}

/// For a reader that may write. The copy has the same name within the scratch folder.
fn copy_of(folder: &str) -> Scratch {
    let scratch = Scratch::new(BINARY);
    for file in files_in(&sample(folder)) {
        let name = file.strip_prefix(sample("")).unwrap();
        scratch.write(name.to_str().unwrap(), fs::read(&file).unwrap());
    }
    scratch
}

/// At any depth, without links.
fn files_in(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap() {
            kind if kind.is_dir() => files.extend(files_in(&entry.path())),
            kind if kind.is_file() => files.push(entry.path()),
            _ => {}
        }
    }
    files
}

fn json_in(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}
