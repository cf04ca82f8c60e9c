//! The requests and connections that a worker has, from `show sess`.

use std::net::{IpAddr, SocketAddr};

/// Of a request's analysers, those that a filter leaves on a connection that has been upgraded.
const FILTER_ANALYSERS: u64 = 0x30000;
/// The one that applies a frontend's `http-request` rules.
const HTTP_RULES: u64 = 0x10;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stream {
    /// Where it is in the worker's memory, which is how `shutdown session` names it.
    pub handle: String,
    /// Rises with each listing, so it tells a stream from an earlier one with the same handle.
    pub epoch: u64,
    pub client: Option<SocketAddr>,
    pub frontend: String,
    /// `None` until it has been given one.
    pub backend: Option<String>,
    pub server: Option<String>,
    /// It has yet to pass its frontend's `http-request` rules, of which the queue is one.
    pub is_in_http_rules: bool,
    /// HAProxy only passes its bytes on: it is a TCP connection, or a WebSocket.
    pub is_tunnel: bool,
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

fn stream_in(line: &str) -> Option<Stream> {
    let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name));
    let (frontend, backend, server) = (field("fe=")?, field("be=")?, field("srv=")?);
    let client = field("src=").and_then(|it| {
        let (ip, port) = it.rsplit_once(':')?;
        Some(SocketAddr::new(ip.parse::<IpAddr>().ok()?.to_canonical(), port.parse().ok()?))
    });
    let analysers = field("rq[").and_then(|it| hex(it.split_once("an=")?.1.split_once('h')?.0));
    let server = Some(server).filter(|it| *it != "<none>");
    Some(Stream {
        handle: line.split_once(':').filter(|(handle, _)| hex(handle).is_some())?.0.into(),
        epoch: field("epoch=").and_then(hex).unwrap_or(0),
        client,
        frontend: frontend.into(),
        backend: Some(backend).filter(|it| *it != "<NONE>" && *it != frontend).map(Into::into),
        is_in_http_rules: analysers.is_some_and(|it| it & HTTP_RULES != 0),
        is_tunnel: server.is_some() && analysers.is_some_and(|it| it & !FILTER_ANALYSERS == 0),
        server: server.map(Into::into),
    })
}

/// `None` unless it lists the stream that asked.
pub fn parse(listing: &str) -> Option<Vec<Stream>> {
    let (own, others): (Vec<_>, _) =
        listing.lines().filter_map(stream_in).partition(|it| it.frontend == "GLOBAL");
    (!own.is_empty()).then_some(others)
}
