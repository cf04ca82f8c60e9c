//! The routes that change what a node runs, for a coordinator within the fence, and for an
//! administrator outside it.

use std::collections::{BTreeMap, BTreeSet};

use actix_web::HttpRequest;
use actix_web::web::{Data, Json, Path, Payload};
use files::installer::Installer;
use shared::base::digest::Digest;
use shared::base::ids::ReplicaId;
use shared::base::units::Size;
use shared::haproxy::decision::{Reason, ReasonCode, ReloadDecision, Verdict};
use shared::haproxy::edit::{Edited, RenderEdit};
use shared::haproxy::op::MAX_OPS_PER_CHUNK;
use shared::wire::node::NodeReport;
use shared::wire::package::{InstallerOrder, InstallerReport};
use shared::wire::proxy::{ApplyAck, ApplyMode, ApplyRequest, Outcome, WireRender};
use shared::wire::replica::{WantedReplica, WantedSet};
use shared::wire::{Fence, Problem, ProblemCode};
use transport::http::server::Answer;
use transport::pki::identity::Identity;
use transport::routes::content::NoContent;

use super::state::{ApiState, stopping};
use crate::proxy::Apply;
use crate::replicas::{BlobStored, Guard, Want};
use crate::wanted::stored_wanted_set;

/// No artifact may take the room that the ballast gives up.
const RESERVE: Size = Size(1 << 20);

fn bad_request(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::BadRequest, detail)
}

/// `None` for a coordinator.
fn administrator(request: &HttpRequest) -> Option<String> {
    request.conn_data().filter(|caller| **caller != Identity::Coordinator).map(Identity::to_string)
}

/// The work gets the fence to act under, in place of the `claimed` one. Once begun, it ends
/// even if the caller hangs up.
async fn write<T: 'static>(
    state: &ApiState,
    request: &HttpRequest,
    claimed: Fence,
    work: impl AsyncFnOnce(&ApiState, Fence) -> Result<T, Problem> + 'static,
) -> Result<T, Problem> {
    // The body may have come long after the headers.
    state.trust.check_caller(request)?;
    let (state, administrator) = (state.clone(), administrator(request));
    let written = actix_web::rt::spawn(async move {
        let Some(by) = administrator else {
            check_fence(&state, claimed)?;
            return state.manual_mode.by_coordinator(work(&state, claimed)).await;
        };
        state.manual_mode.by_hand(by, async { work(&state, fence_by_hand(&state)).await }).await
    });
    written.await.map_err(|error| Problem::new(ProblemCode::Internal, error))?
}

fn check_fence(state: &ApiState, fence: Fence) -> Result<(), Problem> {
    if fence.is_by_hand() {
        return Err(bad_request("a coordinator's order needs a fence"));
    } else if fence.fleet != state.fleet {
        let detail = format_args!("the node is in fleet {}, not {}", state.fleet, fence.fleet);
        return Err(Problem::new(ProblemCode::StaleFence, detail));
    }
    Ok(())
}

fn fence_by_hand(state: &ApiState) -> Fence {
    let report = state.reporter.current();
    let taken = [report.workloads.fence, report.proxy.and_then(|proxy| proxy.acknowledged)];
    let last = taken.into_iter().flatten().max_by_key(|fence| (fence.epoch, fence.history));
    let Fence { epoch, history, .. } = last.unwrap_or_default();
    Fence::by_hand(state.fleet, epoch, history)
}

fn stored_set(state: &ApiState) -> Result<WantedSet, Problem> {
    let stored = stored_wanted_set(&state.dir);
    let stored = stored.map_err(|error| Problem::new(ProblemCode::Internal, error))?;
    stored.ok_or_else(|| Problem::new(ProblemCode::NotFound, "the node has no wanted set yet"))
}

async fn set_wanted(state: &ApiState, mut set: WantedSet) -> Result<NodeReport, Problem> {
    if set.fence.is_by_hand() {
        check_written_by_hand(&set.replicas)?;
        (set.recovery_snapshot, set.firewall, set.mesh) = stored_set(state)
            .map(|stored| (stored.recovery_snapshot, stored.firewall, stored.mesh))
            .unwrap_or_default();
    }
    state.replicas.send(Want(set)).await.map_err(stopping)??;
    Ok(state.reporter.current())
}

async fn apply_render(state: &ApiState, request: ApplyRequest) -> Result<ApplyAck, Problem> {
    let by_hand = request.fence.is_by_hand();
    let wanted = state.wanted.borrow().clone();
    let firewall = wanted.as_ref().and_then(|it| it.firewall.as_ref());
    if firewall.is_some_and(|it| request.local_ports.iter().any(|port| !it.ports.contains(port))) {
        let guard = Guard { fence: request.fence, ports: request.local_ports.clone() };
        state.replicas.send(guard).await.map_err(stopping)?;
    }
    match state.proxy()?.send(Apply(request)).await.map_err(stopping)?? {
        Outcome::Rejected { message } if by_hand => Err(bad_request(message)),
        outcome => Ok(ApplyAck { outcome, report: state.reporter.current() }),
    }
}

/// For slips that a coordinator never makes.
fn check_written_by_hand(replicas: &[WantedReplica]) -> Result<(), Problem> {
    let (mut ids, mut addresses) = (BTreeSet::new(), BTreeMap::new());
    for WantedReplica { id, listen, check, .. } in replicas {
        if !ids.insert(id) {
            return Err(bad_request(format_args!("replica {id} is listed twice")));
        } else if check.interval.duration().is_zero() || check.timeout.duration().is_zero() {
            return Err(bad_request(format_args!(
                "the check of {id} has an interval or a timeout of 0"
            )));
        } else if let Some(other) = listen.and_then(|address| addresses.insert(address, id)) {
            return Err(bad_request(format_args!("{other} and {id} listen at the same address")));
        }
    }
    Ok(())
}

pub async fn wanted(state: Data<ApiState>) -> Answer<Json<WantedSet>> {
    Ok(Json(WantedSet { recovery_snapshot: None, ..stored_set(&state)? }))
}

pub async fn put_replicas(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(set): Json<WantedSet>,
) -> Answer<Json<NodeReport>> {
    let claimed = set.fence;
    // Also in manual mode, so that no administrator can shut out their own revocation.
    if administrator(&request).is_none() {
        state.trust.check_caller(&request)?;
        check_fence(&state, claimed)?;
        state.trust.order_cas(set.ca_trust);
        state.trust.revoke(&set.revocations)?;
    }
    let work =
        async move |state: &ApiState, fence| set_wanted(state, WantedSet { fence, ..set }).await;
    Ok(Json(write(&state, &request, claimed, work).await?))
}

pub async fn add_replica(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(replica): Json<WantedReplica>,
) -> Answer<Json<NodeReport>> {
    let work = async move |state: &ApiState, fence| {
        let mut set = WantedSet { fence, ..stored_set(state)? };
        match set.replicas.iter().find(|known| known.id == replica.id) {
            None => set.replicas.push(replica),
            Some(known) if *known == replica => {}
            Some(WantedReplica { id, .. }) => {
                let detail = format_args!("the node has another replica {id}; choose a new id");
                return Err(Problem::new(ProblemCode::Conflict, detail));
            }
        }
        set_wanted(state, set).await
    };
    Ok(Json(write(&state, &request, Fence::default(), work).await?))
}

pub async fn remove_replica(
    state: Data<ApiState>,
    request: HttpRequest,
    id: Path<ReplicaId>,
) -> Answer<Json<NodeReport>> {
    let id = *id;
    let work = async move |state: &ApiState, fence| {
        let mut set = WantedSet { fence, ..stored_set(state)? };
        let index = set.replicas.iter().position(|replica| replica.id == id).ok_or_else(|| {
            Problem::new(ProblemCode::NotFound, format_args!("the node has no replica {id}"))
        })?;
        set.replicas.remove(index);
        set_wanted(state, set).await
    };
    Ok(Json(write(&state, &request, Fence::default(), work).await?))
}

pub async fn put_blob(
    state: Data<ApiState>,
    request: HttpRequest,
    digest: Path<Digest>,
    body: Payload,
) -> Answer<NoContent> {
    state.blobs.receive(*digest, body, RESERVE).await?;
    let announce = async { state.replicas.send(BlobStored).await.map_err(stopping) };
    match administrator(&request) {
        Some(by) => state.manual_mode.by_hand(by, announce).await?,
        None => announce.await?,
    }
    Ok(NoContent)
}

pub async fn instruct_installer(
    state: Data<ApiState>,
    Json(order): Json<InstallerOrder>,
) -> Answer<Json<InstallerReport>> {
    Ok(Json(Installer::new(&state.dir, state.blobs.clone()).instruct(&order)?))
}

pub async fn apply(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(apply): Json<ApplyRequest>,
) -> Answer<Json<ApplyAck>> {
    let claimed = apply.fence;
    let work = async move |state: &ApiState, fence| {
        apply_render(state, ApplyRequest { fence, ..apply }).await
    };
    Ok(Json(write(&state, &request, claimed, work).await?))
}

pub async fn edit_render(
    state: Data<ApiState>,
    request: HttpRequest,
    Json(edit): Json<RenderEdit>,
) -> Answer<Json<ApplyAck>> {
    let work = async move |state: &ApiState, fence| {
        let old = state.render().await?;
        let Edited { render, ops } = edit.apply_to(&old).map_err(bad_request)?;
        let (mode, verdict) = match ops {
            Some(_) => (ApplyMode::Auto, Verdict::Runtime),
            None => (ApplyMode::Reload, Verdict::Reload),
        };
        let request = ApplyRequest {
            fence,
            basis: state.reporter.current().proxy.unwrap_or_default().basis,
            render: WireRender::new(&render, Some(&old)),
            mode,
            chunks: ops.unwrap_or_default().chunks(MAX_OPS_PER_CHUNK).map(<[_]>::to_vec).collect(),
            in_place: None,
            tallies: None,
            local_ports: Vec::new(),
            reload_decision: ReloadDecision {
                verdict,
                ..ReloadDecision::reload(Reason::new(ReasonCode::ByHand, ""))
            },
        };
        apply_render(state, request).await
    };
    Ok(Json(write(&state, &request, Fence::default(), work).await?))
}

pub async fn hand_back(state: Data<ApiState>) -> Answer<Json<NodeReport>> {
    state.manual_mode.hand_back().await?;
    Ok(Json(state.reporter.current()))
}
