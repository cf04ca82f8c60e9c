//! What a production stack needs beside its web service.

mod autoscaling;
mod calls;
mod containers;
mod jobs;
mod migration;
mod releases;
mod secrets;
mod stack;

use kit::{Run, Running, Scratch};

/// From standard input, with the line end that `echo` adds.
fn set_secret(fleet: &Scratch, name: &str, value: &str) -> Run {
    let mut input = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut input, format!("{value}\n").as_bytes()).unwrap();
    let mut command = fleet.command(&["secret", "set", name, "--yes"]);
    command.stdin(input.reopen().unwrap());
    Running::start(command).wait()
}

fn lines_of(fleet: &Scratch, file: &str) -> Vec<String> {
    let text = std::fs::read_to_string(fleet.path(file)).unwrap_or_default();
    text.lines().map(String::from).collect()
}

/// A `command` for a fleet file.
fn shell(script: &str) -> String {
    format!("[\"sh\", \"-c\", {script:?}]")
}
