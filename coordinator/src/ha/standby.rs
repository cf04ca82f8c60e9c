//! What a coordinator that does not lead does with its callers.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use actix_web::HttpRequest;
use shared::wire::{Problem, ProblemCode};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use transport::http::handlers::Api;
use transport::http::server;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::pki::tls::{self, Strangers};
use transport::routes::coordinator::Who;
use transport::systemd;

use super::election::Obstacle;

const MAX_CONNECTIONS: usize = 4096;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// A leader's Fleet actor pings the watchdog. Without one, this does.
pub async fn idle(until: impl Future<Output = ()>) {
    let ping = async {
        while let Some(interval) = systemd::watchdog_interval() {
            systemd::alive();
            sleep(interval).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        () = until => {}
        () = ping => {}
    }
}

/// Passes each connection on as it is. TLS runs from the caller to the leader, which so checks the
/// caller's own credential. All are cut at the end, so that none stays stuck on an old leader.
pub async fn relay(
    listener: &std::net::TcpListener,
    leader: SocketAddr,
    until: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let listener = listener.try_clone()?;
    listener.set_nonblocking(true)?;
    let (listener, mut connections) = (TcpListener::from_std(listener)?, JoinSet::new());
    let accept = async {
        loop {
            tokio::select! {
                caller = listener.accept(), if connections.len() < MAX_CONNECTIONS => match caller {
                    Ok((caller, _)) => drop(connections.spawn(pass_on(caller, leader))),
                    Err(_) => sleep(PAUSE_AFTER_FAILURE).await,
                },
                Some(_) = connections.join_next() => {}
            }
        }
    };
    tokio::select! {
        () = idle(until) => Ok(()),
        never = accept => never,
    }
}

async fn pass_on(mut caller: TcpStream, leader: SocketAddr) -> std::io::Result<()> {
    let mut leader = timeout(CONNECT_TIMEOUT, TcpStream::connect(leader)).await??;
    caller.set_nodelay(true)?;
    leader.set_nodelay(true)?;
    let ((mut from_caller, mut to_caller), (mut from_leader, mut to_leader)) =
        (caller.split(), leader.split());
    let upstream = async {
        let _ = tokio::io::copy(&mut from_caller, &mut to_leader).await;
        let _ = tokio::io::AsyncWriteExt::shutdown(&mut to_leader).await;
        std::future::pending().await
    };
    // The leader closes what is idle, so its end is the end of both.
    tokio::select! {
        copied = tokio::io::copy(&mut from_leader, &mut to_caller) => copied.map(drop),
        never = upstream => never,
    }
}

/// Answers every request with the cause. All callers count as strangers, so their rate is raised.
pub async fn refuse(
    listener: &std::net::TcpListener,
    credential: &LiveCredential,
    request_rate: NonZeroU32,
    cause: Obstacle,
    until: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let no_routes = || Api::<Who> { title: "", routes: Vec::new() };
    let listener = listener.try_clone()?;
    let rate = request_rate.saturating_mul(transport::http::limits::STRANGERS_DIVISOR);
    let tls = tls::server_config(credential, Strangers::Heard)?;
    let server = server::serve(listener, tls, no_routes, explain, cause, rate)?;
    let server = server::Running::start(server);
    idle(until).await;
    server.stop_accepting().await;
    Ok(())
}

fn explain(request: &HttpRequest, _: Who, cause: &Obstacle) -> Result<(), Problem> {
    let cause = match request.conn_data::<Identity>() {
        Some(_) => cause.to_string(),
        None => cause_for_strangers(cause),
    };
    Err(Problem::new(ProblemCode::Unavailable, format_args!("no coordinator leads: {cause}")))
}

/// A token cannot be checked without the store, so only a certificate earns addresses and paths.
fn cause_for_strangers(cause: &Obstacle) -> String {
    match cause {
        Obstacle::Etcd(error) => error.summary(),
        Obstacle::NameTaken(..) | Obstacle::Unfit(_) => "see the coordinator's log".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::{Obstacle, cause_for_strangers};
    use crate::etcd::Error;

    #[test]
    fn a_caller_without_a_certificate_learns_no_address_or_path() {
        let silent = Obstacle::Etcd(Error::Unanswered("10.0.0.7:2379: refused".into()));
        assert_eq!(cause_for_strangers(&silent), "etcd does not serve");

        let unfit = Obstacle::Unfit("etcd-1 cannot read /var/lib/tidewall/ca.key".into());
        assert_eq!(cause_for_strangers(&unfit), "see the coordinator's log");
    }
}
