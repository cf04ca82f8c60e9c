//! Moving the store to etcd, and adding and removing coordinators.

use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::coordinators::{CoordinatorFiles, EtcdAccess};
use shared::base::ids::NodeName;
use shared::wire::{Problem, ProblemCode};
use transport::http::server::Answer;

use super::{Caller, Shared};
use crate::etcd::{Etcd, access};
use crate::ha;

const NEXT_LOOK: Duration = Duration::from_secs(5);

fn conflict(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Conflict, detail)
}

fn internal(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Internal, detail)
}

impl Shared {
    fn etcd(&self) -> Result<&Etcd, Problem> {
        self.etcd.as_ref().ok_or_else(|| {
            conflict("the fleet's store is SQLite, for one coordinator; see `tidewall ha enable`")
        })
    }
}

/// Repeating it changes nothing.
pub async fn move_to_etcd(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Json(wanted): Json<EtcdAccess>,
) -> Answer<HttpResponse> {
    if shared.etcd.is_some() {
        if access::load(&shared.state_dir).map_err(internal)? != Some(wanted) {
            return Err(conflict(
                "the fleet's store is in etcd already. To reach that another way, edit etcd.toml \
                 in each coordinator's state folder, and restart them one by one",
            )
            .into());
        }
        return Ok(HttpResponse::NoContent().finish());
    }
    let etcd = Etcd::new(&wanted).map_err(|why| Problem::new(ProblemCode::BadRequest, why))?;
    let vacant = etcd.spawn(ha::check_vacant).await.map_err(internal)?;
    // If an earlier request has moved the store meanwhile, the fleet in etcd is this one.
    shared.fleet.read(|_, _| Ok(())).await?;
    vacant.map_err(conflict)?;
    let peer_address = shared.council.own().peer_address;
    transport::http::address::listen(peer_address)
        .map_err(|error| conflict(error.context("the coordinator needs its `peer_port`")))?;
    let endpoints = wanted.endpoints.join(", ");
    shared.audit(&caller, format!("asked to move the store to etcd at {endpoints}")).await?;
    let dir = shared.state_dir.clone();
    shared.fleet.move_store(move |store| ha::copy_to_etcd(store, &etcd, &wanted, &dir)).await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn keys(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<CoordinatorFiles>> {
    shared.etcd()?;
    shared.audit(&caller, "took the keys for a new coordinator".into()).await?;
    Ok(Json(ha::files_for_newcomer(&shared.state_dir).map_err(internal)?))
}

pub async fn remove(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<NodeName>,
) -> Answer<HttpResponse> {
    let removal = shared.etcd()?.spawn(|etcd| ha::remove(etcd, name.clone()));
    removal.await.map_err(internal)??;
    shared.audit(&caller, format!("removed the coordinator {name}")).await?;
    // So that the caller's next request finds it gone. Only its return would outlast the timeout.
    let mut seats = shared.council.changes();
    let is_gone = seats.wait_for(|seats| seats.iter().all(|seat| seat.member.name != *name));
    let _ = tokio::time::timeout(NEXT_LOOK, is_gone).await;
    Ok(HttpResponse::NoContent().finish())
}
