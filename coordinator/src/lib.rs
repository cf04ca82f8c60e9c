//! The coordinator: it keeps what is wanted, plans changes, and carries them out through agents.

mod acme;
mod api;
mod artifacts;
pub mod backup;
mod bootstrap;
pub mod engine;
mod fleet_actor;
mod link;
mod provider_link;
mod registry;
mod renewal;
pub mod store;
mod transfer;
mod vault;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use bootstrap::ClientFiles;
pub use bootstrap::{CLIENT_FILE, client_settings};
use fleet_actor::FleetActor;
use link::Equipment;
use provider_link::ProviderLink;
use serde::Deserialize;
use shared::credentials::LONGEST_CERTIFICATE_LIFE;
use shared::ids::GroupName;
use shared::recovery::HoldCause;
use shared::units::Period;
use store::{Opened, Store};
use transport::blobs::Blobs;
use transport::ca::Authority;
use transport::disk::Lock;
use transport::identity::Identity;
use transport::live::LiveCredential;
use transport::tls::{self, Strangers};
use transport::{address, ballast, server};

pub const DEFAULT_PORT: u16 = 7400;
const STORE_FILE: &str = "fleet.db";
const BLOBS_DIR: &str = "blobs";
const SHORTEST_CERTIFICATE_LIFE: Period = Period::seconds(5);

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
    /// Requests in a second, for each credential.
    pub request_rate: std::num::NonZeroU32,
    /// Of the daemons' certificates and the first administrator's.
    pub certificate_life: Period,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/tidewall/coordinator".into(),
            address: Ipv4Addr::LOCALHOST.into(),
            port: DEFAULT_PORT,
            groups: BTreeMap::new(),
            provider_timeout: Period::seconds(90),
            request_rate: transport::limits::DEFAULT_RATE,
            certificate_life: transport::ca::DEFAULT_CERTIFICATE_LIFE,
        }
    }
}

/// The OpenAPI document of its routes.
pub fn openapi() -> serde_json::Value {
    api::api().openapi()
}

/// A new fleet's first record is stored before its CA is made. So a CA without one has lost its store.
fn check_against_ca(opened: &mut Opened, dir: &Path) -> anyhow::Result<Option<HoldCause>> {
    if Authority::exists_in(dir) {
        return Ok(opened.records.is_empty().then_some(HoldCause::Empty));
    }
    ensure!(
        opened.records.len() <= 1,
        "{} holds a fleet but not its CA; put ca.pem and ca.key back, or use `tidewall restore`",
        dir.display()
    );
    let id = shared::ids::FleetId::from_bits(transport::random_bits());
    let first = planner::fleet::Fleet::open(id, []).uncommitted();
    opened.store.commit(&first).context("cannot store a new fleet")?;
    opened.records = opened.store.load()?;
    Ok(None)
}

/// Runs until SIGTERM or SIGINT. Nothing needs flushing then: all is committed before it is done.
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let terminated = server::termination()?;
    ensure!(settings.provider_timeout > Period::ZERO, "`provider_timeout` cannot be 0");
    let life =
        settings.certificate_life.within(SHORTEST_CERTIFICATE_LIFE, LONGEST_CERTIFICATE_LIFE);
    let life = life.context("bad `certificate_life`")?;
    let open = |(group, provider)| ProviderLink::open(group, provider, settings.provider_timeout);
    let providers = settings.groups.iter().map(open).collect::<anyhow::Result<_>>()?;
    let dir = &settings.state_dir;
    let _lock = Lock::on_state_dir(dir)?;
    let address = SocketAddr::new(settings.address, settings.port);
    let listener = address::listen(address)?;

    backup::ensure_not_interrupted(dir)?;
    ballast::make_room(dir);
    let mut opened = store::open(&dir.join(STORE_FILE))?;
    let hold = check_against_ca(&mut opened, dir)?;
    let authority = Arc::new(Authority::open_or_create(dir)?.with_life(life));
    let credential =
        LiveCredential::new(authority.issue(&Identity::Coordinator, Some(settings.address))?)?;
    let blobs = Blobs::open(dir.join(BLOBS_DIR))?;
    let has_secrets =
        opened.records.iter().any(|record| matches!(record, planner::fleet::Record::Secret(_)));
    let vault = Arc::new(vault::Vault::open(dir, has_secrets)?);
    let equipment = Equipment {
        vault: vault.clone(),
        address,
        authority: authority.clone(),
        credential: credential.clone(),
        blobs: blobs.clone(),
    };
    let fleet = FleetActor::launch(opened, hold, dir.clone(), equipment, providers)?;
    let client_files = Arc::new(ClientFiles::new(dir.clone(), authority.clone(), address));
    client_files.refresh(&fleet.revocations())?;

    let tls = tls::server_config(&credential, Strangers::Heard)?;
    let shared = api::Shared {
        vault,
        fleet,
        authority,
        credential,
        blobs,
        client_files,
        state_dir: dir.clone(),
    };
    tokio::spawn(renewal::keep_renewed(shared.clone(), settings.address));
    let server = server::serve(listener, tls, api::api, api::admit, shared, settings.request_rate)?;
    tracing::info!(
        "listening on {address}; the CLI's settings are in {}",
        dir.join(CLIENT_FILE).display()
    );
    transport::systemd::ready();
    tokio::select! {
        ended = server => ended?,
        () = terminated => tracing::info!("stopping; replicas and proxies keep running"),
    }
    Ok(())
}
