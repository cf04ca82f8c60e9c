//! What each proxy will do: the diff between its render now and the one that the plan ends with.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use shared::api::plan::{ActionKind, ChangeKind, OpCount, ProxyForecast};
use shared::base::digest::Digest;
use shared::base::ids::{ReplicaId, Slot};
use shared::base::proxy_text::FileKind;
use shared::fleet_file::FleetFile;
use shared::haproxy::names::is_last_resort;
use shared::haproxy::op::{Capabilities, Op};
use shared::haproxy::render::Render;
use shared::spec::service::{Count, ServiceSpec};
use shared::wire::node::NodeRole;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Node, ProxyServer, Service, Settings};

use super::drafts::{Draft, Drafts};
use super::local_forecast;
use crate::proxy::diff::{Baseline, judge};
use crate::proxy::render::{Contribution, Renderer, Site};

pub fn per_proxy(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    drafts: &Drafts,
    running: &[Draft],
) -> Vec<ProxyForecast> {
    let changing: Vec<_> = running.iter().filter(|draft| draft.changes_anything()).collect();
    let (callers, reaches_edges) = (
        local_forecast::callers(fleet, &changing, drafts.render_format.is_some()),
        drafts.reach_the_edge(running) || drafts.edge.is_some(),
    );
    if !reaches_edges && callers.is_empty() {
        return Vec::new();
    }
    // A queue that is shut now opens whatever the plan does.
    let renderer = &*renderer.without_queues();
    let only_moves =
        !changing.is_empty() && changing.iter().all(|draft| draft.kind == ChangeKind::Move);
    let [mut before, mut after] = if only_moves {
        around_moves(fleet, renderer, &changing)
    } else {
        around_deployment(fleet, renderer, drafts, &changing)
    };
    for name in callers
        .values()
        .flatten()
        .map(|call| &call.service)
        .collect::<std::collections::BTreeSet<_>>()
    {
        let draft = changing.iter().find(|draft| draft.new.name() == name);
        let unchanged =
            || fleet.service(name).filter(|_| !fleet.is_called(name)).map(Draft::moving);
        if let Some(draft) = draft.copied().or(unchanged().as_ref()) {
            let (new, servers) = final_servers(fleet, draft);
            after.set_called(name, Some(Contribution::for_calls(&new.spec, &servers)));
        }
    }
    let forecast = |edge: &Arc<Node>| {
        let report = observed.node(edge.id).proxy().filter(|report| report.basis.worker.is_some());
        let baseline = report.map_or_else(Baseline::default, |report| {
            let mut baseline = Baseline::settled(
                before.render(Site::of(fleet, edge)),
                report.capabilities.clone(),
            );
            // A CA file that has left the render stays loaded.
            baseline.inventory.extend(
                report.inventory.iter().filter(|name| name.kind() == FileKind::CaFile).cloned(),
            );
            baseline
        });
        let mut site = Site::of(fleet, drafts.edge.as_ref().unwrap_or(edge));
        site.calls = callers.get(&edge.id).cloned().unwrap_or(site.calls);
        let (reload_decision, ops) = judge(&after.render(site), &baseline);
        let starts =
            !edge.has_role(NodeRole::Edge) && fleet.local_ports_on(edge.id).next().is_none();
        ProxyForecast { name: edge.name.clone(), ops: tally(&ops), reload_decision, starts }
    };
    let edges = fleet.edges().filter(|edge| {
        callers.contains_key(&edge.id)
            || (reaches_edges && drafts.edge.as_ref().is_none_or(|only| only.id == edge.id))
    });
    // One that is left with no calls only stops.
    let locals =
        callers.iter().filter(|(_, calls)| !calls.is_empty()).filter_map(|(id, _)| fleet.node(*id));
    let mut locals: Vec<_> = locals.filter(|node| !node.has_role(NodeRole::Edge)).collect();
    locals.sort_by_key(|node| &node.name);
    edges.chain(locals).map(forecast).collect()
}

fn around_deployment(
    fleet: &Fleet,
    renderer: &Renderer,
    drafts: &Drafts,
    changing: &[&Draft],
) -> [Renderer; 2] {
    let mut after = renderer.sketch();
    if let Some(spec) = &drafts.proxy {
        after.set_proxy(&Settings {
            proxy: spec.clone(),
            outgoing_certificates: Vec::new(),
            ..fleet.settings().clone()
        });
    }
    if let Some(render_format) = drafts.render_format {
        after.set_proxy(&Settings { render_format, ..fleet.settings().clone() });
    }
    for draft in changing {
        after.set_service(draft.new.name(), final_contribution(fleet, draft));
    }
    [renderer.clone(), after]
}

/// A move changes nothing but servers, so these hold only those that come and go, and one that stays.
fn around_moves(fleet: &Fleet, renderer: &Renderer, changing: &[&Draft]) -> [Renderer; 2] {
    let [mut before, mut after] = [(); 2].map(|()| renderer.without_services());
    for draft in changing.iter().filter(|draft| draft.new.has_backend()) {
        let (service, steps, stand_in) = (&draft.new, draft.steps(), stand_ins(&draft.new.spec));
        let old = steps.iter().filter(|(_, kind)| *kind != ActionKind::Start);
        let old = old.filter_map(|(slot, _)| {
            let mut replicas = fleet.replicas_on(draft.old.as_ref()?.home_of(slot.slot)?);
            let replica = replicas.find(|it| {
                it.slot == slot.slot && it.service == *service.name() && it.phase.is_rendered()
            })?;
            ProxyServer::of(fleet.node(replica.node)?, service, replica)
        });
        let new = steps
            .iter()
            .filter(|(_, kind)| *kind != ActionKind::Stop)
            .map(|(slot, _)| stand_in(slot.slot));
        let staying = (service.slots.len() > new.clone().count()).then(|| stand_in(Slot(0)));
        for (renderer, mut servers) in
            [(&mut before, old.collect::<Vec<_>>()), (&mut after, new.collect())]
        {
            servers.extend(staying.clone());
            renderer.set_service(
                service.name(),
                Contribution::new(&service.spec, &service.published, &servers),
            );
        }
    }
    [before, after]
}

/// A replica counts as one server, though it may have two.
fn tally(ops: &[Op]) -> Vec<OpCount> {
    let mut counts = BTreeMap::new();
    let is_for_last_resort = |op: &Op| op.server().is_some_and(|at| is_last_resort(&at.server));
    for (first, op) in ops.iter().filter(|op| !is_for_last_resort(op)).enumerate() {
        counts.entry(op.kind()).or_insert((first, 0)).1 += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, (first, _))| *first);
    counts.into_iter().map(|(kind, (_, count))| OpCount { kind: kind.into(), count }).collect()
}

fn final_contribution(fleet: &Fleet, draft: &Draft) -> Option<Contribution> {
    let (new, servers) = final_servers(fleet, draft);
    (!new.leaving).then(|| Contribution::new(&new.spec, &new.spec.routes, &servers))?
}

fn final_servers(fleet: &Fleet, draft: &Draft) -> (Service, Vec<ProxyServer>) {
    let new = draft.new.switched();
    let staying = fleet
        .replicas_of(new.name())
        .filter(|replica| replica.revision == new.run_revision && !replica.phase.is_retiring());
    let staying: BTreeMap<_, _> = staying.map(|r| ((r.slot, r.node), r)).collect();
    let stand_in = stand_ins(&new.spec);
    let servers = draft.final_slots().iter().map(|slot| {
        let kept = staying.get(&(slot.slot, slot.node));
        (kept.and_then(|replica| ProxyServer::of(fleet.node(replica.node)?, &new, replica)))
            .unwrap_or_else(|| stand_in(slot.slot))
    });
    let servers: Vec<_> = servers.chain(new.published_externals.iter().cloned()).collect();
    drop(stand_in);
    (new, servers)
}

/// Replicas that do not exist yet. Each is the same for as long as its slot runs the same thing.
fn stand_ins(spec: &ServiceSpec) -> impl Fn(Slot) -> ProxyServer {
    let digest = Digest::of_json(&(&spec.name, &spec.run));
    let bits = digest.as_bytes().iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
    let first =
        ProxyServer::new(ReplicaId::from_bits(bits), (Ipv4Addr::UNSPECIFIED, 0).into(), spec);
    move |slot| {
        // From the range that RFC 5737 sets aside for documentation.
        let address =
            SocketAddr::from((Ipv4Addr::new(192, 0, 2, 1), 20_000 + (slot.0 % 10_001) as u16));
        ProxyServer {
            slot: Some(slot),
            ..first.sibling(ReplicaId::from_bits(bits.wrapping_add(slot.0.into())), address)
        }
    }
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
            let (fresh, earlier) =
                (stand_ins(spec), old_spec(spec).map(|old| (old, stand_ins(old))));
            let server = |slot| {
                let kept =
                    earlier.as_ref().filter(|(old, _)| old.run == spec.run && slot <= count(old));
                ProxyServer {
                    weight: spec.traffic.weight,
                    ..kept.map_or(&fresh, |(_, earlier)| earlier)(Slot(slot))
                }
            };
            let known =
                old_spec(spec).map(|old| ProxyServer::externals(old, &[])).unwrap_or_default();
            let servers: Vec<_> =
                (1..=count(spec)).map(server).chain(ProxyServer::externals(spec, &known)).collect();
            renderer.set_service(&spec.name, Contribution::new(spec, &spec.routes, &servers));
        }
        renderer.render(Site::default())
    };
    (Baseline::settled(render(old), capabilities), render(new))
}
