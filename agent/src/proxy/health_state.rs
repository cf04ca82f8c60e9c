//! The health state file. A new worker takes every server to be up until it has checked it; this
//! file names those that must pass a check first.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use files::disk::{self, Survives};
use shared::haproxy::HEALTH_STATE_FILE;
use shared::haproxy::op::ServerRef;
use shared::haproxy::render::Render;

use super::survey::{Rows, wanted_server};

pub struct HealthStateFile {
    path: PathBuf,
    /// What was last written.
    text: Option<String>,
}

impl HealthStateFile {
    pub fn new(dir: &Path) -> Self {
        Self { path: dir.join(HEALTH_STATE_FILE), text: None }
    }

    /// Marks down every server that the outgoing worker, whose servers are `rows`, has not found up.
    pub fn mark_unproven_down(&mut self, render: &Render, rows: &Rows) {
        let serves = |at: &ServerRef| {
            rows.get(at)
                .is_some_and(|row| row.up && row.checked && !row.in_drain && !row.in_maintenance)
        };
        let serving: std::collections::BTreeSet<_> =
            rows.keys().filter(|at| serves(at)).map(|at| &at.backend).collect();
        let mut down = Vec::new();
        for (name, backend) in render.backends() {
            let enabled = backend
                .servers
                .iter()
                .filter(|(_, server)| server.enabled && !server.is_last_resort());
            let enabled = enabled
                .map(|(server, _)| ServerRef { backend: name.clone(), server: server.clone() });
            let (proven, unproven): (Vec<_>, Vec<_>) = enabled.partition(serves);
            // When a backend that serves has all its servers swapped at once, marking the new ones
            // down would answer 503 until their first check.
            let swapped = proven.is_empty() && serving.contains(name);
            down.extend(
                unproven
                    .into_iter()
                    .filter(|at| !swapped || rows.get(at).is_some_and(|row| !row.up)),
            );
        }
        self.mark_down(render, down);
    }

    pub fn mark_down(&mut self, render: &Render, servers: Vec<ServerRef>) {
        // Format 1, as `show servers state` prints it: stopped, after a failed check. The file's
        // address, port and weight override the configuration's, so they must be the same.
        let mut text = String::from("1\n");
        for (at, server) in servers.iter().filter_map(|at| Some((at, wanted_server(render, at)?))) {
            let (ip, port, weight) = (server.address.ip(), server.address.port(), server.weight);
            let _ = writeln!(
                text,
                "0 {} 0 {} {ip} 0 0 {weight} {weight} 0 8 2 0 6 0 0 0 - {port} -",
                at.backend, at.server
            );
        }
        if self.text.as_ref() == Some(&text) {
            return;
        }
        match disk::replace(&self.path, text.as_bytes(), Survives::Crash) {
            Ok(()) => self.text = Some(text),
            Err(error) => tracing::warn!("{error:#}"),
        }
    }
}
