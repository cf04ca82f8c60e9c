//! Whose socket listens on a replica's port. A stranger's would pass its checks and get its traffic.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use crate::keeper::{self, Kept};

/// How the kernel's tables say that a socket listens.
const LISTENING: &str = "0A";

/// A file descriptor of the replica's, and the socket that it was seen to be.
#[derive(Debug, Clone)]
pub struct OwnSocket {
    descriptor: PathBuf,
    socket: PathBuf,
}

impl OwnSocket {
    pub fn still_is(&self) -> bool {
        fs::read_link(&self.descriptor).is_ok_and(|socket| socket == self.socket)
    }
}

pub enum PortOwner {
    Replica(OwnSocket),
    Stranger,
    /// Nothing listens, or the replica's processes cannot be looked into.
    Unknown,
}

/// The tables have an address as 32-bit words in the machine's byte order.
fn address_in(field: &str) -> Option<SocketAddr> {
    let (ip, port) = field.split_once(':')?;
    let word = |at| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// Those that could get a connection to the address, each as a descriptor's link names it.
fn sockets_at(address: SocketAddr) -> BTreeSet<PathBuf> {
    let mut sockets = BTreeSet::new();
    for table in
        ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|it| File::open(it).ok())
    {
        for line in BufReader::new(table).lines().skip(1).map_while(Result::ok) {
            let fields: Vec<_> = line.split_whitespace().collect();
            // Listeners come first.
            let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { break };
            let takes = |at: SocketAddr| {
                at.port() == address.port() && (at.ip() == address.ip() || at.ip().is_unspecified())
            };
            if address_in(local).is_some_and(takes) {
                sockets.insert(format!("socket:[{inode}]").into());
            }
        }
    }
    sockets
}

/// This blocks.
pub fn owner(address: SocketAddr, replica: &Kept) -> PortOwner {
    let (mut foreign, mut own) = (sockets_at(address), None);
    // The program itself nearly always has it. A tree is read twice, as a process may hand it on.
    let trees = (0..2).flat_map(|_| keeper::descendants(replica.keeper_pid()));
    let mut processes = [replica.pid as i32].into_iter().chain(trees);
    while !foreign.is_empty() {
        let Some(pid) = processes.next() else {
            let is_gone = sockets_at(address).is_disjoint(&foreign);
            return if is_gone { PortOwner::Unknown } else { PortOwner::Stranger };
        };
        let descriptors = match fs::read_dir(format!("/proc/{pid}/fd")) {
            Ok(descriptors) => descriptors.flatten().map(|entry| entry.path()),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return PortOwner::Unknown,
            Err(_) => continue,
        };
        for descriptor in descriptors {
            match fs::read_link(&descriptor) {
                Ok(socket) if foreign.remove(&socket) => {
                    own = Some(OwnSocket { descriptor, socket })
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return PortOwner::Unknown;
                }
                _ => {}
            }
        }
    }
    own.map_or(PortOwner::Unknown, PortOwner::Replica)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_listener_is_found_at_its_own_address_only() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let socket = fs::read_link(format!("/proc/self/fd/{}", listener.as_raw_fd())).unwrap();
        assert!(sockets_at(address).contains(&socket));
        assert!(!sockets_at(([127, 0, 0, 2], address.port()).into()).contains(&socket));
    }

    #[test]
    fn a_mapped_address_is_its_plain_form() {
        let words = [[0; 4], [0; 4], [0, 0, 0xff, 0xff], [10, 0, 0, 5]];
        let ip = words.map(|word| format!("{:08X}", u32::from_ne_bytes(word))).concat();
        assert_eq!(address_in(&format!("{ip}:1F90")), "10.0.0.5:8080".parse().ok());
        assert_eq!(address_in("0A0:1F90"), None);
    }
}
