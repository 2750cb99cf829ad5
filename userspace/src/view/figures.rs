//! Numbers and times, short enough to read at a glance.

use std::time::{Duration, UNIX_EPOCH};

use cgmeter_model::{Blamed, Buckets, Period};

const SECOND_NS: u64 = 1_000_000_000;
const MINUTE_S: u64 = 60;
const HOUR_S: u64 = 60 * MINUTE_S;
const DAY_S: u64 = 24 * HOUR_S;

/// A smaller share rounds to less than 10%, so it needs a decimal to have two digits.
const TWO_DIGIT_SHARE: f64 = 0.0995;

/// A coverage from here up rounds to 100%.
const FULL_COVERAGE: f64 = 0.995;

/// A count below this is written in full, which is no longer than `10.0k`.
const LEAST_SCALED_COUNT: u64 = 10_000;

/// Formats a time in RFC 3339.
pub fn time(unix_ns: u64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(unix_ns)).to_string()
}

pub fn period_json(period: Period) -> serde_json::Value {
    serde_json::json!({ "start": time(period.start_unix_ns), "end": time(period.end_unix_ns) })
}

pub fn percent(share: f64) -> String {
    let decimals = if share < TWO_DIGIT_SHARE { 1 } else { 0 };
    format!("{:.decimals$}%", 100.0 * share)
}

/// Whether a coverage is far enough below 100% to be worth showing.
pub fn is_partial(coverage: f64) -> bool {
    coverage < FULL_COVERAGE
}

pub fn count(count: u64) -> String {
    if count < LEAST_SCALED_COUNT {
        count.to_string()
    } else {
        scaled(count, &["", "k", "M", "G", "T", "P"])
    }
}

/// The ending of a regular noun that follows `count`.
pub fn plural(count: u64) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// Formats a duration as in `34.5ms` or `3m20s`. It has at most two units.
pub fn duration(ns: u64) -> String {
    let seconds = ns.saturating_add(SECOND_NS / 2) / SECOND_NS;
    let parts = if seconds < 2 * MINUTE_S {
        return scaled(ns, &["ns", "µs", "ms", "s"]);
    } else if seconds < HOUR_S {
        [(seconds / MINUTE_S, "m"), (seconds % MINUTE_S, "s")]
    } else if seconds < 2 * DAY_S {
        [(seconds / HOUR_S, "h"), (seconds % HOUR_S / MINUTE_S, "m")]
    } else {
        [(seconds / DAY_S, "d"), (seconds % DAY_S / HOUR_S, "h")]
    };
    let nonzero = parts.into_iter().filter(|(count, _)| *count != 0);
    nonzero.map(|(count, unit)| format!("{count}{unit}")).collect()
}

/// Formats a quantile of waits for a table. Outside the histogram's range it is only a bound.
pub fn quantile(ns: u64) -> String {
    bounded(ns, "<", ">")
}

/// Formats a quantile of waits for a sentence.
pub fn quantile_in_words(ns: u64) -> String {
    bounded(ns, "under ", "over ")
}

fn bounded(ns: u64, under: &str, over: &str) -> String {
    match ns {
        ..=Buckets::SHORTEST_NS => format!("{under}{}µs", Buckets::SHORTEST_NS / 1000),
        Buckets::LONGEST_NS.. => format!("{over}{}", duration(ns)),
        _ => duration(ns),
    }
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes, &["B", "kB", "MB", "GB", "TB"])
}

/// Gives three significant digits, in the largest of `units` that keeps the number at 1 or more.
fn scaled(value: u64, units: &[&str]) -> String {
    // Each bound below is the least value that rounds up to one more digit.
    let mut value = value as f64;
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    let decimals = if unit == 0 || value >= 99.95 {
        0
    } else if value >= 9.995 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}{}", units[unit])
}

/// Draws a bar of `width` characters, filled from the left.
pub fn bar(share: f64, width: usize) -> String {
    let filled = (share.clamp(0.0, 1.0) * width as f64).round() as usize;
    "█".repeat(filled) + &"░".repeat(width - filled)
}

/// A culprit's title, or a cause in brackets so that it cannot be taken for a title.
pub fn blamed(blamed: Blamed<'_>) -> String {
    if let Blamed::Culprit(workload) = blamed {
        return workload.title();
    }
    let label = match blamed.cause() {
        "self" => "(itself)",
        "throttled" => "(quota)",
        "limit" => "(limit)",
        "other_workloads" => "(others)",
        _ => "(unknown)",
    };
    label.to_owned()
}

/// Joins the items as in "a, b and c".
pub fn listed(mut items: Vec<String>) -> String {
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
