//! AWS's Query protocol: a signed form goes out, and XML comes back.

use std::fmt::Display;
use std::time::SystemTime;

use anyhow::bail;
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use jiff::fmt::rfc2822::DateTimeParser;
use jiff::{SignedDuration, Timestamp};
use reqwest::header::{CONTENT_TYPE, DATE};
use reqwest::{RequestBuilder, Response};
use serde::de::DeserializeOwned;
use shared::base::text::printable;
use transport::client::in_flight;

use super::credentials::Chain;
use super::failure::{AwsCause, AwsFailure, Retries};
use super::target::{AwsService, AwsTarget};
use super::xml::{self, Accepted, Page};
use super::{AwsEnvironment, http};

/// A group of 10,000 instances is described in about 8 MiB.
const MAX_ANSWER_BYTES: usize = 32 << 20;
/// No call here lists more than 200 things, though AWS may send empty pages between them.
const MAX_PAGES: usize = 500;
const MAX_MESSAGE_CHARS: usize = 500;
/// AWS accepts a signature for at least 5 minutes either side of its own time.
const HARMLESS_SKEW: SignedDuration = SignedDuration::from_secs(4 * 60);
const FORM: &str = "application/x-www-form-urlencoded; charset=utf-8";

#[derive(Clone)]
pub struct AwsRequest {
    service: AwsService,
    action: &'static str,
    parameters: Vec<(String, String)>,
}

impl AwsRequest {
    pub fn new(service: AwsService, action: &'static str) -> Self {
        let request = Self { service, action, parameters: Vec::new() };
        request.with("Action", action).with("Version", service.api_version())
    }

    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.parameters.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn with_list(self, name: &str, values: &[impl Display]) -> Self {
        (1..)
            .zip(values)
            .fold(self, |request, (n, value)| request.with(&format!("{name}.{n}"), value))
    }
}

pub struct AwsClient {
    http: reqwest::Client,
    target: AwsTarget,
    credentials: Chain,
    /// How far AWS's clock is ahead of this host's.
    skew: SignedDuration,
}

impl AwsClient {
    pub fn new(
        target: AwsTarget,
        profile: Option<String>,
        environment: AwsEnvironment,
    ) -> anyhow::Result<Self> {
        let http = http::api_client(&environment)?;
        let credentials = Chain::new(profile, environment)?;
        Ok(Self { http, target, credentials, skew: SignedDuration::ZERO })
    }

    pub fn region(&self) -> &str {
        &self.target.region
    }

    /// Reads every page, with retries.
    pub async fn list<P: Page>(&mut self, first: AwsRequest) -> anyhow::Result<Vec<P::Item>> {
        let (mut all, mut request) = (Vec::new(), first.clone());
        for _ in 0..MAX_PAGES {
            let mut retries = Retries::default();
            let (items, token) = loop {
                let failure = match self.attempt::<P>(&request).await {
                    Ok(page) => break page.split(),
                    Err(failure) => failure,
                };
                retries.wait_after(failure).await?;
            };
            all.extend(items);
            let Some(token) = xml::present(&token) else { return Ok(all) };
            request = first.clone().with("NextToken", token);
        }
        bail!("{} has more than {MAX_PAGES} pages", first.action)
    }

    /// Makes one attempt only: whoever wants another must first look at what this one did.
    pub async fn change(&mut self, request: &AwsRequest) -> Result<(), AwsFailure> {
        self.attempt::<Accepted>(request).await.map(drop)
    }

    async fn attempt<T: DeserializeOwned>(
        &mut self,
        request: &AwsRequest,
    ) -> Result<T, AwsFailure> {
        let action = request.action;
        let credentials = self.credentials.get(self.now()).await.map_err(|error| AwsFailure {
            action,
            cause: AwsCause::Refused,
            message: format!("{error:#}"),
        })?;
        self.exchange(request, &credentials).await.map_err(|(cause, message)| AwsFailure {
            action,
            cause,
            message: presentable(message, &credentials),
        })
    }

    async fn exchange<T: DeserializeOwned>(
        &mut self,
        request: &AwsRequest,
        credentials: &Credentials,
    ) -> Result<T, (AwsCause, String)> {
        let signed = self
            .signed(request, credentials)
            .map_err(|error| (AwsCause::Refused, format!("cannot sign it: {error:#}")))?;
        let response = in_flight::send(signed).await.map_err(|error| {
            let unsent = error.is_connect() || error.is_builder();
            let cause = if unsent { AwsCause::Transient } else { AwsCause::InDoubt };
            (cause, format!("{:#}", anyhow::Error::new(error)))
        })?;
        let (status, their_time) = (response.status(), date_of(&response));
        let unreadable = |error| (AwsCause::InDoubt, format!("cannot read the answer: {error:#}"));
        let body = http::read_text(response, MAX_ANSWER_BYTES).await.map_err(unreadable)?;
        if status.is_success() {
            return xml::read_answer(request.action, &body).map_err(unreadable);
        }
        let Some(refusal) = xml::read_refusal(&body) else {
            return Err((AwsCause::of_answer(status, ""), format!("HTTP {status}")));
        };
        let cause = if self.repair_signing(&refusal.code, their_time) {
            AwsCause::Transient
        } else {
            AwsCause::of_answer(status, &refusal.code)
        };
        Err((cause, format!("{}: {}", refusal.code, refusal.message)))
    }

    fn signed(&self, request: &AwsRequest, keys: &Credentials) -> anyhow::Result<RequestBuilder> {
        let url = self.target.url(request.service);
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(&request.parameters)
            .finish();
        let identity = keys.clone().into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(&self.target.region)
            .name(request.service.name())
            .time(self.now())
            .settings(SigningSettings::default())
            .build()?;
        let headers = [(CONTENT_TYPE.as_str(), FORM)].into_iter();
        let body = SignableBody::Bytes(form.as_bytes());
        let signable = SignableRequest::new("POST", url.as_str(), headers, body)?;
        let (instructions, _) = sign(signable, &parameters.into())?.into_parts();

        let mut signed = self.http.post(url.clone()).header(CONTENT_TYPE, FORM);
        for (name, value) in instructions.headers() {
            signed = signed.header(name, value);
        }
        Ok(signed.body(form))
    }

    /// AWS's time, as far as it is known.
    fn now(&self) -> SystemTime {
        let corrected = Timestamp::now().checked_add(self.skew).ok();
        corrected.and_then(|time| time.try_into().ok()).unwrap_or_else(SystemTime::now)
    }

    /// Corrects the clock or drops the credentials, and says whether that is worth another attempt.
    /// The codes do not tell the two faults apart: EC2 has `RequestExpired` for both.
    fn repair_signing(&mut self, code: &str, their_time: Option<Timestamp>) -> bool {
        let expired = matches!(code, "ExpiredToken" | "ExpiredTokenException" | "RequestExpired");
        let rejected = matches!(
            code,
            "AuthFailure"
                | "InvalidClientTokenId"
                | "InvalidSignatureException"
                | "RequestInTheFuture"
                | "RequestTimeTooSkewed"
                | "SignatureDoesNotMatch"
        );
        if !expired && !rejected {
            return false;
        }
        let skew = their_time.map_or(self.skew, |time| time.duration_since(Timestamp::now()));
        if (skew - self.skew).abs() > HARMLESS_SKEW {
            tracing::warn!("AWS's clock is {} s ahead of this host's", skew.as_secs());
            self.skew = skew;
            return true;
        }
        self.credentials.forget();
        expired
    }
}

fn date_of(response: &Response) -> Option<Timestamp> {
    let date = DateTimeParser::new().parse_timestamp(response.headers().get(DATE)?.as_bytes());
    // The signer panics on a time before 1970 or after 9999.
    date.ok().filter(|date| (1_000_000_000..100_000_000_000).contains(&date.as_second()))
}

/// When AWS refuses a signature it quotes the request, session token and all.
fn presentable(mut message: String, credentials: &Credentials) -> String {
    for secret in credentials.session_token().into_iter().chain([credentials.secret_access_key()]) {
        message = message.replace(secret, "[hidden]");
    }
    let line = message.split_whitespace().collect::<Vec<_>>().join(" ");
    printable(&line.chars().take(MAX_MESSAGE_CHARS).collect::<String>())
}
