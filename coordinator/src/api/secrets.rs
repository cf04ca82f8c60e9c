//! Secrets go in and never come out, but to the nodes that need them.

use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::plan::Intent;
use shared::api::secrets::{SecretStatus, SecretUpload, StagedSecret};
use shared::spec::secret::{MAX_SECRET_SIZE, SecretName};
use shared::spec::service::{EnvName, ServiceSpec};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use transport::http::server::Answer;

use super::{Caller, Shared};
use crate::vault::Vault;

pub async fn list(shared: Data<Shared>) -> Answer<Json<Vec<SecretStatus>>> {
    Ok(Json(shared.fleet.read(|engine, _| Ok(engine.fleet().secret_statuses())).await?))
}

/// The value in force keeps its version, so setting it again changes nothing.
pub async fn stage(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<SecretName>,
    Json(SecretUpload { value }): Json<SecretUpload>,
) -> Answer<Json<StagedSecret>> {
    caller.confirmed(&shared)?;
    if value.0.len() as u64 > MAX_SECRET_SIZE.0 {
        let detail = format_args!("the value is over the limit of {MAX_SECRET_SIZE}");
        return Err(Problem::new(ProblemCode::TooLarge, detail).into());
    }
    let (name, vault) = (name.into_inner(), shared.vault.clone());
    let version = shared.fleet.command(move |engine, now| {
        let fleet = engine.fleet();
        let known = fleet.secret(&name).into_iter().flat_map(|secret| {
            secret.current.into_iter().chain(secret.sealed.keys().next_back().copied())
        });
        let is_same = |it: &_| vault.reveal(fleet, &name, Some(*it)).is_ok_and(|old| old == value);
        match known.collect::<Vec<_>>().into_iter().find(is_same) {
            Some(version) => Ok(version),
            None => engine.stage_secret(&name, |version| vault.seal(&name, version, &value), now),
        }
    });
    Ok(Json(StagedSecret { version: version.await? }))
}

/// Refuses a new variable, or a new value, with which a secret breaks the URL that it stands in.
pub fn check_urls(vault: &Vault, fleet: &Fleet, intent: &Intent) -> Result<(), Problem> {
    let check = |spec: &ServiceSpec, is_new: &dyn Fn(&EnvName, &SecretName) -> bool, version| {
        for (variable, text) in &spec.run.env {
            let value = |name: &SecretName| {
                let value =
                    is_new(variable, name).then(|| vault.reveal(fleet, name, version))?.ok()?;
                value.as_text().map(String::from)
            };
            if let Some(secret) = text.secret_that_breaks_url(value) {
                let detail = format_args!(
                    "the value of the secret {secret} would break the URL in {variable} of {}; \
write its reference with the `url` filter, as in ${{PASSWORD|url}}",
                    spec.name
                );
                return Err(Problem::new(ProblemCode::Blocked, detail));
            }
        }
        Ok(())
    };
    let check_definition = |spec: &ServiceSpec| {
        let old = fleet.service(&spec.name).map(|it| &it.spec.run.env);
        check(spec, &|name, _| old.is_none_or(|old| old.get(name) != spec.run.env.get(name)), None)
    };
    let check_value = |name: &SecretName, version| {
        let mut holders = fleet
            .services_with_secret(name)
            .filter(|_| fleet.secret(name).is_some_and(|it| it.current != version));
        holders.try_for_each(|holder| check(&holder.spec, &|_, secret| secret == name, version))
    };
    match intent {
        Intent::Apply { file, .. } => {
            file.services.iter().try_for_each(|spec| check_definition(spec))
        }
        Intent::Rollback { service, to } => {
            planner::proposal::history::rollback_target(fleet, service, *to)
                .map_or(Ok(()), |spec| check_definition(&spec))
        }
        Intent::SetSecret { name, version, .. } => check_value(name, Some(*version)),
        Intent::RollbackSecret { name } => {
            match fleet.secret(name).and_then(|it| it.earlier.last()) {
                Some(version) => check_value(name, Some(*version)),
                None => Ok(()),
            }
        }
        _ => Ok(()),
    }
}
