//! The definitions that an intent leads to, before any slot is placed.

use std::collections::BTreeMap;
use std::sync::Arc;

use shared::digest::Digest;
use shared::edge::ProxySpec;
use shared::fleet_file::FleetFile;
use shared::ids::NodeName;
use shared::ids::{ProjectName, Revision, ServiceName};
use shared::plan::{Action, ActionKind, Change, ChangeKind, Intent};
use shared::service::{Count, Flaw, MAX_REPLICAS, ServiceSpec};
use shared::settings::FleetSpec;
use shared::text::{nearest, resembles};
use shared::wire::{Problem, ProblemCode};

use super::edits;
use crate::fleet::{Duty, Fleet, Node, Service, Target};
use crate::placement::Assignment;

pub struct Draft {
    pub kind: ChangeKind,
    pub old: Option<Arc<Service>>,
    pub new: Service,
}

/// Only what differs from the fleet as it is.
#[derive(Default)]
pub struct Drafts {
    /// In order of name.
    pub services: Vec<Draft>,
    pub fleet: Option<FleetSpec>,
    pub proxy: Option<Arc<ProxySpec>>,
    /// An edge with the duty that it is to have.
    pub edge: Option<Node>,
}

fn bad_request(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::BadRequest, detail)
}

impl Fleet {
    pub fn existing_edge(&self, name: &NodeName) -> Result<&Arc<Node>, Problem> {
        let edge = self.edges().find(|edge| edge.name == *name);
        edge.ok_or_else(|| {
            not_found("proxy", name.as_str(), self.edges().map(|edge| edge.name.as_str()))
        })
    }

    pub fn existing_service(&self, name: &ServiceName) -> Result<&Arc<Service>, Problem> {
        let names = || self.services().map(|service| service.name().as_str());
        self.service(name).ok_or_else(|| not_found("service", name.as_str(), names()))
    }
}

fn not_found<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Problem {
    let hint = nearest(name, known)
        .filter(|near| resembles(name, near))
        .map(|near| format!("; the nearest is {near}"))
        .unwrap_or_default();
    Problem::new(ProblemCode::NotFound, format_args!("there is no {kind} {name}{hint}"))
}

impl Drafts {
    pub fn new(fleet: &Fleet, intent: &Intent) -> Result<Self, Problem> {
        let revision = fleet.counters().revision.next();
        let draft = match intent {
            Intent::Apply { file, prune } => return Self::of_file(fleet, file, *prune, revision),
            Intent::Scale { service, count } => {
                Draft::scaled(fleet.existing_service(service)?, *count, revision)?
            }
            Intent::DrainProxy { proxy } => return Self::of_edge(fleet, proxy, Duty::OutOfService),
            Intent::ReturnProxy { proxy } => return Self::of_edge(fleet, proxy, Duty::InService),
            Intent::Restart { service } => {
                let old = fleet.existing_service(service)?;
                let new = Service {
                    revision,
                    run_revision: revision,
                    leaving: false,
                    ..Service::clone(old)
                };
                Draft::after(old, ChangeKind::Restart, new)
            }
            Intent::Remove { service } => {
                Draft::removed(fleet.existing_service(service)?, revision)
            }
        };
        let services = if draft.is_redundant(fleet) { Vec::new() } else { vec![draft] };
        Ok(Self { services, ..Self::default() })
    }

    /// Asking for the duty that it has runs the steps again, which is how a failed hook is retried.
    fn of_edge(fleet: &Fleet, name: &NodeName, duty: Duty) -> Result<Self, Problem> {
        let edge = Node { duty, ..Node::clone(fleet.existing_edge(name)?) };
        Ok(Self { edge: Some(edge), ..Self::default() })
    }

    fn of_file(
        fleet: &Fleet,
        file: &FleetFile,
        prune: bool,
        revision: Revision,
    ) -> Result<Self, Problem> {
        check(file)?;
        let settings = fleet.settings();
        let declared = |spec| Draft::declared(fleet, &file.project, spec, revision);
        let mut services: Vec<_> =
            file.services.iter().map(declared).filter(|draft| !draft.is_redundant(fleet)).collect();
        if prune {
            let unnamed = super::unnamed(fleet, file).filter_map(|name| fleet.service(name));
            services.extend(unnamed.map(|old| Draft::removed(old, revision)));
            services.sort_by(|a, b| a.new.name().cmp(b.new.name()));
        }
        // An operation that is running may yet be rolled back, so "as it is" is not a fact.
        let busy = |target| fleet.operation_holding(&target).is_some();
        Ok(Self {
            services,
            edge: None,
            fleet: file
                .fleet
                .clone()
                .filter(|new| *new != settings.fleet || busy(Target::FleetTable)),
            proxy: file
                .proxy
                .clone()
                .filter(|new| *new != settings.proxy || busy(Target::ProxyTable)),
        })
    }

    pub fn targets(&self) -> Vec<Target> {
        let fleet = self.fleet.as_ref().map(|_| Target::FleetTable);
        let proxy = self.proxy.as_ref().map(|_| Target::ProxyTable);
        let services = self.services.iter().map(|draft| Target::Service(draft.new.name().clone()));
        let edge = self.edge.as_ref().map(|edge| Target::Edge(edge.name.clone()));
        fleet.into_iter().chain(proxy).chain(services).chain(edge).collect()
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Draft> {
        let at = self.services.binary_search_by(|draft| draft.new.name().cmp(name)).ok()?;
        self.services.get(at)
    }

    pub fn reach_the_edge(&self) -> bool {
        self.proxy.is_some() || self.services.iter().any(|draft| draft.new.has_backend())
    }
}

/// The CLI's reader has checked all this, but the API has other callers too.
fn check(file: &FleetFile) -> Result<(), Problem> {
    let refuse = |table: &str, flaw: Flaw| bad_request(format_args!("{table}.{flaw}"));
    file.fleet.iter().try_for_each(FleetSpec::check).map_err(|flaw| refuse("fleet", flaw))?;
    file.proxy.iter().try_for_each(|spec| spec.check()).map_err(|flaw| refuse("proxy", flaw))?;
    for spec in &file.services {
        spec.check().map_err(|flaw| refuse(&format!("service.{}", spec.name), flaw))?;
    }
    if !file.services.is_sorted_by(|a, b| a.name < b.name) {
        return Err(bad_request("services must be listed once each, in order of name"));
    }
    Ok(())
}

impl Draft {
    fn after(old: &Arc<Service>, kind: ChangeKind, new: Service) -> Self {
        Self { kind, old: Some(old.clone()), new: new.succeeding(old) }
    }

    fn removed(old: &Arc<Service>, revision: Revision) -> Self {
        Self::after(
            old,
            ChangeKind::Remove,
            Service { revision, leaving: true, ..Service::clone(old) },
        )
    }

    fn scaled(old: &Arc<Service>, count: u32, revision: Revision) -> Result<Self, Problem> {
        if count > MAX_REPLICAS {
            return Err(bad_request(format_args!(
                "a service can have at most {MAX_REPLICAS} replicas"
            )));
        } else if old.spec.run.command.is_empty() {
            return Err(bad_request(format_args!(
                "{} has only external servers, so there is nothing to scale",
                old.name()
            )));
        } else if old.count == Count::Global {
            let name = old.name();
            return Err(bad_request(format_args!(
                "{name} is global: it has one replica on each node"
            )));
        }
        let new =
            Service { revision, count: Count::Fixed(count), leaving: false, ..Service::clone(old) };
        Ok(Self::after(old, ChangeKind::Update, new))
    }

    fn declared(
        fleet: &Fleet,
        project: &ProjectName,
        spec: &Arc<ServiceSpec>,
        revision: Revision,
    ) -> Self {
        let mut new = Service {
            project: project.clone(),
            revision,
            spec: spec.clone(),
            count: spec.count,
            run_revision: revision,
            older_runs: Vec::new(),
            slots: Vec::new(),
            published: Vec::new(),
            published_externals: Vec::new(),
            published_weight: 0,
            leaving: false,
        };
        let Some(old) = fleet.service(&spec.name) else {
            return Self { kind: ChangeKind::Create, old: None, new };
        };
        if old.spec.count == spec.count && !spec.run.command.is_empty() {
            new.count = old.count;
        }
        if old.spec.run == spec.run {
            new.run_revision = old.run_revision;
        }
        new.slots.clone_from(&old.slots);
        Self::after(old, ChangeKind::Update, new)
    }

    /// Whether there is nothing to do: the definition is the same, and it is what runs.
    fn is_redundant(&self, fleet: &Fleet) -> bool {
        let new = &self.new;
        let same = |old: &Arc<Service>| {
            (&old.spec, old.count, old.run_revision, &old.project, old.leaving, &old.published)
                == (
                    &new.spec,
                    new.count,
                    new.run_revision,
                    &new.project,
                    new.leaving,
                    &new.spec.routes,
                )
        };
        self.old.as_ref().is_some_and(same)
            && fleet.operation_holding(&Target::Service(new.name().clone())).is_none()
    }

    /// The slots once the operation has ended.
    pub fn final_slots(&self) -> &[Assignment] {
        if self.new.leaving { &[] } else { &self.new.slots }
    }

    pub fn change(&self, fleet: &Fleet) -> Change {
        let new = &self.new;
        let before = self.old.as_deref().map(edits::of_service).unwrap_or_default();
        let mut edits = edits::between(before, edits::of_service(new));
        if self.old.is_none() {
            edits.retain(edits::is_notable);
        }
        Change {
            target: new.name().to_string(),
            kind: self.kind,
            input_revision: self.old.as_ref().map(|old| old.revision).unwrap_or_default(),
            result: (!new.leaving).then(|| Digest::of_json(&(&new.project, &new.spec, new.count))),
            edits,
            actions: self.actions(fleet),
        }
    }

    fn actions(&self, fleet: &Fleet) -> Vec<Action> {
        let old_slots = self.old.iter().flat_map(|old| &old.slots);
        let mut before: BTreeMap<_, _> = old_slots.map(|old| (old.slot, old.node)).collect();
        let outdated =
            self.old.as_ref().is_some_and(|old| old.run_revision != self.new.run_revision);
        let mut steps = Vec::new();
        for &Assignment { slot, node } in self.final_slots() {
            match before.remove(&slot) {
                None => steps.push((slot, ActionKind::Start, node)),
                Some(was) if was != node || outdated => {
                    steps.push((slot, ActionKind::Replace, node))
                }
                Some(_) => {}
            }
        }
        steps.extend(before.into_iter().map(|(slot, node)| (slot, ActionKind::Stop, node)));
        let action = |(slot, kind, node_id)| {
            Some(Action { slot, kind, node: fleet.node(node_id)?.name.clone(), node_id })
        };
        steps.into_iter().filter_map(action).collect()
    }
}
