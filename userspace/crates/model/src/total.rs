//! Many intervals as one, as if the agent had measured them in one piece.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::{Culprit, Field, Health, Interval, Key, MOST_CULPRITS, MOST_PROCESSES, Row, Usage};

/// A sum keeps this many processes, so that one can still come from behind.
const PROCESSES_KEPT: usize = 32;

/// Events and buckets go by position, so their sums mean something only if all have one schema.
#[derive(Default)]
pub struct IntervalTotal {
    /// The last interval, with no rows, and with the sums of all in its health.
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
            // It stays late if it began before these intervals did.
            if late.span.start_mono_ns < start_mono_ns {
                self.late_rows.push(late);
            } else {
                self.add_row(late);
            }
        }
        std::mem::take(&mut interval.rows).into_iter().for_each(|row| self.add_row(row));
        if let Some(earlier) = &self.last {
            add_health(&mut interval.health, &earlier.health);
        }
        self.length_ns += interval.span.ns();
        self.last = Some(interval);
    }

    /// It ends with the last interval, and is as long as all together.
    pub fn finish(self) -> Option<Interval> {
        let mut total = self.last?;
        // After a boot, the monotonic clock may not go back that far.
        let (end_unix_ns, end_mono_ns) = (total.end_unix_ns(), total.span.end_mono_ns);
        let shift_ns = self.length_ns.saturating_sub(end_mono_ns);
        total.span.end_mono_ns += shift_ns;
        total.span.start_mono_ns = total.span.end_mono_ns - self.length_ns;
        total.clock = super::WallClock::new(total.span.end_mono_ns, end_unix_ns);
        total.rows =
            self.rows.into_values().map(|it| Row { span: total.span, ..it.finish() }).collect();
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
            let known = culprits.entry(more.workload.key.clone());
            known.and_modify(|it| it.wait_ns += more.wait_ns).or_insert(more);
        }
        // The later gauges stand, even if the monotonic clock has started again.
        if later.usage.gauges_mono_ns != 0 && later.usage.gauges_mono_ns < row.usage.gauges_mono_ns
        {
            row.usage.replace_gauges(0);
        }
        row.add(&later);
        row.details.processes.truncate(PROCESSES_KEPT);
        (row.workload, row.ended) = (later.workload, later.ended);
    }
}

impl RowTotal {
    fn finish(self) -> Row {
        let (mut row, mut culprits) = (self.row, Vec::from_iter(self.culprits.into_values()));
        culprits.sort_by_cached_key(|it| (Reverse(it.wait_ns), it.workload.key.clone()));
        for unnamed in culprits.drain(MOST_CULPRITS.min(culprits.len())..) {
            row.usage.increase(Field::BlameOthersNs, unnamed.wait_ns);
        }
        row.details.processes.truncate(MOST_PROCESSES);
        Row { culprits, ..row }
    }
}

fn add_health(health: &mut Health, earlier: &Health) {
    health.looked_ns += earlier.looked_ns;
    health.measures_stalls &= earlier.measures_stalls;
    health.counting.iter_mut().zip(&earlier.counting).for_each(|(now, then)| *now |= then);
    health.host = health.host.zip(earlier.host).map(|(now, then)| super::HostTotals {
        steal_ns: now.steal_ns + then.steal_ns,
        interrupt_ns: now.interrupt_ns + then.interrupt_ns,
        switches: now.switches.zip(then.switches).map(|(now, then)| now + then),
    });
}
