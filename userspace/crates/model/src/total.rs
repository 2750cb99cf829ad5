//! Sums many intervals into one, as if the agent had measured them in one piece.
//!
//! Its memory is bounded. Past that bound the lightest workloads are folded into the row
//! `overflow`, or released to the caller.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{
    Culprit, Field, Health, HostTotals, Interval, Key, MENTION_BYTES, MOST_CULPRITS, MOST_PEERS,
    MOST_PROCESSES, Period, Pinned, Row, Shortlist, Span, Usage, WallClock, Workload,
};

/// The room for the sums of workloads that have stopped. It holds some 15,000 plain cgroups.
const ROOM_BYTES: usize = 24 << 20;

/// A running sum keeps more processes than a row names, so that one that starts slowly can still end
/// among the busiest.
const PROCESSES_KEPT: usize = 32;

/// The same for peers, and for groups of threads.
const PEERS_KEPT: usize = 24;

/// A running sum of intervals. Events and buckets are matched by position, so their sums mean something
/// only if all the intervals have the same schema.
pub struct IntervalTotal {
    /// The last interval, without its rows. Its health holds the sums over all the intervals.
    last: Option<Interval>,
    length_ns: u64,
    rows: Shortlist<Key, RowTotal>,
    late_rows: Vec<Row>,
    /// The sum of the rows that have been folded, if there are any.
    folded: Option<Row>,
}

struct RowTotal {
    row: Row,
    culprits: HashMap<Key, Culprit>,
    /// From its first row to its last.
    period: Option<Period>,
    /// The memory of the workloads that it still names, although their own rows are gone.
    named_bytes: usize,
}

impl Default for IntervalTotal {
    fn default() -> Self {
        Self::keeping(Pinned::default())
    }
}

impl IntervalTotal {
    /// An empty sum, in which these workloads are sure to keep their rows.
    pub fn keeping(pinned: Pinned) -> Self {
        let rows = Shortlist::new(ROOM_BYTES, pinned);
        Self { last: None, length_ns: 0, rows, late_rows: Vec::new(), folded: None }
    }

    /// The sum of the intervals' lengths, which leaves out any gaps between them.
    pub fn length_ns(&self) -> u64 {
        self.length_ns
    }

    pub fn last(&self) -> Option<&Interval> {
        self.last.as_ref()
    }

    pub fn add(&mut self, interval: Interval) {
        self.add_favouring(interval, |_| false);
    }

    /// `is_favoured` picks the rows that the user asked about, which are the last to be folded.
    pub fn add_favouring(&mut self, interval: Interval, mut is_favoured: impl FnMut(&Row) -> bool) {
        let clock = interval.clock;
        for mut row in self.start_interval(interval) {
            let is_favoured = is_favoured(&row);
            if is_favoured || !self.rows.drop_at_once(&row.workload.key, &row) {
                self.add_row(row, clock, is_favoured);
                continue;
            }
            for culprit in &mut row.culprits {
                self.weigh_culprit(culprit, false);
            }
            self.fold(row);
        }
        for sum in self.make_room() {
            self.fold(sum.finish());
        }
    }

    /// Adds usage that happened within the intervals that have been added.
    pub fn add_late_row(&mut self, late: Row, is_favoured: bool) {
        let clock = self.last.as_ref().map(|last| last.clock).unwrap_or_default();
        self.add_row(late, clock, is_favoured);
    }

    /// Folds nothing. The sums that there is no room for are returned instead, as the late rows of an
    /// interval that has no others. A workload that comes back after that starts a new sum.
    pub fn add_and_release(&mut self, interval: Interval) -> Option<Interval> {
        let clock = interval.clock;
        for row in self.start_interval(interval) {
            self.add_row(row, clock, false);
        }
        let released = self.make_room();
        if released.is_empty() {
            return None;
        }
        // The rows may be from several boots, so their spans are on the wall clock.
        let span_of = |period: Period| Span {
            start_mono_ns: period.start_unix_ns,
            end_mono_ns: period.end_unix_ns,
        };
        let late_row = |sum: RowTotal| Some(Row { span: span_of(sum.period?), ..sum.finish() });
        let last = self.last.clone()?;
        Some(Interval {
            span: span_of(last.period()),
            clock: WallClock::default(),
            late_rows: released.into_iter().filter_map(late_row).collect(),
            ..last
        })
    }

    /// How many workloads have been folded into `overflow`.
    pub fn folded_count(&self) -> u64 {
        if self.folded.is_some() { self.rows.dropped_count() } else { 0 }
    }

    /// The busiest and the most delayed workloads, if one of them had been folded before it became
    /// so. Its row is then exact only in a new sum of the same intervals, [`keeping`](Self::keeping) these.
    pub fn leaders_to_sum_again(&self) -> Option<Pinned> {
        self.folded.as_ref()?;
        let leaders = Vec::from_iter(self.rows.leaders());
        leaders.iter().any(|key| !self.rows.is_whole(key)).then(|| Pinned::of(leaders))
    }

    /// The sum ends when the last interval does, and is as long as all the intervals together.
    pub fn finish(mut self) -> Option<Interval> {
        let mut total = self.last.take()?;
        if self.folded.is_some() {
            for partial in self.rows.drop_partial() {
                self.fold(partial.value.finish());
            }
        }
        if let Some(folded) = self.folded.take() {
            self.add_row(folded, total.clock, false);
        }
        let end_unix_ns = total.end_unix_ns();
        // After a reboot, the monotonic clock may read less than the sum is long.
        total.span.end_mono_ns = total.span.end_mono_ns.max(self.length_ns);
        total.span.start_mono_ns = total.span.end_mono_ns - self.length_ns;
        total.clock = WallClock::new(total.span.end_mono_ns, end_unix_ns);
        let entries = self.rows.into_entries().filter(|entry| entry.has_rows());
        total.rows =
            entries.map(|entry| Row { span: total.span, ..entry.value.finish() }).collect();
        total.rows.sort_by(|a, b| a.workload.key.cmp(&b.workload.key));
        total.late_rows = self.late_rows;
        Some(total)
    }

    /// Adds all of the interval but its rows, and returns those that belong in the sum.
    fn start_interval(&mut self, mut interval: Interval) -> impl Iterator<Item = Row> + use<> {
        self.rows.start_interval();
        let start_mono_ns = interval.span.start_mono_ns.saturating_sub(self.length_ns);
        let mut late_rows = std::mem::take(&mut interval.late_rows);
        // A row stays late if it began before these intervals did.
        let began_earlier = |late: &mut Row| late.span.start_mono_ns < start_mono_ns;
        self.late_rows.extend(late_rows.extract_if(.., began_earlier));
        let rows = std::mem::take(&mut interval.rows);
        if let Some(earlier) = &self.last {
            add_health(&mut interval.health, &earlier.health);
        }
        self.length_ns += interval.span.ns();
        self.last = Some(interval);
        late_rows.into_iter().chain(rows)
    }

    fn add_row(&mut self, mut later: Row, clock: WallClock, is_favoured: bool) {
        let key = later.workload.key.clone();
        let known = self.rows.get(&key);
        let is_new = |culprit: &Culprit| {
            known.is_none_or(|sum| !sum.culprits.contains_key(&culprit.workload.key))
        };
        let are_new = Vec::from_iter(later.culprits.iter().map(is_new));
        for (culprit, is_new) in later.culprits.iter_mut().zip(are_new) {
            self.weigh_culprit(culprit, is_new);
        }
        let entry = self.rows.entry_for(&key, &later, || RowTotal::new(&later.workload));
        entry.is_favoured |= is_favoured;
        entry.is_pinned |= later.workload.path().is_none();
        entry.value.add(later, clock);
        entry.bytes = entry.value.bytes();
    }

    /// A culprit counts as busy for the time that it cost. `is_new` says whether this victim has yet to name it.
    fn weigh_culprit(&mut self, Culprit { workload, wait_ns }: &mut Culprit, is_new: bool) {
        let entry = self.rows.entry(&workload.key, || RowTotal::new(workload));
        entry.add_busy_ns(*wait_ns);
        entry.bytes = entry.value.bytes();
        if is_new {
            entry.mentions += 1;
            // Each page of a recording has a copy of its own, and one is enough.
            if entry.value.row.workload == *workload {
                *workload = entry.value.row.workload.clone();
            }
        }
    }

    /// Takes out the lightest sums, if there are too many.
    fn make_room(&mut self) -> Vec<RowTotal> {
        if !self.rows.is_full() {
            return Vec::new();
        }
        let dropped = self.rows.drop_lightest();
        let with_rows = HashSet::from_iter(self.rows.iter().map(|(key, _)| key.clone()));
        for (_, entry) in self.rows.entries_mut() {
            entry.value.forget_minor_culprits(&with_rows);
            entry.bytes = entry.value.bytes();
        }
        dropped.into_iter().map(|entry| entry.value).collect()
    }

    fn fold(&mut self, mut row: Row) {
        let empty = || Row::new(Workload::new(Key::Overflow).into(), row.span, Usage::default());
        let folded = self.folded.get_or_insert_with(empty);
        row.name_only(|_| false);
        folded.usage.add(&row.usage);
        let longest_ns = &mut folded.details.longest_wait_ns;
        *longest_ns = row.details.longest_wait_ns.max(*longest_ns);
    }
}

impl RowTotal {
    fn new(workload: &Arc<Workload>) -> Self {
        let row = Row::new(workload.clone(), Span::default(), Usage::default());
        Self { row, culprits: HashMap::default(), period: None, named_bytes: 0 }
    }

    fn add(&mut self, mut later: Row, clock: WallClock) {
        let Self { row, culprits, period, .. } = self;
        for more in std::mem::take(&mut later.culprits) {
            let entry = culprits.entry(more.workload.key.clone());
            entry.and_modify(|known| known.wait_ns += more.wait_ns).or_insert(more);
        }
        // The later row's gauges must replace the earlier ones, even if a reboot has reset the monotonic clock.
        let has_gauges = later.usage.gauges_mono_ns != 0;
        if has_gauges && later.usage.gauges_mono_ns < row.usage.gauges_mono_ns {
            row.usage.replace_gauges(0);
        }
        row.add(&later);
        row.details.processes.truncate(PROCESSES_KEPT);
        if let Some(replies) = &mut row.details.replies {
            replies.keep_longest(PEERS_KEPT, PEERS_KEPT);
        }
        let happened = Period::before(clock.unix_ns(later.span.end_mono_ns), later.span.ns());
        *period = Some(period.map_or(happened, |period| period.union(happened)));
        if row.workload != later.workload {
            row.workload = later.workload;
        }
        row.ended = later.ended;
    }

    fn bytes(&self) -> usize {
        let own_bytes = self.row.footprint_bytes() + self.row.workload.footprint_bytes();
        own_bytes + self.culprits.capacity() * MENTION_BYTES / 2 + self.named_bytes
    }

    /// Stops naming the workloads that are not in `with_rows`, except those that it lost most to.
    fn forget_minor_culprits(&mut self, with_rows: &HashSet<Key>) {
        let has_row = |workload: &Workload| with_rows.contains(&workload.key);
        let details = &self.row.details;
        let culprits = worst_first(self.culprits.values().cloned());
        let culprits = culprits.iter().map(|culprit| &culprit.workload).take(MOST_CULPRITS);
        let related = details.relations.iter().map(|relation| &relation.workload);
        let slowing = details.slowdowns().map(|slowdown| &slowdown.workload);
        let peers = details.awaited_workloads().map(|(peer, _)| peer);
        let major = culprits
            .chain(related.take(MOST_CULPRITS))
            .chain(slowing.take(MOST_CULPRITS))
            .chain(peers.take(MOST_PEERS));
        let without_rows = Vec::from_iter(major.filter(|workload| !has_row(workload)).cloned());
        self.named_bytes = without_rows.iter().map(|workload| workload.footprint_bytes()).sum();

        let is_named = |workload: &Workload| {
            has_row(workload) || without_rows.iter().any(|major| major.key == workload.key)
        };
        let minor = self.culprits.extract_if(|_, culprit| !is_named(&culprit.workload));
        self.row.culprits.extend(minor.map(|(_, culprit)| culprit));
        self.row.name_only(is_named);
    }

    fn finish(self) -> Row {
        let mut row = self.row;
        let mut culprits = worst_first(self.culprits.into_values());
        for unnamed in culprits.drain(MOST_CULPRITS.min(culprits.len())..) {
            row.usage.increase(Field::BlameOthersNs, unnamed.wait_ns);
        }
        row.details.processes.truncate(MOST_PROCESSES);
        Row { culprits, ..row }
    }
}

fn worst_first(culprits: impl Iterator<Item = Culprit>) -> Vec<Culprit> {
    let mut culprits = Vec::from_iter(culprits);
    culprits.sort_unstable_by(|a, b| {
        b.wait_ns.cmp(&a.wait_ns).then_with(|| a.workload.key.cmp(&b.workload.key))
    });
    culprits
}

fn add_health(health: &mut Health, earlier: &Health) {
    health.looked_ns += earlier.looked_ns;
    health.is_withheld |= earlier.is_withheld;
    crate::add_earlier_notes(&mut health.notes, &earlier.notes);
    for (cpu, idle_ns) in &mut health.idle_ns_by_cpu {
        if let Ok(at) = earlier.idle_ns_by_cpu.binary_search_by_key(cpu, |(cpu, _)| *cpu) {
            *idle_ns += earlier.idle_ns_by_cpu[at].1;
        }
    }
    health.look_gaps = health.look_gaps.union(earlier.look_gaps);
    health.has_dropped |= earlier.has_dropped;
    health.has_scanned_stacks |= earlier.has_scanned_stacks;
    health.measures_stalls &= earlier.measures_stalls;
    health.measures_states &= earlier.measures_states;
    health.measures_replies &= earlier.measures_replies;
    for (has_counted, counted_earlier) in health.counting.iter_mut().zip(&earlier.counting) {
        *has_counted |= counted_earlier;
    }
    health.host = health.host.zip(earlier.host).map(|(now, then)| HostTotals {
        steal_ns: now.steal_ns + then.steal_ns,
        interrupt_ns: now.interrupt_ns + then.interrupt_ns,
        switches: now.switches.zip(then.switches).map(|(now, then)| now + then),
    });
}
