//! The arguments of `top` and `why`, which either measure or read what an agent has.

use std::time::Duration;

use cgmeter_store::Location;
use clap::{Arg, Args};

use super::{FromArgs, MeasureArgs, PeriodArgs, ReportFormat, TimeArg, times, values};

/// The length of the windows that `report` and `diff` judge. It is the default of `why --duration`, so
/// that all three give one answer.
pub const WINDOW: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct TopArgs {
    /// The time between updates, without --from
    #[arg(long, value_name = "D", default_value = "2s", value_parser = values::interval)]
    pub interval: Duration,

    /// How much history to start the sparklines with; a time of day is as for --at [default: 2m]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::time)]
    pub since: Option<TimeArg>,

    /// Start at this time: `10m` (ago), `03:00`, `2026-12-25 03:00` or RFC 3339
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::time)]
    pub at: Option<TimeArg>,

    #[command(flatten)]
    pub source: SourceArgs,
}

#[derive(Args)]
#[command(mut_args = hide_if_rare, after_help = "With --since or --until, it explains the worst stretch and lists the others.\n\nWithout --from, it also takes the options that `cgmeter stat --help` has for events, names and sources.")]
pub struct WhyArgs {
    /// A name, the start of a container's id, `namespace/pod`, a cgroup's path or its end, a PID or a
    /// process's name. Without it, all that are held back
    pub workload: Option<String>,

    /// How long to measure; for the past, the length of the stretch to explain
    #[arg(long, value_name = "D", default_value = "10s", value_parser = values::interval)]
    pub duration: Duration,

    #[command(flatten)]
    pub period: PeriodArgs,

    /// How to print
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    pub format: ReportFormat,

    /// Print the evidence and the notes even if all is healthy
    #[arg(long)]
    pub details: bool,

    /// When measuring, learn what is usual from this recording or agent [default: /var/lib/cgmeter]
    #[arg(long, value_name = "SOURCE", value_parser = values::location)]
    pub usual_from: Option<Location>,

    #[command(flatten)]
    pub source: SourceArgs,
}

#[derive(Args)]
pub struct SourceArgs {
    #[command(flatten)]
    pub past: FromArgs,

    #[command(
        flatten,
        next_help_heading = "What to measure (with --from, only --include and --exclude)"
    )]
    pub measure: MeasureArgs,
}

/// Hides most options from `why --help`. During an incident they would bury the few that matter.
fn hide_if_rare(arg: Arg) -> Arg {
    const USUAL: [&str; 12] = [
        "workload",
        "duration",
        "since",
        "until",
        "at",
        "format",
        "details",
        "usual_from",
        "from",
        "token_file",
        "culprits",
        "progress_event",
    ];
    let is_rare = !USUAL.contains(&arg.get_id().as_str());
    arg.hide(is_rare)
}
