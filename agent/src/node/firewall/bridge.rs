//! The table `bridge tidewall`. It holds each container to its own addresses, which it could forge with `NET_RAW`.
//!
//! A frame from one replica to another is handed to the host, which routes it. So `inet tidewall` sees it, with or
//! without `br_netfilter`, and can refuse it at once.

use super::Callers;
use super::rules::{Body, braced};
use crate::runtime::docker::attachment::Attachment;

/// The address that a neighbour advertisement is about starts at this bit of it.
const TARGET: u32 = 64;

/// Empty if there is no container.
pub fn table(callers: &Callers) -> String {
    let all = || callers.containers().map(|(_, it)| it);
    let chains = |name| braced(all().map(|it| format!("{0} : goto {name}-{0}", it.port)));
    let (Some(from), Some(to)) = (chains("from"), chains("to")) else { return String::new() };
    let mut body = Body::default();
    body.set("links", "iface_index", all().map(|it| it.port));
    body.set("replicas", "ether_addr", all().map(|it| it.mac));
    for attachment in all() {
        body.chain(&format!("from-{}", attachment.port), sent(attachment));
        body.chain(&format!("to-{}", attachment.port), received(attachment));
    }
    body.hook("entering", "prerouting priority dstnat", [format!("iif vmap {from}")]);
    body.hook("across", "forward priority filter", [format!("oif vmap {to}")]);
    body.hook("leaving", "output priority filter", [format!("oif vmap {to}")]);
    body.0
}

fn sent(Attachment { mac, ipv4, ipv6, bridge_mac, .. }: &Attachment) -> Vec<String> {
    let advertises = "icmpv6 type nd-neighbor-advert";
    let mut rules = vec![
        format!("ether saddr != {mac} drop"),
        format!("arp saddr ether {mac} arp saddr ip {ipv4} accept"),
        "icmpv6 type { nd-router-advert, nd-redirect } drop".into(),
        format!("{advertises} @th,{TARGET},16 0xfe80 accept"),
    ];
    rules.extend(
        ipv6.iter().map(|it| format!("{advertises} @th,{TARGET},128 {:#x} accept", it.to_bits())),
    );
    rules.extend([
        format!("{advertises} drop"),
        format!("ether daddr @replicas meta pkttype set host ether daddr set {bridge_mac}"),
        format!("ip saddr {ipv4} accept"),
        "ip6 saddr fe80::/10 accept".into(),
    ]);
    rules.extend(ipv6.iter().map(|it| format!("ip6 saddr {it} accept")));
    rules.push("drop".into());
    rules
}

fn received(Attachment { mac, .. }: &Attachment) -> [String; 5] {
    [
        format!("ether daddr {mac} accept"),
        // A bridge floods a frame whose link it has forgotten.
        "ether daddr & 01:00:00:00:00:00 == 00:00:00:00:00:00 drop".into(),
        "meta protocol arp accept".into(),
        "icmpv6 type nd-neighbor-solicit accept".into(),
        "iif @links drop".into(),
    ]
}
