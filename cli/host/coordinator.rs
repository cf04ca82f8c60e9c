//! `tidewall ha join` on an installed host: starts one more coordinator of a fleet.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use shared::api::coordinators::{CoordinatorState, CoordinatorStatus};
use shared::api::status::Status;

use super::settings_file::{self, SettingsFile};
use super::{init, systemd};
use crate::args::HaJoinFlags;
use crate::connection::Connection;
use crate::failure::Failure;

const DEADLINE: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_millis(100);

/// Returns the fleet's status once that lists it.
pub async fn add(connection: &Connection, flags: &HaJoinFlags) -> Result<Status, Failure> {
    let _host = systemd::take_host("ha join")?;
    let mut file = SettingsFile::open(settings_file::COORDINATOR)?;
    let old: coordinator::Settings = file.parse()?;
    let known = flags.address.or(file.get("address").map(|_| old.address));
    let address = known.map_or_else(init::private_address, Ok)?;
    if address.is_unspecified() || !transport::http::address::is_own(address) {
        return Err(Failure::bad_input(format_args!("{address} is not an address of this host")));
    }
    let has_new_keys = crate::ha::fetch_keys(connection, &old.state_dir).await?;
    file.set("address", address.to_string());
    flags.name.iter().for_each(|name| file.set("name", name.as_str()));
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
