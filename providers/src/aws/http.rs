//! HTTP clients, and bounded reading of their answers.

use std::time::Duration;

use anyhow::{Context, anyhow};
use reqwest::{Client, ClientBuilder, NoProxy, Proxy, Response, redirect};
use shared::base::units::Size;

use super::AwsEnvironment;

fn builder(connect: Duration, total: Duration) -> ClientBuilder {
    // reqwest panics unless the process has its cryptography installed.
    transport::pki::tls::provider();
    Client::builder()
        .http1_only()
        .user_agent(concat!("tidewall/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .no_proxy()
        .connect_timeout(connect)
        .timeout(total)
        // A connection that the server closes as it is reused leaves a request's fate in doubt.
        .pool_idle_timeout(Duration::from_secs(3))
}

const NO_CLIENT: &str = "cannot set up HTTPS: are the system's CA certificates installed?";

pub fn api_client(environment: &AwsEnvironment) -> anyhow::Result<Client> {
    let either = |upper, lower| environment.get(upper).or(environment.get(lower));
    let mut builder = builder(Duration::from_secs(4), Duration::from_secs(15));
    if let Some(url) = either("HTTPS_PROXY", "https_proxy") {
        // reqwest's error would show the proxy's password.
        let proxy = Proxy::https(url).map_err(|_| anyhow!("HTTPS_PROXY is not a URL"))?;
        let exempt = either("NO_PROXY", "no_proxy").and_then(NoProxy::from_string);
        builder = builder.proxy(proxy.no_proxy(exempt));
    }
    builder.build().context(NO_CLIENT)
}

/// For credential endpoints. They are near, and their answers must not pass through a proxy.
pub fn link_local_client() -> anyhow::Result<Client> {
    builder(Duration::from_secs(1), Duration::from_secs(5)).build().context(NO_CLIENT)
}

pub async fn read_text(mut response: Response, max_bytes: usize) -> anyhow::Result<String> {
    let body = transport::client::read_bounded(&mut response, Size(max_bytes as u64)).await?;
    Ok(String::from_utf8_lossy(&body).into_owned())
}
