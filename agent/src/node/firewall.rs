//! An installed host's own nftables table. It drops strangers' connections to the fleet's ports, and
//! accepts nothing on another table's behalf.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use shared::base::text::joined;
use shared::wire::firewall::Firewall;
use shared::wire::replica::WantedReplica;

use crate::nft;
use crate::reports::Reporter;

/// How soon it is back after another program has flushed all rules.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// Making it first means that deleting it never fails.
const DELETE: &str = "table inet tidewall\ndelete table inet tidewall\n";

/// Docker's published ports never reach the `input` hook, so they are filtered ahead of its translation.
fn rules(Firewall { address, ports, members, allow_from }: &Firewall) -> String {
    let networks =
        members.iter().map(ToString::to_string).chain(allow_from.iter().map(ToString::to_string));
    let (v6, v4): (Vec<_>, Vec<_>) = networks.partition(|it| it.contains(':'));
    let elements =
        |all: String| if all.is_empty() { all } else { format!("elements = {{ {all} }}") };
    let [ports, v4, v6] = [joined(ports, ", "), joined(v4, ", "), joined(v6, ", ")].map(elements);
    let family = if address.is_ipv4() { "ip" } else { "ip6" };
    let begins = "tcp flags & (syn | ack) == syn tcp dport @ports jump admit";
    format!(
        r#"{DELETE}table inet tidewall {{
  set ports {{ type inet_service; {ports}
  }}
  set admitted4 {{ type ipv4_addr; flags interval; auto-merge; {v4}
  }}
  set admitted6 {{ type ipv6_addr; flags interval; auto-merge; {v6}
  }}
  chain admit {{
    iifname {{ "lo", "docker0" }} return
    ip saddr @admitted4 return
    ip6 saddr @admitted6 return
    drop
  }}
  chain published {{
    type filter hook prerouting priority mangle;
    {family} daddr {address} {begins}
  }}
  chain input {{
    type filter hook input priority filter;
    {begins}
  }}
}}
"#
    )
}

pub fn remove() -> anyhow::Result<()> {
    super::host_names::remove();
    nft::run(DELETE)
}

/// Those of the interface that has `own`. A connection to another node may come from any of them.
pub fn sources(own: IpAddr) -> BTreeSet<IpAddr> {
    let all = transport::http::address::of_interfaces().unwrap_or_default();
    // An alias is named as in `eth0:1`.
    let all = all.iter().map(|(name, address)| (name.split(':').next(), *address));
    let interface = all.clone().find(|(_, address)| *address == own).map(|(name, _)| name);
    let is_usable = |address: &IpAddr| {
        address.is_ipv4() == own.is_ipv4()
            && !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
    };
    all.filter(|(name, _)| Some(*name) == interface)
        .map(|(_, address)| address)
        .filter(is_usable)
        .chain([own])
        .collect()
}

pub struct FirewallTable {
    reporter: Reporter,
    /// The script that the last wanted set called for.
    script: Option<String>,
}

impl FirewallTable {
    pub fn new(reporter: Reporter) -> Self {
        Self { reporter, script: None }
    }

    /// Before any of these replicas starts.
    pub fn follow(&mut self, mut firewall: Option<Firewall>, replicas: &[WantedReplica]) {
        let listening = replicas.iter().flat_map(WantedReplica::tcp_addresses).map(|it| it.port());
        if let Some(firewall) = &mut firewall {
            firewall.ports.extend(listening);
        }
        let script = firewall.as_ref().map_or(DELETE.into(), rules);
        if self.script.as_ref() != Some(&script) {
            self.script = Some(script);
            self.load();
        }
    }

    pub fn repair(&self) {
        let has_failed = self.reporter.current().host.firewall_problem.is_some();
        if self.script.as_ref().is_some_and(|it| it != DELETE)
            && (has_failed || nft::run("list chain inet tidewall admit\n").is_err())
        {
            self.load();
        }
    }

    fn load(&self) {
        let Some(script) = &self.script else { return };
        let problem =
            nft::run(script).err().filter(|_| script != DELETE).map(|error| format!("{error:#}"));
        self.reporter.edit_host(|host| host.firewall_problem = problem);
    }
}
