//! A client of etcd's v3 API, through the JSON gateway that every member serves.

pub mod access;
mod error;
mod messages;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
pub use error::Error;
use error::explained;
pub use messages::{
    KeyPage, KeyValue, LeaseId, Range, Revision, Txn, TxnOp, TxnOutcome, Unchanged,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use shared::api::coordinators::EtcdAccess;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use transport::client::address_list::Addresses;
use transport::client::{in_flight, root_cause};

/// For a small call to one member. It leaves time to try the others within a lease.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Its calls must run on its own thread, by [`Etcd::spawn`] or [`Etcd::wait`]. No plan, commit or
/// upload can then keep a lease from being renewed.
#[derive(Clone)]
pub struct Etcd {
    http: reqwest::Client,
    endpoints: Addresses,
    prefix: Arc<str>,
    runtime: Handle,
    _keeps_thread: Arc<oneshot::Sender<()>>,
}

impl Etcd {
    /// It calls nothing yet.
    pub fn new(access: &EtcdAccess) -> anyhow::Result<Self> {
        let (http, endpoints) = access::client(access)?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (keep, dropped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = std::thread::Builder::new().name("etcd".into());
        thread.spawn(move || runtime.block_on(dropped)).context("cannot start a thread")?;
        let prefix = access.prefix.as_str().into();
        Ok(Self { http, endpoints, prefix, runtime: handle, _keeps_thread: Arc::new(keep) })
    }

    /// Keys are given, and come back, without it.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn spawn<F>(&self, work: impl FnOnce(Self) -> F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.runtime.spawn(work(self.clone()))
    }

    /// Blocks this thread, even if that runs a runtime of its own.
    pub fn wait<F>(&self, work: impl FnOnce(Self) -> F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (work, (done, result)) = (work(self.clone()), std::sync::mpsc::channel());
        self.runtime.spawn(async move { done.send(work.await).is_ok() });
        result.recv().expect("the thread lives as long as a handle does")
    }

    async fn post(&self, url: String, body: Bytes, timeout: Duration) -> Result<Bytes, Error> {
        // Without the header, a member that is cut off waits for a leader instead of saying so.
        let request = self.http.post(url).header("grpc-metadata-hasleader", "true");
        let unanswered = |error| Error::Unanswered(explained(root_cause(&error)));
        let response =
            in_flight::send(request.body(body).timeout(timeout)).await.map_err(unanswered)?;
        let status = response.status();
        let answer = response.bytes().await.map_err(unanswered)?;
        if status.is_success() {
            return Ok(answer);
        }
        Err(Error::of_answer(status, &answer))
    }

    /// One attempt, at the member that answered last.
    async fn call_once<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Bytes,
        timeout: Duration,
    ) -> Result<T, Error> {
        let endpoint = self.endpoints.preferred();
        let answer = self.post(format!("{endpoint}/v3/{path}"), body, timeout).await;
        let unreadable = |why| Error::Unanswered(format!("its answer is not etcd's: {why}"));
        match answer.and_then(|answer| serde_json::from_slice(&answer).map_err(unreadable)) {
            Err(Error::Unanswered(why)) => {
                self.endpoints.pass_over(endpoint);
                Err(Error::Unanswered(format!("{endpoint}: {why}")))
            }
            answer => answer,
        }
    }

    /// Tries each member until one answers, so the request must be safe to repeat.
    async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Value,
        timeout: Duration,
    ) -> Result<T, Error> {
        let (body, mut failures) = (Bytes::from(body.to_string()), Vec::new());
        for _ in self.endpoints.all() {
            match self.call_once(path, body.clone(), timeout).await {
                Err(Error::Unanswered(why)) => failures.push(why),
                answer => return answer,
            }
        }
        failures.sort();
        failures.dedup();
        Err(Error::Unanswered(failures.join("; ")))
    }

    pub async fn range(&self, range: &Range, timeout: Duration) -> Result<KeyPage, Error> {
        let page: KeyPage = self.call("kv/range", range.to_json(&self.prefix), timeout).await?;
        Ok(page.without(&self.prefix))
    }

    /// One attempt, since only the caller knows what a repeat would mean.
    pub async fn txn(&self, txn: &Txn, timeout: Duration) -> Result<TxnOutcome, Error> {
        self.call_once("kv/txn", txn.to_json(&self.prefix).to_string().into(), timeout).await
    }

    /// Forgets the history before the revision, of every key of the cluster.
    pub async fn compact(&self, revision: Revision) -> Result<(), Error> {
        let body = json!({ "revision": revision }).to_string().into();
        self.call_once("kv/compaction", body, CALL_TIMEOUT).await.map(|IgnoredAny| ())
    }

    /// etcd may grant a longer life than was asked for.
    pub async fn grant(&self, life: Duration) -> Result<(LeaseId, Duration), Error> {
        let asked = json!({ "TTL": life.as_secs() });
        let granted: messages::Granted = self.call("lease/grant", asked, CALL_TIMEOUT).await?;
        Ok((granted.id, granted.life()))
    }

    /// Returns how long the lease now lasts, which is zero if it is gone.
    pub async fn renew(&self, lease: LeaseId) -> Result<Duration, Error> {
        let body = json!({ "ID": lease });
        let renewed: messages::LeaseRenewal =
            self.call("lease/keepalive", body, CALL_TIMEOUT).await?;
        Ok(renewed.result.life())
    }

    /// Also deletes its keys. One that is gone already counts as revoked.
    pub async fn revoke(&self, lease: LeaseId) -> Result<(), Error> {
        match self.call("lease/revoke", json!({ "ID": lease }), CALL_TIMEOUT).await {
            Err(Error::Refused(why)) if why.contains("lease not found") => Ok(()),
            answer => answer.map(|IgnoredAny| ()),
        }
    }
}
