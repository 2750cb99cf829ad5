//! Numbers and times, short enough to read at a glance.

use std::time::{Duration, UNIX_EPOCH};

use cgmeter_model::{Blamed, Field, Period, Usage};

/// In RFC 3339.
pub fn time(unix_ns: u64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(unix_ns)).to_string()
}

pub fn period_json(period: Period) -> serde_json::Value {
    serde_json::json!({ "start": time(period.start_unix_ns), "end": time(period.end_unix_ns) })
}

pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.0995), 100.0 * share)
}

/// Whether a coverage is short enough of the whole to be worth showing.
pub fn is_partial(coverage: f64) -> bool {
    coverage < 0.995
}

pub fn count(count: u64) -> String {
    if count < 10_000 { count.to_string() } else { scaled(count, &["", "k", "M", "G", "T", "P"]) }
}

pub fn duration(ns: u64) -> String {
    let seconds = ns.saturating_add(500_000_000) / 1_000_000_000;
    let (large, small) = match seconds {
        ..120 => return scaled(ns, &["ns", "µs", "ms", "s"]),
        120..3600 => ((seconds / 60, "m"), (seconds % 60, "s")),
        3600..172_800 => ((seconds / 3600, "h"), (seconds / 60 % 60, "m")),
        172_800.. => ((seconds / 86_400, "d"), (seconds / 3600 % 24, "h")),
    };
    let parts = [large, small].into_iter().filter(|(count, _)| *count != 0);
    parts.map(|(count, unit)| format!("{count}{unit}")).collect()
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes, &["B", "kB", "MB", "GB", "TB"])
}

/// Three significant digits, in the largest of `units` that keeps the number at 1 or more.
fn scaled(value: u64, units: &[&str]) -> String {
    let (mut value, mut unit) = (value as f64, 0);
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals =
        if unit == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

/// `width` characters, filled from the left.
pub fn bar(share: f64, width: usize) -> String {
    let filled = (share.clamp(0.0, 1.0) * width as f64).round() as usize;
    "█".repeat(filled) + &"░".repeat(width - filled)
}

/// A culprit's title, or a cause as it stands in a list of those.
pub fn blamed(blamed: Blamed<'_>) -> String {
    match blamed {
        Blamed::Culprit(workload) => return workload.title(),
        Blamed::Cause(_) => match blamed.cause() {
            "self" => "(itself)",
            "throttled" => "(quota)",
            "limit" => "(limit)",
            "other_workloads" => "(others)",
            _ => "(unknown)",
        },
    }
    .to_owned()
}

/// What the opt-in sources gave that is not zero, each as in `read bytes 4.10MB`.
pub fn resources(usage: &Usage) -> Vec<String> {
    let describe = |(field, value): (Field, u64)| {
        let value = match field.unit() {
            "s" => duration(value),
            "By" => bytes(value),
            _ => count(value),
        };
        format!("{} {value}", field.name().replace("_ns", "_time").replace('_', " "))
    };
    usage.resources().filter(|(_, value)| *value != 0).map(describe).collect()
}

/// "a, b and c".
pub fn listed(mut items: Vec<String>) -> String {
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
