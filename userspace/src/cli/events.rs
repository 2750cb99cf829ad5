//! The flags that choose events and metrics, and those of `cgmeter events`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cgmeter_collect::probe;
use cgmeter_events::{Catalog, Machine, Preset, Request, Resolver, Selection};
use clap::{Args, Subcommand};
use log::warn;

use super::ReportFormat;

#[derive(Subcommand)]
pub enum EventsCommand {
    /// List the events, metrics and presets that this machine has names for
    List(ListArgs),
    /// Show how events are encoded, or how they would be grouped
    Resolve(ResolveArgs),
}

#[derive(Args)]
pub struct ListArgs {
    /// Show only what has this in its name or description; `*` stands for anything
    pub pattern: Option<String>,

    /// How to print
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    pub format: ReportFormat,

    #[command(flatten)]
    pub tables: TableArgs,
}

#[derive(Args)]
pub struct ResolveArgs {
    /// Events as -e takes them, or metrics; they replace -e
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,

    /// Show the groups that would take turns on each CPU
    #[arg(long)]
    pub plan: bool,

    /// How to print
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    pub format: ReportFormat,

    #[command(flatten)]
    pub events: EventArgs,
}

#[derive(Args)]
pub struct EventArgs {
    /// Events to count, in perf's syntax [default: cycles,instructions,cache-misses, and
    /// llc-misses where the CPU has it]
    #[arg(short, long, value_name = "LIST", value_parser = event_list)]
    pub event: Vec<String>,

    /// Derived metrics, by name or as `name=expression`
    #[arg(short = 'M', long, value_name = "LIST", value_parser = metric_list)]
    pub metric: Vec<String>,

    /// Add a named set of events and metrics
    #[arg(long, value_enum, value_name = "NAME", value_delimiter = ',', ignore_case = true)]
    pub preset: Vec<Preset>,

    /// What counts as a workload's progress, in finding who slows it: any one event, such as a tracepoint that it
    /// hits once a request [default: instructions]
    #[arg(long, value_name = "EVENT", value_parser = event_list)]
    pub progress_event: Option<String>,

    #[command(flatten)]
    pub tables: TableArgs,
}

/// Where the tables of event names come from.
#[derive(Args)]
pub struct TableArgs {
    /// More names: a tree or JSON file of perf's, Intel's or Arm's, or an s390 .ctr file
    #[arg(long, value_name = "PATH")]
    pub catalog: Vec<PathBuf>,

    /// Where the host's sysfs is mounted, or a copy of another machine's
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    pub sysfs_root: PathBuf,

    /// The CPU's id, such as GenuineIntel-6-55-4 [default: this host's]
    #[arg(long, value_name = "ID")]
    pub cpuid: Option<String>,
}

impl TableArgs {
    pub fn resolver(&self) -> Result<Resolver> {
        let cpuid = self.cpuid.as_deref().map(str::trim);
        let machine = Machine::read(&self.sysfs_root, cpuid, probe::identify());
        let machine = machine.context("--sysfs-root")?;
        let catalog = Catalog::load(&self.catalog, &machine).context("--catalog")?;
        Ok(Resolver::new(machine, catalog))
    }
}

impl EventArgs {
    pub fn request(&self) -> Request<'_> {
        Request {
            events: &self.event,
            metrics: &self.metric,
            presets: &self.preset,
            progress: self.progress_event.as_deref(),
        }
    }

    /// The tables are freed on return; only what was chosen from them stays.
    pub fn select(&self) -> Result<Selection> {
        let selection = self.tables.resolver()?.select(&self.request())?;
        for (names, why) in selection.unavailable_metrics() {
            warn!("continuing without {names}: {why}");
        }
        Ok(selection)
    }
}

fn event_list(text: &str) -> Result<String> {
    cgmeter_events::event_list(text).map(|_| text.to_owned())
}

fn metric_list(text: &str) -> Result<String> {
    cgmeter_events::metric_list(text).map(|_| text.to_owned())
}
