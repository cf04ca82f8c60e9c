//! `tidewall events`.

use clap::Args;
use console::style;
use serde_json::json;
use shared::api::requests::WatchQuery;
use shared::base::text::printable;
use transport::routes::coordinator::ListEvents;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

#[derive(Args)]
pub struct EventsFlags {
    /// How many of the last events to show
    #[arg(long, short = 'n', default_value_t = 50, value_name = "N")]
    tail: usize,
}

pub async fn run(
    connection: &Connection,
    flags: EventsFlags,
    output: Output,
) -> Result<(), Failure> {
    let events = connection.execute(ListEvents::request(&WatchQuery::default())).await?;
    let events = &events[events.len().saturating_sub(flags.tail)..];
    for event in events {
        let operation = event.operation.map(|id| format!(" op {id}")).unwrap_or_default();
        output.say(format_args!(
            "{} {}",
            style(format!("{}{operation}", event.at)).dim(),
            printable(&event.message)
        ));
    }
    output.document(&json!({ "events": events }));
    Ok(())
}
