//! What a service's ports ask of a plan.

use shared::api::plan::{Blocker, BlockerCode};
use shared::spec::port::Port;

use super::Proposer;
use super::blockers::blocker;
use super::drafts::Draft;

pub(super) fn check_ports(proposer: &mut Proposer) {
    let staying = proposer.drafts.services.iter().filter(|it| !it.new.leaving);
    let found = staying.flat_map(|it| [reordered(it), taken(proposer, it)]).flatten();
    proposer.blockers.extend(found.collect::<Vec<_>>());
}

/// Old and new replicas share the main backend, in which each would answer for another port.
fn reordered(draft: &Draft) -> Option<Blocker> {
    let (old, new) =
        (&draft.old.as_ref().filter(|it| !it.slots.is_empty())?.spec.run, &draft.new.spec.run);
    let was_main = |port: &&Port| match old.ports.main() {
        Some(main) => main.name == port.name,
        None => old.port_number() == Some(port.number),
    };
    let was_further = |port: &&Port| old.ports.further().any(|it| it.name == port.name);
    let name = draft.new.name();
    let message = match (new.ports.further().find(was_main), new.ports.main().filter(was_further)) {
        (Some(Port { name: port, .. }), _) => {
            format!("{port} is the main port of {name}, so keep it first in `ports`")
        }
        (_, Some(Port { name: port, .. })) => {
            format!("{port} can become the main port of {name} only under a new name")
        }
        (None, None) => return None,
    };
    Some(blocker(BlockerCode::PortsReordered, name, message))
}

fn taken(proposer: &Proposer, draft: &Draft) -> Option<Blocker> {
    let (fleet, name, own) = (proposer.fleet, draft.new.name(), draft.new.spec.run.fixed_ports());
    own.first()?;
    draft.new.slots.iter().find_map(|slot| {
        let running = fleet.services_on(slot.node).into_iter().filter_map(|it| fleet.service(it));
        let drafted = proposer.drafts.services.iter().map(|it| &it.new);
        let drafted = drafted.filter(|it| it.slots.iter().any(|it| it.node == slot.node));
        let mut others = running.map(|it| &**it).chain(drafted).filter(|it| it.name() != name);
        let (other, port) =
            others.find_map(|it| Some((it.name(), it.spec.run.fixed_ports().intersection(&own).next()?.clone())))?;
        let node = fleet.node_name(slot.node);
        let message = format!("{name} needs the port {port} of {node}, as {other} does; keep them apart with `placement`");
        Some(blocker(BlockerCode::PortTaken, name, message))
    })
}
