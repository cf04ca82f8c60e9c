//! The kernel's tables of this host's TCP sockets. Reading them blocks.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TcpState {
    Listening,
    /// The peer has closed its side.
    CloseWait,
    Other,
}

pub struct TcpSocket {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub state: TcpState,
    pub inode: u64,
}

/// One for IPv4 and one for IPv6. Each begins with its listeners.
pub fn tables() -> impl Iterator<Item = impl Iterator<Item = TcpSocket>> {
    let files =
        ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|it| File::open(it).ok());
    files.map(|it| BufReader::new(it).lines().map_while(Result::ok).filter_map(|it| socket_in(&it)))
}

fn socket_in(line: &str) -> Option<TcpSocket> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, peer, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let state = match state {
        "0A" => TcpState::Listening,
        "08" => TcpState::CloseWait,
        _ => TcpState::Other,
    };
    let (local, peer) = (address_in(local)?, address_in(peer)?);
    Some(TcpSocket { local, peer, state, inode: inode.parse().ok()? })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_address_is_its_plain_form() {
        let words = [[0; 4], [0; 4], [0, 0, 0xff, 0xff], [10, 0, 0, 5]];
        let ip = words.map(|word| format!("{:08X}", u32::from_ne_bytes(word))).concat();
        assert_eq!(address_in(&format!("{ip}:1F90")), "10.0.0.5:8080".parse().ok());
        assert_eq!(address_in("0A0:1F90"), None);
    }
}
