//! One host of an upgrade, as its daemons and its installer show it.

use shared::base::ids::OperationId;
use shared::wire::Problem;
use shared::wire::package::{Installation, InstallerPhase, InstallerReport, PackageBuild};
use state::fleet::Fleet;
use state::observed::installers::CoordinatorHost;
use state::observed::{Condition, NodeView, Observed};
use state::records::{Node, Upgrade, UpgradedHost, WorkingParts};

pub(super) struct Host<'a> {
    /// Its place among the upgrade's hosts.
    pub at: usize,
    pub record: &'a UpgradedHost,
    pub target: Option<&'a PackageBuild>,
    /// These two are `None` also once they have been removed.
    pub coordinator: Option<&'a CoordinatorHost>,
    pub node: Option<(&'a Node, &'a NodeView)>,
    answer: Option<&'a Result<InstallerReport, Problem>>,
    fleet: &'a Fleet,
    observed: &'a Observed,
}

pub(super) fn hosts_of<'a>(
    fleet: &'a Fleet,
    observed: &'a Observed,
    operation: OperationId,
    upgrade: &'a Upgrade,
) -> Vec<Host<'a>> {
    let host = |(at, record): (usize, &'a UpgradedHost)| Host {
        at,
        record,
        target: upgrade.package_of(record).map(|it| &it.build),
        coordinator: (observed.coordinator_hosts.iter())
            .find(|it| record.has_coordinator && it.name == record.name),
        node: record.node.and_then(|id| Some((&**fleet.node(id)?, observed.node(id)))),
        answer: observed.installers.get(&(operation, at)).map(|it| &it.result),
        fleet,
        observed,
    };
    upgrade.hosts.iter().enumerate().map(host).collect()
}

fn has_working_proxy(view: &NodeView) -> bool {
    view.proxy().is_some_and(|it| it.problem.is_none() && it.basis.worker.is_some())
}

impl Host<'_> {
    pub fn report(&self) -> Option<&InstallerReport> {
        self.answer?.as_ref().ok()
    }

    pub fn problem(&self) -> Option<&Problem> {
        self.answer?.as_ref().err()
    }

    pub fn phase(&self) -> Option<InstallerPhase> {
        self.report().map(|it| it.phase)
    }

    pub fn is_removed(&self) -> bool {
        self.coordinator.is_none() && self.node.is_none()
    }

    /// Whether nothing can reach its installer, for as long as anyone can tell.
    pub fn is_lost(&self) -> bool {
        self.coordinator.is_none() && self.node.is_none_or(|(_, view)| view.lost)
    }

    /// What each of its daemons was last known to run.
    fn builds(&self) -> impl Iterator<Item = Option<&PackageBuild>> {
        let of_coordinator = self.coordinator.map(|it| it.installation.as_ref());
        let of_agent =
            self.node.and_then(|(_, view)| view.report()).map(|it| it.host.installation.as_ref());
        of_coordinator.into_iter().chain(of_agent).map(|it| it.and_then(Installation::build))
    }

    pub fn runs_only_the_new(&self) -> bool {
        self.builds().all(|build| build == self.target)
    }

    pub fn runs_only_the_old(&self) -> bool {
        self.builds().all(|build| build != self.target)
    }

    /// Which of its daemons does not answer.
    pub fn absence(&self) -> Option<String> {
        let of_coordinator =
            self.coordinator.filter(|it| !it.is_up).map(|_| "its coordinator is down".into());
        let of_agent = self.node.and_then(|(_, view)| match &view.silence {
            Some(why) => Some(format!("its agent is silent: {why}")),
            None => view.report().is_none().then(|| "its agent has yet to report".into()),
        });
        of_coordinator.or(of_agent)
    }

    pub fn working_parts(&self) -> WorkingParts {
        let Some((node, view)) = self.node else { return WorkingParts::default() };
        let ready = self.fleet.replicas_on(node.id);
        let ready = ready.filter(|it| self.observed.condition(it) == Condition::Ready);
        WorkingParts { replicas: ready.map(|it| it.id).collect(), proxy: has_working_proxy(view) }
    }

    /// Why it does not count as returned on the new package.
    pub fn shortfall(&self, before: &WorkingParts) -> Option<String> {
        if let Some(why) = self.absence() {
            return Some(why);
        } else if !self.runs_only_the_new() {
            return Some("a daemon has yet to report the new package".into());
        }
        let (node, view) = self.node?;
        if let Some(why) = &view.refusal {
            return Some(format!("its agent refuses orders: {why}"));
        } else if before.proxy && self.fleet.has_proxy(node) && !has_working_proxy(view) {
            let why = view.proxy().and_then(|it| it.problem.as_deref());
            return Some(format!("its proxy: {}", why.unwrap_or("it has yet to be adopted")));
        }
        let mut wanted = before.replicas.iter().filter_map(|id| self.fleet.replica(*id));
        let unready = wanted.find(|it| {
            it.phase.is_wanted_on_node() && self.observed.condition(it) != Condition::Ready
        })?;
        Some(format!("{}/{} is no longer ready", unready.service, unready.slot))
    }
}
