//! Carries a plan out, on all hosts at once. Only what needs the coordinator waits for it.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use futures_util::future::join_all;
use tokio::sync::{Mutex, OnceCell};

use super::plan::{Fleet, SetUp, Work};
use super::progress::Line;
use super::steps::{self, Finding};
use crate::ssh::shell::Shell;

/// A host that takes part.
pub struct Member<'a> {
    /// Its place in the plan.
    pub index: usize,
    pub shell: &'a Mutex<Shell>,
    pub work: &'a Work,
    pub package: Option<&'a Path>,
    pub has_haproxy: bool,
    pub line: Line,
}

/// For each member, what `doctor` has found, or why it did not get that far.
pub async fn run(fleet: &Fleet, members: &[Member<'_>]) -> Vec<anyhow::Result<Vec<Finding>>> {
    let lead = members.iter().find(|it| it.index == fleet.lead).expect("a plan has its lead");
    for member in members {
        member.line.detail("waiting");
    }
    // No agent may be newer than a coordinator. The leader goes last, so that it changes only once.
    let mut coordinators: Vec<_> = members.iter().filter(|it| it.is_upgraded_first()).collect();
    coordinators.sort_by_key(|it| it.work.is_leader);
    for first in coordinators {
        if let Err(error) = first.upgrade_coordinator().await {
            let mut error = Some(error);
            let outcome = |member: &Member| {
                let own = error.take_if(|_| member.index == first.index);
                Err(own.unwrap_or_else(|| {
                    anyhow!("it was not finished, since a coordinator has failed")
                }))
            };
            return members.iter().map(outcome).collect();
        }
    }
    let started = OnceCell::new();
    let start = async || lead.start(fleet).await.map_err(|error| format!("{error:#}"));
    let set_up = async |member: &Member<'_>| {
        if member.index == lead.index {
            started.get_or_init(start).await.clone().map_err(anyhow::Error::msg)?;
        } else {
            member.install().await?;
        }
        if let Some(SetUp::Join { .. } | SetUp::FinishJoining) = member.work.set_up {
            member.line.step("waiting for the coordinator");
            ensure!(started.get_or_init(start).await.is_ok(), "there is no coordinator to join");
            member.join(fleet, lead).await?;
        }
        member.line.step("waiting for the others");
        Ok(())
    };
    let set_up =
        async |member: &Member<'_>| set_up(member).await.inspect_err(|_| member.line.fail());
    let outcomes = join_all(members.iter().map(set_up)).await;

    // Only now, since it has the nodes call each other.
    let has_changed = members.iter().any(|it| !it.work.changes_nothing());
    let check = async |(member, outcome): (&Member<'_>, anyhow::Result<()>)| {
        outcome?;
        member.line.step("running doctor");
        steps::doctor(&mut *member.shell.lock().await, has_changed).await
    };
    join_all(members.iter().zip(outcomes).map(check)).await
}

impl Member<'_> {
    fn is_upgraded_first(&self) -> bool {
        self.work.is_upgrade && self.work.is_coordinator
    }

    async fn upgrade_coordinator(&self) -> anyhow::Result<()> {
        let shell = &mut *self.shell.lock().await;
        steps::install(shell, self.work, self.package, self.has_haproxy, &self.line).await?;
        self.line.step("waiting for its coordinator");
        steps::await_coordinator(shell).await
    }

    async fn install(&self) -> anyhow::Result<()> {
        if self.is_upgraded_first() {
            return Ok(());
        }
        let shell = &mut *self.shell.lock().await;
        steps::install(shell, self.work, self.package, self.has_haproxy, &self.line).await
    }

    async fn start(&self, fleet: &Fleet) -> anyhow::Result<()> {
        self.install().await?;
        if let Some(SetUp::Init(_)) = self.work.set_up {
            self.line.step("starting the coordinator");
        }
        steps::init(&mut *self.shell.lock().await, fleet, self.work).await
    }

    /// Each gets a token of its own, which need not outlast the slowest host's installing.
    async fn join(&self, fleet: &Fleet, lead: &Member<'_>) -> anyhow::Result<()> {
        let token = steps::join_token(&mut *lead.shell.lock().await, &self.work.roles).await;
        let token = token.context("cannot get a join token")?;
        self.line.step("joining");
        let joined =
            steps::join(&mut *self.shell.lock().await, fleet.address, &token, self.work).await;
        joined.context("it has the package, but has not joined")
    }
}
