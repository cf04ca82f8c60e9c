//! `tidewall rebalance`.

use clap::{Args, value_parser};
use shared::api::plan::Intent;

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

#[derive(Args)]
pub struct RebalanceFlags {
    /// Move no more than this many
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_moves: Option<u32>,
    #[command(flatten)]
    change: ChangeFlags,
}

pub async fn run(
    connection: &Connection,
    flags: RebalanceFlags,
    output: Output,
) -> Result<(), Failure> {
    let intent = Intent::Rebalance { max_moves: flags.max_moves };
    change::run(connection, intent, &flags.change, output).await
}
