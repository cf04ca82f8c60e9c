//! What an operator must see before ending a hold: the store beside what adopting would make of it.

use std::collections::BTreeSet;

use shared::api::recovery::{Difference, HoldReport, Resolution};
use shared::base::ids::ServiceName;
use shared::base::proxy_text::{ROUTES_MAP, map_entries};
use shared::base::text::{counted, joined};
use shared::base::units::Now;
use shared::haproxy::names::{Endpoint, is_last_resort};
use shared::spec::service::Count;
use state::fleet::Fleet;
use state::records::{Admission, Duty, Lifecycle, Node};

use super::{NodeAnswer, NodeAnswers, answers, resolve};

const NAMED: usize = 5;
const NOTHING: &str = "-";

pub fn compare(stored: &Fleet, node_answers: &NodeAnswers, now: Now) -> HoldReport {
    let Some(hold) = stored.hold() else { return HoldReport::default() };
    let mut running = stored.clone();
    resolve(&mut running, node_answers, &Default::default(), Resolution::Adopt, now);
    let fleets = [stored, &running];
    let mut differences = Vec::new();
    let mut note = |subject: String, [stored, running]: [Option<String>; 2]| {
        if stored != running {
            let [stored, running] = [stored, running].map(|it| it.unwrap_or(NOTHING.into()));
            differences.push(Difference { subject, stored, running });
        }
    };
    let table = |fleet: &Fleet| Some(format!("revision {}", fleet.settings().proxy_revision));
    note("[proxy]".into(), fleets.map(table));
    let nodes: BTreeSet<_> = fleets.iter().flat_map(|it| it.nodes()).map(|it| &it.name).collect();
    for name in nodes {
        let describe = |fleet: &Fleet| fleet.node_named(name.as_str()).map(|it| describe_node(it));
        note(format!("node {name}"), fleets.map(describe));
    }
    let services = fleets.iter().flat_map(|fleet| fleet.services()).map(|service| service.name());
    for name in services.collect::<BTreeSet<_>>() {
        note(format!("service {name}"), fleets.map(|fleet| describe_service(fleet, name)));
    }
    HoldReport {
        hold: Some(hold.cause.to_string()),
        differences,
        warnings: warnings(&running, node_answers),
    }
}

fn some_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.len().saturating_sub(NAMED) {
        0 => joined(items, ", "),
        more => format!("{} and {more} more", joined(&items[..NAMED], ", ")),
    }
}

fn describe_node(node: &Node) -> String {
    let state = match (node.lifecycle, node.admission, node.duty) {
        (Lifecycle::Expected, ..) => "expected",
        (_, _, Duty::OutOfService) => "out of service",
        (_, Admission::Open, _) => "open",
        _ => "cordoned",
    };
    let labels = shared::spec::placement::shown_labels(&node.grant.labels);
    joined([node.host.address.to_string(), state.into()].into_iter().chain(labels), ", ")
}

fn describe_service(fleet: &Fleet, name: &ServiceName) -> Option<String> {
    let service = fleet.service(name).filter(|service| !service.leaving)?;
    let nodes: BTreeSet<_> = service.slots.iter().map(|slot| fleet.node_name(slot.node)).collect();
    let place = if nodes.is_empty() { String::new() } else { format!(" on {}", some_of(nodes)) };
    Some(format!(
        "revision {}, {}{place}",
        service.revision,
        counted(service.slots.len(), "replica")
    ))
}

/// `fleet` has adopted all that it can.
fn warnings(fleet: &Fleet, node_answers: &NodeAnswers) -> Vec<String> {
    let mut warnings = Vec::new();
    for (id, answer) in node_answers {
        if let Err(why) = answer {
            let name = fleet.node_name(*id);
            warnings.push(format!("{name} is taken to be as the store has it: {why}"));
        }
    }
    for (id, answer) in answers(node_answers) {
        let name = fleet.node_name(id);
        if fleet.node(id).is_none() {
            warnings.push(format!(
                "the node at {} cannot be adopted; start its agent with a fresh join token afterwards",
                answer.host.address
            ));
            continue;
        }
        let running = answer.report.workloads.replicas.iter().filter(|it| it.pid.is_some());
        let unknown: Vec<_> =
            running.map(|it| it.id).filter(|id| fleet.replica(*id).is_none()).collect();
        if !unknown.is_empty() {
            let unknown = some_of(unknown);
            warnings
                .push(format!("{name} runs {unknown}, which no record explains; they will stop"));
        }
        warnings.extend(unexplained_routing(fleet, answer).map(|it| format!("{name} {it}")));
    }
    for service in fleet.services().filter(|service| !service.leaving) {
        if !service.older_runs.is_empty() {
            warnings.push(format!(
                "{} is between two versions; adopted, it goes on to revision {} with no roll-back",
                service.name(),
                service.revision
            ));
        }
        if let Count::Fixed(count) = service.count
            && service.slots.len() < count as usize
        {
            warnings.push(format!(
                "only {} of the {count} slots of {} were found; `tidewall scale` places the others",
                service.slots.len(),
                service.name()
            ));
        }
    }
    warnings
}

fn unexplained_routing(fleet: &Fleet, answer: &NodeAnswer) -> impl Iterator<Item = String> {
    let render = answer.render.as_ref();
    let routes = render.and_then(|render| render.files().get(ROUTES_MAP));
    let claims = routes.into_iter().flat_map(|file| map_entries(file.text()));
    let claims = claims.map(|(key, _)| key.strip_suffix('/').unwrap_or(key));
    let routes: Vec<_> = claims.filter(|claim| fleet.claimants(claim).next().is_none()).collect();
    let servers = render.into_iter().flat_map(|it| it.backends()).flat_map(|(_, it)| &it.servers);
    let unknown = servers.filter(|(name, _)| {
        let endpoint = Endpoint::of_server(name).filter(|_| !is_last_resort(name));
        endpoint.is_some_and(|it| fleet.replica(it.replica).is_none())
    });
    let hosts: BTreeSet<_> = unknown.map(|(_, server)| server.address.ip()).collect();
    let routes = (!routes.is_empty())
        .then(|| format!("serves {}, which no record explains; that will end", some_of(routes)));
    let hosts = (!hosts.is_empty()).then(|| {
        format!(
            "routes to unknown replicas on {}; that will end. If a node there joined after the \
             backup, first give its agent this coordinator's address",
            some_of(hosts)
        )
    });
    routes.into_iter().chain(hosts)
}
