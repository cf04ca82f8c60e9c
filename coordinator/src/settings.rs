//! The coordinator's settings file.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde::Deserialize;
use shared::base::ids::{GroupName, NodeName};
use shared::base::units::Period;
use shared::wire::credentials::LONGEST_CERTIFICATE_LIFE;

pub const DEFAULT_PORT: u16 = 7400;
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

impl Settings {
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        ensure!(self.provider_timeout > Period::ZERO, "`provider_timeout` cannot be 0");
        (self.certificate_life.within(SHORTEST_CERTIFICATE_LIFE, LONGEST_CERTIFICATE_LIFE))
            .context("bad `certificate_life`")?;
        self.lease.within(SHORTEST_LEASE, LONGEST_LEASE).context("bad `lease`")?;
        ensure!(self.lease.duration().subsec_nanos() == 0, "`lease` is in whole seconds");
        Ok(())
    }
}
