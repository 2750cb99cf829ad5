//! Each workload's recent past, for its sparklines.

use std::collections::{HashMap, VecDeque};

use cgmeter_model::{Interval, Key};

/// How many intervals to remember.
const LENGTH: usize = 120;

#[derive(Default)]
pub struct Sparklines {
    intervals: u32,
    by_key: HashMap<Key, VecDeque<Step>>,
}

#[derive(Clone, Copy, Default)]
pub struct Step {
    interval: u32,
    pub cpu_percent: f32,
    pub wait_percent: f32,
    pub stall_percent: f32,
    /// NaN if it was not measured.
    pub ipc: f32,
}

impl Sparklines {
    pub fn extend(&mut self, interval: &Interval) {
        self.intervals += 1;
        for row in &interval.rows {
            self.by_key.entry(row.workload.key.clone()).or_default().push_back(Step {
                interval: self.intervals,
                cpu_percent: 100.0 * row.share(row.usage.cpu_ns()) as f32,
                wait_percent: 100.0 * row.share(row.usage.wait_ns()) as f32,
                stall_percent: 100.0 * row.share(row.usage.stall_ns()) as f32,
                ipc: row.metric_named(&interval.schema, "ipc").map_or(f32::NAN, |ipc| ipc as f32),
            });
        }
        self.by_key.retain(|_, steps| {
            steps.pop_front_if(|step| (self.intervals - step.interval) as usize >= LENGTH);
            !steps.is_empty()
        });
    }

    /// One step for each of the last `count` intervals, oldest first.
    pub fn last(&self, key: &Key, count: usize) -> Vec<Step> {
        let mut steps = vec![Step { ipc: f32::NAN, ..Step::default() }; count];
        for step in self.by_key.get(key).into_iter().flatten() {
            if let Some(at) = count.checked_sub(1 + (self.intervals - step.interval) as usize) {
                steps[at] = *step;
            }
        }
        steps
    }
}
