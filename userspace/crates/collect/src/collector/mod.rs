//! Wires the probe, the workloads and the observers together, and fixes the order in which they are
//! read and charged. It keeps no subject's state itself, and `schedule` decides when each step is taken.

mod error_log;
mod timeline;
mod workloads;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_events::Selection;
use cgmeter_model::{
    Cost, Health, Interval, Key, Row, Schema, Span, Usage, V1Controllers, Workload,
};
use log::{Level, debug, info, log, warn};

use self::error_log::ErrorLog;
use self::timeline::Timeline;
use self::workloads::Workloads;
use crate::accounting::Policy;
use crate::observers::drops::{DropContext, Drops};
use crate::observers::hybrid::HybridWatch;
use crate::observers::look::{self, LookPlan, LookPolicy};
use crate::observers::notes::{self, Limitation, uncountable_events};
use crate::observers::{Observers, progress};
use crate::probe::{self, BoxReadings, Packages, Probe, QuietSettings, host, mono_ns};
use crate::sources::SourceSettings;
use crate::sources::cgroupfs::CgroupFs;
use crate::stopwatch::Stopwatch;
use crate::workload::{Filter, GroupBy, Hierarchy, Naming, PendingWorkload, ROOT};

/// How long a removed cgroup keeps its row. Its last task's last switch can follow the `rmdir`.
const GRACE_NS: u64 = 500_000_000;

/// No interval is shorter, which leaves a millisecond each for a stale marker, an initial zero and a value.
pub(crate) const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);

pub struct Settings {
    pub selection: Arc<Selection>,
    /// The schema of that selection.
    pub schema: Arc<Schema>,
    pub filter: Filter,
    pub group_by: GroupBy,
    pub naming: Naming,
    pub sources: SourceSettings,
    pub policy: Policy,
    pub max_cgroups: Option<u32>,
    pub quiet: QuietSettings,
    pub cgroup_root: Option<PathBuf>,
    pub sysfs_root: PathBuf,
    pub budget: Option<f64>,
    pub looks: LookPolicy,
    /// Whether the command reports what the agent costs, which takes measuring at the start.
    pub reports_cost: bool,
}

pub struct Collector {
    pub probe: Probe,
    pub selection: Arc<Selection>,
    schema: Arc<Schema>,
    v1_controllers: V1Controllers,
    workloads: Workloads,
    packages: Packages,
    observers: Observers,
    timeline: Timeline,
    errors: ErrorLog,
    /// Whether an interval has ended since free memory was last returned to the kernel.
    needs_trim: bool,
}

/// Starting, and what the commands ask before they hand the collector to its thread.
impl Collector {
    /// Starts counting. The first interval begins as this returns.
    pub fn start(settings: Settings) -> Result<Self> {
        let hierarchy = Hierarchy::find(settings.cgroup_root.as_deref())?;
        let mut probe = Probe::start(&probe::Options {
            plan: &settings.selection.plan,
            wait_bounds_ns: settings.schema.buckets.for_kernel(),
            max_cgroups: settings.max_cgroups,
            quiet: &settings.quiet,
            cgroup2: hierarchy.v1.is_none().then_some(&hierarchy.mount),
            looks: settings.looks,
            budget: settings.budget,
            v1: hierarchy.v1,
            progress: progress::options(&settings.selection, &settings.schema, settings.looks),
            sysfs_root: &settings.sysfs_root,
        })?;
        probe.track(ROOT);
        let cgroupfs = CgroupFs::new(&hierarchy);
        let packages = Packages::start(&settings.selection.plan, &probe.abilities.uncountable);
        let observers =
            Observers::new(&probe, &hierarchy, &cgroupfs, settings.looks, &settings.sysfs_root);
        let reports_cost = settings.reports_cost;
        let mut collector = Self {
            selection: settings.selection.clone(),
            schema: settings.schema.clone(),
            v1_controllers: cgroupfs.v1_controllers(),
            workloads: Workloads::new(settings, hierarchy, &probe)?,
            probe,
            packages,
            observers,
            timeline: Timeline::new(),
            errors: ErrorLog::default(),
            needs_trim: false,
        };
        collector.begin_counting(reports_cost)?;
        collector.take_baselines()?;
        Ok(collector)
    }

    fn begin_counting(&mut self, reports_cost: bool) -> Result<()> {
        self.workloads.rescan(&mut self.probe)?;
        for pending in self.pending_workloads()? {
            self.observers.quotas.take_baseline(&pending.path);
        }
        // Without run queues there is no short path to measure.
        if reports_cost
            && self.probe.abilities.kernel.run_queues
            && let Err(err) = self.probe.measure_fixed_cost()
        {
            warn!("{err:#}; the agent's cost will read low");
        }
        self.probe.begin()?;
        if self.observers.look.is_continuous() {
            self.begin_look(LookPlan::WHOLE);
        }
        Ok(())
    }

    /// What happened before these readings belongs to no interval, and nor does its blame.
    fn take_baselines(&mut self) -> Result<()> {
        let Self { probe, workloads, packages, observers, .. } = self;
        packages.usages(packages.read(), 0);
        let baseline = probe.read()?;
        probe.samples();
        probe.sums();
        observers.interrupts.take_baseline(host::cpu_times());
        observers.host.take_baseline(host::totals());
        observers.states.take_baseline(probe);
        workloads.take_source_baselines(baseline.mono_ns);
        self.timeline.begin(baseline.mono_ns);
        self.observers.replies.begin(baseline.mono_ns);
        Ok(())
    }

    /// The workloads that exist, whether or not they do anything.
    pub fn pending_workloads(&self) -> Result<Vec<Arc<PendingWorkload>>> {
        self.workloads.pending(&self.probe)
    }

    /// The workloads of the processes that have this id or name.
    pub fn workloads_of_process(&self, pid_or_name: &str) -> Vec<Key> {
        self.workloads.of_process(pid_or_name)
    }

    /// Keeps these workloads out of `overflow`. It also samples progress on the cache that they use
    /// most, for as long as looks are continuous.
    pub fn focus_on(&mut self, subjects: Vec<Key>) {
        self.workloads.accounts.focus_on(&subjects);
        self.observers.progress.focus_on(subjects);
    }

    /// Sets whether [`limits`](Self::limits) mentions pods whose names were not found. Each interval sets it anew.
    pub fn set_has_unnamed_pod(&mut self, has_unnamed_pod: bool) {
        self.observers.notes.has_unnamed_pod = has_unnamed_pod;
    }

    /// The ways in which this host limits what can be measured, whatever runs on it.
    pub fn limits(&self) -> Vec<Limitation> {
        let Observers { notes, hybrid, .. } = &self.observers;
        let cgroups = notes::CgroupTrouble {
            denied: self.workloads.denied.as_ref(),
            hybrid_note: hybrid.as_ref().and_then(HybridWatch::note),
            has_rolled_up_by_depth: self.workloads.tree.has_rolled_up_by_depth,
        };
        notes.limitations(&self.probe, &self.selection.plan.columns, cgroups)
    }

    /// Logs what cannot be measured, and that counting has begun.
    pub(crate) fn log_start(&mut self) {
        // Only `why` looks continuously, and it ends with the same facts in its notes.
        let level = if self.observers.look.is_continuous() { Level::Debug } else { Level::Warn };
        let uncountable = &self.probe.abilities.uncountable;
        for (names, why) in uncountable_events(&self.selection.events, uncountable) {
            log!(level, "continuing without {names}: {why}");
        }
        for limitation in self.limits() {
            self.errors.warn_once(&limitation.text);
        }
        info!("counting on {} CPUs", self.probe.cpu_count());
    }
}

/// The steps between readings.
impl Collector {
    /// Applies the kernel's notices to the tree. Returns whether there were any, or tasks have moved.
    pub(crate) fn follow_changes(&mut self) -> bool {
        self.workloads.follow_changes(&mut self.probe)
    }

    /// Does what must be done about once a second: it handles lost notices, removed cgroups and
    /// hotplug, and begins any look or turn that is due.
    pub(crate) fn housekeeping(&mut self) {
        self.rescan_if_stale();
        self.take_samples();
        let claimed = self.observers.claim_look(&mut self.probe, &self.workloads.tree);
        if let Some(plan) = self.errors.check(claimed).flatten() {
            self.begin_look(plan);
        }
        if self.observers.pace.take_wants_reading() {
            let read = self.read_probe();
            self.errors.check(read);
        }
        self.begin_progress_turn_if_due();
        let removed_by_ns = mono_ns().saturating_sub(GRACE_NS);
        self.workloads.retire_removed(&mut self.probe, &mut self.observers, removed_by_ns);
        // By now the outputs have freed the last interval, and the workloads that ended in it.
        if std::mem::take(&mut self.needs_trim) {
            probe::trim_heap();
        }
        self.probe.housekeeping();
        self.watch_v1();
        self.report_probe_errors();
    }

    /// Takes in the kernel's samples and sums. It must come before removed cgroups are retired,
    /// while the ids in them still have names.
    pub(crate) fn take_samples(&mut self) {
        let samples = self.probe.samples();
        let sums = self.probe.sums();
        let mishaps = self.probe.mishaps();
        self.follow_changes();
        let now_ns = mono_ns();
        let Workloads { tree, accounts, .. } = &mut self.workloads;
        self.observers.charge_sums(&self.probe, tree, accounts, sums, now_ns);
        self.observers.states.charge_mishaps(&mut self.probe, tree, accounts, mishaps, now_ns);
        for (id, holders) in samples {
            accounts.sample(tree, id, &holders, now_ns);
        }
    }

    /// Samples who waits for whom. Returns how long to wait before the next call.
    pub(crate) fn sample_sockets(&mut self) -> Duration {
        self.follow_changes();
        let Workloads { tree, accounts, .. } = &mut self.workloads;
        self.errors.check(self.observers.sample_sockets(&mut self.probe, tree, accounts));
        self.observers.replies.pace.next_pause()
    }

    /// Rescans the hierarchy if notices were lost.
    fn rescan_if_stale(&mut self) {
        if let Some(losses) = self.errors.check(self.probe.losses()) {
            let has_lost_notices = self.observers.drops.update(losses);
            if has_lost_notices {
                self.workloads.needs_rescan = true;
                self.probe.flush_after_lost_notices();
            }
        }
        if self.workloads.needs_rescan {
            let rescanned = self.workloads.rescan(&mut self.probe);
            self.errors.check(rescanned.context("new cgroups are unattributed for now"));
        }
    }

    fn watch_v1(&mut self) {
        let Some(hybrid) = &mut self.observers.hybrid else { return };
        let Some(moves) = self.errors.check(self.probe.moves_in_other_hierarchies()) else {
            return;
        };
        hybrid.check(&self.workloads.hierarchy, moves);
        if let Some(note) = hybrid.note() {
            self.errors.warn_once(&note);
        }
    }

    fn report_probe_errors(&mut self) {
        for err in self.probe.take_errors() {
            self.errors.report(&err);
        }
    }

    /// Counts and logs the failure of a step that will be tried again.
    pub(crate) fn report_error(&mut self, err: &anyhow::Error) {
        self.errors.report(err);
    }

    /// Sets whether there is too little time to give every counter group a turn in each interval.
    pub(crate) fn set_rotation_is_slow(&mut self, is_slow: bool) {
        self.observers.notes.rotation_is_slow = is_slow;
    }

    pub(crate) fn interval_age(&self) -> Duration {
        Duration::from_nanos(mono_ns() - self.timeline.interval_start_mono_ns)
    }
}

/// Closer looks, and turns of sampling progress.
impl Collector {
    pub(crate) fn is_looking(&self) -> bool {
        self.observers.look.is_on()
    }

    fn begin_look(&mut self, plan: LookPlan) {
        debug!("taking a closer look");
        self.errors.check(self.observers.begin_look(&mut self.probe, plan));
    }

    /// Takes a sample, and ends the look if its time is up. Returns how long to wait before the next call.
    pub(crate) fn continue_look(&mut self) -> Duration {
        let stopwatch = Stopwatch::start();
        self.take_samples();
        // A look covers the time up to its last sample, however long that sample then takes.
        let sampled_ns = mono_ns();
        let Self { probe, workloads: Workloads { tree, accounts, .. }, observers, errors, .. } =
            self;
        errors.check(observers.sample_stacks(probe, tree, accounts, sampled_ns));
        observers.take_look_baselines();
        let took = stopwatch.worked();
        if observers.look.time_left(sampled_ns) == Some(Duration::ZERO) {
            observers.end_look(probe, tree, sampled_ns, took);
        }
        let pause = look::pause_after(took);
        // With no look in progress, the next must be free to take its first step at once.
        self.observers.look.time_left(mono_ns()).map_or(Duration::ZERO, |left| pause.min(left))
    }

    pub(crate) fn is_sampling_progress(&self) -> bool {
        self.observers.progress.is_on()
    }

    fn begin_progress_turn_if_due(&mut self) {
        let begun = self.observers.progress.begin_turn_if_due(&mut self.probe);
        self.errors.check(begun);
    }

    /// Takes the new samples of progress. Ends the turn if its time is up, or if this is the `last` chance.
    pub(crate) fn continue_progress_turn(&mut self, last: bool) {
        if !self.is_sampling_progress() {
            return;
        }
        self.follow_changes();
        let Observers { look, progress, .. } = &mut self.observers;
        self.errors.check(progress.take_samples(&mut self.probe, &self.workloads.tree));
        if !last && !progress.is_turn_over(mono_ns()) {
            return;
        }
        self.errors.check(progress.end_turn(&mut self.probe));
        if look.is_continuous() {
            if !look.gaps().wakeups {
                progress.judge_wakeups(look.total_time_ns(mono_ns()));
            }
            if !last {
                self.begin_progress_turn_if_due();
            }
        }
    }
}

/// Readings, and the end of an interval.
impl Collector {
    /// Reads the probe and the sources without ending the interval.
    pub(crate) fn read_within_interval(&mut self) -> Result<()> {
        let read_mono_ns = self.read_probe()?;
        self.workloads.charge_sources(read_mono_ns, false);
        Ok(())
    }

    /// Charges all that has happened so far, and returns the time of the reading. If it fails,
    /// nothing is lost.
    fn read_probe(&mut self) -> Result<u64> {
        let reading = self.probe.read()?;
        // These come after the reading, so that the tree has every cgroup that is in it.
        self.follow_changes();
        self.rescan_if_stale();

        let now_ns = reading.mono_ns;
        let elapsed_ns = now_ns - self.timeline.last_read_mono_ns;
        let Workloads { tree, accounts, .. } = &mut self.workloads;
        self.observers.observe_waits(tree, &reading, elapsed_ns);
        for (id, delta) in reading.deltas {
            accounts.charge(tree, id, delta, now_ns);
        }
        for (id, tasks) in reading.waiting {
            accounts.charge_waiting(tree, id, &tasks, now_ns);
        }
        self.observers.charge_tasks(
            &mut self.probe,
            tree,
            accounts,
            reading.active,
            elapsed_ns,
            now_ns,
        );
        self.take_samples();
        let Workloads { tree, accounts, .. } = &mut self.workloads;
        self.observers.states.charge_refusals(&mut self.probe, tree, accounts, true, now_ns);
        self.timeline.last_read_mono_ns = now_ns;
        Ok(now_ns)
    }

    /// Ends the interval. After the `last` one, nothing is kept back for later. If it fails, the
    /// interval goes on.
    pub fn end_interval(&mut self, last: bool) -> Result<Interval> {
        // The packages come first: the interval ends as the probe's reading begins, and that can take long.
        let packages = self.packages.read();
        let end_mono_ns = self.read_probe()?;
        Ok(self.close_interval(packages, end_mono_ns, last))
    }

    /// Makes the last interval when the totals can no longer be read, from all that was charged before.
    pub(crate) fn end_without_reading(&mut self) -> Interval {
        let earliest_end_ns =
            self.timeline.interval_start_mono_ns + SHORTEST_INTERVAL.as_nanos() as u64;
        let end_mono_ns = self.timeline.last_read_mono_ns.max(earliest_end_ns);
        self.close_interval(BoxReadings::default(), end_mono_ns, true)
    }

    fn close_interval(&mut self, packages: BoxReadings, end_mono_ns: u64, last: bool) -> Interval {
        let span = Span { start_mono_ns: self.timeline.interval_start_mono_ns, end_mono_ns };
        let packages = self.packages.usages(packages, end_mono_ns - span.start_mono_ns);
        let Workloads { tree, accounts, .. } = &mut self.workloads;
        self.observers.charge_unseen_async_io(tree, accounts, span);
        self.observers.replies.charge_until(tree, accounts, end_mono_ns);
        self.finish_charging(end_mono_ns, last);

        let mut busy = self.workloads.accounts.take_busy();
        for usage in packages.values() {
            busy.add(usage);
        }
        let frozen = self.observers.frozen.check(&self.selection.plan.columns, &busy);

        // For the last interval every deadline has passed, so no usage waits for a name or an age.
        let now_ns = if last { u64::MAX } else { end_mono_ns };
        let Workloads { tree, accounts, .. } = &mut self.workloads;
        let [mut rows, mut late_rows] = accounts.close(tree, &frozen, span, now_ns);
        self.observers.quotas.note_gaps(accounts.take_promoted());
        let mut resources = self.observers.add_to_rows(&mut rows, &mut late_rows, span, now_ns);
        resources.extend(self.observers.states.end_interval(
            tree,
            &mut rows,
            &mut late_rows,
            now_ns,
        ));
        accounts.weigh_culprits(&rows);
        for row in rows.iter_mut().chain(&mut late_rows) {
            self.selection.plan.limit_to_own_cores(&mut row.usage);
        }
        for (id, usage) in packages {
            rows.push(Row::new(Workload::new(Key::Package(id)).into(), span, usage));
        }

        let health = self.health(span, &busy, &frozen);
        self.needs_trim = true;
        let (number, clock) = self.timeline.end_interval(end_mono_ns);
        Interval {
            number,
            span,
            clock,
            schema: self.schema.clone(),
            rows,
            late_rows,
            resources,
            is_attributed: false,
            health,
        }
    }

    /// Brings in all that belongs to the interval and is not part of the probe's reading.
    fn finish_charging(&mut self, end_mono_ns: u64, last: bool) {
        self.workloads.charge_sources(end_mono_ns, last);
        self.observers.explain_stalls(&self.workloads.tree);
        self.continue_progress_turn(last);
        let removed_by_ns = if last { u64::MAX } else { end_mono_ns.saturating_sub(GRACE_NS) };
        self.workloads.retire_removed(&mut self.probe, &mut self.observers, removed_by_ns);
        if last {
            self.workloads.finish_naming();
            self.watch_v1();
        }
        self.report_probe_errors();
    }

    /// Describes how the measuring went in the interval `span`, and logs any note that is new.
    fn health(&mut self, span: Span, busy: &Usage, frozen: &[bool]) -> Health {
        let Self { probe, selection, workloads, observers, .. } = self;
        let drops = observers.drops.list(&DropContext {
            overflow_charges: workloads.accounts.overflow_charges(),
            lost_progress_samples: probe.progress.as_ref().map_or(0, |sampler| sampler.lost),
            was_map_full: probe.take_was_full(),
            has_denied_cgroup: workloads.denied.is_some(),
            is_in_pid_namespace: host::is_in_pid_namespace(),
        });
        let mut notes = Vec::from_iter(notes::frozen_note(&selection.events, frozen));
        notes.extend(drops.iter().filter_map(|drops| drops.note()).map(str::to_owned));
        notes.extend(observers.pass_notes());
        let is_counting =
            |(index, is_frozen): (usize, &bool)| !is_frozen && busy.event(index).is_some();
        let look_time = observers.look.take_time();
        let mut health = Health {
            recording: None,
            no_progress: observers.progress.why_not_sampling(probe),
            v1_controllers: self.v1_controllers,
            has_dropped: drops.iter().any(Drops::can_hide_a_cause),
            drops: drops.map(|drops| (drops.reason.to_owned(), drops.count)).into(),
            errors: self.errors.failures(),
            workloads: workloads.accounts.workloads(),
            cgroups: workloads.tree.len(),
            counting: frozen.iter().enumerate().map(is_counting).collect(),
            refusals: None,
            is_withheld: false,
            notes,
            cost: Cost { look_ns: look_time.total_ns, ..probe.cost() },
            measures_stalls: probe.measures_stalls(),
            misses_hard_interrupts: probe.abilities.kernel.cpu_time_has_interrupts,
            measures_states: probe.measures_states(),
            measures_replies: observers.replies.end_interval(),
            looked_ns: look_time.interval_ns.min(span.ns()),
            look_gaps: look_time.gaps,
            has_scanned_stacks: look_time.has_scanned,
            cpus: probe.cpu_count(),
            idle_ns_by_cpu: observers.idle.end_interval(span),
            isolated_cpus: probe.isolated_cpus().to_vec(),
            host: observers.host.delta(host::totals()),
            sources: workloads.source_statuses(),
        };
        health.notes.extend(self.limits().into_iter().map(|limitation| limitation.text));
        for note in &health.notes {
            self.errors.warn_once(note);
        }
        // These come after the logging, since they were logged when they were found.
        let uncountable = &self.probe.abilities.uncountable;
        health.notes.extend(notes::unavailable(
            &self.selection.events,
            uncountable,
            &health.sources,
        ));
        health
    }
}
