//! Cron patterns, read as windows: open during every minute that matches.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::invalid;
use crate::text::{Invalid, checked_text, joined, quoted};
use crate::units::Timestamp;

const MAX_PATTERN_BYTES: usize = 512;

fn parse(pattern: &str) -> Result<Cron, croner::CronError> {
    let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
    parser.sloppy_ranges(true).build().parse(pattern)
}

fn pattern(text: &str) -> Result<String, Invalid> {
    let refuse = |why: &dyn std::fmt::Display| invalid!("{} is not a window: {why}", quoted(text));
    let fields: Vec<_> = text.split_whitespace().collect();
    if text.len() > MAX_PATTERN_BYTES || !text.is_ascii() {
        return Err(refuse(&format_args!("use up to {MAX_PATTERN_BYTES} ASCII characters")));
    } else if fields.len() != 5 {
        return Err(refuse(
            &"give five fields (minute, hour, day, month, weekday), as in \"* 1-4 * * tue\"",
        ));
    }
    let pattern = joined(fields, " ");
    let cron = parse(&pattern).map_err(|error| {
        // The parser puts its own name for the kind of error first.
        let text = error.to_string();
        let why = text.split_once(": ").map_or(&*text, |(_, why)| why);
        refuse(&why.trim_end_matches('.').to_lowercase())
    })?;
    let start = TimeZone::UTC.to_datetime(jiff::Timestamp::UNIX_EPOCH);
    cron.find_next_occurrence(&start, true).map_err(|_| refuse(&"it would never open"))?;
    Ok(pattern)
}

checked_text!(Pattern, pattern);

/// The database is built in, so that the CLI and the coordinator agree whatever their hosts have.
fn zone(name: &str) -> Option<TimeZone> {
    TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown())
}

checked_text!(ZoneName, |text| {
    let known = zone(text.trim()).and_then(|zone| zone.iana_name().map(str::to_owned));
    known.ok_or_else(|| {
        invalid!("{} is not a time zone such as \"Europe/Berlin\" or \"UTC\"", quoted(text))
    })
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    pub pattern: Pattern,
    /// UTC, if there is none.
    pub zone: Option<ZoneName>,
}

impl Window {
    fn zone(&self) -> TimeZone {
        self.zone.as_ref().and_then(|name| zone(name.as_str())).unwrap_or(TimeZone::UTC)
    }

    pub fn is_open(&self, at: Timestamp) -> bool {
        let local = self.zone().to_datetime(at.0);
        let minute = local.date().at(local.hour(), local.minute(), 0, 0);
        parse(self.pattern.as_str()).and_then(|cron| cron.is_time_matching(&minute)) == Ok(true)
    }

    pub fn opens_after(&self, at: Timestamp) -> Option<Timestamp> {
        let cron = parse(self.pattern.as_str()).ok()?;
        let second = jiff::Timestamp::from_second(at.0.as_second()).ok()?;
        let next = cron.find_next_occurrence(&second.to_zoned_datetime(self.zone()), false).ok()?;
        Some(Timestamp(next.timestamp()))
    }
}

impl std::fmt::Display for Window {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "\"{}\" ({})", self.pattern, self.zone.as_ref().map_or("UTC", ZoneName::as_str))
    }
}
