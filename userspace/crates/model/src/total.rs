//! Sums many intervals into one, as if the agent had measured them in one piece.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::{
    Culprit, Field, Health, HostTotals, Interval, Key, MOST_CULPRITS, MOST_PROCESSES, Row, Usage,
    WallClock,
};

/// A running sum keeps more processes than a row names, so that one that starts slowly can still end
/// among the busiest.
const PROCESSES_KEPT: usize = 32;

/// A running sum of intervals. Events and buckets are matched by position, so their sums mean something
/// only if all the intervals have the same schema.
#[derive(Default)]
pub struct IntervalTotal {
    /// The last interval, without its rows. Its health holds the sums over all the intervals.
    last: Option<Interval>,
    length_ns: u64,
    rows: HashMap<Key, RowTotal>,
    late_rows: Vec<Row>,
}

struct RowTotal {
    row: Row,
    culprits: HashMap<Key, Culprit>,
}

impl IntervalTotal {
    /// The sum of the intervals' lengths, which leaves out any gaps between them.
    pub fn length_ns(&self) -> u64 {
        self.length_ns
    }

    pub fn last(&self) -> Option<&Interval> {
        self.last.as_ref()
    }

    pub fn add(&mut self, mut interval: Interval) {
        let start_mono_ns = interval.span.start_mono_ns.saturating_sub(self.length_ns);
        for late in std::mem::take(&mut interval.late_rows) {
            // A row stays late if it began before these intervals did.
            if late.span.start_mono_ns < start_mono_ns {
                self.late_rows.push(late);
            } else {
                self.add_row(late);
            }
        }
        for row in std::mem::take(&mut interval.rows) {
            self.add_row(row);
        }
        if let Some(earlier) = &self.last {
            add_health(&mut interval.health, &earlier.health);
        }
        self.length_ns += interval.span.ns();
        self.last = Some(interval);
    }

    /// The sum ends when the last interval does, and is as long as all the intervals together.
    pub fn finish(self) -> Option<Interval> {
        let mut total = self.last?;
        let end_unix_ns = total.end_unix_ns();
        // After a reboot, the monotonic clock may read less than the sum is long.
        total.span.end_mono_ns = total.span.end_mono_ns.max(self.length_ns);
        total.span.start_mono_ns = total.span.end_mono_ns - self.length_ns;
        total.clock = WallClock::new(total.span.end_mono_ns, end_unix_ns);
        total.rows =
            self.rows.into_values().map(|sum| Row { span: total.span, ..sum.finish() }).collect();
        total.rows.sort_by(|a, b| a.workload.key.cmp(&b.workload.key));
        total.late_rows = self.late_rows;
        Some(total)
    }

    fn add_row(&mut self, mut later: Row) {
        let RowTotal { row, culprits } =
            self.rows.entry(later.workload.key.clone()).or_insert_with(|| {
                let row = Row::new(later.workload.clone(), later.span, Usage::default());
                RowTotal { row, culprits: HashMap::default() }
            });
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
        row.workload = later.workload;
        row.ended = later.ended;
    }
}

impl RowTotal {
    fn finish(self) -> Row {
        let mut row = self.row;
        let mut culprits = Vec::from_iter(self.culprits.into_values());
        culprits
            .sort_by_cached_key(|culprit| (Reverse(culprit.wait_ns), culprit.workload.key.clone()));
        for unnamed in culprits.drain(MOST_CULPRITS.min(culprits.len())..) {
            row.usage.increase(Field::BlameOthersNs, unnamed.wait_ns);
        }
        row.details.processes.truncate(MOST_PROCESSES);
        Row { culprits, ..row }
    }
}

fn add_health(health: &mut Health, earlier: &Health) {
    health.looked_ns += earlier.looked_ns;
    health.is_withheld |= earlier.is_withheld;
    crate::add_earlier_notes(&mut health.notes, &earlier.notes);
    health.measures_stalls &= earlier.measures_stalls;
    for (has_counted, counted_earlier) in health.counting.iter_mut().zip(&earlier.counting) {
        *has_counted |= counted_earlier;
    }
    health.host = health.host.zip(earlier.host).map(|(now, then)| HostTotals {
        steal_ns: now.steal_ns + then.steal_ns,
        interrupt_ns: now.interrupt_ns + then.interrupt_ns,
        switches: now.switches.zip(then.switches).map(|(now, then)| now + then),
    });
}
