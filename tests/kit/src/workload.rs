//! The program that tests deploy.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use shared::base::digest::Digest;

use crate::environment::repository;

/// The program in tests/kit/workload.rs, compiled on first use.
pub fn workload() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let source = repository().join("tests/kit/workload.rs");
        let version = Digest::of(std::fs::read(&source).unwrap()).short();
        let dir = repository().join("target/workload").join(version);
        let program = dir.join("workload");
        if !program.exists() {
            std::fs::create_dir_all(&dir).unwrap();
            let scratch = tempfile::tempdir_in(&dir).unwrap();
            let draft = scratch.path().join("workload");
            let mut rustc = Command::new("rustc");
            rustc.args(["--edition=2024", "-O", "-Cstrip=symbols", "-Cpanic=abort"]);
            // Static, so that an image needs nothing else.
            rustc.args(["-Ctarget-feature=+crt-static", "-o"]);
            let status = rustc.arg(&draft).arg(source).status().unwrap();
            assert!(status.success(), "the workload does not compile");
            std::fs::rename(draft, &program).unwrap();
        }
        program.canonicalize().unwrap()
    })
}

/// A service table for the workload, routed at `NAME.test`, followed by `more` lines.
pub fn service(name: &str, version: &str, more: &str) -> String {
    let route =
        if more.contains("route =") { String::new() } else { format!("route = \"{name}.test\"\n") };
    let health = if more.contains("health =") { "" } else { "health = \"/healthz\"\n" };
    format!(
        "[service.{name}]\ncommand = [\"./workload\"]\nartifact = {:?}\nenv.VERSION = \"{version}\"\n\
         {route}{health}{more}\n",
        workload()
    )
}
