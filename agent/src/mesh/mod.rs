//! The node's end of the WireGuard mesh. The interface and its keeper outlive the agent, which only
//! brings them in line with what is wanted.

mod interface;
mod key;
mod peers;
mod rules;

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

pub use interface::remove;
pub use key::Key;
use peers::{Device, Liveness};
use rules::Doors;
use shared::wire::mesh::{INTERFACE, MeshReport, WantedMesh};
use shared::wire::replica::WantedSet;
use tokio::sync::watch;

use crate::keeper::Keepers;
use crate::layout::mesh_dir;
use crate::program::{self, output_of};
use crate::reports::Reporter;
use crate::wanted::WantedReceiver;

const LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// While a new peer has yet to answer.
const EAGER_INTERVAL: Duration = Duration::from_millis(250);
const DISCARD_PORT: u16 = 9;

/// Why this host could not be in a mesh.
pub fn unfitness(address: std::net::IpAddr) -> Option<String> {
    let missing = [("wg", "wireguard-tools"), ("ip", "iproute2"), ("nft", "nftables")];
    let missing = missing.into_iter().find(|(name, _)| !program::is_installed(name));
    (address.is_loopback().then(|| "its address is a loopback one".into()))
        .or_else(|| (!nix::unistd::geteuid().is_root()).then(|| "its agent is not root".into()))
        .or_else(|| missing.map(|(_, package)| format!("{package} is not installed")))
}

pub struct Mesh {
    dir: PathBuf,
    /// The agent's. WireGuard has the same port, for UDP.
    host: SocketAddr,
    keepers: Keepers,
    reporter: Reporter,
    wanted: Option<WantedMesh>,
    doors: Doors,
    /// The peers as WireGuard was last told of them, and the rules as nftables was.
    applied: Option<WantedMesh>,
    rules: Option<String>,
    liveness: Liveness,
}

impl Mesh {
    pub fn new(state_dir: &Path, host: SocketAddr, keepers: Keepers, reporter: Reporter) -> Self {
        let (wanted, doors, applied, rules, liveness) = Default::default();
        Self {
            dir: mesh_dir(state_dir),
            host,
            keepers,
            reporter,
            wanted,
            doors,
            applied,
            rules,
            liveness,
        }
    }

    /// Brings it up before anything has to listen in it. With nothing known, an interface is left as it is.
    pub async fn start(&mut self, stored: Option<&WantedSet>, answered: Option<WantedMesh>) {
        self.doors = stored.map(Doors::of).unwrap_or_default();
        self.wanted = answered.or_else(|| stored?.mesh.clone());
        self.look().await;
    }

    /// `answers` has what the coordinator says when the node asks it.
    pub async fn run(
        mut self,
        mut sets: WantedReceiver,
        mut answers: watch::Receiver<Option<WantedMesh>>,
    ) {
        let mut looked_at = tokio::time::Instant::now();
        loop {
            let is_eager = self.liveness.awaits_new_peer(Instant::now());
            let pause = if is_eager { EAGER_INTERVAL } else { LOOK_INTERVAL };
            tokio::select! {
                biased;
                Ok(()) = sets.changed() => {
                    // An answer that has waited beside it may be the older of the two.
                    answers.mark_unchanged();
                    let Some(set) = sets.borrow_and_update().clone() else { continue };
                    let doors = Doors::of(&set);
                    if set.mesh.is_none() {
                        remove(&self.dir).await;
                    }
                    if (&set.mesh, &doors) == (&self.wanted, &self.doors) {
                        continue;
                    }
                    (self.wanted, self.doors) = (set.mesh.clone(), doors);
                }
                Ok(()) = answers.changed() => self.wanted.clone_from(&answers.borrow_and_update()),
                () = tokio::time::sleep_until(looked_at + pause) => {}
                // The agent starts it again at once.
                () = interface::ended(&self.dir), if self.applied.is_some() => {}
            }
            self.look().await;
            looked_at = tokio::time::Instant::now();
        }
    }

    async fn look(&mut self) {
        let (report, problem) = match (self.wanted.clone(), unfitness(self.host.ip())) {
            (Some(wanted), None) => match self.reconcile(&wanted).await {
                Ok(report) => (Some(report), None),
                Err(error) => (None, Some(format!("{error:#}"))),
            },
            (_, problem) => (None, problem),
        };
        if report.is_none() {
            (self.applied, self.rules, self.liveness) = Default::default();
        }
        let is_news = self.reporter.current().host.mesh_problem != problem;
        if let Some(problem) = problem.as_ref().filter(|_| is_news && self.wanted.is_some()) {
            tracing::error!("this node is not in the mesh: {problem}");
        }
        self.reporter.edit_host(|host| (host.mesh, host.mesh_problem) = (report, problem));
    }

    async fn reconcile(&mut self, wanted: &WantedMesh) -> anyhow::Result<MeshReport> {
        let key = Key::of(&self.dir).await?;
        let script = rules::script(wanted, self.host.ip(), &self.doors);
        let wireguard = interface::bring_up(&self.dir, wanted, self.keepers, async || {
            if self.rules.as_ref() != Some(&script) || !rules::are_loaded().await {
                rules::load(&script).await?;
                self.rules = Some(script.clone());
            }
            Ok(())
        })
        .await?;

        let device = Device::parse(&output_of("wg", &["show", INTERFACE, "dump"], "").await?);
        let quiet = self.liveness.update(&wanted.peers, &device, Instant::now(), SystemTime::now());
        let unreached = self.liveness.unreached();
        for gone in device.strangers(&wanted.peers) {
            output_of("wg", &["set", INTERFACE, "peer", gone, "remove"], "").await?;
        }
        let applied = self.applied.as_ref().map(|it| &it.peers[..]);
        let lacking = key.section_for(&device, self.host.port())
            + &device.lacking(&wanted.peers, applied, &unreached);
        if !lacking.is_empty() {
            // Through a pipe, since it may have the private key.
            output_of("wg", &["addconf", INTERFACE, "/dev/stdin"], &lacking).await?;
        }
        self.applied = Some(wanted.clone());
        probe(wanted.address, &quiet);
        Ok(MeshReport {
            address: wanted.address,
            wireguard,
            peer_count: wanted.peers.len(),
            unreached,
        })
    }
}

/// WireGuard notices that a peer has restarted only when data gets no answer. Keepalives do not count.
fn probe(own: Ipv4Addr, peers: &[Ipv4Addr]) {
    let Ok(socket) = UdpSocket::bind((own, 0)) else { return };
    if socket.set_nonblocking(true).is_ok() {
        for peer in peers {
            let _ = socket.send_to(&[], (*peer, DISCARD_PORT));
        }
    }
}
