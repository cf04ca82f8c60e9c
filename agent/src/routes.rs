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

use crate::api::{self, Shared};
use crate::{exec, firewall, logs, metrics, orders, transfer};

const MEDIUM_BODY: Size = Size(1 << 20);

const ANY_VOLUME: Size = Size(1 << 50);
const LONGEST_COPY: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Who {
    Coordinator,
    Admin,
    Node,
    /// A coordinator or an administrator.
    Driver,
}

impl Audience for Who {
    const OF_UNKNOWN_ROUTES: Self = Self::Driver;

    fn description(self) -> &'static str {
        match self {
            Self::Coordinator => "a coordinator",
            Self::Admin => "an administrator",
            Self::Node => "another node",
            Self::Driver => "a coordinator or an administrator",
        }
    }

    fn proofs(self) -> &'static [Proof] {
        &[Proof::Certificate]
    }
}

pub fn admit(request: &HttpRequest, who: Who, shared: &Shared) -> Result<(), Problem> {
    shared.trust.check_caller(request)?;
    match (request.conn_data(), who) {
        (Some(Identity::Coordinator), Who::Coordinator | Who::Driver)
        | (Some(Identity::Node(_)), Who::Node)
        | (Some(Identity::Admin(_)), Who::Admin | Who::Driver) => Ok(()),
        (caller, _) => Err(denial(caller)),
    }
}

#[rustfmt::skip]
pub fn api() -> Api<Who> {
    use Who::*;
    let routes = vec![
        route("GET /healthz", Driver, async || "ok\n", "Says that the agent answers"),
        route("GET /metrics", Driver, metrics::of_node, "Metrics of the node").serves(MEDIA_TYPE),
        route("GET /metrics/haproxy", Driver, metrics::of_haproxy, "Metrics from HAProxy's own exporter").serves("text/plain"),
        route("GET /v1/openapi.json", Driver, async || Json(crate::openapi()), "This document"),

        route("GET /v1/state", Driver, api::state, "The node's replicas, artifacts and proxy").answers::<NodeReport>().or_status(304, "No newer report came in time."),
        route("GET /v1/replicas", Driver, orders::wanted, "The wanted set in force"),
        route("PUT /v1/replicas", Driver, orders::put_replicas, "Sets all that the node runs; whatever is left out is stopped").body_up_to(MAX_PLAN_SIZE),
        route("POST /v1/replicas", Admin, orders::add_replica, "Adds one replica to the wanted set").body_up_to(MEDIUM_BODY),
        route("DELETE /v1/replicas/{id}", Admin, orders::remove_replica, "Takes one replica out of the wanted set, which stops it"),
        route("GET /v1/replicas/{id}/logs", Driver, logs::of_replica, "A replica's output"),
        route("GET /v1/services/{name}/logs", Driver, logs::of_gone_replicas, "The output of a service's replicas that are gone"),
        route("POST /v1/replicas/{id}/exec", Coordinator, exec::begin, "Runs a command within a replica, and streams its output").serves("application/octet-stream").body_up_to(MEDIUM_BODY),
        route("POST /v1/exec/{id}/input", Coordinator, exec::input, "Gives such a command input").body_up_to(shared::wire::exec::MAX_FRAME_SIZE),
        route("GET /v1/deposit", Coordinator, api::recovery_snapshot, "The records that came with the last wanted set"),
        route("GET /v1/blobs/{digest}", Coordinator, api::get_blob, "An artifact, for a coordinator that has lost it").serves("application/octet-stream"),
        route("PUT /v1/blobs/{digest}", Driver, orders::put_blob, "Stores an artifact, as a plain tar file").body_up_to(MAX_ARTIFACT_SIZE),

        route("POST /v1/apply", Driver, orders::apply, "Gives the proxy a render").body_up_to(MAX_PLAN_SIZE),
        route("POST /v1/volume/copy", Coordinator, transfer::copy, "Brings a copy of a volume up to date"),
        route("POST /v1/volume/read", Node, transfer::source::read, "rsync's stream, for the node that has a grant")
            .serves("application/octet-stream")
            .body_up_to(ANY_VOLUME)
            .body_within(LONGEST_COPY),
        route("POST /v1/reach", Coordinator, firewall::reach, "Why a port of another node cannot be reached, if so"),
        route("GET /v1/render", Driver, api::render, "The files of the applied render"),
        route("PATCH /v1/render", Admin, orders::edit_render, "Changes the applied render's routes and servers").body_up_to(MEDIUM_BODY),

        route("DELETE /v1/manual", Driver, orders::hand_back, "Ends manual mode"),
    ];
    Api { title: "Tidewall agent", routes }
}
