//! `tidewall resume`: lets automatic change go on. For a fleet that is on hold, it shows how that
//! differs from its store, and ends the hold.

use std::time::Duration;

use clap::Args;
use serde_json::json;
use shared::api::recovery::{HoldReport, Resolution, ResolutionRequest};
use shared::base::text::printable;
use transport::routes::coordinator::{EndHold, GetHold, ResumeFleet};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::table::table;
use crate::prompt::confirm;

/// Every node is asked, and artifacts may be fetched from them.
const TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub struct ResumeFlags {
    /// End a hold by taking what the fleet runs into the store
    #[arg(long, conflicts_with = "enforce")]
    adopt: bool,
    /// End a hold by returning the fleet to what the store has
    #[arg(long)]
    enforce: bool,
    /// Only show how the fleet differs from the store
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl ResumeFlags {
    fn resolution(&self) -> Option<Resolution> {
        self.adopt.then_some(Resolution::Adopt).or(self.enforce.then_some(Resolution::Enforce))
    }
}

pub async fn run(
    connection: &Connection,
    flags: ResumeFlags,
    output: Output,
) -> Result<(), Failure> {
    let report = connection.execute(GetHold::request().timeout(TIMEOUT)).await?;
    let resolution = flags.resolution();
    let Some(cause) = &report.hold else {
        if resolution.is_none() && !flags.dry_run {
            return resume_automatic_change(connection, output).await;
        }
        output.say("The coordinator is not on hold.");
        output.document(&report);
        return Ok(());
    };
    connection.name_the_fleet(output).await?;
    describe(cause, &report, output);
    if flags.dry_run {
        output.document(&report);
        return Ok(());
    }
    let Some(resolution) = resolution else {
        let choice = "nothing was changed: pass --adopt to keep what the fleet runs, or --enforce \
                      to return to what the store has";
        return Err(Failure::new("on_hold", choice).within(json!(report)));
    };
    let (question, outcome) = match resolution {
        Resolution::Adopt => {
            ("Keep what the fleet runs?", "The store now has what the fleet runs.")
        }
        Resolution::Enforce => (
            "Return the fleet to what the store has?",
            "The fleet is returning to what the store has; `tidewall status` shows how far it is.",
        ),
    };
    if !flags.yes {
        confirm(question, output).map_err(|failure| failure.within(json!(report)))?;
    }
    let request = EndHold::request(&ResolutionRequest { resolution });
    let ended = connection.execute(request.timeout(TIMEOUT)).await?;
    warn(ended.warnings.iter().filter(|warning| !report.warnings.contains(warning)), output);
    output.say(outcome);
    output.document(&ended);
    Ok(())
}

async fn resume_automatic_change(connection: &Connection, output: Output) -> Result<(), Failure> {
    let resumed = connection.execute(ResumeFleet::request()).await?;
    output.say(match &resumed.brake {
        Some(cause) => format!("The brake is lifted. It was engaged because {cause}."),
        None if resumed.was_frozen => "The fleet is no longer frozen.".into(),
        None => "The brake was not engaged.".into(),
    });
    for group in &resumed.groups {
        output.say(format_args!("Group {group} reboots its nodes by itself again."));
    }
    output.document(&resumed);
    Ok(())
}

fn warn(warnings: impl IntoIterator<Item = impl AsRef<str>>, output: Output) {
    for warning in warnings {
        output.say(format_args!("warning: {}", printable(warning.as_ref())));
    }
}

fn describe(cause: &str, report: &HoldReport, output: Output) {
    output.say(format_args!("The coordinator holds, because {}.\n", printable(cause)));
    let rows = report
        .differences
        .iter()
        .map(|it| [&it.subject, &it.stored, &it.running].map(|text| printable(text)).to_vec());
    output.say(if report.differences.is_empty() {
        "The nodes that answer run what the store has.".into()
    } else {
        table(&["", "THE STORE HAS", "THE FLEET RUNS"], rows.collect())
    });
    output.say("");
    warn(&report.warnings, output);
}
