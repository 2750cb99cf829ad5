//! For each workload, the sums that the receiver has, and those that are still to be sent.
//!
//! Intervals are added up here and never queued, so an outage costs one sum for each workload,
//! however long it lasts. Usage leaves in a [`PendingExport`], and counts as delivered only once
//! that is confirmed. Nothing here does I/O.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use cgmeter_model::{FoldedUsage, Interval, Key, Row, Usage, WallClock, Workload};
use foldhash::HashMap;

use super::culprits::{CulpritSeries, ExportedCulprits};

/// The resolution of back ends' timestamps. They drop a second sample in the same millisecond.
pub const TICK_NS: u64 = 1_000_000;

/// How long after the end of a cumulative series the next one starts. The new series' zero must
/// follow the old one's stale marker.
const RESTART_GAP_NS: u64 = 2 * TICK_NS;

/// A series restarts once a sum is past this. OTLP's integers are signed, and a large host's
/// top-down slots can fill one in weeks.
const LARGEST_SUM: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temporality {
    Cumulative,
    Delta,
}

/// A workload's key, and how often it has been renamed.
pub type SeriesKey = (Key, u32);

pub struct Ledger {
    temporality: Temporality,
    /// The most workloads to keep. The usage of any more goes to `overflow`.
    capacity: usize,
    /// The most culprits to name for each workload.
    most_culprits: usize,
    accounts: HashMap<SeriesKey, Account>,
    /// For each workload that has been renamed, the count in the key of its current account.
    renames: HashMap<Key, u32>,
    /// The workloads that have not been sent since the last interval, in the order of sending.
    due: VecDeque<SeriesKey>,
    /// The end of the last interval, and its clock.
    latest: Option<(u64, WallClock)>,
    overflowed: u64,
    folded: FoldedUsage,
}

/// One workload's sums. Times are monotonic, so a step of the wall clock changes no duration.
struct Account {
    workload: Arc<Workload>,
    attributes: Arc<EncodedAttributes>,
    start_mono_ns: u64,
    /// The clock that the series' timestamps have been converted with.
    clock: WallClock,
    /// The usage from the start until `delivered_until_mono_ns`, which the receiver has.
    delivered: Usage,
    delivered_until_mono_ns: u64,
    unsent: Usage,
    /// The latest row, if there has been a late one since the last export. `unsent` then has usage
    /// from before `delivered_until_mono_ns`, and would give rates that are too high.
    gauge_row: Option<Box<Row>>,
    culprits: ExportedCulprits,
    needs_zero: bool,
    ended: bool,
    /// The end of the last interval that had a row for the workload.
    last_row_mono_ns: u64,
    /// Whether its last export was refused as invalid.
    was_invalid: bool,
    is_due: bool,
}

/// One workload's data, on its way to the receiver.
#[derive(Clone)]
pub struct PendingExport {
    pub workload: Arc<Workload>,
    pub attributes: Arc<EncodedAttributes>,
    pub clock: WallClock,
    pub start_mono_ns: u64,
    pub end_mono_ns: u64,
    /// The usage since the start.
    pub total: Usage,
    /// The part of `total` that the receiver does not have yet.
    pub recent: Usage,
    /// The length of the time that `recent` covers.
    pub recent_ns: u64,
    /// The row to take the gauges from, if `recent` has late usage.
    pub gauge_row: Option<Box<Row>>,
    pub culprits: Vec<CulpritSeries>,
    /// Whether to lead with a zero at the start, so that `rate()` sees the first usage.
    pub needs_zero: bool,
    pub ended: bool,
    /// Whether the workload has ended and the receiver has its final values, so that only the stale
    /// markers are left to send. If the markers went with those values, a back end that thins
    /// samples out could keep only the markers.
    pub is_stale: bool,
}

/// A workload's attributes, which each exporter keeps here once it has encoded them.
#[derive(Default)]
pub struct EncodedAttributes {
    pub otlp: OnceLock<Bytes>,
    /// `name="value"`, with commas between.
    pub labels: OnceLock<String>,
}

impl Ledger {
    pub fn new(temporality: Temporality, capacity: usize, most_culprits: usize) -> Self {
        Self {
            temporality,
            capacity,
            most_culprits,
            accounts: HashMap::default(),
            renames: HashMap::default(),
            due: VecDeque::new(),
            latest: None,
            overflowed: 0,
            folded: FoldedUsage::default(),
        }
    }

    /// Adds the interval's rows to the accounts, and makes every account due.
    pub fn absorb(&mut self, interval: &Interval) {
        self.absorb_as_of(interval, interval.clock);
    }

    /// Like `absorb`, but with `clock` in place of the interval's own.
    pub fn absorb_as_of(&mut self, interval: &Interval, clock: WallClock) {
        self.latest = Some((interval.span.end_mono_ns, clock));
        for part in self.folded.advance(interval) {
            if let Some(account) = self.accounts.get_mut(&self.current_key(&part.workload)) {
                account.show_in_gauges(&part);
            }
        }
        for row in interval.all_rows() {
            let workload = &self.follow_rename(&row.workload);
            let is_new =
                workload.path().is_some() && !self.accounts.contains_key(&series_key(workload));
            if is_new && self.accounts.len() >= self.capacity {
                self.overflowed += 1;
                self.add_row(interval, clock, &Arc::new(Workload::new(Key::Overflow)), row, false);
            } else {
                self.add_row(interval, clock, workload, row, row.ended);
            }
        }
        for (key, account) in self.accounts.iter_mut().filter(|(_, account)| !account.is_due) {
            account.is_due = true;
            self.due.push_back(key.clone());
        }
    }

    /// How many workloads are waiting to be sent.
    pub fn due(&self) -> usize {
        self.due.len()
    }

    /// How many rows there has been no room for.
    pub fn overflowed(&self) -> u64 {
        self.overflowed
    }

    /// Takes the next workload's usage. It must come back through `confirm`, `retry` or
    /// `defer` before that workload is checked out again.
    pub fn check_out(&mut self) -> Option<PendingExport> {
        let (end_mono_ns, clock) = self.latest?;
        let account = self.accounts.get_mut(&self.due.pop_front()?)?;
        account.is_due = false;
        let is_cumulative = self.temporality == Temporality::Cumulative;
        let is_all_delivered = account.last_row_mono_ns <= account.delivered_until_mono_ns;
        let is_stale = is_cumulative && account.ended && is_all_delivered;
        let starts_anew =
            !is_cumulative || account.clock != clock || is_nearly_full(&account.delivered);
        if starts_anew && !is_stale {
            account.restart(account.delivered_until_mono_ns, self.temporality);
            account.clock = clock;
        }
        let recent = take(&mut account.unsent);
        let mut total = account.delivered.clone();
        total.add(&recent);
        Some(PendingExport {
            workload: account.workload.clone(),
            attributes: account.attributes.clone(),
            clock: account.clock,
            start_mono_ns: account.start_mono_ns,
            end_mono_ns,
            total,
            recent,
            recent_ns: end_mono_ns.saturating_sub(account.delivered_until_mono_ns),
            gauge_row: account.gauge_row.take(),
            culprits: account.culprits.series(),
            needs_zero: account.needs_zero,
            ended: account.ended,
            is_stale,
        })
    }

    /// Records that the receiver has the export.
    pub fn confirm(&mut self, export: &PendingExport) {
        self.confirm_totals(export);
        if export.is_stale || (export.ended && self.temporality == Temporality::Delta) {
            self.close(export);
        }
    }

    /// Like `confirm`, but a workload that has ended stays until [`close`](Self::close).
    pub fn confirm_totals(&mut self, export: &PendingExport) {
        let Some(account) = self.accounts.get_mut(&series_key(&export.workload)) else { return };
        account.culprits.confirm(&export.culprits);
        account.delivered.clone_from(&export.total);
        account.delivered_until_mono_ns = export.end_mono_ns;
        account.needs_zero = false;
        account.was_invalid = false;
    }

    /// Ends the series of a workload whose last export is confirmed.
    pub fn close(&mut self, export: &PendingExport) {
        let key = series_key(&export.workload);
        let Some(account) = self.accounts.get_mut(&key) else { return };
        if account.last_row_mono_ns > export.end_mono_ns {
            // The workload's cgroup was made again while the export was on its way.
            account.restart(export.end_mono_ns, self.temporality);
            return;
        }
        if self.accounts.remove(&key).is_some_and(|account| account.is_due) {
            self.due.retain(|due| *due != key);
        }
        if self.current_key(&export.workload) == key {
            self.renames.remove(&key.0);
        }
    }

    /// Takes back an export that did not arrive. Its workload is the next to be sent.
    pub fn retry(&mut self, export: PendingExport) {
        if let Some(account) = self.take_back(&export)
            && !account.is_due
        {
            account.is_due = true;
            self.due.push_front(series_key(&export.workload));
        }
    }

    /// Takes back an export that was refused, and so must not be sent again. Its usage goes into
    /// the next interval's export. Returns true if the usage was given up instead.
    ///
    /// If the receiver called the export invalid, the likely cause is an initial zero that is too
    /// old to store or is stored already, so the zero is left out from now on. Usage that would
    /// come back unchanged for ever is given up: a delta's at once, and an ended workload's when it
    /// is invalid for the second time in a row.
    pub fn defer(&mut self, export: PendingExport, is_invalid: bool) -> bool {
        let Some(account) = self.accounts.get_mut(&series_key(&export.workload)) else {
            return false;
        };
        let was_invalid = std::mem::replace(&mut account.was_invalid, is_invalid);
        let would_repeat = self.temporality == Temporality::Delta || (export.ended && was_invalid);
        if is_invalid && would_repeat {
            self.confirm_totals(&export);
            if export.ended {
                self.close(&export);
            }
            return !export.is_stale;
        }
        if let Some(account) = self.take_back(&export)
            && is_invalid
        {
            account.needs_zero = false;
            account.culprits.skip_initial_zeros();
        }
        false
    }

    fn current_key(&self, workload: &Workload) -> SeriesKey {
        (workload.key.clone(), self.renames.get(&workload.key).copied().unwrap_or(0))
    }

    /// The workload as its account has it. If the name has changed, that account ends, and the
    /// workload that is returned has the key of a new one.
    fn follow_rename(&mut self, workload: &Arc<Workload>) -> Arc<Workload> {
        let key = self.current_key(workload);
        let Some(account) = self.accounts.get_mut(&key) else {
            self.renames.remove(&key.0);
            return workload.clone();
        };
        if account.workload.name == workload.name {
            return account.workload.clone();
        }
        account.ended = true;
        let renames = key.1 + 1;
        self.renames.insert(key.0, renames);
        Workload { renames, ..Workload::clone(workload) }.into()
    }

    fn take_back(&mut self, export: &PendingExport) -> Option<&mut Account> {
        let account = self.accounts.get_mut(&series_key(&export.workload))?;
        account.unsent.add(&export.recent);
        account.gauge_row = account.gauge_row.take().or(export.gauge_row.clone());
        Some(account)
    }

    fn add_row(
        &mut self,
        interval: &Interval,
        clock: WallClock,
        workload: &Arc<Workload>,
        row: &Row,
        ended: bool,
    ) {
        let account = self.accounts.entry(series_key(workload)).or_insert_with(|| {
            Account::new(workload.clone(), clock, row.span.start_mono_ns, self.temporality)
        });
        // If an ended workload's path is made again before it is closed, its series go on.
        account.unsent.add(&row.usage);
        let is_late = row.span != interval.span;
        if !row.folded && (is_late || account.gauge_row.is_some()) {
            account.show_in_gauges(row);
        }
        let start_mono_ns = self.temporality.start_after(interval.span.start_mono_ns);
        account.culprits.add(row, self.most_culprits, start_mono_ns, &mut account.unsent);
        account.ended = ended;
        account.last_row_mono_ns = interval.span.end_mono_ns;
    }
}

impl Account {
    /// An account for the usage that comes after `after_mono_ns`.
    fn new(
        workload: Arc<Workload>,
        clock: WallClock,
        after_mono_ns: u64,
        temporality: Temporality,
    ) -> Self {
        let mut account = Self {
            workload,
            attributes: Arc::default(),
            start_mono_ns: 0,
            clock,
            delivered: Usage::default(),
            delivered_until_mono_ns: 0,
            unsent: Usage::default(),
            gauge_row: None,
            culprits: ExportedCulprits::default(),
            needs_zero: false,
            ended: false,
            last_row_mono_ns: 0,
            was_invalid: false,
            is_due: false,
        };
        account.restart(after_mono_ns, temporality);
        account
    }

    /// Makes `row` the source of the gauges. Rows of the same span are added up.
    fn show_in_gauges(&mut self, row: &Row) {
        match &mut self.gauge_row {
            Some(shown) if shown.span == row.span => shown.add(row),
            shown => *shown = Some(row.clone().into()),
        }
    }

    /// Begins a series that holds only what comes after `after_mono_ns`.
    fn restart(&mut self, after_mono_ns: u64, temporality: Temporality) {
        self.needs_zero = temporality == Temporality::Cumulative;
        self.start_mono_ns = temporality.start_after(after_mono_ns);
        self.culprits.restart(self.start_mono_ns);
        self.delivered = Usage::default();
        self.delivered_until_mono_ns = after_mono_ns;
    }
}

impl Temporality {
    /// The start of a series that holds what comes after `after_mono_ns`.
    fn start_after(self, after_mono_ns: u64) -> u64 {
        match self {
            Self::Cumulative => after_mono_ns + RESTART_GAP_NS,
            Self::Delta => after_mono_ns,
        }
    }
}

impl PendingExport {
    /// An export that has sums, and neither times nor gauges.
    pub fn of_totals(workload: Arc<Workload>, total: Usage) -> Self {
        Self {
            workload,
            attributes: Arc::default(),
            clock: WallClock::default(),
            start_mono_ns: 0,
            end_mono_ns: 0,
            total,
            recent: Usage::default(),
            recent_ns: 0,
            gauge_row: None,
            culprits: Vec::new(),
            needs_zero: false,
            ended: false,
            is_stale: false,
        }
    }

    /// The usage that the gauges are worked out from, and the length of its span.
    pub fn for_gauges(&self) -> (&Usage, u64) {
        match &self.gauge_row {
            Some(row) => (&row.usage, row.span.ns()),
            None => (&self.recent, self.recent_ns),
        }
    }
}

pub fn series_key(workload: &Workload) -> SeriesKey {
    (workload.key.clone(), workload.renames)
}

fn is_nearly_full(usage: &Usage) -> bool {
    let counts = usage.events.iter().map(|event| event.count);
    counts.chain([usage.cpu_ns(), usage.wait_ns()]).any(|sum| sum > LARGEST_SUM)
}

#[cfg(test)]
mod tests;
