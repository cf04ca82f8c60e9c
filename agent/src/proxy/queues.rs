//! The agent's part in a queue: it counts the requests that a stop must wait for, closes the
//! connections that would never end, and drops the requests of clients that have given up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use shared::base::ids::QueueId;
use shared::base::proxy_text::{CURRENT, QUEUE_MAP, Token, map_entries};
use shared::haproxy::names::FrontendKind;
use shared::haproxy::op::HaproxyVersion;
use shared::haproxy::queue::{Watch, WatchKind, backend_of_key};
use shared::haproxy::render::{Mode, Render};
use shared::wire::proxy::Activity;

use super::old_workers::OldWorkers;
use super::session::{Session, Sockets};
use super::streams::{self, Stream};
use super::tallies::Tallies;
use crate::tcp_table::{self, TcpState};

/// A caller's TCP connection that lasts longer is taken to be one of a pool.
const LONGEST_CALL: Duration = Duration::from_secs(1);
/// The same for a public one, once others wait for it.
const LONGEST_PUBLIC_CONNECTION: Duration = Duration::from_secs(5);
const HANG_UP_INTERVAL: Duration = Duration::from_millis(250);
/// From one listing of the old workers. A stream's handle may go to another once it has ended.
const MOST_CLOSED_SINGLY: usize = 100;

/// A line of the script's `show queues`. The counts are the worker's, since its start.
pub struct QueueRow {
    pub key: String,
    pub id: QueueId,
    pub waiting: u32,
    /// Those that came, less those that it has passed on to a newer worker.
    pub kept: u64,
    /// Requests whose clients have given up.
    pub dropped: u64,
    pub longest_ms: u64,
}

/// None, from a worker without the script.
pub async fn read(session: &mut Session) -> anyhow::Result<Vec<QueueRow>> {
    let row = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let [key, id, waiting, entered, forwarded, dropped, longest_ms] = fields[..] else {
            return None;
        };
        Some(QueueRow {
            key: key.into(),
            id: id.parse().ok()?,
            waiting: waiting.parse().ok()?,
            kept: entered.parse::<u64>().ok()?.saturating_sub(forwarded.parse().ok()?),
            dropped: dropped.parse().ok()?,
            longest_ms: longest_ms.parse().ok()?,
        })
    };
    Ok(session.ask("show queues").await?.lines().filter_map(row).collect())
}

/// The pid of its worker, its handle and its epoch.
type StreamId = (u32, String, u64);

fn id_of(pid: u32, stream: &Stream) -> StreamId {
    (pid, stream.handle.clone(), stream.epoch)
}

struct Watched {
    id: QueueId,
    /// `None` after a restart of the agent, when no request is known to be an earlier one.
    began: Option<Instant>,
    first_seen: BTreeMap<StreamId, Instant>,
}

impl Watched {
    /// `streams` are those of its backend.
    fn count(&mut self, kind: WatchKind, streams: &[(u32, &Stream)], now: Instant) -> u32 {
        let (known, mut count) = (std::mem::take(&mut self.first_seen), 0);
        for (pid, stream) in streams {
            let id = id_of(*pid, stream);
            let seen = known.get(&id).copied().unwrap_or(now);
            self.first_seen.insert(id, seen);
            let may_end = match (FrontendKind::of(&stream.frontend), kind) {
                _ if !stream.is_tunnel => true,
                (FrontendKind::Http, _) => false,
                (FrontendKind::Calls, _) => now - seen < LONGEST_CALL,
                (FrontendKind::Tcp, WatchKind::Earlier) => true,
                (FrontendKind::Tcp, _) => now - seen < LONGEST_PUBLIC_CONNECTION,
            };
            count +=
                u32::from(may_end && (Some(seen) == self.began) == (kind == WatchKind::Earlier));
        }
        count
    }
}

#[derive(Default)]
pub struct QueueWatch {
    watched: BTreeMap<Token, Watched>,
    activity: Vec<Activity>,
    hang_ups: HangUps,
    /// The connections that it has closed, while they are still listed.
    closed: BTreeSet<StreamId>,
}

impl QueueWatch {
    pub fn activity(&self) -> &[Activity] {
        &self.activity
    }

    /// Whether the coordinator waits for what the next sample finds, in a watch of that kind.
    pub fn is_awaited(&self, render: &Render, kind: WatchKind) -> bool {
        let quiet = self.activity.iter().filter(|it| it.watch.kind == kind && it.in_flight == 0);
        quiet.count() < render.watches().filter(|(_, watch)| watch.kind == kind).count()
    }

    pub async fn sample(
        &mut self,
        session: &mut Session,
        sockets: &Sockets,
        old_workers: &OldWorkers,
        tallies: &mut Tallies,
        render: &Render,
    ) -> anyhow::Result<()> {
        self.activity.clear();
        let watches: BTreeMap<_, _> = render.watches().collect();
        self.watched.retain(|name, it| watches.get(name).is_some_and(|watch| watch.id == it.id));
        if render.queue_map().is_empty() || !has_queue_map(session, render).await? {
            return Ok(());
        }
        let queues = read(session).await?;
        if queues.iter().any(|it| it.waiting > 0) {
            self.hang_ups.tell_script(session, render).await?;
        }
        if watches.is_empty() {
            return Ok(());
        }
        // One that has yet to learn of the reload lets requests in by its own map.
        let Some(mut all) = old_workers.streams(sockets).await? else { return Ok(()) };
        let live = session.worker.pid;
        all.extend(list(session).await?.into_iter().map(|stream| (live, stream)));
        let (now, closed_before) = (Instant::now(), std::mem::take(&mut self.closed));
        for (backend, watch @ Watch { id, kind }) in watches {
            let is_own = |it: &Stream| it.backend.as_deref() == Some(backend.as_str());
            let mut own: Vec<_> =
                all.iter().filter(|(_, it)| is_own(it)).map(|(pid, it)| (*pid, it)).collect();
            let is_http = render.backend(backend.as_str()).is_some_and(|it| it.mode == Mode::Http);
            if kind == WatchKind::Close {
                let closed = close_tunnels(session, sockets, render, &backend, &own).await?;
                if is_http && counts_closed_as_error(session) {
                    tallies.excuse(&backend, closed.difference(&closed_before).count() as u64);
                }
                self.closed.extend(closed);
                continue;
            } else if is_http {
                own.retain(|(_, it)| !it.is_tunnel);
            }
            let began = (kind == WatchKind::Earlier).then_some(now);
            let fresh = || Watched { id, began, first_seen: BTreeMap::new() };
            let watched = self.watched.entry(backend.clone()).or_insert_with(fresh);
            let mut in_flight = watched.count(kind, &own, now);
            if kind == WatchKind::Earlier {
                // They are about to leave the queue before this one.
                let theirs =
                    queues.iter().filter(|it| backend_of_key(&it.key) == Some(backend.as_str()));
                in_flight = theirs.fold(in_flight, |sum, it| sum.saturating_add(it.waiting));
            }
            let calls_wait = kind == WatchKind::Later && render.queues_calls_to(&backend);
            self.activity.push(Activity { backend, watch, calls_wait, in_flight });
        }
        Ok(())
    }
}

async fn list(session: &mut Session) -> anyhow::Result<Vec<Stream>> {
    let listing = session.ask("show sess").await?;
    streams::parse(&listing).ok_or_else(|| anyhow::anyhow!("cannot list HAProxy's streams"))
}

/// The worker may lack it while a reload waits its turn.
async fn has_queue_map(session: &mut Session, render: &Render) -> anyhow::Result<bool> {
    let listing = session.ask(&format!("show map {CURRENT}/{QUEUE_MAP}")).await?;
    let held: BTreeSet<_> = map_entries(&listing).flat_map(|(_, it)| map_entries(it)).collect();
    Ok(held == map_entries(render.queue_map()).collect())
}

/// Since 3.0, HAProxy gives a WebSocket that it is told to close the status 502 in its counts.
fn counts_closed_as_error(session: &Session) -> bool {
    session.version.parse().is_ok_and(|it: HaproxyVersion| it.major >= 3)
}

/// Those to servers that have left the render, once no request to such a server is in flight.
async fn close_tunnels(
    session: &mut Session,
    sockets: &Sockets,
    render: &Render,
    backend: &Token,
    streams: &[(u32, &Stream)],
) -> anyhow::Result<BTreeSet<StreamId>> {
    let servers = render.backend(backend.as_str()).map(|it| &it.servers);
    let has_left = |server: &str| servers.is_none_or(|it| !it.contains_key(server));
    let requests = streams.iter().filter(|(_, it)| !it.is_tunnel);
    let busy: BTreeSet<_> = requests.map(|(pid, it)| (*pid, it.server.as_deref())).collect();
    let mut singly = 0..MOST_CLOSED_SINGLY;
    let (mut closed, mut commands) = (BTreeSet::new(), BTreeSet::new());
    for (pid, stream) in streams.iter().filter(|(_, it)| it.is_tunnel) {
        let Some(server) = stream.server.as_deref().filter(|it| has_left(it)) else { continue };
        if *pid != session.worker.pid {
            if singly.next().is_none() {
                continue;
            }
            OldWorkers::close(sockets, *pid, stream).await;
        } else if busy.contains(&(*pid, Some(server))) {
            continue;
        } else {
            commands.insert(format!("shutdown sessions server {backend}/{server}"));
        }
        closed.insert(id_of(*pid, stream));
    }
    session.ask_all(&Vec::from_iter(commands)).await?;
    Ok(closed)
}

/// HAProxy does not read from an HTTP/1 client whose request waits, so only the kernel knows that it
/// has hung up.
#[derive(Default)]
struct HangUps {
    next_look: Option<Instant>,
    /// Clients that the kernel did not list, as after a reset. One listing can skip a socket.
    unlisted: BTreeSet<SocketAddr>,
}

impl HangUps {
    async fn tell_script(&mut self, session: &mut Session, render: &Render) -> anyhow::Result<()> {
        let began = Instant::now();
        if self.next_look.is_some_and(|at| began < at) {
            return Ok(());
        }
        let streams = list(session).await?;
        let clients = streams.iter().filter(|it| it.is_in_http_rules).filter_map(|it| it.client);
        let ports: BTreeSet<_> = render.core().binds.iter().map(|it| it.port()).collect();
        let states = tokio::task::spawn_blocking(move || {
            let own = tcp_table::tables().flatten().filter(|it| ports.contains(&it.local.port()));
            own.map(|it| (it.peer, it.state)).collect::<BTreeMap<_, _>>()
        });
        let (states, suspects) = (states.await?, std::mem::take(&mut self.unlisted));
        let has_hung_up = |client: &SocketAddr| match states.get(client) {
            Some(state) => *state == TcpState::CloseWait,
            // With no table at all, nothing is known.
            None => {
                !states.is_empty() && self.unlisted.insert(*client) && suspects.contains(client)
            }
        };
        let commands =
            clients.filter(has_hung_up).map(|it| format!("drop waiting {} {}", it.ip(), it.port()));
        session.ask_all(&commands.collect::<Vec<_>>()).await?;
        self.next_look = Some(Instant::now() + HANG_UP_INTERVAL.max(10 * began.elapsed()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(handle: &str, frontend: &str, is_tunnel: bool) -> Stream {
        Stream {
            handle: handle.into(),
            epoch: 0,
            client: None,
            frontend: frontend.into(),
            backend: None,
            server: None,
            is_in_http_rules: false,
            is_tunnel,
        }
    }

    fn count(watched: &mut Watched, kind: WatchKind, streams: &[&Stream], seconds: u64) -> u32 {
        let (streams, now) = (streams.iter().map(|it| (1, *it)), watched.began.unwrap());
        watched.count(kind, &streams.collect::<Vec<_>>(), now + Duration::from_secs(seconds))
    }

    fn watched() -> Watched {
        Watched {
            id: QueueId::from_bits(1),
            began: Some(Instant::now()),
            first_seen: BTreeMap::new(),
        }
    }

    #[test]
    fn a_request_that_has_been_waited_for_once_is_not_waited_for_again() {
        let (slow, next) = (stream("1", "http", false), stream("2", "http", false));
        let same_handle = Stream { epoch: 9, ..slow.clone() };
        let watched = &mut watched();
        assert_eq!(count(watched, WatchKind::Earlier, &[&slow], 0), 1);
        assert_eq!(count(watched, WatchKind::Earlier, &[&slow, &next], 30), 1);
        assert_eq!(count(watched, WatchKind::Later, &[&slow, &next], 31), 1);
        assert_eq!(count(watched, WatchKind::Later, &[&slow], 32), 0);
        assert_eq!(count(watched, WatchKind::Later, &[&same_handle], 33), 1);
    }

    #[test]
    fn a_connection_counts_only_while_it_may_be_about_to_end() {
        let (pooled, public) = (stream("1", "call-db", true), stream("2", "tcp-5432", true));
        let (websocket, new) = (stream("3", "http", true), stream("4", "call-db", true));
        let watched = &mut watched();
        assert_eq!(count(watched, WatchKind::Earlier, &[&pooled, &public, &websocket], 0), 2);
        assert_eq!(count(watched, WatchKind::Earlier, &[&pooled, &public], 20), 1);
        assert_eq!(count(watched, WatchKind::Later, &[&pooled, &public, &new], 30), 1);
        assert_eq!(count(watched, WatchKind::Later, &[&pooled, &public, &new], 31), 0);
    }
}
