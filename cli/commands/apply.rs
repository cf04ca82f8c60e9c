//! `tidewall apply`.

use std::path::Path;

use clap::Args;
use shared::api::plan::{Intent, MAX_PLAN_SIZE};
use shared::fleet_file::FileError;

use crate::change::{self, ChangeFlags, ChangeRequest};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::flags::FileFlags;
use crate::input;
use crate::input::image::Destination;
use crate::output::Output;

#[derive(Args)]
pub struct SourceFlags {
    #[command(flatten)]
    file: FileFlags,
    /// Also remove the project's services that the file no longer names
    #[arg(long)]
    prune: bool,
    /// Let a slot begin on other data than it had, as after a rename
    #[arg(long)]
    start_empty: bool,
}

#[derive(Args)]
pub struct ApplyFlags {
    #[command(flatten)]
    pub source: SourceFlags,
    #[command(flatten)]
    pub change: ChangeFlags,
}

/// A mistake in the file is reported also where no fleet is known.
pub async fn run(flags: ApplyFlags, config: Option<&Path>, output: Output) -> Result<(), Failure> {
    let request = read(&flags.source, config).await?;
    change::run(&Connection::open(config)?, request, &flags.change, output).await
}

/// A saved plan is JSON, so it starts with a brace, which no TOML file can.
async fn read(source: &SourceFlags, config: Option<&Path>) -> Result<ChangeRequest, Failure> {
    let SourceFlags { file: ref flags, prune, start_empty } = *source;
    let bytes = input::read_named(&flags.file, MAX_PLAN_SIZE.0)?;
    let json = input::as_utf8(&bytes);
    if !json.trim_ascii_start().starts_with(b"{") {
        let (mut file, mut bundle) = input::parse(&flags.file, &bytes, &flags.vars)?;
        if bundle.ships_images() {
            let nodes = Connection::open(config)?.status().await?.nodes;
            file = bundle.read_for(Destination::of(&nodes), &bytes, &flags.vars)?;
        }
        return Ok(ChangeRequest::Fresh(Intent::Apply { file, prune, start_empty }, bundle.into()));
    }
    let refuse = |message: String| FileError::whole(&flags.file.to_string_lossy(), message).into();
    if bytes.len() as u64 > MAX_PLAN_SIZE.0 {
        return Err(refuse(format!("the plan is over the limit of {MAX_PLAN_SIZE}")));
    } else if prune || start_empty || !flags.vars.vars.is_empty() {
        return Err(refuse(
            "a saved plan is complete, so --start-empty, --var and --prune do not apply".into(),
        ));
    }
    serde_json::from_slice(&json)
        .map(ChangeRequest::Saved)
        .map_err(|error| refuse(format!("this is not a plan: {error}")))
}
