//! The names of new nodes. Hosts from one image often have the same host name.

use std::collections::BTreeSet;
use std::net::IpAddr;

use shared::base::ids::NodeName;

use super::Host;
use crate::up::facts::FleetNode;

/// The name that the user gave, else the host's own, else what SSH calls it, else one with a number.
pub fn choose(hosts: &[Host], nodes: &[FleetNode]) -> Vec<Result<NodeName, String>> {
    let is_new = |host: &Host| host.facts.as_ref().is_ok_and(|it| it.membership.is_none());
    let own_name = |host: &Host| {
        let name = host.facts.as_ref().ok()?.host_name.to_lowercase();
        name.parse::<NodeName>().ok().filter(|_| !name.starts_with("localhost"))
    };
    let given: BTreeSet<_> = hosts.iter().filter_map(|host| host.name.as_ref()).collect();
    let mut taken: BTreeSet<_> = nodes.iter().map(|node| node.name.clone()).collect();
    let mut choose = |host: &Host| {
        if !is_new(host) {
            return Err("it is a node already".to_owned());
        }
        let own = own_name(host);
        let is_unique = hosts.iter().filter(|it| is_new(it) && own_name(it) == own).count() == 1;
        let dialled = Some(host.destination.host()).filter(|it| it.parse::<IpAddr>().is_err());
        let dialled = dialled.and_then(|it| it.split('.').next()?.to_lowercase().parse().ok());
        let stem: String = own.as_ref().map_or("node", NodeName::as_str).chars().take(50).collect();
        let numbered = (1..).filter_map(|number: u32| format!("{stem}-{number}").parse().ok());
        let mut candidates =
            own.clone().filter(|_| is_unique).into_iter().chain(dialled).chain(numbered);
        let name = match &host.name {
            Some(name) if taken.contains(name) => {
                return Err(format!("another node has the name {name}"));
            }
            Some(name) => name.clone(),
            None => (candidates.find(|name| !taken.contains(name) && !given.contains(name)))
                .expect("there are more numbers than nodes"),
        };
        taken.insert(name.clone());
        Ok(name)
    };
    hosts.iter().map(&mut choose).collect()
}
