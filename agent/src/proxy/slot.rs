//! An edge always has a proxy. Another node has one only while its replicas call other services.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Addr};
use shared::wire::proxy::ProxyReport;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::OnceCell;

use super::binary::Haproxy;
use super::{Proxy, Retire};
use crate::keeper::{self, Kept};
use crate::layout::master_dir;
use crate::reports::Reporter;
use crate::settings::Settings;
use crate::wanted::WantedReceiver;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ProxySlot(Arc<OnceCell<Addr<Proxy>>>);

impl ProxySlot {
    pub async fn of_edge(
        dir: PathBuf,
        settings: &Settings,
        stray: Option<Kept>,
        reporter: Reporter,
    ) -> anyhow::Result<Self> {
        let proxy = Proxy::adopt(dir, settings, stray, reporter).await?.start();
        Ok(Self(Arc::new(proxy.into())))
    }

    pub fn on_demand(
        dir: PathBuf,
        settings: &Settings,
        reporter: Reporter,
        mut wanted: WantedReceiver,
    ) -> Self {
        let slot = Self(Arc::default());
        let (own, settings) = (slot.clone(), settings.clone());
        actix::spawn(async move {
            loop {
                let set = wanted.borrow_and_update().clone();
                let is_wanted = set.as_ref().is_some_and(|set| set.local_proxy);
                // The folder may hold one that the last agent started.
                if own.0.get().is_none() && (is_wanted || dir.exists()) {
                    // Without HAProxy this is tried every second, and a scan would read all of /proc.
                    let has_haproxy = Haproxy::find(settings.haproxy.as_deref()).is_some();
                    let strays = has_haproxy.then(|| keeper::strays(&[&dir]).unwrap_or_default());
                    let stray = strays.and_then(|mut all| all.remove(&master_dir(&dir)));
                    match Proxy::adopt(dir.clone(), &settings, stray, reporter.clone()).await {
                        Ok(proxy) => drop(own.0.set(proxy.start())),
                        Err(error) if is_wanted => {
                            let problem = Some(format!("{error:#}"));
                            reporter.set_proxy(ProxyReport { problem, ..Default::default() });
                            tokio::time::sleep(RETRY_PAUSE).await;
                            continue;
                        }
                        Err(_) => {}
                    }
                }
                if let (Some(set), Some(proxy)) = (set.filter(|_| !is_wanted), own.0.get()) {
                    let _ = proxy.send(Retire(set.fence)).await;
                }
                if wanted.changed().await.is_err() {
                    return;
                }
            }
        });
        slot
    }

    pub fn get(&self) -> Result<&Addr<Proxy>, Problem> {
        self.0.get().ok_or_else(|| Problem::new(ProblemCode::NotFound, "this node runs no proxy"))
    }
}
