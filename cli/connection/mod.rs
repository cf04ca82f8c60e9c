//! Finds the client's settings, and reaches the coordinator that they name.

mod renewal;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
pub use renewal::CredentialFiles;
use serde::Deserialize;
use shared::api::plan::fleet_label;
use shared::api::requests::{IssuedToken, TokenRequest};
use shared::api::status::Status;
use shared::base::units::Period;
use shared::wire::node::Grant;
use shared::wire::{Problem, ProblemCode};
use transport::client::address_list::Addresses;
use transport::client::{Client, Readable};
use transport::pki::identity::Identity;
use transport::pki::token::{Purpose, Token};
use transport::routes::Request;
use transport::routes::coordinator::{CreateJoinToken, GetStatus};

use crate::contexts::{self, Contexts};
use crate::failure::Failure;
use crate::input;
use crate::output::Output;
use crate::output::plan::fleet_line;
use crate::ssh::{self, Destination};

/// Long enough for a coordinator that has died to be started again.
pub const BRIEFLY: Duration = Duration::from_secs(2);
/// Long enough for a standby to take over from a leader that has died.
const ELECTION: Duration = Duration::from_secs(8);
const MAX_SETTINGS_BYTES: u64 = 64 << 10;

/// It has a token, or three paths, which are relative to the settings file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientSettings {
    pub coordinator: CoordinatorAddresses,
    /// The host from which those addresses are reached, if this machine cannot reach them.
    pub ssh: Option<Destination>,
    token: Option<String>,
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`coordinator` is an address, or a list of them")]
pub enum CoordinatorAddresses {
    One(String),
    Several(Vec<String>),
}

impl ClientSettings {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let bytes = input::read_up_to(path, MAX_SETTINGS_BYTES)?;
        toml::from_slice(&bytes).map_err(|error| anyhow::anyhow!("{}", error.message()))
    }
}

impl CoordinatorAddresses {
    pub fn all(self) -> Vec<String> {
        match self {
            Self::One(address) => vec![address],
            Self::Several(all) => all,
        }
    }
}

pub struct Connection {
    pub client: Client,
    files: Option<CredentialFiles>,
    /// What the settings name, where `client` has the near ends of a tunnel.
    beyond_tunnel: Option<Addresses>,
}

/// Between two tries of something that `began` then. It adds at most an eighth to the wait.
pub async fn pause(began: Instant, longest: Duration) {
    tokio::time::sleep((began.elapsed() / 8).max(Duration::from_millis(10)).min(longest)).await;
}

impl Connection {
    pub fn open(settings: Option<&Path>) -> Result<Self, Failure> {
        let path = settings.map_or_else(contexts::usual_file, |path| Ok(Some(path.into())))?;
        let path = path.ok_or_else(|| {
            Failure::bad_input(
                "no fleet is known: start one with `tidewall up` or `tidewall dev`, or set \
                 TIDEWALL_CONFIG to the client.toml in its coordinator's state folder",
            )
        })?;
        if let Ok(contexts) = Contexts::of_user() {
            contexts.check_known(&path)?;
        }
        let unusable = |error: anyhow::Error| {
            let place = format!("cannot use the client settings {}", path.display());
            Failure::bad_input(error.context(place))
        };
        let settings = ClientSettings::read(&path).map_err(unusable)?;
        let mut addresses = Addresses::any_of(settings.coordinator.all())
            .context("`coordinator` names no address")
            .map_err(unusable)?;
        let mut beyond_tunnel = None;
        if let Some(host) = &settings.ssh {
            let near_ends = ssh::tunnel::open(host, addresses.all()).map_err(|error| {
                Failure::new("unavailable", error.context(format!("cannot reach {host}")))
            })?;
            let near_ends = Addresses::any_of(near_ends).expect("there is one for each address");
            beyond_tunnel = Some(std::mem::replace(&mut addresses, near_ends));
        }
        let open = || -> anyhow::Result<Self> {
            let beside = |file: &Path| path.parent().unwrap_or(Path::new("")).join(file);
            let mut files = None;
            let client = match (settings.token, settings.ca, settings.certificate, settings.key) {
                (Some(token), None, None, None) => {
                    Client::with_token(addresses, &Token::parse(Purpose::Access, &token)?)?
                }
                (None, Some(ca), Some(certificate), Some(key)) => {
                    let read =
                        CredentialFiles::read(beside(&ca), beside(&certificate), beside(&key))?;
                    Client::renewing(
                        addresses,
                        &Identity::Coordinator,
                        &files.insert(read).credential,
                    )?
                }
                _ => anyhow::bail!("give either `token`, or all of `ca`, `certificate` and `key`"),
            };
            Ok(Self { client, files, beyond_tunnel })
        };
        open().map_err(unusable)
    }

    /// Where others find the coordinators.
    pub fn addresses(&self) -> &Addresses {
        self.beyond_tunnel.as_ref().unwrap_or(self.client.addresses())
    }

    /// `address` is as people give it, with or without a port.
    pub fn with_token(address: &str, token: &str) -> Result<Self, Failure> {
        let given = agent::Settings { coordinator: Some(address.into()), ..Default::default() };
        let token = Token::parse(Purpose::Access, token).map_err(Failure::bad_input)?;
        let client = Client::with_token(given.coordinator_address()?, &token)?;
        Ok(Self { client, files: None, beyond_tunnel: None })
    }

    /// For a command that uses `client` itself, and may run for longer than a certificate lasts.
    pub async fn keep_current(&self) {
        if let Some(files) = &self.files {
            files.keep_current(&self.client).await;
        }
    }

    /// `None` with a token.
    pub fn files(&self) -> Option<&CredentialFiles> {
        self.files.as_ref()
    }

    /// With the CAs that it trusts.
    fn certificate(&self) -> Option<(String, String)> {
        let current = self.files.as_ref()?.credential.current();
        Some((current.certificate.clone(), current.ca.clone()))
    }

    /// Repeats an attempt for as long as `patience` while no answer comes. It must be safe to repeat.
    pub async fn retry<T>(
        &self,
        patience: Duration,
        attempt: impl AsyncFn(&Client) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let began = Instant::now();
        let has_standbys = self.client.addresses().are_several();
        let patience = if has_standbys { patience.max(ELECTION) } else { patience };
        loop {
            self.keep_current().await;
            let presented = self.certificate();
            match attempt(&self.client).await {
                // A coordinator writes its folder's files anew after a long time off, and in a rotation.
                Err(problem) if problem.code == ProblemCode::Unauthenticated => {
                    self.keep_current().await;
                    if self.certificate() == presented {
                        return Err(problem);
                    }
                }
                Err(problem)
                    if problem.code == ProblemCode::Unavailable && began.elapsed() < patience =>
                {
                    pause(began, Duration::from_secs(1)).await;
                    ssh::tunnel::mend();
                }
                answer => return answer,
            }
        }
    }

    /// The request must be safe to repeat.
    pub async fn execute<A: Readable>(&self, request: Request<A>) -> Result<A::Value, Problem> {
        self.execute_within(BRIEFLY, request).await
    }

    /// The request must be safe to repeat.
    pub async fn execute_within<A: Readable>(
        &self,
        patience: Duration,
        request: Request<A>,
    ) -> Result<A::Value, Problem> {
        self.retry(patience, async |client| client.execute(request.clone()).await).await
    }

    pub async fn status(&self) -> Result<Status, Problem> {
        self.execute(GetStatus::request()).await
    }

    /// Above a plan that the command line has put together itself.
    pub async fn name_the_fleet(&self, output: Output) -> Result<(), Problem> {
        if output == Output::Text {
            let Status { fleet, fleet_name, .. } = self.status().await?;
            output.say(format_args!("{}\n", fleet_line(&fleet_label(fleet, fleet_name.as_ref()))));
        }
        Ok(())
    }

    pub async fn join_token(
        &self,
        grant: Grant,
        valid_for: Period,
    ) -> Result<IssuedToken, Problem> {
        self.execute(CreateJoinToken::request(&TokenRequest { grant, valid_for })).await
    }
}
