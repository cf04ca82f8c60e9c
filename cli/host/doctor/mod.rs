//! `tidewall doctor`: checks the host that it runs on. It changes nothing.

mod fleet;
mod machine;

use std::path::Path;

use agent::Member;
use console::style;
use serde::Serialize;
use serde_json::json;
use shared::base::text::{counted, printable};

use super::settings_file::{self, SettingsFile};
use crate::failure::Failure;
use crate::output::Output;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Check {
    Daemons,
    Haproxy,
    Cgroups,
    Ports,
    Clock,
    Disk,
    Certificates,
    Reachability,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: Check,
    level: Level,
    message: String,
    /// Every finding that is not `ok` has one.
    fix: Option<String>,
}

impl Check {
    fn ok(self, message: impl ToString) -> Finding {
        Finding { check: self, level: Level::Ok, message: message.to_string(), fix: None }
    }

    fn warning(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { level: Level::Warning, fix: Some(fix.to_string()), ..self.ok(message) }
    }

    fn problem(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { level: Level::Problem, ..self.warning(message, fix) }
    }
}

/// What is set up here.
struct Host {
    agent: agent::Settings,
    member: Option<Member>,
    /// `None` unless `init` has been run.
    coordinator: Option<coordinator::Settings>,
}

pub async fn run(
    settings: Option<&Path>,
    config: Option<&Path>,
    output: Output,
) -> Result<(), Failure> {
    let agent = SettingsFile::of_agent(settings)?;
    let member = Member::load(&agent).map_err(|error| {
        let is_root = nix::unistd::geteuid().is_root();
        Failure::from(error).with_details(if is_root { "" } else { "Run it as root." }.into())
    })?;
    let file = SettingsFile::open(settings_file::COORDINATOR)?;
    let is_set_up = settings.is_none() && file.get("address").is_some();
    let host = Host { agent, member, coordinator: is_set_up.then(|| file.parse()).transpose()? };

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
        fix.iter().for_each(|fix| output.say(format_args!("{:22} fix: {}", "", printable(fix))));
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
