//! The handler of each of the agent's routes, and who is let through to it.

use actix_web::HttpRequest;
use actix_web::web::Json;
use shared::wire::Problem;
use transport::http::handlers::{Api, handle};
use transport::http::server::denial;
use transport::pki::identity::Identity;
use transport::routes::agent::{self, Who};

use super::state::ApiState;
use super::{exec, logs, metrics, reads, volumes, writes};

pub fn admit(request: &HttpRequest, who: Who, state: &ApiState) -> Result<(), Problem> {
    state.trust.check_caller(request)?;
    match (request.conn_data(), who) {
        (Some(Identity::Coordinator), Who::Coordinator | Who::CoordinatorOrAdmin)
        | (Some(Identity::Node(_)), Who::Node)
        | (Some(Identity::Admin(_)), Who::Admin | Who::CoordinatorOrAdmin) => Ok(()),
        (caller, _) => Err(denial(caller)),
    }
}

/// The OpenAPI document of its routes.
pub fn openapi() -> serde_json::Value {
    table().openapi()
}

pub fn table() -> Api<Who> {
    let handlers = [
        handle(agent::Health, async || "ok\n"),
        handle(agent::GetMetrics, metrics::of_node),
        handle(agent::GetHaproxyMetrics, metrics::of_haproxy),
        handle(agent::GetOpenApi, async || Json(openapi())),
        handle(agent::GetState, reads::report),
        handle(agent::GetWantedSet, writes::wanted),
        handle(agent::PutWantedSet, writes::put_replicas),
        handle(agent::AddReplica, writes::add_replica),
        handle(agent::RemoveReplica, writes::remove_replica),
        handle(agent::GetReplicaLogs, logs::of_replica),
        handle(agent::GetKeptLogs, logs::of_gone_replicas),
        handle(agent::BeginExec, exec::begin),
        handle(agent::SendExecInput, exec::input),
        handle(agent::GetRecoverySnapshot, reads::recovery_snapshot),
        handle(agent::GetBlob, reads::get_blob),
        handle(agent::PutBlob, writes::put_blob),
        handle(agent::ApplyRender, writes::apply),
        handle(agent::CopyVolume, volumes::copy),
        handle(agent::ReadVolume, volumes::read),
        handle(agent::BeginPass, volumes::begin_pass),
        handle(agent::TakeInstant, volumes::take_instant),
        handle(agent::BackUpSlot, volumes::back_up),
        handle(agent::TryReach, reads::reach),
        handle(agent::InstructInstaller, writes::instruct_installer),
        handle(agent::GetRender, reads::render),
        handle(agent::EditRender, writes::edit_render),
        handle(agent::EndManualMode, writes::hand_back),
    ];
    Api::new(agent::declarations(), handlers)
}
