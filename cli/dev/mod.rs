//! `tidewall dev`: the real daemons, as separate processes on loopback.

mod coordinators;
mod daemon;
mod flags;
mod hosts;
mod layout;
mod ports;
mod wait;

use std::path::Path;
use std::time::Duration;
use transport::routes::coordinator::NameFleet;

use agent::proxy::Haproxy;
use coordinator::CLIENT_FILE;
use daemon::Daemons;
use files::disk::Lock;
pub use flags::DevFlags;
use hosts::{Hosts, join_token};
use layout::Layout;
use serde_json::json;
use shared::api::coordinators::EtcdAccess;
use shared::api::plan::Intent;
use shared::api::status::{NodeState, ReplicaState, Status};
use shared::base::text::{counted, joined};
use shared::fleet_file::FleetFile;
use shared::wire::node::NodeRole;
use wait::{JOIN_DEADLINE, await_status};

use crate::change::{self, ChangeFlags, ChangeRequest};
use crate::connection::Connection;
use crate::dev_dir;
use crate::failure::Failure;
use crate::input::{self, Bundle};
use crate::output::Output;

/// How long a resumed fleet gets to come back in full, before `dev` goes on without all of it.
const RESUME_PATIENCE: Duration = Duration::from_secs(15);

pub async fn run(flags: DevFlags, output: Output) -> Result<(), Failure> {
    let terminated = transport::http::server::termination().map_err(anyhow::Error::from)?;
    let hung_up = hang_up()?;
    // All that can be refused is, before anything is created.
    let file =
        flags.file.as_ref().map(|file| input::load_to_run_here(file, &flags.vars)).transpose()?;
    let dir = std::path::absolute(&flags.dir).map_err(Failure::bad_input)?;
    let mut layout = Layout::plan(&dir, &flags).map_err(Failure::bad_input)?;
    let haproxies = locate_haproxies(&flags, layout.edges().count()).map_err(Failure::bad_input)?;
    layout.check_proxy_ports(&dir).map_err(Failure::bad_input)?;
    let etcd = coordinators::plan_etcd(&dir, &layout, &flags.etcd).await;
    let etcd = etcd.map_err(Failure::bad_input)?;

    let _lock = Lock::on_state_dir(&dir)?;
    let mut daemons = Daemons::take_over(&dir, &layout).await;
    let claims = layout.claim_ports()?;
    let mut hosts = Hosts { dir: &dir, layout, claims, output };
    hosts.prepare(&mut daemons).await?;
    let serve = async {
        let connection =
            bring_up(&mut daemons, &dir, &hosts.layout, &haproxies, etcd.as_ref(), output).await?;
        let urls = hosts.layout.edges().map(|(_, address)| format!("http://{address}")).collect();
        let deploy = async {
            deploy(&connection, file, output).await?;
            announce(&flags, urls, output);
            std::future::pending().await
        };
        // The file may need more nodes than the fleet starts with.
        tokio::select! {
            failed = deploy => failed,
            never = hosts.follow_orders(&mut daemons, &connection) => never,
        }
    };
    let result = tokio::select! {
        failed = serve => failed,
        () = terminated => Ok(()),
        () = hung_up => Ok(()),
    };
    daemons.stop_everything().await;
    if result.is_ok() {
        output.say("stopped; run the same command again to resume");
    }
    result
}

/// Closing the terminal stops the fleet too, unless `nohup` has asked to ignore that.
fn hang_up() -> anyhow::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let on_terminal = std::io::IsTerminal::is_terminal(&std::io::stdout());
    let mut hang_up = signal(SignalKind::hangup())?;
    Ok(async move { while hang_up.recv().await.is_some() && !on_terminal {} })
}

/// One for each proxy; the last that is given serves for the rest.
fn locate_haproxies(flags: &DevFlags, proxies: usize) -> anyhow::Result<Vec<Haproxy>> {
    let given = |index: usize| flags.haproxy.get(index).or(flags.haproxy.last());
    (0..proxies).map(|index| Haproxy::locate(given(index).map(|path| path.as_path()))).collect()
}

async fn bring_up(
    daemons: &mut Daemons,
    dir: &Path,
    layout: &Layout,
    haproxies: &[Haproxy],
    etcd: Option<&EtcdAccess>,
    output: Output,
) -> Result<Connection, Failure> {
    let (nodes, proxies) = (layout.nodes.len() - haproxies.len(), haproxies.len());
    let noun = if proxies == 1 { "proxy" } else { "proxies" };
    let leaders = match layout.coordinator_names().len() {
        1 => "a coordinator".into(),
        count => counted(count, "coordinator"),
    };
    output.say(format_args!(
        "starting {leaders}, {} and {proxies} {noun} in {}",
        counted(nodes, "node"),
        dir.display()
    ));
    let connection = coordinators::start(daemons, dir, layout, etcd).await?;

    let mut haproxies = haproxies.iter();
    for role in [NodeRole::Worker, NodeRole::Edge] {
        let token = join_token(&connection, role).await?;
        for node in layout.nodes.iter().filter(|node| node.role == role) {
            let haproxy = if role == NodeRole::Edge { haproxies.next() } else { None };
            daemons.start(
                "agent",
                &node.name,
                &layout.agent_settings(dir, node, &token, haproxy),
            )?;
        }
    }
    let joined = |status: &Status| {
        let has_joined = |name: &str| {
            status.nodes.iter().any(|node| {
                node.name.as_str() == name
                    && node.state != NodeState::Joining
                    && node.agent_version.is_some()
            })
        };
        let mut nodes = layout.nodes.iter();
        status.hold.is_some()
            || (nodes
                .all(|node| has_joined(&node.name) || agent::was_removed(&dir.join(&node.name)))
                && status.proxies.iter().all(|proxy| proxy.in_sync))
    };
    daemons.unless_one_dies(await_status(&connection, JOIN_DEADLINE, joined)).await?;
    if connection.status().await.is_ok_and(|it| it.fleet_name.is_none() && it.hold.is_none()) {
        let name = "dev".parse().expect("it is a valid name");
        connection.execute(NameFleet::request(&name)).await?;
    }
    daemons.restart_from_now_on(output);
    Ok(connection)
}

async fn deploy(
    connection: &Connection,
    file: Option<(FleetFile, Bundle)>,
    output: Output,
) -> Result<(), Failure> {
    if let Some(cause) = connection.status().await?.hold {
        output.say(format_args!(
            "nothing is applied: the coordinator holds, because {cause}. See `tidewall resume`"
        ));
        return Ok(());
    }
    // A service that is broken must not keep its fleet from starting, or it could never be mended.
    if !connection.status().await?.converged {
        output.say("waiting for its services to come back");
    }
    let _ = await_status(connection, RESUME_PATIENCE, |status| status.converged).await;
    let Some((file, bundle)) = file else { return Ok(()) };
    let names: Vec<_> = file.services.iter().map(|spec| spec.name.clone()).collect();
    let intent = Intent::Apply { file, prune: false, start_empty: false };
    let request = ChangeRequest::Fresh(intent, bundle.into());
    change::run(connection, request, &ChangeFlags { yes: true, ..ChangeFlags::default() }, output)
        .await?;
    let served = |status: &Status| {
        let own = status.services.iter().filter(|service| names.contains(&service.name));
        own.flat_map(|service| &service.replicas)
            .all(|replica| replica.state == ReplicaState::Serving)
    };
    await_status(connection, JOIN_DEADLINE, served).await
}

fn announce(flags: &DevFlags, urls: Vec<String>, output: Output) {
    let settings = flags.dir.join(CLIENT_FILE);
    let hint = if flags.dir == Path::new(dev_dir::DEFAULT) {
        "run `tidewall status` or `tidewall dashboard` in this folder".into()
    } else {
        format!("run `TIDEWALL_CONFIG={} tidewall status`", settings.display())
    };
    let listening = if urls.is_empty() { "no proxy".into() } else { joined(&urls, " ") };
    output.say(format_args!("ready: {listening} ({hint}; Ctrl-C stops the fleet)"));
    output
        .document(&json!({ "event": "ready", "urls": urls, "config": settings.to_string_lossy() }));
}
