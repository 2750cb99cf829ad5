//! The fixtures that need the command line.

use cgmeter_events::Selection;
use cgmeter_testing::unpacked;
use clap::{Args, FromArgMatches};

use crate::cli::EventArgs;

/// What the event flags `flags` select, on the test data's sysfs root for `model`.
pub fn selection(model: &str, flags: &str) -> Selection {
    let command = EventArgs::augment_args(clap::Command::new("test")).no_binary_name(true);
    let matches = command.get_matches_from(flags.split_whitespace());
    let mut args = EventArgs::from_arg_matches(&matches).unwrap();
    args.tables.sysfs_root = unpacked("sysfs").join("sysfs").join(model);
    args.select().unwrap()
}

/// The sample interval, in which the first row's waits are mostly of no length, and otherwise of 40 s.
pub fn with_extreme_waits() -> cgmeter_model::Interval {
    let mut interval = cgmeter_testing::sample::interval();
    let row = &mut interval.rows[0];
    row.usage.waits.fill(0);
    row.usage.waits[0] = 90;
    row.usage.waits[interval.schema.buckets.bounds_ns().len()] = 10;
    row.details.longest_wait_ns = Some(40_000_000_000);
    interval
}
