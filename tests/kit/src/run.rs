//! Runs the `tidewall` binary in a folder of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::process::{Signal, signal};
use crate::wait::eventually;

pub struct Scratch {
    pub binary: PathBuf,
    dir: TempDir,
}

impl Scratch {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            dir: tempfile::Builder::new().prefix("tidewall-").tempdir().unwrap(),
        }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// With no terminal, and blind to the settings of whoever runs the tests.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).current_dir(self.dir.path()).stdin(Stdio::null());
        command.env("TIDEWALL_CONFIG", self.path("fleet/client.toml")).env("RUST_BACKTRACE", "0");
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Running {
        Running::start(self.command(arguments))
    }

    pub fn run(&self, arguments: &[&str]) -> Run {
        self.spawn(arguments).wait()
    }
}

/// A process that gets SIGTERM if it is dropped while it runs.
pub struct Running {
    child: Child,
    description: String,
    output: [NamedTempFile; 2],
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let file = |index: usize| File::create(output[index].path()).unwrap();
        let child = command.stdout(file(0)).stderr(file(1)).spawn().expect("the program starts");
        Self { child, description: format!("{:?}", command.get_args().collect::<Vec<_>>()), output }
    }

    pub fn pid(&self) -> u64 {
        self.child.id().into()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn so_far(&self) -> Run {
        let [stdout, stderr] = self
            .output
            .each_ref()
            .map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned());
        Run { description: self.description.clone(), code: None, stdout, stderr }
    }

    #[track_caller]
    pub fn wait(mut self) -> Run {
        let status = eventually("the command ends", || {
            self.child.try_wait().unwrap().ok_or_else(|| self.so_far())
        });
        Run { code: status.code(), ..self.so_far() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.has_ended() {
            signal(self.pid(), Signal::SIGTERM);
            let _ = self.child.wait();
        }
    }
}

pub struct Run {
    description: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl std::fmt::Debug for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} exited with {:?}\n{}{}",
            self.description, self.code, self.stdout, self.stderr
        )
    }
}

impl Run {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "{text:?} is missing: {self:?}"
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
