//! The agent: it runs one node's replicas and its HAProxy, as it is told. It never plans.

mod accounts;
mod api;
mod cgroups;
pub mod docker;
pub mod exec;
mod firewall;
mod gauges;
mod host;
pub mod keeper;
mod logs;
mod manual;
mod member;
mod membership;
mod metrics;
mod orders;
mod provisions;
pub mod proxy;
mod renewal;
mod replicas;
mod reports;
mod routes;
mod settings;
mod timer;
pub mod transfer;
mod trust;
mod volumes;

use std::path::Path;

use anyhow::Context;
use files::blobs::Blobs;
use files::disk::Lock;
pub use firewall::remove as remove_firewall;
pub use host::{Obeyed, last_reboot};
pub use logs::reader::Reader as LogReader;
pub use member::{Member, erase, unenforced_limits};
pub use membership::Membership;
pub use replicas::supervisor;
use reports::Reporter;
pub use settings::Settings;
use shared::wire::node::NodeRole;
use transport::http::{address, server};
use transport::pki::tls::{self, Strangers};

const REPLICAS_DIR: &str = "replicas";
const PROXY_DIR: &str = "proxy";

/// Why an agent has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// SIGTERM or SIGINT. The replicas and HAProxy are to run on.
    Stopped,
    /// The caller must end the runtime, so that nothing is restarted, and then [`stop_workloads`].
    StopWorkloads,
}

/// The OpenAPI document of its routes.
pub fn openapi() -> serde_json::Value {
    routes::api().openapi()
}

pub async fn run(settings: Settings) -> anyhow::Result<Exit> {
    let terminated = server::termination()?;
    tokio::select! {
            ended = serve(settings) => ended,
            () = terminated => {
                tracing::info!("stopping; replicas and the proxy keep running");
    Ok(Exit::Stopped)
            }
        }
}

async fn serve(settings: Settings) -> anyhow::Result<Exit> {
    let dir = std::path::absolute(&settings.state_dir).context("bad state_dir")?;
    let _lock = Lock::on_state_dir(&dir)?;
    let mut known = Membership::load(&dir)?;
    // Its replicas and volumes must not pass to a node that knows nothing of them.
    anyhow::ensure!(
        known.is_some() || !runs_replicas(&dir) && !proxy_is_running(&dir),
        "{} is missing, though a node has run here. Put it back, or run `tidewall leave` and join anew",
        dir.join(membership::MEMBERSHIP_FILE).display()
    );
    let host = settings.host_facts(known.as_ref().map(|known| known.address))?;
    if let Some(known) = &mut known {
        if known.removed {
            stop_workloads(&dir).await;
            anyhow::bail!(
                "this node was removed from its fleet. To join as a new one, \
                 give it an empty state folder instead of {}",
                dir.display()
            );
        }
        known.confirm_address(&dir, &settings, &host).await?;
    }
    let listener = address::listen(host.address).map_err(|error| match &known {
        Some(_) if !address::is_own(host.address.ip()) => error.context(format!(
            "{} holds the identity of a node at an address that this host does not have. {}",
            dir.display(),
            membership::ELSEWHERE
        )),
        _ => error,
    })?;
    let membership = match known {
        Some(membership) => membership,
        None => Membership::join(&dir, &settings, &host).await?,
    };

    // The first report already tells of everything that outlived the last agent.
    let reporter = Reporter::new();
    let reboots = host::Reboots::recall(&dir, &settings, reporter.clone())?;
    tokio::spawn(host::Lookout::new(&settings, host.address.ip(), reporter.clone()).keep_watch());
    let (reboot_order, reboot_orders) = tokio::sync::watch::channel(None);
    let blobs = Blobs::open(dir.join("blobs"))?;
    let cgroups = cgroups::Cgroups::detect(settings.cgroup.as_deref());
    let images =
        docker::Images::new(&settings.docker_socket, &dir, blobs.clone(), reporter.clone());
    let (wanted, _) = tokio::sync::watch::channel(None);
    let (next_call, awaited_call) = tokio::sync::watch::channel(tokio::time::Instant::now());
    let facilities = replicas::Facilities {
        next_call: awaited_call.clone(),
        state_dir: dir.clone(),
        blobs: blobs.clone(),
        cgroups,
        keepers: settings.keepers,
        images: images.clone(),
        reporter: reporter.clone(),
        wanted: wanted.clone(),
    };
    let replicas = replicas::Replicas::adopt(facilities, reboot_order).await?;
    tokio::spawn(images.clone().pull_as_wanted(wanted.subscribe()));
    tokio::spawn(images.collect_unused(wanted.subscribe(), settings.keep_images.duration()));
    tokio::spawn(gauges::measure(wanted.subscribe(), dir.join(PROXY_DIR), reporter.clone()));
    let is_edge = membership.roles.contains(&NodeRole::Edge);
    let proxy = proxy::ProxySlot::open(
        dir.join(PROXY_DIR),
        &settings,
        is_edge,
        reporter.clone(),
        wanted.subscribe(),
    )
    .await?;

    let trust = trust::Trust::load(&dir);
    let told = trust.coordinators();
    let shared = api::Shared {
        trust,
        wanted: wanted.subscribe(),
        next_call,
        exec: exec::Sessions::default(),
        manual_mode: manual::ManualMode::recall(&dir, reporter.clone()),
        reporter,
        replicas,
        proxy,
        blobs,
        dir: dir.clone(),
        fleet: membership.fleet,
    };
    let tls = tls::server_config(&membership.credential, Strangers::Refused)?;
    let server =
        server::serve(listener, tls, routes::api, routes::admit, shared, settings.request_rate)?;
    tracing::info!("node {} listening on {}", membership.node, host.address);
    transport::systemd::ready();
    let removal = tokio::select! {
        ended = server => return Ok(ended.map(|()| Exit::Stopped)?),
        () = reboots.obey(reboot_orders) => {
            tracing::warn!("stopping, with its replicas and its proxy, in place of a reboot");
            return Ok(Exit::StopWorkloads);
        }
        removal = membership.until_removed(&dir, &settings, &host, awaited_call) => removal,
        removal = membership.keep_current(&dir, &settings, &host, told) => removal,
    };
    tracing::warn!("{removal}; stopping its replicas and its proxy. Its volumes are kept");
    membership.note_removal(&dir).unwrap_or_else(|error| tracing::error!("{error:#}"));
    Ok(Exit::StopWorkloads)
}

/// Whether the node has learnt that it was removed from its fleet.
pub fn was_removed(state_dir: &Path) -> bool {
    Membership::load(state_dir).is_ok_and(|known| known.is_some_and(|known| known.removed))
}

/// Whether the node's HAProxy is running, with or without its agent.
pub fn proxy_is_running(state_dir: &Path) -> bool {
    files::disk::lock_holder(&state_dir.join(PROXY_DIR).join(proxy::KEEPER_DIR)).is_some()
}

pub fn runs_replicas(state_dir: &Path) -> bool {
    let mut replicas =
        std::fs::read_dir(state_dir.join(REPLICAS_DIR)).into_iter().flatten().flatten();
    replicas.any(|entry| files::disk::lock_holder(&entry.path()).is_some())
}

/// Stops HAProxy and every replica of a node whose agent is not running, and waits until they are gone.
pub async fn stop_workloads(state_dir: &Path) {
    let replicas = std::fs::read_dir(state_dir.join(REPLICAS_DIR)).into_iter().flatten().flatten();
    let dirs = replicas
        .map(|entry| entry.path())
        .chain([state_dir.join(PROXY_DIR).join(proxy::KEEPER_DIR)]);
    let strays = [REPLICAS_DIR, PROXY_DIR]
        .into_iter()
        .flat_map(|it| keeper::strays(&state_dir.join(it)))
        .flatten();
    let strays: std::collections::BTreeMap<_, _> = strays.collect();
    futures_util::future::join_all(dirs.map(async |dir| {
        if let Some(kept) = keeper::Kept::find(&dir).await.or(strays.get(&dir).cloned()) {
            kept.terminate();
            kept.ended().await;
        }
        keeper::collect(&dir).await;
    }))
    .await;
}
