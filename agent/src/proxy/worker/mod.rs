//! The live worker: running ops on it, and finding those that it lacks.

mod admissions;
mod ops;
mod removals;
mod servers;

use admissions::Admissions;
use removals::Removals;
use shared::haproxy::op::{Capabilities, Op};
use shared::haproxy::render::{Inventory, Render};
use shared::wire::proxy::{DrainState, Lingering, Unrouted, WorkerId};

use super::certificates;
use super::session::{Session, SocketCommand, is_timeout};
use super::survey::{self, Scope, Survey};

const REPAIR_ROUNDS: u64 = 12;

pub struct Worker {
    pub id: WorkerId,
    pub version: String,
    pub capabilities: Capabilities,
    pub inventory: Inventory,
    pub admissions: Admissions,
    pub removals: Removals,
    /// What only the pending reload will do.
    postponed: Vec<Op>,
}

impl Worker {
    pub async fn read(session: &mut Session) -> anyhow::Result<Self> {
        Ok(Self {
            id: session.worker.clone(),
            version: session.version.clone(),
            capabilities: session.version.parse().map(Capabilities::of).unwrap_or_default(),
            inventory: survey::inventory(session).await?,
            admissions: Admissions::default(),
            removals: Removals::default(),
            postponed: Vec::new(),
        })
    }

    /// Stops after the first stage with a refusal, so that nothing is broken before it is made.
    pub async fn execute(
        &mut self,
        session: &mut Session,
        ops: &[Op],
        render: &Render,
    ) -> anyhow::Result<()> {
        for stage in ops.chunk_by(|a, b| a.stage() == b.stage()) {
            let mut commands = Vec::new();
            for op in stage {
                match op {
                    Op::MapReplace { map } => ops::replace_map(session, map, render).await?,
                    Op::CertNew { file }
                    | Op::CertSet { file }
                    | Op::CaNew { file }
                    | Op::CaSet { file } => {
                        // Its store exists from here on, even if it stays empty.
                        self.inventory.insert(file.clone());
                        certificates::load(session, file, render).await?;
                    }
                    op => commands.extend(ops::commands(
                        op,
                        render,
                        &mut self.inventory,
                        &mut self.admissions,
                        &mut self.removals,
                    )),
                }
            }
            session.run(&commands).await?;
        }
        Ok(())
    }

    /// The ops that the worker lacks, apart from those that are under way.
    pub async fn differences(
        &mut self,
        session: &mut Session,
        render: &Render,
        scope: &Scope<'_>,
    ) -> anyhow::Result<Vec<Op>> {
        if scope.files.is_none() {
            self.inventory = survey::inventory(session).await?;
        }
        let Survey { mut ops, down, unchecked, unproven } =
            survey::survey(session, render, &self.inventory, scope).await?;
        if scope.backends.is_none() {
            self.admissions.note_unproven(unproven);
        }
        for at in &down {
            self.admissions.await_check(at);
        }
        let checks: Vec<_> = unchecked
            .iter()
            .map(|at| SocketCommand::silent(format!("enable health {at}")))
            .collect();
        session.run(&checks).await?;
        ops.retain(|op| match op {
            Op::ServerEnable { at } => !self.admissions.is_waiting(at),
            Op::ServerDel { at } => !self.removals.has_server(at),
            Op::BackendDel { backend } => !self.removals.has_backend(backend),
            _ => true,
        });
        Ok(ops)
    }

    /// Runs the ops that the worker lacks within `scope` until it lacks none, and returns them.
    ///
    /// One failure is no cause for a reload: someone else on the socket may be making a further
    /// change, or holding HAProxy's lock on its certificates.
    pub async fn repair(
        &mut self,
        session: &mut Session,
        render: &Render,
        scope: &Scope<'_>,
    ) -> anyhow::Result<Vec<Op>> {
        let (mut done, mut failure) = (Vec::new(), anyhow::anyhow!("the worker keeps changing"));
        for round in 0..REPAIR_ROUNDS {
            match self.repair_once(session, render, scope).await {
                Ok(ops) if ops.is_empty() => return Ok(done),
                Ok(ops) => {
                    failure = anyhow::anyhow!("the worker still lacks {}", ops[0]);
                    done.extend(ops);
                }
                Err(error) if is_timeout(&error) => return Err(error),
                Err(error) => {
                    failure = error;
                    tokio::time::sleep(std::time::Duration::from_millis(1 + round)).await;
                }
            }
        }
        Err(failure)
    }

    async fn repair_once(
        &mut self,
        session: &mut Session,
        render: &Render,
        scope: &Scope<'_>,
    ) -> anyhow::Result<Vec<Op>> {
        let ops = self.differences(session, render, scope).await?;
        if ops.is_empty() {
            return Ok(ops);
        }
        let is_dynamic = |name: &shared::base::proxy_text::Token| {
            self.capabilities.dynamic_backends
                && render.backend(name.as_str()).is_none_or(|b| b.snippet.is_none())
        };
        for op in &ops {
            if let Op::BackendAdd { backend, .. } | Op::BackendDel { backend } = op {
                anyhow::ensure!(is_dynamic(backend), "only a reload can do {op}");
            }
        }
        self.execute(session, &ops, render).await.map(|()| ops)
    }

    /// Notes how the worker falls short of `render` until the reload, so that no report claims more.
    pub async fn note_postponed(
        &mut self,
        session: &mut Session,
        render: &Render,
    ) -> anyhow::Result<()> {
        self.postponed = self.differences(session, render, &Scope::servers_only()).await?;
        Ok(())
    }

    pub fn forget_postponed(&mut self) {
        self.postponed.clear();
    }

    pub fn is_busy(&self) -> bool {
        self.admissions.is_busy() || self.removals.is_busy()
    }

    /// Takes each admission and each delete as far as it can go now.
    pub async fn settle(&mut self, session: &mut Session, render: &Render) -> anyhow::Result<()> {
        self.admissions.settle(session, render).await?;
        self.removals.settle(session, |at| self.admissions.awaits_successor(at, render)).await
    }

    pub fn unrouted(&self) -> Vec<Unrouted> {
        let postponed = self.postponed.iter().filter_map(|op| match op {
            Op::ServerAdd { at, server } if server.enabled => Some(at),
            Op::ServerEnable { at } | Op::ServerSetAddress { at, .. } => Some(at),
            _ => None,
        });
        let postponed =
            postponed.map(|at| Unrouted { at: at.clone(), why: "it waits for a reload".into() });
        self.admissions.unrouted().chain(postponed).collect()
    }

    pub fn lingering(&self) -> impl Iterator<Item = Lingering> {
        let postponed = self.postponed.iter().filter_map(|op| match op {
            Op::ServerDel { at } => Some(at),
            _ => None,
        });
        let postponed = postponed.map(|at| (at, DrainState::StillRouted));
        self.removals
            .servers()
            .chain(postponed)
            .map(|(at, drain_state)| Lingering { at: at.clone(), drain_state })
    }
}
