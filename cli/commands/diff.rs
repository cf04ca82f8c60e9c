//! `tidewall diff`: what a proxy would do between two fleet files.

use std::path::PathBuf;

use clap::Args;
use planner::proxy::diff::Decision;
use planner::views::offline::OfflineDiff;
use shared::haproxy::op::HaproxyVersion;

use super::proxy::describe_diff;
use crate::failure::Failure;
use crate::flags::Vars;
use crate::input;
use crate::output::Output;

#[derive(Args)]
pub struct DiffFlags {
    old: PathBuf,
    new: PathBuf,
    /// The default is the oldest that is supported, which can do the least at run time
    #[arg(long, value_name = "X.Y", default_value_t = HaproxyVersion::OLDEST_SUPPORTED)]
    haproxy_version: HaproxyVersion,
    #[command(flatten)]
    vars: Vars,
}

pub fn run(flags: &DiffFlags, output: Output) -> Result<(), Failure> {
    let ((old, _), (new, _)) =
        (input::load(&flags.old, &flags.vars)?, input::load(&flags.new, &flags.vars)?);
    let diff =
        OfflineDiff::between(&old, &new, flags.haproxy_version).map_err(Failure::bad_input)?;
    let Decision { reload_decision, ops, .. } = &diff.decision;
    output.say(describe_diff(format_args!("HAProxy {}", diff.version), reload_decision, ops));
    output.document(&diff.document());
    Ok(())
}
