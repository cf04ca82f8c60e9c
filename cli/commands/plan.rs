//! `tidewall plan`: an `apply` that stops after the plan, or the forecast of a loss.

use std::path::{Path, PathBuf};

use clap::Args;
use console::style;
use serde_json::json;
use shared::api::explanation::LossQuery;
use shared::base::text::{counted, joined};
use shared::spec::placement::NodeSelector;
use transport::routes::coordinator::ForecastLoss;

use super::apply::{self, ApplyFlags, SourceFlags};
use crate::change::ChangeFlags;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

const MAX_MOVE_LINES: usize = 12;

#[derive(Args)]
pub struct PlanFlags {
    #[command(flatten)]
    source: SourceFlags,
    /// Save the plan, and upload its artifacts, for `apply PLAN`
    #[arg(long, value_name = "PLAN")]
    out: Option<PathBuf>,
    /// Instead, say whether the fleet would survive losing a node, or all with a label; may be repeated
    #[arg(long, value_name = "NODE|LABEL=VALUE", conflicts_with_all = ["file", "prune", "start_empty", "out", "vars"])]
    lose: Vec<NodeSelector>,
}

pub async fn run(flags: PlanFlags, config: Option<&Path>, output: Output) -> Result<(), Failure> {
    let PlanFlags { source, out, lose } = flags;
    if !lose.is_empty() {
        return forecast_loss(&Connection::open(config)?, lose, output).await;
    }
    let change = ChangeFlags { dry_run: true, out, ..ChangeFlags::default() };
    apply::run(ApplyFlags { source, change }, config, output).await
}

/// Fails if the fleet would not survive, so that a script can keep watch on that.
async fn forecast_loss(
    connection: &Connection,
    lose: Vec<NodeSelector>,
    output: Output,
) -> Result<(), Failure> {
    let forecast = connection.execute(ForecastLoss::request(&LossQuery { lose })).await?;
    connection.name_the_fleet(output).await?;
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
    for text in &forecast.warnings {
        output.say(format_args!("{} {text}", style("warning:").yellow()));
    }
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
