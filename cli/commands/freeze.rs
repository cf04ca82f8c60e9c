//! `tidewall freeze`.

use clap::Args;
use transport::routes::coordinator::FreezeFleet;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

#[derive(Args)]
pub struct FreezeFlags {
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub async fn run(connection: &Connection, output: Output) -> Result<(), Failure> {
    let answer = connection.execute(FreezeFleet::request().verbatim()).await?;
    output.say("The fleet is frozen: nothing changes by itself until `tidewall resume`.");
    output.document(&answer);
    Ok(())
}
