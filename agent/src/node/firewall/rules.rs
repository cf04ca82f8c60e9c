//! The table `inet tidewall`, and its rules against strangers.
//!
//! A packet that is on its way while the table is replaced may find the old sets empty. So the last look-up before
//! a refusal is always one that must match.

use std::fmt::Display;
use std::net::IpAddr;

use shared::base::text::joined;
use shared::wire::firewall::Firewall;

use super::{Callers, isolation};

/// How nftables spells a version of IP. Its `name` also ends the names of its sets.
#[derive(Clone, Copy, PartialEq)]
pub struct Family {
    pub name: &'static str,
    pub hops: &'static str,
    pub kind: &'static str,
}

pub const FAMILIES: [Family; 2] = [
    Family { name: "ip", hops: "ttl", kind: "ipv4_addr" },
    Family { name: "ip6", hops: "hoplimit", kind: "ipv6_addr" },
];

impl Family {
    pub fn has(self, address: &IpAddr) -> bool {
        address.is_ipv4() == (self == FAMILIES[0])
    }
}

/// The text of a table's sets and chains.
#[derive(Default)]
pub struct Body(pub String);

/// `None` if there are none, which nftables has no way to write.
pub fn braced(items: impl IntoIterator<Item = impl Display>) -> Option<String> {
    let all = joined(items, ", ");
    (!all.is_empty()).then(|| format!("{{ {all} }}"))
}

impl Body {
    pub fn set(&mut self, name: &str, kind: &str, items: impl IntoIterator<Item = impl Display>) {
        let elements = braced(items).map(|it| format!("    elements = {it}\n")).unwrap_or_default();
        self.0 += &format!("  set {name} {{\n    type {kind}\n{elements}  }}\n");
    }

    /// One set for each family.
    pub fn addresses(&mut self, name: &str, all: impl IntoIterator<Item = IpAddr>) {
        let all = Vec::from_iter(all);
        for family in FAMILIES {
            let own = all.iter().filter(|it| family.has(it));
            self.set(&format!("{name}-{}", family.name), family.kind, own);
        }
    }

    pub fn chain(&mut self, name: &str, rules: impl IntoIterator<Item = impl Display>) {
        let rules = joined(rules.into_iter().map(|it| format!("    {it}\n")), "");
        self.0 += &format!("  chain {name} {{\n{rules}  }}\n");
    }

    /// A chain that the kernel runs at `place`, such as `input priority filter`.
    pub fn hook(&mut self, name: &str, place: &str, rules: impl IntoIterator<Item = String>) {
        self.chain(name, [format!("type filter hook {place};")].into_iter().chain(rules));
    }
}

/// The same rule for each family.
pub fn for_both(rule: impl Fn(&str) -> String) -> [String; 2] {
    FAMILIES.map(|family| rule(family.name))
}

pub fn table(firewall: &Firewall, callers: &Callers) -> String {
    let Firewall { addresses, ports, members, allow_from, isolation } = firewall;
    let mut body = Body::default();
    body.set("ports", "inet_service", ports);
    body.addresses("own", addresses.iter().copied());
    let networks =
        members.iter().map(ToString::to_string).chain(allow_from.iter().map(ToString::to_string));
    let (v6, v4): (Vec<_>, Vec<_>) = networks.partition(|it| it.contains(':'));
    for (family, all) in FAMILIES.into_iter().zip([v4, v6]) {
        let kind = format!("{}; flags interval; auto-merge", family.kind);
        body.set(&format!("admitted-{}", family.name), &kind, all);
    }

    let mut admit = vec![r#"iifname { "lo", "docker0" } return"#.to_owned()];
    if isolation.is_some() {
        // The other nodes mark their replicas' calls only to the addresses that they know.
        admit.extend(for_both(|ip| {
            format!("{ip} daddr != @own-{ip} {ip} saddr @nodes-{ip} goto refuse")
        }));
    }
    admit.extend(for_both(|ip| format!("{ip} saddr @admitted-{ip} return")));
    body.chain("admit", admit.into_iter().chain(["drop".into()]));

    let begins = "tcp flags & (syn | ack) == syn tcp dport @ports jump admit";
    // Docker's published ports never reach the `input` hook, so they are filtered ahead of its translation.
    let published = for_both(|ip| format!("{ip} daddr @own-{ip} {begins}"));
    body.hook("published", "prerouting priority mangle", published);
    body.hook("input", "input priority filter", [begins.into()]);
    if let Some(rights) = isolation {
        isolation::add(&mut body, rights, callers);
    }
    body.0
}
