//! What a coordinator starts when it begins to lead, and stops when that ends.

use anyhow::Context;
use shared::api::recovery::HoldCause;
use state::records::Record;
use transport::http::server;
use transport::pki::tls::{self, Strangers};

use super::{Daemon, renewal};
use crate::actors::{ActorResources, FleetHandle, Threads};
use crate::api::{self, ApiState};
use crate::artifacts::replication::Replicator;
use crate::etcd::Etcd;
use crate::ha::key_sharing::keep_keys_shared;
use crate::ha::updates::keep_standbys_current;
use crate::lease::{Lease, LeaseEnd};
use crate::store::Opened;

pub struct Leadership {
    server: server::Running,
    lease: Lease,
    _threads: Threads,
}

pub fn has_secrets(opened: &Opened) -> bool {
    opened.records.iter().any(|record| match record {
        Record::Service(service) => service.spec.run.env.values().any(|it| it.is_hidden()),
        other => matches!(other, Record::Secret(_)),
    })
}

impl Leadership {
    /// Commits a new epoch, and begins to give orders and to answer.
    pub fn begin(
        daemon: &Daemon,
        opened: Opened,
        hold: Option<HoldCause>,
        lease: Lease,
        etcd: Option<Etcd>,
    ) -> anyhow::Result<Self> {
        let Daemon {
            settings,
            keys,
            credential,
            blobs,
            client_files,
            coordinators,
            providers,
            listener,
        } = daemon.clone();
        let state_dir = settings.state_dir.clone();
        keys.check_files(has_secrets(&opened))?;
        let artifacts = Replicator::new(blobs.clone(), coordinators.clone(), credential.clone());
        let resources = ActorResources {
            state_dir: state_dir.clone(),
            coordinators: coordinators.clone(),
            lease: lease.clone(),
            keys: keys.clone(),
            credential: credential.clone(),
            blobs: blobs.clone(),
            artifacts: artifacts.clone(),
            client_files: client_files.clone(),
        };
        let threads = Threads::start();
        let fleet = FleetHandle::launch(opened, hold, resources, providers, &threads)?;
        client_files.refresh(&fleet.revocations())?;

        let renewal = renewal::keep_client_files_current(daemon.clone(), fleet.clone());
        let standbys = (coordinators.clone(), artifacts.clone(), fleet.clone());
        let sharing = (etcd.clone(), keys.clone(), coordinators.clone(), fleet.clone());
        threads.links.spawn_fn(move || {
            if let (Some(etcd), keys, coordinators, fleet) = sharing {
                actix::spawn(keep_keys_shared(etcd, keys, coordinators, fleet));
            }
            let (coordinators, artifacts, fleet) = standbys;
            actix::spawn(renewal);
            actix::spawn(keep_standbys_current(coordinators, artifacts, fleet));
        });
        let tls = tls::server_config(&credential, Strangers::Heard)?;
        let state = ApiState {
            exec: Default::default(),
            fleet,
            keys,
            credential,
            client_files,
            state_dir,
            blobs,
            coordinators,
            artifacts,
            etcd,
        };
        let listener = listener.try_clone().context("cannot listen")?;
        let server =
            server::serve(listener, tls, api::api, api::admit, state, settings.request_rate)?;
        Ok(Self { server: server::Running::start(server), lease, _threads: threads })
    }

    /// For as long as the lease lasts.
    pub async fn serve(mut self) -> anyhow::Result<LeaseEnd> {
        let ending = tokio::select! {
            ending = self.lease.ended() => ending,
            error = self.server.failure() => return Err(error),
        };
        self.server.stop_accepting().await;
        Ok(ending)
    }
}
