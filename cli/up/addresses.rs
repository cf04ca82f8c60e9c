//! At which address each host is reached by the others.

use std::net::IpAddr;

use transport::http::address::is_private;

use super::facts::Facts;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Public(IpAddr),
    /// Others reach it at an address that it does not have, as on AWS.
    Mapped {
        own: IpAddr,
        public: IpAddr,
    },
    Private(IpAddr),
}

/// What the user has said of one host.
#[derive(Default, Clone, Copy)]
pub struct Given {
    pub address: Option<IpAddr>,
    pub public_address: Option<IpAddr>,
}

impl Reach {
    pub fn at(own: IpAddr) -> Self {
        if is_private(own) { Self::Private(own) } else { Self::Public(own) }
    }

    pub fn own(self) -> IpAddr {
        let (Self::Public(own) | Self::Mapped { own, .. } | Self::Private(own)) = self;
        own
    }

    /// What other hosts call.
    pub fn outer(self) -> IpAddr {
        self.mapping().unwrap_or(self.own())
    }

    pub fn mapping(self) -> Option<IpAddr> {
        if let Self::Mapped { public, .. } = self { Some(public) } else { None }
    }

    pub fn is_private(self) -> bool {
        matches!(self, Self::Private(_))
    }

    /// `others` are the rest of the hosts.
    pub fn of(host: &Facts, given: Given, others: &[&Facts]) -> Result<Self, String> {
        let own = match given.address {
            Some(address) if address.is_loopback() || host.addresses.contains(&address) => address,
            Some(address) => return Err(format!("{address} is not one of its addresses")),
            None => best_address(host).ok_or("it has no address that another host could reach")?,
        };
        let found = || mapping(host, others).filter(|_| given.address.is_none() && is_private(own));
        Ok(match given.public_address.or_else(found) {
            Some(public) if public != own => Self::Mapped { own, public },
            _ => Self::at(own),
        })
    }
}

/// IPv4 first, since every host has a way there. Then a public one, and then the one that SSH used.
fn best_address(host: &Facts) -> Option<IpAddr> {
    let reached_at = host.reached_at.map(|it| it.ip());
    let rank = |it: &IpAddr| (it.is_ipv6(), is_private(*it), Some(*it) != reached_at);
    host.addresses.iter().copied().min_by_key(rank)
}

/// A router that forwards only SSH gives itself away by another port, or by leading to several hosts.
fn mapping(host: &Facts, others: &[&Facts]) -> Option<IpAddr> {
    let (dialled, reached_at) = (host.dialled?, host.reached_at?);
    let is_shared = others.iter().any(|it| it.dialled.is_some_and(|it| it.ip() == dialled.ip()));
    let is_mapped =
        dialled.is_ipv4() && !is_private(dialled.ip()) && dialled.port() == reached_at.port();
    (is_mapped && !is_shared).then_some(dialled.ip())
}

/// By the usual sizes of such networks. Masks do not tell: a cloud's host may have a /32.
fn are_neighbours(one: IpAddr, other: IpAddr) -> bool {
    match (one, other) {
        (IpAddr::V4(one), IpAddr::V4(other)) => {
            let shared = if one.octets()[0] == 192 { 3 } else { 2 };
            one.octets()[..shared] == other.octets()[..shared]
        }
        (IpAddr::V6(one), IpAddr::V6(other)) => one.segments()[..3] == other.segments()[..3],
        _ => false,
    }
}

/// Whether the host has an address in the same private network.
pub fn is_beside(host: &Facts, address: IpAddr) -> bool {
    is_private(address) && host.addresses.iter().any(|own| are_neighbours(*own, address))
}

/// The first host's address in a private network that all the others are in too.
pub fn shared_network(first: &Facts, others: &[&Facts]) -> Option<IpAddr> {
    let mut own = first.addresses.iter().copied().filter(|address| is_private(*address));
    own.find(|address| others.iter().all(|other| is_beside(other, *address)))
}

pub fn has_private(host: &Facts) -> bool {
    host.addresses.iter().copied().any(is_private)
}
