//! Whose socket listens on a replica's port. A stranger's would pass its checks and get its traffic.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::keeper::{self, Kept};
use crate::tcp_table::{self, TcpState};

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

/// Those that could get a connection to the address, each as a descriptor's link names it.
fn sockets_at(address: SocketAddr) -> BTreeSet<PathBuf> {
    let listeners =
        tcp_table::tables().flat_map(|all| all.take_while(|it| it.state == TcpState::Listening));
    let takes = |at: SocketAddr| {
        at.port() == address.port() && (at.ip() == address.ip() || at.ip().is_unspecified())
    };
    listeners
        .filter(|it| takes(it.local))
        .map(|it| format!("socket:[{}]", it.inode).into())
        .collect()
}

/// This blocks.
pub fn owner(address: SocketAddr, replica: &Kept) -> PortOwner {
    let (mut foreign, mut own) = (sockets_at(address), None);
    // The program itself nearly always has it. A tree is read twice, as a process may hand it on.
    // A container's is not beneath its keeper.
    let roots = [replica.keeper_pid(), replica.pid].repeat(2);
    let trees = roots.into_iter().flat_map(keeper::descendants);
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
}
