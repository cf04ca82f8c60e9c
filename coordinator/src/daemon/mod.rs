//! The coordinator's process: its start, and what it has whether or not it leads.

mod leadership;
mod renewal;
mod roles;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use files::ballast;
use files::blobs::Blobs;
use files::disk::Lock;
use leadership::Leadership;
use shared::api::recovery::HoldCause;
use shared::base::ids::NodeName;
use transport::http::{address, server};
use transport::pki::ca::{self, Authority};
use transport::pki::live::LiveCredential;

use crate::client_files::{CLIENT_FILE, ClientFiles};
use crate::coordinators::{Coordinators, Member};
use crate::effects::providers::GroupProvider;
use crate::keys::Keys;
use crate::lease::Lease;
use crate::settings::Settings;
use crate::state_dir::{BLOBS_DIR, STORE_FILE};
use crate::store::{self, Opened};
use crate::{backup, etcd, vault};

/// From the coordinator's own port. The one between is the agent's.
const PEER_PORT_OFFSET: u16 = 2;

/// Runs until SIGTERM or SIGINT. Nothing needs flushing then: all is committed before it is done.
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let termination = server::termination()?;
    let mut terminated = std::pin::pin!(async {
        termination.await;
        tracing::info!("stopping; replicas and proxies keep running");
    });
    settings.check()?;
    let open = |(group, provider)| GroupProvider::open(group, provider, settings.provider_timeout);
    let providers = settings.groups.iter().map(open).collect::<anyhow::Result<_>>()?;
    let dir = &settings.state_dir.clone();
    let _lock = Lock::on_state_dir(dir)?;
    let listener = address::listen(SocketAddr::new(settings.address, settings.port))?;

    backup::ensure_not_interrupted(dir)?;
    ballast::make_room(dir);
    let sqlite = if dir.join(etcd::access::FILE).exists() {
        ensure_shared_keys(dir)?;
        None
    } else {
        // What a new version takes for damage may be its own fault, and it can still be put back.
        let open = if files::installer::is_on_trial(dir) { store::open_whole } else { store::open };
        let mut opened = open(&dir.join(STORE_FILE))?;
        Some((check_against_ca(&mut opened, dir)?, opened))
    };
    let has_secrets = sqlite.as_ref().is_none_or(|(_, opened)| leadership::has_secrets(opened));
    let daemon = Daemon::open(settings, listener, providers, has_secrets)?;
    tokio::spawn(renewal::keep_renewed(daemon.clone()));
    if let Some((hold, opened)) = sqlite {
        let leadership = Leadership::begin(&daemon, opened, hold, Lease::endless(), None)?;
        daemon.announce();
        tokio::select! {
            ended = leadership.serve() => tracing::info!("{}", ended?),
            () = &mut terminated => return Ok(()),
        }
    }
    let access = etcd::access::load(dir)?.context("etcd.toml has gone")?;
    roles::take_part(&daemon, &access, terminated).await
}

/// A new fleet's first record is stored before its CA is made. So a CA without one has lost its store.
fn check_against_ca(opened: &mut Opened, dir: &Path) -> anyhow::Result<Option<HoldCause>> {
    if Authority::exists_in(dir) {
        return Ok(opened.records.is_empty().then_some(HoldCause::Empty));
    }
    ensure!(
        opened.records.len() <= 1,
        "{} holds a fleet but not its CA; put ca.pem and ca.key back, or use `tidewall restore`",
        dir.display()
    );
    let id = shared::base::ids::FleetId::from_bits(files::random::random_bits());
    let first = state::fleet::Fleet::open(id, []).uncommitted();
    opened.store.commit(&first).context("cannot store a new fleet")?;
    opened.records = opened.store.load()?;
    Ok(None)
}

/// Made anew, any of them would differ from the other coordinators'.
fn ensure_shared_keys(dir: &Path) -> anyhow::Result<()> {
    for file in [ca::CA_FILE, ca::KEY_FILE, vault::KEY_FILE].map(|name| dir.join(name)) {
        ensure!(file.exists(), "{} is missing; run `tidewall ha join` again", file.display());
    }
    Ok(())
}

#[derive(Clone)]
struct Daemon {
    settings: Arc<Settings>,
    listener: Arc<TcpListener>,
    keys: Keys,
    credential: LiveCredential,
    blobs: Blobs,
    client_files: Arc<ClientFiles>,
    coordinators: Coordinators,
    providers: Vec<GroupProvider>,
}

fn own_name(settings: &Settings) -> anyhow::Result<NodeName> {
    let of_host = || nix::unistd::gethostname().ok()?.to_str()?.to_lowercase().parse().ok();
    Ok(settings.name.clone().or_else(of_host).map_or_else(|| "coordinator".parse(), Ok)?)
}

impl Daemon {
    fn open(
        settings: Settings,
        listener: TcpListener,
        providers: Vec<GroupProvider>,
        has_secrets: bool,
    ) -> anyhow::Result<Self> {
        let (dir, life) = (&settings.state_dir, settings.certificate_life);
        let peer_port = settings.port.saturating_add(PEER_PORT_OFFSET);
        let coordinators = Coordinators::alone(Member {
            name: own_name(&settings)?,
            address: SocketAddr::new(settings.address, settings.port),
            peer_address: (settings.address, settings.peer_port.unwrap_or(peer_port)).into(),
            groups: BTreeSet::from_iter(settings.groups.keys().cloned()),
            installation: Some(files::installer::installation(dir)),
        });
        let keys = Keys::open(dir, has_secrets, life, settings.address)?;
        Ok(Self {
            listener: Arc::new(listener),
            credential: keys.credential().clone(),
            blobs: Blobs::open(dir.join(BLOBS_DIR))?,
            client_files: Arc::new(ClientFiles::new(
                dir.clone(),
                keys.clone(),
                coordinators.clone(),
            )),
            keys,
            coordinators,
            providers,
            settings: Arc::new(settings),
        })
    }

    fn announce(&self) {
        let (address, file) =
            (self.coordinators.own().address, self.settings.state_dir.join(CLIENT_FILE));
        tracing::info!("listening on {address}; the CLI's settings are in {}", file.display());
        transport::systemd::ready();
    }
}
