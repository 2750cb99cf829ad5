//! Each workload's recent past, for its sparklines.

use std::collections::{HashMap, VecDeque};

use cgmeter_model::{Interval, Key};

/// How many intervals to remember.
const MOST_INTERVALS: usize = 120;

/// Past this, only the workloads of the newest interval are remembered.
const MOST_KEY_BYTES: usize = 16 << 20;

/// About what it takes to remember a brief workload, besides its path.
const ENTRY_BYTES: usize = 256;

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
        let bytes = |key: &Key| match key {
            Key::Cgroup(path) => ENTRY_BYTES + path.as_bytes().len(),
            _ => ENTRY_BYTES,
        };
        if self.by_key.keys().map(bytes).sum::<usize>() > MOST_KEY_BYTES {
            let is_newest = |step: &Step| step.interval_number == self.intervals;
            self.by_key.retain(|_, steps| steps.back().is_some_and(is_newest));
        }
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

#[cfg(test)]
mod tests {
    use cgmeter_testing::history::{busy, interval};
    use cgmeter_testing::sample::cgroup;

    use super::*;

    #[test]
    fn brief_workloads_make_room_and_a_lasting_one_keeps_its_past() {
        let web = cgroup("/web");
        let mut sparklines = Sparklines::default();
        for at in 0..50 {
            let job = |number| cgroup(&format!("/{at}/{number}/{}", "n".repeat(4000)));
            let workloads = (0..100).map(job).chain([web.clone()]);
            let rows = workloads.map(|workload| busy(&workload, 0.5, None));
            sparklines.extend(&interval(at, rows.collect()));
        }
        assert!(sparklines.by_key.len() * 4000 < MOST_KEY_BYTES);
        assert!(sparklines.last(&web.key, 50).iter().all(|step| step.cpu_percent == 50.0));
    }
}
