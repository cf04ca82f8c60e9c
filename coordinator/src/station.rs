//! What a coordinator has whether or not it leads, and what it starts and stops when it does.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use actix::Arbiter;
use anyhow::Context;
use files::blobs::Blobs;
use shared::api::recovery::HoldCause;
use shared::base::ids::NodeName;
use state::records::Record;
use transport::http::server;
use transport::pki::ca::Authority;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::pki::tls::{self, Strangers};

use crate::bootstrap::{CLIENT_FILE, ClientFiles};
use crate::etcd::Etcd;
use crate::fleet_actor::FleetActor;
use crate::ha::{self, Council, Member, Replicator};
use crate::lease::{Ending, Lease};
use crate::link::Equipment;
use crate::provider_link::ProviderLink;
use crate::store::Opened;
use crate::vault::Vault;
use crate::{BLOBS_DIR, Settings, api, renewal};

/// From the coordinator's own port. The one between is the agent's.
const PEER_PORT_OFFSET: u16 = 2;

#[derive(Clone)]
pub struct Station {
    pub settings: Arc<Settings>,
    pub listener: Arc<TcpListener>,
    pub authority: Arc<Authority>,
    pub credential: LiveCredential,
    pub blobs: Blobs,
    pub client_files: Arc<ClientFiles>,
    pub council: Council,
    providers: Vec<ProviderLink>,
}

fn own_name(settings: &Settings) -> anyhow::Result<NodeName> {
    let of_host = || nix::unistd::gethostname().ok()?.to_str()?.to_lowercase().parse().ok();
    Ok(settings.name.clone().or_else(of_host).map_or_else(|| "coordinator".parse(), Ok)?)
}

impl Station {
    pub fn open(
        settings: Settings,
        listener: TcpListener,
        providers: Vec<ProviderLink>,
    ) -> anyhow::Result<Self> {
        let (dir, life) = (&settings.state_dir, settings.certificate_life);
        let peer_port = settings.port.saturating_add(PEER_PORT_OFFSET);
        let council = Council::alone(Member {
            name: own_name(&settings)?,
            address: SocketAddr::new(settings.address, settings.port),
            peer_address: (settings.address, settings.peer_port.unwrap_or(peer_port)).into(),
            groups: BTreeSet::from_iter(settings.groups.keys().cloned()),
        });
        let authority = Arc::new(Authority::open_or_create(dir)?.with_life(life));
        let credential = authority.issue(&Identity::Coordinator, [settings.address])?;
        Ok(Self {
            listener: Arc::new(listener),
            credential: LiveCredential::new(credential)?,
            blobs: Blobs::open(dir.join(BLOBS_DIR))?,
            client_files: Arc::new(ClientFiles::new(
                dir.clone(),
                authority.clone(),
                council.clone(),
            )),
            authority,
            council,
            providers,
            settings: Arc::new(settings),
        })
    }

    pub fn announce(&self) {
        let (address, file) =
            (self.council.own().address, self.settings.state_dir.join(CLIENT_FILE));
        tracing::info!("listening on {address}; the CLI's settings are in {}", file.display());
        transport::systemd::ready();
    }

    /// Commits a new epoch, and begins to give orders and to answer.
    pub fn take_office(
        &self,
        opened: Opened,
        hold: Option<HoldCause>,
        lease: Lease,
        etcd: Option<Etcd>,
    ) -> anyhow::Result<Office> {
        let Self { settings, authority, credential, blobs, client_files, council, .. } =
            self.clone();
        let dir = settings.state_dir.clone();
        let has_secrets = opened.records.iter().any(|record| match record {
            Record::Service(service) => service.spec.run.env.values().any(|it| it.is_hidden()),
            other => matches!(other, Record::Secret(_)),
        });
        let vault = Arc::new(Vault::open(&dir, has_secrets)?);
        let artifacts = Replicator::new(blobs.clone(), council.clone(), credential.clone());
        let equipment = Equipment {
            council: council.clone(),
            lease: lease.clone(),
            authority: authority.clone(),
            credential: credential.clone(),
            blobs: blobs.clone(),
            artifacts: artifacts.clone(),
            vault: vault.clone(),
        };
        let threads = Threads { fleet: Arbiter::new(), links: Arbiter::new() };
        let providers = self.providers.clone();
        let fleet = FleetActor::launch(opened, hold, dir.clone(), equipment, providers, &threads)?;
        client_files.refresh(&fleet.revocations())?;

        let (upkeep, copies) = (fleet.clone(), artifacts.clone());
        let renewal = renewal::keep_client_files_current(self.clone(), fleet.clone());
        threads.links.spawn_fn(move || {
            actix::spawn(renewal);
            actix::spawn(ha::keep_standbys_current(copies, upkeep));
        });
        let tls = tls::server_config(&credential, Strangers::Heard)?;
        let shared = api::Shared {
            exec: Default::default(),
            fleet,
            authority,
            credential,
            client_files,
            state_dir: dir,
            blobs,
            vault,
            council,
            artifacts,
            etcd,
        };
        let listener = self.listener.try_clone().context("cannot listen")?;
        let server =
            server::serve(listener, tls, api::api, api::admit, shared, settings.request_rate)?;
        Ok(Office { server: server::Running::start(server), lease, _threads: threads })
    }
}

/// With them end the actors, and every call and errand that is under way.
pub struct Threads {
    pub fleet: Arbiter,
    pub links: Arbiter,
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.fleet.stop();
        self.links.stop();
    }
}

pub struct Office {
    server: server::Running,
    lease: Lease,
    _threads: Threads,
}

impl Office {
    /// For as long as the lease lasts.
    pub async fn serve(mut self) -> anyhow::Result<Ending> {
        let ending = tokio::select! {
            ending = self.lease.ended() => ending,
            error = self.server.failure() => return Err(error),
        };
        self.server.stop_accepting().await;
        Ok(ending)
    }
}
