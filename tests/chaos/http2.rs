//! Node's HTTP/2 client, on one connection for as long as the proxy lets it.

use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};

pub const NODE: &str = "/usr/bin/node";

pub struct Http2 {
    node: Child,
    outcomes: BufReader<ChildStdout>,
}

impl Http2 {
    pub fn start(proxy: SocketAddr, host: &str) -> Self {
        let mut command = Command::new(NODE);
        command.arg(kit::repository().join("tests/chaos/http2.js"));
        command.args([&proxy.to_string(), host]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut node = command.spawn().unwrap();
        Self { outcomes: BufReader::new(node.stdout.take().unwrap()), node }
    }

    pub fn post(&mut self, path: &str) -> io::Result<()> {
        let mut outcome = String::new();
        self.node.stdin.as_mut().unwrap().write_all(format!("{path}\n").as_bytes())?;
        self.outcomes.read_line(&mut outcome)?;
        match outcome.trim_end() {
            "200" => Ok(()),
            why => Err(io::Error::other(why)),
        }
    }
}

impl Drop for Http2 {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.node.wait();
    }
}
