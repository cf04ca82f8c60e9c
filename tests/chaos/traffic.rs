//! Clients that never retry. Each request has a number, which the replica that takes it writes down.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{Scope, ScopedJoinHandle, sleep};
use std::time::{Duration, Instant};

use kit::http::Connection;

use crate::http2::Http2;
use crate::site::{EDGES, PROXY_PORT, Site};

pub const PROXY: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), PROXY_PORT);
pub const RECEIPTS_FILE: &str = "receipts";
const WEB: &str = "web.test";
const PAUSE: Duration = Duration::from_millis(40);
/// Longer than most changes, and well within the default `timeouts.keep_alive`.
const LONGEST_IDLENESS: Duration = Duration::from_secs(10);
const WEBSOCKET_MESSAGE_COUNT: usize = 25;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Get,
    Post,
    /// It is in flight for most of the time, so every stop meets one.
    SlowPost,
    /// `web` passes it on to `api`, through its node's local proxy.
    Call,
    /// A POST on a connection that has been idle for seconds, and so through reloads.
    AfterIdling,
    /// To an only replica that stops before it starts again.
    Queued,
    /// To a second port of `api`, which has a route and a process of its own.
    FurtherPort,
    Http2,
    /// A whole conversation, of about a second.
    WebSocket,
}

impl Kind {
    const ALL: [Self; 9] = {
        use Kind::*;
        [Get, Post, SlowPost, Call, AfterIdling, Queued, FurtherPort, Http2, WebSocket]
    };

    pub fn leaves_a_receipt(self) -> bool {
        self != Self::WebSocket
    }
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
            for kind in Kind::ALL {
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
    let (mut requests, mut client) = (Vec::new(), Client::default());
    let is_stopped = || shared.stop.load(Ordering::Relaxed);
    while !is_stopped() {
        let (number, began) = (shared.count.fetch_add(1, Ordering::Relaxed), Instant::now());
        let failure = client.send(kind, number).err().map(|why| why.to_string());
        if let Some(why) = &failure {
            println!("{} request {number} ({kind:?}) failed: {why}", crate::report::time_of_day());
        }
        let ended = Instant::now();
        requests.push(Request { number, kind, time: began..ended, failure });
        let pause = match kind {
            Kind::AfterIdling => LONGEST_IDLENESS / (1 + requests.len() as u32 % 3),
            _ => PAUSE,
        };
        while ended.elapsed() < pause && !is_stopped() {
            sleep(PAUSE);
        }
    }
    requests
}

#[derive(Default)]
struct Client {
    http1: Option<Connection>,
    http2: Option<Http2>,
}

impl Client {
    fn send(&mut self, kind: Kind, number: u64) -> io::Result<()> {
        let (kept, path) = (&mut self.http1, format!("/receipt?{number}"));
        match kind {
            Kind::Get => request(kept, "GET", WEB, &path),
            Kind::Post | Kind::AfterIdling => request(kept, "POST", WEB, &path),
            Kind::SlowPost => request(kept, "POST", WEB, &format!("{path},400")),
            Kind::Call => request(kept, "POST", WEB, &format!("/call?API{path},50")),
            Kind::Queued => request(kept, "POST", "solo.test", &format!("{path},50")),
            Kind::FurtherPort => request(kept, "POST", "admin.test", &format!("{path},50")),
            Kind::Http2 => self.http2.get_or_insert_with(|| Http2::start(PROXY, WEB)).post(&path),
            Kind::WebSocket => converse(number),
        }
    }
}

/// The workload sends back whatever follows the handshake.
fn converse(number: u64) -> io::Result<()> {
    let headers = "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n\
                   sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n";
    let mut connection = Connection::open(PROXY)?;
    connection.send("GET", WEB, "/", headers, "")?;
    let status = connection.receive()?.status;
    if status != 101 {
        return Err(io::Error::other(format!("status {status}")));
    }
    for _ in 0..WEBSOCKET_MESSAGE_COUNT {
        sleep(PAUSE);
        let mut echo = [0; 8];
        connection.0.get_mut().write_all(&number.to_be_bytes())?;
        connection.0.read_exact(&mut echo)?;
        assert_eq!(u64::from_be_bytes(echo), number);
    }
    Ok(())
}

/// A new connection is made only after a failure, or after the proxy has said `close`.
fn request(kept: &mut Option<Connection>, method: &str, host: &str, path: &str) -> io::Result<()> {
    let body = if method == "POST" { "order=1" } else { "" };
    let mut connection = kept.take().map_or_else(|| Connection::open(PROXY), Ok)?;
    let response = connection.request(method, host, path, body)?;
    if response.status != 200 {
        let why = response.body.lines().next().unwrap_or_default();
        return Err(io::Error::other(format!("status {}: {why}", response.status)));
    }
    *kept = Some(connection).filter(|_| response.header("connection") != Some("close"));
    Ok(())
}
