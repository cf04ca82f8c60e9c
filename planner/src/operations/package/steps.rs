//! The next step of an upgrade: forwards, backwards after a failure, and at its end.

use shared::api::status::Failure;
use shared::base::text::joined;
use shared::base::units::Period;
use shared::wire::ProblemCode;
use shared::wire::package::InstallerPhase as Phase;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{HostStep, Operation, Stage, Upgrade};

use super::calls::goal_of;
use super::host::{Host, hosts_of};
use crate::operations::Kind;
use crate::operations::runner::{Advance, Turn};
use crate::step::Step;

/// From the last step of any host. An installer's own limits end sooner.
const DEADLINE: Period = Period::seconds(15 * 60);
/// The outcome is settled by then. A host that misses it only keeps a file until the next upgrade.
const CLOSING_DEADLINE: Period = Period::seconds(30);
const MOST_PREPARING: usize = 8;

enum Move {
    /// With a line for the log.
    Host(usize, HostStep, Option<String>),
    Stage(Stage),
    Wait,
    /// It is paused, between two steps.
    Rest,
}

impl Host<'_> {
    fn goes_to(&self, step: HostStep, news: impl std::fmt::Display) -> Move {
        Move::Host(self.at, step, Some(format!("{}: {news}", self.record.name)))
    }

    fn goes_quietly_to(&self, step: HostStep) -> Move {
        Move::Host(self.at, step, None)
    }

    fn new_version(&self) -> String {
        joined(self.target.map(|it| &it.version), "")
    }

    /// With its installer's account, if that has one.
    fn failure(&self, what: &str) -> Failure {
        let (report, name) = (self.report(), &self.record.name);
        let why = report.and_then(|it| it.note.clone()).or(self.problem().map(|it| it.to_string()));
        let why = why.map(|why| format!(": {why}")).unwrap_or_default();
        Failure {
            output: report.map(|it| it.output.clone()).unwrap_or_default(),
            ..Failure::because(format!("{name} {what} {}{why}", self.new_version()))
        }
    }
}

/// The one that must answer before another host's daemons may stop, or the upgrade end.
fn awaited<'a>(hosts: &'a [Host<'a>]) -> Option<&'a Host<'a>> {
    let next = hosts.iter().position(|it| it.record.step == HostStep::Prepared);
    let counts = |it: &Host| {
        it.coordinator.is_some() || it.record.step == HostStep::Kept || Some(it.at) == next
    };
    hosts.iter().find(|it| counts(it) && !it.is_lost() && it.absence().is_some())
}

/// For a step that is under way.
fn go_on(
    host: &Host,
    upgrade: &Upgrade,
    is_coordinator_new: bool,
) -> Result<Option<Move>, Failure> {
    use HostStep::*;
    let is_refused = host.problem().is_some_and(|it| it.code != ProblemCode::Unavailable);
    Ok(match (host.record.step, host.phase()) {
        (Due | Preparing | Prepared | Installing | Keeping, _) if host.is_removed() => {
            Some(host.goes_to(Unchanged, "left out, since it has been removed"))
        }
        // The new package may be the cause, here or on the coordinator.
        (Prepared, _) if host.is_lost() && is_coordinator_new => {
            let (name, version) = (&host.record.name, host.new_version());
            return Err(Failure::because(format!("{name} is lost to a coordinator on {version}")));
        }
        (Kept, _) if host.is_lost() && !host.is_removed() => {
            return Err(host.failure("is lost since it went to"));
        }
        (Due | Preparing | Prepared, _) if host.is_lost() => Some(host.goes_to(
            Unchanged,
            "left out, since it is lost. Once it is back, run `tidewall upgrade` again",
        )),
        (Preparing, Some(Phase::Prepared)) => {
            Some(host.goes_to(Prepared, "has the package, and has saved its present one"))
        }
        (Preparing, Some(Phase::Refused)) => return Err(host.failure("cannot take")),
        (Preparing, _) if is_refused => return Err(host.failure("cannot take")),
        (Installing | Keeping, Some(Phase::Refused | Phase::Unaware)) => {
            return Err(host.failure("cannot take"));
        }
        (Installing | Keeping, Some(Phase::PuttingBack | Phase::PutBack)) => {
            let mut failure = host.failure("failed on");
            // What its installer cannot see.
            let seen = host.shortfall(&upgrade.baseline).filter(|_| host.runs_only_the_new());
            failure.reason.extend(seen.map(|why| format!(" ({why})")));
            return Err(failure);
        }
        (Installing | Keeping, _) if host.is_lost() => {
            return Err(host.failure("has not returned on"));
        }
        (Installing, Some(Phase::OnTrial)) if host.shortfall(&upgrade.baseline).is_none() => {
            Some(host.goes_quietly_to(Keeping))
        }
        (Keeping, Some(Phase::Kept)) if host.runs_only_the_new() => {
            Some(host.goes_to(Kept, format_args!("is back, on {}", host.new_version())))
        }
        (Keeping | Kept, _) if !host.runs_only_the_new() => {
            return Err(host.failure("has gone back from"));
        }
        _ => None,
    })
}

fn forwards(hosts: &[Host], upgrade: &Upgrade, is_paused: bool) -> Result<Move, Failure> {
    use HostStep::*;
    let is_coordinator_new =
        upgrade.hosts.iter().any(|it| it.has_coordinator && it.step.may_have_the_new());
    if let Some(next) =
        hosts.iter().find_map(|it| go_on(it, upgrade, is_coordinator_new).transpose())
    {
        return next;
    }
    let at = |step| hosts.iter().filter(move |it| it.record.step == step);
    let preparing = at(Preparing).count();
    let is_busy = preparing > 0 || hosts.iter().any(|it| it.record.step.restarts_daemons());
    Ok(match (at(Due).next(), at(Prepared).next()) {
        _ if is_paused && !is_busy => Move::Rest,
        (Some(due), _) if !is_paused && preparing < MOST_PREPARING => {
            due.goes_quietly_to(Preparing)
        }
        _ if is_busy || awaited(hosts).is_some() => Move::Wait,
        (_, Some(next)) => {
            next.goes_to(Installing, format_args!("installing {}", next.new_version()))
        }
        (_, None) => Move::Stage(Stage::Closing),
    })
}

fn backwards(hosts: &[Host], is_overdue: bool) -> Move {
    use HostStep::*;
    let is_changed = |it: &&Host| it.record.step.may_have_the_new();
    let Some(host) = hosts.iter().rfind(is_changed) else { return Move::Stage(Stage::Closing) };
    let is_given_up = is_overdue || host.is_lost();
    match (host.record.step, host.phase()) {
        _ if host.is_removed() => host.goes_quietly_to(Unchanged),
        (_, Some(Phase::Refused)) => host.goes_quietly_to(Unchanged),
        (Installing | Keeping | Kept, _) => host.goes_to(PuttingBack, "putting its package back"),
        (_, Some(Phase::PutBack))
            if is_given_up || (host.absence().is_none() && host.runs_only_the_old()) =>
        {
            let own_cause = host.report().and_then(|it| it.note.as_ref());
            let own_cause = own_cause.map(|why| format!(" ({why})")).unwrap_or_default();
            host.goes_to(Unchanged, format_args!("is back on its old package{own_cause}"))
        }
        _ if is_given_up => host.goes_to(Stranded, "cannot be put back"),
        _ => Move::Wait,
    }
}

fn closing(hosts: &[Host], is_overdue: bool) -> Move {
    let mut open = hosts.iter().filter(|it| goal_of(it.record.step, Stage::Closing).is_some());
    let is_any_open = open.clone().next().is_some();
    let close = |host: &Host| {
        let is_kept = host.record.step == HostStep::Kept;
        let last = if is_kept { HostStep::Upgraded } else { HostStep::Unchanged };
        match host.phase() {
            Some(Phase::PutBack) if is_kept => Some(host.goes_to(
                HostStep::Stranded,
                "has put its old package back, too late for the others to follow",
            )),
            Some(Phase::Finished | Phase::Refused | Phase::PutBack) => {
                Some(host.goes_quietly_to(last))
            }
            _ => host.is_lost().then(|| host.goes_quietly_to(last)),
        }
    };
    match open.find_map(close) {
        Some(next) => next,
        None if is_any_open && !is_overdue => Move::Wait,
        None => Move::Stage(Stage::Counting),
    }
}

/// What it was that kept some hosts from ending as the others have.
fn final_failure(operation: &Operation, upgrade: &Upgrade) -> Option<Failure> {
    let stranded = upgrade.hosts.iter().filter(|it| it.step == HostStep::Stranded);
    let names: Vec<_> = stranded.map(|it| &it.name).collect();
    let Some(failure) = operation.failure.clone() else {
        let reason = format!("{} went back to the old package", joined(&names, ", "));
        return (!names.is_empty())
            .then(|| Failure { rolled_back: false, ..Failure::because(reason) });
    };
    let advice = |name| {
        format!(
            "{name} may still have the new package. If so, run there: \
             dpkg -i /var/lib/tidewall/upgrade/previous.deb"
        )
    };
    Some(Failure { leftovers: names.into_iter().map(advice).collect(), ..failure })
}

fn take(step: &mut Step, operation: &Operation, upgrade: &Upgrade, next: Move) {
    let (mut operation, mut upgrade) = (operation.clone(), upgrade.clone());
    let mut stage = operation.stage;
    match next {
        Move::Host(at, to, news) => {
            if to == HostStep::Installing {
                let hosts = hosts_of(step.fleet, step.observed, operation.id, &upgrade);
                upgrade.baseline = hosts[at].working_parts();
            }
            upgrade.hosts[at].step = to;
            news.into_iter().for_each(|news| step.fleet.log(step.now, Some(operation.id), news));
        }
        Move::Stage(next) => stage = next,
        Move::Wait | Move::Rest => {}
    }
    if stage == Stage::Counting {
        operation.failure = final_failure(&operation, &upgrade);
    }
    operation.gates.upgrade = Some(upgrade);
    step.fleet.set_operation(operation.at(stage, step.now.wall));
    if stage == Stage::Counting {
        // What the new agents can do has been left out of their records so far.
        for id in step.fleet.members().map(|it| it.id).collect::<Vec<_>>() {
            if let Some(report) = step.observed.node(id).report() {
                step.fleet.note_abilities(id, &report.host);
            }
        }
    }
}

/// How many hosts have the new package, and how many are to.
pub(crate) fn progress(upgrade: &Upgrade) -> (usize, usize) {
    let steps = upgrade.hosts.iter().map(|it| it.step);
    (
        steps.filter(|it| matches!(it, HostStep::Kept | HostStep::Upgraded)).count(),
        upgrade.hosts.len(),
    )
}

fn describe_wait(hosts: &[Host], upgrade: &Upgrade, operation: &Operation) -> Option<String> {
    let is_called = |it: &&Host| goal_of(it.record.step, operation.stage).is_some();
    let restarting = hosts.iter().find(|it| it.record.step.restarts_daemons());
    let Some(host) = restarting.or(hosts.iter().find(is_called)) else {
        let host = awaited(hosts)?;
        return Some(format!("{} to answer ({})", host.record.name, host.absence()?));
    };
    let of_installer = match host.phase() {
        Some(Phase::Unaware) => Some("its tidewall-upgrade.path has yet to take the order".into()),
        Some(Phase::PuttingBack) => host.report().and_then(|it| it.output.last().cloned()),
        _ => host.report().and_then(|it| it.note.clone()),
    };
    let detail = of_installer.or(host.problem().map(|it| it.to_string()));
    let (what, detail) = match (host.record.step, host.phase()) {
        _ if operation.stage == Stage::Closing => ("give up its way back", detail),
        (HostStep::Preparing, _) => ("prepare", detail),
        (HostStep::PuttingBack, _) => ("return on its old package", detail.or(host.absence())),
        (_, Some(Phase::OnTrial)) => ("return", host.shortfall(&upgrade.baseline)),
        _ => ("install the package", detail),
    };
    let detail = detail.map(|it| format!(" ({it})")).unwrap_or_default();
    Some(format!("{} to {what}{detail}", host.record.name))
}

pub(in crate::operations) struct PackageUpgrade;

impl Kind for PackageUpgrade {
    fn advance(&self, Turn { step, operation, clock, .. }: Turn) -> Result<Advance, Failure> {
        let Some(upgrade) = &operation.gates.upgrade else {
            step.fleet.set_operation(operation.clone().at(Stage::Counting, step.now.wall));
            return Ok(Advance::Changed);
        };
        let is_closing = operation.stage == Stage::Closing;
        let deadline = clock.active_at + if is_closing { CLOSING_DEADLINE } else { DEADLINE };
        let is_overdue = step.now.moment >= deadline;
        let hosts = hosts_of(step.fleet, step.observed, operation.id, upgrade);
        let next = match operation.failure {
            _ if is_closing => closing(&hosts, is_overdue),
            Some(_) => backwards(&hosts, is_overdue),
            None => forwards(&hosts, upgrade, operation.paused)?,
        };
        match next {
            Move::Wait if is_overdue => {
                let what = describe_wait(&hosts, upgrade, operation).unwrap_or_default();
                Err(Failure::because(format!("gave up after {DEADLINE} of waiting for {what}")))
            }
            Move::Wait => {
                clock.wake_at = Some(deadline);
                Ok(Advance::Waits)
            }
            Move::Rest => {
                (clock.active_at, clock.wake_at) = (step.now.moment, None);
                Ok(Advance::Waits)
            }
            Move::Host(..) | Move::Stage(_) => {
                clock.active_at = step.now.moment;
                take(step, operation, upgrade, next);
                Ok(Advance::Changed)
            }
        }
    }

    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        step.fleet.log(step.now, Some(operation.id), format!("rolling back: {}", failure.reason));
        let failure = Some(failure);
        step.fleet.set_operation(Operation { failure, paused: false, ..operation.clone() });
    }

    /// A host that is on trial would take a pause for a failure.
    fn pauses_by_itself(&self) -> bool {
        true
    }

    fn describe(
        &self,
        fleet: &Fleet,
        observed: &Observed,
        operation: &Operation,
    ) -> Option<String> {
        let upgrade = operation.gates.upgrade.as_ref()?;
        describe_wait(&hosts_of(fleet, observed, operation.id, upgrade), upgrade, operation)
    }
}
