//! HTTPS to the CA, with bounded answers, remembering what the ACME library would drop.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use bytes::Bytes;
use http_body_util::BodyExt;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use reqwest::{Certificate, Client, redirect};
use shared::base::units::{Period, Size};
use shared::spec::acme::AcmeSpec;
use transport::client::in_flight;

const MAX_ANSWER: Size = Size(1 << 20);

#[derive(Clone, Copy, Default)]
pub struct LastAnswer {
    pub status: u16,
    pub retry_after: Option<Period>,
}

#[derive(Clone)]
pub struct Https {
    client: Client,
    last: Arc<Mutex<LastAnswer>>,
}

impl Https {
    /// It honours `HTTPS_PROXY` and `NO_PROXY`, except for a CA on this host.
    pub fn to(spec: &AcmeSpec) -> anyhow::Result<Self> {
        // reqwest panics unless the process has its cryptography installed.
        transport::pki::tls::provider();
        let mut builder = Client::builder()
            .http1_only()
            .https_only(true)
            .redirect(redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(30));
        if ["127.", "localhost:"].iter().any(|own| spec.directory.authority().starts_with(own)) {
            builder = builder.no_proxy();
        }
        if let Some(ca) = &spec.ca {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(ca.as_str().as_bytes())?);
        }
        let client = builder.build();
        let client = client.context("are the system's CA certificates installed?")?;
        Ok(Self { client, last: Arc::default() })
    }

    pub fn last_answer(&self) -> LastAnswer {
        self.last.lock().map(|last| *last).unwrap_or_default()
    }

    async fn send(
        self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> anyhow::Result<BytesResponse> {
        let (head, body) = request.into_parts();
        let request = http::Request::from_parts(head, body.collect().await?.to_bytes());
        let request = reqwest::RequestBuilder::from_parts(self.client.clone(), request.try_into()?);
        let answer = in_flight::send(request).await;
        let mut answer = answer.map_err(reqwest::Error::without_url)?;
        let body = transport::client::read_bounded(&mut answer, MAX_ANSWER).await?;
        let (parts, _) = http::Response::from(answer).into_parts();
        let retry_after = parts.headers.get(http::header::RETRY_AFTER);
        let retry_after = retry_after.and_then(|value| pause_in(value.to_str().ok()?));
        if let Ok(mut last) = self.last.lock() {
            *last = LastAnswer { status: parts.status.as_u16(), retry_after };
        }
        Ok(BytesResponse { parts, body: Box::new(Bytes::from(body)) })
    }
}

/// A number of seconds, or a date.
fn pause_in(header: &str) -> Option<Period> {
    let until = || {
        let date: actix_web::http::header::HttpDate = header.parse().ok()?;
        SystemTime::from(date).duration_since(SystemTime::now()).ok()
    };
    header.trim().parse().ok().map(Duration::from_secs).or_else(until).map(Period::from)
}

impl HttpClient for Https {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let sent = self.clone().send(request);
        Box::pin(async { sent.await.map_err(|error| Error::Other(format!("{error:#}").into())) })
    }
}
