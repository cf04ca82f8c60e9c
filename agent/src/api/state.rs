//! What the agent's routes share.

use std::path::PathBuf;
use std::sync::Arc;

use actix::{Addr, MailboxError};
use files::blobs::Blobs;
use shared::base::ids::FleetId;
use shared::haproxy::render::Render;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::node::manual::ManualMode;
use crate::node::trust::Trust;
use crate::proxy::{GetRender, Proxy, ProxySlot};
use crate::replicas::Replicas;
use crate::reports::Reporter;
use crate::runtime::exec_sessions::ExecSessions;
use crate::wanted::WantedReceiver;

#[derive(Clone)]
pub struct ApiState {
    pub reporter: Reporter,
    pub manual_mode: ManualMode,
    pub replicas: Addr<Replicas>,
    pub proxy: ProxySlot,
    /// The set in force.
    pub wanted: WantedReceiver,
    pub blobs: Blobs,
    pub exec: ExecSessions,
    pub dir: PathBuf,
    pub fleet: FleetId,
    pub trust: Trust,
    /// By when the coordinator will have asked for the state again, if it still watches this node.
    pub next_poll: watch::Sender<Instant>,
}

pub fn stopping(error: MailboxError) -> Problem {
    Problem::new(ProblemCode::Unavailable, error)
}

impl ApiState {
    pub fn proxy(&self) -> Result<&Addr<Proxy>, Problem> {
        self.proxy.get()
    }

    pub async fn render(&self) -> Result<Arc<Render>, Problem> {
        let render = self.proxy()?.send(GetRender).await.map_err(stopping)?;
        render.ok_or_else(|| Problem::new(ProblemCode::NotFound, "the proxy has no render yet"))
    }
}
