//! The mesh's network interface: the kernel's WireGuard, or else a TUN device with `wireguard-go` behind it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use files::disk::{self, Survives};
use serde::Deserialize;
use shared::base::units::{Period, Timestamp};
use shared::wire::mesh::{INTERFACE, Implementation, MeshNetwork, WantedMesh};

use super::rules;
use crate::keeper::{self, Keepers, Kept, Launch, Unit};
use crate::program::{self, output_of};

/// With WireGuard's 80 bytes it fits every path that is met in practice, PPPoE and clouds' own tunnels too.
pub const MTU: u16 = 1280;
const USERSPACE: &str = "wireguard-go";
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// Says that the interface is this node's. Another agent on the host must leave it alone.
const OWNED_FILE: &str = "owned.json";

#[derive(Deserialize)]
struct Link {
    mtu: u16,
    flags: Vec<String>,
    linkinfo: LinkInfo,
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct LinkInfo {
    info_kind: String,
}

#[derive(Deserialize)]
struct Address {
    local: std::net::IpAddr,
}

#[derive(Deserialize)]
struct Route {
    dst: String,
    dev: Option<String>,
}

async fn ip(line: &str) -> anyhow::Result<String> {
    output_of("ip", &line.split(' ').collect::<Vec<_>>(), "").await
}

async fn link() -> anyhow::Result<Option<Link>> {
    if nix::net::if_::if_nametoindex(INTERFACE).is_err() {
        return Ok(None);
    }
    let text = ip(&format!("-json -details address show dev {INTERFACE}")).await?;
    Ok(serde_json::from_str::<Vec<Link>>(&text).context("cannot read what ip says")?.pop())
}

/// The mesh would take those addresses from the host, and might cut it off.
async fn check_free(network: MeshNetwork) -> anyhow::Result<()> {
    let text = ip(&format!("-json -4 route show table all root {network}")).await?;
    let routes: Vec<Route> = serde_json::from_str(&text).context("cannot read what ip says")?;
    match routes.iter().find(|it| it.dev.as_deref() != Some(INTERFACE)) {
        Some(Route { dst, .. }) => {
            bail!("the host has a route to {dst}, which is within the mesh's {network}")
        }
        None => Ok(()),
    }
}

/// `guard` is called before the interface gets its address, and at every look after that.
pub async fn bring_up(
    dir: &Path,
    WantedMesh { network, address, .. }: &WantedMesh,
    keepers: Keepers,
    guard: impl AsyncFnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<Implementation> {
    let link = match link().await? {
        Some(link) => link,
        None => create(*network).await?,
    };
    if !dir.join(OWNED_FILE).exists() {
        let is_own = |it: &Address| it.local.is_ipv6() || it.local == *address;
        ensure!(
            link.addr_info.iter().all(is_own),
            "the interface {INTERFACE} belongs to another node; delete it if that is gone"
        );
        disk::save(&dir.join(OWNED_FILE), &true, Survives::PowerLoss)?;
    }
    guard().await?;
    if link.addr_info.iter().all(|it| it.local != *address) {
        ip(&format!("-4 address flush dev {INTERFACE}")).await?;
        ip(&format!("address add {address}/{} dev {INTERFACE}", network.prefix())).await?;
    }
    let is_kernel = link.linkinfo.info_kind == "wireguard";
    let starts = !is_kernel && !keeper::runs_in(dir);
    if starts {
        start_userspace(dir, keepers).await?;
    }
    // wireguard-go sets an MTU of its own when it starts.
    if starts || link.mtu != MTU || !link.flags.iter().any(|it| it == "UP") {
        ip(&format!("link set dev {INTERFACE} mtu {MTU} up")).await?;
    }
    Ok(if is_kernel { Implementation::Kernel } else { Implementation::WireguardGo })
}

async fn create(network: MeshNetwork) -> anyhow::Result<Link> {
    check_free(network).await?;
    if ip(&format!("link add dev {INTERFACE} type wireguard")).await.is_err() {
        ensure!(
            program::is_installed(USERSPACE),
            "the kernel has no WireGuard, and {USERSPACE} is not installed"
        );
        // It stays when wireguard-go ends, so replicas keep their address and nothing takes another route.
        let made = ip(&format!("tuntap add dev {INTERFACE} mode tun")).await;
        made.context("the kernel has neither WireGuard nor TUN")?;
    }
    link().await?.context("the interface has gone again")
}

async fn start_userspace(dir: &Path, keepers: Keepers) -> anyhow::Result<()> {
    keeper::collect(dir).await;
    let launch = Launch {
        command: [USERSPACE, "--foreground", INTERFACE].map(String::from).into(),
        env: Default::default(),
        folder: dir.to_owned(),
        stop_grace: Period::seconds(1),
        stop_signal: None,
        confinement: Default::default(),
        account: None,
        unit: keepers.unit(Unit::Mesh),
        hidden: Vec::new(),
        volumes: Vec::new(),
        runs_once: false,
    };
    let (began, since) = (Instant::now(), Timestamp::from(std::time::SystemTime::now()));
    keeper::start(dir, &launch).await?;
    while keeper::runs_in(dir) && began.elapsed() < START_TIMEOUT {
        if output_of("wg", &["show", INTERFACE, "listen-port"], "").await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let output = keeper::log::last_output(dir, since);
    bail!("{USERSPACE} does not start: {}", output.last().map_or("it says nothing", String::as_str))
}

/// Resolves when a `wireguard-go` that runs now has ended.
pub async fn ended(dir: &Path) {
    match Kept::find(dir).await {
        Some(kept) => kept.ended().await,
        None => std::future::pending().await,
    }
}

/// Takes this node's interface and rules off the host, if it has any. Its key stays.
pub async fn remove(dir: &Path) {
    if !dir.join(OWNED_FILE).exists() {
        return;
    }
    if let Some(kept) = Kept::find(dir).await {
        kept.terminate();
        kept.ended().await;
    }
    keeper::collect(dir).await;
    // Either may be gone already.
    let _ = ip(&format!("link delete dev {INTERFACE}")).await;
    let _ = rules::load(rules::DELETE).await;
    let _ = std::fs::remove_file(dir.join(OWNED_FILE));
}
