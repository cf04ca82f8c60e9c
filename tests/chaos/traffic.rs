//! Clients that never retry. Each request has a number, which the replica that takes it writes down.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{Scope, ScopedJoinHandle, sleep};
use std::time::{Duration, Instant};

use kit::http::Connection;

use crate::site::{EDGES, PROXY_PORT, Site};

pub const PROXY: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), PROXY_PORT);
pub const RECEIPTS_FILE: &str = "receipts";
const PAUSE: Duration = Duration::from_millis(40);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Get,
    Post,
    /// It is in flight for most of the time, so every stop meets one.
    SlowPost,
    /// `web` passes it on to `api`, through its node's local proxy.
    Call,
}

pub struct Request {
    pub number: u64,
    pub kind: Kind,
    pub time: std::ops::Range<Instant>,
    pub failure: Option<String>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    count: AtomicU64,
}

pub struct Load<'scope> {
    shared: Arc<Shared>,
    clients: Vec<ScopedJoinHandle<'scope, Vec<Request>>>,
}

impl<'scope> Load<'scope> {
    /// One client of each kind, on each edge's host.
    pub fn start(scope: &'scope Scope<'scope, '_>, site: &'scope Site) -> Self {
        let (shared, mut clients) = (Arc::<Shared>::default(), Vec::new());
        for host in EDGES {
            for kind in [Kind::Get, Kind::Post, Kind::SlowPost, Kind::Call] {
                let shared = shared.clone();
                let client = move || site.network.host(host).within(|| run(kind, &shared));
                clients.push(scope.spawn(client));
            }
        }
        Self { shared, clients }
    }

    pub fn finish(mut self) -> Vec<Request> {
        self.shared.stop.store(true, Ordering::Relaxed);
        self.clients.drain(..).flat_map(|client| client.join().unwrap()).collect()
    }
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}

fn run(kind: Kind, shared: &Shared) -> Vec<Request> {
    let (mut requests, mut connection) = (Vec::new(), None);
    while !shared.stop.load(Ordering::Relaxed) {
        let (number, began) = (shared.count.fetch_add(1, Ordering::Relaxed), Instant::now());
        let failure = send(&mut connection, kind, number).err().map(|why| why.to_string());
        if let Some(why) = &failure {
            println!("{} request {number} ({kind:?}) failed: {why}", crate::report::time_of_day());
        }
        requests.push(Request { number, kind, time: began..Instant::now(), failure });
        sleep(PAUSE);
    }
    requests
}

/// A new connection is made only after a failure, or after the proxy has said `close`.
fn send(kept: &mut Option<Connection>, kind: Kind, number: u64) -> std::io::Result<()> {
    let (method, path, body) = match kind {
        Kind::Get => ("GET", format!("/receipt?{number}"), ""),
        Kind::Post => ("POST", format!("/receipt?{number}"), "order=1"),
        Kind::SlowPost => ("POST", format!("/receipt?{number},400"), "order=1"),
        Kind::Call => ("POST", format!("/call?API/receipt?{number},50"), "order=1"),
    };
    let mut connection = kept.take().map_or_else(|| Connection::open(PROXY), Ok)?;
    let response = connection.request(method, "web.test", &path, body)?;
    if response.status != 200 {
        let why = response.body.lines().next().unwrap_or_default();
        return Err(std::io::Error::other(format!("status {}: {why}", response.status)));
    }
    *kept = Some(connection).filter(|_| response.header("connection") != Some("close"));
    Ok(())
}
