//! Simulated agents. They join, and speak the real protocol under TLS with certificates of their
//! own, but run nothing: each replica is ready as soon as it is wanted.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use actix_web::web::Query;
use futures_util::{StreamExt, stream};
use kit::model::instant_report;
use shared::wire::node::{Feature, HostFacts, JoinRequest, Joined, NodeReport, StateQuery};
use shared::wire::replica::WantedSet;
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use transport::client::Client;
use transport::pki::identity::Credential;
use transport::pki::live::LiveCredential;
use transport::pki::token::{Purpose, Token};
use transport::pki::{ca, tls};
use transport::routes::coordinator::Join;

const PORT: u16 = 7401;

#[derive(Default)]
pub struct Counts {
    pub sets: AtomicU64,
    pub starts: AtomicU64,
    pub stops: AtomicU64,
}

struct Agent {
    tls: TlsAcceptor,
    report: watch::Sender<NodeReport>,
}

type ByAddress = Mutex<HashMap<IpAddr, Arc<Agent>>>;

/// They share one listener and one thread, and are told apart by the address that was dialled.
pub struct Agents {
    pub counts: Arc<Counts>,
    all: Arc<ByAddress>,
    _runtime: tokio::runtime::Runtime,
}

impl Agents {
    /// For a network namespace that holds only loopback.
    pub fn join(coordinator: &str, token: &str, count: u32) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let (all, counts) = (Arc::<ByAddress>::default(), Arc::<Counts>::default());
        runtime.spawn(listen(all.clone(), counts.clone()));
        let token = Token::parse(Purpose::Join, token).unwrap();
        let client = Client::for_joining(coordinator, token.ca).unwrap();
        let joins = stream::iter(0..count).map(|number| join(&client, &token, number, &all));
        runtime.block_on(joins.buffer_unordered(8).count());
        Self { counts, all, _runtime: runtime }
    }

    /// That of each agent's wanted set, if it has one.
    fn epochs(&self) -> Vec<u64> {
        let epoch = |agent: &Arc<Agent>| Some(agent.report.borrow().workloads.fence?.epoch.0);
        self.all.lock().unwrap().values().filter_map(epoch).collect()
    }

    pub fn highest_epoch(&self) -> u64 {
        self.epochs().into_iter().max().unwrap()
    }

    pub fn count_past(&self, epoch: u64) -> usize {
        self.epochs().into_iter().filter(|it| *it > epoch).count()
    }
}

async fn join(client: &Client, token: &Token, number: u32, all: &ByAddress) {
    let address = IpAddr::from(Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + number));
    let key = ca::new_key().unwrap();
    let request = JoinRequest {
        mesh: Default::default(),
        features: Feature::ALL.into(),
        secret: token.secret.clone(),
        name: format!("n{number}").parse().unwrap(),
        csr: ca::signing_request(&key).unwrap(),
        haproxy_problem: None,
        rejoins: None,
        host: HostFacts {
            address: (address, PORT).into(),
            capacity: kit::model::resources("32", "128G"),
            port_range: "20000-29999".parse().unwrap(),
            listen: Default::default(),
        },
    };
    let Joined { certificate, ca, .. } = client.execute(Join::request(&request)).await.unwrap();
    let credential = LiveCredential::new(Credential { ca, certificate, key }).unwrap();
    let tls = Arc::new(tls::server_config(&credential, tls::Strangers::Refused).unwrap()).into();
    let report = instant_report(1, None);
    all.lock()
        .unwrap()
        .insert(address, Arc::new(Agent { tls, report: watch::Sender::new(report) }));
}

async fn listen(all: Arc<ByAddress>, counts: Arc<Counts>) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::UNSPECIFIED, PORT).into())?;
    let listener = socket.listen(4096)?;
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        let agent = all.lock().unwrap().get(&stream.local_addr()?.ip()).cloned();
        if let Some(agent) = agent {
            tokio::spawn(agent.serve(stream, counts.clone()));
        }
    }
}

impl Agent {
    async fn serve(self: Arc<Self>, stream: TcpStream, counts: Arc<Counts>) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut stream = BufReader::new(self.tls.accept(stream).await?);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if stream.read_line(&mut head).await? == 0 {
                    return Ok(());
                }
            }
            let length =
                head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            stream.read_exact(&mut body).await?;
            let has_news = match head.strip_prefix("GET /v1/state?") {
                Some(rest) => {
                    let query = Query::from_query(rest.split(' ').next().unwrap()).unwrap();
                    tokio::select! {
                        has_news = self.await_news(query.0) => has_news,
                        _ = stream.fill_buf() => return Ok(()),
                    }
                }
                None => {
                    assert!(head.starts_with("PUT /v1/replicas "), "{head}");
                    self.take(&serde_json::from_slice(&body).unwrap(), &counts);
                    true
                }
            };
            let answer = if has_news {
                let report = serde_json::to_string(&*self.report.borrow()).unwrap();
                format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{report}", report.len())
            } else {
                "HTTP/1.1 304 Not Modified\r\n\r\n".into()
            };
            stream.write_all(answer.as_bytes()).await?;
            stream.flush().await?;
        }
    }

    async fn await_news(&self, query: StateQuery) -> bool {
        let mut reports = self.report.subscribe();
        let news = reports.wait_for(|report| Some(report.version.sequence) != query.sequence);
        tokio::time::timeout(query.wait.unwrap_or_default().duration(), news).await.is_ok()
    }

    fn take(&self, set: &WantedSet, counts: &Counts) {
        self.report.send_modify(|report| {
            let old =
                std::mem::replace(report, instant_report(report.version.sequence + 1, Some(set)));
            let (old, new) = (&old.workloads, &report.workloads.replicas);
            let kept = new.iter().filter(|replica| old.replica(replica.id).is_some()).count();
            counts.sets.fetch_add(1, Relaxed);
            counts.starts.fetch_add((new.len() - kept) as u64, Relaxed);
            counts.stops.fetch_add((old.replicas.len() - kept) as u64, Relaxed);
        });
    }
}
