//! Takes each service through the parts of the import, in the order in which they need each other.

use std::collections::{BTreeMap, BTreeSet};

use super::addresses::{self, ComposePeer, Peers};
use super::compose::Compose;
use super::draft::{self, MAX_KEYS, Note, NoteKind, TableDraft};
use super::environment::ComposeEnvironment;
use super::network::{self, Network};
use super::service::ComposeService;
use super::yaml::{LineError, YamlNode};
use super::{check, program, storage};

const MAX_SERVICES: usize = 200;

/// A service's keys that some part of the import reads, or that have nothing to say here.
#[rustfmt::skip]
const KNOWN_KEYS: &[&str] = &[
    "image", "build", "command", "entrypoint", "user", "init", "stop_grace_period", "stop_signal", "healthcheck",
    "environment", "env_file", "ports", "expose", "labels", "depends_on", "links", "volumes",
    "secrets", "configs", "deploy", "scale", "cpus", "mem_limit", "mem_reservation", "pids_limit",
    "container_name", "networks", "restart",
];

pub struct Imported {
    pub project: String,
    pub tables: Vec<TableDraft>,
    /// Those that belong to no table.
    pub notes: Vec<Note>,
}

impl Imported {
    /// With each note as a comment, where it will be seen again.
    pub fn to_toml(&self) -> String {
        let comments =
            |notes: &[Note]| -> String { notes.iter().map(|it| format!("# {it}\n")).collect() };
        let tables =
            self.tables.iter().map(|it| format!("\n{}{}", comments(&it.notes), it.to_toml()));
        format!(
            "{}project = \"{}\"\n{}",
            comments(&self.notes),
            self.project,
            tables.collect::<String>()
        )
    }
}

pub fn dropped(service: Option<&str>, about: &YamlNode, message: String) -> Note {
    Note { kind: NoteKind::Dropped, service: service.map(String::from), line: about.line, message }
}

fn services<'a>(
    root: &'a YamlNode,
    notes: &mut Vec<Note>,
) -> Result<Vec<ComposeService<'a>>, LineError> {
    let all = root.get("services").map_or(&[][..], YamlNode::entries);
    if all.is_empty() {
        return Err(root.error("this is not a Compose file: it has no `services`"));
    } else if all.len() > MAX_SERVICES {
        return Err(root.error(format_args!("the limit is {MAX_SERVICES} services")));
    }
    let mut services = Vec::<ComposeService>::new();
    for (origin, node) in all {
        let name = draft::name(origin);
        let is_awaited = |(_, other): &(String, YamlNode)| {
            let condition = other.get("depends_on").and_then(|it| it.get(origin)?.get("condition"));
            condition
                .is_some_and(|it| it.raw().is_ok_and(|it| it == "service_completed_successfully"))
        };
        let image = node.get("image").and_then(|image| image.raw().ok());
        let why_not = if !node.items_at("profiles").is_empty() {
            "it runs only in a profile"
        } else if node.get("image").or(node.get("build")).is_none() {
            "it has no `image` or `build` of its own; `docker compose config` prints a file without `extends`"
        } else if image.and_then(network::base_name) == Some("traefik") {
            "Tidewall's proxies take Traefik's place"
        } else if let Some(other) = services.iter().find(|other| other.name == name) {
            return Err(node
                .error(format_args!("{origin} and {} would both be named {name}", other.origin)));
        } else {
            services.push(ComposeService {
                origin,
                name,
                node,
                is_job: all.iter().any(is_awaited),
            });
            continue;
        };
        notes.push(dropped(Some(origin), node, format!("the service {origin}: {why_not}")));
    }
    Ok(services)
}

fn begin_draft(service: &ComposeService) -> TableDraft {
    let ComposeService { origin, name, node, is_job } = service;
    let table = format!("{}.{name}", if *is_job { "job" } else { "service" });
    let mut draft = TableDraft { origin: (*origin).into(), table, ..TableDraft::default() };
    if name != origin {
        draft.note(NoteKind::Changed, node, format_args!("it is named {name}"));
    }
    if *is_job {
        let message = format!(
            "others waited for it to end, so it is a job, which runs by `tidewall run {name}`. For a migration, give its command to a service as `before_deploy`"
        );
        draft.note(NoteKind::ToDo, node, message);
    } else if let Some(restart) = node.get("restart")
        && restart.raw().is_ok_and(|rule| !["always", "unless-stopped"].contains(&rule))
    {
        draft.note(
            NoteKind::Changed,
            restart,
            "`restart`: a replica that ends is always started again",
        );
    }
    for (key, node) in node.entries() {
        if !KNOWN_KEYS.contains(&&**key) && !key.starts_with("x-") {
            draft.note(NoteKind::Dropped, node, format_args!("`{key}`"));
        }
    }
    draft
}

pub async fn import(compose: &Compose) -> Result<Imported, LineError> {
    let mut notes = Vec::new();
    for (key, node) in compose.root.entries() {
        let why = match &**key {
            "services" | "version" | "name" | "volumes" | "secrets" | "configs" => continue,
            _ if key.starts_with("x-") => continue,
            "networks" => ": a service reaches those that it `uses`, and none is walled off",
            "include" => ": `docker compose config` prints one file that has them all",
            _ => "",
        };
        notes.push(dropped(None, node, format!("`{key}`{why}")));
    }
    let services = services(&compose.root, &mut notes)?;
    let (mut begun, mut peers) = (Vec::new(), Peers(Vec::new()));
    for service in &services {
        let (mut draft, node) = (begin_draft(service), service.node);
        let environment = ComposeEnvironment::read(compose, node, &mut draft)?;
        let network = Network::read(compose, node, environment.port(), &mut draft)?;
        let (name, aliases) = (service.name.clone(), addresses::aliases(compose, service));
        peers.0.push(ComposePeer { name, aliases, port: network.port, is_job: service.is_job });
        begun.push((service, draft, environment, network));
    }

    let (mut filled, mut calls) = (Vec::new(), BTreeMap::<_, Option<u16>>::new());
    for (service, mut draft, mut environment, network) in begun {
        let node = service.node;
        program::image(compose, service, &mut draft).await?;
        program::commands(compose, service, &peers, &mut draft)?;
        program::resources(compose, node, &mut draft)?;
        environment.readdress(&peers, &mut draft);
        peers.dependencies(node, &mut draft)?;
        environment.write(compose, &mut draft);
        storage::volumes(compose, service, &services, &mut draft)?;
        storage::secrets_and_configs(compose, node, &mut draft)?;
        if !service.is_job {
            storage::image_volumes(compose, node, &mut draft).await;
        }
        if !draft.calls.is_empty() {
            draft.set("uses", draft.calls.keys().cloned().collect::<Vec<_>>(), node);
        }
        for (name, port) in &draft.calls {
            let known = calls.entry(name.clone()).or_default();
            *known = known.or(*port);
        }
        filled.push((service, draft, network));
    }

    let (mut tables, mut claims) = (Vec::new(), BTreeSet::new());
    for (service, mut draft, network) in filled {
        if !service.is_job {
            network.write(service, &calls, &mut claims, &mut draft);
            program::count(compose, service.node, &mut draft)?;
            program::health(compose, service.node, &mut draft)?;
        }
        if draft.is_overfull() {
            return Err(service
                .node
                .error(format_args!("the limit is {MAX_KEYS} settings for a service")));
        }
        check::keep_what_is_valid(&mut draft, &compose.out_dir);
        draft.notes.sort_by_key(|note| (note.kind, note.line));
        tables.push(draft);
    }
    Ok(Imported { project: compose.project()?, tables, notes })
}
