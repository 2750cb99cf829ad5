//! `cgmeter doctor`: tries everything that the agent would, and reports what works.

use std::fmt::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use cgmeter_collect::probe::{Abilities, SleepInRunDelay, host};
use cgmeter_collect::workload::{Hierarchy, Naming};
use cgmeter_collect::{Collector, Limitation, Settings, uncountable_events};
use cgmeter_model::text::escape_controls;
use cgmeter_model::{Schema, UsualEvent, seconds};
use serde::Serialize;

use super::overhead::Prediction;
use super::{BadSettings, print_all};
use crate::cli::{DoctorArgs, ReportFormat};
use crate::view::profile::TrialMeasurement;

/// How long each counter group gets to show that it counts.
const TRIAL: Duration = Duration::from_millis(30);

/// How many times the trial sleeps, so that there are context switches to time on a quiet host.
const SHORT_SLEEPS: u32 = 1000;

/// How long to watch the host's rate of context switches.
const OBSERVATION: Duration = Duration::from_millis(250);

#[derive(Serialize)]
struct Finding {
    check: String,
    status: Severity,
    /// What was found. For a problem, it gives the cause and the remedy.
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
enum Severity {
    #[strum(serialize = "ok")]
    Ok,
    /// The agent runs, with something missing.
    Warn,
    /// The agent cannot run.
    Fail,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

pub fn doctor(args: &DoctorArgs) -> Result<ExitCode> {
    silence_warnings();
    let settings = args.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
    let mut report = Findings::default();
    report.requirements(&settings);
    let Naming { sources, host_root, .. } = &settings.naming;
    for reached in sources.iter().filter_map(|source| source.reach(host_root)) {
        match reached {
            Ok(detail) => report.add("names", Severity::Ok, detail),
            Err(err) => report.add("names", Severity::Warn, format!("{err:#}")),
        }
    }
    if !report.has_failed()
        && let Err(err) = report.trial(settings, args.measure.is_vm_profile())
    {
        report.add("programs", Severity::Fail, format!("{err:#}"));
    }
    report.pid_namespace();

    print_all(&report.render(args.format)?, args.format)?;
    Ok(if report.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Hides the collector's warnings, which the report would repeat, unless debug logging is on.
pub(super) fn silence_warnings() {
    if log::max_level() < log::LevelFilter::Debug {
        log::set_max_level(log::LevelFilter::Error);
    }
}

impl Findings {
    fn requirements(&mut self, settings: &Settings) {
        self.add("kernel", Severity::Ok, format!("Linux {}", host::kernel_release()));
        let layout = host::read_layout(None);
        self.require("btf", layout.map(|_| "every field that is needed was found".into()));
        match Hierarchy::find(settings.cgroup_root.as_deref()) {
            Ok(found) => self.cgroups(&found),
            Err(err) => self.require("cgroups", Err(err)),
        }
        let privileges = host::check_privileges();
        self.require("privileges", privileges.map(|()| "enough to load BPF programs".into()));
    }

    /// Warns on a hybrid host with no container yet, where nothing tells which cgroup version the
    /// container runtime will use.
    fn cgroups(&mut self, found: &Hierarchy) {
        let Some(v1) = found.v1_alternative() else {
            return self.add("cgroups", Severity::Ok, found.to_string());
        };
        let is_unused = found.walk().is_ok_and(|listing| listing.entries.is_empty());
        let detail = format!(
            "{found}{}; if your container runtime uses only cgroup v1, pass `--cgroup-root {}`",
            if is_unused { ", which nothing uses yet" } else { "" },
            v1.mount.display()
        );
        self.add("cgroups", if is_unused { Severity::Warn } else { Severity::Ok }, detail);
    }

    /// Runs a collector briefly, and keeps a CPU busy so that there is something to count.
    fn trial(&mut self, settings: Settings, is_vm_profile: bool) -> Result<()> {
        let selection = settings.selection.clone();
        let budget = settings.budget;
        let mut collector = Collector::start(Settings { reports_cost: true, ..settings })?;
        let (abilities, groups) =
            (collector.probe.abilities.clone(), collector.probe.rotation_len());
        for _ in 0..groups.max(1) {
            let until = Instant::now() + TRIAL;
            while Instant::now() < until {}
            collector.probe.rotate();
        }
        // Short sleeps give the program switches to time, even on a quiet host.
        (0..SHORT_SLEEPS).try_for_each(|_| cgmeter_collect::probe::sleep_briefly())?;
        let interval = collector.end_interval(false)?;
        let switches_before = collector.probe.switches_by_cpu();
        std::thread::sleep(OBSERVATION);
        let observation = collector.end_interval(true)?;
        let counting = &interval.health.counting;
        let cpus = collector.probe.cpu_count();
        self.add("programs", Severity::Ok, format!("measuring CPU time and waits on {cpus} CPUs"));
        if interval.health.misses_hard_interrupts {
            let text = "only softirqs are timed, as this kernel lacks CONFIG_IRQ_TIME_ACCOUNTING; \
                the handlers of hard interrupts count as the CPU time of whatever they interrupt";
            self.add("interrupts", Severity::Ok, text.to_owned());
        }

        for (names, why) in uncountable_events(&selection.events, &abilities.uncountable) {
            self.add("counters", Severity::Warn, format!("cannot count {names}: {why}"));
        }
        // The names of the events that were opened, and that did or did not count.
        let opened_names = |has_counted: bool| {
            let mut names = Vec::new();
            let events = selection.events.iter().zip(&abilities.uncountable).zip(counting);
            for ((event, why_uncountable), &is_counting) in events {
                if why_uncountable.is_none() && is_counting == has_counted {
                    names.push(event.to_string());
                }
            }
            (!names.is_empty()).then(|| names.join(", "))
        };
        if let Some(names) = opened_names(true) {
            let turns = if groups > 1 {
                format!(", as {groups} groups that take turns")
            } else {
                String::new()
            };
            self.add("counters", Severity::Ok, format!("counting {names}{turns}"));
        }
        if let Some(names) = opened_names(false) {
            let detail = format!(
                "{names} opened but did not count; stop whatever holds the PMU, or in a VM, check \
                 its virtual PMU"
            );
            self.add("counters", Severity::Warn, detail);
        }

        self.cache_levels(&interval.schema, &abilities);
        let mut columns = collector.selection.plan.columns.iter().zip(&abilities.uncountable);
        let has_pmu = columns.any(|(event, why)| why.is_none() && event.is_on_the_core_pmu());
        self.kernel_accounting(
            &abilities,
            collector.probe.sleep_in_run_delay(),
            has_pmu || !abilities.timed_reads,
        );
        // Idle pods too, which are in no interval.
        let mut workloads = collector.pending_workloads()?.into_iter();
        collector.set_has_unnamed_pod(
            workloads.any(|it| it.workload(u64::MAX).is_some_and(|it| it.lacks_pod_name())),
        );
        for Limitation { check, text } in collector.limits() {
            self.add(check, Severity::Warn, text);
        }
        let rate = |(after, before): (u64, u64)| {
            after.saturating_sub(before) as f64 / seconds(observation.span.ns())
        };
        let rates = collector.probe.switches_by_cpu().into_iter().zip(switches_before).map(rate);
        let costs = [&interval.health.cost, &observation.health.cost];
        if let Some(prediction) = Prediction::new(rates.collect(), costs, budget) {
            self.predict_overhead(&prediction);
        }

        let trial = TrialMeasurement { interval: &interval, uncountable: &abilities.uncountable };
        for (check, works, detail) in trial.findings(is_vm_profile) {
            self.add(&check, if works { Severity::Ok } else { Severity::Warn }, detail);
        }
        Ok(())
    }

    fn cache_levels(&mut self, schema: &Schema, abilities: &Abilities) {
        let opened = |event| {
            let index = schema.position(event)?;
            abilities.uncountable[index].is_none().then_some(&schema.events[index])
        };
        let Some(misses) = opened(UsualEvent::CacheMisses) else { return };
        let level = misses
            .cache_level
            .map_or("a cache that cgmeter does not know", |level| level.in_words());
        let mut detail = format!("`cache-misses` is {level} on this CPU");
        if opened(UsualEvent::LlcMisses).is_some() {
            detail += ", and `llc-misses` the last level";
        }
        self.add("caches", Severity::Ok, detail);
    }

    fn kernel_accounting(&mut self, abilities: &Abilities, sleep: SleepInRunDelay, has_pmu: bool) {
        if has_pmu {
            let reads = if abilities.timed_reads {
                "counters are shared with other users of the PMU"
            } else {
                "this kernel refuses bpf_perf_event_read_value, so counters are pinned"
            };
            self.add("counter reads", Severity::Ok, reads);
        }
        if abilities.kernel.run_queues {
            let detail =
                "disk, memory and other uninterruptible sleep, reclaim, interrupts and steal";
            self.add("stalls", Severity::Ok, detail);
        }
        let (status, waits) = match sleep {
            SleepInRunDelay::Never => (Severity::Ok, "taken from the kernel's run_delay"),
            SleepInRunDelay::Unprovoked | SleepInRunDelay::Suspected => (
                Severity::Ok,
                "taken from the kernel's run_delay, less any sleep that it is seen to include",
            ),
            SleepInRunDelay::Corrected => {
                (Severity::Ok, "this kernel's run_delay can include sleep, which cgmeter takes off")
            }
            SleepInRunDelay::Uncorrected => (
                Severity::Warn,
                "this kernel's run_delay can include sleep, so unpinned sleepers' waits may read \
                 high; cgmeter corrects that on a kernel with CONFIG_FAIR_GROUP_SCHED=y",
            ),
        };
        self.add("waits", status, waits);
        if !abilities.kernel.run_queues {
            let detail = "every cause is `unknown`, and no switch can take the short path; use \
                          a kernel with CONFIG_FAIR_GROUP_SCHED=y";
            self.add("blame", Severity::Warn, detail);
        }
    }

    fn predict_overhead(&mut self, prediction: &Prediction) {
        self.add("overhead", Severity::Ok, prediction.describe_overhead());
        let status = if prediction.coverage() < 1.0 { Severity::Warn } else { Severity::Ok };
        self.add("budget", status, prediction.describe_budget());
    }

    fn pid_namespace(&mut self) {
        if host::is_in_pid_namespace() {
            let detail = "not the host's, so the waits of older tasks outside it are missing; run \
                          with `--pid=host` or `hostPID: true`";
            self.add("pid namespace", Severity::Warn, detail);
        }
    }

    fn render(&self, format: ReportFormat) -> Result<String> {
        let mut out = String::new();
        for finding in &self.0 {
            match format {
                ReportFormat::Json => writeln!(out, "{}", serde_json::to_string(finding)?)?,
                ReportFormat::Table => {
                    let Finding { check, status, detail } = finding;
                    let status = <&str>::from(status);
                    writeln!(out, "{status:<4}  {check:<13}  {}", escape_controls(detail))?;
                }
            }
        }
        Ok(out)
    }

    /// Adds the result of a check that must pass for the agent to run.
    fn require(&mut self, check: &'static str, result: Result<String>) {
        match result {
            Ok(detail) => self.add(check, Severity::Ok, detail),
            Err(err) => self.add(check, Severity::Fail, format!("{err:#}")),
        }
    }

    fn add(&mut self, check: &str, status: Severity, detail: impl Into<String>) {
        self.0.push(Finding { check: check.to_owned(), status, detail: detail.into() });
    }

    fn has_failed(&self) -> bool {
        self.0.iter().any(|finding| finding.status == Severity::Fail)
    }
}
