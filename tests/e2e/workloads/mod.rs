//! What a production stack needs beside its web service.

mod autoscaling;
mod backups;
mod builds;
mod calls;
mod compose;
mod containers;
mod jobs;
mod migration;
mod network;
mod options;
mod projects;
mod releases;
mod secrets;
mod sharing;
mod stack;

use kit::Scratch;

use crate::set_secret;

fn lines_of(fleet: &Scratch, file: &str) -> Vec<String> {
    let text = std::fs::read_to_string(fleet.path(file)).unwrap_or_default();
    text.lines().map(String::from).collect()
}

/// A `command` for a fleet file.
fn shell(script: &str) -> String {
    format!("[\"sh\", \"-c\", {script:?}]")
}
