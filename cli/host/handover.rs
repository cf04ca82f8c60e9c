//! Asks the coordinator to take this node out of service, or to put it back, and follows that.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use serde_json::json;
use shared::api::absence::Goal;
use shared::base::text::{joined, printable};
use shared::base::units::Period;
use shared::wire::ProblemCode;

use super::settings_file::SettingsFile;
use super::{node_client, systemd};
use crate::failure::Failure;
use crate::output::Output;

/// A shutdown is delayed no longer than this for a coordinator that does not answer.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Direction {
    Away,
    Back,
}

#[derive(Args)]
pub struct HandoverFlags {
    direction: Direction,
    /// Do nothing unless the host is shutting down
    #[arg(long)]
    if_shutting_down: bool,
    /// [default: no limit]
    #[arg(long, value_name = "TIME")]
    wait: Option<Period>,
    /// The agent's settings [default: /etc/tidewall/agent.toml]
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
}

pub async fn run(flags: &HandoverFlags, output: Output) -> Result<(), Failure> {
    if flags.if_shutting_down && !systemd::is_shutting_down() {
        output.document(&json!({}));
        return Ok(());
    }
    crate::logging::start();
    let settings = SettingsFile::of_agent(flags.settings.as_deref())?;
    let (goal, outcome) = match flags.direction {
        Direction::Away => (Goal::Away, "handed over"),
        Direction::Back => (Goal::Back, "back in service"),
    };
    let log = |line: &str| tracing::info!("{line}");
    let blockers = follow_to(&settings, goal, flags.wait, log, log).await?;
    if !blockers.is_empty() {
        let message = format_args!("not all is {outcome}: {}", joined(&blockers, "; "));
        return Err(Failure::new("blocked", message));
    }
    tracing::info!("{outcome}");
    output.document(&json!({}));
    Ok(())
}

/// Returns what could not be done. Each step and each wait is shown once.
pub async fn follow_to(
    settings: &agent::Settings,
    goal: Goal,
    limit: Option<Period>,
    show_step: impl Fn(&str),
    show_wait: impl Fn(&str),
) -> Result<BTreeSet<String>, Failure> {
    let (began, mut heard) = (Instant::now(), Instant::now());
    let (mut blockers, mut last_wait) = (BTreeSet::new(), String::new());
    loop {
        let wait = match node_client::step_absence(settings, goal).await {
            Ok(progress) => {
                heard = Instant::now();
                for step in &progress.steps {
                    show_step(&printable(step));
                }
                blockers.extend(progress.blockers);
                let Some(wait) = progress.awaits else { return Ok(blockers) };
                wait
            }
            Err(problem) if problem.code == ProblemCode::Removed => return Ok(blockers),
            // A node that is back has time, also for its certificate to be renewed.
            Err(problem) if goal == Goal::Back => format!("the coordinator ({problem})"),
            Err(problem)
                if problem.code == ProblemCode::Unavailable && heard.elapsed() < SILENCE =>
            {
                format!("the coordinator ({problem})")
            }
            Err(problem) => return Err(problem.into()),
        };
        if let Some(limit) = limit.filter(|limit| began.elapsed() >= limit.duration()) {
            let message = format_args!("gave up after {limit} of waiting for {wait}");
            return Err(Failure::new("timed_out", message));
        }
        if wait != last_wait {
            show_wait(&format!("waiting for {}", printable(&wait)));
            last_wait = wait;
        }
        let longest = Duration::from_secs(if goal == Goal::Back { 10 } else { 1 });
        crate::connection::pause(began, longest).await;
    }
}
