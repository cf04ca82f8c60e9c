//! Every route of the coordinator, and who may call it.

use shared::wire::mesh::{MeshAnswer, MeshOffer};
use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use shared::api::absence::{Goal, OwnStatus, Progress};
use shared::api::access::{Access, AccessRequest, AuditEntry, ListedJoinToken, Role, SignedIn};
use shared::api::backups::{BackupQuery, BackupStatus, StoredBackups};
use shared::api::certificates::CertificateStatus;
use shared::api::coordinators::{CoordinatorFiles, EtcdAccess};
use shared::api::explanation::{Explanation, LossForecast, LossQuery, WhyQuery};
use shared::api::plan::{Intent, MAX_PLAN_SIZE, Plan};
use shared::api::recovery::{HoldReport, ResolutionRequest};
use shared::api::requests::{
    ExporterQuery, Frozen, IssuedToken, Resumed, Submission, TokenRequest, WatchQuery,
};
use shared::api::runs::{RunQuery, RunRequest, RunStatus};
use shared::api::secrets::{SecretStatus, SecretUpload, StagedSecret};
use shared::api::status::{Event, OperationStatus, RevisionStatus, Status};
use shared::base::digest::Digest;
use shared::base::ids::{
    FleetName, NodeName, OperationId, ReplicaId, RequestId, ServiceName, TokenName,
};
use shared::base::units::Size;
use shared::spec::route::Host;
use shared::spec::secret::SecretName;
use shared::spec::service::MAX_ARTIFACT_SIZE;
use shared::wire::credentials::{Administrator, RenewalRequest, Renewed};
use shared::wire::exec::{ExecRequest, MAX_FRAME_SIZE};
use shared::wire::firewall::{Reach, ReachRequest};
use shared::wire::logs::{FollowRequest, LogQuery, ServiceLog};
use shared::wire::manual::{AdminCertificate, AdminCertificateRequest, HandBack};
use shared::wire::node::{HostFacts, JoinRequest, Joined};
use shared::wire::package::Package;
use shared::wire::proxy::{ProxyDiff, WireRender};

use super::content::{Exists, Json, NoContent, OPEN_METRICS, Raw};
use super::declaration::{Audience, Proof, routes};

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

routes! {
    "Tidewall coordinator" for Who;

    /// Says that the coordinator answers
    Health: Reader, GET "/healthz" => Raw, serves("text/plain");

    /// Metrics of the fleet
    GetMetrics: Reader, GET "/metrics" => Raw, serves(OPEN_METRICS);

    /// Metrics of a node, from its agent
    GetNodeMetrics: Reader, GET "/v1/nodes/{name}/metrics", path(NodeName)
        => Raw, serves(OPEN_METRICS);

    /// Metrics of an edge, from HAProxy's exporter
    GetHaproxyMetrics: Reader, GET "/v1/nodes/{name}/metrics/haproxy", path(NodeName), query(ExporterQuery)
        => Raw, serves("text/plain");

    /// What there is to scrape, for Prometheus's HTTP service discovery
    ListTargets: Reader, GET "/v1/targets", query(TargetQuery) => Json<Vec<TargetGroup>>;

    /// This document
    GetOpenApi: Reader, GET "/v1/openapi.json" => Json<Value>;

    /// The fleet file's JSON Schema
    GetFleetFileSchema: Reader, GET "/v1/fleet-file.schema.json" => Json<Value>;

    /// The dashboard's page
    GetDashboardPage: Anyone, GET "/" => Raw, serves("text/html");

    /// The dashboard's scripts and styles
    GetDashboardFile: Anyone, GET "/ui/{name}", path(String) => Raw, serves("*/*");

    /// The caller's name and role
    WhoAmI: Reader, GET "/v1/whoami" => Json<SignedIn>;

    /// The state of the fleet
    GetStatus: Reader, GET "/v1/status" => Json<Status>;

    /// Explains a service's or a node's state
    Explain: Reader, GET "/v1/why", query(WhyQuery) => Json<Explanation>;

    /// The events that are kept
    ListEvents: Reader, GET "/v1/events", query(WatchQuery) => Json<Vec<Event>>;

    /// The output of a service's replicas and runs
    GetServiceLogs: Reader, GET "/v1/services/{name}/logs", path(ServiceName), query(LogQuery)
        => Json<ServiceLog>;

    /// Streams that output from given positions, as documents of the same form
    FollowServiceLogs: Reader, POST "/v1/services/{name}/logs/follow", path(ServiceName), body(Json<FollowRequest>)
        => Raw, serves("application/x-ndjson"), body_up_to(POSITIONS_OF_ALL_REPLICAS);

    /// Runs a command within a replica, and streams its output
    BeginExec: Deployer, POST "/v1/services/{name}/exec", path(ServiceName), body(Json<ExecRequest>)
        => Raw, body_up_to(A_SECRET_OR_COMMAND);

    /// Gives input to a command that the caller runs
    SendExecInput: Deployer, POST "/v1/exec/{id}/input", path(RequestId), body(Raw)
        => NoContent, body_up_to(MAX_FRAME_SIZE);

    /// What each proxy lacks
    ListProxyDiffs: Admin, GET "/v1/proxies/diff" => Json<Vec<ProxyDiff>>;

    /// A proxy's files, without keys
    GetProxyConfig: Admin, GET "/v1/proxies/{name}/config", path(NodeName) => Json<WireRender>;

    /// Plans a change
    CreatePlan: Deployer, POST "/v1/plans", body(Json<Intent>)
        => Json<Plan>, body_up_to(MAX_PLAN_SIZE);

    /// Says whether a plan would still be accepted
    CheckPlan: Deployer, POST "/v1/plans/check", body(Json<PlanText>)
        => NoContent, body_up_to(MAX_PLAN_SIZE);

    /// Forecasts the loss of nodes
    ForecastLoss: Reader, POST "/v1/plans/loss", body(Json<LossQuery>)
        => Json<LossForecast>, body_up_to(NAMES_OF_ALL_NODES);

    /// Says whether the coordinator has an artifact
    HasBlob: Deployer, HEAD "/v1/blobs/{digest}", path(Digest)
        => Exists, or_status(404, "It does not.");

    /// What a package among the artifacts would install; `null` if it has not been stored
    InspectPackage: Admin, GET "/v1/packages/{digest}", path(Digest) => Json<Option<Package>>;

    /// Stores an artifact as a plain tar file, a package, or a certificate with its key
    PutBlob: Deployer, PUT "/v1/blobs/{digest}", path(Digest), body(Raw)
        => NoContent, body_up_to(MAX_ARTIFACT_SIZE);

    /// Carries out a plan; answers null if it changes nothing
    SubmitPlan: Deployer, POST "/v1/operations", body(Json<Submission>)
        => Json<Option<OperationStatus>>, body_up_to(MAX_PLAN_SIZE);

    /// The operations that are kept
    ListOperations: Reader, GET "/v1/operations" => Json<Vec<OperationStatus>>;

    /// An operation, as soon as it has a later event or has ended
    WatchOperation: Reader, GET "/v1/operations/{id}", path(OperationId), query(WatchQuery)
        => Json<OperationStatus>;

    /// The plan that an operation carries out
    GetOperationPlan: Admin, GET "/v1/operations/{id}/plan", path(OperationId) => Json<Arc<Plan>>;

    /// Rolls an operation back
    AbortOperation: Deployer, POST "/v1/operations/{id}/abort", path(OperationId) => NoContent;

    /// Pauses an operation
    PauseOperation: Deployer, POST "/v1/operations/{id}/pause", path(OperationId) => NoContent;

    /// Lets a paused operation go on
    ResumeOperation: Deployer, POST "/v1/operations/{id}/resume", path(OperationId) => NoContent;

    /// Has a host's automatic certificate ordered now
    RenewHostCertificate: Admin, POST "/v1/certificates/{host}/renew", path(Host)
        => Json<CertificateStatus>;

    /// What handing a node back would change
    PreviewHandBack: Admin, GET "/v1/nodes/{name}/resume", path(NodeName) => Json<HandBack>;

    /// Ends a node's manual mode
    HandBackNode: Admin, POST "/v1/nodes/{name}/resume", path(NodeName) => NoContent;

    /// Gives the fleet the name that its plans show
    NameFleet: Admin, PUT "/v1/fleet/{name}", path(FleetName) => NoContent;

    /// Stops automatic change
    FreezeFleet: Admin, POST "/v1/freeze" => Json<Frozen>;

    /// Ends a freeze, lifts the brake, and lets automatic reboots go on
    ResumeFleet: Admin, POST "/v1/resume" => Json<Resumed>;

    /// The records, the keys and the artifacts in use
    GetBackup: Admin, GET "/v1/backup" => Raw, serves("application/x-tar");

    /// The backups in the repositories
    ListBackups: Admin, GET "/v1/backups", query(BackupQuery) => Json<StoredBackups>;

    /// Asks for backups now. Each is the next to begin after those in the answer
    RequestBackups: Deployer, POST "/v1/backups", body(Json<BackupQuery>) => Json<Vec<BackupStatus>>;

    /// Stops the backups that run or are asked for
    StopBackups: Deployer, POST "/v1/backups/stop", body(Json<BackupQuery>) => NoContent;

    /// Whether the coordinator holds, and how the fleet differs from its store
    GetHold: Admin, GET "/v1/hold" => Json<HoldReport>;

    /// Ends a hold, under an epoch above every agent's
    EndHold: Admin, POST "/v1/hold/end", body(Json<ResolutionRequest>) => Json<HoldReport>;

    /// Moves the store from SQLite to etcd
    MoveToEtcd: Admin, PUT "/v1/coordinators/etcd", body(Json<EtcdAccess>)
        => NoContent, body_up_to(THREE_PEM_FILES);

    /// The files that a new coordinator needs, with the fleet's keys
    GetCoordinatorFiles: Admin, POST "/v1/coordinators/keys" => Json<CoordinatorFiles>;

    /// Forgets a coordinator that is down
    RemoveCoordinator: Admin, DELETE "/v1/coordinators/{name}", path(NodeName) => NoContent;

    /// The names that have, or had, certificates
    ListAdministrators: Admin, GET "/v1/administrators" => Json<Vec<Administrator>>;

    /// Issues an administrator's certificate
    IssueAdministrator: Admin, POST "/v1/administrators", body(Json<AdminCertificateRequest>)
        => Json<AdminCertificate>;

    /// Renews the first administrator's certificate, for its holder
    RenewAdministrator: Admin, POST "/v1/administrators/renew", body(Json<RenewalRequest>)
        => Json<Renewed>;

    /// In PEM: the fleet's CA, and during a rotation the other one after it
    GetCa: Reader, GET "/v1/ca" => Json<String>;

    /// For the approver of a rotation: a certificate of the new CA
    CarryOver: Admin, POST "/v1/ca/certificate", body(Json<RenewalRequest>) => Json<Renewed>;

    /// With that certificate: lets the rotation go on
    ConfirmCarryOver: Admin, POST "/v1/ca/confirm" => NoContent;

    /// Revokes every certificate that a name has now
    RevokeAdministrator: Admin, DELETE "/v1/administrators/{name}", path(String) => NoContent;

    /// A service's revisions
    GetServiceHistory: Deployer, GET "/v1/services/{name}/history", path(ServiceName)
        => Json<Vec<RevisionStatus>>;

    /// Lets a service's canary take over
    PromoteCanary: Deployer, POST "/v1/services/{name}/promote", path(ServiceName)
        => Json<OperationStatus>;

    /// The secrets, without their values
    ListSecrets: Reader, GET "/v1/secrets" => Json<Vec<SecretStatus>>;

    /// Stores a secret's value, for a plan to put in force
    StageSecret: Admin, PUT "/v1/secrets/{name}", path(SecretName), body(Json<SecretUpload>)
        => Json<StagedSecret>, body_up_to(A_SECRET_OR_COMMAND);

    /// Runs a job, or a command with a service's environment
    BeginRun: Deployer, POST "/v1/runs", body(Json<RunRequest>)
        => Json<RunStatus>, body_up_to(A_SECRET_OR_COMMAND);

    /// The runs that are kept
    ListRuns: Reader, GET "/v1/runs", query(RunQuery) => Json<Vec<RunStatus>>;

    /// A run
    GetRun: Reader, GET "/v1/runs/{id}", path(ReplicaId) => Json<RunStatus>;

    /// Stops a run
    StopRun: Deployer, POST "/v1/runs/{id}/stop", path(ReplicaId) => NoContent;

    /// The access tokens, without their secrets
    ListAccessTokens: Admin, GET "/v1/access-tokens" => Json<Vec<Access>>;

    /// Makes an access token
    CreateAccessToken: Admin, POST "/v1/access-tokens", body(Json<AccessRequest>)
        => Json<IssuedToken>;

    /// Revokes an access token or a join token
    RevokeToken: Admin, DELETE "/v1/access-tokens/{name}", path(TokenName) => NoContent;

    /// The audit log
    GetAuditLog: Admin, GET "/v1/audit", query(AuditQuery) => Json<Vec<AuditEntry>>;

    /// The valid join tokens, without their secrets
    ListJoinTokens: Admin, GET "/v1/tokens" => Json<Vec<ListedJoinToken>>;

    /// Makes a join token
    CreateJoinToken: Admin, POST "/v1/tokens", body(Json<TokenRequest>) => Json<IssuedToken>;

    /// Joins the fleet, with a join token
    Join: Applicant, POST "/v1/join", body(Json<JoinRequest>) => Json<Joined>;

    /// Renews a node's certificate
    RenewNode: Node, POST "/v1/renew", body(Json<RenewalRequest>) => Json<Renewed>;

    /// How the calling node stands
    GetOwnStatus: Node, GET "/v1/node" => Json<OwnStatus>;

    /// Takes the calling node a step out of service, or back
    StepAbsence: Node, POST "/v1/node/absence", body(Json<Goal>) => Json<Progress>;

    /// Gives the calling node a new address
    Readdress: Node, POST "/v1/node/address", body(Json<HostFacts>) => NoContent;

    /// Has other nodes connect to a replica port of the calling node
    CheckReach: Node, POST "/v1/node/reach", body(Json<ReachRequest>) => Json<Vec<Reach>>;

    /// Gives the calling node's WireGuard key, and gets its peers
    OfferToMesh: Node, POST "/v1/node/mesh", body(Json<MeshOffer>) => Json<MeshAnswer>;

    /// Tells that an agent has started, or hears no calls
    Hello: Node, POST "/v1/hello", body(Json<HostFacts>) => NoContent;
}

/// A plan as it was sent, since its id is the digest of that.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct PlanText(#[schemars(with = "Plan")] pub Box<RawValue>);

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AuditQuery {
    pub tail: Option<usize>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TargetQuery {
    /// Gives the agents' own addresses, which open only to an administrator's certificate.
    #[serde(default)]
    pub direct: bool,
}

/// As in Prometheus's HTTP service discovery.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TargetGroup {
    pub targets: Vec<String>,
    pub labels: BTreeMap<String, String>,
}
