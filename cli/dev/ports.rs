//! Blocks of ports, one for each daemon, that no two `dev` fleets on a machine share.

use std::net::{Ipv4Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use serde::{Deserialize, Serialize};

// Together they stay below Linux's ephemeral ports, which start at 32768.
const FIRST_PORT: u16 = 12_000;
const BLOCK_SIZE: u16 = 250;
const BLOCKS: u16 = 80;

/// Its first port is the daemon's own; the rest are for replicas.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block(u16);

/// An abstract socket: its name is unique within the network namespace, and goes with its process.
pub struct PortLock {
    pub block: Block,
    _socket: UnixListener,
}

impl Block {
    pub fn random() -> Self {
        Self((files::random::random_bits() % u64::from(BLOCKS)) as u16)
    }

    pub fn successors(self) -> impl Iterator<Item = Self> {
        (1..BLOCKS).map(move |step| Self((self.0 % BLOCKS + step) % BLOCKS))
    }

    pub fn daemon_port(self) -> u16 {
        FIRST_PORT + self.0 % BLOCKS * BLOCK_SIZE
    }

    fn last_port(self) -> u16 {
        self.daemon_port() + BLOCK_SIZE - 1
    }

    pub fn replica_ports(self) -> String {
        format!("{}-{}", self.daemon_port() + 1, self.last_port())
    }

    pub fn claim(self, reserved: &[u16]) -> Option<PortLock> {
        if reserved.iter().any(|port| (self.daemon_port()..=self.last_port()).contains(port)) {
            return None;
        }
        let name =
            SocketAddr::from_abstract_name(format!("tidewall-dev-ports-{}", self.daemon_port()))
                .ok()?;
        let socket = UnixListener::bind_addr(&name).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, self.daemon_port())).ok()?;
        Some(PortLock { block: self, _socket: socket })
    }
}
