//! A replica's host names as a hosts file, and as the nftables rules that make their addresses lead
//! somewhere. The kernel keeps both, so names work with every daemon down.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddrV4};

use shared::spec::route::Host;
use shared::wire::names::{Dialled, Forward, NETWORK, NamedAddress};

pub const TABLE: &str = "ip tidewall-names";

pub fn hosts(all: &[NamedAddress]) -> impl Iterator<Item = (&Host, Ipv4Addr)> {
    all.iter().flat_map(|it| it.names.iter().map(|name| (name, it.address)))
}

/// It replaces the rules in one step, and open connections go on. `loopback` is where the host's
/// loopback addresses are reached from a container.
pub fn rules<'a>(
    all: impl Iterator<Item = &'a NamedAddress>,
    loopback: Option<Ipv4Addr>,
) -> String {
    let mut script = format!(
        "add table {TABLE}
add chain {TABLE} turn {{ type nat hook output priority -100; }}
add chain {TABLE} refuse {{ type filter hook output priority 0; }}
flush table {TABLE}
add rule {TABLE} refuse ip daddr {NETWORK} reject
"
    );
    for NamedAddress { address, forwards, names: _ } in all {
        for Forward { from, to } in forwards {
            let to = SocketAddrV4::new(
                loopback.filter(|_| to.ip().is_loopback()).unwrap_or(*to.ip()),
                to.port(),
            );
            let from = match from {
                Dialled::Tcp(port) => format!("tcp dport {port}"),
                Dialled::AnyTcp => "tcp dport 1-65535".into(),
                Dialled::Udp(port) => format!("udp dport {port}"),
            };
            let _ =
                writeln!(script, "add rule {TABLE} turn ip daddr {address} {from} dnat to {to}");
        }
    }
    script
}
