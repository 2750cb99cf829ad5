//! Follows the whole host's steal time, interrupt time and context switches.

use cgmeter_model::HostTotals;

#[derive(Default)]
pub struct HostWatch {
    /// The totals since boot at the last reading, if it succeeded.
    last: Option<HostTotals>,
}

impl HostWatch {
    pub fn take_baseline(&mut self, totals: Option<HostTotals>) {
        self.last = totals;
    }

    /// Takes in the totals since boot, and returns how much they have grown since the last reading.
    pub fn delta(&mut self, totals: Option<HostTotals>) -> Option<HostTotals> {
        let before = std::mem::replace(&mut self.last, totals)?;
        let now = totals?;
        let switches = now.switches.zip(before.switches);
        Some(HostTotals {
            steal_ns: now.steal_ns.saturating_sub(before.steal_ns),
            interrupt_ns: now.interrupt_ns.saturating_sub(before.interrupt_ns),
            switches: switches.map(|(now, before)| now.saturating_sub(before)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(amount: u64) -> Option<HostTotals> {
        Some(HostTotals { steal_ns: amount, interrupt_ns: 2 * amount, switches: Some(3 * amount) })
    }

    #[test]
    fn a_failed_reading_leaves_out_both_intervals_that_it_bounds() {
        let mut host = HostWatch::default();
        host.take_baseline(totals(10));
        let deltas = [totals(15), None, totals(30), totals(31)].map(|now| host.delta(now));
        assert_eq!(deltas, [totals(5), None, None, totals(1)]);
    }
}
