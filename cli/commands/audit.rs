//! `tidewall audit`.

use clap::Args;
use serde_json::json;
use shared::api::access::AuditEntry;
use shared::base::text::{joined, printable};
use transport::routes::coordinator::{AuditQuery, GetAuditLog};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::table::table;

#[derive(Args)]
pub struct AuditFlags {
    /// How many of the last entries to show
    #[arg(long, short = 'n', default_value_t = 50, value_name = "N")]
    tail: usize,
}

pub async fn run(
    connection: &Connection,
    flags: AuditFlags,
    output: Output,
) -> Result<(), Failure> {
    let entries =
        connection.execute(GetAuditLog::request(&AuditQuery { tail: Some(flags.tail) })).await?;
    let row = |entry: &AuditEntry| {
        vec![
            entry.at.to_string(),
            printable(&entry.who),
            joined(entry.operation, ""),
            joined(entry.plan_id.map(|id| id.short()), ""),
            printable(&entry.action),
        ]
    };
    output.say(table(&["TIME", "WHO", "OP", "PLAN", "ACTION"], entries.iter().map(row).collect()));
    output.document(&json!({ "entries": entries }));
    Ok(())
}
