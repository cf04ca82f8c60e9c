//! Real fleets and real load, on loopback or in network namespaces of their own. Everything here
//! panics with an account of what it saw, and cleans up what it started.

pub mod browser;
pub mod docker;
pub mod etcd;
mod fleet;
pub mod haproxy;
pub mod hosts;
pub mod http;
mod load;
pub mod model;
pub mod mutation;
pub mod network;
pub mod origin;
pub mod pebble;
mod ports;
mod run;
pub mod tls;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

pub use fleet::{Builder, DevFleet, items};
pub use load::{Load, Tally};
pub use nix::sys::signal::Signal;
pub use ports::Ports;
pub use run::{Run, Running, Scratch};
use shared::base::digest::Digest;

/// Only a test that has failed ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

/// Polls until `probe` gives a value. On a timeout it shows the last error.
#[track_caller]
pub fn eventually<T, E: std::fmt::Debug>(what: &str, mut probe: impl FnMut() -> Result<T, E>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(last) => {
                assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}: {last:#?}")
            }
        }
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

#[track_caller]
pub fn until(what: &str, mut gates: impl FnMut() -> bool) {
    eventually(what, || gates().then_some(()).ok_or("it does not"));
}

/// Says by name, past the output capture, that this test cannot run here. In CI it must.
#[track_caller]
pub fn skip(needs: impl std::fmt::Display) {
    use std::io::Write;
    let test = std::thread::current().name().unwrap_or("this run").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} needs {needs}");
    let _ = writeln!(std::io::stderr(), "SKIPPED: {test} needs {needs}");
}

pub fn signal(pid: u64, signal: Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal)
        .expect("the process exists");
}

pub fn is_running(pid: u64) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn parent_of(pid: u64) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim().parse().unwrap()
}

/// The program in workload.rs, compiled on first use.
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
