//! Time, CPU and memory, as people write them and as the fleet counts them.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{Invalid, quoted};
use crate::{invalid, serde_as_text};

/// A length of time, to the millisecond. Written as `1m30s`, also in JSON.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Period(u64);

impl Period {
    pub const ZERO: Self = Self(0);
    const MAX: Self = Self::seconds(3650 * 86_400);

    pub const fn milliseconds(count: u64) -> Self {
        Self(count)
    }

    pub const fn seconds(count: u64) -> Self {
        Self(count * 1000)
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    pub const fn duration(self) -> Duration {
        Duration::from_millis(self.0)
    }

    pub fn within(self, least: Self, most: Self) -> Result<Self, Invalid> {
        if (least..=most).contains(&self) {
            Ok(self)
        } else {
            Err(invalid!("{self} is out of range: use {least} to {most}"))
        }
    }
}

impl From<Duration> for Period {
    fn from(duration: Duration) -> Self {
        Self(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)).min(Self::MAX)
    }
}

impl FromStr for Period {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if text == "0" {
            return Ok(Self::ZERO);
        }
        let days = jiff::SpanRelativeTo::days_are_24_hours();
        let duration = (text.parse::<jiff::Span>().ok())
            .and_then(|span| span.to_duration(days).ok())
            .and_then(|signed| Duration::try_from(signed).ok())
            .filter(|duration| *duration <= Self::MAX.duration());
        duration.map(Self::from).ok_or_else(|| {
            invalid!(
                "{} is not a duration: give a number and a unit, such as \"500ms\", \"90s\" or \
                 \"1m30s\"",
                quoted(text)
            )
        })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        let mut left = self.0;
        for (size, unit) in
            [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")]
        {
            if left >= size {
                write!(f, "{}{unit}", left / size)?;
                left %= size;
            }
        }
        Ok(())
    }
}

serde_as_text!(Period, "A length of time, such as `500ms` or `1m30s`.");

/// A reading of a monotonic clock. Every timer and deadline uses this. The coordinator's goes on
/// from its last stored reading when it restarts.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(from = "u64", into = "u64")]
pub struct Moment(pub Duration);

/// From milliseconds.
impl From<u64> for Moment {
    fn from(count: u64) -> Self {
        Self(Duration::from_millis(count))
    }
}

impl From<Moment> for u64 {
    fn from(moment: Moment) -> Self {
        moment.0.as_millis().try_into().unwrap_or(Self::MAX)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later))
    }
}

impl Add<Period> for Moment {
    type Output = Self;

    fn add(self, later: Period) -> Self {
        self + later.duration()
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// Wall-clock time, for people to read and for the expiry of credentials. RFC 3339 in JSON.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub(crate) jiff::Timestamp);

impl From<std::time::SystemTime> for Timestamp {
    fn from(time: std::time::SystemTime) -> Self {
        Self(time.try_into().unwrap_or_default())
    }
}

impl Timestamp {
    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Period {
        Duration::try_from(self.0.duration_since(earlier.0)).map_or(Period::ZERO, Period::from)
    }

    pub fn unix_seconds(self) -> i64 {
        self.0.as_second()
    }
}

impl Add<Period> for Timestamp {
    type Output = Self;

    fn add(self, later: Period) -> Self {
        Self(self.0.checked_add(later.duration()).unwrap_or(jiff::Timestamp::MAX))
    }
}

impl Sub<Period> for Timestamp {
    type Output = Self;

    fn sub(self, earlier: Period) -> Self {
        Self(self.0.checked_sub(earlier.duration()).unwrap_or(jiff::Timestamp::MIN))
    }
}

/// Stops at zero.
impl Sub for Timestamp {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).try_into().unwrap_or_default()
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", self.0)
    }
}

impl FromStr for Timestamp {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse().map(Self).map_err(|_| invalid!("{} is not a time", quoted(text)))
    }
}

serde_as_text!(Timestamp, "A time, as in RFC 3339.");

/// Thousandths of a CPU.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(transparent)]
pub struct Cpu(pub u64);

impl FromStr for Cpu {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let (number, scale) = text.strip_suffix('m').map_or((text, 1000.0), |milli| (milli, 1.0));
        match number.trim().parse::<f64>().map(|number| number * scale) {
            Ok(milli) if milli == 0.0 || (1.0..=4_096_000.0).contains(&milli) => {
                Ok(Self(milli.round() as u64))
            }
            _ => Err(invalid!(
                "{} is not a CPU amount: use 0.001 to 4096, such as 0.25 or \"250m\"",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0 as f64 / 1000.0)
    }
}

/// Bytes. Every unit is binary: `M`, `MB`, `Mi` and `MiB` all mean 1,048,576.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(transparent)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        const MOST: f64 = (1u64 << 50) as f64;
        let text = text.trim();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let shift = match unit.to_ascii_lowercase().as_str() {
            "" if number == "0" => Some(0),
            "b" => Some(0),
            "k" | "kb" | "ki" | "kib" => Some(10),
            "m" | "mb" | "mi" | "mib" => Some(20),
            "g" | "gb" | "gi" | "gib" => Some(30),
            "t" | "tb" | "ti" | "tib" => Some(40),
            _ => None,
        };
        (shift.zip(number.trim().parse::<f64>().ok()))
            .map(|(shift, number)| number * (1u64 << shift) as f64)
            .filter(|bytes| (0.0..=MOST).contains(bytes))
            .map(|bytes| Self(bytes.round() as u64))
            .ok_or_else(|| {
                invalid!(
                    "{} is not a size: give a number and a unit, such as \"512M\" or \"1.5 GiB\"",
                    quoted(text)
                )
            })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let (shift, unit) =
            units.into_iter().find(|(shift, _)| self.0 >> shift > 0).unwrap_or((0, "B"));
        let amount = self.0 as f64 / (1u64 << shift) as f64;
        write!(f, "{}{unit}", (amount * 100.0).round() / 100.0)
    }
}

/// Room on a node: its capacity, or what a replica reserves of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    #[serde(rename = "millicpu")]
    pub cpu: Cpu,
    pub memory: Size,
}

impl Resources {
    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            cpu: Cpu(combine(self.cpu.0, other.cpu.0)),
            memory: Size(combine(self.memory.0, other.memory.0)),
        }
    }

    #[must_use]
    pub fn max(self, other: Self) -> Self {
        self.zip(other, u64::max)
    }

    #[must_use]
    pub fn min(self, other: Self) -> Self {
        self.zip(other, u64::min)
    }

    pub fn fits_in(self, room: Self) -> bool {
        self.cpu <= room.cpu && self.memory <= room.memory
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

/// Stops at zero.
impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

/// The ports that a node gives to replicas, both ends included. Written `20000-29999`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    pub fn new(first: u16, last: u16) -> Result<Self, Invalid> {
        if first < 1024 || first > last {
            return Err(invalid!("{first}-{last} is not a rising range of ports from 1024 up"));
        }
        Ok(Self { first, last })
    }

    pub fn ports(self) -> std::ops::RangeInclusive<u16> {
        self.first..=self.last
    }
}

impl FromStr for PortRange {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let ends = text.split_once('-').map(|(a, b)| (a.trim().parse(), b.trim().parse()));
        match ends {
            Some((Ok(first), Ok(last))) => Self::new(first, last),
            _ => Err(invalid!("{} is not a port range such as \"20000-29999\"", quoted(text))),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

serde_as_text!(PortRange, "Such as `20000-29999`, both ends included.");

/// The time, as the caller read it. Deadlines use `moment` alone.
#[derive(Debug, Clone, Copy, Default)]
pub struct Now {
    pub moment: Moment,
    pub wall: Timestamp,
}
