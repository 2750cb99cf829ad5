//! Folded usage, for the outputs that show the present: `top` and the derived gauges.
//!
//! Under `--min-lifetime`, what a brief cgroup used reaches its ancestor only when it ends. Added to
//! that one interval it would be a spike, and left out, a steady stream of jobs would not show. So it
//! is shown from then on, at the rate and for the time at which it happened.

use super::{Interval, Row, Span};

#[derive(Default)]
pub struct FoldedUsage {
    /// Each has the span in which it is shown.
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
