//! What WireGuard has, beside the peers that it should have. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use shared::base::ids::NodeId;
use shared::wire::mesh::{MeshPeer, PublicKey};

/// Within the 30 s for which the briefest of NATs keep a UDP flow.
const KEEPALIVE_SECONDS: u16 = 25;
/// A peer that has sent nothing for this long is probed.
const QUIET: Duration = Duration::from_secs(5);
/// Longer than a probe, and the keepalive that answers it where nothing else does.
const SILENT: Duration = Duration::from_secs(30);
/// WireGuard uses no session that is older than 180 s.
const SESSION_LIFE: Duration = Duration::from_secs(190);
/// Two tries at a handshake.
const NEW: Duration = Duration::from_secs(12);

/// As `wg show INTERFACE dump` has it.
#[derive(Default)]
pub struct Device {
    key: String,
    port: Option<u16>,
    peers: BTreeMap<String, DevicePeer>,
}

struct DevicePeer {
    endpoint: Option<SocketAddr>,
    allowed: String,
    /// Seconds since 1970, and 0 before the first.
    handshake: u64,
    received: u64,
    keepalive: Option<u16>,
}

impl Device {
    pub fn parse(dump: &str) -> Self {
        let mut device = Self::default();
        for line in dump.lines() {
            match line.split('\t').collect::<Vec<_>>()[..] {
                [_, key, port, _] => (device.key, device.port) = (key.into(), port.parse().ok()),
                [key, _, endpoint, allowed, handshake, received, _, keepalive] => {
                    let peer = DevicePeer {
                        endpoint: endpoint.parse().ok(),
                        allowed: allowed.into(),
                        handshake: handshake.parse().unwrap_or(0),
                        received: received.parse().unwrap_or(0),
                        keepalive: keepalive.parse().ok(),
                    };
                    device.peers.insert(key.into(), peer);
                }
                _ => {}
            }
        }
        device
    }

    pub fn is_own(&self, key: &PublicKey, port: u16) -> bool {
        self.key == key.as_str() && self.port == Some(port)
    }

    /// The keys of those that it must lose.
    pub fn strangers(&self, wanted: &[MeshPeer]) -> Vec<&str> {
        let wanted: BTreeSet<_> = wanted.iter().map(|it| it.key.as_str()).collect();
        self.peers.keys().map(String::as_str).filter(|it| !wanted.contains(it)).collect()
    }

    /// The sections for `wg addconf`. WireGuard follows a peer to wherever that calls from, which may be the
    /// only way that works. So an endpoint is set again only if it has changed, or the tunnel is down anyway.
    pub fn lacking(
        &self,
        wanted: &[MeshPeer],
        applied: Option<&[MeshPeer]>,
        unreached: &BTreeSet<NodeId>,
    ) -> String {
        let applied: BTreeMap<_, _> =
            applied.into_iter().flatten().map(|it| (it.node, it.endpoint)).collect();
        let mut text = String::new();
        for MeshPeer { node, key, address, endpoint } in wanted {
            let (known, allowed) = (self.peers.get(key.as_str()), format!("{address}/32"));
            let has_moved = applied.get(node).is_some_and(|old| old != endpoint);
            let present = known.and_then(|it| it.endpoint);
            let endpoint = endpoint.filter(|it| {
                present != Some(*it) && (present.is_none() || has_moved || unreached.contains(node))
            });
            let is_whole =
                |it: &DevicePeer| it.allowed == allowed && it.keepalive == Some(KEEPALIVE_SECONDS);
            if endpoint.is_some() || !known.is_some_and(is_whole) {
                let _ = writeln!(text, "[Peer]\nPublicKey = {key}\nAllowedIPs = {allowed}");
                text.extend(endpoint.map(|it| format!("Endpoint = {it}\n")));
                let _ = writeln!(text, "PersistentKeepalive = {KEEPALIVE_SECONDS}");
            }
        }
        text
    }
}

/// When each peer was last heard.
#[derive(Default)]
pub struct Liveness(BTreeMap<NodeId, Heard>);

struct Heard {
    received: u64,
    at: Instant,
    known_since: Instant,
    is_up: bool,
}

impl Liveness {
    /// Returns the addresses to probe.
    pub fn update(
        &mut self,
        wanted: &[MeshPeer],
        device: &Device,
        now: Instant,
        wall: SystemTime,
    ) -> Vec<Ipv4Addr> {
        let (mut before, mut quiet) = (std::mem::take(&mut self.0), Vec::new());
        for peer in wanted {
            let known = device.peers.get(peer.key.as_str());
            let (received, handshake) = known.map_or((0, 0), |it| (it.received, it.handshake));
            let old = before.remove(&peer.node);
            let at = old.as_ref().filter(|it| it.received == received).map_or(now, |it| it.at);
            // Bytes alone prove nothing: handshakes may arrive whose answers do not.
            let session_ends =
                SystemTime::UNIX_EPOCH + Duration::from_secs(handshake) + SESSION_LIFE;
            let is_up = handshake > 0 && wall < session_ends && now - at < SILENT;
            quiet.extend((now - at >= QUIET).then_some(peer.address));
            let known_since = old.map_or(now, |it| it.known_since);
            self.0.insert(peer.node, Heard { received, at, known_since, is_up });
        }
        quiet
    }

    pub fn unreached(&self) -> BTreeSet<NodeId> {
        self.0.iter().filter(|(_, it)| !it.is_up).map(|(node, _)| *node).collect()
    }

    pub fn awaits_new_peer(&self, now: Instant) -> bool {
        self.0.values().any(|it| !it.is_up && now - it.known_since < NEW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(letter: char, endpoint: Option<&str>) -> MeshPeer {
        MeshPeer {
            node: NodeId::from_bits(letter as u64),
            key: format!("{letter}{}=", "A".repeat(42)).parse().unwrap(),
            address: [10, 213, 0, letter as u8].into(),
            endpoint: endpoint.map(|it| it.parse().unwrap()),
        }
    }

    fn device(peer: &MeshPeer, endpoint: &str, handshake: u64, received: u64) -> Device {
        let MeshPeer { key, address, .. } = peer;
        Device::parse(&format!(
            "private\tpublic\t7401\toff\n{key}\t(none)\t{endpoint}\t{address}/32\t{handshake}\t{received}\t9\t25\n"
        ))
    }

    #[test]
    fn a_working_tunnel_is_left_where_its_peer_has_taken_it() {
        let wanted = [peer('B', Some("10.0.0.2:7401"))];
        let (device, none) = (device(&wanted[0], "203.0.113.2:1024", 1, 1), BTreeSet::new());
        assert_eq!(device.lacking(&wanted, None, &none), "");
        assert_eq!(device.lacking(&wanted, Some(&wanted), &none), "");
        let endpoint = "Endpoint = 10.0.0.2:7401\n";
        assert!(device.lacking(&wanted, None, &[wanted[0].node].into()).contains(endpoint));
        assert!(
            device
                .lacking(&wanted, Some(&[peer('B', Some("10.0.0.9:7401"))]), &none)
                .contains(endpoint)
        );
    }

    #[test]
    fn a_removed_peer_goes_and_one_behind_nat_is_never_called() {
        let (old, new) = (peer('B', None), [peer('C', None)]);
        let device = device(&old, "(none)", 0, 0);
        assert_eq!(device.strangers(&new), [old.key.as_str()]);
        let lacking = device.lacking(&new, None, &[new[0].node].into());
        assert!(
            lacking.contains("AllowedIPs = 10.213.0.67/32\n") && !lacking.contains("Endpoint"),
            "{lacking}"
        );
    }

    #[test]
    fn a_tunnel_is_up_only_with_a_session_and_recent_bytes() {
        let (wanted, start, mut liveness) =
            ([peer('B', None)], Instant::now(), Liveness::default());
        let mut look = |second, handshake, received| {
            let (device, passed) =
                (device(&wanted[0], "(none)", handshake, received), Duration::from_secs(second));
            let probed =
                liveness.update(&wanted, &device, start + passed, SystemTime::UNIX_EPOCH + passed);
            (liveness.unreached().is_empty(), !probed.is_empty())
        };
        assert_eq!(look(1, 0, 148), (false, false));
        assert_eq!(look(2, 2, 300), (true, false));
        assert_eq!(look(7, 2, 300), (true, true));
        assert_eq!(look(32, 2, 300), (false, true));
        assert_eq!(look(37, 2, 400), (true, false));
        assert_eq!(look(200, 2, 548), (false, false));
    }
}
