//! Applying a render to a proxy, and what the proxy then holds.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Fence;
use super::node::NodeReport;
use super::tally::{TallyOrder, TallyReport};
use crate::base::digest::Digest;
use crate::base::ids::NodeName;
use crate::base::proxy_text::{FileName, Token};
use crate::base::text::Invalid;
use crate::haproxy::decision::ReloadDecision;
use crate::haproxy::op::{Capabilities, Op, ServerRef};
use crate::haproxy::queue::Watch;
use crate::haproxy::render::{File, Files, Inventory, Render};
use crate::haproxy::window::ChangedSpan;
use crate::invalid;

/// Pids repeat, so a worker is known by its start time too.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WorkerId {
    pub pid: u32,
    pub started: String,
}

/// What a diff was made against. The agent refuses an apply once any of it has moved.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Basis {
    /// The render whose files are on disk.
    pub applied: Option<Digest>,
    /// The render that the worker holds now. It trails `applied` while a reload is pending.
    pub worker_ops: Option<Digest>,
    pub worker: Option<WorkerId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ApplyMode {
    Auto,
    Reload,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WireFile {
    pub name: FileName,
    pub digest: Digest,
    /// Left out when the receiver's applied render has the same file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<Arc<str>>,
    /// With this, `text` is only the middle: the receiver's file of that name has the two ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub splice: Option<Splice>,
}

/// The bytes to keep at each end of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Splice {
    pub head: usize,
    pub tail: usize,
}

impl Splice {
    fn apply(self, old: &str, middle: &str) -> Option<File> {
        let (head, rest) = old.split_at_checked(self.head)?;
        Some(File::new([head, middle, rest.get(rest.len().checked_sub(self.tail)?..)?].concat()))
    }
}

/// A render's complete file list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WireRender {
    pub id: Digest,
    pub files: Vec<WireFile>,
}

impl WireRender {
    pub fn new(render: &Render, receiver_has: Option<&Render>) -> Self {
        let file = |(name, file): (&FileName, &File)| {
            let (text, splice) = match receiver_has.and_then(|held| held.files().get(name)) {
                None => (Some(file.text().clone()), None),
                Some(old) if old.digest() == file.digest() => (None, None),
                Some(old) => {
                    let ChangedSpan { new, head, tail, .. } =
                        ChangedSpan::between(old.text(), file.text());
                    (Some(new.into()), Some(Splice { head, tail }))
                }
            };
            WireFile { name: name.clone(), digest: file.digest(), text, splice }
        };
        Self { id: render.id(), files: render.files().iter().map(file).collect() }
    }

    /// Checks every digest, and takes the files that were left out from `held`.
    pub fn receive(self, held: Option<&Render>) -> Result<Render, Invalid> {
        let mut files = Files::new();
        for WireFile { name, digest, text, splice } in self.files {
            let old = held.and_then(|held| held.files().get(&name));
            let file = match (text, splice) {
                (None, _) => old.cloned(),
                (Some(text), None) => Some(File::new(text)),
                (Some(middle), Some(splice)) => {
                    old.and_then(|old| splice.apply(old.text(), &middle))
                }
            };
            let file = (file.filter(|file| file.digest() == digest))
                .ok_or_else(|| invalid!("the content of {name} is missing or is not {digest}"))?;
            files.insert(name, file);
        }
        let render = Render::from_files(files, held)?;
        if render.id() != self.id {
            return Err(invalid!("these files are render {}, not {}", render.id(), self.id));
        }
        Ok(render)
    }
}

/// Ops that keep the outgoing worker useful while a reload waits its turn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct InPlaceOps {
    pub ops: Vec<Op>,
    /// The render that the worker holds after them.
    pub worker_ops: Digest,
}

/// The body of `POST /v1/apply`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ApplyRequest {
    #[serde(default)]
    pub fence: Fence,
    pub basis: Basis,
    pub render: WireRender,
    pub mode: ApplyMode,
    pub chunks: Vec<Vec<Op>>,
    pub in_place: Option<InPlaceOps>,
    #[serde(rename = "ruling")]
    pub reload_decision: ReloadDecision,
    /// Every operation that it is to count requests for. Without the list, it goes on as it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tallies: Option<Vec<TallyOrder>>,
    /// Those on which it takes calls. The firewall must guard them first, and the wanted set may come later.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub local_ports: Vec<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Outcome {
    Unchanged,
    FileOnly,
    Runtime,
    Reloaded,
    /// The files are in place, and the reload waits its turn.
    Scheduled,
    /// The proxy serves what it served before.
    Rejected {
        message: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ApplyAck {
    pub outcome: Outcome,
    pub report: NodeReport,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ProxyReport {
    #[serde(flatten)]
    pub basis: Basis,
    /// The render that the worker was started from.
    pub running: Option<Digest>,
    /// The fence of the applied render. Absent while the worker's state is not known, because
    /// `unrouted` and `lingering` are facts relative to it.
    pub acknowledged: Option<Fence>,
    pub haproxy_version: Option<String>,
    pub listeners: Vec<std::net::SocketAddr>,
    pub master_pid: Option<u32>,
    pub old_worker_pids: Vec<u32>,
    pub capabilities: Capabilities,
    pub inventory: Inventory,
    pub reload_pending: bool,
    pub reload_count: u64,
    /// Servers that the applied render enables and the worker does not send traffic to.
    pub unrouted: Vec<Unrouted>,
    /// Servers that a new worker routes to, and has yet to check.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unproven: Vec<ServerRef>,
    /// Servers that the applied render lacks and some worker can still reach.
    pub lingering: Vec<Lingering>,
    pub pending_backend_deletes: Vec<Token>,
    #[serde(rename = "last_ruling")]
    pub last_reload_decision: Option<ReloadDecision>,
    /// The last render that HAProxy would not take, until another is applied.
    pub rejection: Option<Rejection>,
    /// Why HAProxy is not running or not answering.
    pub problem: Option<String>,
    /// It has as many connections as it may, so new clients wait.
    pub is_full: bool,
    /// Only while the edge is out of service.
    pub traffic: Option<Traffic>,
    pub drift_count: u64,
    pub last_drift: Vec<String>,
    /// For each backend whose requests a queue waits for, once the worker has that order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub activity: Vec<Activity>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tallies: Vec<TallyReport>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Activity {
    pub backend: Token,
    pub watch: Watch,
    /// Its calls were being queued when these were counted.
    pub calls_wait: bool,
    pub in_flight: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Rejection {
    pub fence: Fence,
    pub render: Digest,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Unrouted {
    #[serde(flatten)]
    pub at: ServerRef,
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Lingering {
    #[serde(flatten)]
    pub at: ServerRef,
    #[serde(rename = "hold")]
    pub drain_state: DrainState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[serde(rename = "Hold")]
pub enum DrainState {
    /// It gets no new request, but these have not ended.
    InFlight { count: u32 },
    /// A worker from before a reload knows it, and does not forward.
    OldWorker { pid: u32 },
    /// The live worker still sends it new requests.
    #[serde(other)]
    StillRouted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Traffic {
    Flowing { in_flight: u32 },
    Ceased,
}

/// What a proxy still lacks of the render that it should have.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ProxyDiff {
    pub name: NodeName,
    pub applied: Option<Digest>,
    pub wanted: Digest,
    #[serde(flatten)]
    pub reload_decision: crate::haproxy::decision::ReloadDecision,
    pub ops: Vec<crate::haproxy::op::Op>,
    pub changed_files: Vec<crate::base::proxy_text::FileName>,
}
