//! An edge always has a proxy. Another node has one only while its replicas call other services.

use std::path::PathBuf;
use std::sync::Arc;

use actix::{Actor, Addr};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::OnceCell;

use super::{Proxy, Retire};
use crate::reports::Reporter;
use crate::settings::Settings;
use crate::wanted::WantedReceiver;

#[derive(Clone)]
pub struct ProxySlot(Arc<OnceCell<Addr<Proxy>>>);

impl ProxySlot {
    pub async fn open(
        dir: PathBuf,
        settings: &Settings,
        is_edge: bool,
        reporter: Reporter,
        mut wanted: WantedReceiver,
    ) -> anyhow::Result<Self> {
        let slot = Self(Arc::default());
        if is_edge {
            let _ = slot.0.set(Proxy::adopt(dir, settings, reporter).await?.start());
            return Ok(slot);
        }
        let (own, settings) = (slot.clone(), settings.clone());
        actix::spawn(async move {
            loop {
                let set = wanted.borrow_and_update().clone();
                let is_wanted = set.as_ref().is_some_and(|set| set.local_proxy);
                // The folder may hold one that the last agent started.
                if own.0.get().is_none() && (is_wanted || dir.exists()) {
                    match Proxy::adopt(dir.clone(), &settings, reporter.clone()).await {
                        Ok(proxy) => drop(own.0.set(proxy.start())),
                        Err(error) if is_wanted => {
                            let problem = Some(format!("{error:#}"));
                            reporter.set_proxy(shared::wire::proxy::ProxyReport {
                                problem,
                                ..Default::default()
                            });
                            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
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
        Ok(slot)
    }

    pub fn get(&self) -> Result<&Addr<Proxy>, Problem> {
        self.0.get().ok_or_else(|| Problem::new(ProblemCode::NotFound, "this node runs no proxy"))
    }
}
