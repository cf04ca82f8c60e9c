//! Shows how a fleet that is on hold differs from its store, and ends the hold.

use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use shared::api::recovery::{HoldReport, Resolution, ResolutionRequest};
use shared::base::text::printable;
use shared::wire::Problem;

use crate::args::ResumeFlags;
use crate::connection::{BRIEFLY, Connection};
use crate::failure::Failure;
use crate::output::Output;
use crate::{change, op, show};

/// Every node is asked, and artifacts may be fetched from them.
const PATIENCE: Duration = Duration::from_secs(3600);

async fn call(
    connection: &Connection,
    resolution: Option<Resolution>,
) -> Result<HoldReport, Problem> {
    let call = async |client: &transport::client::Client| {
        let request = match resolution {
            None => client.request(Method::GET, "/v1/hold"),
            Some(resolution) => {
                client.request(Method::POST, "/v1/hold/end").json(&ResolutionRequest { resolution })
            }
        };
        client.call(request.timeout(PATIENCE)).await
    };
    connection.insist(BRIEFLY, call).await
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
    output.say(match report.differences.is_empty() {
        true => "The nodes that answer run what the store has.".into(),
        false => show::table(&["", "THE STORE HAS", "THE FLEET RUNS"], rows.collect()),
    });
    output.say("");
    warn(&report.warnings, output);
}

pub async fn resume(
    connection: &Connection,
    flags: ResumeFlags,
    output: Output,
) -> Result<(), Failure> {
    let (report, resolution) = (call(connection, None).await?, flags.resolution());
    let Some(cause) = &report.hold else {
        if resolution.is_none() && !flags.dry_run {
            return op::resume(connection, output).await;
        }
        output.say("The coordinator is not on hold.");
        output.document(&report);
        return Ok(());
    };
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
        change::ask(question, output).map_err(|failure| failure.within(json!(report)))?;
    }
    let ended = call(connection, Some(resolution)).await?;
    warn(ended.warnings.iter().filter(|warning| !report.warnings.contains(warning)), output);
    output.say(outcome);
    output.document(&ended);
    Ok(())
}
