//! Starts the agent's parts, and ends when it is stopped, removed, or told to restart.

use std::net::TcpListener;
use std::path::Path;

use anyhow::Context;
use files::blobs::Blobs;
use files::disk::Lock;
use shared::base::ids::RebootId;
use shared::wire::node::{HostFacts, NodeRole};
use tokio::sync::watch;
use tokio::time::Instant;
use transport::http::{address, server};
use transport::pki::tls::{self, Strangers};

use crate::api::{self, ApiState};
use crate::keeper::cgroups::Cgroups;
use crate::mesh::Mesh;
use crate::node::host_monitor::HostMonitor;
use crate::node::manual::ManualMode;
use crate::node::membership::{MEMBERSHIP_FILE, Membership};
use crate::node::mesh_offers::Offers;
use crate::node::reboot::Reboots;
use crate::node::trust::Trust;
use crate::node::workloads::{proxy_is_running, runs_replicas, stop_workloads};
use crate::node::{gauges, greeting, joining, renewal};
use crate::proxy::ProxySlot;
use crate::replicas::Replicas;
use crate::reports::Reporter;
use crate::runtime::Runtime;
use crate::runtime::docker::Holders;
use crate::runtime::docker::Images;
use crate::runtime::exec_sessions::ExecSessions;
use crate::settings::Settings;
use crate::storage::artifacts::Artifacts;
use crate::transfer::standby::Standbys;
use crate::wanted::{WantedSender, stored_wanted_set};
use crate::{keeper, layout, transfer};

/// Why an agent has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// SIGTERM or SIGINT. The replicas and HAProxy are to run on.
    Stopped,
    /// The caller must end the runtime, so that nothing is restarted, and then [`stop_workloads`].
    StopWorkloads,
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
    let (membership, host, listener) = identify(&dir, &settings).await?;

    // The first report already tells of everything that outlived the last agent.
    let reporter = Reporter::new();
    let installation = files::installer::installation(&dir);
    reporter.edit_host(|host| host.installation = Some(installation));
    let reboots = Reboots::load(&dir, &settings, reporter.clone())?;
    tokio::spawn(HostMonitor::new(&settings, host.address.ip(), reporter.clone()).run());
    let (reboot_order, reboot_orders) = watch::channel(None);
    let offers = Offers { membership: &membership, settings: &settings, state_dir: &dir };
    let mut mesh = Mesh::new(&dir, host.address, settings.keepers, reporter.clone());
    let stored = stored_wanted_set(&dir).ok().flatten();
    mesh.start(stored.as_ref(), if stored.is_none() { offers.first().await } else { None }).await;
    drop(stored);
    let state = start_workloads(&dir, &settings, &membership, reporter, reboot_order).await?;
    let answers = watch::Sender::default();
    tokio::spawn(mesh.run(state.wanted.clone(), answers.subscribe()));
    let offering = offers.keep_making(state.wanted.clone(), state.next_poll.subscribe(), answers);
    let (next_poll, trust) = (state.next_poll.subscribe(), state.trust.clone());

    let tls = tls::server_config(&membership.credential, Strangers::Refused)?;
    let serve_on = |listener| {
        server::serve(
            listener,
            tls.clone(),
            api::table,
            api::admit,
            state.clone(),
            settings.request_rate,
        )
    };
    let server = serve_on(listener)?;
    tracing::info!("node {} listening on {}", membership.node, host.address);
    transport::systemd::ready();
    let removal = tokio::select! {
        ended = server => return Ok(ended.map(|()| Exit::Stopped)?),
        failure = serve_in_mesh(serve_on, host.address.port(), &state.reporter) => return Err(failure),
        never = offering => never,
        () = reboots.obey(reboot_orders) => {
            tracing::warn!("stopping, with its replicas and its proxy, in place of a reboot");
            return Ok(Exit::StopWorkloads);
        }
        removal = greeting::until_removed(&membership, &dir, &settings, &host, next_poll) => removal,
        removal = renewal::keep_current(&membership, &dir, &settings, &host, &trust) => removal,
    };
    tracing::warn!("{removal}; stopping its replicas and its proxy. Its volumes are kept");
    membership.note_removal(&dir).unwrap_or_else(|error| tracing::error!("{error:#}"));
    Ok(Exit::StopWorkloads)
}

/// Other nodes fetch copies of volumes there, and the coordinator calls a node behind NAT.
async fn serve_in_mesh(
    serve_on: impl Fn(TcpListener) -> std::io::Result<actix_web::dev::Server>,
    port: u16,
    reporter: &Reporter,
) -> anyhow::Error {
    let (mut reports, mut present) = (reporter.watch(), None::<(_, server::Running)>);
    loop {
        let own = reports.borrow_and_update().host.mesh.as_ref().map(|it| it.address);
        if let Some(own) = own.filter(|own| present.as_ref().is_none_or(|(old, _)| old != own)) {
            match address::listen((own, port).into()).and_then(|it| Ok(serve_on(it)?)) {
                Ok(server) => {
                    if let Some((_, old)) = present.replace((own, server::Running::start(server))) {
                        old.stop_accepting().await;
                    }
                }
                Err(error) => return error,
            }
        }
        // The reporter has the sender, so the channel cannot close.
        let _ = reports.changed().await;
    }
}

/// Confirms the node's identity, or joins to get one. Also returns the socket for its API.
async fn identify(
    dir: &Path,
    settings: &Settings,
) -> anyhow::Result<(Membership, HostFacts, TcpListener)> {
    let mut known = Membership::load(dir)?;
    // Its replicas and volumes must not pass to a node that knows nothing of them.
    anyhow::ensure!(
        known.is_some() || !runs_replicas(dir) && !proxy_is_running(dir),
        "{} is missing, though a node has run here. Put it back, or run `tidewall leave` and join anew",
        dir.join(MEMBERSHIP_FILE).display()
    );
    let host = settings.host_facts(known.as_ref().map(|known| known.address))?;
    if let Some(known) = &mut known {
        if known.removed {
            stop_workloads(dir).await;
            anyhow::bail!(
                "this node was removed from its fleet. To join as a new one, \
                 give it an empty state folder instead of {}",
                dir.display()
            );
        }
        greeting::confirm_address(known, dir, settings, &host).await?;
    }
    let listener = address::listen(host.address).map_err(|error| match &known {
        Some(_) if !address::is_own(host.address.ip()) => error.context(format!(
            "{} holds the identity of a node at an address that this host does not have. {}",
            dir.display(),
            greeting::ELSEWHERE
        )),
        _ => error,
    })?;
    let membership = match known {
        Some(membership) => membership,
        None => joining::join(dir, settings, &host).await?,
    };
    Ok((membership, host, listener))
}

/// Adopts the replicas and the proxy, and starts all that follows the wanted set.
async fn start_workloads(
    dir: &Path,
    settings: &Settings,
    membership: &Membership,
    reporter: Reporter,
    reboot_order: watch::Sender<Option<RebootId>>,
) -> anyhow::Result<ApiState> {
    let blobs = Blobs::open(dir.join("blobs"))?;
    let images = Images::new(&settings.docker_socket, dir, blobs.clone(), reporter.clone());
    let (wanted, next_poll) = (WantedSender::new(None), watch::Sender::new(Instant::now()));
    let holders = Holders::new(dir, wanted.subscribe(), reporter.clone());
    tokio::spawn(holders.clone().follow());
    let runtime = Runtime {
        holders,
        state_dir: dir.to_owned(),
        artifacts: Artifacts::new(blobs.clone()),
        cgroups: Cgroups::detect(settings.cgroup.as_deref()),
        keepers: settings.keepers,
        images: images.clone(),
        reporter: reporter.clone(),
    };
    let (proxy_dir, is_edge) = (layout::proxy_dir(dir), membership.roles.contains(&NodeRole::Edge));

    // A node that is no edge looks for its proxy's keeper when it opens that, which may be much later.
    let parents: [&Path; 2] = [&layout::replicas_dir(dir), &proxy_dir];
    let mut strays = keeper::strays(if is_edge { &parents } else { &parents[..1] })?;
    let stray_master = strays.remove(&layout::master_dir(&proxy_dir));

    let replicas = Replicas::adopt(
        runtime,
        membership.address,
        strays,
        wanted.clone(),
        next_poll.subscribe(),
        reboot_order,
    )
    .await?;
    tokio::spawn(images.clone().pull_as_wanted(wanted.subscribe()));
    tokio::spawn(images.collect_unused(wanted.subscribe(), settings.keep_images.duration()));
    tokio::spawn(gauges::measure(wanted.subscribe(), proxy_dir.clone(), reporter.clone()));
    tokio::spawn(Standbys::load(dir, reporter.clone()).follow(wanted.subscribe()));
    tokio::spawn(transfer::keep_swept(dir.to_owned(), wanted.subscribe()));
    let proxy = if is_edge {
        ProxySlot::of_edge(proxy_dir, settings, stray_master, reporter.clone()).await?
    } else {
        ProxySlot::on_demand(proxy_dir, settings, reporter.clone(), wanted.subscribe())
    };
    Ok(ApiState {
        trust: Trust::load(dir, membership.credential.clone(), reporter.clone()),
        wanted: wanted.subscribe(),
        next_poll,
        exec: ExecSessions::default(),
        manual_mode: ManualMode::load(dir, reporter.clone()),
        reporter,
        replicas,
        proxy,
        blobs,
        dir: dir.to_owned(),
        fleet: membership.fleet,
    })
}
