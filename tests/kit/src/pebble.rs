//! Pebble, the ACME test CA, on loopback with a DNS server of its own. Every name resolves to
//! 127.0.0.1 until a test says otherwise.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;
use std::sync::Arc;

use serde_json::json;

use crate::http::Connection;
use crate::ports::Ports;
use crate::run::{Running, Scratch};
use crate::tls::TestCa;
use crate::wait::eventually;

pub struct Pebble {
    server: Running,
    _dns: Running,
    /// It signs the certificate of Pebble's own listeners.
    front: Arc<TestCa>,
    ports: Ports,
}

const ACME: u16 = 0;
const MANAGEMENT: u16 = 1;
const DNS: u16 = 2;
const DNS_MANAGEMENT: u16 = 3;

fn address(ports: &Ports, offset: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], ports.first + offset))
}

impl Pebble {
    /// It asks for challenges at `http_port`, and its certificates last `life_seconds`.
    pub fn start(scratch: &Scratch, http_port: u16, life_seconds: u32) -> Self {
        let (ports, front) = (Ports::claim(), TestCa::quick());
        let at = |offset| address(&ports, offset).to_string();
        let mut dns = Command::new("pebble-challtestsrv");
        dns.args(["-dns01", &at(DNS), "-management", &at(DNS_MANAGEMENT), "-defaultIPv6", ""]);
        dns.args(["-http01", "", "-https01", "", "-tlsalpn01", ""]);
        let pem = scratch.write("pebble.pem", front.issue(&["127.0.0.1"]));
        scratch.write("pebble-ca.pem", front.pem());
        let settings = json!({ "pebble": {
            "listenAddress": at(ACME),
            "managementListenAddress": at(MANAGEMENT),
            "certificate": pem,
            "privateKey": pem,
            "httpPort": http_port,
            "tlsPort": ports.first + 4,
            "certificateValidityPeriod": life_seconds,
        }});
        scratch.write("pebble.json", settings.to_string());
        let _dns = Running::start(dns);
        for offset in [DNS, DNS_MANAGEMENT] {
            eventually("the DNS server listens", || TcpStream::connect(address(&ports, offset)));
        }
        Self { server: Self::serve(scratch, &ports), _dns, front, ports }
    }

    fn serve(scratch: &Scratch, ports: &Ports) -> Running {
        let mut command = Command::new("pebble");
        command.arg("-config").arg(scratch.path("pebble.json"));
        command.args(["-dnsserver", &address(ports, DNS).to_string()]);
        // By default it sleeps, refuses good nonces and skips challenges, all at random.
        command.envs([
            ("PEBBLE_VA_NOSLEEP", "1"),
            ("PEBBLE_WFE_NONCEREJECT", "0"),
            ("PEBBLE_AUTHZREUSE", "0"),
        ]);
        let server = Running::start(command);
        for offset in [ACME, MANAGEMENT] {
            eventually("Pebble listens", || {
                TcpStream::connect(address(ports, offset)).map_err(|_| server.so_far())
            });
        }
        server
    }

    /// Calls `meanwhile` while it is down. It comes back with a new root and no accounts.
    #[must_use]
    pub fn restarted(self, scratch: &Scratch, meanwhile: impl FnOnce()) -> Self {
        let Self { server, _dns, front, ports } = self;
        drop(server);
        meanwhile();
        Self { server: Self::serve(scratch, &ports), _dns, front, ports }
    }

    /// The keys of `[proxy.acme]` that name it.
    pub fn keys(&self) -> String {
        let directory = format!("https://{}/dir", address(&self.ports, ACME));
        format!("directory = \"{directory}\"\nca = \"pebble-ca.pem\"\n")
    }

    pub fn address(&self) -> SocketAddr {
        address(&self.ports, ACME)
    }

    /// Of the certificates that it issues, in PEM.
    pub fn root(&self) -> String {
        let management = address(&self.ports, MANAGEMENT);
        let (mut connection, _) = self.front.connect(management, "127.0.0.1").unwrap();
        connection.request("GET", "127.0.0.1", "/roots/0", "").unwrap().body
    }

    /// For clients of those.
    pub fn trust(&self) -> Arc<TestCa> {
        TestCa::trusting(&self.root())
    }

    pub fn direct(&self, host: &str, to: Ipv4Addr) {
        self.tell_dns("/add-a", &json!({ "host": host, "addresses": [to] }).to_string());
    }

    /// To another address on loopback, where no proxy listens.
    pub fn misdirect(&self, host: &str) {
        self.direct(host, Ipv4Addr::new(127, 0, 0, 2));
    }

    pub fn mend(&self, host: &str) {
        self.tell_dns("/clear-a", &json!({ "host": host }).to_string());
    }

    fn tell_dns(&self, path: &str, body: &str) {
        let mut connection = Connection::open(address(&self.ports, DNS_MANAGEMENT)).unwrap();
        assert_eq!(connection.request("POST", "dns", path, body).unwrap().status, 200);
    }

    /// How many lines of its log have this text.
    pub fn count(&self, text: &str) -> usize {
        let log = self.server.so_far();
        log.stdout.lines().chain(log.stderr.lines()).filter(|line| line.contains(text)).count()
    }
}
