//! Follows an operation to its end: a live bar on a terminal, plain lines elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use console::style;
use indicatif::{ProgressBar, ProgressStyle};
use shared::api::requests::WatchQuery;
use shared::api::status::{Failure as OperationFailure, OperationState, OperationStatus};
use shared::base::backoff::Backoff;
use shared::base::ids::EventId;
use shared::base::text::{joined, printable};
use shared::base::units::Period;
use shared::wire::tally::RequestCounts;
use transport::routes::coordinator::WatchOperation;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::{Output, print};

/// The operation is durable, so a coordinator that restarts is worth waiting for.
const PATIENCE: Duration = Duration::from_secs(120);
/// After which another coordinator is asked, in case this one is paused or cut off.
const STALL: Duration = Duration::from_secs(4);
const REFRESH: Period = Period::milliseconds(500);
/// Without a terminal, a wait is mentioned once it has lasted this long, and then ever more rarely.
const REMINDERS: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));

struct Display {
    bar: Option<ProgressBar>,
    began: Instant,
    last_line: Instant,
    reminder_count: u32,
}

impl Display {
    fn new() -> Self {
        let bar = (std::io::stdout().is_terminal() && std::io::stderr().is_terminal()).then(|| {
            let look = ProgressStyle::with_template(
                "{spinner:.cyan} {bar:20.green/dim} {pos}/{len} {wide_msg}",
            );
            let bar = ProgressBar::new(0)
                .with_style(look.expect("the template is valid").progress_chars("━━─"));
            bar.enable_steady_tick(Duration::from_millis(100));
            bar
        });
        Self { bar, began: Instant::now(), last_line: Instant::now(), reminder_count: 0 }
    }

    fn line(&mut self, text: &str) {
        let time = format!("{:>7.2}s", self.began.elapsed().as_secs_f64());
        let line = format!("{}  {}", style(time).dim(), printable(text));
        match &self.bar {
            Some(bar) => bar.suspend(|| print(line)),
            None => print(line),
        }
        self.last_line = Instant::now();
    }

    fn update(&mut self, operation: &OperationStatus) {
        for event in &operation.events {
            self.line(&event.message);
            self.reminder_count = 0;
        }
        let waiting = operation.waits.first().map(|wait| format!("waiting for {wait}"));
        if let Some(bar) = &self.bar {
            bar.set_length(operation.slot_count as u64);
            bar.set_position(operation.done_count as u64);
            bar.set_message(printable(&waiting.unwrap_or_default()));
        } else if let Some(waiting) = waiting
            .filter(|_| self.last_line.elapsed() >= REMINDERS.pause_after(self.reminder_count))
        {
            self.line(&waiting);
            self.reminder_count += 1;
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}

/// Leaves the last known state, with all its events, in `operation`.
pub async fn watch(
    connection: &Connection,
    operation: &mut OperationStatus,
    output: Output,
) -> Result<(), Failure> {
    let id = operation.id;
    let mut display = (output == Output::Text).then(Display::new);
    if let Some(display) = &mut display {
        display.update(operation);
    }
    while !operation.state.has_ended() {
        let after = operation.events.last().map_or(EventId(0), |event| event.id);
        let query = WatchQuery { after: Some(after), wait: Some(REFRESH) };
        let mut request = WatchOperation::request(&id, &query);
        if connection.client.addresses().are_several() {
            request = request.timeout(STALL);
        }
        let news = connection.execute_within(PATIENCE, request).await;
        let news = news.map_err(|problem| {
            Failure::new("unavailable", format_args!("lost sight of operation {id}: {problem}"))
        })?;
        if let Some(display) = &mut display {
            display.update(&news);
        }
        let mut events = std::mem::take(&mut operation.events);
        events.extend_from_slice(&news.events);
        *operation = OperationStatus { events, ..news };
    }
    Ok(())
}

/// Follows it, and ends as it did.
pub async fn to_the_end(
    connection: &Connection,
    operation: &mut OperationStatus,
    output: Output,
) -> Result<(), Failure> {
    let began = Instant::now();
    watch(connection, operation, output).await?;
    if operation.state == OperationState::Failed
        && let Some(failure) = &operation.failure
    {
        return Err(explain(operation, failure));
    }
    let cuts = operation.cuts.describe().map(|cuts| format!(", but {}", style(cuts).yellow()));
    output.say(format_args!(
        "{} in {:.2}s{}.{}",
        style("Done").green().bold(),
        began.elapsed().as_secs_f64(),
        cuts.unwrap_or_default(),
        describe_traffic(operation).map(|text| format!(" {text}")).unwrap_or_default()
    ));
    Ok(())
}

/// `None` if the proxies saw no request.
pub fn describe_traffic(operation: &OperationStatus) -> Option<String> {
    let RequestCounts { served, failed, queued, longest_wait_ms, partial } =
        operation.traffic.filter(|it| it.served > 0 || it.failed > 0 || it.queued > 0)?;
    let wait =
        (queued > 0).then(|| format!(" for at most {}", Period::milliseconds(longest_wait_ms)));
    let gap = if partial { "; not every proxy's count is in that" } else { "" };
    let wait = wait.unwrap_or_default();
    Some(format!("Requests: {served} served, {failed} failed, {queued} queued{wait}{gap}."))
}

fn explain(operation: &OperationStatus, failure: &OperationFailure) -> Failure {
    let mut details = Vec::new();
    if !failure.output.is_empty() {
        details.push("Its last output:".to_owned());
        details.extend(failure.output.iter().map(|line| format!("  | {}", printable(line))));
    }
    details.push(describe_rollback(operation));
    details.extend(operation.cuts.describe().map(|cuts| format!("On the way, {cuts}.")));
    details.extend(describe_traffic(operation));
    let message = format_args!("operation {} failed: {}", operation.id, failure.reason);
    Failure::new("operation_failed", message).with_details(details.join("\n"))
}

/// How far the roll-back of an operation that has failed got.
pub fn describe_rollback(operation: &OperationStatus) -> String {
    let (failure, targets) = (operation.failure.as_ref(), joined(&operation.targets, ", "));
    let leftovers = failure.into_iter().flat_map(|failure| &failure.leftovers);
    let left = joined(leftovers.map(|wait| format!("\n  {}", printable(wait))), "");
    if failure.is_some_and(|failure| !failure.rolled_back) {
        format!("Nothing was rolled back; see `tidewall status`.{left}")
    } else if left.is_empty() {
        format!("Rolled back: {targets}.")
    } else {
        format!("The roll-back of {targets} has not finished. What is left:{left}")
    }
}
