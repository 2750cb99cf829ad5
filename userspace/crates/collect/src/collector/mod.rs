//! Wires the sources together: feeds the probe's readings and the cgroup tree's
//! changes into the accounts, and takes intervals. `schedule` decides when.

mod hybrid;
mod interference;
mod look;
mod notes;
mod quotas;
mod schedule;
mod sources;
mod stalls;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use cgmeter_abi::{CgroupId, Losses};
use cgmeter_events::Selection;
use cgmeter_model::{
    CgroupPath, Cost, Health, HostTotals, Interval, Key, Row, Schema, SourceState, Span, Usage,
    WallClock, Workload,
};
use log::{debug, warn};

use self::hybrid::HybridWatch;
use self::interference::ProgressTurns;
use self::look::Look;
pub use self::look::LookPolicy;
use self::notes::Warnings;
pub use self::notes::{Limit, uncountable_events};
use self::quotas::Quotas;
pub use self::schedule::{Running, Schedule, mean_turn};
use crate::accounting::{Accounts, Policy, frozen_events};
use crate::probe::{self, BoxReadings, Change, Packages, Probe, host, mono_ns};
use crate::sources::limits::Limits;
use crate::sources::{Sources, procfs};
use crate::workload::{
    Filter, GroupBy, Hierarchy, ListedCgroup, Namer, Naming, PendingWorkload, ROOT, Tree,
};

/// How long a removed cgroup keeps its row, for its last task's last switch.
const GRACE_NS: u64 = 500_000_000;

pub struct Settings {
    pub selection: Arc<Selection>,
    /// The schema of that selection.
    pub schema: Arc<Schema>,
    pub filter: Filter,
    pub group_by: GroupBy,
    pub naming: Naming,
    pub sources: crate::sources::SourceSettings,
    pub policy: Policy,
    pub max_cgroups: Option<u32>,
    pub quiet_cpus: Vec<u32>,
    pub cgroup_root: Option<PathBuf>,
    pub sysfs_root: PathBuf,
    pub budget: Option<f64>,
    pub looks: LookPolicy,
    /// Whether the command reports what the agent costs, which takes measuring at the start.
    pub reports_cost: bool,
}

pub struct Collector {
    pub probe: Probe,
    pub hierarchy: Hierarchy,
    pub selection: Arc<Selection>,
    schema: Arc<Schema>,
    sysfs_root: PathBuf,
    hybrid: Option<HybridWatch>,
    tree: Tree,
    /// A cgroup whose children we may not list, as of the last rescan.
    denied: Option<CgroupPath>,
    namer: Namer,
    quotas: Quotas,
    limits: Limits,
    look: Look,
    pub progress: ProgressTurns,
    /// Each CPU's line in `/proc/stat` at the last reading.
    cpu_times: HashMap<u32, host::CpuTimes>,
    /// Where each workload has lost time to interrupts in this interval.
    interrupted_cpus: HashMap<Key, BTreeSet<u32>>,
    /// The limits at which workloads have been killed in it.
    kill_limits: HashMap<Key, cgmeter_model::Limit>,
    /// `nr_throttled` of the quotas that were read for the last interval.
    throttled_periods: HashMap<CgroupPath, u64>,
    sources: Option<Sources>,
    accounts: Accounts,
    packages: Packages,
    warnings: Warnings,
    /// The warning about isolated CPUs, if one is due.
    isolated_cpus: Option<String>,
    /// Whether a workload of the last interval was in a pod whose name was not found.
    pub has_unnamed_pod: bool,
    turns_are_slow: bool,
    /// How long it has lately taken to give every CPU its next group.
    turn_takes: Duration,
    /// How many steps have failed.
    errors: u64,
    /// The raw sum of everything but idle since the start.
    busy: Usage,
    clock: WallClock,
    host: Option<HostTotals>,
    /// How many intervals have ended.
    intervals: u64,
    interval_start_ns: u64,
    /// When the totals were last read.
    read_mono_ns: u64,
    losses: Losses,
    /// Whether the tree may have missed a change.
    needs_rescan: bool,
    needs_trim: bool,
}

impl Collector {
    /// Starts counting. The first interval begins as this returns.
    pub fn start(settings: Settings) -> Result<Self> {
        let progress = interference::options(&settings);
        let Settings {
            selection,
            schema,
            filter,
            policy,
            max_cgroups,
            quiet_cpus,
            cgroup_root,
            ..
        } = settings;
        let hierarchy = Hierarchy::find(cgroup_root.as_deref())?;
        let mut probe = Probe::start(&probe::Options {
            plan: &selection.plan,
            wait_bounds_ns: schema.buckets.for_kernel(),
            max_cgroups,
            quiet_cpus: &quiet_cpus,
            budget: settings.budget,
            v1: hierarchy.v1,
            progress,
            sysfs_root: &settings.sysfs_root,
        })?;
        probe.track(ROOT);
        let max_cgroups = probe.max_cgroups;
        let mut collector = Self {
            packages: Packages::start(&selection.plan, &probe.abilities.uncountable),
            sources: Sources::start(&settings.sources, &hierarchy, &probe.config, max_cgroups),
            probe,
            quotas: Quotas::new(hierarchy.controller("cpu")),
            limits: Limits::new(&hierarchy, &settings.sysfs_root),
            look: Look::new(settings.looks),
            progress: ProgressTurns::default(),
            cpu_times: HashMap::new(),
            interrupted_cpus: HashMap::new(),
            kill_limits: HashMap::new(),
            throttled_periods: HashMap::new(),
            hybrid: HybridWatch::of(&hierarchy),
            hierarchy,
            selection,
            schema,
            sysfs_root: settings.sysfs_root,
            denied: None,
            tree: Tree::grouped(filter, settings.group_by),
            namer: Namer::start(&settings.naming)?,
            accounts: Accounts::new(policy),
            warnings: Warnings::default(),
            isolated_cpus: notes::isolated_cpus(&quiet_cpus),
            has_unnamed_pod: false,
            turns_are_slow: false,
            turn_takes: Duration::ZERO,
            errors: 0,
            busy: Usage::default(),
            clock: wall_clock(),
            host: None,
            intervals: 0,
            interval_start_ns: 0,
            read_mono_ns: 0,
            losses: Losses::default(),
            needs_rescan: false,
            needs_trim: false,
        };
        collector.rescan()?;
        for pending in collector.pending_workloads()? {
            collector.quotas.take_baseline(&pending.path);
        }
        // Without run queues there is no short path.
        if settings.reports_cost && collector.probe.abilities.kernel.run_queues {
            let measured = collector.probe.measure_fixed_cost();
            measured.unwrap_or_else(|err| warn!("{err:#}; the agent's cost will read low"));
        }
        collector.probe.begin()?;
        if settings.looks == LookPolicy::Always {
            collector.begin_look();
        }

        // What happened before these readings belongs to no interval, and nor does its blame.
        collector.packages.usages(collector.packages.read(), 0);
        let baseline = collector.probe.read()?;
        collector.probe.samples();
        collector.probe.sums();
        collector.cpu_times = host::cpu_times();
        for (id, tasks) in baseline.waiting {
            collector.accounts.discount_waiting(id, &tasks);
        }
        collector.host = host::totals();
        collector.start_sources(baseline.mono_ns);
        (collector.interval_start_ns, collector.read_mono_ns) =
            (baseline.mono_ns, baseline.mono_ns);
        Ok(collector)
    }

    /// The workloads that exist, whether or not they do anything.
    pub fn pending_workloads(&self) -> Result<Vec<Arc<PendingWorkload>>> {
        let owners = self.probe.tracked()?.into_iter().filter_map(|id| {
            self.tree.get(id).filter(|cgroup| cgroup.included && cgroup.owner == id)
        });
        Ok(owners.map(|cgroup| cgroup.pending.clone()).collect())
    }

    /// The workloads of the processes that have this id or name.
    pub fn workloads_of_process(&self, pid_or_name: &str) -> Vec<Key> {
        let paths = procfs::cgroups_of(pid_or_name, self.hierarchy.v1.map_or(0, |v1| v1.id));
        let cgroups = self.tree.iter().map(|(_, cgroup)| cgroup);
        cgroups.filter(|cgroup| paths.contains(&cgroup.path)).map(|cgroup| cgroup.key()).collect()
    }

    /// Applies the kernel's notices to the tree. Returns whether there were any, or moves wait.
    fn follow_changes(&mut self) -> bool {
        let changes = self.probe.changes();
        let changed = !changes.is_empty() || self.probe.has_moves();
        for change in changes {
            match change {
                Change::Made { id, parent, name, mono_ns } => {
                    self.probe.track(id);
                    let placed = self.tree.add(&ListedCgroup { id, parent, name }, Some(mono_ns));
                    self.needs_rescan |= !placed;
                }
                Change::Removed { id, mono_ns } if self.tree.get(id).is_some() => {
                    self.tree.mark_removed(id, mono_ns);
                }
                Change::Removed { id, .. } => self.retire(id),
            }
        }
        self.tree.take_awaiting_names().into_iter().for_each(|pending| self.namer.ask(pending));
        changed
    }

    /// What must be done between readings: lost notices, removed cgroups and hotplug.
    fn housekeeping(&mut self) {
        self.rescan_if_stale();
        self.take_samples();
        self.watch_stalls();
        self.begin_turn_if_due();
        self.reap(mono_ns().saturating_sub(GRACE_NS));
        // By now the outputs have freed the last interval, and the workloads that ended in it.
        if std::mem::take(&mut self.needs_trim) {
            probe::trim_heap();
        }
        self.probe.housekeeping();
        self.watch_v1();
        self.report_probe_errors();
    }

    /// Counts and logs the failure of a step that will be tried again in its turn.
    fn log_and_continue<T>(&mut self, result: Result<T>) -> Option<T> {
        let report = |err| {
            self.errors += 1;
            self.warnings.give_once(&format!("{err:#}; trying again"));
        };
        result.map_err(report).ok()
    }

    fn report_probe_errors(&mut self) {
        for err in self.probe.take_errors() {
            self.log_and_continue::<()>(Err(err));
        }
    }

    fn watch_v1(&mut self) {
        if self.hybrid.is_some()
            && let Some(moves) = self.log_and_continue(self.probe.moves_in_other_hierarchies())
            && let Some(hybrid) = &mut self.hybrid
        {
            hybrid.look(&self.hierarchy, moves);
            hybrid.note().iter().for_each(|note| self.warnings.give_once(note));
        }
    }

    /// Must come before cgroups are reaped, while the samples' ids still have names.
    fn take_samples(&mut self) {
        let (samples, sums) = (self.probe.samples(), self.probe.sums());
        self.follow_changes();
        let now_ns = mono_ns();
        self.charge_sums(sums, now_ns);
        for (id, holders) in samples {
            self.accounts.sample(&self.tree, id, &holders, now_ns);
        }
    }

    /// Rescans if notices were lost.
    fn rescan_if_stale(&mut self) {
        let before = self.losses.notices;
        self.losses = self.log_and_continue(self.probe.losses()).unwrap_or(self.losses);
        if self.losses.notices != before {
            self.needs_rescan = true;
            self.probe.flush_after_lost_notices();
        }
        if self.needs_rescan {
            let rescanned = self.rescan().context("new cgroups are unattributed for now");
            self.log_and_continue(rescanned);
        }
    }

    fn rescan(&mut self) -> Result<()> {
        // Rows first: a cgroup that has one and is then not listed has been removed.
        let with_rows = self.probe.tracked()?;
        let listing = self.hierarchy.walk()?;
        debug!("found {} cgroups under {}", listing.entries.len(), self.hierarchy.mount.display());
        listing.entries.iter().for_each(|entry| self.probe.track(entry.id));
        self.tree.reconcile(&listing, mono_ns());
        self.denied = listing.denied.iter().find_map(|id| Some(self.tree.get(*id)?.path.clone()));
        self.needs_rescan = false;
        self.follow_changes();
        for id in with_rows {
            if self.tree.get(id).is_none() {
                self.retire(id);
            }
        }
        Ok(())
    }

    fn reap(&mut self, removed_by_ns: u64) {
        while let Some(id) = self.tree.pop_removed(removed_by_ns) {
            self.retire(id);
        }
    }

    fn retire(&mut self, id: CgroupId) {
        let now_ns = mono_ns();
        self.accounts.charge(&self.tree, id, self.probe.retire(id), now_ns);
        self.retire_from_sources(id, now_ns);
        self.accounts.retire(&self.tree, id, now_ns);
        self.tree.forget(id);
    }

    /// Charges all that has happened so far, and returns the time of the reading. If it fails,
    /// nothing is lost.
    fn read(&mut self) -> Result<u64> {
        let reading = self.probe.read()?;
        // After the reading, so that the tree has every cgroup that is in it.
        self.follow_changes();
        self.rescan_if_stale();
        for (id, delta) in reading.deltas {
            self.accounts.charge(&self.tree, id, delta, reading.mono_ns);
        }
        for (id, tasks) in reading.waiting {
            self.accounts.charge_waiting(&self.tree, id, &tasks, reading.mono_ns);
        }
        self.note_load(&reading.active, reading.mono_ns - self.read_mono_ns);
        self.charge_tasks(reading.active, reading.mono_ns - self.read_mono_ns, reading.mono_ns);
        self.take_samples();
        self.read_mono_ns = reading.mono_ns;
        Ok(reading.mono_ns)
    }

    /// Ends the interval. After the `last` one, nothing is kept back for later. If it fails, the
    /// interval goes on.
    pub fn end_interval(&mut self, last: bool) -> Result<Interval> {
        // The interval ends as the probe's reading begins, and that can take long.
        let packages = self.packages.read();
        let end_mono_ns = self.read()?;
        Ok(self.close_interval(packages, end_mono_ns, last))
    }

    /// The last interval when the totals can no longer be read: all that was charged before.
    fn end_without_reading(&mut self) -> Interval {
        let shortest_ns = schedule::SHORTEST_INTERVAL.as_nanos() as u64;
        let end_mono_ns = self.read_mono_ns.max(self.interval_start_ns + shortest_ns);
        self.close_interval(BoxReadings::default(), end_mono_ns, true)
    }

    fn close_interval(&mut self, packages: BoxReadings, end_mono_ns: u64, last: bool) -> Interval {
        let packages = self.packages.usages(packages, end_mono_ns - self.interval_start_ns);
        self.read_sources(end_mono_ns, last);
        self.explain_stalled();
        self.continue_turn(last);
        self.reap(if last { u64::MAX } else { end_mono_ns.saturating_sub(GRACE_NS) });
        if last {
            self.namer.finish();
            self.watch_v1();
        }
        self.report_probe_errors();

        let mut busy = self.accounts.take_busy();
        packages.values().for_each(|usage| busy.add(usage));
        self.busy.add(&busy);
        let frozen = frozen_events(&self.selection.plan.columns, &busy, &self.busy);
        let start_mono_ns = std::mem::replace(&mut self.interval_start_ns, end_mono_ns);
        let (span, now_ns) =
            (Span { start_mono_ns, end_mono_ns }, if last { u64::MAX } else { end_mono_ns });
        let [mut rows, mut late_rows] = self.accounts.close(&self.tree, &frozen, span, now_ns);
        self.has_unnamed_pod = rows.iter().any(|row| row.workload.lacks_pod_name());
        self.quotas.fill(&mut rows, &mut late_rows);
        self.explain(&mut rows, &mut late_rows, span, now_ns);
        let no_progress = self.add_interference(&mut rows, now_ns);
        let (looked_ns, look_ns) = self.look.take_time_ns();
        for row in rows.iter_mut().chain(&mut late_rows) {
            self.selection.plan.limit_to_own_cores(&mut row.usage);
        }
        for (id, usage) in packages {
            rows.push(Row::new(Workload::new(Key::Package(id)).into(), span, usage));
        }
        let counts = |(index, frozen): (usize, &bool)| !frozen && busy.event(index).is_some();
        let mut health = Health {
            recording: None,
            no_progress,
            v1_controllers: self.limits.v1_controllers(),
            drops: self.drops().map(|(reason, count, _)| (reason.to_owned(), count)).into(),
            errors: self.errors,
            workloads: self.accounts.workloads(),
            cgroups: self.tree.len(),
            counting: frozen.iter().enumerate().map(counts).collect(),
            notes: self.drop_notes(&frozen),
            cost: Cost { look_ns, ..self.probe.cost() },
            measures_stalls: self.probe.abilities.kernel.run_queues,
            looked_ns: looked_ns.min(span.ns()),
            cpus: self.probe.cpu_count(),
            host: self.host_since_last(),
            sources: self.sources.as_ref().map(Sources::statuses).unwrap_or_default(),
        };
        health.notes.extend(self.limits().into_iter().map(|limit| limit.text));
        health.notes.iter().for_each(|note| self.warnings.give_once(note));
        health.notes.extend(self.unavailable_notes(&health));
        self.needs_trim = true;
        self.clock = self.clock.follow(wall_clock());
        self.intervals += 1;
        let (number, schema) = (self.intervals, self.schema.clone());
        Interval { number, span, clock: self.clock, schema, rows, late_rows, health }
    }

    /// The events and sources that are missing, which have been logged already.
    fn unavailable_notes(&self, health: &Health) -> Vec<String> {
        let (events, why) = (&self.selection.events, &self.probe.abilities.uncountable);
        let causes = uncountable_events(events, why).into_iter();
        let events = causes.map(|(names, why)| format!("cannot count {names}: {why}"));
        let troubled = health.sources.iter().filter(|status| status.state != SourceState::Up);
        let sources = troubled.map(|it| format!("the source `{}`: {}", it.source, it.detail));
        events.chain(sources).collect()
    }

    fn host_since_last(&mut self) -> Option<HostTotals> {
        let (before, now) = (std::mem::replace(&mut self.host, host::totals())?, self.host?);
        Some(HostTotals {
            steal_ns: now.steal_ns.saturating_sub(before.steal_ns),
            interrupt_ns: now.interrupt_ns.saturating_sub(before.interrupt_ns),
            switches: now
                .switches
                .zip(before.switches)
                .map(|(now, before)| now.saturating_sub(before)),
        })
    }
}

fn wall_clock() -> WallClock {
    let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    WallClock::new(mono_ns(), unix.as_nanos() as u64)
}
