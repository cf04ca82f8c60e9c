//! Waits for what a replica needs, and starts its keeper.

use std::io;
use std::net::SocketAddr;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use files::disk;
use shared::wire::node::NodeReport;
use shared::wire::replica::{Cause, Restart, WantedReplica, WantedSet};

use super::history::{self, History};
use crate::keeper::{Ending, Kept};
use crate::node::firewall::Caller;
use crate::runtime::docker::attachment::Attachment;
use crate::runtime::{self, Runtime};
use crate::wanted::WantedReceiver;

/// For a service that is down, it is not worth waiting longer.
const FIRST_CHECK_WAIT: Duration = Duration::from_secs(1);

fn cannot_start(error: anyhow::Error) -> Ending {
    Ending::Failed(Cause::CannotStart { message: format!("{error:#}") })
}

pub async fn launch(
    replica: Arc<WantedReplica>,
    dir: &Path,
    runtime: Runtime,
    mut wanted: WantedReceiver,
    admit: impl AsyncFnOnce(Caller) -> anyhow::Result<()>,
) -> Result<Kept, Ending> {
    // The last agent may have started a keeper in the instant before it died.
    if let Some(kept) = runtime::find(dir).await {
        return Ok(kept);
    }
    // Its history is kept there, even if it gets no further.
    disk::create_private_dir(dir).map_err(cannot_start)?;
    let lacks_it = |set: &Option<Arc<WantedSet>>| {
        set.iter().flat_map(|set| &set.replicas).all(|other| other.id != replica.id)
    };
    let image = tokio::select! {
        biased;
        image = await_needs(&replica, &runtime) => image.map_err(cannot_start)?,
        _ = wanted.wait_for(lacks_it) => return Err(Ending::Stopped),
    };
    let is_isolated =
        wanted.borrow().iter().flat_map(|it| &it.firewall).any(|it| it.isolation.is_some());
    let launch = runtime.prepare(&replica, image, is_isolated, dir).await.map_err(cannot_start)?;

    if replica.restart == Restart::Never {
        let spent = History { spent: true, ..History::default() };
        history::save(dir, &spent).map_err(cannot_start)?;
    }

    // A stranger on the port would pass the replica's check and get its traffic.
    let is_taken = |at: &SocketAddr| {
        TcpListener::bind(at).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    if let Some(port) = replica.tcp_addresses().find(is_taken).map(|it| it.port()) {
        // The coordinator answers `PortTaken` with another port, which this one cannot have.
        let is_fixed = replica.is_on_host_network()
            && replica.container.as_ref().is_some_and(|it| it.port.is_some());
        let cause = match is_fixed {
            true => Cause::CannotStart { message: format!("port {port} is in use on the host") },
            false => Cause::PortTaken { port },
        };
        return runtime::find(dir).await.ok_or(Ending::Failed(cause));
    }
    runtime.holders.start(replica.id).await.map_err(cannot_start)?;
    let isolate = async {
        let caller = match &launch.account {
            Some(account) => Some(Caller::User(account.uid())),
            None if is_isolated => Attachment::of_holder(dir).await?.map(Caller::Container),
            None => None,
        };
        match caller {
            Some(caller) => admit(caller).await,
            None => Ok(()),
        }
    };
    isolate.await.context("the firewall cannot isolate it").map_err(cannot_start)?;
    match runtime::start(&replica, dir, &launch).await.map_err(cannot_start)? {
        Some(kept) => Ok(kept),
        None => Err(runtime::collect(dir).await),
    }
}

/// Its local proxy, and its image, whose id it returns. Either can take long.
async fn await_needs(replica: &WantedReplica, runtime: &Runtime) -> anyhow::Result<Option<String>> {
    if !replica.calls.is_empty() {
        let listens = |report: &NodeReport| {
            report.proxy.as_ref().is_some_and(|proxy| {
                proxy.acknowledged.is_some()
                    && replica.calls.iter().all(|at| proxy.listeners.contains(at))
            })
        };
        let routes = |report: &NodeReport| {
            report.proxy.as_ref().is_some_and(|proxy| proxy.unrouted.is_empty())
        };
        let mut reports = runtime.reporter.watch();
        reports.wait_for(listens).await?;
        let _ = tokio::time::timeout(FIRST_CHECK_WAIT, reports.wait_for(routes)).await;
    }
    runtime.ensure_image(replica).await
}
