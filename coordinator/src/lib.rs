//! The coordinator: it keeps what is wanted, plans changes, and carries them out through agents.

mod acme;
mod api;
mod bootstrap;
pub mod engine;
mod fleet_actor;
mod link;
mod provider_link;
pub mod store;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
pub use bootstrap::{CLIENT_FILE, client_settings};
use fleet_actor::FleetActor;
use provider_link::ProviderLink;
use serde::Deserialize;
use shared::ids::GroupName;
use shared::units::Period;
use store::{Sqlite, Store};
use transport::blobs::Blobs;
use transport::ca::Authority;
use transport::disk::Lock;
use transport::identity::Identity;
use transport::tls::{self, Strangers};
use transport::{address, server};

pub const DEFAULT_PORT: u16 = 7400;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub state_dir: PathBuf,
    pub address: IpAddr,
    pub port: u16,
    /// The provider of each group that has one.
    pub groups: BTreeMap<GroupName, providers::Settings>,
    /// For each call to a provider.
    pub provider_timeout: Period,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/tidewall/coordinator".into(),
            address: Ipv4Addr::LOCALHOST.into(),
            port: DEFAULT_PORT,
            groups: BTreeMap::new(),
            provider_timeout: Period::seconds(90),
        }
    }
}

/// The OpenAPI document of its routes.
pub fn openapi() -> serde_json::Value {
    api::api().openapi()
}

/// Runs until SIGTERM or SIGINT. Nothing needs flushing then: all is committed before it is done.
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let terminated = server::termination()?;
    ensure!(settings.provider_timeout > Period::ZERO, "`provider_timeout` cannot be 0");
    let open = |(group, provider)| ProviderLink::open(group, provider, settings.provider_timeout);
    let providers = settings.groups.iter().map(open).collect::<anyhow::Result<_>>()?;
    let dir = &settings.state_dir;
    let _lock = Lock::on_state_dir(dir)?;
    let address = SocketAddr::new(settings.address, settings.port);
    let listener = address::listen(address)?;

    let mut store = Sqlite::open(&dir.join("fleet.db"))?;
    let records = store.load()?;
    ensure!(
        records.is_empty() || Authority::exists_in(dir),
        "{} holds a fleet but not its CA; restore ca.pem and ca.key",
        dir.display()
    );
    let authority = Arc::new(Authority::open_or_create(dir)?);
    let credential = Arc::new(authority.issue(&Identity::Coordinator, Some(settings.address))?);
    bootstrap::write_client_files(dir, &authority, address)?;
    let blobs = Blobs::open(dir.join("blobs"))?;

    let fleet = FleetActor::launch(
        Box::new(store),
        records,
        credential.clone(),
        blobs.clone(),
        providers,
        settings.address,
    )?;
    let tls = tls::server_config(&credential, Strangers::Heard)?;
    let shared = api::Shared { fleet, authority, credential, blobs };
    let server = server::serve(listener, tls, api::api, api::admit, shared)?;
    tracing::info!(
        "listening on {address}; the CLI's settings are in {}",
        dir.join(CLIENT_FILE).display()
    );
    tokio::select! {
        ended = server => ended?,
        () = terminated => tracing::info!("stopping; replicas and proxies keep running"),
    }
    Ok(())
}
