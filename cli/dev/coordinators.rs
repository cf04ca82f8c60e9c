//! Starts a `dev` fleet's coordinators. Several come about as in production: the first begins on
//! SQLite and moves to etcd, and the others join it.

use std::path::Path;

use anyhow::{Context, ensure};
use coordinator::CLIENT_FILE;
use coordinator::etcd::{Etcd, access};
use shared::api::coordinators::{CoordinatorState, EtcdAccess};
use shared::api::status::Status;

use super::daemon::Daemons;
use super::layout::{COORDINATOR, Layout};
use super::wait::{JOIN_DEADLINE, await_status, connect};
use crate::commands::ha::{self, EtcdFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::host::coordinator::fetch_keys;

/// How the coordinators are to reach etcd, if at all. It changes nothing.
pub async fn plan_etcd(
    dir: &Path,
    layout: &Layout,
    flags: &EtcdFlags,
) -> anyhow::Result<Option<EtcdAccess>> {
    let names = layout.coordinator_names();
    let stored = match access::load(&dir.join(&names[0]))? {
        None => access::load(&dir.join(COORDINATOR))?,
        stored => stored,
    };
    if flags.endpoints.is_empty() {
        ensure!(names.len() == 1 || stored.is_some(), "several coordinators need --etcd URL");
        return Ok(None);
    } else if let Some(stored) = stored {
        return ha::access(flags, stored.prefix).map(Some);
    }
    // Its own, so that any number of fleets can share one etcd.
    let access =
        ha::access(flags, format!("/tidewall-dev-{:016x}/", files::random::random_bits()))?;
    let etcd = Etcd::new(&access)?;
    etcd.spawn(coordinator::check_vacant).await??;
    Ok(Some(access))
}

pub async fn start(
    daemons: &mut Daemons,
    dir: &Path,
    layout: &Layout,
    etcd: Option<&EtcdAccess>,
) -> Result<Connection, Failure> {
    let names = layout.coordinator_names();
    let (sole, first) = (dir.join(COORDINATOR), dir.join(&names[0]));
    if sole.exists() && !first.exists() {
        std::fs::rename(&sole, &first)
            .with_context(|| format!("cannot move {}", sole.display()))?;
    }
    let is_on_etcd = |name: &str| dir.join(name).join(access::FILE).exists();
    let has_keys = |name: &str| transport::pki::ca::Authority::exists_in(&dir.join(name));
    let (known, newcomers): (Vec<_>, _) = (names.iter().enumerate())
        .partition(|(index, name)| *index == 0 || (is_on_etcd(name) && has_keys(name)));
    let was_on_etcd = is_on_etcd(&names[0]);
    for (index, name) in known {
        if let Some(etcd) = etcd.filter(|_| was_on_etcd) {
            access::save(&dir.join(name), etcd)?;
        }
        daemons.start("coordinator", name, &layout.coordinator_settings(dir, index))?;
    }
    layout.write_client_settings(dir)?;
    let connection = daemons.unless_one_dies(connect(&dir.join(CLIENT_FILE))).await?;
    if let Some(etcd) = etcd.filter(|_| !was_on_etcd) {
        daemons.unless_one_dies(async { Ok(ha::move_to_etcd(&connection, etcd).await?) }).await?;
    }
    for (index, name) in newcomers {
        fetch_keys(&connection, &dir.join(name)).await?;
        daemons.start("coordinator", name, &layout.coordinator_settings(dir, index))?;
    }
    let are_up = |status: &Status| {
        let up = status.coordinators.iter().filter(|it| it.state != CoordinatorState::Down);
        up.count() >= names.len()
    };
    daemons.unless_one_dies(await_status(&connection, JOIN_DEADLINE, are_up)).await?;
    Ok(connection)
}
