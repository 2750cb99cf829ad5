//! Times as people type them, and as other tools print them. Text that has two readings is refused.
//!
//! Libraries that follow GNU `date` do not fit. They take `IST` and `CST` for one of their meanings,
//! and return a finished time, while here a missing day or year depends on the data that is read.

mod calendar;
#[cfg(test)]
mod tests;
mod zones;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp, civil};

use self::calendar::{Day, DayOfYear, Written};
use super::values;
use crate::view::times::{offset, try_local_zone};

/// The digits of a Unix time in seconds, milliseconds, microseconds and nanoseconds, from 2001 on.
const UNIX_DIGITS: [usize; 4] = [10, 13, 16, 19];

/// A number without `@` that lies further ahead is no Unix time, but perhaps a date such as `2026122503`.
const MOST_AHEAD: SignedDuration = SignedDuration::from_hours(365 * 24);

#[derive(Clone, Debug)]
pub enum TimeArg {
    Ago(Duration),
    /// A time with no date. [`TimeArg::resolve`] chooses the day.
    OfDay(TimeOfDay),
    /// A time whose date has no year. [`TimeArg::resolve`] chooses the year.
    OfYear(DayOfYear, Option<civil::Time>, TimeZone),
    UnixNs(u64),
}

#[derive(Clone, Debug)]
pub struct TimeOfDay {
    time: civil::Time,
    zone: TimeZone,
}

/// Gives the local zone. It is asked only if needed, so a wrong `TZ` stops only the times that rest on it.
type LocalZone<'a> = &'a dyn Fn() -> Result<TimeZone>;

pub fn time(text: &str) -> Result<TimeArg> {
    parse(text, &try_local_zone, Timestamp::now())
}

fn parse(text: &str, local: LocalZone, now: Timestamp) -> Result<TimeArg> {
    let text = text.trim();
    if let Some(ago) = duration_ago(text) {
        return values::duration(ago).map(TimeArg::Ago);
    }
    if let Some(timestamp) = unix_time(text, now) {
        return unix_ns(timestamp).map(TimeArg::UnixNs);
    }
    let Written { day, time, zone } = calendar::parse(text)?;
    let zone = zones::parse(&zone, local, now)?;
    let date = match day {
        None => return Ok(TimeArg::OfDay(TimeOfDay { time: time.unwrap_or_default(), zone })),
        Some(Day::OfYear(day)) => return Ok(TimeArg::OfYear(day, time, zone)),
        Some(Day::Today) => zone.to_datetime(now).date(),
        Some(Day::Yesterday) => zone.to_datetime(now).date().yesterday()?,
        Some(Day::Date(date)) => date,
    };
    on_date(date, time, &zone).map(TimeArg::UnixNs)
}

/// The duration in `10m`, `-10m`, `10m ago`, `now-10m` or `now`.
fn duration_ago(text: &str) -> Option<&str> {
    let duration = match text.strip_prefix("now").map(str::trim_start) {
        Some("") => "0",
        Some(rest) => rest.strip_prefix('-')?,
        None => text.trim_end_matches(" ago").trim_start_matches('-'),
    };
    humantime::parse_duration(duration).is_ok().then_some(duration.trim())
}

/// A count since 1970, with or without `@`. Its digits tell its unit.
fn unix_time(text: &str, now: Timestamp) -> Option<Timestamp> {
    let count = text.strip_prefix('@').unwrap_or(text);
    let (whole, fraction) = count.split_once('.').unwrap_or((count, ""));
    let digits = format!("{whole}{fraction}");
    if !UNIX_DIGITS.contains(&whole.len()) || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    // In each unit the first ten digits are the seconds, so nineteen are the nanoseconds.
    let timestamp = Timestamp::from_nanosecond(format!("{digits:0<19.19}").parse().ok()?).ok()?;
    (text.starts_with('@') || timestamp.duration_since(now) <= MOST_AHEAD).then_some(timestamp)
}

impl TimeArg {
    /// The time in Unix nanoseconds. A missing day or year is the last that fits, up to `latest_unix_ns`.
    pub fn resolve(&self, now_unix_ns: u64, latest_unix_ns: u64) -> Result<u64> {
        match self {
            Self::Ago(ago) => Ok(now_unix_ns.saturating_sub(ago.as_nanos() as u64)),
            Self::UnixNs(unix_ns) => Ok(*unix_ns),
            Self::OfDay(time) => time.last_until(latest_unix_ns),
            Self::OfYear(day, time, zone) => {
                let latest = zone.to_datetime(timestamp(latest_unix_ns)?).date();
                on_date(day.last_until(latest)?, *time, zone)
            }
        }
    }
}

impl TimeOfDay {
    /// Its last occurrence at or before `latest_unix_ns`.
    fn last_until(&self, latest_unix_ns: u64) -> Result<u64> {
        let Self { time, zone } = self;
        let latest = timestamp(latest_unix_ns)?;
        let date = zone.to_datetime(latest).date();
        let has_come = zone.to_ambiguous_timestamp(date.to_datetime(*time)).compatible()? <= latest;
        on_date(if has_come { date } else { date.yesterday()? }, Some(*time), zone)
    }

    /// Its first occurrence at or after `earliest_unix_ns`.
    pub fn first_from(&self, earliest_unix_ns: u64) -> Result<u64> {
        let Self { time, zone } = self;
        let earliest = timestamp(earliest_unix_ns)?;
        let date = zone.to_datetime(earliest).date();
        let is_over = zone.to_ambiguous_timestamp(date.to_datetime(*time)).later()? < earliest;
        on_date(if is_over { date.tomorrow()? } else { date }, Some(*time), zone)
    }
}

/// That time of that day in Unix nanoseconds, or with no time, the day's start.
fn on_date(date: civil::Date, time: Option<civil::Time>, zone: &TimeZone) -> Result<u64> {
    let candidates = zone.to_ambiguous_timestamp(date.to_datetime(time.unwrap_or_default()));
    match (time, candidates.offset()) {
        (Some(time), AmbiguousOffset::Fold { before, after }) => bail!(
            "{date} {time} came twice, as the clocks went back; add `{}` for the first or `{}` for \
             the second",
            offset(before),
            offset(after)
        ),
        (Some(time), AmbiguousOffset::Gap { .. }) => {
            bail!("{date} {time} never came, as the clocks went forward")
        }
        _ => unix_ns(candidates.compatible()?),
    }
}

fn timestamp(unix_ns: u64) -> Result<Timestamp> {
    Ok(Timestamp::from_nanosecond(unix_ns.into())?)
}

fn unix_ns(timestamp: Timestamp) -> Result<u64> {
    let unix_ns = i64::try_from(timestamp.as_nanosecond()).ok().filter(|ns| *ns > 0);
    unix_ns
        .map(i64::cast_unsigned)
        .with_context(|| format!("{timestamp} is not between 1970 and 2262"))
}
