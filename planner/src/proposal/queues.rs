//! Who will be queued by a plan, and for how long at most; or why requests will fail instead.

use shared::api::plan::ChangeKind;
use shared::api::plan::{ActionKind, PlannedQueue, QueueLimit};
use shared::haproxy::render::RenderFormat;
use state::fleet::Fleet;
use state::observed::Observed;

use super::drafts::Draft;
use crate::handover::queue_layers;

/// Returns the queues, and a warning for each service that would need one and gets none.
pub fn planned(
    fleet: &Fleet,
    observed: &Observed,
    running: &[Draft],
) -> (Vec<PlannedQueue>, Vec<String>) {
    let (mut queues, mut warnings) = (Vec::new(), Vec::new());
    for draft in running.iter().filter(|draft| leaves_a_gap(fleet, draft)) {
        let (name, limit) = (draft.new.name(), draft.new.spec.queue);
        let layers = queue_layers(fleet, observed, &[name]);
        let why_not = match &layers {
            _ if limit.is_none() => Some("it has `queue = false`".to_owned()),
            Err(_) if fleet.settings().render_format < RenderFormat::V2 => {
                Some("`tidewall proxy upgrade` has not been run".to_owned())
            }
            Err(proxy) => Some(format!(
                "the HAProxy of {} cannot run the queue's Lua script",
                fleet.node_name(*proxy)
            )),
            Ok(_) => None,
        };
        let mut queued = Vec::<QueueLimit>::new();
        for member in layers.iter().flatten().flatten().filter(|it| it.service != *name) {
            let drafted = running.iter().find(|it| *it.new.name() == member.service);
            let service =
                drafted.map(|it| &it.new).or(fleet.service(&member.service).map(|it| &**it));
            let limit = service.and_then(|it| it.spec.queue);
            queued.extend(limit.map(|limit| QueueLimit { service: member.service.clone(), limit }));
        }
        queued.extend(limit.map(|limit| QueueLimit { service: name.clone(), limit }));
        if let Some(why) = why_not {
            queued.clear();
            warnings.push(format!(
                "{name} stops before it starts again, and requests fail in between, because {why}"
            ));
        }
        let idle_limit = fleet.settings().proxy.client_timeout;
        let is_routed =
            |it: &&QueueLimit| fleet.service(&it.service).is_some_and(|it| it.has_backend());
        if let Some(QueueLimit { service, .. }) =
            queued.iter().filter(is_routed).find(|it| it.limit > idle_limit)
        {
            warnings.push(format!(
                "a WebSocket or a stream that waits for {service} is refused after {idle_limit}, which is `timeouts.client` in [proxy]"
            ));
        }
        let restarted: Vec<_> = fleet.restarted_with(name).cloned().collect();
        if !(queued.is_empty() && restarted.is_empty()) {
            queues.push(PlannedQueue { service: name.clone(), queued, restarted });
        }
    }
    (queues, warnings)
}

/// Whether it stops a replica whose requests no other can take.
fn leaves_a_gap(fleet: &Fleet, draft: &Draft) -> bool {
    let (Some(old), new) = (&draft.old, &draft.new) else { return false };
    let is_persistent = new.spec.run.persistent || old.spec.run.persistent;
    let moves_with_lender = draft.kind == ChangeKind::Move && !new.spec.run.borrowed.is_empty();
    let may_all_stop = moves_with_lender || new.spec.update.unavailable as usize >= new.slots.len();
    if !(is_persistent || may_all_stop) || new.leaving || !fleet.is_proxied(new) {
        return false;
    }
    let replaced = draft.steps().iter().filter(|(_, kind)| *kind == ActionKind::Replace).count();
    let is_pooled = is_persistent && fleet.is_called(new.name()) && new.spec.has_plain_tcp();
    let is_last = new.spec.traffic.externals.is_empty()
        && replaced >= old.slots.len()
        && (may_all_stop || old.slots.len() == 1);
    replaced > 0 && (is_pooled || is_last)
}
