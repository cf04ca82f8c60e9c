//! Cron patterns: as windows, which are open during every minute that matches, and as timetables.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{Invalid, checked_text, joined, quoted};
use super::units::Timestamp;
use crate::invalid;

const MAX_PATTERN_BYTES: usize = 512;

fn parse(pattern: &str) -> Result<Cron, croner::CronError> {
    let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
    parser.sloppy_ranges(true).fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(pattern)
}

/// `form` says what `has_form` asks of its fields.
fn pattern(
    text: &str,
    kind: &str,
    has_form: fn(&[&str]) -> bool,
    form: &str,
    never: &str,
) -> Result<String, Invalid> {
    let refuse = |why: &dyn std::fmt::Display| invalid!("{} is not a {kind}: {why}", quoted(text));
    let fields: Vec<_> = text.split_whitespace().collect();
    if text.len() > MAX_PATTERN_BYTES || !text.is_ascii() {
        return Err(refuse(&format_args!("use up to {MAX_PATTERN_BYTES} ASCII characters")));
    } else if !has_form(&fields) {
        return Err(refuse(&format_args!(
            "give five fields (minute, hour, day, month, weekday), as in {form}"
        )));
    }
    let pattern = joined(fields, " ");
    let cron = parse(&pattern).map_err(|error| {
        // The parser puts its own name for the kind of error first.
        let text = error.to_string();
        let why = text.split_once(": ").map_or(&*text, |(_, why)| why);
        refuse(&why.trim_end_matches('.').to_lowercase())
    })?;
    let start = TimeZone::UTC.to_datetime(jiff::Timestamp::UNIX_EPOCH);
    cron.find_next_occurrence(&start, true).map_err(|_| refuse(&never))?;
    Ok(pattern)
}

checked_text!(Pattern, |text| {
    pattern(text, "window", |fields| fields.len() == 5, "\"* 1-4 * * tue\"", "it would never open")
});

checked_text!(
    /// Five fields, six with seconds first, or a name such as `@daily`.
    JobPattern,
    |text| {
        let has_form = |fields: &[&str]| match fields {
            [name] => name.starts_with('@'),
            _ => (5..=6).contains(&fields.len()),
        };
        pattern(text, "schedule", has_form, "\"30 2 * * *\"", "it would never be due")
    }
);

fn zone_or_utc(name: Option<&ZoneName>) -> TimeZone {
    name.and_then(|name| zone(name.as_str())).unwrap_or(TimeZone::UTC)
}

fn next_after(pattern: &str, zone: Option<&ZoneName>, at: Timestamp) -> Option<Timestamp> {
    let second = jiff::Timestamp::from_second(at.0.as_second()).ok()?;
    let from = second.to_zoned_datetime(zone_or_utc(zone));
    Some(Timestamp(parse(pattern).ok()?.find_next_occurrence(&from, false).ok()?.timestamp()))
}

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
    pub fn is_open(&self, at: Timestamp) -> bool {
        let local = zone_or_utc(self.zone.as_ref()).to_datetime(at.0);
        let minute = local.date().at(local.hour(), local.minute(), 0, 0);
        parse(self.pattern.as_str()).and_then(|cron| cron.is_time_matching(&minute)) == Ok(true)
    }

    pub fn opens_after(&self, at: Timestamp) -> Option<Timestamp> {
        next_after(self.pattern.as_str(), self.zone.as_ref(), at)
    }
}

impl std::fmt::Display for Window {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { pattern, zone } = self;
        write!(f, "\"{pattern}\" ({})", zone.as_ref().map_or("UTC", ZoneName::as_str))
    }
}

/// A time of day is due once on the days on which the clocks change: a skipped one when the gap
/// ends, and a repeated one at its first pass. A pattern with `*` or a step follows real time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Timetable {
    pub pattern: JobPattern,
    /// UTC, if there is none.
    pub zone: Option<ZoneName>,
}

impl Timetable {
    pub fn due_after(&self, at: Timestamp) -> Option<Timestamp> {
        next_after(self.pattern.as_str(), self.zone.as_ref(), at).filter(|due| *due > at)
    }
}

impl std::fmt::Display for Timetable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { pattern, zone } = self;
        write!(f, "{pattern} ({})", zone.as_ref().map_or("UTC", ZoneName::as_str))
    }
}
