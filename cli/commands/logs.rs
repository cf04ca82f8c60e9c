//! `tidewall logs`, and the following of output that `tidewall run` shares.

use std::io::Write;
use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use clap::{Args, value_parser};
use console::style;
use serde_json::json;
use shared::base::ids::{ReplicaId, ServiceName, Slot};
use shared::base::text::printable;
use shared::base::units::{Period, Timestamp};
use shared::wire::Problem;
use shared::wire::logs::{
    FollowRequest, LogQuery, MAX_LOG_LINES, ServiceLog, ServiceLogLine, source_name,
};
use transport::client::next_chunk;
use transport::routes::coordinator::{FollowServiceLogs, GetServiceLogs};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::flags::{ServiceOrSlot, service_or_slot};
use crate::output::{Output, complain};

/// Nothing is lost while a coordinator restarts, so that is worth waiting for.
const PATIENCE: Duration = Duration::from_secs(120);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct LogFlags {
    #[arg(value_name = "SERVICE[/SLOT]|JOB", value_parser = service_or_slot)]
    subject: ServiceOrSlot,
    /// Go on printing what comes, also from replicas that start later
    #[arg(long, short)]
    follow: bool,
    /// Only lines since a time, or from the last 10m, 2h and so on
    #[arg(long, value_name = "TIME", value_parser = since)]
    since: Option<Timestamp>,
    /// How many of the last lines to show [default: 100, or with --since 10000]
    #[arg(long, short = 'n', value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(..=MAX_LOG_LINES as i64))]
    tail: Option<u32>,
    /// Only this slot's replicas
    #[arg(long)]
    slot: Option<u32>,
    /// Only this run, of those that `tidewall job runs` lists
    #[arg(long, value_name = "ID", conflicts_with = "slot")]
    run: Option<ReplicaId>,
}

/// A time without a zone is in UTC, as the lines' own times are.
fn since(text: &str) -> Result<Timestamp, String> {
    let ago = text.parse::<Period>().map(|age| Timestamp::from(SystemTime::now()) - age);
    let at =
        ["", "Z", "T00:00Z"].iter().find_map(|end| format!("{}{end}", text.trim()).parse().ok());
    at.or(ago.ok()).ok_or_else(|| {
        "expected a duration such as 10m, or a time such as 2031-05-17T08:30:00Z".into()
    })
}

/// A program's output cannot drive the reader's terminal.
pub fn text_of(entry: &ServiceLogLine) -> String {
    printable(&console::strip_ansi_codes(&entry.line.text))
}

pub fn warn(log: &ServiceLog) {
    for warning in &log.warnings {
        complain(format_args!("warning: no log from {}", printable(warning)));
    }
}

/// Breaks once nobody reads the output.
fn show(service: &ServiceName, log: &ServiceLog, output: Output) -> ControlFlow<()> {
    let line = |entry: &ServiceLogLine| match output {
        Output::Json => format!("{}\n", json!(entry)),
        Output::Text => {
            let source = source_name(service, entry.slot, entry.replica);
            format!("{} {}\n", style(format!("{} {source}", entry.line.at)).dim(), text_of(entry))
        }
    };
    let text: String = log.lines.iter().map(line).collect();
    let written = std::io::stdout().write_all(text.as_bytes());
    match output {
        Output::Text => warn(log),
        Output::Json => {
            for it in &log.warnings {
                output.document(&json!({ "warning": it }));
            }
        }
    }
    written.map_or(ControlFlow::Break(()), ControlFlow::Continue)
}

pub async fn run(connection: &Connection, flags: LogFlags, output: Output) -> Result<(), Failure> {
    let LogFlags { subject, follow: is_following, since, tail, slot, run } = flags;
    let (service, slot) = (subject.service, slot.map(Slot).or(subject.slot));
    let most = tail.map(|count| count as usize).or(since.map(|_| MAX_LOG_LINES));
    let query = LogQuery { tail: most, since, slot, run };
    let log = connection.execute(GetServiceLogs::request(&service, &query)).await?;
    if tail.is_none() && log.lines.len() == MAX_LOG_LINES {
        complain(format_args!("warning: only the last {MAX_LOG_LINES} lines are shown"));
    }
    if let Some(at) = log.kept_since {
        complain(format_args!("warning: output from before {at} is not all kept"));
    }
    if output == Output::Json && !is_following {
        let document = json!({ "service": service, "lines": log.lines, "warnings": log.warnings });
        output.document(&document);
    } else if show(&service, &log, output).is_continue() && is_following {
        let request = FollowRequest { query, positions: log.positions };
        follow(connection, &service, request, |batch| show(&service, batch, output)).await?;
    }
    Ok(())
}

/// Until `take` breaks, or the run that is followed has ended.
pub async fn follow(
    connection: &Connection,
    service: &ServiceName,
    mut request: FollowRequest,
    mut take: impl FnMut(&ServiceLog) -> ControlFlow<()>,
) -> Result<(), Problem> {
    loop {
        let begun = connection.retry(PATIENCE, async |client| {
            client.open_stream(FollowServiceLogs::request(service, &request)).await
        });
        let (mut stream, mut pending) = (begun.await?, Vec::new());
        while let Ok(Some(chunk)) = next_chunk(&mut stream).await {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                pending.extend_from_slice(piece);
                if !piece.ends_with(b"\n") {
                    continue;
                }
                let mut batch: ServiceLog = serde_json::from_slice(&std::mem::take(&mut pending))
                    .map_err(|error| {
                    let detail = format_args!("cannot read the coordinator's stream: {error}");
                    Problem::new(shared::wire::ProblemCode::Internal, detail)
                })?;
                if take(&batch).is_break() || batch.is_complete {
                    return Ok(());
                }
                request.positions.append(&mut batch.positions);
                request.positions.retain(|id, _| !batch.gone.contains(id));
            }
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_takes_times_as_people_write_them() {
        for text in ["2031-05-17", "2031-05-17 00:00", "2031-05-17T02:00:00+02:00"] {
            assert_eq!(since(text).unwrap().to_string(), "2031-05-17T00:00:00.000Z");
        }
        let age = since("1s").unwrap().since(since("1h1s").unwrap());
        assert!((Period::seconds(3500)..=Period::seconds(3600)).contains(&age));
        assert!(["", "10", "yesterday", "-5m", "2031-13-01"].iter().all(|it| since(it).is_err()));
    }
}
