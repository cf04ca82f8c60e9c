//! Asks the coordinator to take this node out of service, or to put it back, and follows that.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use agent::Member;
use serde_json::json;
use shared::api::absence::{Goal, Progress};
use shared::base::text::{joined, printable};
use shared::base::units::Period;
use shared::wire::{Problem, ProblemCode};

use super::settings_file::SettingsFile;
use super::systemd;
use crate::args::{Direction, HandoverFlags};
use crate::failure::Failure;
use crate::output::Output;

/// A shutdown is held no longer than this for a coordinator that does not answer.
const SILENCE: Duration = Duration::from_secs(10);

/// One call as this node. Its certificate is read anew, since the agent may have renewed it.
pub async fn call<T>(
    settings: &agent::Settings,
    call: impl AsyncFn(&transport::client::Client) -> Result<T, Problem>,
) -> Result<T, Problem> {
    let internal = |error: anyhow::Error| Problem::new(ProblemCode::Internal, error);
    match Member::load(settings).map_err(internal)? {
        Some(member) if !member.is_removed => member.call(settings, call).await,
        _ => Err(Problem::new(ProblemCode::Removed, "this host is in no fleet")),
    }
}

pub async fn step(settings: &agent::Settings, goal: Goal) -> Result<Progress, Problem> {
    call(settings, async |client| client.post("/v1/node/absence", &goal).await).await
}

/// Returns what could not be done. `tell` gets each step and each wait once.
pub async fn pursue(
    settings: &agent::Settings,
    goal: Goal,
    limit: Option<Period>,
    tell: impl Fn(&str),
) -> Result<BTreeSet<String>, Failure> {
    let (began, mut heard) = (Instant::now(), Instant::now());
    let (mut blockers, mut last_wait) = (BTreeSet::new(), String::new());
    loop {
        let wait = match step(settings, goal).await {
            Ok(progress) => {
                heard = Instant::now();
                progress.steps.iter().for_each(|step| tell(&printable(step)));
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
            tell(&format!("waiting for {}", printable(&wait)));
            last_wait = wait;
        }
        let longest = Duration::from_secs(if goal == Goal::Back { 10 } else { 1 });
        crate::connection::pause(began, longest).await;
    }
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
    let blockers = pursue(&settings, goal, flags.wait, |line| tracing::info!("{line}")).await?;
    if !blockers.is_empty() {
        let message = format_args!("not all is {outcome}: {}", joined(&blockers, "; "));
        return Err(Failure::new("blocked", message));
    }
    tracing::info!("{outcome}");
    output.document(&json!({}));
    Ok(())
}
