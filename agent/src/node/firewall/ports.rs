//! Which TCP ports are guarded. The proxy gets its orders apart from the wanted set, so it may listen on a port
//! before the set has that, and after the set has dropped it.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use shared::wire::Fence;

#[derive(Default)]
pub struct GuardedPorts {
    /// Those of the wanted set, and its fence.
    wanted: (Fence, BTreeSet<u16>),
    /// Those of the proxy's orders that are newer than that.
    announced: (Fence, BTreeSet<u16>),
    present: BTreeSet<u16>,
}

impl GuardedPorts {
    pub fn want(&mut self, fence: Fence, ports: BTreeSet<u16>) {
        self.wanted = (fence, ports);
    }

    pub fn announce(&mut self, fence: Fence, ports: Vec<u16>) {
        self.announced.0 = fence;
        self.announced.1.extend(ports);
    }

    /// Beside a proxy that has these listeners.
    pub fn settle(&mut self, listeners: &[SocketAddr]) -> &BTreeSet<u16> {
        if self.wanted.0.covers(self.announced.0) {
            self.announced.1.clear();
        }
        // One at every address is an edge's, for all, and may have the number that a local port had.
        let local = listeners.iter().filter(|it| !it.ip().is_unspecified()).map(SocketAddr::port);
        let lingering = local.filter(|it| self.present.contains(it));
        self.present =
            self.wanted.1.iter().chain(&self.announced.1).copied().chain(lingering).collect();
        &self.present
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_port_is_guarded_for_as_long_as_the_proxy_may_listen_on_it() {
        let (mut ports, mut fence) = (GuardedPorts::default(), Fence::default());
        let mut next = || {
            fence.generation.0 += 1;
            fence
        };
        let guarded = |ports: &mut GuardedPorts, listeners: &[&str]| {
            let listeners: Vec<_> = listeners.iter().map(|it| it.parse().unwrap()).collect();
            Vec::from_iter(ports.settle(&listeners).iter().copied())
        };
        let late = next();
        ports.announce(next(), vec![2]);
        ports.want(late, [1].into());
        assert_eq!(guarded(&mut ports, &["10.0.0.1:80"]), [1, 2]);
        ports.want(next(), [1].into());
        assert_eq!(guarded(&mut ports, &["10.0.0.1:80", "10.0.0.1:2"]), [1, 2]);
        assert_eq!(guarded(&mut ports, &["10.0.0.1:80", "0.0.0.0:2"]), [1]);
    }
}
