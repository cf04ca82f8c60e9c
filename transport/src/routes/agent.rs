//! Every route of the agent, and who may call it.

use std::time::Duration;

use serde_json::Value;
use shared::api::plan::MAX_PLAN_SIZE;
use shared::api::requests::ExporterQuery;
use shared::base::digest::Digest;
use shared::base::ids::{ReplicaId, RequestId, ServiceName};
use shared::base::units::Size;
use shared::haproxy::edit::RenderEdit;
use shared::spec::service::MAX_ARTIFACT_SIZE;
use shared::wire::backup::{BackedUp, BackupOrder};
use shared::wire::copy::{
    Copied, CopyOrder, InstantRequest, Offer, OfferedInstant, PassRequest, ReadQuery,
};
use shared::wire::exec::{ExecRequest, MAX_FRAME_SIZE};
use shared::wire::firewall::ReachRequest;
use shared::wire::logs::{KeptLogs, LogQuery, ReplicaLog, ReplicaLogQuery};
use shared::wire::node::{NodeReport, StateQuery};
use shared::wire::package::{InstallerOrder, InstallerReport};
use shared::wire::proxy::{ApplyAck, ApplyRequest, WireRender};
use shared::wire::replica::{WantedReplica, WantedSet};
use shared::wire::snapshot::KeptSnapshot;

use super::content::{IfChanged, Json, NoContent, OPEN_METRICS, Raw};
use super::declaration::{Audience, Proof, routes};

const MEDIUM_BODY: Size = Size(1 << 20);
const WITH_SECRETS: Size = Size(8 << 20);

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

routes! {
    "Tidewall agent" for Who;

    /// Says that the agent answers
    Health: CoordinatorOrAdmin, GET "/healthz" => Raw, serves("text/plain");

    /// Metrics of the node
    GetMetrics: CoordinatorOrAdmin, GET "/metrics" => Raw, serves(OPEN_METRICS);

    /// Metrics from HAProxy's own exporter
    GetHaproxyMetrics: CoordinatorOrAdmin, GET "/metrics/haproxy", query(ExporterQuery)
        => Raw, serves("text/plain");

    /// This document
    GetOpenApi: CoordinatorOrAdmin, GET "/v1/openapi.json" => Json<Value>;

    /// The node's replicas, artifacts and proxy
    GetState: CoordinatorOrAdmin, GET "/v1/state", query(StateQuery)
        => IfChanged<NodeReport>, or_status(304, "No newer report came in time.");

    /// The wanted set in force
    GetWantedSet: CoordinatorOrAdmin, GET "/v1/replicas" => Json<WantedSet>;

    /// Sets all that the node runs; whatever is left out is stopped
    PutWantedSet: CoordinatorOrAdmin, PUT "/v1/replicas", body(Json<WantedSet>)
        => Json<NodeReport>, body_up_to(MAX_PLAN_SIZE);

    /// Adds one replica to the wanted set
    AddReplica: Admin, POST "/v1/replicas", body(Json<WantedReplica>)
        => Json<NodeReport>, body_up_to(MEDIUM_BODY);

    /// Takes one replica out of the wanted set, which stops it
    RemoveReplica: Admin, DELETE "/v1/replicas/{id}", path(ReplicaId) => Json<NodeReport>;

    /// A replica's output
    GetReplicaLogs: CoordinatorOrAdmin, GET "/v1/replicas/{id}/logs", path(ReplicaId), query(ReplicaLogQuery)
        => Json<ReplicaLog>;

    /// The output of a service's replicas that are gone
    GetKeptLogs: CoordinatorOrAdmin, GET "/v1/services/{name}/logs", path(ServiceName), query(LogQuery)
        => Json<KeptLogs>;

    /// Runs a command within a replica, and streams its output
    BeginExec: Coordinator, POST "/v1/replicas/{id}/exec", path(ReplicaId), body(Json<ExecRequest>)
        => Raw, body_up_to(MEDIUM_BODY);

    /// Gives such a command input
    SendExecInput: Coordinator, POST "/v1/exec/{id}/input", path(RequestId), body(Raw)
        => NoContent, body_up_to(MAX_FRAME_SIZE);

    /// The records that came with the last wanted set
    GetRecoverySnapshot: Coordinator, GET "/v1/deposit" => Json<KeptSnapshot>;

    /// An artifact, for a coordinator that has lost it
    GetBlob: Coordinator, GET "/v1/blobs/{digest}", path(Digest) => Raw;

    /// Stores an artifact, as a plain tar file
    PutBlob: CoordinatorOrAdmin, PUT "/v1/blobs/{digest}", path(Digest), body(Raw)
        => NoContent, body_up_to(MAX_ARTIFACT_SIZE);

    /// Gives the proxy a render
    ApplyRender: CoordinatorOrAdmin, POST "/v1/apply", body(Json<ApplyRequest>)
        => Json<ApplyAck>, body_up_to(MAX_PLAN_SIZE);

    /// Brings a copy of a volume up to date
    CopyVolume: Coordinator, POST "/v1/volume/copy", body(Json<CopyOrder>)
        => Json<Copied>, body_up_to(WITH_SECRETS);

    /// Backs up a slot's volumes
    BackUpSlot: Coordinator, POST "/v1/volume/backup", body(Json<BackupOrder>)
        => Json<BackedUp>, body_up_to(WITH_SECRETS);

    /// The stream of rsync or btrfs, for the node that has a grant
    ReadVolume: Node, POST "/v1/volume/read", query(ReadQuery), body(Raw)
        => Raw, body_up_to(ANY_VOLUME), body_within(LONGEST_COPY);

    /// For that node too: begins one pass of a move
    BeginPass: Node, POST "/v1/volume/pass", body(Json<PassRequest>) => Json<Offer>;

    /// For that node too: takes an instant of a slot's volumes, for a standby
    TakeInstant: Node, POST "/v1/volume/instant", body(Json<InstantRequest>) => Json<OfferedInstant>;

    /// Why a port of another node cannot be reached, if so
    TryReach: Coordinator, POST "/v1/reach", body(Json<ReachRequest>) => Json<Option<String>>;

    /// Gives the host's installer an order, and says how far it has come
    InstructInstaller: Coordinator, POST "/v1/installer", body(Json<InstallerOrder>)
        => Json<InstallerReport>;

    /// The files of the applied render
    GetRender: CoordinatorOrAdmin, GET "/v1/render" => Json<WireRender>;

    /// Changes the applied render's routes and servers
    EditRender: Admin, PATCH "/v1/render", body(Json<RenderEdit>)
        => Json<ApplyAck>, body_up_to(MEDIUM_BODY);

    /// Ends manual mode
    EndManualMode: CoordinatorOrAdmin, DELETE "/v1/manual" => Json<NodeReport>;
}
