//! What each proxy will do: the diff between its render now and the one that the plan ends with.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use shared::digest::Digest;
use shared::fleet_file::FleetFile;
use shared::ids::{ReplicaId, Slot};
use shared::plan::{OpCount, ProxyForecast};
use shared::proxy::op::{Capabilities, Op};
use shared::proxy::render::Render;
use shared::service::{Count, ServiceSpec};

use super::drafts::{Draft, Drafts};
use crate::deploy::{Baseline, diff};
use crate::fleet::{Fleet, Settings};
use crate::observed::Observed;
use crate::render::{Contribution, Member, Renderer, Site};

pub fn per_proxy(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    drafts: &Drafts,
    running: &[Draft],
) -> Vec<ProxyForecast> {
    if !drafts.reach_the_edge(running) && drafts.edge.is_none() {
        return Vec::new();
    }
    let (mut before, mut after) = (renderer.clone(), renderer.clone());
    if let Some(spec) = &drafts.proxy {
        after.set_proxy(&Settings {
            proxy: spec.clone(),
            outgoing_certificates: Vec::new(),
            ..fleet.settings().clone()
        });
    }
    for draft in running.iter().filter(|draft| draft.changes_anything()) {
        after.set_service(draft.new.name(), final_contribution(fleet, draft));
    }
    let forecast = |edge: &Arc<crate::fleet::Node>| {
        let report = observed.node(edge.id).proxy().filter(|report| report.basis.worker.is_some());
        let baseline = report.map_or_else(Baseline::default, |report| {
            let mut baseline =
                Baseline::settled(before.render(Site::of(edge)), report.capabilities.clone());
            // A CA file that has left the render stays loaded.
            baseline.inventory.extend(
                report
                    .inventory
                    .iter()
                    .filter(|name| name.kind() == shared::proxy::FileKind::CaFile)
                    .cloned(),
            );
            baseline
        });
        let decision =
            diff(&after.render(Site::of(drafts.edge.as_ref().unwrap_or(edge))), &baseline);
        ProxyForecast {
            name: edge.name.clone(),
            ops: tally(&decision.ops),
            ruling: decision.ruling,
        }
    };
    fleet
        .edges()
        .filter(|edge| drafts.edge.as_ref().is_none_or(|only| only.id == edge.id))
        .map(forecast)
        .collect()
}

fn tally(ops: &[Op]) -> Vec<OpCount> {
    let mut counts = BTreeMap::new();
    for (first, op) in ops.iter().enumerate() {
        counts.entry(op.kind()).or_insert((first, 0)).1 += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, (first, _))| *first);
    counts.into_iter().map(|(kind, (_, count))| OpCount { kind: kind.into(), count }).collect()
}

fn final_contribution(fleet: &Fleet, draft: &Draft) -> Option<Contribution> {
    let new = &draft.new.switched();
    let staying = fleet
        .replicas_of(new.name())
        .filter(|replica| replica.revision == new.run_revision && !replica.phase.is_retiring());
    let staying: BTreeMap<_, _> = staying.map(|r| ((r.slot, r.node), r)).collect();
    let members = draft.final_slots().iter().map(|slot| {
        let kept = staying.get(&(slot.slot, slot.node));
        (kept.and_then(|replica| Member::of(fleet, new, replica)))
            .unwrap_or_else(|| stand_in(&new.spec, slot.slot))
    });
    let members: Vec<_> = members.chain(new.published_externals.iter().cloned()).collect();
    (!new.leaving).then(|| Contribution::new(&new.spec, &new.spec.routes, &members))?
}

/// A replica that does not exist yet. It is the same for as long as the slot runs the same thing.
fn stand_in(spec: &ServiceSpec, slot: Slot) -> Member {
    let digest = Digest::of_json(&(&spec.name, &spec.run, slot));
    let bits = digest.as_bytes().iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
    // From the range that RFC 5737 sets aside for documentation.
    let address =
        SocketAddr::from((Ipv4Addr::new(192, 0, 2, 1), 20_000 + (slot.0 % 10_001) as u16));
    Member::new(ReplicaId::from_bits(bits), address, spec)
}

/// The renders of a fleet that runs `old`, and of the same fleet once it runs `new` alone.
///
/// A global service counts as one replica, and a table that `new` leaves out stays as it is.
pub fn offline(
    old: &FleetFile,
    new: &FleetFile,
    capabilities: Capabilities,
) -> (Baseline, Arc<Render>) {
    let old_spec = |spec: &ServiceSpec| {
        old.services
            .binary_search_by(|old| old.name.cmp(&spec.name))
            .ok()
            .map(|at| &old.services[at])
    };
    let render = |file: &FleetFile| {
        let mut renderer = Renderer::default();
        if let Some(spec) = file.proxy.as_ref().or(old.proxy.as_ref()) {
            renderer.set_proxy(&Settings { proxy: spec.clone(), ..Settings::default() });
        }
        for spec in &file.services {
            let count = |spec: &ServiceSpec| match spec.count {
                Count::Fixed(count) => count,
                Count::Global => 1,
            };
            let member = |slot| {
                let kept = old_spec(spec).filter(|old| old.run == spec.run && slot <= count(old));
                Member { weight: spec.traffic.weight, ..stand_in(kept.unwrap_or(spec), Slot(slot)) }
            };
            let known = old_spec(spec).map(|old| Member::externals(old, &[])).unwrap_or_default();
            let members: Vec<_> =
                (1..=count(spec)).map(member).chain(Member::externals(spec, &known)).collect();
            renderer.set_service(&spec.name, Contribution::new(spec, &spec.routes, &members));
        }
        renderer.render(Site::default())
    };
    (Baseline::settled(render(old), capabilities), render(new))
}
