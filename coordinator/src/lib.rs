//! The coordinator: it keeps what is wanted, plans changes, and carries them out through agents.

mod acme;
mod api;
pub mod backup;
mod bootstrap;
pub mod etcd;
mod fleet_actor;
mod fleet_handle;
mod ha;
mod heap;
pub mod lease;
mod link;
mod provider_link;
mod registry;
mod renewal;
mod retention;
mod station;
pub mod store;
mod transfer;
pub mod vault;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
pub use bootstrap::{CLIENT_FILE, client_settings};
use files::ballast;
use files::disk::Lock;
pub use ha::{check_vacant, take_in_files};
use lease::Lease;
use provider_link::ProviderLink;
use serde::Deserialize;
use shared::api::recovery::HoldCause;
use shared::base::ids::{GroupName, NodeName};
use shared::base::units::Period;
use shared::wire::credentials::LONGEST_CERTIFICATE_LIFE;
use station::Station;
use store::Opened;
use transport::http::{address, server};
use transport::pki::ca::{self, Authority};

pub const DEFAULT_PORT: u16 = 7400;
const STORE_FILE: &str = "fleet.db";
const BLOBS_DIR: &str = "blobs";
const SHORTEST_CERTIFICATE_LIFE: Period = Period::seconds(5);
/// etcd, as it comes, grants none that is shorter.
const SHORTEST_LEASE: Period = Period::seconds(2);
const LONGEST_LEASE: Period = Period::seconds(60);

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub state_dir: PathBuf,
    pub address: IpAddr,
    pub port: u16,
    /// By default the host's.
    pub name: Option<NodeName>,
    /// For the other coordinators, if the store is in etcd. By default `port` + 2.
    pub peer_port: Option<u16>,
    /// How long after its last word to etcd a leader is replaced.
    pub lease: Period,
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
            name: None,
            peer_port: None,
            lease: SHORTEST_LEASE,
            groups: BTreeMap::new(),
            provider_timeout: Period::seconds(90),
            request_rate: transport::http::limits::DEFAULT_RATE,
            certificate_life: transport::pki::ca::DEFAULT_CERTIFICATE_LIFE,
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
    let id = shared::base::ids::FleetId::from_bits(files::random::random_bits());
    let first = state::fleet::Fleet::open(id, []).uncommitted();
    opened.store.commit(&first).context("cannot store a new fleet")?;
    opened.records = opened.store.load()?;
    Ok(None)
}

/// Made anew, any of them would differ from the other coordinators'.
fn ensure_shared_keys(dir: &Path) -> anyhow::Result<()> {
    for file in [ca::CA_FILE, ca::KEY_FILE, vault::KEY_FILE].map(|name| dir.join(name)) {
        ensure!(file.exists(), "{} is missing; run `tidewall ha join` again", file.display());
    }
    Ok(())
}

/// Runs until SIGTERM or SIGINT. Nothing needs flushing then: all is committed before it is done.
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let termination = server::termination()?;
    let mut terminated = std::pin::pin!(async {
        termination.await;
        tracing::info!("stopping; replicas and proxies keep running");
    });
    ensure!(settings.provider_timeout > Period::ZERO, "`provider_timeout` cannot be 0");
    (settings.certificate_life.within(SHORTEST_CERTIFICATE_LIFE, LONGEST_CERTIFICATE_LIFE))
        .context("bad `certificate_life`")?;
    settings.lease.within(SHORTEST_LEASE, LONGEST_LEASE).context("bad `lease`")?;
    ensure!(settings.lease.duration().subsec_nanos() == 0, "`lease` is in whole seconds");
    let open = |(group, provider)| ProviderLink::open(group, provider, settings.provider_timeout);
    let providers = settings.groups.iter().map(open).collect::<anyhow::Result<_>>()?;
    let dir = &settings.state_dir.clone();
    let _lock = Lock::on_state_dir(dir)?;
    let listener = address::listen(SocketAddr::new(settings.address, settings.port))?;

    backup::ensure_not_interrupted(dir)?;
    ballast::make_room(dir);
    let sqlite = if dir.join(etcd::access::FILE).exists() {
        ensure_shared_keys(dir)?;
        None
    } else {
        let mut opened = store::open(&dir.join(STORE_FILE))?;
        Some((check_against_ca(&mut opened, dir)?, opened))
    };
    let station = Station::open(settings, listener, providers)?;
    tokio::spawn(renewal::keep_renewed(station.clone()));
    if let Some((hold, opened)) = sqlite {
        let office = station.take_office(opened, hold, Lease::endless(), None)?;
        station.announce();
        tokio::select! {
            ended = office.serve() => tracing::info!("{}", ended?),
            () = &mut terminated => return Ok(()),
        }
    }
    let access = etcd::access::load(dir)?.context("etcd.toml has gone")?;
    ha::take_part(&station, &access, terminated).await
}
