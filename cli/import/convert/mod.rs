//! A loaded Compose project as the tables of a fleet file. This takes the services through the
//! parts of the import, in the order in which those need each other.

mod addresses;
mod binds;
mod calls;
mod check;
mod dockerfile;
mod draft;
mod environment;
mod grants;
mod image;
mod jobs;
mod known;
mod nested;
mod options;
mod ports;
mod program;
mod resources;
mod routes;
mod scan;
mod secrets;
mod service;
mod storage;
mod traefik;
mod traefik_setup;
mod unread;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use calls::Calls;
use draft::{MAX_KEYS, Note, NoteKind, TableDraft};
use environment::Environment;
use image::{Image, LocalImages};
use ports::Ports;
use program::Program;
use secrets::SecretNames;
use service::Service;
use shared::fleet_file::FileError;
use traefik_setup::TraefikSetup;

use super::load::Project;
use super::load::source::relative;

/// The fleet file that is to be written.
pub struct Target {
    /// Without links.
    pub dir: PathBuf,
    pub stem: String,
}

impl Target {
    fn way_to(&self, path: &Path) -> String {
        if path.is_absolute() { relative(&self.dir, path) } else { path.to_string_lossy().into() }
    }
}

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

    /// Files to write beside the fleet file.
    pub fn attachments(&self) -> impl Iterator<Item = &(String, String)> {
        self.tables.iter().flat_map(|table| &table.attachments)
    }
}

async fn read_services<'a>(
    compose: &'a Project,
    project: &str,
    notes: &mut Vec<Note>,
) -> Result<(Vec<Service<'a>>, Vec<TableDraft>), FileError> {
    let (all, mut docker) = (&compose.services, LocalImages::new());
    let (mut services, mut drafts) = (Vec::<Service>::new(), Vec::new());
    let has_routers = all.iter().any(|(_, node)| traefik::has_router(node));
    for (origin, node) in all {
        let mut leave_out = |why| {
            let message = format!("the service {origin}: {why}");
            notes.push(Note::new(NoteKind::Dropped, Some(origin), &node.position, message));
        };
        if has_routers && traefik_setup::is_traefik(node)? {
            leave_out("Tidewall's proxies take Traefik's place");
            continue;
        }
        let Some(image) = Image::read(node, all, &mut docker).await? else {
            leave_out("it has no `image`, and no `build` on this machine");
            continue;
        };
        let (name, is_job) = (draft::name(origin), jobs::is_awaited_to_end(origin, all));
        if let Some(other) = services.iter().find(|other| other.name == name) {
            return Err(node
                .error(format_args!("{origin} and {} would both be named {name}", other.origin)));
        }
        let table = format!("{}.{name}", if is_job { "job" } else { "service" });
        let mut draft = TableDraft {
            origin: origin.clone(),
            table,
            project: project.into(),
            ..TableDraft::default()
        };
        if name != *origin {
            draft.note(NoteKind::Changed, node, format_args!("it is named {name}"));
        }
        let (program, environment) = (Program::read(node)?, Environment::read(node, &mut draft)?);
        let mounts = storage::mounts_of(node, all)?;
        services.push(Service { origin, name, node, is_job, image, program, environment, mounts });
        drafts.push(draft);
    }
    Ok((services, drafts))
}

/// Ports, routes, health and `uses`, and the variables, some of which depend on those.
fn connect(
    services: &[Service],
    compose: &Project,
    out: &Target,
    drafts: &mut [TableDraft],
) -> Result<(), FileError> {
    let calls = Calls::find(services, &compose.root, out, drafts)?;
    let setup = TraefikSetup::read(compose)?;
    let (mut all_ports, mut claims) = (Vec::new(), BTreeSet::new());
    for (index, (service, draft)) in services.iter().zip(&mut *drafts).enumerate() {
        let traefik = traefik::read(service, &setup, draft)?;
        let labelled: Vec<_> = traefik.routes.iter().map(|route| route.port).collect();
        let ports = Ports::of((index, service), &calls, &labelled, &compose.root, draft)?;
        if !service.is_job {
            let routed = routes::write(service, &ports, &traefik, &mut claims, draft);
            ports.write(service, &routed, draft);
            service.program.write_health(service, ports.may_listen(), draft)?;
        }
        all_ports.push(ports);
    }
    let uses = calls.uses(services, &all_ports, drafts);
    let secrets =
        SecretNames::choose(services.iter().map(|it| (&*it.name, it.environment.secrets())));
    let main_port = |index: usize| all_ports[index].tcp().next().map(|port| port.number);
    for (index, (service, draft)) in services.iter().zip(drafts).enumerate() {
        calls.write_names(index, service, all_ports[index].may_listen(), draft);
        service.environment.write(main_port(index), &secrets, out, draft);
        for &used in &uses[index] {
            draft.push("uses", services[used].name.as_str(), service.node);
        }
    }
    Ok(())
}

pub async fn convert(compose: &Project, out: &Target) -> Result<Imported, FileError> {
    let (project, mut notes) = (draft::name(&compose.name), unread::of_project(compose)?);
    let (services, mut drafts) = read_services(compose, &project, &mut notes).await?;
    for (service, draft) in services.iter().zip(&mut drafts) {
        let node = service.node;
        service.image.write(node, out, draft)?;
        service.program.write(node, draft);
        options::write(node, draft)?;
        resources::write(node, draft)?;
        if !service.is_job {
            resources::count(node, draft)?;
        }
        grants::write(node, &compose.root, out, draft)?;
        unread::of_service(service, draft)?;
    }
    connect(&services, compose, out, &mut drafts)?;
    storage::write(&services, &compose.root, out, &mut drafts)?;
    for (service, draft) in services.iter().zip(&mut drafts).filter(|(it, _)| !it.is_job) {
        storage::write_image_volumes(service, draft)?;
    }
    jobs::run_before_deploys(&services, &mut drafts);
    for (service, draft) in services.iter().zip(&mut drafts) {
        if draft.is_overfull() {
            return Err(service
                .node
                .error(format_args!("the limit is {MAX_KEYS} settings for a service")));
        }
        check::keep_what_is_valid(draft, out)?;
        draft.notes.sort_by_key(|note| (note.kind, note.line));
    }
    let imported = Imported { project, tables: drafts, notes };
    match check::first_error(
        &imported.to_toml(),
        out,
        &imported.attachments().cloned().collect::<Vec<_>>(),
    ) {
        Some(why) => Err(compose.root.error(format_args!(
            "nothing is written, since it would not be a valid fleet file: {why}"
        ))),
        None => Ok(imported),
    }
}
