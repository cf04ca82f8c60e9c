//! `tidewall doctor`: checks the host that it runs on. It changes nothing.

mod finding;
mod fleet;
mod machine;

use std::path::{Path, PathBuf};

use agent::JoinedNode;
use clap::Args;
use console::style;
use finding::{Finding, HostSetup, Level};
use serde_json::json;
use shared::base::text::{counted, printable};

use super::settings_file::{self, SettingsFile};
use crate::failure::Failure;
use crate::output::Output;

#[derive(Args)]
pub struct DoctorFlags {
    /// The agent's settings [default: /etc/tidewall/agent.toml]
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
}

pub async fn run(
    flags: &DoctorFlags,
    config: Option<&Path>,
    output: Output,
) -> Result<(), Failure> {
    let settings = flags.settings.as_deref();
    let agent = SettingsFile::of_agent(settings)?;
    let member = JoinedNode::load(&agent).map_err(|error| {
        let is_root = nix::unistd::geteuid().is_root();
        Failure::from(error).with_details(if is_root { "" } else { "Run it as root." }.into())
    })?;
    let file = SettingsFile::open(settings_file::COORDINATOR)?;
    let is_set_up = settings.is_none() && file.get("address").is_some();
    let host =
        HostSetup { agent, member, coordinator: is_set_up.then(|| file.parse()).transpose()? };

    let mut findings = machine::examine(&host);
    findings.extend(fleet::examine(&host, config).await);
    findings.sort_by_key(|finding| finding.check);
    for Finding { check, level, message, fix } in &findings {
        let level = match level {
            Level::Ok => style("ok").green(),
            Level::Warning => style("warning").yellow(),
            Level::Problem => style("problem").red().bold(),
        };
        let check = format!("{check:?}").to_lowercase();
        output.say(format_args!("{level:<8} {check:<13} {}", printable(message)));
        if let Some(fix) = fix {
            output.say(format_args!("{:22} fix: {}", "", printable(fix)));
        }
    }
    let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();
    let document = json!({ "healthy": problems == 0, "findings": findings });
    if problems > 0 {
        let message = format_args!("found {}", counted(problems, "problem"));
        return Err(Failure::new("unhealthy", message).within(document));
    }
    output.document(&document);
    Ok(())
}
