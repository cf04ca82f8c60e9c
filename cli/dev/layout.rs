//! Which daemons a `dev` fleet has, where each listens, and the settings that follow.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::time::SystemTime;

use agent::proxy::Haproxy;
use anyhow::{Context, bail, ensure};
use coordinator::CLIENT_FILE;
use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::units::Timestamp;
use shared::wire::node::NodeRole;
use toml::{Table, Value};
use transport::client::address_list::Addresses;

use super::flags::DevFlags;
use super::ports::{Block, PortLock};
use crate::dev_dir::{LAYOUT_FILE, is_fleet_dir};

pub const COORDINATOR: &str = "coordinator";
pub const WORKER_GROUP: &str = "dev";
const NO_BLOCK: &str = "no block of ports is free; too many `dev` fleets are running";

#[derive(Serialize, Deserialize)]
pub struct DevNode {
    pub name: String,
    pub role: NodeRole,
    block: Block,
    pub launched_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct Layout {
    first_proxy_port: u16,
    coordinator: Block,
    /// The coordinators after the first, in a fleet that has been given `--etcd`.
    further_coordinators: Option<Vec<Block>>,
    pub nodes: Vec<DevNode>,
    /// How many workers have been terminated. Their names are not used again.
    terminated_count: usize,
    /// What `--nodes` last asked for.
    asked_node_count: Option<usize>,
}

fn loopback(port: u16) -> SocketAddr {
    SocketAddr::from((Ipv4Addr::LOCALHOST, port))
}

fn table<const N: usize>(entries: [(&str, Value); N]) -> Table {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

impl Layout {
    /// The stored layout, grown to what the flags ask for, or a new one.
    pub fn plan(dir: &Path, flags: &DevFlags) -> anyhow::Result<Self> {
        ensure!(dir.to_str().is_some(), "the path of {} is not UTF-8", dir.display());
        if let Some(pid) = disk::lock_holder(dir) {
            bail!("the fleet in {} is already running, under process {pid}", dir.display());
        }
        let stored: Option<Self> = disk::load(&dir.join(LAYOUT_FILE))?;
        let (nodes, proxies) = if stored.is_some() { (None, None) } else { (Some(3), Some(1)) };
        let fresh = || Self {
            first_proxy_port: 8080,
            coordinator: Block::random(),
            further_coordinators: None,
            nodes: Vec::new(),
            terminated_count: 0,
            asked_node_count: None,
        };
        let mut layout = stored.unwrap_or_else(fresh);
        layout.first_proxy_port = flags.port.unwrap_or(layout.first_proxy_port);
        layout.grow_coordinators(dir, flags)?;
        let wanted = [
            (NodeRole::Worker, flags.nodes.or(nodes)),
            (NodeRole::Edge, flags.proxies.or(proxies)),
        ];
        for (role, count) in wanted {
            let present = layout.nodes.iter().filter(|node| node.role == role).count();
            let count = count.map_or(present, usize::from);
            // Once the coordinator has resized the group, the same command must still resume the fleet.
            if role == NodeRole::Worker
                && (layout.asked_node_count == Some(count)
                    || (flags.nodes.is_none() && nodes.is_none()))
            {
                continue;
            }
            let flag = if role == NodeRole::Worker { "--nodes" } else { "--proxies" };
            ensure!(
                count >= present,
                "{flag} {count} is fewer than the {present} that the fleet in \
                 {} has; use another --dir",
                dir.display()
            );
            for _ in present..count {
                layout.add(role, Block::random());
            }
            if role == NodeRole::Worker {
                layout.asked_node_count = Some(count);
            }
        }
        Ok(layout)
    }

    fn grow_coordinators(&mut self, dir: &Path, flags: &DevFlags) -> anyhow::Result<()> {
        let present = self.coordinator_blocks().count();
        let count = flags.coordinators.map_or(present, usize::from);
        ensure!(
            count >= present,
            "--coordinators {count} is fewer than the {present} that the fleet in {} has; use \
             another --dir",
            dir.display()
        );
        if count > 1 || !flags.etcd.endpoints.is_empty() {
            self.further_coordinators.get_or_insert_default().resize_with(count - 1, Block::random);
        }
        Ok(())
    }

    fn coordinator_blocks(&self) -> impl Iterator<Item = &Block> {
        [&self.coordinator].into_iter().chain(self.further_coordinators.iter().flatten())
    }

    pub fn coordinator_names(&self) -> Vec<String> {
        match &self.further_coordinators {
            None => vec![COORDINATOR.into()],
            Some(more) => (1..=more.len() + 1).map(|it| format!("{COORDINATOR}-{it}")).collect(),
        }
    }

    fn add(&mut self, role: NodeRole, block: Block) -> &DevNode {
        let present = self.nodes.iter().filter(|node| node.role == role).count();
        let name = match role {
            NodeRole::Worker => format!("node-{}", present + self.terminated_count + 1),
            NodeRole::Edge => format!("edge-{}", present + 1),
        };
        self.nodes.push(DevNode { name, role, block, launched_at: SystemTime::now().into() });
        &self.nodes[self.nodes.len() - 1]
    }

    pub fn workers(&self) -> impl Iterator<Item = &DevNode> {
        self.nodes.iter().filter(|node| node.role == NodeRole::Worker)
    }

    /// Returns its name, and the claim on its ports.
    pub fn add_worker(&mut self) -> anyhow::Result<(String, PortLock)> {
        let proxies: Vec<_> = self.edges().map(|(_, address)| address.port()).collect();
        let claim = Block::random()
            .successors()
            .find_map(|block| block.claim(&proxies))
            .context(NO_BLOCK)?;
        Ok((self.add(NodeRole::Worker, claim.block).name.clone(), claim))
    }

    /// Returns its block of ports.
    pub fn remove_worker(&mut self, name: &str) -> Option<Block> {
        let at = self.nodes.iter().position(|node| node.name == name)?;
        self.terminated_count += 1;
        Some(self.nodes.remove(at).block)
    }

    pub fn save(&self, dir: &Path) -> anyhow::Result<()> {
        // The folder holds private keys, and is often inside a checkout.
        if !is_fleet_dir(dir) && std::fs::read_dir(dir)?.count() <= 1 {
            disk::replace(&dir.join(".gitignore"), b"*\n", Survives::Crash)?;
        }
        disk::save(&dir.join(LAYOUT_FILE), self, Survives::PowerLoss)
    }

    pub fn edges(&self) -> impl Iterator<Item = (&DevNode, SocketAddr)> {
        let edges = self.nodes.iter().filter(|node| node.role == NodeRole::Edge);
        edges.zip((self.first_proxy_port..=u16::MAX).map(loopback))
    }

    pub fn check_proxy_ports(&self, dir: &Path) -> anyhow::Result<()> {
        for (edge, address) in
            self.edges().filter(|(edge, _)| !agent::proxy_is_running(&dir.join(&edge.name)))
        {
            let context = || {
                format!(
                    "{} cannot listen on port {} (choose another with --port)",
                    edge.name,
                    address.port()
                )
            };
            TcpListener::bind(address).with_context(context)?;
        }
        Ok(())
    }

    /// Each daemon keeps its block of ports if that is still free.
    pub fn claim_ports(&mut self) -> anyhow::Result<Vec<PortLock>> {
        let proxies: Vec<_> = self.edges().map(|(_, address)| address.port()).collect();
        let mut blocks: Vec<_> = self
            .nodes
            .iter_mut()
            .map(|node| &mut node.block)
            .chain([&mut self.coordinator])
            .chain(self.further_coordinators.iter_mut().flatten())
            .collect();
        let kept: Vec<_> = blocks.iter().map(|block| block.claim(&proxies)).collect();
        let known: Vec<Block> = blocks.iter().map(|block| **block).collect();
        let claim = |(block, kept): (&mut &mut Block, Option<PortLock>)| {
            let mut others = block.successors().filter(|other| !known.contains(other));
            let claim = kept.or_else(|| others.find_map(|other| other.claim(&proxies)));
            let claim = claim.context(NO_BLOCK)?;
            **block = claim.block;
            Ok(claim)
        };
        blocks.iter_mut().zip(kept).map(claim).collect()
    }

    pub fn write_client_settings(&self, dir: &Path) -> anyhow::Result<()> {
        let addresses = self.coordinator_blocks().map(|block| loopback(block.daemon_port()));
        let addresses = Addresses::any_of(addresses).context("there is no coordinator")?;
        let first = dir.join(&self.coordinator_names()[0]);
        let settings = coordinator::client_settings(addresses, &first);
        disk::replace(&dir.join(CLIENT_FILE), settings.as_bytes(), Survives::Crash)
    }

    pub fn coordinator_settings(&self, dir: &Path, index: usize) -> Table {
        let name = &self.coordinator_names()[index];
        let block = self.coordinator_blocks().nth(index).expect("each name has a block");
        let provider =
            table([("provider", "local".into()), ("dir", dir.to_string_lossy().as_ref().into())]);
        let mut settings = common_settings(dir, name, *block);
        settings.insert("name".into(), name.as_str().into());
        settings.insert("groups".into(), table([(WORKER_GROUP, provider.into())]).into());
        settings
    }

    pub fn agent_settings(
        &self,
        dir: &Path,
        node: &DevNode,
        token: &str,
        haproxy: Option<&Haproxy>,
    ) -> Table {
        let mut settings = common_settings(dir, &node.name, node.block);
        settings.extend(table([
            ("name", node.name.as_str().into()),
            ("coordinator", loopback(self.coordinator.daemon_port()).to_string().into()),
            ("token", token.into()),
            ("replica_ports", node.block.replica_ports().into()),
            ("cpu", "4".into()),
            ("memory", "4GiB".into()),
            ("reboot", "restart-processes".into()),
            (
                "reboot_required_file",
                dir.join(&node.name).join("reboot-required").to_string_lossy().as_ref().into(),
            ),
            ("shares_host", true.into()),
        ]));
        if let Some(((_, http), haproxy)) =
            self.edges().find(|(edge, _)| edge.name == node.name).zip(haproxy)
        {
            settings.extend(table([
                ("http", http.to_string().into()),
                ("loopback_offset", i64::from(http.port() - self.first_proxy_port).into()),
                ("haproxy", haproxy.path().to_string_lossy().as_ref().into()),
            ]));
        }
        settings
    }
}

fn common_settings(dir: &Path, name: &str, block: Block) -> Table {
    table([
        ("state_dir", dir.join(name).to_string_lossy().as_ref().into()),
        ("address", Ipv4Addr::LOCALHOST.to_string().into()),
        ("port", i64::from(block.daemon_port()).into()),
    ])
}
