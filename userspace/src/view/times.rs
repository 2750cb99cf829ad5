//! Times for people: in the local zone, which is always named.

use std::env;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use cgmeter_model::{Period, TimeAxis};
use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};
use jiff::{Timestamp, ZonedDateTime};
use log::warn;

use super::figures::listed;

/// The file that gives the local zone if `TZ` is not set.
const LOCALTIME: &str = "/etc/localtime";

/// The zone to show times in. If the local one is set wrongly, that is UTC, with one warning.
pub fn local_zone() -> TimeZone {
    static ZONE: LazyLock<TimeZone> = LazyLock::new(|| {
        try_local_zone().unwrap_or_else(|err| {
            warn!("{err}; times are shown in UTC");
            TimeZone::UTC
        })
    });
    ZONE.clone()
}

/// The zone of `TZ`, or else of `/etc/localtime`. With neither it is UTC.
pub fn try_local_zone() -> Result<TimeZone> {
    if cfg!(test) {
        return Ok(TimeZone::UTC);
    }
    let system = TimeZone::try_system().ok();
    let Some(name) = env::var_os("TZ") else {
        let is_unset = Path::new(LOCALTIME).symlink_metadata().is_err();
        let zone = system.or(is_unset.then_some(TimeZone::UTC));
        return zone
            .with_context(|| format!("{LOCALTIME} cannot be read as a zone, and TZ is not set"));
    };
    let name = name.to_string_lossy();
    let zone = system.or_else(|| named_zone(name.trim_start_matches(':')));
    let zone = zone
        .with_context(|| format!("TZ is `{name}`, which is not a zone such as `Europe/Paris`"))?;
    // POSIX counts offsets westward, and takes what precedes one for the zone's name.
    let info = zone.to_offset_info(Timestamp::now());
    let poses_as_utc = is_name_of_utc(info.abbreviation()) && info.offset().seconds() != 0;
    ensure!(
        !poses_as_utc,
        "TZ is `{name}`, which POSIX reads as {}; name a zone such as `Europe/Paris`",
        offset(info.offset())
    );
    Ok(zone)
}

/// A zone such as `Europe/Paris`, from the system's files or else from the copy in the binary.
pub fn named_zone(name: &str) -> Option<TimeZone> {
    TimeZone::get(name).or_else(|_| TimeZoneDatabase::bundled().get(name)).ok()
}

pub fn is_name_of_utc(name: &str) -> bool {
    ["Z", "UTC", "GMT"].iter().any(|utc| utc.eq_ignore_ascii_case(name))
}

/// Formats an offset as in `+01:00`.
pub fn offset(offset: Offset) -> String {
    Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::fixed(offset)).strftime("%:z").to_string()
}

pub fn local(unix_ns: u64) -> ZonedDateTime {
    // Any 64-bit count of nanoseconds is within the range of `Timestamp`.
    Timestamp::from_nanosecond(unix_ns.into()).unwrap_or_default().to_zoned_datetime(local_zone())
}

/// Formats a time as in `03:00:10 CET`.
pub fn clock(unix_ns: u64) -> String {
    local(unix_ns).strftime("%T %Z").to_string()
}

/// Formats a time as in `2026-12-25 03:00:10 CET`, which `--at` accepts.
pub fn moment(unix_ns: u64) -> String {
    local(unix_ns).strftime("%F %T %Z").to_string()
}

/// Formats a period as in `2026-12-25 03:00:10 to 03:04:00 CET`.
pub fn period(Period { start_unix_ns, end_unix_ns }: Period) -> String {
    let start = local(start_unix_ns);
    let end = local(end_unix_ns);
    if start.date() == end.date() && start.offset() == end.offset() {
        format!("{} to {}", start.strftime("%F %T"), clock(end_unix_ns))
    } else {
        format!("{} to {}", moment(start_unix_ns), moment(end_unix_ns))
    }
}

/// Formats each section of an axis as a [`period`]. If there are many, only the ends are given.
pub fn axis(axis: &TimeAxis) -> String {
    match axis.sections() {
        sections @ [first, _, _, _, ..] => {
            let whole = sections.iter().copied().fold(*first, Period::union);
            format!("{}, in {} stretches", period(whole), sections.len())
        }
        sections => listed(sections.iter().copied().map(period).collect()),
    }
}
