//! What a definition needs of the fleet: its secrets, the services that it uses, Docker and HAProxy.

use std::sync::Arc;

use shared::api::plan::{BlockerCode, ChangeKind};
use shared::base::ids::ServiceName;
use shared::base::text::nearest;
use shared::spec::backup::BackupTable;
use shared::spec::secret::SecretName;
use shared::spec::service::Role;
use state::observed::Needs;
use state::records::{Service, Target};

use super::Proposer;
use super::blockers::{blocker, in_progress};
use super::drafts::Draft;

fn hint<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let near = nearest(name, known);
    near.map(|near| format!(" (the nearest is {near})")).unwrap_or_default()
}

fn is_callable(service: &Service) -> bool {
    let run = &service.spec.run;
    !service.leaving && (run.role == Role::Server || !run.ports.is_empty())
}

fn admits(used: &Service, user: &Service) -> bool {
    used.project == user.project || used.spec.open_to.contains(&user.project)
}

pub(crate) fn check_needs(proposer: &mut Proposer) {
    let mut found = Vec::new();
    for draft in &proposer.drafts.services {
        let mut block = |code, message| found.push(blocker(code, draft.new.name(), message));
        if draft.kind != ChangeKind::Move && !draft.new.leaving {
            if !proposer.drafts.rules.sets_secret {
                check_secrets(proposer, draft, &mut block);
            }
            check_uses(proposer, draft, &mut block);
            check_guests(proposer, draft, &mut block);
        }
        if draft.old.as_deref().is_some_and(is_callable) && !is_callable(&draft.new) {
            check_users(proposer, draft.new.name(), &mut block);
        }
        check_hosts(proposer, draft, &mut block);
    }
    let table = proposer.drafts.backup.as_ref().and_then(BackupTable::spec);
    for secret in table.into_iter().flat_map(|it| it.all_secrets()) {
        let is_known = proposer.fleet.secret(secret).is_some_and(|it| it.current.is_some());
        let obstacle = obstacle_to_secret(proposer, &Target::BackupTable, secret, is_known);
        found.extend(obstacle.map(|(code, message)| blocker(code, Target::BackupTable, message)));
    }
    proposer.blockers.extend(found);
}

fn obstacle_to_secret(
    proposer: &Proposer,
    user: &dyn std::fmt::Display,
    secret: &SecretName,
    is_known: bool,
) -> Option<(BlockerCode, String)> {
    let (fleet, target) = (proposer.fleet, Target::Secret(secret.clone()));
    if is_known {
        let first = fleet.operation_on(&target)?;
        return Some((
            BlockerCode::OperationInProgress,
            in_progress(proposer.fleet, first, &target),
        ));
    }
    let hint = hint(secret.as_str(), fleet.secrets().map(|it| it.name.as_str()));
    // Without a project, the command would set a namesake that some project has.
    let is_plain = fleet.find_secret(secret, None).is_ok_and(|it| it == *secret);
    let arguments =
        if is_plain { secret.clone() } else { secret.within(&Default::default()) }.arguments();
    let secret = secret.bare();
    let message = format!(
        "{user} needs the secret {secret}, which does not exist{hint}; \
         `tidewall secret set {arguments}` makes it"
    );
    Some((BlockerCode::UnknownSecret, message))
}

fn check_secrets(proposer: &Proposer, draft: &Draft, block: &mut impl FnMut(BlockerCode, String)) {
    for secret in draft.new.spec.secrets() {
        let is_known = draft.new.spec.run.secret_versions.contains_key(secret);
        if let Some((code, message)) =
            obstacle_to_secret(proposer, draft.new.name(), secret, is_known)
        {
            block(code, message);
        }
    }
}

fn check_uses(proposer: &Proposer, draft: &Draft, block: &mut impl FnMut(BlockerCode, String)) {
    let (fleet, name) = (proposer.fleet, draft.new.name());
    for used in &draft.new.spec.run.uses {
        let planned = proposer.drafts.service(used).map(|draft| &draft.new);
        let why = match planned.or(fleet.service(used).map(|service| &**service)) {
            Some(service) if service.leaving => "is being removed".into(),
            Some(service) if !is_callable(service) => "listens on no port".into(),
            // What has used it since before that took leave goes on.
            Some(service)
                if !admits(service, &draft.new)
                    && !draft.old.as_ref().is_some_and(|old| old.spec.run.uses.contains(used)) =>
            {
                let (theirs, own) = (&service.project, &draft.new.project);
                block(
                    BlockerCode::NotOpen,
                    format!(
                        "{name} uses {used}, which belongs to project {theirs}; that needs `open_to = [\"{own}\"]` in {used}"
                    ),
                );
                continue;
            }
            Some(_) => {
                // An operation that is making it would take it away again if it failed.
                let making = fleet.operation_on_service(used).filter(|first| {
                    let before = first.previous.services.get(used);
                    planned.is_none() && !before.is_some_and(|it| is_callable(it))
                });
                let Some(first) = making else { continue };
                let target = Target::Service(used.clone());
                block(
                    BlockerCode::OperationInProgress,
                    in_progress(proposer.fleet, first, &target),
                );
                continue;
            }
            None => {
                let planned = proposer.drafts.services.iter().map(|draft| draft.new.name());
                let known = fleet.services().map(|service| service.name()).chain(planned);
                format!("is not a service{}", hint(used.as_str(), known.map(|it| it.as_str())))
            }
        };
        block(BlockerCode::UnknownService, format!("{name} uses {used}, which {why}"));
    }
}

/// Closing a service to a project would not stop those of its services that use it.
fn check_guests(proposer: &Proposer, draft: &Draft, block: &mut impl FnMut(BlockerCode, String)) {
    let Some(old) = draft.old.as_ref().filter(|old| old.spec.open_to != draft.new.spec.open_to)
    else {
        return;
    };
    let is_shut_out = |user: &&Arc<Service>| {
        user.spec.run.uses.contains(old.name()) && admits(old, user) && !admits(&draft.new, user)
    };
    if let Some(user) = proposer.fleet.services().find(is_shut_out) {
        block(
            BlockerCode::ServiceInUse,
            format!(
                "{} of project {} uses {}; change or remove it first",
                user.name(),
                user.project,
                old.name()
            ),
        );
    }
}

fn check_users(
    proposer: &Proposer,
    name: &ServiceName,
    block: &mut impl FnMut(BlockerCode, String),
) {
    let previous = proposer.fleet.running_operations().flat_map(|op| op.previous.services.values());
    let mut others = proposer.fleet.services().chain(previous);
    let user = others.find(|other| {
        other.spec.run.uses.contains(name) && proposer.drafts.service(other.name()).is_none()
    });
    if let Some(user) = user {
        let message = format!("{} uses {name}; change or remove it first", user.name());
        block(BlockerCode::ServiceInUse, message);
    }
}

fn check_hosts(proposer: &Proposer, draft: &Draft, block: &mut impl FnMut(BlockerCode, String)) {
    let (name, run) = (draft.new.name(), &draft.new.spec.run);
    if run.container.is_none() && run.uses.is_empty() {
        return;
    }
    let needs = Needs::of(run, Some(&draft.new.spec));
    let lack = |node| Some((node, proposer.observed.node(node).cannot_run(&needs)?));
    if let Some((node, why)) = draft.arrivals().find_map(lack) {
        let node = proposer.fleet.node_name(node);
        let message =
            format!("{name} would run on {node}, which {why}. Mend that, or set `placement`");
        block(BlockerCode::NodeCannotRun, message);
    }
}
