//! Secrets go in and never come out, but to the nodes that need them.

use actix_web::web::{Data, Json, Path, ReqData};
use shared::secret::{MAX_SECRET_SIZE, SecretName, SecretStatus, SecretUpload, StagedSecret};
use shared::wire::{Problem, ProblemCode};
use transport::server::Answer;

use super::{Caller, Shared};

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
