//! The command line. [`layers`] lets every flag also come from the environment or from a file.

mod events;
mod inspect;
mod layers;
mod modes;
mod naming;
mod otlp;
mod past;
mod sources;
mod times;
mod values;
mod variables;

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_collect::LookPolicy;
use cgmeter_collect::accounting::Policy;
use cgmeter_collect::probe::QuietSettings;
use cgmeter_collect::workload::Filter;
use cgmeter_model::{Buckets, MOST_CULPRITS};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use globset::{Glob, GlobSet};
use log::LevelFilter;

pub use self::events::{EventArgs, EventsCommand, ListArgs, ResolveArgs};
pub use self::inspect::{TopArgs, WINDOW, WhyArgs};
pub use self::layers::parse;
pub use self::otlp::{Exporter, OtlpArgs};
pub use self::past::{DiffArgs, ExtractArgs, FromArgs, PeriodArgs, SaveArgs};
pub use self::times::{TimeArg, time as parse_time};
use crate::view::Format;

/// OpenTelemetry's default port for the Prometheus exporter.
const PROMETHEUS_PORT: u16 = 9464;

/// Charges CPU time, PMU counters and scheduler delay to cgroups
#[derive(Parser)]
#[command(name = "cgmeter", version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Read settings from a TOML file, whose keys are the long flags' names
    #[arg(long, global = true, value_name = "FILE", help_heading = "General")]
    pub config: Option<PathBuf>,

    /// off, error, warn, info or debug; debug includes all of the BPF programs' log
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        default_value = "info",
        help_heading = "General"
    )]
    pub log_level: LevelFilter,

    /// Warnings about the settings, kept until the log has started.
    #[arg(skip)]
    pub warnings: Vec<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the agent: export over OTLP, serve Prometheus, or record
    Run(Box<RunArgs>),
    /// Print each workload's figures, like `perf stat -a`
    Stat(StatArgs),
    /// Watch the workloads in the terminal
    Top(TopArgs),
    /// Say what holds a workload back, and who, or what is wrong on this host
    Why(WhyArgs),
    /// Say what changed across a deploy, or between two recordings
    Diff(DiffArgs),
    /// Write one HTML page that explains a stretch of history
    Report(ExtractArgs),
    /// Cut a stretch of history into one file, to attach to a ticket
    Save(SaveArgs),
    /// Browse events, metrics and presets, and show their encodings
    #[command(subcommand)]
    Events(EventsCommand),
    /// Say what this host can measure, and the remedy for what it cannot
    Doctor(DoctorArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    Manual { dir: PathBuf },
}

#[derive(Args)]
pub struct RunArgs {
    /// The time between exports
    #[arg(long, value_name = "D", default_value = "10s", value_parser = values::interval)]
    pub interval: Duration,

    /// Stop after this long
    #[arg(long, value_name = "D", value_parser = values::interval)]
    pub duration: Option<Duration>,

    /// Serve /metrics, /healthz and /history here, such as `127.0.0.1:9464` or `:9464`
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    pub listen: Option<SocketAddr>,

    /// Readers of the history who bear the token in this file also get process names, PIDs and stacks
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Fold cgroups that end younger than this into their nearest lasting ancestor
    #[arg(long, value_name = "D", default_value = "0", value_parser = values::duration)]
    pub min_lifetime: Duration,

    /// The bounds of the exported wait histogram
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        value_parser = values::duration,
        default_value = "1us,10us,100us,500us,1ms,2.5ms,5ms,10ms,25ms,100ms,1s,10s"
    )]
    pub wait_buckets: Vec<Duration>,

    /// Leave out the metrics whose names match
    #[arg(long, value_name = "GLOB", value_parser = values::metric_glob)]
    pub disable_metric: Vec<Glob>,

    #[command(flatten, next_help_heading = "Recording")]
    pub recording: past::RecordArgs,

    #[command(flatten, next_help_heading = "What to measure")]
    pub measure: MeasureArgs,

    #[command(flatten, next_help_heading = "Export")]
    pub otlp: OtlpArgs,
}

#[derive(Args)]
pub struct StatArgs {
    /// Print the figures this often, and not just once at the end
    #[arg(long, value_name = "D", value_parser = values::interval)]
    pub interval: Option<Duration>,

    /// Stop after this long
    #[arg(long, value_name = "D", value_parser = values::interval)]
    pub duration: Option<Duration>,

    /// How to print
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    pub format: Format,

    /// Write to this file, and not to standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    #[command(flatten)]
    extras: crate::view::profile::Extras,

    /// Measure the whole host for as long as this command runs
    #[arg(last = true, conflicts_with_all = ["from", "since", "until", "at"])]
    pub command: Vec<OsString>,

    #[command(flatten, next_help_heading = "The past")]
    pub source: FromArgs,

    #[command(flatten)]
    pub period: PeriodArgs,

    #[command(flatten, next_help_heading = "What to measure")]
    pub measure: MeasureArgs,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Run workloads with known counts, and check cgmeter's figures against them
    #[arg(long)]
    pub verify: bool,

    /// How to print
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    pub format: ReportFormat,

    #[command(flatten, next_help_heading = "What to measure")]
    pub measure: MeasureArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ReportFormat {
    Table,
    Json,
}

#[derive(Args)]
pub struct MeasureArgs {
    #[command(flatten)]
    pub events: EventArgs,

    /// Report only the cgroups whose paths match, and those below them
    #[arg(long, value_name = "GLOB", value_parser = values::cgroup_glob)]
    pub include: Vec<Glob>,

    /// Leave out the cgroups whose paths match, and those below them
    #[arg(long, value_name = "GLOB", value_parser = values::cgroup_glob)]
    pub exclude: Vec<Glob>,

    /// Beyond this many, the least active workloads share the `overflow` workload
    #[arg(long, value_name = "N", default_value = "16384", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub max_workloads: u32,

    /// The work of cgroups beyond this many is `unattributed` [default: 60000; before Linux 6.1,
    /// as many as fit in 16 MiB]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub max_cgroups: Option<u32>,

    /// How many culprits to name in each workload's blame
    #[arg(long, value_name = "N", default_value = "5", value_parser = value_parser!(u8).range(..=MOST_CULPRITS as i64))]
    pub culprits: u8,

    /// The share of each CPU that measuring may take beyond a small fixed cost for each switch, or `off`
    #[arg(long, value_name = "PERCENT", default_value = "1%", value_parser = values::budget)]
    pub overhead_budget: values::OverheadBudget,

    /// Do not attach more hooks for a while when a workload stalls; its culprit then stays unknown
    #[arg(long)]
    pub no_closer_look: bool,

    /// CPUs not to interrupt after start-up, besides the isolated ones, such as `2-5,8`
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = values::cpu_range)]
    pub quiet_cpus: Vec<std::ops::RangeInclusive<u32>>,

    /// Interrupt isolated CPUs like any other, for timely counts there and complete closer looks
    #[arg(long)]
    pub interrupt_isolated_cpus: bool,

    /// Where the host's cgroups are mounted [default: found in mountinfo]
    #[arg(long, value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Names")]
    pub naming: naming::NamingArgs,

    #[command(flatten, next_help_heading = "Sources")]
    sources: sources::OptInArgs,
}

impl RunArgs {
    /// Where to listen, if anywhere.
    pub fn address(&self) -> Option<SocketAddr> {
        if self.listen.is_none() && self.otlp.exporter.contains(&Exporter::Prometheus) {
            return Some((Ipv4Addr::LOCALHOST, PROMETHEUS_PORT).into());
        }
        self.listen
    }
}

impl MeasureArgs {
    pub fn settings(
        &self,
        wait_buckets: &[Duration],
        min_lifetime: Duration,
    ) -> Result<cgmeter_collect::Settings> {
        let bounds_ns: Vec<_> = wait_buckets.iter().map(|bound| bound.as_nanos() as u64).collect();
        let buckets = Buckets::new(&bounds_ns).context("--wait-buckets")?;
        let events = self.events.select()?;
        let mut filter =
            Filter::new(&self.include, &self.exclude).context("--include or --exclude")?;
        filter.split = GlobSet::new(&self.naming.split).context("--split")?;
        let looks = if self.no_closer_look { LookPolicy::Never } else { LookPolicy::WhenStalled };
        Ok(cgmeter_collect::Settings {
            schema: events.schema(buckets).into(),
            selection: events.into(),
            filter,
            group_by: self.naming.group_by,
            naming: self.naming.naming()?,
            sources: self.source_settings()?,
            policy: Policy {
                max_workloads: self.max_workloads as usize,
                min_lifetime_ns: min_lifetime.as_nanos() as u64,
            },
            max_cgroups: self.max_cgroups,
            budget: self.overhead_budget.0,
            looks,
            reports_cost: false,
            quiet: QuietSettings {
                named: self.quiet_cpus.iter().cloned().flatten().collect(),
                interrupts_isolated: self.interrupt_isolated_cpus,
            },
            cgroup_root: self.cgroup_root.clone(),
            sysfs_root: self.events.tables.sysfs_root.clone(),
        })
    }
}
