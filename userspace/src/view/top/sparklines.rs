//! Each workload's recent past, for its sparklines.

use std::collections::{HashMap, VecDeque};

use cgmeter_model::{Interval, Key};

/// How many intervals to remember.
const MOST_INTERVALS: usize = 120;

#[derive(Default)]
pub struct Sparklines {
    /// How many intervals have been added, which is also the number of the newest.
    intervals: u32,
    by_key: HashMap<Key, VecDeque<Step>>,
}

/// One workload's figures for one interval.
#[derive(Clone, Copy, Default)]
pub struct Step {
    interval_number: u32,
    pub cpu_percent: f32,
    pub wait_percent: f32,
    pub stall_percent: f32,
    /// This is NaN if it was not measured.
    pub ipc: f32,
}

impl Sparklines {
    pub fn extend(&mut self, interval: &Interval) {
        self.intervals += 1;
        for row in &interval.rows {
            self.by_key.entry(row.workload.key.clone()).or_default().push_back(Step {
                interval_number: self.intervals,
                cpu_percent: 100.0 * row.share(row.usage.cpu_ns()) as f32,
                wait_percent: 100.0 * row.share(row.usage.wait_ns()) as f32,
                stall_percent: 100.0 * row.share(row.usage.stall_ns()) as f32,
                ipc: row.metric_named(&interval.schema, "ipc").map_or(f32::NAN, |ipc| ipc as f32),
            });
        }
        self.by_key.retain(|_, steps| {
            steps.pop_front_if(|step| {
                (self.intervals - step.interval_number) as usize >= MOST_INTERVALS
            });
            !steps.is_empty()
        });
    }

    /// One step for each of the last `count` intervals, oldest first.
    pub fn last(&self, key: &Key, count: usize) -> Vec<Step> {
        let mut steps = vec![Step { ipc: f32::NAN, ..Step::default() }; count];
        for step in self.by_key.get(key).into_iter().flatten() {
            let age = (self.intervals - step.interval_number) as usize;
            if age < count {
                steps[count - 1 - age] = *step;
            }
        }
        steps
    }
}
