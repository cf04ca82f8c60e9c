//! Which local proxies a plan concerns, and what each will serve once it has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use shared::base::ids::{NodeId, ServiceName};
use state::fleet::Fleet;
use state::records::Service;

use super::drafts::Draft;
use crate::proxy::render::LocalService;

/// `changing` is in order of name.
pub fn callers(
    fleet: &Fleet,
    changing: &[&Draft],
    concerns_all: bool,
) -> BTreeMap<NodeId, Vec<LocalService>> {
    let mut used = BTreeMap::<NodeId, BTreeSet<&ServiceName>>::new();
    if concerns_all {
        used.extend(fleet.local_proxies().map(|node| (node.id, BTreeSet::new())));
    }
    for draft in changing {
        let uses = &draft.new.spec.run.uses;
        let had_uses = draft.old.as_ref().is_some_and(|old| !old.spec.run.uses.is_empty());
        let left = draft.old_slots().iter().filter(|_| had_uses).map(|slot| slot.node);
        for node in fleet.callers_of(draft.new.name()).chain(left) {
            used.entry(node).or_default();
        }
        for slot in draft.final_slots().iter().filter(|_| !uses.is_empty()) {
            used.entry(slot.node).or_default().extend(uses);
        }
        if let Some(job) = draft.old.as_ref().filter(|old| old.spec.job.is_some()) {
            for node in job.spec.run.uses.iter().flat_map(|used| fleet.callers_of(used)) {
                used.entry(node).or_default();
            }
        }
        for node in fleet.proxies_for_job(&draft.new).filter(|_| !uses.is_empty()) {
            used.entry(node).or_default().extend(uses);
        }
    }
    let is_changing =
        |name: &ServiceName| changing.binary_search_by(|it| it.new.name().cmp(name)).is_ok();
    let jobs = fleet.jobs().map(|job| -> &Service { job }).filter(|job| !is_changing(job.name()));
    let jobs = jobs
        .chain(changing.iter().map(|draft| &draft.new))
        .filter(|it| it.spec.job.is_some() && !it.leaving);
    let used_by_jobs: BTreeSet<_> = jobs.flat_map(|job| &job.spec.run.uses).collect();
    let calls = |(id, mut used): (NodeId, BTreeSet<_>)| {
        let node = fleet.node(id)?;
        let staying = fleet.runs_on(id).filter(|(name, _)| !is_changing(name));
        used.extend(staying.flat_map(|(_, run)| &run.uses));
        used.extend(
            fleet
                .local_ports_on(id)
                .map(|it| &it.service)
                .filter(|it| used_by_jobs.contains(it) && fleet.keeps_job_ports(id)),
        );
        let calls = |service: &ServiceName| {
            let at = changing.binary_search_by(|it| it.new.name().cmp(service));
            let planned =
                at.ok().map(|at| &changing[at].new).or(fleet.service(service).map(|it| &**it));
            let further = planned.into_iter().flat_map(|it| it.spec.run.ports.further());
            let further: BTreeSet<_> =
                further.map(|it| Some(it.name.clone())).chain([None]).collect();
            let known = fleet.local_port(id, service).into_iter();
            let known: Vec<_> = known.flat_map(|it| LocalService::all_of(it, node)).collect();
            // It gets its port when its first user starts.
            let new = |port| LocalService {
                service: service.clone(),
                port,
                listeners: vec![SocketAddr::new(node.ip_on(fleet.plane()), 0)],
            };
            let call = |port| {
                known.iter().find(|it| it.port == port).cloned().unwrap_or_else(|| new(port))
            };
            further.into_iter().map(call).collect::<Vec<_>>()
        };
        Some((id, used.into_iter().flat_map(calls).collect()))
    };
    used.into_iter().filter_map(calls).collect()
}
