//! The nftables table that keeps the mesh's addresses to the mesh.

use std::collections::BTreeSet;
use std::net::IpAddr;

use shared::base::text::joined;
use shared::spec::edge::Network;
use shared::wire::mesh::{INTERFACE, WantedMesh};
use shared::wire::replica::{WantedReplica, WantedSet};

use super::interface::MTU;
use crate::program::output_of;

/// Making it first means that deleting it never fails.
pub const DELETE: &str = "table ip tidewall-mesh\ndelete table ip tidewall-mesh\n";
const IP_AND_TCP_HEADERS: u16 = 40;

/// `allow_from` is outside the mesh, and reaches replicas at the same ports of the host's address.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Doors {
    sources: Vec<Network>,
    ports: BTreeSet<u16>,
}

impl Doors {
    pub fn of(set: &WantedSet) -> Self {
        let sources = set.firewall.iter().flat_map(|it| &it.allow_from);
        let sources: Vec<_> = sources.filter(|it| !it.as_str().contains(':')).cloned().collect();
        let own =
            set.mesh.as_ref().filter(|_| !sources.is_empty()).map(|it| IpAddr::from(it.address));
        let listeners = set.replicas.iter().flat_map(WantedReplica::tcp_addresses);
        Self {
            sources,
            ports: listeners.filter(|it| Some(it.ip()) == own).map(|it| it.port()).collect(),
        }
    }
}

/// Linux takes a packet for any of its addresses on any interface, so a neighbour could reach the mesh's.
/// Containers have a larger MTU and addresses of their own, which the last two chains make up for.
pub fn script(
    WantedMesh { network, address, .. }: &WantedMesh,
    host: IpAddr,
    doors: &Doors,
) -> String {
    let door = if host.is_ipv4() && !doors.ports.is_empty() {
        let (sources, ports) = (joined(&doors.sources, ", "), joined(&doors.ports, ", "));
        format!(
            "  set allowed {{ type ipv4_addr; flags interval; auto-merge; elements = {{ {sources} }}; }}
  chain doors {{
    type nat hook prerouting priority -101;
    ip saddr @allowed ip daddr {host} tcp dport {{ {ports} }} dnat to {address}
  }}
"
        )
    } else {
        String::new()
    };
    let clamp =
        format!("tcp flags & syn == syn tcp option maxseg size set {}", MTU - IP_AND_TCP_HEADERS);
    format!(
        r#"{DELETE}table ip tidewall-mesh {{
{door}  chain guard {{
    type filter hook prerouting priority raw;
    iifname "{INTERFACE}" ip daddr != {address} drop
    iifname != {{ "{INTERFACE}", "lo" }} ip saddr {network} drop
    iifname != {{ "{INTERFACE}", "lo", "docker0" }} ip daddr {network} drop
  }}
  chain segments {{
    type filter hook forward priority mangle;
    iifname "{INTERFACE}" {clamp}
    oifname "{INTERFACE}" {clamp}
  }}
  chain source {{
    type nat hook postrouting priority 99;
    oifname "{INTERFACE}" ip saddr != {address} snat to {address}
  }}
}}
"#
    )
}

pub async fn load(script: &str) -> anyhow::Result<()> {
    output_of("nft", &["-f", "-"], script).await.map(drop)
}

/// Another program may have flushed all rules.
pub async fn are_loaded() -> bool {
    output_of("nft", &["list", "chain", "ip", "tidewall-mesh", "guard"], "").await.is_ok()
}
