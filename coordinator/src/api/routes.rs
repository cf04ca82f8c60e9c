//! Every route of the coordinator, and who may call it.

use actix_web::web::Json;
use shared::api::access::Role;
use shared::api::plan::MAX_PLAN_SIZE;
use shared::base::units::Size;
use shared::spec::service::MAX_ARTIFACT_SIZE;
use transport::http::metrics::MEDIA_TYPE;
use transport::http::routes::{Api, Audience, Proof, route};

use super::{
    absence, access, backup, blobs, changes, coordinators, dashboard, explaining, fleet, hold,
    joining, logs, metrics, nodes, releases, renewal, runs, secrets,
};

const A_SECRET_OR_COMMAND: Size = Size(256 << 10);
const THREE_PEM_FILES: Size = Size(1 << 20);
const POSITIONS_OF_ALL_REPLICAS: Size = Size(2 << 20);
const NAMES_OF_ALL_NODES: Size = Size(1 << 20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Who {
    /// For what holds nothing of the fleet.
    Anyone,
    /// The handler checks a credential in the body.
    Applicant,
    Node,
    Reader,
    /// The handler also checks which services it is about.
    Deployer,
    Admin,
}

impl Who {
    pub fn includes(self, role: &Role) -> bool {
        match self {
            Self::Anyone | Self::Applicant | Self::Reader => true,
            Self::Node => false,
            Self::Deployer => *role != Role::Read,
            Self::Admin => *role == Role::Admin,
        }
    }
}

impl Audience for Who {
    const OF_UNKNOWN_ROUTES: Self = Self::Admin;

    fn description(self) -> &'static str {
        match self {
            Self::Anyone => "anyone",
            Self::Applicant => "whoever has a credential to put in the body",
            Self::Node => "a node, about itself",
            Self::Reader => "every role",
            Self::Deployer => "the deploy role, for its own services, and the admin role",
            Self::Admin => "the admin role",
        }
    }

    fn proofs(self) -> &'static [Proof] {
        match self {
            Self::Anyone | Self::Applicant => &[],
            Self::Node => &[Proof::Certificate],
            Self::Reader | Self::Deployer | Self::Admin => &[Proof::Token, Proof::Certificate],
        }
    }
}

#[rustfmt::skip]
pub fn api() -> Api<Who> {
    use Who::*;
    let routes = vec![
        route("GET /healthz", Reader, async || "ok\n", "Says that the coordinator answers"),
        route("GET /metrics", Reader, metrics::serve, "Metrics of the fleet").serves(MEDIA_TYPE),
        route("GET /v1/nodes/{name}/metrics", Reader, nodes::metrics, "Metrics of a node, from its agent").serves(MEDIA_TYPE),
        route("GET /v1/nodes/{name}/metrics/haproxy", Reader, nodes::haproxy_metrics, "Metrics of an edge, from HAProxy's exporter").serves("text/plain"),
        route("GET /v1/targets", Reader, nodes::targets, "What there is to scrape, for Prometheus's HTTP service discovery"),
        route("GET /v1/openapi.json", Reader, async || Json(crate::openapi()), "This document"),
        route("GET /v1/fleet-file.schema.json", Reader, async || Json(shared::fleet_file::json_schema()), "The fleet file's JSON Schema"),

        route("GET /", Anyone, dashboard::page, "The dashboard's page").serves("text/html"),
        route("GET /ui/{name}", Anyone, dashboard::file, "The dashboard's scripts and styles").serves("*/*"),
        route("GET /v1/whoami", Reader, dashboard::whoami, "The caller's name and role"),

        route("GET /v1/status", Reader, fleet::status, "The state of the fleet"),
        route("GET /v1/why", Reader, explaining::why, "Explains a service's or a node's state"),
        route("GET /v1/events", Reader, changes::events, "The events that are kept"),
        route("GET /v1/services/{name}/logs", Reader, logs::of_service, "The output of a service's replicas and runs"),
        route("POST /v1/services/{name}/logs/follow", Reader, logs::follow, "Streams that output from given positions, as documents of the same form").serves("application/x-ndjson").body_up_to(POSITIONS_OF_ALL_REPLICAS),
        route("POST /v1/services/{name}/exec", Deployer, super::exec::begin, "Runs a command within a replica, and streams its output").serves("application/octet-stream").body_up_to(A_SECRET_OR_COMMAND),
        route("POST /v1/exec/{id}/input", Deployer, super::exec::input, "Gives input to a command that the caller runs").body_up_to(shared::wire::exec::MAX_FRAME_SIZE),
        route("GET /v1/proxies/diff", Admin, fleet::proxy_diffs, "What each proxy lacks"),
        route("GET /v1/proxies/{name}/config", Admin, fleet::proxy_config, "A proxy's files, without keys"),

        route("POST /v1/plans", Deployer, changes::plan, "Plans a change").body_up_to(MAX_PLAN_SIZE),
        route("POST /v1/plans/check", Deployer, changes::check, "Says whether a plan would still be accepted").body_up_to(MAX_PLAN_SIZE),
        route("POST /v1/plans/loss", Reader, explaining::loss, "Forecasts the loss of nodes").body_up_to(NAMES_OF_ALL_NODES),
        route("HEAD /v1/blobs/{digest}", Deployer, blobs::has_blob, "Says whether the coordinator has an artifact").serves("application/octet-stream").or_status(404, "It does not."),
        route("PUT /v1/blobs/{digest}", Deployer, blobs::put_blob, "Stores an artifact as a plain tar file, or a certificate with its key").body_up_to(MAX_ARTIFACT_SIZE),

        route("POST /v1/operations", Deployer, changes::submit, "Carries out a plan; answers null if it changes nothing").body_up_to(MAX_PLAN_SIZE),
        route("GET /v1/operations", Reader, changes::list, "The operations that are kept"),
        route("GET /v1/operations/{id}", Reader, changes::watch, "An operation, as soon as it has a later event or has ended"),
        route("GET /v1/operations/{id}/plan", Admin, changes::stored_plan, "The plan that an operation carries out"),
        route("POST /v1/operations/{id}/abort", Deployer, changes::abort, "Rolls an operation back"),
        route("POST /v1/operations/{id}/pause", Deployer, changes::pause, "Pauses an operation"),
        route("POST /v1/operations/{id}/resume", Deployer, changes::resume, "Lets a paused operation go on"),
        route("POST /v1/certificates/{host}/renew", Admin, super::acme::renew, "Has a host's automatic certificate ordered now"),
        route("GET /v1/nodes/{name}/resume", Admin, nodes::differences, "What handing a node back would change"),
        route("POST /v1/nodes/{name}/resume", Admin, nodes::resume, "Ends a node's manual mode"),
        route("POST /v1/freeze", Admin, fleet::freeze, "Stops automatic change"),
        route("POST /v1/resume", Admin, fleet::resume, "Ends a freeze, lifts the brake, and lets automatic reboots go on"),

        route("GET /v1/backup", Admin, backup::stream, "The records, the keys and the artifacts in use").serves("application/x-tar"),
        route("GET /v1/hold", Admin, hold::show, "Whether the coordinator holds, and how the fleet differs from its store"),
        route("POST /v1/hold/end", Admin, hold::end, "Ends a hold, under an epoch above every agent's"),

        route("PUT /v1/coordinators/etcd", Admin, coordinators::move_to_etcd, "Moves the store from SQLite to etcd").body_up_to(THREE_PEM_FILES),
        route("POST /v1/coordinators/keys", Admin, coordinators::keys, "The files that a new coordinator needs, with the fleet's keys"),
        route("DELETE /v1/coordinators/{name}", Admin, coordinators::remove, "Forgets a coordinator that is down"),

        route("GET /v1/administrators", Admin, renewal::list, "The names that have, or had, certificates"),
        route("POST /v1/administrators", Admin, super::issuing::issue, "Issues an administrator's certificate"),
        route("POST /v1/administrators/renew", Admin, renewal::of_administrator, "Renews the first administrator's certificate, for its holder"),
        route("DELETE /v1/administrators/{name}", Admin, renewal::revoke, "Revokes every certificate that a name has now"),
        route("GET /v1/services/{name}/history", Deployer, releases::history, "A service's revisions"),
        route("POST /v1/services/{name}/promote", Deployer, releases::promote, "Lets a service's canary take over"),
        route("GET /v1/secrets", Reader, secrets::list, "The secrets, without their values"),
        route("PUT /v1/secrets/{name}", Admin, secrets::stage, "Stores a secret's value, for a plan to put in force").body_up_to(A_SECRET_OR_COMMAND),
        route("POST /v1/runs", Deployer, runs::begin, "Runs a job, or a command with a service's environment").body_up_to(A_SECRET_OR_COMMAND),
        route("GET /v1/runs", Reader, runs::list, "The runs that are kept"),
        route("GET /v1/runs/{id}", Reader, runs::one, "A run"),
        route("POST /v1/runs/{id}/stop", Deployer, runs::stop, "Stops a run"),

        route("GET /v1/access-tokens", Admin, access::list, "The access tokens, without their secrets"),
        route("POST /v1/access-tokens", Admin, access::create, "Makes an access token"),
        route("DELETE /v1/access-tokens/{name}", Admin, access::revoke, "Revokes an access token or a join token"),
        route("GET /v1/audit", Admin, access::audit_log, "The audit log"),

        route("GET /v1/tokens", Admin, joining::list_tokens, "The valid join tokens, without their secrets"),
        route("POST /v1/tokens", Admin, joining::create_token, "Makes a join token"),
        route("POST /v1/join", Applicant, joining::join, "Joins the fleet, with a join token"),
        route("POST /v1/renew", Node, renewal::of_node, "Renews a node's certificate"),
        route("GET /v1/node", Node, absence::standing, "How the calling node stands"),
        route("POST /v1/node/absence", Node, absence::pursue, "Takes the calling node a step out of service, or back"),
        route("POST /v1/node/address", Node, joining::readdress, "Gives the calling node a new address"),
        route("POST /v1/node/reach", Node, absence::reach, "Has other nodes connect to a replica port of the calling node"),
        route("POST /v1/hello", Node, joining::hello, "Tells that an agent has started, or hears no calls"),
    ];
    Api { title: "Tidewall coordinator", routes }
}
