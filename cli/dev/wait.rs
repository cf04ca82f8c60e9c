//! Waits for a `dev` fleet to come up.

use std::path::Path;
use std::time::{Duration, Instant};

use shared::api::status::Status;
use shared::base::units::Period;
use transport::routes::coordinator::GetStatus;

use crate::commands::status;
use crate::connection::{Connection, pause};
use crate::failure::Failure;

pub const JOIN_DEADLINE: Duration = Duration::from_secs(60);

/// The coordinator writes the credential when it first starts.
pub async fn connect(settings: &Path) -> Result<Connection, Failure> {
    let began = Instant::now();
    loop {
        match Connection::open(Some(settings)) {
            Ok(connection) => {
                connection.execute_within(JOIN_DEADLINE, GetStatus::request()).await?;
                return Ok(connection);
            }
            Err(failure) if began.elapsed() > JOIN_DEADLINE => return Err(failure),
            Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
}

pub async fn await_status(
    connection: &Connection,
    deadline: Duration,
    is_reached: impl Fn(&Status) -> bool,
) -> Result<(), Failure> {
    let began = Instant::now();
    loop {
        let status = connection.status().await?;
        if is_reached(&status) {
            return Ok(());
        } else if began.elapsed() > deadline {
            let failure = Failure::new(
                "failed",
                format_args!("the fleet was not up after {}", Period::from(deadline)),
            );
            return Err(failure.with_details(status::describe(&status)));
        }
        pause(began, Duration::from_millis(250)).await;
    }
}
