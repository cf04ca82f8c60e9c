//! Every route of the agent, and who may call it.

use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::web::Json;
use shared::api::plan::MAX_PLAN_SIZE;
use shared::base::units::Size;
use shared::spec::service::MAX_ARTIFACT_SIZE;
use shared::wire::Problem;
use shared::wire::node::NodeReport;
use transport::http::metrics::MEDIA_TYPE;
use transport::http::routes::{Api, Audience, Proof, route};
use transport::http::server::denial;
use transport::pki::identity::Identity;

use super::state::ApiState;
use super::{exec, logs, metrics, reads, volumes, writes};

const MEDIUM_BODY: Size = Size(1 << 20);

const ANY_VOLUME: Size = Size(1 << 50);
const LONGEST_COPY: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Who {
    Coordinator,
    Admin,
    Node,
    CoordinatorOrAdmin,
}

impl Audience for Who {
    const OF_UNKNOWN_ROUTES: Self = Self::CoordinatorOrAdmin;

    fn description(self) -> &'static str {
        match self {
            Self::Coordinator => "a coordinator",
            Self::Admin => "an administrator",
            Self::Node => "another node",
            Self::CoordinatorOrAdmin => "a coordinator or an administrator",
        }
    }

    fn proofs(self) -> &'static [Proof] {
        &[Proof::Certificate]
    }
}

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

#[rustfmt::skip]
pub fn table() -> Api<Who> {
    use Who::*;
    let routes = vec![
        route("GET /healthz", CoordinatorOrAdmin, async || "ok\n", "Says that the agent answers"),
        route("GET /metrics", CoordinatorOrAdmin, metrics::of_node, "Metrics of the node").serves(MEDIA_TYPE),
        route("GET /metrics/haproxy", CoordinatorOrAdmin, metrics::of_haproxy, "Metrics from HAProxy's own exporter").serves("text/plain"),
        route("GET /v1/openapi.json", CoordinatorOrAdmin, async || Json(openapi()), "This document"),

        route("GET /v1/state", CoordinatorOrAdmin, reads::state, "The node's replicas, artifacts and proxy").answers::<NodeReport>().or_status(304, "No newer report came in time."),
        route("GET /v1/replicas", CoordinatorOrAdmin, writes::wanted, "The wanted set in force"),
        route("PUT /v1/replicas", CoordinatorOrAdmin, writes::put_replicas, "Sets all that the node runs; whatever is left out is stopped").body_up_to(MAX_PLAN_SIZE),
        route("POST /v1/replicas", Admin, writes::add_replica, "Adds one replica to the wanted set").body_up_to(MEDIUM_BODY),
        route("DELETE /v1/replicas/{id}", Admin, writes::remove_replica, "Takes one replica out of the wanted set, which stops it"),
        route("GET /v1/replicas/{id}/logs", CoordinatorOrAdmin, logs::of_replica, "A replica's output"),
        route("GET /v1/services/{name}/logs", CoordinatorOrAdmin, logs::of_gone_replicas, "The output of a service's replicas that are gone"),
        route("POST /v1/replicas/{id}/exec", Coordinator, exec::begin, "Runs a command within a replica, and streams its output").serves("application/octet-stream").body_up_to(MEDIUM_BODY),
        route("POST /v1/exec/{id}/input", Coordinator, exec::input, "Gives such a command input").body_up_to(shared::wire::exec::MAX_FRAME_SIZE),
        route("GET /v1/deposit", Coordinator, reads::recovery_snapshot, "The records that came with the last wanted set"),
        route("GET /v1/blobs/{digest}", Coordinator, reads::get_blob, "An artifact, for a coordinator that has lost it").serves("application/octet-stream"),
        route("PUT /v1/blobs/{digest}", CoordinatorOrAdmin, writes::put_blob, "Stores an artifact, as a plain tar file").body_up_to(MAX_ARTIFACT_SIZE),

        route("POST /v1/apply", CoordinatorOrAdmin, writes::apply, "Gives the proxy a render").body_up_to(MAX_PLAN_SIZE),
        route("POST /v1/volume/copy", Coordinator, volumes::copy, "Brings a copy of a volume up to date"),
        route("POST /v1/volume/read", Node, volumes::read, "rsync's stream, for the node that has a grant")
            .serves("application/octet-stream")
            .body_up_to(ANY_VOLUME)
            .body_within(LONGEST_COPY),
        route("POST /v1/reach", Coordinator, reads::reach, "Why a port of another node cannot be reached, if so"),
        route("GET /v1/render", CoordinatorOrAdmin, reads::render, "The files of the applied render"),
        route("PATCH /v1/render", Admin, writes::edit_render, "Changes the applied render's routes and servers").body_up_to(MEDIUM_BODY),

        route("DELETE /v1/manual", CoordinatorOrAdmin, writes::hand_back, "Ends manual mode"),
    ];
    Api { title: "Tidewall agent", routes }
}
