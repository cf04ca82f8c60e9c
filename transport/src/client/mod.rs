//! Calls to a daemon. Every failure comes back as a [`Problem`].

pub mod address_list;
mod answer;
mod failure;
pub mod in_flight;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use answer::Readable;
pub use failure::root_cause;
use failure::{unanswered, was_dropped};
use files::blobs::Blobs;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use shared::base::digest::Digest;
use shared::base::units::Size;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;

use crate::client::address_list::Addresses;
use crate::pki::identity::{Credential, Identity};
use crate::pki::live::LiveCredential;
use crate::pki::tls;
use crate::pki::token::Token;
use crate::routes::content::{NoContent, Raw};
use crate::routes::coordinator::Health;
use crate::routes::{Request, Route};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Of each of several addresses over the next.
const HEAD_START: Duration = Duration::from_millis(150);
/// Unless a request sets its own.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Below the servers' keep-alive time, so that no call is sent on a connection that is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// For a call that lasts as long as its caller likes.
pub const UNTIMED: Duration = Duration::from_secs(365 * 24 * 3600);
const RATE_RETRIES: u32 = 10;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(3600);
/// An upload slower than this on average is given up.
const SLOWEST_BYTES_PER_SECOND: u64 = 64 << 10;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    addresses: Addresses,
    bearer: Option<String>,
    renewal: Option<Renewal>,
}

/// A connection keeps the certificate that it began with, so each renewal needs new connections.
#[derive(Clone)]
struct Renewal {
    server: Identity,
    credential: LiveCredential,
    in_use: watch::Sender<(Arc<Credential>, reqwest::Client)>,
}

impl Renewal {
    fn http(&self, addresses: &Addresses) -> reqwest::Client {
        let newest = self.credential.current();
        if !Arc::ptr_eq(&self.in_use.borrow().0, &newest) {
            match Client::new(addresses.clone(), &self.server, &newest) {
                Ok(client) => drop(self.in_use.send_replace((newest, client.http))),
                Err(error) => tracing::error!("cannot use a renewed certificate: {error:#}"),
            }
        }
        self.in_use.borrow().1.clone()
    }
}

impl Client {
    /// `address` is `host:port`, or several of which any will do.
    pub fn new(
        address: impl Into<Addresses>,
        server: &Identity,
        credential: &Credential,
    ) -> anyhow::Result<Self> {
        Self::with(
            address,
            tls::client_config_under(tls::trust_of(&credential.ca)?, server, Some(credential))?,
        )
    }

    /// It presents each new certificate from its first call after the renewal.
    pub fn renewing(
        address: impl Into<Addresses>,
        server: &Identity,
        credential: &LiveCredential,
    ) -> anyhow::Result<Self> {
        let first = credential.current();
        let client = Self::new(address, server, &first)?;
        let in_use = watch::Sender::new((first, client.http.clone()));
        let renewal = Renewal { server: server.clone(), credential: credential.clone(), in_use };
        Ok(Self { renewal: Some(renewal), ..client })
    }

    /// For a node that has no certificate yet.
    pub fn for_joining(address: impl Into<Addresses>, ca: Digest) -> anyhow::Result<Self> {
        Self::with(address, tls::client_config(ca, &Identity::Coordinator, None)?)
    }

    pub fn with_token(address: impl Into<Addresses>, token: &Token) -> anyhow::Result<Self> {
        Ok(Self { bearer: Some(token.to_string()), ..Self::for_joining(address, token.ca)? })
    }

    fn with(address: impl Into<Addresses>, tls: rustls::ClientConfig) -> anyhow::Result<Self> {
        let addresses = address.into();
        let http = reqwest::Client::builder()
            .http1_only()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(CALL_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build()?;
        Ok(Self { http, addresses, bearer: None, renewal: None })
    }

    /// As `host:port`.
    pub fn address(&self) -> &str {
        self.addresses.preferred()
    }

    pub fn addresses(&self) -> &Addresses {
        &self.addresses
    }

    /// Sends a request that a declared route has made, and reads its answer.
    pub async fn execute<A: Readable>(
        &self,
        request: Request<A, impl Into<Body>>,
    ) -> Result<A::Value, Problem> {
        A::read(self, self.send(self.prepare(request)?).await).await
    }

    /// For an answer that has no set end. Read it with [`next_chunk`].
    pub async fn open_stream(&self, request: Request<Raw>) -> Result<Response, Problem> {
        let request = self.prepare(request)?;
        let begun = tokio::time::timeout(CALL_TIMEOUT, self.send(request.timeout(UNTIMED))).await;
        begun.unwrap_or_else(|_| {
            let problem = Problem::unanswered(self.address(), "timed out");
            self.addresses.pass_over(self.address());
            Err(problem)
        })
    }

    fn prepare<A>(&self, request: Request<A, impl Into<Body>>) -> Result<RequestBuilder, Problem> {
        let Request { head, body, .. } = request;
        if let Some(error) = head.error {
            return Err(Problem::new(
                ProblemCode::Internal,
                format_args!("cannot write a request: {error}"),
            ));
        }
        let mut prepared = self.request(head.method, &head.path).body(body);
        if head.is_json {
            prepared = prepared.header(reqwest::header::CONTENT_TYPE, "application/json");
        }
        if let Some(timeout) = head.timeout {
            prepared = prepared.timeout(timeout);
        }
        Ok(prepared)
    }

    /// Sends an artifact's file to a daemon's `PutBlob`.
    pub async fn upload_blob<R>(&self, route: R, digest: Digest, file: &Path) -> Result<(), Problem>
    where
        R: Route<Path = Digest, Body = Raw, Answer = NoContent>,
    {
        self.upload_blob_counting(route, digest, file, |_| {}).await
    }

    /// `on_sent` hears how many of its bytes have gone. A new try starts again at none.
    pub async fn upload_blob_counting<R>(
        &self,
        _: R,
        digest: Digest,
        file: &Path,
        on_sent: impl Fn(u64) + Clone + Send + 'static,
    ) -> Result<(), Problem>
    where
        R: Route<Path = Digest, Body = Raw, Answer = NoContent>,
    {
        let request = blob_request::<R>(digest);
        for _ in 0..RATE_RETRIES {
            match self.upload_once(request.clone(), digest, file, on_sent.clone()).await {
                Err(problem) if problem.code == ProblemCode::RateLimited => pause_at_random().await,
                answer => return answer,
            }
        }
        self.upload_once(request, digest, file, on_sent).await
    }

    /// Gets an artifact from a daemon's `GetBlob`. It leaves `reserve` free on the disk.
    pub async fn download_blob<R>(
        &self,
        _: R,
        digest: Digest,
        to: &Blobs,
        reserve: Size,
    ) -> Result<(), Problem>
    where
        R: Route<Path = Digest, Body = (), Answer = Raw>,
    {
        let answer = self.execute(blob_request::<R>(digest).timeout(DOWNLOAD_TIMEOUT)).await?;
        to.receive(digest, Box::pin(answer.bytes_stream()), reserve).await
    }

    /// With [`Self::send`], only for relaying a request. Otherwise use [`Self::execute`].
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let renewed = self.renewal.as_ref().map(|renewal| renewal.http(&self.addresses));
        let request = renewed
            .as_ref()
            .unwrap_or(&self.http)
            .request(method, format!("https://{}{path}", self.address()));
        self.with_bearer(request)
    }

    fn with_bearer(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.bearer {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    /// Any answer but an error status is passed on. Over the rate limit, it waits a few times.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Problem> {
        for _ in 0..RATE_RETRIES {
            let Some(copy) = request.try_clone() else { break };
            match self.send_once(copy).await {
                Err(problem) if problem.code == ProblemCode::RateLimited => pause_at_random().await,
                answer => return answer,
            }
        }
        self.send_once(request).await
    }

    /// `None` if nothing answers there. A standby drops its callers while the leader changes, so that
    /// is tried again.
    async fn probe(&self, http: &reqwest::Client, address: &str) -> Option<StatusCode> {
        loop {
            let probe = http.get(format!("https://{address}{}", Health::request().path()));
            match in_flight::send(self.with_bearer(probe)).await {
                Ok(answer) => {
                    let status = answer.status();
                    // Read to its end, it leaves the connection for the call itself.
                    return answer.bytes().await.ok().map(|_| status);
                }
                Err(error) if was_dropped(&error) => tokio::time::sleep(HEAD_START).await,
                Err(_) => return None,
            }
        }
    }

    /// Prefers the first address that serves, or else one that can say why it does not. They race, so
    /// that one which hangs costs no timeout.
    async fn choose_address(&self, http: &reqwest::Client) {
        let probe = |(address, place)| async move {
            tokio::time::sleep(HEAD_START * place).await;
            (address, self.probe(http, address).await)
        };
        let in_turn = self.addresses.in_turn().map(String::as_str);
        let mut probes: FuturesUnordered<_> = in_turn.zip(0_u32..).map(probe).collect();
        let race = async {
            while let Some((address, status)) = probes.next().await {
                let Some(status) = status else { continue };
                self.addresses.prefer(address);
                if status != StatusCode::SERVICE_UNAVAILABLE {
                    break;
                }
            }
        };
        let _ = tokio::time::timeout(CONNECT_TIMEOUT, race).await;
    }

    async fn deliver(&self, request: RequestBuilder) -> reqwest::Result<Response> {
        let (http, request) = request.build_split();
        let mut request = request?;
        if self.addresses.are_in_doubt() {
            self.choose_address(&http).await;
        }
        let address = self.address();
        if let Ok(mut url) = reqwest::Url::parse(&format!("https://{address}")) {
            url.set_path(request.url().path());
            url.set_query(request.url().query());
            *request.url_mut() = url;
        }
        let answer = in_flight::send(RequestBuilder::from_parts(http.clone(), request)).await;
        if !answer.as_ref().is_ok_and(|it| it.status() != StatusCode::SERVICE_UNAVAILABLE) {
            self.addresses.pass_over(address);
        }
        answer
    }

    async fn send_once(&self, request: RequestBuilder) -> Result<Response, Problem> {
        let response =
            self.deliver(request).await.map_err(|error| unanswered(&error, &self.addresses))?;
        let status = response.status();
        if !(status.is_client_error() || status.is_server_error()) {
            return Ok(response);
        }
        // The answer to HEAD has no problem in it.
        let code = match status.as_u16() {
            404 => ProblemCode::NotFound,
            429 => ProblemCode::RateLimited,
            _ => ProblemCode::Internal,
        };
        let plain = |_| Problem::new(code, format_args!("{} answered {status}", self.address()));
        Err(response.json().await.unwrap_or_else(plain))
    }

    async fn decode<T: DeserializeOwned>(&self, response: Response) -> Result<T, Problem> {
        let body = response.bytes().await.map_err(|error| unanswered(&error, &self.addresses))?;
        serde_json::from_slice(&body).map_err(|error| {
            Problem::new(
                ProblemCode::Internal,
                format_args!("cannot read the answer of {}: {error}", self.address()),
            )
        })
    }

    async fn upload_once(
        &self,
        request: Request<NoContent>,
        digest: Digest,
        file: &Path,
        on_sent: impl Fn(u64) + Send + 'static,
    ) -> Result<(), Problem> {
        let unreadable = |error: std::io::Error| {
            Problem::new(
                ProblemCode::Storage,
                format_args!("cannot read artifact {}: {error}", digest.short()),
            )
        };
        let (size, chunks) = files::blobs::chunks(file).await.map_err(unreadable)?;
        let mut sent = 0;
        let chunks = chunks.inspect(move |chunk| {
            sent += chunk.as_ref().map_or(0, |bytes| bytes.len() as u64);
            on_sent(sent);
        });
        let timeout = CALL_TIMEOUT + Duration::from_secs(size / SLOWEST_BYTES_PER_SECOND);
        self.execute(request.timeout(timeout).with_body(Body::wrap_stream(chunks))).await
    }
}

fn blob_request<R: Route<Path = Digest>>(digest: Digest) -> Request<R::Answer> {
    let route = R::declaration();
    Request::new(route.method, route.path).with_parameter(&digest)
}

/// For a random time, so that hosts which were refused together do not return together.
async fn pause_at_random() {
    tokio::time::sleep(Duration::from_millis(500 + files::random::random_bits() % 1000)).await;
}

/// Every stream has a beat, so a long silence means that its server has gone.
pub async fn next_chunk(stream: &mut Response) -> Result<Option<actix_web::web::Bytes>, Problem> {
    let chunk = match tokio::time::timeout(CALL_TIMEOUT, stream.chunk()).await {
        Ok(chunk) => chunk.map_err(|error| root_cause(&error)),
        Err(_) => Err("timed out".into()),
    };
    chunk.map_err(|why| {
        Problem::new(ProblemCode::Unavailable, format_args!("the connection broke: {why}"))
    })
}

/// For answers from outside the fleet.
pub async fn read_bounded(answer: &mut Response, limit: Size) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = answer.chunk().await.map_err(reqwest::Error::without_url)? {
        anyhow::ensure!((body.len() + chunk.len()) as u64 <= limit.0, "the answer is over {limit}");
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
