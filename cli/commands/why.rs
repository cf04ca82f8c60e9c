//! `tidewall why`.

use clap::Args;
use console::style;
use shared::api::explanation::{Subject, WhyQuery};
use shared::base::text::{joined, printable};
use transport::routes::coordinator::Explain;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

const OUTPUT_LINES: usize = 5;

#[derive(Args)]
pub struct WhyFlags {
    /// A service, SERVICE/SLOT, a replica's id, a node, or an operation's number
    name: String,
}

pub async fn run(connection: &Connection, flags: WhyFlags, output: Output) -> Result<(), Failure> {
    let explanation = connection.execute(Explain::request(&WhyQuery { name: flags.name })).await?;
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
