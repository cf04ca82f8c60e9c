//! The node as the commands on its host see it, whether or not its agent runs.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use files::disk::{self, Lock};
use shared::spec::service::LimitKind;
use shared::wire::Problem;
use shared::wire::node::NodeRole;
use transport::client::Client;
use transport::pki::identity::Credential;

use super::joining;
use super::membership::{Membership, internal};
use crate::keeper::cgroups::Cgroups;
use crate::settings::Settings;
use crate::storage::volumes::VOLUMES_DIR;

pub struct JoinedNode {
    pub roles: Vec<NodeRole>,
    pub address: SocketAddr,
    pub is_removed: bool,
    pub credential: Arc<Credential>,
    membership: Membership,
}

impl JoinedNode {
    /// `None` if the host has not joined a fleet.
    pub fn load(settings: &Settings) -> anyhow::Result<Option<Self>> {
        Ok(Membership::load(&settings.state_dir)?.map(|known| Self {
            roles: known.roles.clone(),
            address: SocketAddr::new(known.address, settings.port),
            is_removed: known.removed,
            credential: known.credential.current(),
            membership: known,
        }))
    }

    /// Gets the node its identity, as the agent's first start would. It waits for the coordinator.
    pub async fn join(settings: &Settings) -> anyhow::Result<()> {
        let _lock = Lock::on_state_dir(&settings.state_dir)?;
        let host = settings.host_facts(None)?;
        drop(transport::http::address::listen(host.address)?);
        joining::join(&settings.state_dir, settings, &host).await.map(drop)
    }

    /// Whether the coordinator would take the node back with the token of `settings`.
    pub async fn check_rejoining(&self, settings: &Settings) -> Result<(), Problem> {
        let host = settings.host_facts(Some(self.membership.address)).map_err(internal)?;
        joining::ask_to_rejoin(&self.membership, settings, &host).await.map(drop)
    }

    pub fn fleet(&self) -> shared::base::ids::FleetId {
        self.membership.fleet
    }

    /// One request to the coordinator, as this node.
    pub async fn call<T>(
        &self,
        settings: &Settings,
        call: impl AsyncFn(&Client) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        self.membership.call(settings, call).await
    }
}

/// Whether the node has learnt that it was removed from its fleet.
pub fn was_removed(state_dir: &Path) -> bool {
    Membership::load(state_dir).is_ok_and(|known| known.is_some_and(|known| known.removed))
}

/// The limits that this host cannot enforce, and why.
pub fn unenforced_limits(settings: &Settings) -> BTreeMap<LimitKind, String> {
    Cgroups::detect(settings.cgroup.as_deref()).unenforced()
}

/// Empties the state folder of a node that runs nothing. Its volumes are moved to a new folder beside
/// it, which is returned, so that no later node takes them for its own.
pub fn erase(state_dir: &Path) -> anyhow::Result<Option<PathBuf>> {
    let _lock = Lock::on_state_dir(state_dir)?;
    let volumes = state_dir.join(VOLUMES_DIR);
    crate::storage::volumes::remove_leftovers(state_dir)?;
    let has_data = std::fs::read_dir(&volumes).is_ok_and(|mut all| all.next().is_some());
    let mut places = (1..).map(|number| state_dir.with_file_name(format!("left-volumes-{number}")));
    let kept = places.find(|place| !place.exists()).filter(|_| has_data);
    if let Some(place) = &kept {
        std::fs::rename(&volumes, place).with_context(|| {
            format!(
                "cannot move {} to {}; move it away yourself",
                volumes.display(),
                place.display()
            )
        })?;
    }
    for entry in std::fs::read_dir(state_dir)? {
        disk::remove_any(&entry?.path())?;
    }
    Ok(kept)
}
