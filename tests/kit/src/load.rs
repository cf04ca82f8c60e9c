//! Keep-alive clients that never retry, and count what happens to each request.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::http::Connection;
use crate::wait::until;

/// A client stops by itself at either bound.
const MOST_TIME: Duration = Duration::from_secs(600);
const MOST_REQUESTS: usize = 500_000;
/// Leaves the two cores of a small machine some time for the fleet.
const PAUSE: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub sent: u64,
    pub slow: u64,
    pub failures: Vec<String>,
    /// Answers by their first word, which is the version.
    pub versions: BTreeMap<String, u64>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    tally: Mutex<Tally>,
}

pub struct Load {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<()>>,
}

impl Load {
    /// For each proxy: two clients of quick GETs, one of quick POSTs, and two of POSTs to `slow`.
    pub fn mixed(proxies: &[SocketAddr], host: &str, slow: &str) -> Self {
        Self::of(
            proxies,
            host,
            &[("GET", "/"), ("GET", "/"), ("POST", "/"), ("POST", slow), ("POST", slow)],
        )
    }

    /// A full handshake for each request, so that every certificate in turn is seen and verified.
    pub fn over_tls(proxies: &[SocketAddr], host: &str, ca: &Arc<crate::tls::TestCa>) -> Self {
        let shared = Arc::new(Shared::default());
        let start = |&proxy: &SocketAddr| {
            let (shared, tls) = (shared.clone(), Some(ca.clone()));
            let client = Client {
                proxy,
                method: "GET",
                host: host.into(),
                path: "/".into(),
                connection: None,
                tls,
            };
            thread::spawn(move || client.run(&shared))
        };
        Self { clients: proxies.iter().map(start).collect(), shared }
    }

    /// One client for each proxy and each method and path. Returns once they are all connected.
    pub fn of(proxies: &[SocketAddr], host: &str, requests: &[(&'static str, &str)]) -> Self {
        let (shared, mut clients) = (Arc::new(Shared::default()), Vec::new());
        for (&proxy, &(method, path)) in
            proxies.iter().flat_map(|p| requests.iter().map(move |r| (p, r)))
        {
            let connection = Connection::open(proxy).expect("the proxy listens");
            let client = Client {
                proxy,
                method,
                host: host.into(),
                path: path.into(),
                connection: Some(connection),
                tls: None,
            };
            let shared = shared.clone();
            clients.push(thread::spawn(move || client.run(&shared)));
        }
        Self { shared, clients }
    }

    pub fn so_far(&self) -> Tally {
        self.shared.tally.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn await_more(&self, count: u64) {
        let goal = self.so_far().sent + count;
        until("more requests are answered", || self.so_far().sent >= goal);
    }

    /// Lets the requests in flight end.
    pub fn finish(mut self) -> Tally {
        self.shared.stop.store(true, Ordering::Relaxed);
        for client in self.clients.drain(..) {
            client.join().unwrap();
        }
        self.so_far()
    }

    #[track_caller]
    pub fn finish_without_failures(self) -> Tally {
        self.await_more(20);
        let tally = self.finish();
        let first = &tally.failures[..tally.failures.len().min(10)];
        assert!(
            first.is_empty(),
            "{} of {} requests failed: {first:#?}",
            tally.failures.len(),
            tally.sent
        );
        tally
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}

struct Client {
    proxy: SocketAddr,
    method: &'static str,
    host: String,
    path: String,
    connection: Option<Connection>,
    tls: Option<Arc<crate::tls::TestCa>>,
}

impl Client {
    fn run(mut self, shared: &Shared) {
        let began = Instant::now();
        for _ in 0..MOST_REQUESTS {
            if shared.stop.load(Ordering::Relaxed) || began.elapsed() > MOST_TIME {
                return;
            }
            let outcome = self.request();
            let mut tally = shared.tally.lock().unwrap();
            tally.sent += 1;
            tally.slow += u64::from(self.path.starts_with("/slow"));
            match outcome {
                Ok(version) => *tally.versions.entry(version).or_default() += 1,
                Err(why) => {
                    let (method, path, proxy, at) =
                        (self.method, &self.path, self.proxy, began.elapsed());
                    tally
                        .failures
                        .push(format!("{method} {path} through {proxy} at {at:.2?}: {why}"));
                }
            }
            drop(tally);
            thread::sleep(PAUSE);
        }
    }

    /// A new connection is made only after a failure, or after the proxy has said `close`.
    fn request(&mut self) -> std::io::Result<String> {
        if let Some(ca) = &self.tls {
            thread::sleep(10 * PAUSE);
            let response =
                ca.connect(self.proxy, &self.host)?.0.request("GET", &self.host, "/", "")?;
            return version_in(&response);
        }
        let mut connection =
            self.connection.take().map_or_else(|| Connection::open(self.proxy), Ok)?;
        let body = if self.method == "POST" { "order=1" } else { "" };
        let response = connection.request(self.method, &self.host, &self.path, body)?;
        let version = version_in(&response)?;
        self.connection =
            Some(connection).filter(|_| response.header("connection") != Some("close"));
        Ok(version)
    }
}

fn version_in(response: &crate::http::Response) -> std::io::Result<String> {
    match response.status {
        200 => Ok(response.word(0).to_owned()),
        status => Err(std::io::Error::other(format!("status {status}"))),
    }
}
