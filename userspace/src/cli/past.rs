//! The arguments for making a recording, and those of the commands that read recorded intervals.

use std::path::PathBuf;
use std::time::Duration;

use cgmeter_store::{Location, RecordSettings};
use clap::Args;
use globset::Glob;

use super::times::{self, TimeArg};
use super::{ReportFormat, values};

#[derive(Args)]
pub struct RecordArgs {
    /// Keep every interval in this folder, for --from
    #[arg(long, value_name = "DIR")]
    pub record: Option<PathBuf>,

    /// The most that the folder may take; the oldest intervals go first
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = values::record_bytes)]
    record_size: u64,

    /// Also drop the intervals that are older than this, such as `7d`
    #[arg(long, value_name = "D", value_parser = values::record_age)]
    record_age: Option<Duration>,

    /// The permissions of its files; 640 lets the folder's group read them
    #[arg(long, value_name = "MODE", default_value = "600", value_parser = values::record_mode)]
    record_mode: u32,
}

#[derive(Args)]
pub struct FromArgs {
    /// Read an agent's --listen address, a recording's folder or a saved file [default, for the past: /var/lib/cgmeter]
    #[arg(long, value_name = "SOURCE", value_parser = values::location)]
    pub from: Option<Location>,

    /// Send the agent the token in this file, to also get process names, PIDs and stacks [default, for an agent on this host: /etc/cgmeter/token]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct PeriodArgs {
    /// The start: `10m` (ago), `03:00`, `2026-12-25 03:00` or RFC 3339, in local time unless a zone is given
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::time)]
    pub since: Option<TimeArg>,

    /// The end
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::time)]
    pub until: Option<TimeArg>,

    /// The middle of a stretch of --duration
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::time, conflicts_with_all = ["since", "until"])]
    pub at: Option<TimeArg>,
}

/// For `save` and `report`.
#[derive(Args)]
pub struct ExtractArgs {
    #[command(flatten)]
    pub source: FromArgs,

    #[command(flatten)]
    pub period: PeriodArgs,

    /// The length, unless both --since and --until are given [default: 10m with --at, or else all that there is]
    #[arg(long, value_name = "D", value_parser = values::interval)]
    pub duration: Option<Duration>,

    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
}

#[derive(Args)]
pub struct SaveArgs {
    #[command(flatten)]
    pub extract: ExtractArgs,

    /// Save only the workloads whose paths match, and those below them
    #[arg(long, value_name = "GLOB", value_parser = values::cgroup_glob)]
    pub include: Vec<Glob>,

    /// Leave out the workloads whose paths match, and those below them
    #[arg(long, value_name = "GLOB", value_parser = values::cgroup_glob)]
    pub exclude: Vec<Glob>,
}

#[derive(Args)]
pub struct DiffArgs {
    /// Compare only this, named as for `why`
    pub workload: Option<String>,

    #[command(flatten)]
    pub source: FromArgs,

    /// The time of the change: `10m` (ago), `03:00`, `2026-12-25 03:00` or RFC 3339
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::time, required_unless_present = "against")]
    pub at: Option<TimeArg>,

    /// How long before and after it to compare [default: 10m, or with no --at all of each source]
    #[arg(long, value_name = "D", value_parser = values::interval)]
    pub duration: Option<Duration>,

    /// Take the time before from this source
    #[arg(long, value_name = "SOURCE", value_parser = values::location)]
    pub against: Option<Location>,

    /// How to print
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    pub format: ReportFormat,
}

impl RecordArgs {
    pub fn settings(&self) -> Option<RecordSettings> {
        let folder = self.record.clone()?;
        Some(RecordSettings {
            folder,
            most_bytes: self.record_size,
            most_age: self.record_age,
            mode: self.record_mode,
        })
    }
}

impl PeriodArgs {
    pub fn is_given(&self) -> bool {
        self.since.is_some() || self.until.is_some() || self.at.is_some()
    }
}
