//! Whether HAProxy could listen where a render has it listen.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};

use anyhow::Context;
use nix::sys::socket::{setsockopt, sockopt};
use shared::spec::settings::Listen;

/// Whether a listener on `[::]` takes IPv4 clients too. Beside one on `0.0.0.0` it does not.
fn is_dual(address: &SocketAddr, all: &BTreeSet<SocketAddr>) -> bool {
    address.ip() == Ipv6Addr::UNSPECIFIED && !all.contains(&Listen::any(address.port()).0)
}

fn try_bind(address: &SocketAddr, is_dual: bool) -> std::io::Result<()> {
    if address.ip() != Ipv6Addr::UNSPECIFIED || is_dual {
        return TcpListener::bind(address).map(drop);
    }
    let socket = tokio::net::TcpSocket::new_v6()?;
    socket.set_reuseaddr(true)?;
    setsockopt(&socket, sockopt::Ipv6V6Only, &true)?;
    socket.bind(*address)
}

/// `own` are those that the running HAProxy has bound.
///
/// HAProxy's own check does not bind, and a reload that cannot bind closes the live ports for
/// about two seconds. This socket has no SO_REUSEPORT, so another HAProxy is found too.
pub fn check(binds: &BTreeSet<SocketAddr>, own: &BTreeSet<SocketAddr>) -> anyhow::Result<()> {
    let is_ours = |address: &SocketAddr| {
        let overlaps = |bound: &SocketAddr| {
            let is_any = bound.ip().is_unspecified() || address.ip().is_unspecified();
            let shares_family = bound.is_ipv4() == address.is_ipv4()
                || is_dual(bound, own)
                || is_dual(address, binds);
            bound.ip() == address.ip() || (is_any && shares_family)
        };
        own.iter().any(|bound| bound.port() == address.port() && overlaps(bound))
    };
    for address in binds {
        match try_bind(address, is_dual(address, binds)) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && is_ours(address) => {}
            bound => bound.with_context(|| format!("cannot listen on {address}"))?,
        }
    }
    Ok(())
}
