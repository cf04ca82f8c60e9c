//! Secrets go in and never come out, but to the nodes that need them.

use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::plan::Intent;
use shared::api::secrets::{SecretStatus, SecretUpload, StagedSecret};
use shared::spec::secret::{MAX_SECRET_SIZE, SecretName};
use shared::spec::service::{EnvName, ServiceSpec};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{ListSecrets, StageSecret, Who};

use super::{ApiState, Caller};
use crate::vault::Vault;

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(ListSecrets, list), handle(StageSecret, stage)]
}

async fn list(api: Data<ApiState>) -> Answer<Json<Vec<SecretStatus>>> {
    Ok(Json(api.fleet.read(|engine, _| Ok(engine.fleet().secret_statuses())).await?))
}

/// The value in force keeps its version, so setting it again changes nothing.
async fn stage(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<SecretName>,
    Json(upload): Json<SecretUpload>,
) -> Answer<Json<StagedSecret>> {
    caller.confirmed(&api)?;
    if upload.value.0.len() as u64 > MAX_SECRET_SIZE.0 {
        let detail = format_args!("the value is over the limit of {MAX_SECRET_SIZE}");
        return Err(Problem::new(ProblemCode::TooLarge, detail).into());
    }
    Ok(Json(api.fleet.stage_secret(name.into_inner(), upload, api.keys.clone()).await?))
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
        let mut users = fleet
            .services_to_get_secret(name)
            .filter(|_| fleet.secret(name).is_some_and(|it| it.current != version));
        let own = |it: &SecretName| name.in_place_of(it);
        users.try_for_each(|user| {
            check(&user.spec.with_secrets_renamed(own), &|_, secret| secret == name, version)
        })
    };
    match &planner::names::resolve(fleet, intent)? {
        Intent::Apply { file, .. } => {
            file.services.iter().try_for_each(|spec| check_definition(spec))
        }
        Intent::Rollback { service, to } => {
            planner::proposal::history::rollback_target(fleet, service, *to)
                .map_or(Ok(()), |spec| check_definition(&spec))
        }
        Intent::SetSecret { name, version, .. } => check_value(name, Some(*version)),
        Intent::RollbackSecret { name, .. } => {
            match fleet.secret(name).and_then(|it| it.earlier.last()) {
                Some(version) => check_value(name, Some(*version)),
                None => Ok(()),
            }
        }
        _ => Ok(()),
    }
}
