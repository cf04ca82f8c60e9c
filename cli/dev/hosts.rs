//! The other end of the `local` provider: launches and terminates workers as it orders.

use std::path::Path;
use std::time::Duration;

use files::disk::{self, Survives};
use providers::local::{HOSTS_FILE, Host, ORDERS_FILE, Orders};
use serde_json::json;
use shared::base::units::Period;
use shared::wire::node::{Grant, NodeRole};
use shared::wire::provider::InstanceState;

use super::daemon::Daemons;
use super::layout::{Layout, WORKER_GROUP};
use super::ports::PortLock;
use crate::connection::Connection;
use crate::output::{Output, complain};

const INTERVAL: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub struct Hosts<'a> {
    pub dir: &'a Path,
    pub layout: Layout,
    pub claims: Vec<PortLock>,
    pub output: Output,
}

impl Hosts<'_> {
    fn orders(&self) -> anyhow::Result<Orders> {
        Ok(disk::load(&self.dir.join(ORDERS_FILE))?.unwrap_or_default())
    }

    fn list(&self) -> anyhow::Result<Vec<Host>> {
        self.layout
            .workers()
            .map(|node| Ok(Host { name: node.name.parse()?, launched_at: node.launched_at }))
            .collect()
    }

    fn named_in(&self, orders: &Orders, state: InstanceState) -> anyhow::Result<Vec<String>> {
        Ok(self
            .list()?
            .iter()
            .filter(|host| orders.state_of(host) == state)
            .map(|host| host.name.to_string())
            .collect())
    }

    fn save(&self) -> anyhow::Result<()> {
        self.layout.save(self.dir)?;
        disk::save(&self.dir.join(HOSTS_FILE), &self.list()?, Survives::PowerLoss)
    }

    /// Before the coordinator starts, which is the only time that `dev` may write the orders.
    pub async fn prepare(&mut self, daemons: &mut Daemons) -> anyhow::Result<()> {
        self.terminate(daemons).await?;
        let mut orders = self.orders()?;
        orders.desired =
            orders.desired.max(self.named_in(&orders, InstanceState::Attached)?.len() as u32);
        self.save()?;
        disk::save(&self.dir.join(ORDERS_FILE), &orders, Survives::PowerLoss)
    }

    pub async fn follow_orders(&mut self, daemons: &mut Daemons, connection: &Connection) -> ! {
        loop {
            let followed = async {
                self.terminate(daemons).await?;
                self.launch(daemons, connection).await
            };
            if let Err(error) = followed.await {
                complain(format_args!("warning: cannot resize the fleet: {error:#}"));
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn terminate(&mut self, daemons: &mut Daemons) -> anyhow::Result<()> {
        for name in self.named_in(&self.orders()?, InstanceState::Terminating)? {
            daemons.terminate(&name).await?;
            let block = self.layout.remove_worker(&name);
            self.claims.retain(|claim| Some(claim.block) != block);
            self.save()?;
            self.tell("terminated", &name);
        }
        Ok(())
    }

    async fn launch(
        &mut self,
        daemons: &mut Daemons,
        connection: &Connection,
    ) -> anyhow::Result<()> {
        let orders = self.orders()?;
        if self.named_in(&orders, InstanceState::Attached)?.len() >= orders.desired as usize {
            return Ok(());
        }
        let token = join_token(connection, NodeRole::Worker).await?;
        let (name, claim) = self.layout.add_worker()?;
        self.claims.push(claim);
        self.save()?;
        for node in self.layout.workers().filter(|node| node.name == name) {
            daemons.start(
                "agent",
                &name,
                &self.layout.agent_settings(self.dir, node, &token, None),
            )?;
        }
        self.tell("launched", &name);
        Ok(())
    }

    fn tell(&self, event: &str, name: &str) {
        self.output.say(format_args!("{name} is {event}"));
        self.output.document(&json!({ "event": event, "name": name }));
    }
}

pub async fn join_token(connection: &Connection, role: NodeRole) -> anyhow::Result<String> {
    let group = if role == NodeRole::Worker { WORKER_GROUP } else { "edge" };
    let grant = Grant { roles: vec![role], group: group.parse()?, labels: Default::default() };
    Ok(connection.join_token(grant, Period::seconds(600)).await?.token)
}
