//! The backups that `[backup]` makes: listing them, asking for them and stopping them.

use actix_web::web::{Data, Json, Query, ReqData};
use files::restic::Fault;
use futures_util::{StreamExt, stream};
use planner::authority::may_back_up;
use planner::controllers::backups::known_subjects;
use shared::api::access::Role;
use shared::api::backups::StoredBackup;
use shared::api::backups::{BackupQuery, BackupStatus, StoredBackups};
use shared::base::ids::ServiceName;
use shared::wire::Problem;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{ListBackups, RequestBackups, StopBackups, Who};

use super::{ApiState, Caller, internal};
use crate::effects::repositories::Repositories;

const READ_AT_ONCE: usize = 4;

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(ListBackups, list), handle(RequestBackups, request), handle(StopBackups, stop)]
}

async fn list(
    api: Data<ApiState>,
    Query(query): Query<BackupQuery>,
) -> Answer<Json<StoredBackups>> {
    let (keys, state_dir) = (api.keys.clone(), api.state_dir.clone());
    let known = api.fleet.read(move |engine, _| {
        let fleet = engine.fleet();
        fleet.backup_spec()?;
        let service = query.service.map(|it| fleet.find_owner_of_data(&it)).transpose()?;
        let subjects = known_subjects(fleet, service.as_ref()).into_iter().map(|subject| {
            let must_exist = fleet
                .backups_of(&subject)
                .is_some_and(|it| it.last_good.is_some() || it.failure.is_some());
            (subject.clone(), fleet.unique_subject(&subject), must_exist)
        });
        Ok((
            subjects.collect::<Vec<_>>(),
            Repositories::of(fleet, &keys.vault(fleet), &state_dir).map_err(internal)?,
        ))
    });
    let (subjects, repositories) = &known.await?;
    let lists = stream::iter(subjects).map(async |it| (it, repositories.list(&it.0).await));
    let (mut lists, mut all) = (lists.buffered(READ_AT_ONCE), StoredBackups::default());
    while let Some(((_, subject, must_exist), list)) = lists.next().await {
        match list {
            Ok(backups) => {
                let shown = |it| StoredBackup { subject: subject.clone(), ..it };
                all.backups.extend(backups.into_iter().map(shown));
            }
            Err(error) if error.fault == Fault::Missing && !must_exist => {}
            Err(error) => all.problems.push((subject.clone(), error.to_string())),
        }
    }
    all.backups.sort_by_key(|it| it.at);
    Ok(Json(all))
}

/// The stored name of the service, if there is one.
async fn permitted(
    api: &ApiState,
    role: Role,
    typed: Option<ServiceName>,
) -> Result<Option<ServiceName>, Problem> {
    api.fleet
        .read(move |engine, _| {
            let name = typed.map(|it| engine.fleet().find_service(&it)).transpose()?;
            may_back_up(&role, engine.fleet(), name.as_ref()).map(|()| name)
        })
        .await
}

async fn request(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(BackupQuery { service }): Json<BackupQuery>,
) -> Answer<Json<Vec<BackupStatus>>> {
    let Caller { name, role, .. } = caller.confirmed(&api)?;
    let service = permitted(&api, role, service).await?;
    Ok(Json(api.fleet.request_backups(service, name).await?))
}

async fn stop(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(BackupQuery { service }): Json<BackupQuery>,
) -> Answer<NoContent> {
    let Caller { name, role, .. } = caller.confirmed(&api)?;
    let service = permitted(&api, role, service).await?;
    api.fleet.stop_backups(service, name).await?;
    Ok(NoContent)
}
