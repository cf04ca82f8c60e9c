//! One run of a replica, from its launch to its end, and finding those that the last agent left.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use files::disk;
use shared::base::ids::ReplicaId;
use shared::base::units::{Moment, Timestamp};
use shared::wire::replica::{Cause, Trouble, WantedReplica};

use super::history;
use super::listener::{self, OwnSocket, PortOwner};
use super::probe::Prober;
use super::supervisor::{Event, Supervisor};
use crate::keeper::{Ending, Kept, log};
use crate::runtime::docker::image_volumes;
use crate::{layout, runtime};

/// A replica's process, and since when its output counts as this run's.
#[derive(Clone)]
pub struct Run {
    pub kept: Kept,
    pub since: Timestamp,
    /// The last of its own that was seen on its port.
    socket: Rc<RefCell<Option<OwnSocket>>>,
    may_lend_port: bool,
}

impl Run {
    pub fn new(kept: Kept, since: Timestamp) -> Self {
        Self { kept, since, socket: Rc::default(), may_lend_port: false }
    }
}

pub fn trouble(ending: Ending, dir: &Path, since: Timestamp) -> Option<Trouble> {
    match ending {
        Ending::Stopped | Ending::Killed => None,
        Ending::Failed(cause) => Some(Trouble { cause, output: log::last_output(dir, since) }),
    }
}

/// A stranger on a replica's port may pass its checks, or get its requests as a last resort. Docker
/// holds a published port from the start.
async fn check_owner(replica: &WantedReplica, run: Run) -> Result<(), Cause> {
    let Some(address) =
        replica.listen.filter(|_| replica.is_on_host_network() && !run.may_lend_port)
    else {
        return Ok(());
    };
    if run.socket.borrow().as_ref().is_some_and(OwnSocket::still_is) {
        return Ok(());
    }
    let kept = run.kept;
    match tokio::task::spawn_blocking(move || listener::owner(address, &kept)).await {
        Ok(PortOwner::Replica(socket)) => *run.socket.borrow_mut() = Some(socket),
        Ok(PortOwner::Stranger) => return Err(Cause::PortTaken { port: address.port() }),
        Ok(PortOwner::Unknown) | Err(_) => {}
    }
    Ok(())
}

/// One health check. `run` is `None` if the replica has ended meanwhile.
pub async fn check(
    prober: &Prober,
    replica: &WantedReplica,
    dir: &Path,
    run: Option<Run>,
) -> Result<(), Trouble> {
    let since = run.as_ref().map(|run| run.since).unwrap_or_default();
    let answer = prober.probe(replica, dir).await.map_err(|message| Cause::CheckFailed { message });
    let result = match run.filter(|run| answer.is_ok() || run.socket.borrow().is_some()) {
        Some(run) => check_owner(replica, run).await.and(answer),
        None => answer,
    };
    result.map_err(|cause| Trouble { cause, output: log::last_output(dir, since) })
}

/// A supervisor that knows every replica with a folder, and the runs of those that still run.
pub async fn adopt_all(
    state_dir: &Path,
    mut strays: BTreeMap<PathBuf, Kept>,
) -> anyhow::Result<(Supervisor, BTreeMap<ReplicaId, Run>)> {
    let (mut supervisor, mut runs) = (Supervisor::default(), BTreeMap::new());
    let parent = layout::replicas_dir(state_dir);
    disk::create_private_dir(&parent)?;
    for entry in fs::read_dir(parent)?.flatten() {
        let Ok(id) = entry.file_name().to_string_lossy().parse() else { continue };
        let (dir, since) = (entry.path(), Timestamp::default());
        let history = history::load(&dir);
        image_volumes::pin_or_warn(&dir).await;
        let stray = strays.remove(&dir);
        if let Some(stray) = &stray {
            tracing::warn!("replica {id} has lost its folder, so it is stopped and started afresh");
            stray.terminate();
        }
        if let Some(kept) = runtime::find(&dir).await.or(stray) {
            let may_lend_port = supervisor.adopt(id, history, Some(kept.pid), None).may_lend_port;
            runs.insert(id, Run { may_lend_port, ..Run::new(kept, since) });
        } else {
            let ending = runtime::collect(&dir).await;
            if ending == Ending::Killed {
                supervisor.handle(Event::Killed { id }, Moment::default());
            }
            let history = supervisor.adopt(id, history, None, trouble(ending, &dir, since));
            history::save_or_warn(&dir, history);
        }
    }
    Ok((supervisor, runs))
}
