//! The HAProxy builds that `make test` unpacks, and a way to ask a running one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use shared::haproxy::names::is_service_backend;

use crate::environment::{repository, skip};
use crate::wait::PATIENCE;

/// That build of HAProxy. `None`, with a word that the test is skipped, if it is not to be had.
pub fn branch(branch: &str) -> Option<PathBuf> {
    let program = repository().join("target/haproxy").join(branch).join("haproxy");
    if !program.exists() {
        skip(format_args!("HAProxy {branch}, which `make haproxies` gets"));
        return None;
    }
    Some(program)
}

/// One line to `socket` in `dir`.
pub fn ask(dir: &Path, socket: &str, command: &str) -> io::Result<String> {
    let dir = File::open(dir)?;
    let mut stream = UnixStream::connect(format!("/proc/self/fd/{}/{socket}", dir.as_raw_fd()))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{command}\n").as_bytes())?;
    stream.shutdown(std::net::Shutdown::Write)?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    Ok(reply)
}

#[track_caller]
pub fn admin(dir: &Path, command: &str) -> String {
    ask(dir, "admin.sock", command).unwrap()
}

/// Each as `backend/server`, sorted.
#[track_caller]
pub fn servers(dir: &Path) -> Vec<String> {
    let listing = admin(dir, "show servers state");
    let rows = listing.lines().skip(2).map(|line| line.split(' ').collect::<Vec<_>>());
    let rows = rows.filter(|row| row.len() > 3 && is_service_backend(row[1]));
    // A replica's last resort counts as the replica, so one that is left behind alone still shows.
    let name = |row: Vec<&str>| format!("{}/{}", row[1], row[3].trim_end_matches(".last"));
    let mut servers: Vec<_> = rows.map(name).collect();
    servers.sort();
    servers.dedup();
    servers
}
