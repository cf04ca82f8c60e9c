//! A real etcd cluster on loopback, with its data in a folder of its own.

use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;

use crate::ports::Ports;
use crate::process::{Signal, signal};
use crate::run::{Run, Running, Scratch};
use crate::tls::TestCa;
use crate::wait::eventually;

pub struct Cluster {
    // First, so that they end before their folder goes.
    members: Vec<Option<Running>>,
    scratch: Scratch,
    ports: Ports,
    scheme: &'static str,
    flags: Vec<String>,
}

impl Cluster {
    /// Three members, without TLS.
    pub fn start() -> Self {
        Self::of(3, &[])
    }

    /// `flags` are for each member.
    pub fn of(size: usize, flags: &[&str]) -> Self {
        Self::launch(Scratch::new("etcdctl"), size, "http", flags)
    }

    /// Three members that demand a client certificate.
    pub fn with_tls() -> Self {
        let (scratch, ca) = (Scratch::new("etcdctl"), TestCa::quick());
        scratch.write("ca.pem", ca.pem());
        scratch.write("member.pem", ca.issue(&["127.0.0.1"]));
        let client = ca.issue(&["client"]);
        let (certificate, key) = client.split_at(client.rfind("-----BEGIN").unwrap());
        scratch.write("client.pem", certificate);
        scratch.write("client.key", key);
        let flags = [
            "--cert-file=member.pem",
            "--key-file=member.pem",
            "--trusted-ca-file=ca.pem",
            "--client-cert-auth",
        ];
        Self::launch(scratch, 3, "https", &flags)
    }

    fn launch(scratch: Scratch, size: usize, scheme: &'static str, flags: &[&str]) -> Self {
        let (members, ports) = ((0..size).map(|_| None).collect(), Ports::claim());
        let flags = flags.iter().map(|flag| (*flag).to_owned()).collect();
        let mut cluster = Self { members, scratch, ports, scheme, flags };
        for member in 0..size {
            cluster.revive(member);
        }
        cluster.await_health();
        cluster
    }

    pub fn url(&self, member: usize) -> String {
        format!("{}://127.0.0.1:{}", self.scheme, self.ports.first + 2 * member as u16)
    }

    fn peer_url(&self, member: usize) -> String {
        format!("http://127.0.0.1:{}", self.ports.first + 2 * member as u16 + 1)
    }

    /// Of all members, with commas between them.
    pub fn urls(&self) -> String {
        (0..self.members.len()).map(|member| self.url(member)).collect::<Vec<_>>().join(",")
    }

    /// For `tidewall dev` and `tidewall ha enable`.
    pub fn arguments(&self) -> Vec<String> {
        let files = [("ca", "ca.pem"), ("cert", "client.pem"), ("key", "client.key")];
        let files = files.into_iter().filter(|_| self.scheme == "https");
        let flag = |(name, file)| format!("--etcd-{name}={}", self.scratch.path(file).display());
        [format!("--etcd={}", self.urls())].into_iter().chain(files.map(flag)).collect()
    }

    #[track_caller]
    pub fn pid(&self, member: usize) -> u64 {
        self.members[member].as_ref().expect("the member runs").pid()
    }

    /// With SIGKILL. Its data stays.
    pub fn kill(&mut self, member: usize) {
        if let Some(mut process) = self.members[member].take()
            && !process.has_ended()
        {
            signal(process.pid(), Signal::SIGKILL);
            process.wait();
        }
    }

    /// It does not wait for the member to answer.
    pub fn revive(&mut self, member: usize) {
        let all = (0..self.members.len()).map(|it| format!("m{it}={}", self.peer_url(it)));
        let mut command = Command::new("etcd");
        command.current_dir(self.scratch.path("")).args(&self.flags).args([
            format!("--name=m{member}"),
            format!("--listen-client-urls={}", self.url(member)),
            format!("--advertise-client-urls={}", self.url(member)),
            format!("--listen-peer-urls={}", self.peer_url(member)),
            format!("--initial-advertise-peer-urls={}", self.peer_url(member)),
            format!("--initial-cluster={}", all.collect::<Vec<_>>().join(",")),
        ]);
        self.members[member] = Some(Running::start(command));
    }

    /// etcd's own TCP relay to the first member, and its URL. Pausing it cuts off only its callers.
    pub fn gateway(&self, port: u16) -> (Running, String) {
        let (address, mut command) = (format!("127.0.0.1:{port}"), Command::new("etcd"));
        command.args(["gateway", "start", "--listen-addr", &address]);
        command.arg(format!("--endpoints=127.0.0.1:{}", self.ports.first));
        let running = Running::start(command);
        eventually("the gateway listens", || TcpStream::connect(&address));
        (running, format!("{}://{address}", self.scheme))
    }

    /// Runs `etcdctl` on the members that have not been killed.
    pub fn control(&self, arguments: &[&str]) -> Run {
        let running = (0..self.members.len()).filter(|member| self.members[*member].is_some());
        let urls = running.map(|member| self.url(member)).collect::<Vec<_>>().join(",");
        let mut command = self.scratch.command(&["--endpoints", &urls]);
        if self.scheme == "https" {
            command.args(["--cacert=ca.pem", "--cert=client.pem", "--key=client.key"]);
        }
        command.args(arguments).env("ETCDCTL_API", "3");
        Running::start(command).wait()
    }

    #[track_caller]
    pub fn await_health(&self) {
        eventually("etcd is healthy", || {
            let run = self.control(&["endpoint", "health"]);
            if run.code == Some(0) { Ok(()) } else { Err(run) }
        });
    }

    /// The member that leads etcd itself.
    #[track_caller]
    pub fn leader(&self) -> usize {
        eventually("etcd has a leader", || {
            let run = self.control(&["endpoint", "status", "--write-out=json"]);
            let all: Vec<Value> = serde_json::from_str(&run.stdout).unwrap_or_default();
            let leads = |it: &&Value| it["Status"]["leader"] == it["Status"]["header"]["member_id"];
            let url = all.iter().find(leads).map(|it| it["Endpoint"].clone()).unwrap_or_default();
            (0..self.members.len()).find(|member| url == self.url(*member)).ok_or(run)
        })
    }
}

impl Drop for Cluster {
    /// SIGTERM would have each wait for another to take over.
    fn drop(&mut self) {
        for member in 0..self.members.len() {
            self.kill(member);
        }
    }
}
