//! `why`, and `plan --lose`.

use console::style;
use serde_json::json;
use shared::api::explanation::{Explanation, LossForecast, LossQuery, Subject, WhyQuery};
use shared::base::text::{counted, joined, printable};
use shared::spec::placement::NodeSelector;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

const OUTPUT_LINES: usize = 5;
const MAX_MOVE_LINES: usize = 12;

pub async fn why(connection: &Connection, name: String, output: Output) -> Result<(), Failure> {
    let explanation: Explanation = connection.get("/v1/why", &WhyQuery { name }).await?;
    let block = |subject: &Subject| {
        let heading = format!(
            "{}: {}",
            style(&subject.name).bold(),
            subject.state.replace("rolling_back", "rolling back")
        );
        let reasons = subject.reasons.iter().map(|reason| format!("  {}", printable(reason)));
        let last = &subject.output[subject.output.len().saturating_sub(OUTPUT_LINES)..];
        let last = last.iter().map(|line| format!("  | {}", printable(line)));
        joined([heading].into_iter().chain(reasons).chain(last), "\n")
    };
    output.say(joined(explanation.subjects.iter().map(block), "\n"));
    output.document(&explanation);
    Ok(())
}

/// Fails if the fleet would not survive, so that a script can keep watch on that.
pub async fn loss(
    connection: &Connection,
    lose: Vec<NodeSelector>,
    output: Output,
) -> Result<(), Failure> {
    let forecast: LossForecast = connection.post("/v1/plans/loss", &LossQuery { lose }).await?;
    output.say(format_args!("If {} fell silent for good:", joined(&forecast.nodes, ", ")));
    for service in &forecast.services {
        let all = counted(service.lost_count + service.remaining_count, "replica");
        output.say(format_args!(
            "{} loses {} of {all}",
            style(&service.name).bold(),
            service.lost_count
        ));
        let moves: Vec<_> =
            forecast.moves.iter().filter(|moved| moved.service == service.name).collect();
        for moved in moves.iter().take(MAX_MOVE_LINES) {
            output.say(format_args!(
                "    {}/{} moves from {} to {}",
                service.name,
                moved.slot,
                moved.from,
                joined(&moved.to, "")
            ));
        }
        if moves.len() > MAX_MOVE_LINES {
            output.say(format_args!("    and {} more", moves.len() - MAX_MOVE_LINES));
        }
        if !service.stuck_slots.is_empty() {
            output.say(format_args!(
                "    {} cannot be replaced",
                counted(service.stuck_slots.len(), "slot")
            ));
        }
    }
    forecast
        .warnings
        .iter()
        .for_each(|text| output.say(format_args!("{} {text}", style("warning:").yellow())));
    output.say(if forecast.brake_engages {
        "The brake would engage."
    } else {
        "The brake would not engage."
    });
    if !forecast.survives {
        let message =
            format_args!("the fleet would not survive: {}", joined(&forecast.reasons, "; "));
        return Err(Failure::new("would_not_survive", message).within(json!(forecast)));
    }
    output.say(style("The fleet would survive.").green());
    output.document(&forecast);
    Ok(())
}
