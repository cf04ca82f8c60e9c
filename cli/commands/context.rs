//! `tidewall context`: the fleets that this user is signed in to.

use clap::Subcommand;
use serde_json::json;
use shared::base::ids::FleetName;
use shared::base::text::{joined, printable};

use crate::connection::ClientSettings;
use crate::contexts::Contexts;
use crate::failure::Failure;
use crate::output::table::table;
use crate::output::{Output, complain};

#[derive(Subcommand)]
pub enum ContextCommand {
    /// List them, with a star at the current one
    Ls,
    /// Send all later commands to this one
    Use { name: FleetName },
}

pub fn run(command: ContextCommand, output: Output) -> Result<(), Failure> {
    let contexts = Contexts::of_user()?;
    match command {
        ContextCommand::Ls => list(&contexts, output)?,
        ContextCommand::Use { name } => {
            contexts.check_known(&contexts.file(&name))?;
            contexts.make_current(&name)?;
            output.say(format_args!("The current context is {name}."));
            output.document(&json!({ "current": name }));
        }
    }
    if let Some(warning) = contexts.what_overrides() {
        complain(format_args!("warning: {}", printable(&warning)));
    }
    Ok(())
}

fn list(contexts: &Contexts, output: Output) -> Result<(), Failure> {
    let current = contexts.current()?;
    let (mut rows, mut entries) = (Vec::new(), Vec::new());
    for name in contexts.names() {
        let file = contexts.file(&name);
        let settings = ClientSettings::read(&file);
        let problem = settings.as_ref().err().map(|error| format!("{error:#}"));
        let (coordinators, ssh) =
            settings.map(|it| (it.coordinator.all(), it.ssh)).unwrap_or_default();
        let place = match (&problem, &ssh) {
            (Some(problem), _) => format!("unreadable: {problem}"),
            (_, Some(ssh)) => format!("{}, through {ssh}", joined(&coordinators, ", ")),
            _ => joined(&coordinators, ", "),
        };
        let star = if name == current { '*' } else { ' ' };
        rows.push(vec![format!("{star} {name}"), printable(&place)]);
        entries.push(json!({
            "name": name, "current": name == current, "coordinators": coordinators, "ssh": ssh,
            "config": file.to_string_lossy(), "problem": problem,
        }));
    }
    if rows.is_empty() {
        output.say("No contexts yet. `tidewall up USER@HOST` makes one.");
    } else {
        output.say(table(&["  CONTEXT", "COORDINATOR"], rows));
    }
    output.document(&json!({ "contexts": entries }));
    Ok(())
}
