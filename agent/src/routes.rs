//! Every route of the agent, and who may call it.

use actix_web::HttpRequest;
use actix_web::web::Json;
use shared::plan::MAX_PLAN_SIZE;
use shared::service::MAX_ARTIFACT_SIZE;
use shared::wire::Problem;
use shared::wire::node::NodeReport;
use transport::identity::Identity;
use transport::routes::{Api, Audience, Proof, route};
use transport::server::denial;

use crate::api::{self, Shared};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Who {
    Coordinator,
    /// A coordinator or an administrator.
    Driver,
}

impl Audience for Who {
    const OF_UNKNOWN_ROUTES: Self = Self::Driver;

    fn description(self) -> &'static str {
        match self {
            Self::Coordinator => "a coordinator",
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
        (Some(Identity::Coordinator), _) | (Some(Identity::Admin(_)), Who::Driver) => Ok(()),
        (caller, _) => Err(denial(caller)),
    }
}

#[rustfmt::skip]
pub fn api() -> Api<Who> {
    use Who::*;
    let routes = vec![
        route("GET /healthz", Driver, async || "ok\n", "Says that the agent answers"),
        route("GET /metrics", Driver, api::metrics, "Metrics of the node").serves("text/plain"),
        route("GET /v1/openapi.json", Driver, async || Json(crate::openapi()), "This document"),

        route("GET /v1/state", Driver, api::state, "The node's replicas, artifacts and proxy").answers::<NodeReport>().or_status(304, "No newer report came in time."),
        route("PUT /v1/replicas", Coordinator, api::put_replicas, "Sets all that the node runs; whatever is left out is stopped").body_up_to(MAX_PLAN_SIZE),
        route("GET /v1/replicas/{id}/logs", Driver, api::logs, "A replica's output"),
        route("GET /v1/deposit", Coordinator, api::deposit, "The records that came with the last wanted set"),
        route("GET /v1/blobs/{digest}", Coordinator, api::get_blob, "An artifact, for a coordinator that has lost it").serves("application/octet-stream"),
        route("PUT /v1/blobs/{digest}", Coordinator, api::put_blob, "Stores an artifact, as a plain tar file").body_up_to(MAX_ARTIFACT_SIZE),

        route("POST /v1/apply", Coordinator, api::apply, "Gives the proxy a render").body_up_to(MAX_PLAN_SIZE),
        route("GET /v1/render", Driver, api::render, "The files of the applied render"),
    ];
    Api { title: "Tidewall agent", routes }
}
