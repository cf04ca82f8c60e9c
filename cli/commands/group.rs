//! `tidewall group`.

use clap::Subcommand;
use serde_json::json;
use shared::api::upkeep::{Budget, GroupStatus};
use shared::base::text::joined;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::table::{note, or_dash, table};

#[derive(Subcommand)]
pub enum GroupCommand {
    /// List the groups, with their sizes and budgets
    Ls,
}

pub async fn run(
    connection: &Connection,
    command: GroupCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        GroupCommand::Ls => list(connection, output).await,
    }
}

async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let groups = connection.status().await?.groups;
    output.say(groups_table(&groups));
    output.document(&json!({ "groups": groups }));
    Ok(())
}

fn groups_table(groups: &[GroupStatus]) -> String {
    let budget = |budget: Budget| format!("{}/{}", budget.used, budget.limit);
    let rows = |group: &GroupStatus| {
        let states = group.count_by_state.iter().map(|(state, count)| format!("{count} {state}"));
        let row = vec![
            group.name.to_string(),
            or_dash(group.provider.as_ref()),
            or_dash(group.desired),
            group.min.to_string(),
            or_dash(group.max),
            budget(group.surge),
            budget(group.unavailable),
            budget(group.removal),
            if group.window_is_open { "open" } else { "closed" }.into(),
            joined(states, ", "),
        ];
        [row].into_iter().chain(group.notes.clone().into_iter().map(note))
    };
    table(
        &[
            "GROUP",
            "PROVIDER",
            "DESIRED",
            "MIN",
            "MAX",
            "SURGE",
            "UNAVAILABLE",
            "REMOVALS",
            "WINDOW",
            "NODES",
        ],
        groups.iter().flat_map(rows).collect(),
    )
}
