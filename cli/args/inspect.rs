//! The commands that reach into replicas: `logs` and `exec`.

use std::time::SystemTime;

use clap::{Args, value_parser};
use shared::base::ids::{ReplicaId, ServiceName, Slot};
use shared::base::units::{Period, Timestamp};
use shared::wire::logs::MAX_LOG_LINES;

/// A service, or one of its slots.
#[derive(Clone)]
pub struct Subject {
    pub service: ServiceName,
    pub slot: Option<Slot>,
}

fn subject(text: &str) -> Result<Subject, String> {
    let (service, slot) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
    let slot = slot.map(|slot| slot.parse().map(Slot)).transpose();
    Ok(Subject {
        service: service.parse().map_err(|why: shared::base::text::Invalid| why.0)?,
        slot: slot.map_err(|_| "expected SERVICE or SERVICE/SLOT, such as web/1")?,
    })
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

#[derive(Args)]
pub struct LogFlags {
    #[arg(value_name = "SERVICE[/SLOT]|JOB", value_parser = subject)]
    pub subject: Subject,
    /// Go on printing what comes, also from replicas that start later
    #[arg(long, short)]
    pub follow: bool,
    /// Only lines since a time, or from the last 10m, 2h and so on
    #[arg(long, value_name = "TIME", value_parser = since)]
    pub since: Option<Timestamp>,
    /// How many of the last lines to show [default: 100, or with --since 10000]
    #[arg(long, short = 'n', value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(..=MAX_LOG_LINES as i64))]
    pub tail: Option<u32>,
    /// Only this slot's replicas
    #[arg(long)]
    pub slot: Option<u32>,
    /// Only this run, of those that `tidewall job runs` lists
    #[arg(long, value_name = "ID", conflicts_with = "slot")]
    pub run: Option<ReplicaId>,
}

#[derive(Args)]
pub struct ExecFlags {
    /// Without a slot, the first that serves
    #[arg(value_name = "SERVICE[/SLOT]", value_parser = subject)]
    pub subject: Subject,
    /// There is no shell, unless you name one
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
    /// Give it pipes, even if this is a terminal
    #[arg(long, short = 'T')]
    pub no_tty: bool,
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
