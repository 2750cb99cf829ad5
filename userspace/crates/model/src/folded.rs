//! The usage of brief cgroups, for the outputs that show the present: `top` and the derived gauges.
//!
//! Under `--min-lifetime`, what a brief cgroup used is added to its ancestor ("folded") only when the
//! cgroup ends. Shown in that one interval, it would be a spike. Left out, it would hide a steady stream
//! of jobs. So it is shown from then on, at the rate at which it happened and for as long as it took.

use super::{Interval, Row, Span};

#[derive(Default)]
pub struct FoldedUsage {
    /// Each row's span is the time in which it is shown.
    rows: Vec<Row>,
}

impl FoldedUsage {
    /// Takes in the interval's folded rows, and returns the parts that are to be shown with it.
    pub fn advance(&mut self, interval: &Interval) -> Vec<Row> {
        let start_mono_ns = interval.span.start_mono_ns;
        for row in interval.late_rows.iter().filter(|row| row.folded) {
            let end_mono_ns = start_mono_ns.saturating_add(row.span.ns());
            self.rows.push(Row { span: Span { start_mono_ns, end_mono_ns }, ..row.clone() });
        }
        self.rows.retain(|row| row.span.end_mono_ns > start_mono_ns);
        self.rows.iter().filter_map(|row| row.within(interval.span)).collect()
    }
}
