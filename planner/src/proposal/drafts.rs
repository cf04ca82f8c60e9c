//! What an intent is to change, before that is shown as a plan or written.

use std::collections::BTreeMap;
use std::sync::Arc;

use shared::api::plan::{Blocker, Change, ChangeKind};
use shared::base::ids::{GroupName, NodeId, ServiceName, Slot};
use shared::base::units::Now;
use shared::haproxy::render::RenderFormat;
use shared::spec::backup::BackupTable;
use shared::spec::edge::ProxySpec;
use shared::spec::group::GroupSpec;
use shared::spec::settings::FleetSpec;
use state::fleet::Fleet;
use state::records::{Admission, Assignment, Node, Operation, Service, Target};

pub struct Draft {
    pub kind: ChangeKind,
    pub old: Option<Arc<Service>>,
    pub new: Service,
    /// One that stops and starts where it is, on the same definition.
    pub restarted_slot: Option<Slot>,
}

/// Only what differs from the fleet as it is.
#[derive(Default)]
pub struct Drafts {
    /// In order of name.
    pub services: Vec<Draft>,
    pub fleet: Option<FleetSpec>,
    pub proxy: Option<Arc<ProxySpec>>,
    pub backup: Option<BackupTable>,
    pub render_format: Option<RenderFormat>,
    /// An edge with the duty that it is to have.
    pub edge: Option<Node>,
    /// In order of name.
    pub nodes: Vec<NodeDraft>,
    pub groups: BTreeMap<GroupName, Arc<GroupSpec>>,
    /// How many nodes each group is to add.
    pub growth: BTreeMap<GroupName, usize>,
    /// Services that a change to nodes concerns, and that are not among its targets. Their slots are
    /// written as they are here, and a roll-back leaves them so.
    pub bystanders: Vec<Draft>,
    pub own: Option<Box<dyn OwnDraft>>,
    pub rules: Rules,
}

/// What a kind of operation changes beside tables, nodes and services.
pub trait OwnDraft: Send {
    fn targets(&self) -> Vec<Target>;

    /// As the plan shows them.
    fn changes(&self, fleet: &Fleet) -> Vec<Change>;

    /// Writes its records, and notes in `operation` what its steps or a roll-back will need.
    fn accept(self: Box<Self>, fleet: &mut Fleet, operation: &mut Operation, now: Now);

    /// Whether the plan lists it ahead of the services, as it does a secret that they are to get.
    fn comes_first(&self) -> bool {
        false
    }

    /// What the coordinator must hold for it.
    fn artifacts(&self) -> Vec<shared::spec::service::Artifact> {
        Vec::new()
    }

    /// For each feature that it needs and an agent lacks.
    fn version_blockers(&self, _: &Fleet) -> Vec<Blocker> {
        Vec::new()
    }
}

/// Where a kind of operation departs from how a plain change is planned.
#[derive(Debug, Clone, Copy, Default)]
pub struct Rules {
    pub runs_before_deploy: bool,
    pub has_canaries: bool,
    /// Old replicas must be able to start beside new ones, even if these may stop first.
    pub keeps_room_to_roll_back: bool,
    pub never_adds_nodes: bool,
    /// Also a node that a removal or a reboot is in charge of.
    pub may_change_any_node: bool,
    /// Its services' secrets are not checked, since it puts one in force itself.
    pub sets_secret: bool,
    /// It says itself how long its service is down.
    pub explains_outage: bool,
}

pub struct NodeDraft {
    pub old: Arc<Node>,
    /// As it is once the operation has ended; `None` if it is removed.
    pub new: Option<Node>,
    /// Until then, if the operation's stages get there by steps.
    pub first_admission: Option<Admission>,
}

impl NodeDraft {
    pub fn new(old: &Arc<Node>, new: Option<Node>) -> Self {
        Self { old: old.clone(), new, first_admission: None }
    }
}

impl Drafts {
    pub fn targets(&self) -> Vec<Target> {
        let (ahead, behind) = self.own_around_services();
        let mut targets = Vec::from_iter(self.fleet.is_some().then_some(Target::FleetTable));
        targets.extend(self.changes_every_edge().then_some(Target::ProxyTable));
        targets.extend(self.backup.is_some().then_some(Target::BackupTable));
        targets.extend(self.groups.keys().cloned().map(Target::Group));
        targets.extend(ahead.map(OwnDraft::targets).unwrap_or_default());
        targets.extend(self.nodes.iter().map(|node| Target::Node(node.old.name.clone())));
        targets.extend(self.services.iter().map(|draft| Target::Service(draft.new.name().clone())));
        targets.extend(self.edge.as_ref().map(|edge| Target::Edge(edge.name.clone())));
        targets.extend(behind.map(OwnDraft::targets).unwrap_or_default());
        targets
    }

    /// `own`, as what a plan lists ahead of the services and what it lists behind them.
    pub fn own_around_services(&self) -> (Option<&dyn OwnDraft>, Option<&dyn OwnDraft>) {
        let own = self.own.as_deref();
        (own.filter(|own| own.comes_first()), own.filter(|own| !own.comes_first()))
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

impl Draft {
    pub(crate) fn after(old: &Arc<Service>, kind: ChangeKind, new: Service) -> Self {
        Self { kind, old: Some(old.clone()), new: new.succeeding(old), restarted_slot: None }
    }

    /// With its definition as it is.
    pub fn moving(old: &Arc<Service>) -> Self {
        Self {
            kind: ChangeKind::Move,
            old: Some(old.clone()),
            new: Service::clone(old),
            restarted_slot: None,
        }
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

    /// The slots once the operation has ended.
    pub fn final_slots(&self) -> &[Assignment] {
        if self.new.leaving && self.kind != ChangeKind::Move { &[] } else { &self.new.slots }
    }
}
