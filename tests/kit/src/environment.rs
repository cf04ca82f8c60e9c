//! Where tests run, and what to do if something that one needs is not there.

use std::path::Path;

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

/// Says by name, past the output capture, that this test cannot run here. In CI it must.
#[track_caller]
pub fn skip(needs: impl std::fmt::Display) {
    use std::io::Write;
    let test = std::thread::current().name().unwrap_or("this run").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} needs {needs}");
    let _ = writeln!(std::io::stderr(), "SKIPPED: {test} needs {needs}");
}
