//! The definitions that an intent leads to, before any slot is placed.

use std::collections::BTreeMap;
use std::sync::Arc;

use shared::api::plan::ChangeKind;
use shared::base::ids::{GroupName, NodeId, NodeName, ProjectName, Revision, ServiceName};
use shared::fleet_file::FleetFile;
use shared::haproxy::render::RenderFormat;
use shared::spec::edge::ProxySpec;
use shared::spec::flaw::Flaw;
use shared::spec::group::{GroupSpec, MAX_GROUPS};
use shared::spec::service::{Count, ServiceSpec};
use shared::spec::settings::FleetSpec;
use shared::wire::Problem;
use state::fleet::{Fleet, bad_request};
use state::records::{
    Admission, Assignment, Duty, Migration, Node, NodeUpkeep, Service, Target, Volume,
};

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
    pub render_format: Option<RenderFormat>,
    pub enables_firewall: bool,
    /// An edge with the duty that it is to have.
    pub edge: Option<Node>,
    /// In order of name.
    pub nodes: Vec<NodeDraft>,
    pub purges: Vec<Volume>,
    /// A volume under its old name, and under its new one.
    pub rename: Option<[Volume; 2]>,
    /// A volume as it is to be, and the folder that it is made from.
    pub attachment: Option<(Volume, shared::spec::volume::HostPath)>,
    pub groups: BTreeMap<GroupName, Arc<GroupSpec>>,
    /// With the target that each stands for.
    pub upkeeps: Vec<(Target, NodeUpkeep)>,
    /// How many nodes each group is to add.
    pub growth: BTreeMap<GroupName, usize>,
    /// Services that a change to nodes concerns, and that its operation does not hold. Their slots are
    /// written as they are here, and a roll-back leaves them so.
    pub bystanders: Vec<Draft>,
    pub secret: Option<super::secrets::SecretDraft>,
    /// With the copies that it makes.
    pub migration: Option<(Migration, Vec<Volume>)>,
}

pub struct NodeDraft {
    pub old: Arc<Node>,
    /// As it is once the operation has ended; `None` if it is removed.
    pub new: Option<Node>,
}

impl Drafts {
    fn of_one(fleet: &Fleet, draft: Draft) -> Self {
        let services = if draft.is_redundant(fleet) { Vec::new() } else { vec![draft] };
        Self { services, ..Self::default() }
    }

    pub fn scaling(
        fleet: &Fleet,
        name: &ServiceName,
        count: u32,
        revision: Revision,
    ) -> Result<Self, Problem> {
        Ok(Self::of_one(fleet, Draft::scaled(fleet.existing_service(name)?, count, revision)?))
    }

    pub fn restarting(
        fleet: &Fleet,
        name: &ServiceName,
        revision: Revision,
    ) -> Result<Self, Problem> {
        let old = fleet.existing_service(name)?;
        let new =
            Service { revision, run_revision: revision, leaving: false, ..Service::clone(old) };
        Ok(Self::of_one(fleet, Draft::after(old, ChangeKind::Restart, new)))
    }

    pub fn rolling_back(
        fleet: &Fleet,
        name: &ServiceName,
        to: Option<Revision>,
        revision: Revision,
    ) -> Result<Self, Problem> {
        let (spec, project) = (
            super::history::rollback_target(fleet, name, to)?,
            &fleet.existing_service(name)?.project,
        );
        Ok(Self::of_one(fleet, Draft::declared(fleet, project, &spec, revision)))
    }

    pub fn removing(
        fleet: &Fleet,
        name: &ServiceName,
        revision: Revision,
    ) -> Result<Self, Problem> {
        Ok(Self::of_one(fleet, Draft::removed(fleet.existing_service(name)?, revision)))
    }

    pub fn upgrading_proxies(fleet: &Fleet) -> Self {
        let is_due = fleet.settings().render_format < RenderFormat::default()
            || fleet
                .operation_on(&Target::ProxyTable)
                .is_some_and(|it| it.previous.render_format.is_some());
        Self { render_format: is_due.then(RenderFormat::default), ..Self::default() }
    }

    /// Asking for the duty that it has runs the steps again, which is how a failed hook is retried.
    pub fn of_edge(fleet: &Fleet, name: &NodeName, duty: Duty) -> Result<Self, Problem> {
        let edge = Node { duty, ..Node::clone(fleet.existing_edge(name)?) };
        Ok(Self { edge: Some(edge), ..Self::default() })
    }

    pub fn of_file(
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
        let busy = |target| fleet.operation_on(&target).is_some();
        let is_new = |(name, new): &(&GroupName, &Arc<GroupSpec>)| {
            settings.groups.get(*name).is_none_or(|(_, old)| old != *new)
                || busy(Target::Group((*name).clone()))
        };
        let added = file.groups.keys().filter(|name| !settings.groups.contains_key(*name)).count();
        if settings.groups.len() + added > MAX_GROUPS {
            return Err(bad_request(format_args!(
                "the fleet would be over the limit of {MAX_GROUPS} group tables"
            )));
        }
        Ok(Self {
            services,
            groups: file
                .groups
                .iter()
                .filter(is_new)
                .map(|(name, spec)| (name.clone(), spec.clone()))
                .collect(),

            fleet: file
                .fleet
                .clone()
                .filter(|new| *new != settings.fleet || busy(Target::FleetTable)),
            proxy: file
                .proxy
                .clone()
                .filter(|new| *new != settings.proxy || busy(Target::ProxyTable)),
            ..Self::default()
        })
    }

    pub fn targets(&self) -> Vec<Target> {
        let fleet = (self.fleet.is_some() || self.enables_firewall).then_some(Target::FleetTable);
        let proxy = self.changes_every_edge().then_some(Target::ProxyTable);
        let services = self.services.iter().map(|draft| Target::Service(draft.new.name().clone()));
        let edge = self.edge.as_ref().map(|edge| Target::Edge(edge.name.clone()));
        let nodes = self.nodes.iter().map(|node| Target::Node(node.old.name.clone()));
        let volumes = self
            .purges
            .iter()
            .chain(self.rename.iter().flatten())
            .chain(self.attachment.as_ref().map(|(volume, _)| volume))
            .map(|volume| Target::Volume(volume.id.clone()));
        fleet
            .into_iter()
            .chain(proxy)
            .chain(self.groups.keys().cloned().map(Target::Group))
            .chain(self.upkeeps.iter().map(|(target, _)| target.clone()))
            .chain(self.secret.as_ref().map(|secret| secret.target()))
            .chain(nodes)
            .chain(services)
            .chain(edge)
            .chain(volumes)
            .collect()
    }

    /// For a node that the plan changes and keeps.
    pub fn admission_of(&self, node: NodeId) -> Option<Admission> {
        self.nodes.iter().find(|draft| draft.old.id == node)?.new.as_ref().map(|new| new.admission)
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Draft> {
        let at = self.services.binary_search_by(|draft| draft.new.name().cmp(name)).ok()?;
        self.services.get(at)
    }

    pub fn changes_every_edge(&self) -> bool {
        self.proxy.is_some() || self.render_format.is_some()
    }

    pub fn reach_the_edge(&self, running: &[Draft]) -> bool {
        self.changes_every_edge()
            || running.iter().any(|draft| draft.new.has_backend() && draft.changes_anything())
    }
}

/// An image that has not changed keeps what is stored of it: two archives of one image can differ, and
/// the first release noted no architecture.
fn with_known_image(fleet: &Fleet, mut spec: Arc<ServiceSpec>) -> Arc<ServiceSpec> {
    let image = |spec: &ServiceSpec| spec.run.container.as_ref().map(|it| it.image.clone());
    let old = fleet
        .service(&spec.name)
        .filter(|old| image(&spec).is_some_and(|new| image(&old.spec) == Some(new)));
    if let Some(old) = old {
        let new = Arc::make_mut(&mut spec);
        new.architectures.clone_from(&old.spec.architectures);
        Arc::make_mut(&mut new.run).artifact = old.spec.run.artifact;
    }
    spec
}

/// The CLI's reader has checked all this, but the API has other callers too.
fn check(file: &FleetFile) -> Result<(), Problem> {
    let refuse = |table: &str, flaw: Flaw| bad_request(format_args!("{table}.{flaw}"));
    file.fleet.iter().try_for_each(FleetSpec::check).map_err(|flaw| refuse("fleet", flaw))?;
    file.proxy.iter().try_for_each(|spec| spec.check()).map_err(|flaw| refuse("proxy", flaw))?;
    for (name, spec) in &file.groups {
        spec.check().map_err(|flaw| refuse(&format!("group.{name}"), flaw))?;
    }
    for spec in &file.services {
        spec.check().map_err(|flaw| refuse(&format!("service.{}", spec.name), flaw))?;
        let image = spec.run.container.as_ref().map(|container| &container.image);
        if matches!(image, Some(shared::spec::image::Image::Registry { digest: None, .. })) {
            return Err(bad_request(format_args!(
                "the image of {} is not pinned to a digest",
                spec.name
            )));
        }
    }
    if !file.services.is_sorted_by(|a, b| a.name < b.name) {
        return Err(bad_request("services must be listed once each, in order of name"));
    }
    Ok(())
}

impl Draft {
    pub(super) fn after(old: &Arc<Service>, kind: ChangeKind, new: Service) -> Self {
        Self { kind, old: Some(old.clone()), new: new.succeeding(old) }
    }

    /// With its definition as it is.
    pub fn moving(old: &Arc<Service>) -> Self {
        Self { kind: ChangeKind::Move, old: Some(old.clone()), new: Service::clone(old) }
    }

    pub fn replaces_replicas(&self) -> bool {
        self.old.as_ref().is_some_and(|old| old.run_revision != self.new.run_revision)
    }

    /// Its containers may have data at the new volume's path.
    pub fn gains_volume_in_container(&self) -> bool {
        let old = self.old.as_ref().filter(|old| old.spec.run.container.is_some());
        let mut own = self.new.spec.run.volumes.values().filter(|mount| mount.host_path.is_none());
        old.is_some_and(|old| own.any(|mount| old.volume_at(&mount.at).is_none()))
    }

    pub fn old_slots(&self) -> &[Assignment] {
        self.old.as_ref().map_or(&[], |old| &old.slots)
    }

    fn removed(old: &Arc<Service>, revision: Revision) -> Self {
        Self::after(
            old,
            ChangeKind::Remove,
            Service { revision, leaving: true, ..Service::clone(old) },
        )
    }

    fn scaled(old: &Arc<Service>, count: u32, revision: Revision) -> Result<Self, Problem> {
        if let Err(flaw) = old.spec.check_count(Count::Fixed(count)) {
            return Err(bad_request(format_args!(
                "{} cannot have {count} replicas: {}",
                old.name(),
                flaw.problem
            )));
        } else if !old.spec.run.is_runnable() {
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
        let spec = &with_known_image(fleet, fleet.with_current_secrets(spec));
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
            arrivals: Default::default(),
            leaving: false,
        };
        let Some(old) = fleet.service(&spec.name) else {
            return Self { kind: ChangeKind::Create, old: None, new };
        };
        if let (Some(rule), Count::Fixed(count)) = (spec.autoscale, old.count) {
            new.count = Count::Fixed(count.clamp(rule.min, rule.max));
        } else if old.spec.count == spec.count
            && old.spec.autoscale.is_none()
            && spec.run.is_runnable()
            && spec.check_count(old.count).is_ok()
        {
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
        self.old.as_ref().is_some_and(same) && fleet.operation_on_service(new.name()).is_none()
    }

    /// The slots once the operation has ended.
    pub fn final_slots(&self) -> &[Assignment] {
        if self.new.leaving && self.kind != ChangeKind::Move { &[] } else { &self.new.slots }
    }
}
