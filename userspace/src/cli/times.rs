//! Times as people type them: `10m`, `03:00`, `2026-12-25 03:00`, or RFC 3339.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp, civil};
use regex::Regex;

use super::values;
use crate::view::times::local_zone;

/// Captures an optional date, an optional time of day, and the rest, which names a zone.
const PATTERN: &str = r"^(?:([0-9]{4}-[0-9]{2}-[0-9]{2})[Tt ]*)?([0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)? *(.*)$";

#[derive(Clone, Debug)]
pub enum TimeArg {
    Ago(Duration),
    /// A time of day with no date. [`TimeArg::resolve`] chooses the day.
    OfDay(civil::Time, TimeZone),
    UnixNs(u64),
}

pub fn time(text: &str) -> Result<TimeArg> {
    parse(text, &local_zone())
}

fn parse(text: &str, local: &TimeZone) -> Result<TimeArg> {
    let text = text.trim();
    let ago =
        if text == "now" { "0" } else { text.trim_end_matches(" ago").trim_start_matches('-') };
    if humantime::parse_duration(ago).is_ok() {
        return values::duration(ago).map(TimeArg::Ago);
    }
    let unknown = || format!("`{text}` is not a time such as `10m`, `03:00` or `2026-12-25 03:00`");
    let parts = Regex::new(PATTERN)?.captures(text).with_context(unknown)?;
    let date = match parts.get(1) {
        Some(date) => Some(date.as_str().parse::<civil::Date>().ok().with_context(unknown)?),
        None => None,
    };
    let time = match parts.get(2) {
        Some(time) => Some(time_of_day(time.as_str()).with_context(unknown)?),
        None => None,
    };
    match (date, time) {
        (Some(date), time) => {
            unix_ns(date.to_datetime(time.unwrap_or_default()), &zone(&parts[3], local)?)
                .map(TimeArg::UnixNs)
        }
        (None, Some(time)) => Ok(TimeArg::OfDay(time, zone(&parts[3], local)?)),
        (None, None) => Err(anyhow!(unknown())),
    }
}

/// Accepts `3:00` as well as `03:00`, though jiff needs two digits for the hour.
fn time_of_day(text: &str) -> Option<civil::Time> {
    let padding = if text.find(':') == Some(1) { "0" } else { "" };
    format!("{padding}{text}").parse().ok()
}

impl TimeArg {
    /// The time in Unix nanoseconds. A time of day means its last occurrence at or before `latest_unix_ns`.
    pub fn resolve(&self, now_unix_ns: u64, latest_unix_ns: u64) -> Result<u64> {
        match self {
            Self::Ago(ago) => Ok(now_unix_ns.saturating_sub(ago.as_nanos() as u64)),
            Self::UnixNs(unix_ns) => Ok(*unix_ns),
            Self::OfDay(time, zone) => {
                let latest = zone.to_datetime(Timestamp::from_nanosecond(latest_unix_ns.into())?);
                let date = if *time <= latest.time() {
                    latest.date()
                } else {
                    latest.date().yesterday()?
                };
                unix_ns(date.to_datetime(*time), zone)
            }
        }
    }
}

fn unix_ns(time: civil::DateTime, zone: &TimeZone) -> Result<u64> {
    let timestamp = zone.to_ambiguous_timestamp(time).unambiguous().map_err(|_| {
        anyhow!("{time} came twice or never, as the clocks changed then; add an offset, such as `+01:00`")
    })?;
    let unix_ns = i64::try_from(timestamp.as_nanosecond()).ok().filter(|ns| *ns > 0);
    unix_ns.map(i64::cast_unsigned).with_context(|| format!("{time} is not between 1970 and 2262"))
}

/// The zone that `name` stands for. An abbreviation such as `IST` can mean several zones, so only
/// the local zone's own abbreviations are accepted.
fn zone(name: &str, local: &TimeZone) -> Result<TimeZone> {
    let unknown = || format!("`{name}` is not a zone such as `UTC`, `+01:00` or `Europe/Paris`");
    if name.is_empty() {
        return Ok(local.clone());
    } else if ["Z", "UTC", "GMT"].contains(&&*name.to_uppercase()) {
        return Ok(TimeZone::UTC);
    } else if name.starts_with(['+', '-']) {
        let epoch: Timestamp =
            format!("1970-01-01T00:00{name}").parse().ok().with_context(unknown)?;
        return Ok(TimeZone::fixed(Offset::from_seconds((-epoch.as_second()).try_into()?)?));
    }
    // One time in each quarter of the last year finds both standard time and summer time.
    let seasons =
        [0, 91, 182, 273].map(|days| Timestamp::now() - SignedDuration::from_hours(24 * days));
    let mut seasons = seasons.into_iter().map(|time| local.to_offset_info(time));
    if let Some(season) = seasons.find(|season| season.abbreviation().eq_ignore_ascii_case(name)) {
        return Ok(TimeZone::fixed(season.offset()));
    }
    ensure!(name.contains('/'), unknown());
    TimeZone::get(name).ok().with_context(unknown)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In Paris, at 09:00 on Christmas Day.
    fn check(text: &str) -> Result<String> {
        let now = "2026-12-25T08:00Z".parse::<Timestamp>()?.as_nanosecond() as u64;
        let unix_ns =
            parse(text, &TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3")?)?.resolve(now, now)?;
        Ok(Timestamp::from_nanosecond(unix_ns.into())?.to_string())
    }

    #[test]
    fn every_way_to_write_a_time_gives_the_same() {
        for text in [
            "6h",
            " 6h ago",
            "-6h",
            "03:00",
            "3:00",
            "03:00:00",
            "03:00 CET",
            "02:00 utc",
            "02:00Z",
            "04:00+02:00",
            "21:00 -0500",
            "2026-12-25 03:00",
            "2026-12-25T03:00:00",
            "2026-12-25 03:00:00 CET",
            "2026-12-25T02:00:00.000Z",
            "2026-12-25T07:30:00+05:30",
        ] {
            assert_eq!(check(text).unwrap(), "2026-12-25T02:00:00Z", "{text}");
        }
        assert_eq!(check("23:00").unwrap(), "2026-12-24T22:00:00Z");
        assert_eq!(check("2026-07-01").unwrap(), "2026-06-30T22:00:00Z");
        assert_eq!(check("now").unwrap(), "2026-12-25T08:00:00Z");
    }

    #[test]
    fn a_time_that_is_unclear_is_refused_with_the_reason() {
        for (text, reason) in [
            ("2026-10-25 02:30", "twice or never"),
            ("2026-03-29 02:30", "twice or never"),
            ("03:00 IST", "not a zone"),
            ("3:00 pm", "not a zone"),
            ("25:00", "not a time"),
            ("12/25 03:00", "not a time"),
            ("10", "not a time"),
            ("", "not a time"),
            ("1969-01-01", "between 1970"),
        ] {
            assert!(check(text).unwrap_err().to_string().contains(reason), "{text}");
        }
        assert_eq!(check("2026-10-25 02:30 CEST").unwrap(), "2026-10-25T00:30:00Z");
    }
}
