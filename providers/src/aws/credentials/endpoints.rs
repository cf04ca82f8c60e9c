//! A role's credentials, from the container's endpoint or from instance metadata (IMDSv2).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::SystemTime;

use anyhow::{Context, anyhow, ensure};
use aws_credential_types::Credentials;
use reqwest::header::AUTHORIZATION;
use reqwest::{Client, RequestBuilder, Url};
use serde::Deserialize;
use transport::client::in_flight;

use crate::aws::failure::{AwsCause, AwsFailure, Retries};
use crate::aws::{AwsEnvironment, http};

const MAX_ANSWER_BYTES: usize = 64 << 10;

const ECS_AGENT: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 170, 2));
const EKS_AGENT: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 23)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
];

/// `None` outside a container that has a role.
pub async fn from_container(
    http: &Client,
    environment: &AwsEnvironment,
) -> anyhow::Result<Option<Credentials>> {
    let Some(url) = container_url(environment)? else { return Ok(None) };
    // The file is read each time, because its token is rotated.
    let token = match environment.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
        Some(path) => {
            let read = tokio::fs::read_to_string(path).await;
            Some(read.with_context(|| format!("cannot read {path}"))?)
        }
        None => environment.get("AWS_CONTAINER_AUTHORIZATION_TOKEN").map(str::to_owned),
    };
    let request = || match &token {
        Some(token) => http.get(url.clone()).header(AUTHORIZATION, token.trim()),
        None => http.get(url.clone()),
    };
    parse(&fetch("the request", request).await?).map(Some)
}

fn container_url(environment: &AwsEnvironment) -> anyhow::Result<Option<Url>> {
    const RELATIVE: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
    const FULL: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
    let (variable, url) = match (environment.get(RELATIVE), environment.get(FULL)) {
        (Some(path), _) => {
            (RELATIVE, format!("http://{ECS_AGENT}/{}", path.trim_start_matches('/')))
        }
        (None, Some(url)) => (FULL, url.to_owned()),
        (None, None) => return Ok(None),
    };
    let url = Url::parse(&url).with_context(|| format!("{variable} is not a URL"))?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_near = |ip: IpAddr| ip.is_loopback() || ip == ECS_AGENT || EKS_AGENT.contains(&ip);
    ensure!(
        url.scheme() == "https" || host == "localhost" || host.parse().is_ok_and(is_near),
        "{variable} must use HTTPS, unless it is on loopback or is the ECS or EKS agent"
    );
    Ok(Some(url))
}

pub async fn from_instance(
    http: &Client,
    environment: &AwsEnvironment,
) -> anyhow::Result<Credentials> {
    let base = metadata_url(environment);
    let token = fetch("the request for a token", || {
        http.put(format!("{base}/latest/api/token"))
            .header("x-aws-ec2-metadata-token-ttl-seconds", "300")
            .header("content-length", "0")
    })
    .await?;
    let get = |role: &str| {
        http.get(format!("{base}/latest/meta-data/iam/security-credentials/{role}"))
            .header("x-aws-ec2-metadata-token", token.trim())
    };
    let roles = fetch("the request for the instance's role", || get("")).await?;
    let role = roles.split_whitespace().next().context("the instance has no role")?;
    parse(&fetch("the request for the role's credentials", || get(role)).await?)
}

fn metadata_url(environment: &AwsEnvironment) -> &str {
    let mode = environment.get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE");
    match environment.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        Some(url) => url.trim_end_matches('/'),
        None if mode.is_some_and(|mode| mode.eq_ignore_ascii_case("ipv6")) => {
            "http://[fd00:ec2::254]"
        }
        None => "http://169.254.169.254",
    }
}

async fn fetch(
    action: &'static str,
    request: impl Fn() -> RequestBuilder,
) -> anyhow::Result<String> {
    let mut retries = Retries::default();
    loop {
        let (cause, message) = match in_flight::send(request()).await {
            Ok(answer) if answer.status().is_success() => {
                return http::read_text(answer, MAX_ANSWER_BYTES).await;
            }
            Ok(answer) => {
                (AwsCause::of_answer(answer.status(), ""), format!("HTTP {}", answer.status()))
            }
            // A container's URL is itself a secret.
            Err(error) => (AwsCause::Transient, format!("{:#}", anyhow!(error.without_url()))),
        };
        retries.wait_after(AwsFailure { action, cause, message }).await?;
    }
}

fn parse(answer: &str) -> anyhow::Result<Credentials> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct RoleCredentials {
        access_key_id: String,
        secret_access_key: String,
        token: Option<String>,
        expiration: Option<String>,
    }

    // serde's message could quote a secret.
    let role: RoleCredentials =
        serde_json::from_str(answer).map_err(|_| anyhow!("the answer holds no credentials"))?;
    let expiry = role.expiration.as_deref().map(parse_time).transpose();
    let expiry = expiry.map_err(|_| anyhow!("the credentials' expiration is not a time"))?;
    let token = role.token.as_deref().filter(|token| !token.is_empty());
    super::checked(&role.access_key_id, &role.secret_access_key, token, expiry)
}

fn parse_time(text: &str) -> anyhow::Result<SystemTime> {
    Ok(text.parse::<jiff::Timestamp>()?.try_into()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only works the URL out. Nothing is sent to it.
    fn url(variable: &str, value: &str) -> Option<String> {
        let name = format!("AWS_CONTAINER_CREDENTIALS_{variable}_URI");
        Some(container_url(&AwsEnvironment::from_iter([(name, value)])).ok()??.into())
    }

    #[test]
    fn plain_http_is_only_for_near_addresses() {
        assert_eq!(url("RELATIVE", "/v2/a"), Some(format!("http://{ECS_AGENT}/v2/a")));
        assert!(url("FULL", "http://[::1]:80/a").is_some());
        assert!(url("FULL", "https://keys.invalid/a").is_some());
        assert_eq!(url("FULL", "http://keys.invalid/a"), None);
    }
}
