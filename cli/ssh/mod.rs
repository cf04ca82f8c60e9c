//! The system's `ssh`, run with the user's own configuration.

pub mod shell;
pub mod tunnel;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use shared::base::text::{is_made_of, joined, quoted};

const MAX_DESTINATION_LENGTH: usize = 300;
const KEPT_COMPLAINT_BYTES: u64 = 4 << 10;

/// `HOST`, `USER@HOST` or `ssh://USER@HOST:PORT`. The host may be an alias.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Destination(String);

impl std::str::FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let destination = Self(text.into());
        let (login, host) = (text.trim_start_matches("ssh://"), destination.host());
        // ssh would take a dash for an option, and puts both names into a ProxyCommand's shell.
        if !is_made_of(text, "@.-_:/[]+", MAX_DESTINATION_LENGTH)
            || login.starts_with('-')
            || host.starts_with('-')
            || host.is_empty()
        {
            Err(format!("{} is not HOST, USER@HOST or ssh://USER@HOST:PORT", quoted(text)))
        } else if login == text && host.matches(':').count() == 1 {
            Err(format!("ssh takes a port as ssh://{text}"))
        } else {
            Ok(destination)
        }
    }
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Destination {
    /// Without the user and the port.
    pub fn host(&self) -> &str {
        let address = self.0.trim_start_matches("ssh://").rsplit('@').next().unwrap_or_default();
        match address.strip_prefix('[') {
            Some(rest) => rest.split(']').next().unwrap_or_default(),
            None if self.0.starts_with("ssh://") => address.split(':').next().unwrap_or_default(),
            None => address,
        }
    }
}

/// Whether ssh and sudo have someone to ask.
pub fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

/// What the user's configuration comes to for one destination.
pub struct Config {
    destination: Destination,
    values: BTreeMap<String, String>,
}

impl Config {
    pub fn of(destination: &Destination) -> anyhow::Result<Self> {
        let mut ssh = Command::new("ssh");
        ssh.args(["-G", "-T", "--", &destination.0]).stdin(Stdio::null());
        let output = ssh.output().context("cannot run ssh, which Debian has in openssh-client")?;
        ensure!(output.status.success(), "{}", cause(&String::from_utf8_lossy(&output.stderr)));
        let text = String::from_utf8_lossy(&output.stdout);
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        let values = pairs.map(|(key, value)| (key.into(), value.into())).collect();
        Ok(Self { destination: destination.clone(), values })
    }

    fn is_set(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| !["none", "0"].contains(&value.as_str()))
    }

    fn is_relayed(&self) -> bool {
        self.is_set("proxyjump") || self.is_set("proxycommand")
    }

    /// Where ssh connects to, with IPv4 first. A name behind a jump host is not this machine's to look up.
    pub fn dialled(&self) -> Option<SocketAddr> {
        let (host, port) = (self.values.get("hostname")?, self.values.get("port")?.parse().ok()?);
        if self.is_relayed() {
            return Some(SocketAddr::new(host.parse().ok()?, port));
        }
        (host.as_str(), port).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)
    }

    /// Runs `script` in `sh`, whatever the login shell is, so it must not have a single quote.
    fn command(&self, options: &[String], script: &str) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(["-T", "-a", "-x", "-o", "RemoteCommand=none"]).args(options);
        // The time-out would also run while someone answers a jump host's questions.
        if !(self.is_set("connecttimeout") || self.is_relayed() && has_terminal()) {
            ssh.args(["-o", "ConnectTimeout=15"]);
        }
        if !self.is_set("serveraliveinterval") {
            ssh.args(["-o", "ServerAliveInterval=15"]);
        }
        ssh.args(["--", &self.destination.0, &format!("sh -c '{script}'")]);
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped());
        ssh
    }
}

/// What ssh writes to its standard error. Its questions go to the terminal.
struct Complaints(File);

impl Complaints {
    fn of(ssh: &mut Command) -> anyhow::Result<Self> {
        let file = tempfile::tempfile().context("cannot make a temporary file")?;
        ssh.stderr(file.try_clone()?);
        Ok(Self(file))
    }

    fn text(&self) -> String {
        let length = self.0.metadata().map_or(0, |it| it.len());
        let mut bytes = vec![0; length.min(KEPT_COMPLAINT_BYTES) as usize];
        let _ = self.0.read_exact_at(&mut bytes, length.saturating_sub(KEPT_COMPLAINT_BYTES));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// The last of what a program has said, on one line.
pub fn cause(said: &str) -> String {
    const MOST_LINES: usize = 3;
    let lines = said.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines: Vec<_> = lines.filter(|it| !it.starts_with("Warning: Permanently added")).collect();
    match lines.last() {
        None => "the connection ended".into(),
        // A banner comes before this one.
        Some(last) if last.contains("Permission denied (") => (*last).into(),
        Some(&"Host key verification failed.") if lines.len() == 1 => {
            "its host key has not been accepted; connect once with ssh, and check the key".into()
        }
        Some(_) => joined(&lines[lines.len().saturating_sub(MOST_LINES)..], " "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_never_an_option_or_a_command() {
        for (text, host) in [
            ("a", "a"),
            ("root@a.example.com", "a.example.com"),
            ("me@corp@a", "a"),
            ("root@2001:db8::1", "2001:db8::1"),
            ("ssh://root@a:2222", "a"),
            ("ssh://[2001:db8::1]:2222", "2001:db8::1"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().host(), host);
        }
        let long = "a".repeat(301);
        for text in ["", "-oFoo", "root@-a", "ssh://-a@b", "root@", "a b", "a;b", "$(a)@b", &long] {
            assert!(text.parse::<Destination>().unwrap_err().contains("is not HOST"), "{text}");
        }
        assert!("root@a:22".parse::<Destination>().unwrap_err().ends_with("ssh://root@a:22"));
    }
}
