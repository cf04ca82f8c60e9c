//! The Proxy actor: it gives the driver one job at a time, and wakes it when it asks.

mod applied;
mod apply;
mod binary;
mod binds;
mod certificates;
pub(crate) mod counters;
mod driver;
#[cfg(test)]
mod garbled_replies;
mod health_state;
mod instance;
mod master;
mod master_process;
mod old_workers;
mod queues;
mod renders;
mod server_settings;
mod session;
mod slot;
mod streams;
mod survey;
mod tallies;
mod traffic;
mod tunables;
mod upkeep;
mod worker;
mod worker_record;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
pub use binary::Haproxy;
use driver::Driver;
pub use renders::{RenderManifest, Renders};
pub(crate) use session::Sockets;
use shared::haproxy::render::Render;
use shared::wire::Problem;
use shared::wire::proxy::{ApplyRequest, Outcome};
pub(crate) use slot::ProxySlot;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
pub use worker_record::WorkerRecord;

use crate::keeper::Kept;
use crate::reports::Reporter;
use crate::settings::Settings;

pub struct Proxy {
    /// Jobs queue for it, in order. The actor's own `wait` would not do: actix can deliver a
    /// timer's message after a handler has asked to wait, and before the wait begins.
    driver: Rc<Mutex<Driver>>,
    reporter: Reporter,
    alarm: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Takes over a running HAProxy by reading it, or starts one from the stored render.
    pub(crate) async fn adopt(
        dir: PathBuf,
        settings: &Settings,
        stray: Option<Kept>,
        reporter: Reporter,
    ) -> anyhow::Result<Self> {
        let mut driver = Driver::open(dir, settings, stray).await?;
        driver.upkeep().await;
        reporter.set_proxy(driver.report());
        Ok(Self { driver: Rc::new(Mutex::new(driver)), reporter, alarm: None })
    }

    /// After each job, the report is published and the next wake-up is set.
    fn with_driver<T: 'static>(
        &self,
        job: impl AsyncFnOnce(&mut Driver) -> T + 'static,
    ) -> ResponseActFuture<Self, T> {
        let (driver, reporter) = (self.driver.clone(), self.reporter.clone());
        let job = async move {
            let mut driver = driver.lock().await;
            let answer = job(&mut driver).await;
            reporter.set_proxy(driver.report());
            (answer, driver.pause(), driver.master().cloned())
        };
        Box::pin(job.into_actor(self).map(|(answer, pause, master), proxy, ctx| {
            let address = ctx.address();
            let alarm = actix::spawn(async move {
                match master {
                    Some(master) => tokio::select! {
                        () = crate::timer::sleep(pause) => {}
                        () = master.ended() => {}
                    },
                    None => tokio::time::sleep(pause).await,
                }
                address.do_send(WakeUp);
            });
            if let Some(earlier) = proxy.alarm.replace(alarm) {
                earlier.abort();
            }
            answer
        }))
    }
}

impl Actor for Proxy {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.notify(WakeUp);
    }
}

#[derive(Message)]
#[rtype("()")]
struct WakeUp;

impl Handler<WakeUp> for Proxy {
    type Result = ResponseActFuture<Self, ()>;

    fn handle(&mut self, _: WakeUp, _: &mut Context<Self>) -> Self::Result {
        self.with_driver(async |driver| driver.upkeep().await)
    }
}

#[derive(Message)]
#[rtype("Result<Outcome, Problem>")]
pub struct Apply(pub ApplyRequest);

impl Handler<Apply> for Proxy {
    type Result = ResponseActFuture<Self, Result<Outcome, Problem>>;

    fn handle(&mut self, Apply(request): Apply, _: &mut Context<Self>) -> Self::Result {
        self.with_driver(async |driver| driver.apply(request).await)
    }
}

#[derive(Message)]
#[rtype("Option<Arc<Render>>")]
pub struct GetRender;

impl Handler<GetRender> for Proxy {
    type Result = ResponseActFuture<Self, Option<Arc<Render>>>;

    fn handle(&mut self, _: GetRender, _: &mut Context<Self>) -> Self::Result {
        self.with_driver(async |driver| driver.render().cloned())
    }
}

/// Stops HAProxy, unless it has taken a later order than this.
#[derive(Message)]
#[rtype("()")]
struct Retire(shared::wire::Fence);

impl Handler<Retire> for Proxy {
    type Result = ResponseActFuture<Self, ()>;

    fn handle(&mut self, Retire(fence): Retire, _: &mut Context<Self>) -> Self::Result {
        self.with_driver(async move |driver| driver.retire(fence).await)
    }
}
