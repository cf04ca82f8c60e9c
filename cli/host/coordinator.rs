//! `tidewall ha join` on an installed host: starts one more coordinator of a fleet.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use shared::api::coordinators::{CoordinatorState, CoordinatorStatus};
use shared::api::status::Status;
use shared::base::ids::NodeName;
use transport::routes::coordinator::GetCoordinatorFiles;

use super::settings_file::{self, SettingsFile};
use super::{address, systemd};
use crate::connection::Connection;
use crate::failure::Failure;

const DEADLINE: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_millis(100);

/// Returns whether the folder has changed.
pub async fn fetch_keys(connection: &Connection, dir: &Path) -> Result<bool, Failure> {
    let files = connection.execute(GetCoordinatorFiles::request()).await?;
    let taken = coordinator::take_in_files(dir, &files);
    Ok(taken.with_context(|| format!("cannot use {}", dir.display()))?)
}

/// Returns the fleet's status once that lists it.
pub async fn add(
    connection: &Connection,
    address: Option<IpAddr>,
    name: Option<&NodeName>,
) -> Result<Status, Failure> {
    let _host = systemd::take_host("ha join")?;
    let mut file = SettingsFile::open(settings_file::COORDINATOR)?;
    let old: coordinator::Settings = file.parse()?;
    let known = address.or(file.get("address").map(|_| old.address));
    let address = known
        .map_or_else(if address::is_in_mesh() { address::any } else { address::private }, Ok)?;
    address::check_own(address)?;
    let has_new_keys = fetch_keys(connection, &old.state_dir).await?;
    file.set("address", address.to_string());
    if let Some(name) = name {
        file.set("name", name.as_str());
    }
    systemd::bring_up(systemd::COORDINATOR, file.save()? || has_new_keys)?;

    let (began, address) = (Instant::now(), SocketAddr::new(address, old.port));
    let is_it =
        |it: &CoordinatorStatus| it.address == address && it.state != CoordinatorState::Down;
    while began.elapsed() < DEADLINE {
        match connection.status().await {
            Ok(status) if status.coordinators.iter().any(is_it) => return Ok(status),
            _ => tokio::time::sleep(INTERVAL).await,
        }
    }
    let message = format_args!(
        "the coordinator runs, but takes no part yet; see `journalctl -u {}`",
        systemd::COORDINATOR
    );
    Err(Failure::new("failed", message))
}
