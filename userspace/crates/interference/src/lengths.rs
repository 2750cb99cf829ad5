//! How long a run may be, and still be a sample of its workload's speed.
//!
//! While a hypervisor has a CPU, the timer that ends its samples waits too. That leaves one long
//! sample with little progress, whoever ran beside it, and a few of those outweigh a thousand good
//! ones. They are told by their length alone, so leaving them out favours no neighbour.

use crate::Run;

/// A longer sample says little of who ran beside which part of it.
const LONGEST_SAMPLE_NS: u32 = 20_000_000;

/// A workload's usual samples are the shortest, up to this share of its sampled time. Thus no more
/// than the rest is ever left out.
const USUAL_SHARE: f64 = 0.9;

/// A sample may be this many times as long as the usual ones, since a timer is always a little late.
const MOST_LATENESS: f64 = 1.25;

/// For each workload, the longest run that counts as a sample.
pub fn longest_samples_ns(runs: &[Run], workloads: usize) -> Vec<u32> {
    let mut lengths_ns = vec![Vec::new(); workloads];
    for run in runs.iter().filter(|run| run.progress.is_some() && run.ns <= LONGEST_SAMPLE_NS) {
        lengths_ns[usize::from(run.workload)].push(run.ns);
    }
    let longest_ns = |lengths_ns| (MOST_LATENESS * f64::from(longest_usual_ns(lengths_ns))) as u32;
    lengths_ns.into_iter().map(|lengths_ns| longest_ns(lengths_ns).min(LONGEST_SAMPLE_NS)).collect()
}

fn longest_usual_ns(mut lengths_ns: Vec<u32>) -> u32 {
    lengths_ns.sort_unstable();
    let total_ns: f64 = lengths_ns.iter().copied().map(f64::from).sum();
    let mut so_far_ns = 0.0;
    for length_ns in lengths_ns {
        so_far_ns += f64::from(length_ns);
        if so_far_ns >= USUAL_SHARE * total_ns {
            return length_ns;
        }
    }
    0
}
