//! Giving the coordinator the node's key, and getting its peers without waiting for a wanted set.

use std::path::Path;
use std::time::Duration;

use shared::wire::mesh::{MeshAnswer, MeshOffer, WantedMesh};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use transport::routes::coordinator::OfferToMesh;

use super::membership::Membership;
use crate::layout::mesh_dir;
use crate::mesh::{Key, unfitness};
use crate::settings::Settings;
use crate::wanted::WantedReceiver;

/// A start waits no longer than this for the coordinator.
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(3);

pub struct Offers<'a> {
    pub membership: &'a Membership,
    pub settings: &'a Settings,
    pub state_dir: &'a Path,
}

impl Offers<'_> {
    async fn make(&self) -> anyhow::Result<Option<WantedMesh>> {
        let offer = MeshOffer {
            key: Key::of(&mesh_dir(self.state_dir)).await?.public,
            public_address: self.settings.public_address,
            own_addresses: transport::http::address::of_interfaces()?
                .into_iter()
                .map(|it| it.1)
                .collect(),
        };
        let call = async |client: &transport::client::Client| {
            client.execute(OfferToMesh::request(&offer)).await
        };
        let MeshAnswer { mesh, coordinators } = self.membership.call(self.settings, call).await?;
        if mesh.is_some() && coordinators.len() > 1 {
            self.membership.follow(self.state_dir, &coordinators);
        }
        Ok(mesh)
    }

    fn is_fit(&self) -> bool {
        unfitness(self.membership.address).is_none()
    }

    /// For a node that has no wanted set yet.
    pub async fn first(&self) -> Option<WantedMesh> {
        self.is_fit().then_some(())?;
        timeout(FIRST_TIMEOUT, self.make()).await.ok()?.ok()?
    }

    /// Once at the start, since its settings may have changed. Then while the coordinator does not know
    /// its key or does not call, as when the node is behind NAT and its peers have moved.
    pub async fn keep_making(
        &self,
        mut sets: WantedReceiver,
        next_poll: watch::Receiver<Instant>,
        answers: watch::Sender<Option<WantedMesh>>,
    ) -> ! {
        let (mut has_offered, mut complaint) = (false, None);
        loop {
            let set = sets.borrow_and_update().clone();
            let is_due = match set.as_ref().map(|it| &it.mesh) {
                _ if !self.is_fit() => false,
                Some(None) => false,
                Some(Some(mesh)) if has_offered && *next_poll.borrow() > Instant::now() => {
                    let own = Key::of(&mesh_dir(self.state_dir)).await;
                    own.is_ok_and(|own| mesh.key != Some(own.public))
                }
                _ => true,
            };
            match if is_due { Some(self.make().await) } else { None } {
                Some(Ok(mesh)) => {
                    (has_offered, complaint) = (true, None);
                    // A set that has come meanwhile may be newer, and more will follow it.
                    if mesh.is_some() && !sets.has_changed().unwrap_or(true) {
                        answers.send_replace(mesh);
                    }
                }
                Some(Err(error))
                    if set.is_some()
                        && complaint.replace(error.to_string()) != Some(error.to_string()) =>
                {
                    tracing::warn!("cannot ask the coordinator for this node's peers: {error:#}");
                }
                _ => {}
            }
            tokio::select! {
                Ok(()) = sets.changed() => {}
                () = sleep(RETRY_PAUSE) => {}
            }
        }
    }
}
