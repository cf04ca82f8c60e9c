//! A service's past definitions, and the plan that returns to one.

use std::sync::Arc;

use shared::api::status::RevisionStatus;
use shared::base::ids::{Revision, ServiceName};
use shared::spec::secret::SecretName;
use shared::spec::service::ServiceSpec;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::PastRevision;

use super::edits;

/// By default the newest definition that differs from the present one and did not fail. Secrets
/// stay as they are now, since a changed password is not undone with the code.
pub fn rollback_target(
    fleet: &Fleet,
    name: &ServiceName,
    to: Option<Revision>,
) -> Result<Arc<ServiceSpec>, Problem> {
    let service = fleet.existing_service(name)?;
    let present = fleet.with_current_secrets(&service.project, &service.spec);
    let is_target = |past: &&PastRevision| match to {
        Some(revision) => past.revision == revision,
        None => !past.failed && fleet.with_current_secrets(&service.project, &past.spec) != present,
    };
    let past = fleet.revisions_of(name).rev().find(is_target).ok_or_else(|| {
        let has_earlier = present.run.secret_versions.keys().any(|it| has_earlier_value(fleet, it));
        let or_secret =
            if has_earlier { ", and `tidewall secret rollback` takes a secret back" } else { "" };
        let name = fleet.unique_name(name);
        let which = to.map_or("earlier revision".into(), |to| format!("revision {to}"));
        let detail =
            format_args!("{name} has no {which}; `tidewall history {name}` lists them{or_secret}");
        Problem::new(ProblemCode::NotFound, detail)
    })?;
    let since = fleet
        .revisions_of(name)
        .find(|it| it.revision > past.revision && !it.failed)
        .filter(|_| to.is_none());
    let then = since.into_iter().flat_map(|it| &it.spec.run.secret_versions);
    if let Some((secret, _)) = then.into_iter().find(|(secret, version)| {
        present.run.secret_versions.get(*secret).is_some_and(|now| now != *version)
    }) {
        let undo = has_earlier_value(fleet, secret)
            .then(|| format!("`tidewall secret rollback {secret}` undoes that; "));
        let undo = undo.unwrap_or_default();
        let name = fleet.unique_name(name);
        let detail = format_args!(
            "the secret {secret} has changed since {name} did. {undo}\
`tidewall rollback {name} --to {}` returns to the earlier definition, with today's secrets",
            past.revision
        );
        return Err(Problem::new(ProblemCode::Conflict, detail));
    }
    Ok(past.spec.clone())
}

fn has_earlier_value(fleet: &Fleet, name: &SecretName) -> bool {
    fleet
        .secret(name)
        .is_some_and(|it| it.earlier.last().is_some_and(|last| it.sealed.contains_key(last)))
}

/// Oldest first.
pub fn history_of(fleet: &Fleet, name: &ServiceName) -> Result<Vec<RevisionStatus>, Problem> {
    let current = fleet.existing_service(name)?.revision;
    let mut last_good: Option<&PastRevision> = None;
    let status = |past| {
        let keys = |past: &PastRevision| edits::of_service(&past.spec, past.count);
        let mut edits = edits::between(last_good.map(keys).unwrap_or_default(), keys(past));
        edits.retain(|edit| last_good.is_some() || edits::is_notable(edit));
        let &PastRevision { revision, operation, failed, .. } = past;
        last_good = if failed { last_good } else { Some(past) };
        let (at, approver) =
            fleet.approval_of(operation).map(|entry| (entry.at, entry.who.clone())).unzip();
        RevisionStatus {
            revision,
            operation,
            at,
            approver,
            current: revision == current,
            failed,
            edits,
        }
    };
    Ok(fleet.revisions_of(name).map(status).collect())
}
