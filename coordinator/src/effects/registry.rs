//! Asks an image's registry what its tag stands for now.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use files::disk::{self, Survives};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use shared::base::digest::Digest;
use shared::base::units::Size;
use shared::spec::image::{Declared, ImageName, declared};
use transport::client::{in_flight, root_cause};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT: Size = Size(4 << 20);
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone)]
pub struct Pin {
    /// For an image of several platforms, that of their list, so that each node pulls its own.
    pub digest: Digest,
    pub declared: Declared,
}

enum Authorization {
    None,
    Basic,
    Bearer(String),
}

struct Repository<'a> {
    http: reqwest::Client,
    name: &'a ImageName,
    login: Option<(&'a str, &'a str)>,
    authorization: Authorization,
}

/// What is known of digests, since Docker Hub counts each manifest that is read as a pull.
pub struct PinCache(PathBuf);

impl PinCache {
    const MOST: usize = 2000;

    pub fn in_folder(state_dir: &Path) -> Self {
        Self(state_dir.join("images"))
    }

    fn file(&self, name: &ImageName, digest: Digest) -> PathBuf {
        self.0.join(Digest::of(format!("{}@{digest}", name.repository_url())).hex())
    }

    fn get(&self, name: &ImageName, digest: Digest) -> Option<Pin> {
        Some(Pin { digest, declared: disk::load(&self.file(name, digest)).ok()?? })
    }

    fn add(&self, name: &ImageName, pin: &Pin) -> anyhow::Result<()> {
        disk::create_private_dir(&self.0)?;
        let files: Vec<_> = std::fs::read_dir(&self.0)?.flatten().collect();
        if files.len() >= Self::MOST
            && let Some(oldest) =
                files.iter().min_by_key(|it| it.metadata().and_then(|it| it.modified()).ok())
        {
            std::fs::remove_file(oldest.path())?;
        }
        disk::save(&self.file(name, pin.digest), &pin.declared, Survives::Crash)
    }
}

/// `login` is `USER:PASSWORD`. Without one, Docker's own settings are asked.
pub async fn pin(name: &ImageName, login: Option<String>, cache: &PinCache) -> anyhow::Result<Pin> {
    if let Some(pin) = name.digest().and_then(|digest| cache.get(name, digest)) {
        return Ok(pin);
    }
    let login = match login {
        None => transport::registry_login::find(name).await,
        given => given,
    };
    let login = login.as_deref();
    let login = login.map(|it| it.split_once(':').context("its login must hold USER:PASSWORD"));
    transport::pki::tls::provider();
    let mut http = reqwest::Client::builder()
        .http1_only()
        .user_agent(concat!("tidewall/", env!("CARGO_PKG_VERSION")))
        .timeout(CALL_TIMEOUT);
    if name.repository_url().starts_with("http:") {
        http = http.no_proxy();
    }
    let http =
        http.build().context("cannot set up HTTPS: are the system's CA certificates installed?")?;
    let mut repository =
        Repository { http, name, login: login.transpose()?, authorization: Authorization::None };

    // Not every registry answers this, or names the digest.
    let head = repository.ask(Method::HEAD, "manifests", name.version()).await.ok();
    let digest =
        head.and_then(|it| it.headers().get("docker-content-digest")?.to_str().ok()?.parse().ok());
    if let Some(pin) = digest.and_then(|digest| cache.get(name, digest)) {
        return Ok(pin);
    }

    let top = repository.get("manifests", name.version()).await?;
    let mut manifest: Value = serde_json::from_slice(&top).context("its manifest is not JSON")?;
    let mut architectures = BTreeSet::new();
    if let Some(platforms) = manifest["manifests"].as_array() {
        let mut linux = platforms.iter().filter(|it| it["platform"]["os"] == "linux");
        let named = linux.clone().filter_map(|it| it["platform"]["architecture"].as_str());
        architectures
            .extend(named.filter(|it| shared::spec::image::is_architecture(it)).map(String::from));
        let digest = digest_in(linux.next().context("it is not built for Linux")?)?;
        manifest = serde_json::from_slice(&repository.get("manifests", &digest).await?)?;
    }
    let configuration = repository.get("blobs", &digest_in(&manifest["config"])?).await?;
    let mut pin = Pin { digest: Digest::of(top), declared: declared(&configuration)? };
    pin.declared.architectures.extend(architectures);
    cache.add(name, &pin).unwrap_or_else(|error| tracing::warn!("{error:#}"));
    Ok(pin)
}

fn digest_in(descriptor: &Value) -> anyhow::Result<String> {
    let digest =
        descriptor["digest"].as_str().context("its manifest is of a kind that is too old")?;
    Ok(digest.parse::<Digest>()?.to_string())
}

async fn send(request: RequestBuilder) -> anyhow::Result<Response> {
    in_flight::send(request)
        .await
        .map_err(|error| anyhow!("the registry does not answer: {}", root_cause(&error)))
}

async fn body(mut response: Response) -> anyhow::Result<Vec<u8>> {
    transport::client::read_bounded(&mut response, MAX_DOCUMENT).await
}

impl Repository<'_> {
    fn with_login(&self, request: RequestBuilder) -> RequestBuilder {
        match self.login {
            Some((user, password)) => request.basic_auth(user, Some(password)),
            None => request,
        }
    }

    fn refusal(&self, status: StatusCode) -> anyhow::Error {
        match (status.as_u16(), self.login) {
            (429, _) => {
                anyhow!("the registry limits how often it is asked; try later, or give a `login`")
            }
            (404, _) => anyhow!("the registry has no such image"),
            (401 | 403, Some(_)) => anyhow!("the registry refuses its login, or has no such image"),
            (401 | 403, None) => anyhow!("the registry has no such image, or it needs a `login`"),
            _ => anyhow!("the registry answered {status}"),
        }
    }

    async fn ask(
        &mut self,
        method: Method,
        kind: &str,
        reference: &str,
    ) -> anyhow::Result<Response> {
        let url = format!("{}/{kind}/{reference}", self.name.repository_url());
        let request = |this: &Self| {
            let request = this.http.request(method.clone(), &url).header("accept", MANIFEST_TYPES);
            match &this.authorization {
                Authorization::None => request,
                Authorization::Basic => this.with_login(request),
                Authorization::Bearer(token) => request.bearer_auth(token),
            }
        };
        let mut response = send(request(self)).await?;
        // A challenge from where it was redirected to gets no password.
        if response.status() == StatusCode::UNAUTHORIZED && *response.url() == url.parse()? {
            let challenge =
                response.headers().get("www-authenticate").and_then(|it| it.to_str().ok());
            self.authorization = self.authorize(challenge.unwrap_or_default()).await?;
            response = send(request(self)).await?;
        }
        if !response.status().is_success() {
            return Err(self.refusal(response.status()));
        }
        Ok(response)
    }

    async fn get(&mut self, kind: &str, reference: &str) -> anyhow::Result<Vec<u8>> {
        let bytes = body(self.ask(Method::GET, kind, reference).await?).await?;
        let claimed = reference.strip_prefix("sha256:");
        ensure!(
            claimed.is_none_or(|hex| Digest::of(&bytes).hex() == hex),
            "the registry sent other content than {reference}"
        );
        Ok(bytes)
    }

    async fn authorize(&self, challenge: &str) -> anyhow::Result<Authorization> {
        let (scheme, rest) = challenge.split_once(' ').unwrap_or((challenge, ""));
        if !scheme.eq_ignore_ascii_case("bearer") {
            return Ok(Authorization::Basic);
        }
        let parameters = rest.split(',').filter_map(|pair| pair.split_once('='));
        let parameters: BTreeMap<_, _> =
            parameters.map(|(key, it)| (key.trim(), it.trim().trim_matches('"'))).collect();
        let realm: Url =
            parameters.get("realm").context("the registry names no place to log in")?.parse()?;
        if realm.scheme() != "https" && self.name.repository_url().starts_with("https:") {
            bail!("the registry asks for a login without HTTPS");
        }
        let scope = format!("repository:{}:pull", self.name.repository());
        let query = [("service", parameters.get("service").copied()), ("scope", Some(&scope))];
        let response = send(self.with_login(self.http.get(realm).query(&query))).await?;
        if !response.status().is_success() {
            return Err(self.refusal(response.status()));
        }
        let answer: Value = serde_json::from_slice(&body(response).await?).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        Ok(Authorization::Bearer(token.context("the registry gave no token")?.into()))
    }
}
