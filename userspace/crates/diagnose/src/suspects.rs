//! Finds the neighbours whose rate of cache misses rises as a workload's IPC falls.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::slice;
use std::sync::Arc;

use cgmeter_model::{Interval, Key, Row, UsualEvent, Workload};

use super::{Candidate, Evidence};

/// How many of an interval's workloads with the most cache misses to consider.
const NEIGHBOURS: usize = 32;

/// To be a suspect takes this many intervals, a swing in IPC of this share, and a correlation at
/// least this negative.
const LEAST_INTERVALS: usize = 8;
const LEAST_SWING: f64 = 0.05;
const CORRELATION: f64 = -0.7;

#[derive(Debug)]
pub struct Suspect {
    pub workload: Arc<Workload>,
    pub correlation: f64,
}

/// The workloads whose rows [`find`] needs.
pub fn most_misses(interval: &Interval) -> HashSet<Key> {
    let mut misses: Vec<_> = misses(interval).collect();
    misses.sort_by_key(|(_, misses)| Reverse(*misses));
    misses.iter().take(NEIGHBOURS).map(|(row, _)| row.workload.key.clone()).collect()
}

/// The strongest first.
pub fn find(subject: &Candidate, intervals: &[Interval]) -> Vec<Suspect> {
    let with_ipc = |it| Some((Evidence::gather(subject, slice::from_ref(it)).ipc?, it));
    let (ipcs, counted): (Vec<_>, Vec<_>) = intervals.iter().filter_map(with_ipc).unzip();
    let (least, most) =
        ipcs.iter().fold((f64::MAX, 0.0_f64), |(a, b), ipc| (a.min(*ipc), b.max(*ipc)));
    if ipcs.len() < LEAST_INTERVALS || most - least < LEAST_SWING * most {
        return Vec::new();
    }
    let mut rates = BTreeMap::new();
    for (at, interval) in counted.into_iter().enumerate() {
        for (row, misses) in misses(interval) {
            let new = || (row.workload.clone(), vec![0.0; ipcs.len()]);
            rates.entry(&row.workload.key).or_insert_with(new).1[at] += row.share(misses);
        }
    }
    rates.retain(|key, _| !subject.members.contains(key));
    let suspect =
        |(workload, rates): (_, Vec<_>)| Suspect { workload, correlation: pearson(&ipcs, &rates) };
    let mut suspects: Vec<_> =
        rates.into_values().map(suspect).filter(|it| it.correlation <= CORRELATION).collect();
    suspects.sort_by(|a, b| a.correlation.total_cmp(&b.correlation));
    suspects
}

/// Each cgroup's misses of the last-level cache or, if those are not counted, its `cache-misses`.
fn misses(interval: &Interval) -> impl Iterator<Item = (&Row, u64)> {
    let Interval { rows, schema, .. } = interval;
    let has_llc = rows.iter().any(|row| row.count(schema, UsualEvent::LlcMisses).is_some());
    let event = if has_llc { UsualEvent::LlcMisses } else { UsualEvent::CacheMisses };
    let cgroups = rows.iter().filter(|row| row.workload.path().is_some());
    cgroups.filter_map(move |row| Some((row, row.count(schema, event)?)))
}

/// The correlation of two series. It is NaN if either is constant.
fn pearson(a: &[f64], b: &[f64]) -> f64 {
    let centred = |series: &[f64]| {
        let mean = series.iter().sum::<f64>() / series.len() as f64;
        series.iter().map(|value| value - mean).collect::<Vec<_>>()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (a, b) = (centred(a), centred(b));
    dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()
}
