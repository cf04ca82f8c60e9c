//! What `status` warns of in a fleet that runs as it was asked to.

use std::cell::LazyCell;

use shared::spec::volume::VolumeId;
use shared::wire::workload::ImageVolume;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Service;

use crate::placement::{Room, Rule};

/// Of each kind.
const SHOWN: usize = 10;

pub fn warnings(fleet: &Fleet, observed: &Observed) -> Vec<String> {
    let room = LazyCell::new(|| Room::new(fleet, observed));
    let concentrated = |service: &Service| {
        let [first, rest @ ..] = &service.slots[..] else { return None };
        if rest.is_empty()
            || rest.iter().any(|it| it.node != first.node)
            || !service.can_move()
            || service.leaving
        {
            return None;
        }
        room.candidates(&Rule::of(&service.spec))
            .find(|it| it.node.id != first.node && it.fits(service.spec.run.reserve))?;
        Some(format!(
            "every replica of {} is on {}, whose loss would take it down; `tidewall rebalance` spreads them",
            service.name(),
            fleet.node_name(first.node)
        ))
    };
    let mut warnings: Vec<_> =
        fleet.services().filter_map(|it| concentrated(it)).take(SHOWN).collect();

    let hosts = || {
        fleet
            .nodes_by_name()
            .filter_map(|node| Some((&node.name, &observed.node(node.id).report()?.host)))
    };
    let unlisted = hosts().flat_map(|(_, host)| &host.image_volumes).filter(|it| !it.is_left);
    let unlisted = unlisted.filter(|it| {
        fleet
            .service(&it.kept_as.service)
            .is_none_or(|service| !service.spec.scratch.contains(&it.at))
    });
    let warning = |it: &ImageVolume| {
        let VolumeId { service, slot, .. } = &it.kept_as;
        it.problem.clone().unwrap_or_else(|| format!("{service}/{slot} has data in {}, which its next replica would not get; list that path under `volumes` or `scratch`", it.at))
    };
    warnings.extend(unlisted.take(SHOWN).map(warning));

    let leader = observed.coordinator_hosts.iter().find(|it| it.is_leader && !fleet.may_go_back());
    if let Some(own) = leader.and_then(|it| it.installation.as_ref()?.build()) {
        let behind = hosts().filter_map(|(name, host)| {
            let (theirs, own) = (&host.installation.as_ref()?.build()?.version, &own.version);
            theirs.is_older_than(own).then(|| {
                format!("{name} has Tidewall {theirs}, and the coordinator {own}; run `tidewall upgrade` with that package")
            })
        });
        warnings.extend(behind.take(SHOWN));
    }

    if !fleet.settings().has_firewall && hosts().any(|(_, host)| !host.firewall_sources.is_empty())
    {
        warnings.push("any host on the network can reach the replicas, and each replica every other. Once every agent is upgraded, run `tidewall mesh enable`, or `tidewall firewall enable` for no mesh".into());
    }
    let open = hosts().filter_map(|(name, host)| {
        Some(format!(
            "the firewall of {name} is not in force, so replicas may be open to strangers and to each other: {}",
            host.firewall_problem.as_ref()?
        ))
    });
    warnings.extend(open.take(SHOWN));
    warnings.extend(super::mesh::warnings(fleet, observed));
    warnings
}
