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
