//! Which hosts an upgrade takes, in which order, and what stands in its way.

use std::collections::BTreeSet;

use shared::api::plan::{Blocker, BlockerCode, Change, Edit, Mode};
use shared::base::digest::Digest;
use shared::base::ids::NodeName;
use shared::base::text::joined;
use shared::base::units::Now;
use shared::spec::service::Artifact;
use shared::wire::Problem;
use shared::wire::node::Feature;
use shared::wire::package::{
    Installation, MAX_PACKAGES, Package, PackageBuild, PackageVersion, STEP_FROM_THE_FIRST_RELEASE,
};
use state::fleet::{Fleet, bad_request};
use state::observed::installers::CoordinatorHost;
use state::records::{HostStep, Lifecycle, Node, Operation, Target, Upgrade, UpgradedHost};

use crate::proposal::Proposer;
use crate::proposal::blockers::{blocker, in_progress};
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;

/// Those that write nothing which the version before might not read. A new mode is not one of them.
fn runs_beside_an_upgrade(mode: Mode) -> bool {
    matches!(
        mode,
        Mode::Scale
            | Mode::Restart
            | Mode::Rollback
            | Mode::Cordon
            | Mode::Uncordon
            | Mode::Drain
            | Mode::Rebalance
            | Mode::RemoveNodes
            | Mode::DrainProxy
            | Mode::ReturnProxy
    )
}

pub(in crate::operations) fn upgrade_in_the_way(fleet: &Fleet, mode: Mode) -> Option<Blocker> {
    let (upgrade, _) = fleet.upgrade().filter(|_| !runs_beside_an_upgrade(mode))?;
    let target = upgrade.targets.first()?;
    Some(blocker(BlockerCode::OperationInProgress, target, in_progress(fleet, upgrade, target)))
}

pub(in crate::operations) fn propose(
    proposer: &mut Proposer,
    packages: &[Package],
) -> Result<(), Problem> {
    let (fleet, observed) = (proposer.fleet, proposer.observed);
    let mut draft = UpgradeDraft {
        version: common_version(packages)?,
        packages: packages.to_vec(),
        hosts: Vec::new(),
    };
    let mut nodes: Vec<&Node> = fleet.nodes_by_name().map(|it| &**it).collect();
    nodes.retain(|node| node.lifecycle != Lifecycle::Expected);

    // The leader is last, so that the lead changes hands once.
    let mut coordinators: Vec<_> = observed.coordinator_hosts.iter().collect();
    coordinators.sort_by_key(|it| (it.is_leader, &it.name));
    for coordinator in coordinators {
        let Some((build, boot)) = installation_of(proposer, coordinator) else { continue };
        let shares_host = |node: &&Node| {
            let view = observed.node(node.id);
            let installation = view.report().and_then(|it| it.host.installation.as_ref());
            view.answers()
                && matches!(installation, Some(Installation::Packaged { boot: it, .. }) if *it == boot)
        };
        let node = nodes.iter().position(shares_host).map(|at| nodes.remove(at));
        if draft.version.is_older_than(&build.version) {
            let (name, had, wanted) = (&coordinator.name, &build.version, &draft.version);
            let message = format!(
                "{name} has {had}, and {wanted} is older. A fleet cannot go back, since its stored formats may have changed"
            );
            proposer.block(BlockerCode::CannotUpgrade, name, message);
        } else {
            draft.add(proposer, &coordinator.name, true, node, build);
        }
    }
    for node in nodes {
        match build_on(proposer, node, &draft.version) {
            Ok(Some(build)) => draft.add(proposer, &node.name, false, Some(node), build),
            Ok(None) => {}
            Err(why) => proposer.warnings.push(format!("{} is left out: it {why}", node.name)),
        }
    }
    if !draft.hosts.is_empty() {
        check_operations(proposer);
        proposer.drafts.own = Some(Box::new(draft));
    }
    Ok(())
}

fn common_version(packages: &[Package]) -> Result<PackageVersion, Problem> {
    let versions = BTreeSet::from_iter(packages.iter().map(|it| &it.build.version));
    let mut seen = BTreeSet::new();
    let twice = packages.iter().map(|it| &it.build.architecture).find(|it| !seen.insert(*it));
    match (versions.first(), twice) {
        (Some(_), _) if versions.len() > 1 => Err(bad_request(format_args!(
            "the packages must have one version, and have {}",
            joined(versions, " and ")
        ))),
        (_, Some(twice)) => Err(bad_request(format_args!("two of the packages are for {twice}"))),
        (Some(version), None) if packages.len() <= MAX_PACKAGES => Ok((*version).clone()),
        _ => Err(bad_request(format_args!("give from 1 to {MAX_PACKAGES} packages"))),
    }
}

/// No coordinator can be left out: it might come to lead newer agents, over a newer store.
fn installation_of<'a>(
    proposer: &mut Proposer,
    CoordinatorHost { name, is_up, installation, .. }: &'a CoordinatorHost,
) -> Option<(&'a PackageBuild, Digest)> {
    let (code, why) = match installation {
        _ if !is_up => (
            BlockerCode::NodeLost,
            format!("is down; start it, or if it is gone for good, run `tidewall ha rm {name}`"),
        ),
        Some(Installation::Packaged { build, boot }) => return Some((build, *boot)),
        Some(Installation::Unmanaged { why }) => {
            (BlockerCode::CannotUpgrade, format!("{why}, so upgrade it yourself"))
        }
        None => (
            BlockerCode::AgentTooOld,
            format!("is of the first release; {STEP_FROM_THE_FIRST_RELEASE}"),
        ),
    };
    proposer.block(code, name, format!("the coordinator {name} {why}"));
    None
}

/// `None` if it blocks the plan. An error says why it is left out.
fn build_on<'a>(
    proposer: &mut Proposer<'a>,
    node: &Node,
    wanted: &PackageVersion,
) -> Result<Option<&'a PackageBuild>, String> {
    let (name, view) = (&node.name, proposer.observed.node(node.id));
    let again = "run `tidewall upgrade` again";
    let Some(report) = view.report().filter(|_| view.answers()) else {
        return Err(format!("does not answer. Once it does, {again}"));
    };
    let has_installer = report.host.features.contains(&Feature::Installer);
    match report.host.installation.as_ref().filter(|_| has_installer) {
        None => {
            let message =
                format!("{name} has an agent of the first release; {STEP_FROM_THE_FIRST_RELEASE}");
            proposer.block(BlockerCode::AgentTooOld, name, message);
            Ok(None)
        }
        Some(Installation::Unmanaged { why }) => {
            Err(format!("{why}, so upgrade it yourself afterwards"))
        }
        Some(_) if view.manual().is_some() => {
            Err(format!("is driven by hand. After `tidewall node resume {name}`, {again}"))
        }
        Some(Installation::Packaged { build, .. }) if wanted.is_older_than(&build.version) => {
            Err(format!("has {}, which is newer", build.version))
        }
        Some(Installation::Packaged { build, .. }) => Ok(Some(build)),
    }
}

fn check_operations(proposer: &mut Proposer) {
    let fleet = proposer.fleet;
    // A request to recycle or reboot may wait days for its window.
    let is_in_the_way = |it: &Operation| !(runs_beside_an_upgrade(it.mode) || it.mode.is_upkeep());
    for operation in fleet.running_operations().filter(|it| is_in_the_way(it)) {
        if let Some(target) = operation.targets.first() {
            let message = in_progress(fleet, operation, target);
            proposer.block(BlockerCode::OperationInProgress, target, message);
        }
    }
}

struct UpgradeDraft {
    version: PackageVersion,
    packages: Vec<Package>,
    /// Each with what it has now.
    hosts: Vec<(UpgradedHost, PackageBuild)>,
}

impl UpgradeDraft {
    fn add(
        &mut self,
        proposer: &mut Proposer,
        name: &NodeName,
        has_coordinator: bool,
        node: Option<&Node>,
        present: &PackageBuild,
    ) {
        let architecture = &present.architecture;
        match self.packages.iter().position(|it| it.build.architecture == *architecture) {
            None => {
                let message =
                    format!("{name} is {architecture}; give a package for that architecture too");
                proposer.block(BlockerCode::CannotUpgrade, name, message);
            }
            Some(package) if self.packages[package].build == *present => {}
            Some(package) => {
                let (name, node, step) = (name.clone(), node.map(|it| it.id), HostStep::Due);
                let host = UpgradedHost { name, has_coordinator, node, package, step };
                self.hosts.push((host, present.clone()));
            }
        }
    }
}

impl OwnDraft for UpgradeDraft {
    fn targets(&self) -> Vec<Target> {
        vec![Target::Package(self.version.clone())]
    }

    fn changes(&self, _: &Fleet) -> Vec<Change> {
        let change = |(host, present): &(UpgradedHost, PackageBuild)| {
            let package = &self.packages[host.package];
            let key = match (host.has_coordinator, host.node) {
                (true, Some(_)) => "coordinator and agent",
                (true, None) => "coordinator",
                (false, _) => "agent",
            };
            let [from, to] = [present, &package.build].map(|it| Some(it.to_string()));
            Change {
                result: Some(Digest::of_json(&(host.node, package))),
                ..update(Target::Host(host.name.clone()), vec![Edit { key: key.into(), from, to }])
            }
        };
        self.hosts.iter().map(change).collect()
    }

    fn artifacts(&self) -> Vec<Artifact> {
        self.packages.iter().map(|it| it.artifact).collect()
    }

    fn accept(self: Box<Self>, _: &mut Fleet, operation: &mut Operation, _: Now) {
        operation.gates.upgrade = Some(Upgrade {
            packages: self.packages,
            hosts: self.hosts.into_iter().map(|(host, _)| host).collect(),
            baseline: Default::default(),
        });
    }
}
