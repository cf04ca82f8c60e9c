//! What lies around the hosts: a user's laptop, Debian's archive, and Let's Encrypt.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use kit::hosts::{Host, Hosts, Root};
use kit::pebble::Pebble;
use kit::tls::TestCa;
use kit::{Run, Running, Scratch, eventually};

use crate::{BINARY, scratch};

const LETS_ENCRYPT: &str = "acme-v02.api.letsencrypt.org";
/// apt takes its time on a busy machine.
const LONGEST_COMMAND: Duration = Duration::from_secs(600);

/// Servers on the hosts' switch.
pub struct Servers {
    address: Ipv4Addr,
    running: Vec<Running>,
    files: Scratch,
}

impl Servers {
    /// The hosts' apt gets this as its only source.
    pub fn with_archive(hosts: &Hosts, address: Ipv4Addr) -> Self {
        hosts.wiring().address_the_switch(address);
        let mut servers = Self { address, running: Vec::new(), files: scratch() };
        let mut python = Command::new("python3");
        python.args(["-m", "http.server", "--bind", &address.to_string(), "80", "--directory"]);
        python.arg(format!("{}.apt", Root::Blank.path().display()));
        servers.start(hosts, python, 80);
        for host in hosts.all() {
            let source = format!("deb [trusted=yes] http://{address} ./\n");
            fs::write(host.path("/etc/apt/sources.list"), source).unwrap();
        }
        servers
    }

    fn start(&mut self, hosts: &Hosts, command: Command, port: u16) {
        let switch = hosts.wiring().switch();
        let server = switch.start(command);
        let connect = || TcpStream::connect((self.address, port)).map_err(|_| server.so_far());
        switch.within(|| eventually("the server listens", connect));
        self.running.push(server);
    }

    /// To `coordinator`, Pebble then has the name and the path of Let's Encrypt, so that a fleet
    /// file needs no word of the test. `user` finds `site` at `edge`, and trusts Pebble.
    pub fn add_pebble(
        &mut self,
        hosts: &Hosts,
        coordinator: &Host,
        user: &Host,
        site: &str,
        edge: Ipv4Addr,
    ) -> Pebble {
        let (pebble, root) = hosts.wiring().switch().within(|| {
            let pebble = Pebble::start(&self.files, 80, 86_400);
            pebble.direct(site, edge);
            let root = pebble.root();
            (pebble, root)
        });
        let front = TestCa::quick();
        let pem = self.files.write("front.pem", front.issue(&[LETS_ENCRYPT]));
        let settings = format!(
            "global\n maxconn 100\nlisten front\n mode http\n bind {}:443 ssl crt {}\n \
             http-request replace-path /directory /dir\n server pebble {} ssl verify none\n",
            self.address,
            pem.display(),
            pebble.address()
        );
        let mut haproxy = Command::new("haproxy");
        haproxy.args(["-db", "-f"]).arg(self.files.write("front.cfg", settings));
        self.start(hosts, haproxy, 443);

        // It counts only once `up` has installed ca-certificates.
        let own = "/usr/local/share/ca-certificates";
        coordinator.sh(&format!(
            "mkdir -p {own}; echo '{}' >{own}/front.crt; echo {} {LETS_ENCRYPT} >>/etc/hosts",
            front.pem(),
            self.address
        ));
        user.sh(&format!(
            "mkdir -p /etc/ssl/certs; echo '{root}' >/etc/ssl/certs/ca-certificates.crt
             echo {edge} {site} >>/etc/hosts"
        ));
        pebble
    }
}

/// An ordinary user, who has the binary, the examples and a key.
pub struct User<'a> {
    pub host: &'a Host,
    pub public_key: String,
}

impl<'a> User<'a> {
    pub fn on(host: &'a Host) -> Self {
        host.sh("useradd --create-home --shell /bin/bash me");
        let mut install = Command::new("install");
        install.args(["--strip", BINARY]).arg(host.path("/usr/local/bin/tidewall"));
        let mut copy = Command::new("cp");
        copy.arg("--recursive").arg(kit::repository().join("examples")).arg(host.path("/home/me"));
        for command in [install, copy] {
            Running::start(command).wait().ok();
        }
        fs::write(host.path("/home/me/terminal.py"), include_str!("terminal.py")).unwrap();
        let mut user = Self { host, public_key: String::new() };
        user.public_key = user
            .sh("ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cat .ssh/*.pub")
            .ok()
            .stdout;
        user
    }

    /// Lets the user in as root, and has it know the host's key under `name`.
    pub fn give(&self, host: &Host, name: &str) {
        host.sh(&format!("mkdir -p .ssh; echo '{}' >.ssh/authorized_keys", self.public_key));
        let key = host.sh("cat /etc/ssh/ssh_host_ed25519_key.pub").stdout;
        self.sh(&format!("echo '{name} {key}' >>.ssh/known_hosts")).ok();
    }

    /// With no terminal.
    pub fn start(&self, script: &str) -> Running {
        self.host.start(&format!(
            "setsid --wait runuser --login me -c {}",
            word(&format!("set -e; mkdir -p .ssh; {script}"))
        ))
    }

    pub fn sh(&self, script: &str) -> Run {
        finish(self.start(script))
    }

    /// `dialogue` has each question, or a part of it, followed by its answer.
    pub fn start_typing(&self, command: &str, dialogue: &[&str]) -> Running {
        let words: Vec<_> = [command].iter().chain(dialogue).map(|it| word(it)).collect();
        self.start(&format!("python3 terminal.py {}", words.join(" ")))
    }
}

fn word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Waits for longer than [`Running::wait`] does.
pub fn await_output(running: &mut Running, is_met: impl Fn(&Run) -> bool) {
    let began = Instant::now();
    while !running.has_ended() && !is_met(&running.so_far()) {
        assert!(began.elapsed() < LONGEST_COMMAND, "{:?}", running.so_far());
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub fn finish(mut running: Running) -> Run {
    await_output(&mut running, |_| false);
    running.wait()
}
