//! `doctor`'s prediction of what the agent would cost this host as it is now.

use cgmeter_abi::Budget;
use cgmeter_model::{Cost, seconds};

/// The fewest switches on the full path from which to take a mean cost. If the observation had
/// fewer, the switches of the trial before it count too.
const ENOUGH_SWITCHES: u64 = 100;

pub struct Prediction {
    /// Switches a second, on each CPU.
    rates: Vec<f64>,
    /// What the kernel's call and the short path add to each switch, if it was measured.
    fixed_ns: Option<u64>,
    /// The mean cost of a switch on the full path.
    full_ns: u64,
    /// The mean cost of the hook on wakeups, for each switch.
    wakeup_ns: u64,
    /// The cost of one reading of the counters.
    read_ns: Option<u64>,
    /// The overhead budget, as a share of each CPU.
    budget: Option<f64>,
}

impl Prediction {
    /// `before` and `after` are the total costs at the start and the end of the observation that
    /// gave `rates`. Returns `None` if no switch has taken the full path.
    pub fn new(rates: Vec<f64>, [before, after]: [&Cost; 2], budget: Option<f64>) -> Option<Self> {
        let switches = after.switches - before.switches;
        let full_switches = after.full_switches - before.full_switches;
        let full_ns = if full_switches >= ENOUGH_SWITCHES {
            (after.full_ns - before.full_ns) / full_switches
        } else {
            after.full_ns.checked_div(after.full_switches)?
        };
        Some(Self {
            rates,
            fixed_ns: after.fixed_ns,
            full_ns,
            wakeup_ns: (after.wakeup_ns - before.wakeup_ns) / switches.max(1),
            read_ns: after.each_read_ns,
            budget,
        })
    }

    /// The share of the switches that would take the full path.
    pub fn coverage(&self) -> f64 {
        let covered: f64 = self.rates.iter().map(|rate| rate * self.coverage_at(*rate)).sum();
        if covered == 0.0 { 1.0 } else { covered / self.rates.iter().sum::<f64>() }
    }

    pub fn describe_overhead(&self) -> String {
        let rate = self.rates.iter().sum::<f64>() / self.rates.len() as f64;
        let each_ns = (self.fixed_ns.unwrap_or(0) + self.wakeup_ns) as f64
            + self.coverage() * self.full_ns as f64;
        let fixed = match self.fixed_ns {
            Some(ns) => format!("{ns} ns of each is a fixed cost, outside the budget"),
            None => "that leaves out the fixed cost of each, which could not be measured".into(),
        };
        format!(
            "{rate:.0} switches a second on each CPU, at {each_ns:.0} ns each, take {:.3}% of it; {fixed}",
            100.0 * rate * each_ns / 1e9
        )
    }

    pub fn describe_budget(&self) -> String {
        let mut cost = format!("the full path takes {} ns", self.full_ns);
        if let Some(read_ns) = self.read_ns {
            cost += &format!(", at {read_ns} ns a reading of the counters");
        }
        match self.budget {
            None => format!("{cost}; there is no budget"),
            Some(budget) if self.coverage() < 1.0 => format!(
                "{cost}; with a budget of {}%, {:.1}% of the switches take it, so short waits, their \
                 blame and counters are sampled unless --overhead-budget is raised",
                100.0 * budget,
                100.0 * self.coverage()
            ),
            Some(budget) => format!(
                "{cost}; a budget of {}% covers {:.0} switches a second on each CPU",
                100.0 * budget,
                budget / seconds((self.full_ns + self.wakeup_ns).max(1))
            ),
        }
    }

    /// The share of the switches that take the full path, on a CPU that switches at a steady
    /// `rate`. This follows the rules in `ebpf/src/budget.rs`.
    fn coverage_at(&self, rate: f64) -> f64 {
        let Some(budget) = self.budget else { return 1.0 };
        // The hook on wakeups is paid first, from at most half of the budget.
        let available = budget - (rate * seconds(self.wakeup_ns)).min(budget / 2.0);
        // How many times over the budget the full path would be, if every switch took it.
        let excess = rate * seconds(self.full_ns) / available;
        if excess <= 1.0 {
            return 1.0;
        }
        1.0 / (excess * excess.ceil().min(Budget::LARGEST_DIVISOR as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn predict(rates: &[f64], budget: Option<f64>) -> Prediction {
        let cost =
            Cost { full_switches: 1000, full_ns: 500_000, fixed_ns: Some(40), ..Cost::default() };
        Prediction::new(rates.to_vec(), [&Cost::default(), &cost], budget).unwrap()
    }

    #[test]
    fn each_cpu_has_its_own_budget() {
        assert_eq!(predict(&[19_000.0, 19_000.0], Some(0.01)).coverage(), 1.0);
        assert_eq!(predict(&[200_000.0, 0.0], None).coverage(), 1.0);
        // This CPU is ten times over its budget, so it spends only a quarter of the budget.
        let busy = predict(&[200_000.0, 0.0], Some(0.01));
        let budget = busy.describe_budget();
        assert!(budget.contains("2.5% of the switches"), "{budget}");
        let overhead = busy.describe_overhead();
        assert!(overhead.contains("take 0.525% of it; 40 ns"), "{overhead}");
    }
}
