//! Moving the store to etcd, and adding and removing coordinators.

use std::time::Duration;

use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::coordinators::{CoordinatorFiles, EtcdAccess};
use shared::base::ids::NodeName;
use shared::wire::{Problem, ProblemCode};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{GetCoordinatorFiles, MoveToEtcd, RemoveCoordinator, Who};

use super::{ApiState, Caller, internal};
use crate::etcd::{Etcd, access};
use crate::ha::{enabling, enrolment};

const NEXT_POLL: Duration = Duration::from_secs(5);

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(MoveToEtcd, move_to_etcd),
        handle(GetCoordinatorFiles, keys),
        handle(RemoveCoordinator, remove),
    ]
}

fn conflict(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Conflict, detail)
}

fn etcd_of(api: &ApiState) -> Result<&Etcd, Problem> {
    api.etcd.as_ref().ok_or_else(|| {
        conflict("the fleet's store is SQLite, for one coordinator; see `tidewall ha enable`")
    })
}

/// Repeating it changes nothing.
async fn move_to_etcd(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(wanted): Json<EtcdAccess>,
) -> Answer<NoContent> {
    if api.etcd.is_some() {
        if access::load(&api.state_dir).map_err(internal)? != Some(wanted) {
            return Err(conflict(
                "the fleet's store is in etcd already. To reach that another way, edit etcd.toml \
                 in each coordinator's state folder, and restart them one by one",
            )
            .into());
        }
        return Ok(NoContent);
    }
    let etcd = Etcd::new(&wanted).map_err(|why| Problem::new(ProblemCode::BadRequest, why))?;
    let vacant = etcd.spawn(enabling::check_vacant).await.map_err(internal)?;
    // If an earlier request has moved the store meanwhile, the fleet in etcd is this one.
    api.fleet.read(|_, _| Ok(())).await?;
    vacant.map_err(conflict)?;
    let peer_address = api.coordinators.own().peer_address;
    transport::http::address::listen(peer_address)
        .map_err(|error| conflict(error.context("the coordinator needs its `peer_port`")))?;
    let endpoints = wanted.endpoints.join(", ");
    api.audit(&caller, format!("asked to move the store to etcd at {endpoints}")).await?;
    let dir = api.state_dir.clone();
    api.fleet.move_store(move |store| enabling::copy_to_etcd(store, &etcd, &wanted, &dir)).await?;
    Ok(NoContent)
}

async fn keys(api: Data<ApiState>, caller: ReqData<Caller>) -> Answer<Json<CoordinatorFiles>> {
    etcd_of(&api)?;
    api.audit(&caller, "took the keys for a new coordinator".into()).await?;
    Ok(Json(enabling::files_for_newcomer(&api.state_dir, &api.keys).map_err(internal)?))
}

async fn remove(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<NodeName>,
) -> Answer<NoContent> {
    let removal = etcd_of(&api)?.spawn(|etcd| enrolment::remove(etcd, name.clone()));
    removal.await.map_err(internal)??;
    api.audit(&caller, format!("removed the coordinator {name}")).await?;
    // So that the caller's next request finds it gone. Only its return would outlast the timeout.
    let mut members = api.coordinators.changes();
    let is_gone =
        members.wait_for(|members| members.iter().all(|known| known.member.name != *name));
    let _ = tokio::time::timeout(NEXT_POLL, is_gone).await;
    Ok(NoContent)
}
