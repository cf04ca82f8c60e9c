//! Compiles the files that packaging/files lists into the binary, so that it can package itself.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The only pattern is `FOLDER/*.SUFFIX`.
fn sources(pattern: &str) -> Vec<PathBuf> {
    let Some((folder, suffix)) = pattern.split_once("/*") else { return vec![pattern.into()] };
    println!("cargo::rerun-if-changed={folder}");
    let paths = fs::read_dir(folder).expect(folder).map(|entry| entry.expect(folder).path());
    let mut paths: Vec<_> = paths.filter(|it| it.to_string_lossy().ends_with(suffix)).collect();
    paths.sort();
    paths
}

fn main() {
    println!("cargo::rerun-if-changed=packaging/files");
    let list = fs::read_to_string("packaging/files").expect("packaging/files");
    let mut table = String::new();
    for line in list.lines().filter(|line| line.starts_with(|c: char| c.is_ascii_digit())) {
        let [mode, pattern, place] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("packaging/files: {line:?} is not a mode, a source and a place");
        };
        for source in sources(pattern) {
            let name = source.file_name().filter(|_| place.ends_with('/')).unwrap_or_default();
            let place = format!("{place}{}", name.display());
            let bytes =
                format!("include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {source:?}))");
            writeln!(table, "({place:?}, 0o{mode}, {bytes}),").expect("it is a string");
        }
    }
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&out).join("package_files.rs"), format!("&[{table}]")).expect("OUT_DIR");
}
