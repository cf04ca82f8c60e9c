//! What a plan needs of a fleet that is being upgraded: agents that can do it, and proxies that
//! have this version's format of configuration.

use std::collections::BTreeSet;

use shared::api::plan::{BlockerCode, ChangeKind};
use shared::base::text::joined;
use shared::haproxy::render::RenderFormat;
use shared::spec::edge::ProxySpec;
use shared::spec::service::{Probe, ServiceSpec, default_queue, default_restart_after};
use shared::spec::template::{Hole, Template};
use shared::wire::node::{Feature, NodeRole};
use state::fleet::Fleet;
use state::records::{Node, Target};

use super::Proposer;
use super::blockers::blocker;

const SHOWN_NODES: usize = 5;

/// Each with the key that asks for it.
fn features_of(spec: &ServiceSpec) -> impl Iterator<Item = (Feature, &'static str)> {
    let run = &spec.run;
    let has_full_names = run.uses.iter().chain([&spec.name]).any(|it| it.project().is_some())
        || run.secret_versions.keys().any(|it| it.project().is_some());
    let needs = [
        (has_full_names, Feature::Projects, "project"),
        (!run.ports.is_empty(), Feature::Names, "ports"),
        (run.cluster, Feature::Names, "cluster"),
        (!spec.aliases.is_empty(), Feature::Names, "aliases"),
        (
            !run.borrowed.is_empty()
                || run.volumes.values().any(|it| it.read_only || it.from_image),
            Feature::SharedVolumes,
            "volumes",
        ),
        (run.stop_signal.is_some(), Feature::StopSignal, "stop_signal"),
        (
            run.health.restart_after != default_restart_after(),
            Feature::RestartAfter,
            "health.restart_after",
        ),
        (run.http2.is_some(), Feature::Http2Checks, "protocol"),
        (
            run.container.iter().any(|it| !it.image.layers().is_empty()),
            Feature::ImageLayers,
            "image",
        ),
        (run.shipped_files().next().is_some(), Feature::ShippedFiles, "files"),
        (
            run.env.values().flat_map(Template::holes).any(|it| matches!(it, Hole::SecretInUrl(_))),
            Feature::UrlFilter,
            "|url",
        ),
        (run.health.probe == Probe::Image, Feature::ContainerOptions, "health.image"),
        (!run.mounts.is_empty(), Feature::HostMounts, "mounts"),
    ];
    let option = run.container.as_ref().and_then(|it| it.options.sandbox.set_keys().next());
    let needs = needs.into_iter().filter(|(is_needed, ..)| *is_needed);
    (needs.map(|(_, feature, key)| (feature, key)))
        .chain(option.map(|key| (Feature::ContainerOptions, key.name)))
}

fn service_key_beyond_v1(spec: &ServiceSpec) -> Option<&'static str> {
    let keys = [
        (spec.traffic.sticky, "sticky"),
        (spec.run.http2.is_some(), "protocol"),
        (spec.queue.is_some() && spec.queue != default_queue(), "queue"),
        (!spec.restart_with.is_empty(), "restart_with"),
    ];
    keys.into_iter().find_map(|(is_set, key)| is_set.then_some(key))
}

fn proxy_key_beyond_v1(spec: &ProxySpec) -> Option<&'static str> {
    spec.proxy_protocol.then_some("proxy_protocol")
}

/// `None` if they all have it.
pub(crate) fn lacking<'a>(
    nodes: impl Iterator<Item = &'a Node>,
    feature: Feature,
) -> Option<String> {
    let old: Vec<_> = nodes.filter(|node| !node.features.contains(&feature)).collect();
    let more = if old.len() > SHOWN_NODES { " and others" } else { "" };
    let names = joined(old.iter().take(SHOWN_NODES).map(|node| &node.name), ", ");
    (!old.is_empty())
        .then(|| format!("needs a newer agent; upgrade Tidewall on {names}{more} first"))
}

/// What an agent must support to join.
pub fn features_in_use(fleet: &Fleet) -> BTreeSet<Feature> {
    let own = fleet.services().flat_map(|it| features_of(&it.spec)).map(|(feature, _)| feature);
    let is_upgraded = fleet.settings().render_format > RenderFormat::V1;
    own.chain(is_upgraded.then_some(Feature::Forwarding))
        .chain(fleet.settings().has_firewall.then_some(Feature::Firewall))
        .chain(fleet.settings().mesh.map(|_| Feature::Mesh))
        .chain(fleet.settings().isolates_replicas.then_some(Feature::Isolation))
        .chain(fleet.ca().rotation.is_some().then_some(Feature::CaRotation))
        .collect()
}

pub(crate) fn check_versions(proposer: &mut Proposer) {
    let (fleet, drafts) = (proposer.fleet, &proposer.drafts);
    let nodes = || fleet.nodes_by_name().map(|node| -> &Node { node });
    // An upgrade that is still running may yet be rolled back.
    let is_v1 = fleet.settings().render_format < RenderFormat::V2
        || fleet.running_operations().any(|it| it.previous.render_format.is_some());
    let due = |target: &dyn std::fmt::Display, key| {
        let advice = match lacking(nodes(), Feature::Forwarding) {
            Some(why) => format!(", which {why}, and then run `tidewall proxy upgrade`"),
            None => "; run `tidewall proxy upgrade` first".into(),
        };
        let message = format!("`{key}` of {target} needs the proxies' new configuration{advice}");
        blocker(BlockerCode::UpgradeDue, target, message)
    };

    let mut found = Vec::new();
    found.extend(drafts.own.iter().flat_map(|own| own.version_blockers(fleet)));
    let key = drafts.proxy.as_deref().and_then(proxy_key_beyond_v1);
    found.extend(key.filter(|_| is_v1).map(|key| due(&Target::ProxyTable, key)));
    for draft in drafts.services.iter().filter(|it| it.kind != ChangeKind::Move && !it.new.leaving)
    {
        let (service, name) = (&draft.new, draft.new.name());
        found.extend(
            service_key_beyond_v1(&service.spec).filter(|_| is_v1).map(|key| due(name, key)),
        );
        // An older agent would delete what the new volume is to take over.
        let homes = draft
            .old_slots()
            .iter()
            .filter_map(|it| fleet.node(it.node))
            .filter(|_| draft.gains_volume_in_container());
        found.extend(lacking(homes.map(|it| &**it), Feature::ImageVolumes).map(|why| {
            blocker(BlockerCode::AgentTooOld, name, format!("a new volume of {name} {why}"))
        }));
        // A fail-over, or a new label, may put it on any worker.
        let workers =
            nodes().filter(|it| it.has_role(NodeRole::Worker) && !service.spec.run.uses.is_empty());
        let nameless = lacking(workers, Feature::Names);
        proposer
            .warnings
            .extend(nameless.map(|why| format!("for {name} to reach services by name, it {why}")));
        let standby = service.has_standby().then_some((Feature::Copies, "standby"));
        for (feature, key) in features_of(&service.spec).chain(standby) {
            // Edges are sent names too.
            let concerned =
                nodes().filter(|it| feature == Feature::Projects || it.has_role(NodeRole::Worker));
            if let Some(why) = lacking(concerned, feature) {
                found.push(blocker(
                    BlockerCode::AgentTooOld,
                    name,
                    format!("`{key}` of {name} {why}"),
                ));
            }
        }
    }
    proposer.blockers.extend(found);
}
