//! Finds credentials where AWS's own tools do, and keeps them fresh.

mod endpoints;
mod profile;

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use aws_credential_types::Credentials;
use tokio::time::Instant;

use super::{AwsEnvironment, http};

/// AWS offers a role's next credentials at least this long before the last ones expire.
const EXPIRY_MARGIN: Duration = Duration::from_secs(5 * 60);
/// So that keys which are changed in a file are picked up.
const LONGEST_CACHED: Duration = Duration::from_secs(5 * 60);
/// So that a source which has nothing fresher is not asked before every request.
const SHORTEST_CACHED: Duration = Duration::from_secs(10);

pub struct Chain {
    profile: Option<String>,
    environment: AwsEnvironment,
    http: reqwest::Client,
    cached: Option<Cached>,
}

struct Cached {
    credentials: Credentials,
    until: Instant,
}

impl Chain {
    pub fn new(profile: Option<String>, environment: AwsEnvironment) -> anyhow::Result<Self> {
        Ok(Self { profile, environment, http: http::link_local_client()?, cached: None })
    }

    pub async fn get(&mut self, now: SystemTime) -> anyhow::Result<Credentials> {
        if let Some(cached) = self.cached.as_ref().filter(|cached| Instant::now() < cached.until) {
            return Ok(cached.credentials.clone());
        }
        let credentials = match (self.find().await, &self.cached) {
            (Ok(found), _) => found,
            (Err(error), Some(old)) if old.credentials.expiry().is_some_and(|end| now < end) => {
                tracing::warn!("keeping the present AWS credentials until they expire: {error:#}");
                old.credentials.clone()
            }
            (Err(error), _) => return Err(error),
        };
        let keep = credentials.expiry().map_or(LONGEST_CACHED, |end| {
            let left = end.duration_since(now).unwrap_or_default();
            left.saturating_sub(EXPIRY_MARGIN).clamp(SHORTEST_CACHED, LONGEST_CACHED)
        });
        self.cached =
            Some(Cached { credentials: credentials.clone(), until: Instant::now() + keep });
        Ok(credentials)
    }

    pub fn forget(&mut self) {
        self.cached = None;
    }

    /// A source that is set up but cannot be used is an error: the next could be another identity.
    async fn find(&self) -> anyhow::Result<Credentials> {
        let environment = &self.environment;
        // A group's own profile outranks the variables, which all groups share.
        if self.profile.is_none() {
            let names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
            if let Some(found) = from_keys(names, |name| environment.get(name))? {
                return Ok(found);
            }
            ensure!(
                environment.get("AWS_WEB_IDENTITY_TOKEN_FILE").is_none(),
                "AWS_WEB_IDENTITY_TOKEN_FILE is set, but web identities are not supported"
            );
        }
        if let Some(found) = profile::read(self.profile.as_deref(), environment).await? {
            return Ok(found);
        }
        let container = endpoints::from_container(&self.http, environment).await;
        if let Some(found) = container.context("cannot get the container's AWS credentials")? {
            return Ok(found);
        }
        const NONE: &str = "there are no AWS credentials in the environment or the shared files";
        let disabled = environment.get("AWS_EC2_METADATA_DISABLED");
        if disabled.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            bail!("{NONE}, and instance metadata is turned off");
        }
        let instance = endpoints::from_instance(&self.http, environment).await;
        instance.with_context(|| format!("{NONE}, and instance metadata gave none"))
    }
}

/// Reads a key id, its secret and perhaps a session token, which go by the given names.
fn from_keys<'a>(
    [id, secret, token]: [&str; 3],
    get: impl Fn(&str) -> Option<&'a str>,
) -> anyhow::Result<Option<Credentials>> {
    match (get(id), get(secret)) {
        (Some(id), Some(secret)) => checked(id, secret, get(token), None).map(Some),
        (Some(_), None) => bail!("{id} is set, but {secret} is not"),
        (None, Some(_)) => bail!("{secret} is set, but {id} is not"),
        (None, None) => Ok(None),
    }
}

fn checked(
    id: &str,
    secret: &str,
    token: Option<&str>,
    expiry: Option<SystemTime>,
) -> anyhow::Result<Credentials> {
    let plain = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic());
    ensure!(
        plain(id) && plain(secret) && token.is_none_or(plain),
        "an AWS key or token is empty, or has a space or a character that is not ASCII"
    );
    Ok(Credentials::new(id, secret, token.map(str::to_owned), expiry, "tidewall"))
}
