//! Finds the client's settings, and reaches the coordinator that they name.

mod renewal;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use coordinator::CLIENT_FILE;
use renewal::CredentialFiles;
use serde::Deserialize;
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

use crate::failure::Failure;
use crate::{dev_dir, input};

/// Long enough for a coordinator that has died to be started again.
pub const BRIEFLY: Duration = Duration::from_secs(2);
/// Long enough for a standby to take over from a leader that has died.
const ELECTION: Duration = Duration::from_secs(8);
const MAX_SETTINGS_BYTES: u64 = 64 << 10;

/// It has a token, or three paths, which are relative to the settings file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClientSettings {
    coordinator: CoordinatorAddresses,
    token: Option<String>,
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`coordinator` is an address, or a list of them")]
enum CoordinatorAddresses {
    One(String),
    Several(Vec<String>),
}

pub struct Connection {
    pub client: Client,
    files: Option<CredentialFiles>,
}

fn default_settings() -> Option<PathBuf> {
    let home = std::env::home_dir().map(|home| home.join(".config"));
    let own = std::env::var_os("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .or(home)
        .map(|dir| dir.join("tidewall"));
    let dirs =
        [Some(dev_dir::DEFAULT.into()), own, Some(coordinator::Settings::default().state_dir)];
    dirs.into_iter().flatten().map(|dir: PathBuf| dir.join(CLIENT_FILE)).find(|file| file.exists())
}

/// Between two tries of something that `began` then. It adds at most an eighth to the wait.
pub async fn pause(began: Instant, longest: Duration) {
    tokio::time::sleep((began.elapsed() / 8).max(Duration::from_millis(10)).min(longest)).await;
}

impl Connection {
    pub fn open(settings: Option<&Path>) -> Result<Self, Failure> {
        let path = settings.map(Path::to_owned).or_else(default_settings).ok_or_else(|| {
            Failure::bad_input(
                "no fleet is known: start one with `tidewall dev`, or set \
                 TIDEWALL_CONFIG to the client.toml in its coordinator's state \
                 folder",
            )
        })?;
        let open = || -> anyhow::Result<Self> {
            let bytes = input::read_up_to(&path, MAX_SETTINGS_BYTES)?;
            let settings: ClientSettings =
                toml::from_slice(&bytes).map_err(|error| anyhow::anyhow!("{}", error.message()))?;
            let beside = |file: &Path| path.parent().unwrap_or(Path::new("")).join(file);
            let addresses = match settings.coordinator {
                CoordinatorAddresses::One(address) => address.into(),
                CoordinatorAddresses::Several(all) => {
                    Addresses::any_of(all).context("`coordinator` names no address")?
                }
            };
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
            Ok(Self { client, files })
        };
        open()
            .with_context(|| format!("cannot use the client settings {}", path.display()))
            .map_err(Failure::bad_input)
    }

    /// `address` is as people give it, with or without a port.
    pub fn with_token(address: &str, token: &str) -> Result<Self, Failure> {
        let given = agent::Settings { coordinator: Some(address.into()), ..Default::default() };
        let token = Token::parse(Purpose::Access, token).map_err(Failure::bad_input)?;
        Ok(Self { client: Client::with_token(given.coordinator_address()?, &token)?, files: None })
    }

    /// For a command that uses `client` itself, and may run for longer than a certificate lasts.
    pub async fn keep_current(&self) {
        if let Some(files) = &self.files {
            files.keep_current(&self.client).await;
        }
    }

    fn certificate(&self) -> Option<transport::pki::certificate::Certified> {
        self.files.as_ref().map(|files| files.credential.certified())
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
                // A coordinator that has been off for long renews its folder's files as it starts.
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

    pub async fn join_token(
        &self,
        grant: Grant,
        valid_for: Period,
    ) -> Result<IssuedToken, Problem> {
        self.execute(CreateJoinToken::request(&TokenRequest { grant, valid_for })).await
    }
}
