//! Where a container is plugged into its bridge. The firewall knows it by that.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use files::disk::{self, Survives};
use nix::net::if_::if_indextoname;
use nix::sys::statfs::{SYSFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};

use super::Docker;
use super::container::{Handle, RunningContainer};

pub(super) const ATTACHMENT_FILE: &str = "container-attachment.json";

/// Interfaces go by their index, which the kernel does not give out again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// The host's end of its link.
    pub port: u32,
    pub mac: Mac,
    pub ipv4: Ipv4Addr,
    /// Without the link-local one.
    pub ipv6: Vec<Ipv6Addr>,
    pub bridge: u32,
    pub bridge_mac: Mac,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mac(pub [u8; 6]);

impl std::fmt::Display for Mac {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.map(|it| format!("{it:02x}")).join(":"))
    }
}

/// A file of sysfs. A container could have mounted another in its place.
fn read(path: &Path) -> anyhow::Result<String> {
    let read = || {
        ensure!(statfs(path)?.filesystem_type() == SYSFS_MAGIC, "it is not the kernel's");
        Ok(fs::read_to_string(path)?.trim().to_owned())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn mac_of(interface: &Path) -> anyhow::Result<Mac> {
    let text = read(&interface.join("address"))?;
    let bytes: Option<Vec<_>> = text.split(':').map(|it| u8::from_str_radix(it, 16).ok()).collect();
    bytes.and_then(|it| it.try_into().ok()).map(Mac).context("its link is not Ethernet")
}

/// From the text of `/proc/PID/net/if_inet6`.
fn global_ipv6(table: &str) -> Vec<Ipv6Addr> {
    let address = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [address, .., "eth0"] => u128::from_str_radix(address, 16).ok().map(Ipv6Addr::from),
        _ => None,
    };
    table.lines().filter_map(address).filter(|it| !it.is_unicast_link_local()).collect()
}

impl Attachment {
    fn of_process(pid: u64, address: IpAddr) -> anyhow::Result<Self> {
        let IpAddr::V4(ipv4) = address else { bail!("it has no address in IPv4") };
        let process = Path::new("/proc").join(pid.to_string());
        let inner = process.join("root/sys/class/net/eth0");
        let port = read(&inner.join("iflink"))?.parse()?;
        let name = if_indextoname(port).context("its link does not end on this host")?;
        let bridge = Path::new("/sys/class/net").join(name.to_str()?).join("brport/bridge");
        // A kernel without IPv6 lacks the file.
        let ipv6 = fs::read_to_string(process.join("net/if_inet6")).unwrap_or_default();
        Ok(Self {
            port,
            mac: mac_of(&inner)?,
            ipv4,
            ipv6: global_ipv6(&ipv6),
            bridge: read(&bridge.join("ifindex"))?.parse()?,
            bridge_mac: mac_of(&bridge)?,
        })
    }

    /// That of the replica's holder, which has just started. It is kept for the next agent.
    pub async fn of_holder(dir: &Path) -> anyhow::Result<Option<Self>> {
        let Some(holder) = Handle::in_folder(dir).and_then(|it| it.holder()) else {
            return Ok(None);
        };
        let found = Docker::new(&holder.socket)?.inspect("containers", &holder.name).await?;
        let found = found.context("its holder is gone")?;
        let address = found["NetworkSettings"]["Networks"]["bridge"]["IPAddress"].as_str();
        let address =
            address.and_then(|it| it.parse().ok()).context("its holder has no address")?;
        let pid = found["State"]["Pid"].as_u64().context("its holder has no process")?;
        let attachment = Self::of_process(pid, address)?;
        disk::save(&dir.join(ATTACHMENT_FILE), &attachment, Survives::Crash)?;
        Ok(Some(attachment))
    }

    /// That of a container that runs. `None` on the host's network.
    pub fn in_folder(dir: &Path) -> anyhow::Result<Option<Self>> {
        if let Ok(Some(kept)) = disk::load(&dir.join(ATTACHMENT_FILE)) {
            return Ok(Some(kept));
        }
        // It has started before the fleet had isolation.
        let running = RunningContainer::in_folder(dir).context("its container has yet to start")?;
        running.address.map(|address| Self::of_process(running.pid.into(), address)).transpose()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        [self.ipv4.into()].into_iter().chain(self.ipv6.iter().map(|it| IpAddr::from(*it)))
    }
}
