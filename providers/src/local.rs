//! The provider of `tidewall dev`: two files in a folder, each with one writer.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, bail, ensure};
use files::disk::{self, Survives};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use shared::base::ids::{GroupName, NodeName};
use shared::base::units::Timestamp;
use shared::wire::provider::{Call, Instance, InstanceId, InstanceState, Inventory};

use crate::provider::Provider;

/// Holds [`Orders`]. `dev` seeds it, and from then on only the provider writes it.
pub const ORDERS_FILE: &str = "group-orders.json";
/// Holds a `Vec<Host>`. Only `dev` writes it.
pub const HOSTS_FILE: &str = "group-hosts.json";

pub const MAX_HOSTS: u32 = 48;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    pub desired: u32,
    pub detached: BTreeSet<InstanceId>,
    pub terminated: BTreeSet<InstanceId>,
}

/// Its name is its instance id, so a new host must not take a name that [`Orders`] still holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: NodeName,
    pub launched_at: Timestamp,
}

impl Orders {
    pub fn state_of(&self, host: &Host) -> InstanceState {
        if self.terminated.contains(host.name.as_str()) {
            InstanceState::Terminating
        } else if self.detached.contains(host.name.as_str()) {
            InstanceState::Detached
        } else {
            InstanceState::Attached
        }
    }

    fn apply(&mut self, call: &Call, hosts: &[Host]) -> anyhow::Result<()> {
        use InstanceState::{Attached, Detached, Terminating};

        let host = |id: &InstanceId| hosts.iter().find(|host| host.name.as_str() == id.as_str());
        self.detached.retain(|id| host(id).is_some());
        self.terminated.retain(|id| host(id).is_some());
        let state = |id| host(id).map(|host| self.state_of(host));

        match call {
            Call::Resize { desired } => {
                let attached = hosts.iter().filter(|host| self.state_of(host) == Attached).count();
                ensure!(
                    *desired >= self.desired || *desired as usize >= attached,
                    "{desired} is fewer than the {attached} hosts that are attached"
                );
                self.resize(*desired)?;
            }
            Call::Detach { instance } => {
                if state(instance) == Some(Attached) {
                    self.detached.insert(instance.clone());
                }
            }
            Call::Attach { instance } => match state(instance) {
                Some(Attached) => {}
                Some(Detached) => {
                    self.resize(self.desired.saturating_add(1))?;
                    self.detached.remove(instance);
                }
                Some(Terminating) | None => bail!("{instance} has been terminated"),
            },
            Call::PreDrain { .. } | Call::SuspendHealthChecks | Call::ResumeHealthChecks => {}
            Call::Terminate { instance, shrink } => {
                let Some(state) = state(instance) else { return Ok(()) };
                if *shrink && state == Attached {
                    self.desired = self.desired.saturating_sub(1);
                }
                self.detached.remove(instance);
                self.terminated.insert(instance.clone());
            }
        }
        Ok(())
    }

    fn resize(&mut self, desired: u32) -> anyhow::Result<()> {
        ensure!(desired <= MAX_HOSTS, "a local group has at most {MAX_HOSTS} hosts");
        self.desired = desired;
        Ok(())
    }
}

pub(crate) struct Local {
    /// Locked because the work of a dropped call goes on, and must not overlap the next one's.
    dir: Arc<Mutex<PathBuf>>,
}

impl Local {
    pub(crate) fn new(dir: &Path) -> anyhow::Result<Self> {
        ensure!(!dir.as_os_str().is_empty(), "`dir` is empty");
        Ok(Self { dir: Arc::new(Mutex::new(dir.to_owned())) })
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Path, Orders, Vec<Host>) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let dir = self.dir.clone();
        let task = tokio::task::spawn_blocking(move || {
            let dir = dir.lock().unwrap_or_else(PoisonError::into_inner);
            let path = dir.join(ORDERS_FILE);
            let orders =
                disk::load(&path)?.with_context(|| format!("{} is missing", path.display()))?;
            work(&path, orders, disk::load(&dir.join(HOSTS_FILE))?.unwrap_or_default())
        });
        task.await?
    }
}

impl Provider for Local {
    fn refresh<'a>(
        &'a self,
        _group: &'a GroupName,
        _known: &'a [InstanceId],
    ) -> BoxFuture<'a, anyhow::Result<Inventory>> {
        Box::pin(self.with_files(|_, orders, hosts| {
            let instance = |host: &Host| {
                Ok(Instance {
                    id: host.name.as_str().parse()?,
                    name: Some(host.name.clone()),
                    address: None,
                    state: orders.state_of(host),
                    launched_at: Some(host.launched_at),
                    outdated: false,
                    warm: false,
                })
            };
            let instances = hosts.iter().map(instance).collect::<anyhow::Result<_>>()?;
            Ok(Inventory {
                desired: orders.desired,
                min: None,
                max: Some(MAX_HOSTS),
                balanced: false,
                health_checks: None,
                instances,
            })
        }))
    }

    fn call<'a>(
        &'a self,
        _group: &'a GroupName,
        call: &'a Call,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        let call = call.clone();
        Box::pin(self.with_files(move |path, before, hosts| {
            let mut orders = before.clone();
            orders.apply(&call, &hosts)?;
            if orders == before { Ok(()) } else { disk::save(path, &orders, Survives::PowerLoss) }
        }))
    }
}
