//! Programs and clients that others wrote, on every supported HAProxy. No client retries.

mod celery;
mod clients;
mod databases;
mod grpc;
pub mod ledger;
mod overload;
mod web;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use kit::DevFleet;
use kit::tls::TestCa;

use crate::{BRANCHES, fleet_on};

/// Debian's, which has the modules of its packages.
const PYTHON: &str = "/usr/bin/python3";
const NODE: &str = "/usr/bin/node";
/// A Node.js that is not Debian's own does not look here by itself.
const NODE_PATH: &str = "/usr/share/nodejs";
const GUNICORN: &str = "/usr/bin/gunicorn";

fn folder() -> PathBuf {
    kit::repository().join("tests/e2e/real_programs")
}

/// Their clients keep two cores busy, so these tests take turns.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A worker, and an edge for each HAProxy branch, if these files are installed.
fn fleet_with(needs: &[&str]) -> Option<DevFleet> {
    if let Some(missing) = needs.iter().find(|path| !Path::new(path).exists()) {
        kit::skip(format_args!("{missing}, which `make test` installs"));
        return None;
    }
    Some(fleet_on(&BRANCHES)?.nodes(1).start())
}

/// A service table for a program in `servers/`.
fn program(name: &str, command: &[&str], version: &str, more: &str) -> String {
    format!(
        "[service.{name}]\ncommand = {command:?}\nartifact = {:?}\nenv.VERSION = {version:?}\n{more}\n",
        folder().join("servers")
    )
}

fn gunicorn(version: &str, more: &str) -> String {
    let command = [GUNICORN, "--bind", "${HOST}:${PORT}", "shop"];
    program("shop", &command, version, &format!("health = \"/healthz\"\n{more}"))
}

/// Served with and without TLS.
fn route(host: &str) -> String {
    format!("route = {{ host = {host:?}, tls = true, redirect = false }}")
}

/// Writes what [`proxy_table`] and the clients need, and returns the HTTPS listeners.
fn prepare_https(fleet: &DevFleet, hosts: &[&str]) -> Vec<SocketAddr> {
    let ca = TestCa::quick();
    fleet.write("ca.pem", ca.pem());
    fleet.write("site.pem", ca.issue(hosts));
    crate::edge::listeners(fleet, HTTPS_OFFSET)
}

const HTTPS_OFFSET: usize = 5;

/// Another `edition` takes a reload on any HAProxy. The long timeouts keep a slow machine from
/// closing the connections that tests hold.
fn proxy_table(fleet: &DevFleet, edition: u32) -> String {
    format!(
        "[proxy]\nhttps = {}\ncertificates = [\"site.pem\"]\n\
         timeouts = {{ keep_alive = \"5m\", client = \"{}s\" }}\n",
        fleet.proxy(HTTPS_OFFSET).port(),
        300 + edition
    )
}

/// Waits until each proxy has been reloaded since it had that count.
#[track_caller]
fn await_reloads(fleet: &DevFleet, before: &[u64]) {
    kit::eventually("every proxy has been reloaded", || {
        let now = fleet.reloads();
        let is_done = now.len() == before.len() && now.iter().zip(before).all(|(a, b)| a > b);
        if is_done { Ok(()) } else { Err((before, now)) }
    });
}
