//! The package keeps to Debian's policy.

use std::process::Command;

use kit::Running;

use crate::BINARY;

#[test]
fn lintian_finds_no_error_and_no_warning() {
    if Command::new("lintian").arg("--version").output().is_err() {
        return kit::skip("lintian");
    }
    let out = tempfile::tempdir().unwrap();
    let mut build = Command::new(kit::repository().join("scripts/build-deb"));
    build.arg(BINARY).arg(out.path());
    build.env("DPKG_DEB_COMPRESSOR_TYPE", "gzip").env("DPKG_DEB_COMPRESSOR_LEVEL", "1");
    let package = Running::start(build).wait().ok().stdout;

    let mut lintian = Command::new("lintian");
    lintian.args(["--no-cfg", "--allow-root", "--profile=debian", "--fail-on=error,warning"]);
    lintian.arg("--display-info").arg(package.trim());
    let run = Running::start(lintian).wait().ok();
    assert!(!run.stdout.contains("unused-override"), "{run:?}");
}
