//! Times for people: in the local zone, which is always named.

use cgmeter_model::Period;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

/// The zone of `TZ` or `/etc/localtime`, or else UTC.
pub fn local_zone() -> TimeZone {
    if cfg!(test) { TimeZone::UTC } else { TimeZone::try_system().unwrap_or(TimeZone::UTC) }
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
