//! `doctor`'s prediction of what the agent would cost this host as it is now.

use cgmeter_abi::Budget;
use cgmeter_model::{Cost, seconds};

/// With fewer full switches than this to go by, those of the trial before are used too.
const ENOUGH_SWITCHES: u64 = 100;

pub struct Prediction {
    /// Switches a second, on each CPU.
    rates: Vec<f64>,
    fixed_ns: Option<u64>,
    full_ns: u64,
    wakeup_ns: u64,
    read_ns: Option<u64>,
    budget: Option<f64>,
}

impl Prediction {
    /// The costs are those at either end of the time in which the rates were seen.
    pub fn new(rates: Vec<f64>, [before, after]: [&Cost; 2], budget: Option<f64>) -> Option<Self> {
        let new = |field: fn(&Cost) -> u64| field(after) - field(before);
        let full_ns = match new(|it| it.full_switches) {
            full @ ENOUGH_SWITCHES.. => new(|it| it.full_ns) / full,
            _ => after.full_ns.checked_div(after.full_switches)?,
        };
        let wakeup_ns = new(|it| it.wakeup_ns) / new(|it| it.switches).max(1);
        let (fixed_ns, read_ns) = (after.fixed_ns, after.each_read_ns);
        Some(Self { rates, fixed_ns, full_ns, wakeup_ns, read_ns, budget })
    }

    /// The share of the switches that would take the full path.
    pub fn coverage(&self) -> f64 {
        let covered: f64 = self.rates.iter().map(|rate| rate * self.coverage_at(*rate)).sum();
        if covered == 0.0 { 1.0 } else { covered / self.rates.iter().sum::<f64>() }
    }

    pub fn overhead(&self) -> String {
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

    pub fn budget(&self) -> String {
        let reading = self.read_ns.map(|ns| format!(", at {ns} ns a reading of the counters"));
        let cost =
            format!("the full path takes {} ns{}", self.full_ns, reading.unwrap_or_default());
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

    /// What `budget` in the BPF programs comes to on a steady CPU.
    fn coverage_at(&self, rate: f64) -> f64 {
        let Some(budget) = self.budget else { return 1.0 };
        let available = budget - (rate * seconds(self.wakeup_ns)).min(budget / 2.0);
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
        // Ten times over the budget, of which it then spends a quarter.
        let stormy = predict(&[200_000.0, 0.0], Some(0.01));
        assert!(stormy.budget().contains("2.5% of the switches"), "{}", stormy.budget());
        assert!(stormy.overhead().contains("take 0.525% of it; 40 ns"), "{}", stormy.overhead());
    }
}
