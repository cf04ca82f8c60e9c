//! Runs the programs in `clients/`, and curl.

use std::io::{self, PipeWriter, Read};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use kit::{Running, Scratch};

use super::{NODE_PATH, folder};

/// A program that prints `PORT ok VERSION` or `PORT failed WHY` for each request, until its input
/// ends. So it never outlives the test.
pub struct Client {
    // First, since dropping it is what ends the program.
    input: PipeWriter,
    program: Running,
    ports: Vec<u16>,
}

impl Client {
    /// `line` is a file in `clients/` and its arguments, which the ports follow. Returns once each
    /// port has answered.
    #[track_caller]
    pub fn start(fleet: &Scratch, interpreter: &str, line: &str, edges: &[SocketAddr]) -> Self {
        let (file, arguments) = line.split_once(' ').unwrap();
        let ports: Vec<_> = edges.iter().map(SocketAddr::port).collect();
        let (output, input) = io::pipe().unwrap();
        let mut command = Command::new(interpreter);
        command.arg(folder().join("clients").join(file)).args(arguments.split(' '));
        command.args(ports.iter().map(u16::to_string)).current_dir(fleet.path(""));
        command.env("NODE_PATH", NODE_PATH).env("NO_COLOR", "1").env_remove("FORCE_COLOR");
        command.stdin(output);
        let client = Self { input, program: Running::start(command), ports };
        client.await_version("");
        client
    }

    #[track_caller]
    pub fn await_version(&self, version: &str) {
        kit::eventually(&format!("each edge answers {version}"), || {
            let run = self.program.so_far();
            assert_no_failures(&run);
            let is_behind = |port: &&u16| !run.stdout.contains(&format!("{port} ok {version}"));
            self.ports.iter().find(is_behind).map_or(Ok(()), |port| Err((port, run.stderr)))
        });
    }

    /// Lets the requests in flight end. The last answer from each edge must be of that version.
    #[track_caller]
    pub fn finish_on(self, version: &str) {
        drop(self.input);
        let run = self.program.wait().ok();
        assert_no_failures(&run);
        for port in self.ports {
            let last = run.stdout.lines().rfind(|line| line.starts_with(&format!("{port} ")));
            assert_eq!(last, Some(&*format!("{port} ok {version}")));
        }
        println!("{} answers, and no failure: {}", run.stdout.lines().count(), heading(&run));
    }
}

fn heading(run: &kit::Run) -> String {
    let whole = format!("{run:?}");
    let arguments = whole.split_once(']').map_or("", |(arguments, _)| arguments);
    arguments.rsplit('/').next().unwrap_or_default().replace(['"', ','], "")
}

#[track_caller]
fn assert_no_failures(run: &kit::Run) {
    let failures: Vec<_> = run.stdout.lines().filter(|line| line.contains(" failed")).collect();
    assert!(
        failures.is_empty(),
        "{} of {} requests by {} failed: {:#?}",
        failures.len(),
        run.stdout.lines().count(),
        heading(run),
        &failures[..failures.len().min(10)]
    );
}

/// A download by curl, whose output is not read until [`Self::finish`].
pub struct Download(Child);

impl Download {
    /// `version` is curl's flag for one of HTTP.
    pub fn begin(fleet: &Scratch, version: &str, host: &str, edge: SocketAddr) -> Self {
        let port = edge.port();
        let mut curl = Command::new("curl");
        curl.args(["-q", "-fsS", "--noproxy", "*", "--max-time", "300", version]);
        curl.arg("--cacert").arg(fleet.path("ca.pem"));
        curl.args(["--resolve", &format!("{host}:{port}:127.0.0.1")]);
        curl.arg(format!("https://{host}:{port}/download"));
        let mut download = Self(curl.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap());
        download.0.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("the download begins");
        download
    }

    /// curl fails if it gets less than the length that was announced.
    #[track_caller]
    pub fn finish(mut self) {
        let rest = io::copy(self.0.stdout.as_mut().unwrap(), &mut io::sink()).unwrap();
        assert!(self.0.wait().unwrap().success(), "the download was cut after {rest} bytes");
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
