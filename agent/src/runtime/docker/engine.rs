//! Requests to the Docker Engine's socket. The paths name no API version, so the engine's own applies.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Upgraded};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};
use transport::client::{in_flight, root_cause};

pub const DEFAULT_SOCKET: &str = "/var/run/docker.sock";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// A pull or a load that says nothing for this long is given up.
const STALL: Duration = Duration::from_secs(600);
const MAX_MESSAGE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Docker {
    http: reqwest::Client,
    socket: PathBuf,
}

impl Docker {
    pub fn new(socket: &Path) -> anyhow::Result<Self> {
        transport::pki::tls::provider();
        let http = reqwest::Client::builder()
            .unix_socket(socket)
            .tls_certs_only([])
            .no_proxy()
            .pool_max_idle_per_host(0);
        Ok(Self { http: http.build()?, socket: socket.to_owned() })
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// For a request that takes as long as its work does.
    pub fn lengthy(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://docker{path}"))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.lengthy(method, path).timeout(REQUEST_TIMEOUT)
    }

    async fn answer(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        in_flight::send(request).await.map_err(|error| {
            anyhow!("Docker does not answer at {}: {}", self.socket.display(), root_cause(&error))
        })
    }

    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        accept(self.answer(request).await?).await
    }

    /// `None` if what it is about does not exist.
    pub async fn find(&self, request: RequestBuilder) -> anyhow::Result<Option<Response>> {
        match self.answer(request).await? {
            response if response.status() == StatusCode::NOT_FOUND => Ok(None),
            response => accept(response).await.map(Some),
        }
    }

    /// `kind` is `images`, `containers` or `exec`.
    pub async fn inspect(&self, kind: &str, name: &str) -> anyhow::Result<Option<Value>> {
        match self.find(self.request(Method::GET, &format!("/{kind}/{name}/json"))).await? {
            Some(response) => Ok(Some(response.json().await?)),
            None => Ok(None),
        }
    }

    /// Takes over the connection, for a program's input and output.
    pub async fn hijack(&self, request: RequestBuilder) -> anyhow::Result<Upgraded> {
        let request = request.header("connection", "Upgrade").header("upgrade", "tcp");
        self.send(request).await?.upgrade().await.context("Docker did not hand over the stream")
    }

    /// Reads a stream of progress messages to its end, where an error may yet come. Returns the
    /// last line of text in it.
    pub async fn follow(&self, request: RequestBuilder) -> anyhow::Result<String> {
        let mut response = self.send(request).await?;
        let (mut pending, mut last) = (Vec::new(), String::new());
        while let Some(chunk) =
            tokio::time::timeout(STALL, response.chunk()).await.context("Docker has stalled")??
        {
            pending.extend_from_slice(&chunk);
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = pending.drain(..=end).collect();
                let message: Value = serde_json::from_slice(&line).unwrap_or_default();
                if let Some(error) = message["errorDetail"]["message"].as_str() {
                    bail!("{error}");
                }
                if let Some(text) = message["stream"].as_str() {
                    last = text.trim().into();
                }
            }
            anyhow::ensure!(pending.len() < MAX_MESSAGE_BYTES, "Docker's message has no end");
        }
        Ok(last)
    }

    /// The next piece of a stream without a terminal, with its number: 1 is stdout, and 2 stderr.
    pub async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> Option<(u8, Vec<u8>)> {
        let (kind, length) = (stream.read_u32().await.ok()?, stream.read_u32().await.ok()?);
        let mut bytes = Vec::new();
        stream.take(length.into()).read_to_end(&mut bytes).await.ok()?;
        Some((kind.to_be_bytes()[0], bytes))
    }
}

async fn accept(response: Response) -> anyhow::Result<Response> {
    let status = response.status();
    if !(status.is_client_error() || status.is_server_error()) {
        return Ok(response);
    }
    let body: Value = response.json().await.unwrap_or_default();
    match body["message"].as_str() {
        Some(message) => bail!("{message}"),
        None => bail!("Docker answered {status}"),
    }
}
