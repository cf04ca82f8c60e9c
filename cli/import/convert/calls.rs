//! Who calls whom. In Compose every service can reach every other; here it has to say so in `uses`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use shared::base::text::joined;
use shared::fleet_file::FileError;

use super::addresses::{self, Address, suggests_host};
use super::draft::{NoteKind, TableDraft};
use super::known::Kind;
use super::ports::Ports;
use super::service::Service;
use super::{Target, scan};
use crate::import::load::forms::MountSource;
use crate::import::load::node::Node;

/// How far an address can be believed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FoundIn {
    /// Which may be for a test, or another deployment.
    Source,
    Settings,
}

/// A service is known by its place in the list of all.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub caller: usize,
    pub callee: usize,
    pub address: Address,
    pub found_in: FoundIn,
}

pub struct Calls {
    hosts: BTreeMap<String, usize>,
    found: BTreeSet<Call>,
    /// By `depends_on` and `links`, as caller and callee.
    declared: BTreeSet<(usize, usize)>,
}

/// A service's name, the alias that a link gives it, and where that is written.
type Dependency<'a> = (String, Option<String>, &'a Node);

fn dependencies(node: &Node) -> Result<Vec<Dependency<'_>>, FileError> {
    let awaited =
        node.entries_at("depends_on").iter().map(|(name, from)| (name.clone(), None, from));
    let mut all: Vec<_> = awaited.collect();
    for from in node.items_at("links") {
        let link = from.text()?;
        let (name, alias) = link.split_once(':').unzip();
        all.push((name.unwrap_or(&link).into(), alias.map(String::from), from));
    }
    Ok(all)
}

/// What is mounted into it from the project, or shipped as a config.
pub fn mounted_paths(service: &Service, root: &Node) -> Vec<PathBuf> {
    let binds = service.mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Bind(path) if mount.from.position.source.owns(path) => {
            Some(mount.from.resolve(path))
        }
        _ => None,
    });
    let configs = definitions(service, root).filter_map(|it| it.get("file")?.path().ok());
    binds.chain(configs).collect()
}

fn definitions<'a>(service: &'a Service, root: &'a Node) -> impl Iterator<Item = &'a Node> {
    let names = service.node.items_at("configs").iter().map(|it| it.get("source").unwrap_or(it));
    names.filter_map(|name| root.get("configs")?.get(&name.text().ok()?))
}

impl Calls {
    pub fn find(
        services: &[Service],
        root: &Node,
        out: &Target,
        drafts: &mut [TableDraft],
    ) -> Result<Self, FileError> {
        let hosts = services.iter().map(|it| it.name.clone()).zip(0..).collect();
        let mut calls = Self { hosts, found: BTreeSet::new(), declared: BTreeSet::new() };
        for (index, service) in services.iter().enumerate() {
            for name in service.other_names()? {
                calls.add_host(&name, index, service.node, &mut drafts[index]);
            }
            for (name, alias, from) in dependencies(service.node)? {
                let Some(callee) = services.iter().position(|it| it.origin == name) else {
                    let message = format!("the wait for {name}, which is not a service here");
                    drafts[index].note(NoteKind::Dropped, from, message);
                    continue;
                };
                calls.declared.insert((index, callee));
                alias.inspect(|alias| calls.add_host(alias, callee, from, &mut drafts[index]));
            }
        }
        let contexts = services.iter().filter_map(|it| Some(&*it.image.build()?.context));
        let own_file = out.dir.join(format!("{}.toml", out.stem));
        let skipped: Vec<_> = contexts.chain([&*own_file]).collect();
        let mut in_files = BTreeMap::new();
        for (caller, service) in services.iter().enumerate() {
            let mut found: Vec<_> = calls
                .in_settings(service, root, services)
                .map(|it| (it, FoundIn::Settings))
                .collect();
            let context = service.image.build().map(|build| build.context.clone());
            for path in mounted_paths(service, root).into_iter().chain(context.clone()) {
                let is_source =
                    path.is_dir() && context.as_ref().is_some_and(|it| path.starts_with(it));
                let found_in = if is_source { FoundIn::Source } else { FoundIn::Settings };
                let all =
                    in_files.entry(path).or_insert_with_key(|it| calls.in_files(it, &skipped));
                found.extend(all.iter().map(|address| (address.clone(), found_in)));
            }
            for (address, found_in) in found {
                let callee = calls.hosts[&address.host];
                // A data store often gets its application's whole `env_file`.
                let is_backwards = service.kind() == Some(Kind::Store)
                    && services[callee].kind() != Some(Kind::Store);
                if service.shares_network_with(&services[callee]) && !is_backwards {
                    calls.found.insert(Call { caller, callee, address, found_in });
                }
            }
        }
        Ok(calls)
    }

    fn add_host(&mut self, name: &str, service: usize, from: &Node, draft: &mut TableDraft) {
        let name = name.to_lowercase();
        if name != "localhost" && *self.hosts.entry(name.clone()).or_insert(service) != service {
            let message = format!("the host name {name}, which another service has");
            draft.note(NoteKind::Dropped, from, message);
        }
    }

    fn in_text(&self, text: &str) -> Vec<Address> {
        addresses::find(text, &|word| self.hosts.contains_key(&word.to_lowercase()))
    }

    fn in_files(&self, top: &Path, skipped: &[&Path]) -> BTreeSet<Address> {
        scan::texts(top, skipped).flat_map(|text| self.in_text(&text)).collect()
    }

    fn in_settings(
        &self,
        service: &Service,
        root: &Node,
        all: &[Service],
    ) -> impl Iterator<Item = Address> + use<> {
        let Service { program, environment, .. } = service;
        let inline = definitions(service, root).filter_map(|it| it.text_at("content").ok()?);
        let texts =
            [program.words().join(" "), program.check_words().join(" ")].into_iter().chain(inline);
        let mut found: Vec<_> = texts.flat_map(|text| self.in_text(&text)).collect();
        for (name, value) in environment.values() {
            found.extend(self.in_text(value));
            let is_login =
                ["USER", "PASS", "NAME"].iter().any(|it| name.to_uppercase().contains(it));
            let is_store = |service: &Service| service.kind() == Some(Kind::Store);
            let port = name
                .rsplit_once("HOST")
                .and_then(|(stem, _)| environment.port(&format!("{stem}PORT")));
            for host in value.split([',', ' ']).map(str::to_lowercase) {
                let Some(&callee) = self.hosts.get(&host) else { continue };
                // As in `CACHE=redis`, but not `POSTGRES_USER=app`.
                let is_a_store_named = is_store(&all[callee]) && !is_store(service) && !is_login;
                if (suggests_host(name) && !name.ends_with("_PASS")) || is_a_store_named {
                    found.push(Address { host, port, scheme: None });
                }
            }
        }
        found.into_iter()
    }

    /// By others.
    pub fn to(&self, callee: usize) -> impl Iterator<Item = &Call> {
        self.found.iter().filter(move |call| call.callee == callee && call.caller != callee)
    }

    pub fn is_awaited(&self, callee: usize) -> bool {
        self.declared.iter().any(|(_, it)| *it == callee)
    }

    pub fn names_of(&self, service: usize) -> Vec<String> {
        self.hosts.iter().filter(|(_, it)| **it == service).map(|(name, _)| name.clone()).collect()
    }

    fn callees_of(&self, caller: usize) -> BTreeSet<usize> {
        let found = self.found.iter().map(|call| (call.caller, call.callee));
        let all = found.chain(self.declared.iter().copied());
        all.filter(|(from, to)| *from == caller && *to != caller).map(|(_, to)| to).collect()
    }

    /// The services that each one uses. A server that no one is seen to call is there for someone,
    /// and a console calls what its user tells it to.
    pub fn uses(
        &self,
        services: &[Service],
        ports: &[Ports],
        drafts: &mut [TableDraft],
    ) -> Vec<Vec<usize>> {
        let seen: Vec<_> = (0..services.len()).map(|caller| self.callees_of(caller)).collect();
        let is_unclaimed = |index: usize| {
            ports[index].is_only_for_others() && seen.iter().all(|all| !all.contains(&index))
        };
        let uses_of = |(caller, (service, draft)): (usize, (&Service, &mut TableDraft))| {
            let may_call = |callee: &usize| {
                let is_console = service.kind() == Some(Kind::Console);
                let is_candidate = is_unclaimed(*callee) && service.kind() != Some(Kind::Store);
                *callee != caller
                    && !seen[caller].contains(callee)
                    && !seen[*callee].contains(&caller)
                    && service.shares_network_with(&services[*callee])
                    && ports[*callee].has_tcp()
                    && (is_console || is_candidate)
            };
            let guessed: Vec<_> = (0..services.len()).filter(may_call).collect();
            if !guessed.is_empty() {
                let names = joined(guessed.iter().map(|it| &services[*it].name), ", ");
                let message = format!(
                    "it may call {names}, though nothing here says so. If not, shorten `uses`"
                );
                draft.note(NoteKind::Changed, service.node, message);
            }
            let (mut used, deaf): (Vec<usize>, Vec<_>) =
                seen[caller].iter().partition(|it| ports[**it].may_listen());
            let is_addressed = |it: &&usize| {
                self.to(**it)
                    .any(|call| call.caller == caller && call.found_in == FoundIn::Settings)
            };
            for name in deaf.iter().filter(is_addressed).map(|it| &services[*it].name) {
                let message = format!(
                    "it names {name}, which has no port. Give that one its `port`, and name it in `uses`"
                );
                draft.note(NoteKind::ToDo, service.node, message);
            }
            used.extend(guessed);
            used.sort_unstable();
            used
        };
        services.iter().zip(drafts).enumerate().map(uses_of).collect()
    }

    /// Its other names, for its users. In Compose a name also leads a service to itself.
    pub fn write_names(
        &self,
        index: usize,
        service: &Service,
        is_used: bool,
        draft: &mut TableDraft,
    ) {
        let mut aliases = self.names_of(index);
        aliases.retain(|name| *name != service.name);
        if is_used && !aliases.is_empty() {
            draft.set("aliases", aliases, service.node);
        }
        let own = self.found.iter().filter(|call| (call.caller, call.callee) == (index, index));
        let own: BTreeSet<_> = own
            .filter(|call| call.found_in == FoundIn::Settings)
            .map(|call| &call.address.host)
            .collect();
        for host in own {
            draft.set("hostname", host.as_str(), service.node);
            if draft.get("hostname").and_then(toml::Value::as_str) != Some(host) {
                draft.push("extra_hosts", format!("{host}=127.0.0.1"), service.node);
            }
        }
    }
}
