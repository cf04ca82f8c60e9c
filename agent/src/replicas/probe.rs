//! One health check of one replica.

use std::net::SocketAddr;
use std::path::Path;

use shared::spec::route::RequestPath;
use shared::spec::service::StatusRange;
use shared::wire::replica::PortPurpose;
use shared::wire::replica::{Method, Origin, Scheme, WantedReplica};
use tokio::net::TcpStream;
use transport::client::{in_flight, root_cause};

use super::grpc;
use crate::keeper::Keepers;
use crate::runtime::docker::container::{Handle, RunningContainer};
use crate::runtime::{docker, process};

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_PATIENCE: std::time::Duration = std::time::Duration::from_millis(10);

#[derive(Clone)]
pub struct Prober {
    http1: reqwest::Client,
    http2: reqwest::Client,
    keepers: Keepers,
}

/// A fresh connection each time, as a new client would have. The replica is on this host, and
/// judging its certificate is the proxies' job.
fn client() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(0)
        .tls_danger_accept_invalid_certs(true)
        .user_agent("tidewall-health-check")
}

impl Prober {
    pub fn new(keepers: Keepers) -> anyhow::Result<Self> {
        transport::pki::tls::provider();
        let (http1, http2) =
            (client().http1_only().build()?, client().http2_prior_knowledge().build()?);
        Ok(Self { http1, http2, keepers })
    }

    /// HTTP/2 names the host in the URL, and not in a header.
    fn request(
        &self,
        replica: &WantedReplica,
        over: Scheme,
        address: SocketAddr,
        path: &RequestPath,
        origin: &Origin,
    ) -> anyhow::Result<reqwest::RequestBuilder> {
        let url = |host: &dyn std::fmt::Display| format!("{}://{host}{path}", over.as_str());
        let request = match (replica.check.http2, &origin.host) {
            (None, None) => self.http1.get(url(&address)),
            (None, Some(host)) => self.http1.get(url(&address)).header("host", host.as_str()),
            (Some(_), Some(host)) if reqwest::Url::parse(&url(host))?.domain().is_some() => {
                let client = client().http2_prior_knowledge().resolve(host.as_str(), address);
                client.build()?.get(url(host))
            }
            (Some(_), _) => self.http2.get(url(&address)),
        };
        Ok(request.header("x-forwarded-proto", origin.scheme.as_str()))
    }

    pub async fn probe(&self, replica: &WantedReplica, dir: &Path) -> Result<(), String> {
        let address = || {
            let published = replica.listen.ok_or("it has no port to check")?;
            let Some(container) = &replica.container else { return Ok(published) };
            let running = RunningContainer::in_folder(dir).ok_or("its container is not running")?;
            Ok::<_, &str>(SocketAddr::new(
                running.address.unwrap_or(published.ip()),
                container.port.unwrap_or(published.port()),
            ))
        };
        let check = async {
            let mut method = &replica.check.method;
            while let Method::Image { otherwise } = method {
                let container = Handle::in_folder(dir).ok_or("its container is not running")?;
                if let Some(command) = &container.image_check {
                    let checked = docker::exec::run_check(&container, command).await;
                    return checked.map_err(|error| format!("{error:#}"));
                }
                method = otherwise;
            }
            match method {
                Method::Running | Method::Image { .. } => Ok(()),
                Method::Connect => {
                    let address = address()?;
                    TcpStream::connect(address).await.map(drop).map_err(|error| {
                        not_listening(
                            address,
                            format_args!(
                                "{error}; a service that listens on nothing needs `port = false`"
                            ),
                        )
                    })
                }
                Method::Http { path, origin, status, over } => {
                    let address = address()?;
                    let request = self.request(replica, *over, address, path, origin);
                    get(request.map_err(|error| error.to_string())?, address, path, *status).await
                }
                Method::Grpc { over } => {
                    let address = address()?;
                    let post =
                        self.http2.post(format!("{}://{address}{}", over.as_str(), grpc::PATH));
                    match in_flight::send(grpc::ask(post)).await {
                        Ok(response) => grpc::judge(response).await,
                        Err(error) if error.is_connect() => {
                            Err(not_listening(address, root_cause(&error)))
                        }
                        Err(error) => {
                            Err(format!("its gRPC health check failed: {}", root_cause(&error)))
                        }
                    }
                }
                Method::Command { command } => match Handle::in_folder(dir) {
                    Some(container) => docker::exec::run_check(&container, command)
                        .await
                        .map_err(|error| format!("{error:#}")),
                    None => process::run_check(command, replica, dir, self.keepers).await,
                },
            }
        };
        let check = async {
            check.await?;
            further_ports_accept(replica, dir).await
        };
        let timeout = replica.check.timeout;
        (tokio::time::timeout(timeout.duration(), check).await)
            .unwrap_or_else(|_| Err(format!("no answer within {timeout}")))
    }
}

async fn further_ports_accept(replica: &WantedReplica, dir: &Path) -> Result<(), String> {
    for port in replica.further_ports.iter().filter(|it| it.purpose == PortPurpose::RequiredTcp) {
        let inside = RunningContainer::in_folder(dir).and_then(|it| it.address);
        let address = inside.map_or(port.listen, |ip| SocketAddr::new(ip, port.number));
        TcpStream::connect(address).await.map_err(|error| {
            format!("cannot connect to its port {}, at {address}: {error}; one that may stay closed needs `optional = true`", port.number)
        })?;
    }
    Ok(())
}

async fn get(
    request: reqwest::RequestBuilder,
    address: SocketAddr,
    path: &RequestPath,
    expected: StatusRange,
) -> Result<(), String> {
    match in_flight::send(request).await {
        Ok(mut response) => {
            // Hanging up on an answer that is being written fills some programs' logs with errors.
            let mut left = MAX_BODY_BYTES;
            while left > 0
                && let Ok(Ok(Some(chunk))) =
                    tokio::time::timeout(BODY_PATIENCE, response.chunk()).await
            {
                left = left.saturating_sub(chunk.len().max(1024));
            }
            let status = response.status();
            expected
                .contains(status.as_u16())
                .then_some(())
                .ok_or(format!("GET {path} answered {status}, not {expected}"))
        }
        Err(error) if error.is_connect() => Err(not_listening(address, root_cause(&error))),
        Err(error) => Err(format!("GET {path} failed: {}", root_cause(&error))),
    }
}

fn not_listening(address: SocketAddr, why: impl std::fmt::Display) -> String {
    format!("cannot connect to its HOST and PORT, {address}: {why}")
}
