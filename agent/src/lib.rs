//! The agent: it runs one node's replicas and its HAProxy, as it is told. It never plans.

mod api;
pub mod keeper;
mod membership;
pub mod proxy;
mod replicas;
mod reports;
mod settings;

use std::path::Path;

use actix::Actor;
use anyhow::Context;
use membership::Membership;
pub use replicas::supervisor;
use reports::Reporter;
pub use settings::Settings;
use shared::wire::node::NodeRole;
use transport::blobs::Blobs;
use transport::disk::Lock;
use transport::tls::{self, Strangers};
use transport::{address, server};

const REPLICAS_DIR: &str = "replicas";
const PROXY_DIR: &str = "proxy";

/// Runs until SIGTERM or SIGINT, which leave the replicas and HAProxy running.
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let terminated = server::termination()?;
    tokio::select! {
        ended = serve(settings) => ended,
        () = terminated => {
            tracing::info!("stopping; replicas and the proxy keep running");
            Ok(())
        }
    }
}

async fn serve(settings: Settings) -> anyhow::Result<()> {
    let dir = std::path::absolute(&settings.state_dir).context("bad state_dir")?;
    let _lock = Lock::on_state_dir(&dir)?;
    let known = Membership::load(&dir)?;
    let host = settings.host_facts(known.as_ref().map(|known| known.address))?;
    let listener = address::listen(host.address)?;
    let membership = match known {
        Some(membership) => membership,
        None => Membership::join(&dir, &settings, &host).await?,
    };

    // The first report already tells of everything that outlived the last agent.
    let reporter = Reporter::new();
    let blobs = Blobs::open(dir.join("blobs"))?;
    let replicas = replicas::Replicas::adopt(&dir, blobs.clone(), reporter.clone()).await?;
    let proxy = match membership.roles.contains(&NodeRole::Edge) {
        true => Some(
            proxy::Proxy::adopt(dir.join(PROXY_DIR), &settings, reporter.clone()).await?.start(),
        ),
        false => None,
    };

    let shared =
        api::Shared { reporter, replicas, proxy, blobs, dir: dir.clone(), fleet: membership.fleet };
    let tls = tls::server_config(&membership.credential, Strangers::Refused)?;
    let server =
        server::serve(listener, tls, api::allows, move |routes| api::routes(routes, &shared))?;
    tracing::info!("node {} listening on {}", membership.node, host.address);
    let coordinator =
        settings.coordinator_address().unwrap_or_else(|_| membership.coordinator.clone());
    actix::spawn(membership.greet(coordinator, host));
    Ok(server.await?)
}

/// Whether the node's HAProxy is running, with or without its agent.
pub fn proxy_is_running(state_dir: &Path) -> bool {
    transport::disk::lock_holder(&state_dir.join(PROXY_DIR).join(proxy::KEEPER_DIR)).is_some()
}

/// Stops HAProxy and every replica of a node whose agent is not running, and waits until they are gone.
pub async fn stop_workloads(state_dir: &Path) {
    let replicas = std::fs::read_dir(state_dir.join(REPLICAS_DIR)).into_iter().flatten().flatten();
    let dirs = replicas
        .map(|entry| entry.path())
        .chain([state_dir.join(PROXY_DIR).join(proxy::KEEPER_DIR)]);
    futures_util::future::join_all(dirs.map(async |dir| {
        if let Some(kept) = keeper::Kept::find(&dir).await {
            kept.terminate();
            kept.ended().await;
        }
        keeper::collect(&dir).await;
    }))
    .await;
}
