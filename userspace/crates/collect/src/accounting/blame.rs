//! Splits each workload's wait by cause.
//!
//! The wait, its throttled part and its unplaced part are exact. The rest is shared out
//! among those who held the CPU, in proportion to the kernel's samples.

use std::cmp::Reverse;
use std::sync::Arc;

use cgmeter_model::Field::{
    BlameOthersNs, BlameSelfNs, BlameThrottledNs, BlameUnknownNs, CausedNs,
};
use cgmeter_model::{
    Culprit, Key, MOST_CULPRITS, Row, Span, Usage, Workload, rescale, round_estimate,
};
use foldhash::HashMap;

use super::Tasks;

/// Idle CPUs are ignored while there are fewer than this many for each waiting thread. A full host has
/// a little idle time too, which every other waiting workload could claim as well.
const LEAST_IDLE_PER_WAITER: f64 = 0.25;

/// Who held a CPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    Own,
    Workload(Key),
    Unnamed,
    Unknown,
}

type Weights = HashMap<Holder, u64>;

/// The weight of one workload's samples.
#[derive(Default)]
pub struct Samples {
    /// Who held the CPU for which it waited.
    holders: Weights,
    /// It is boxed because few workloads wait behind themselves.
    allowed: Option<Box<AllowedCpus>>,
}

/// Who held the CPUs that a workload may use, while it waited behind itself.
#[derive(Default)]
struct AllowedCpus {
    /// The weight of those waits.
    own_ns: u64,
    /// Each weight, divided by `own_ns`, is a mean number of CPUs. `Unknown` stands for idle.
    holders: Weights,
}

impl Samples {
    pub fn add(&mut self, mut other: Self) {
        if self.holders.len() < other.holders.len() {
            std::mem::swap(self, &mut other);
        }
        extend(&mut self.holders, other.holders);
        if let Some(more) = other.allowed {
            let allowed = self.allowed.get_or_insert_default();
            allowed.own_ns += more.own_ns;
            extend(&mut allowed.holders, more.holders);
        }
    }

    /// `is_waiter` is whether the holder is the very cgroup that waited. Each such sample comes with a
    /// sample of a CPU that the cgroup may use.
    pub fn add_holder(&mut self, holder: Holder, weight_ns: u64, is_waiter: bool) {
        extend(&mut self.holders, [(holder, weight_ns)]);
        if is_waiter {
            self.allowed.get_or_insert_default().own_ns += weight_ns;
        }
    }

    pub fn add_allowed_cpu(&mut self, holder: Holder, weight_ns: u64) {
        extend(&mut self.allowed.get_or_insert_default().holders, [(holder, weight_ns)]);
    }

    pub fn is_empty(&self) -> bool {
        self.holders.is_empty()
    }

    /// The other workloads that held the CPU, each with its weight.
    pub fn culprits(&self) -> impl Iterator<Item = (&Key, u64)> {
        self.holders.iter().filter_map(|(holder, weight_ns)| match holder {
            Holder::Workload(key) => Some((key, *weight_ns)),
            _ => None,
        })
    }

    /// A wait behind itself is a workload's own doing only as far as it had more runnable threads than
    /// CPUs that it may use. One waiting thread could have run on each of those that it did not hold.
    fn with_displacement(self, cpu_ns: u64, wait_ns: u64) -> Weights {
        let Self { mut holders, allowed } = self;
        let Some(&own_weight) = holders.get(&Holder::Own) else { return holders };
        let Some(allowed) = allowed.filter(|allowed| allowed.own_ns != 0) else { return holders };
        let AllowedCpus { own_ns, holders: mut others } = *allowed;
        let mut take_cpus = |holder| others.remove(&holder).unwrap_or(0) as f64 / own_ns as f64;
        let own_cpus = take_cpus(Holder::Own).max(1.0);
        let idle_cpus = take_cpus(Holder::Unknown);
        let others_weight: u64 = others.values().sum();
        // While any of its threads waited, it ran on `own_cpus`. So at least this many waited at once.
        let own_wait_ns = rescale(wait_ns, own_weight, holders.values().sum());
        let waiting = (own_wait_ns as f64 * own_cpus / cpu_ns.max(1) as f64).max(1.0);
        // With a CPU idle, a neighbour on another kept nobody from running.
        let idle =
            if idle_cpus < waiting * LEAST_IDLE_PER_WAITER { 0.0 } else { idle_cpus.min(waiting) };
        let displaced = (others_weight as f64 / own_ns as f64).min(waiting - idle);

        let weight = |threads: f64| (own_weight as f64 * threads / waiting) as u64;
        holders.insert(Holder::Own, own_weight.saturating_sub(weight(idle) + weight(displaced)));
        extend(&mut holders, [(Holder::Unknown, weight(idle))]);
        let shares = others
            .into_iter()
            .map(|(holder, ns)| (holder, rescale(weight(displaced), ns, others_weight)));
        extend(&mut holders, shares);
        holders
    }
}

impl FromIterator<(Holder, u64)> for Samples {
    fn from_iter<I: IntoIterator<Item = (Holder, u64)>>(holders: I) -> Self {
        let mut samples = Self::default();
        extend(&mut samples.holders, holders);
        samples
    }
}

fn extend(weights: &mut Weights, more: impl IntoIterator<Item = (Holder, u64)>) {
    for (holder, weight_ns) in more.into_iter().filter(|(_, weight_ns)| *weight_ns != 0) {
        *weights.entry(holder).or_default() += weight_ns;
    }
}

/// Fills in the blame of each row, from its samples. A culprit that has no row, as its last
/// slice fell in the interval before, gets one.
pub fn assign(
    sampled: Vec<(Row, Samples, Tasks)>,
    named: &HashMap<Key, Arc<Workload>>,
) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut caused = HashMap::<Key, (Span, u64)>::default();
    for (mut row, samples, tasks) in sampled {
        split(&mut row, samples, named);
        tasks.describe(&mut row);
        for Culprit { workload, wait_ns } in &row.culprits {
            let (span, ns) = caused.entry(workload.key.clone()).or_insert((row.span, 0));
            *span = span.union(row.span);
            *ns += wait_ns;
        }
        for culprit in row.culprits.split_off(row.culprits.len().min(MOST_CULPRITS)) {
            row.usage.increase(BlameOthersNs, culprit.wait_ns);
        }
        rows.push(row);
    }
    for row in &mut rows {
        row.usage.set(CausedNs, caused.remove(&row.workload.key).map(|(_, ns)| ns));
    }
    rows.extend(caused.into_iter().map(|(key, (span, ns))| {
        Row::new(named[&key].clone(), span, Usage::from_iter([(CausedNs, ns)]))
    }));
    rows
}

/// Splits a row's wait by cause. The row already has the exact parts, which the kernel has summed.
fn split(row: &mut Row, samples: Samples, named: &HashMap<Key, Arc<Workload>>) {
    let Row { workload: waiter, usage, culprits, .. } = row;
    // A reading can catch a wait in one field and not yet in the other.
    let mut rest_ns = usage.wait_ns();
    for exact in [BlameThrottledNs, BlameUnknownNs] {
        usage.set(exact, usage.or_zero(exact).min(rest_ns));
        rest_ns -= usage.or_zero(exact);
    }
    let samples = samples.with_displacement(usage.cpu_ns(), rest_ns);
    let mut rest_weight = samples.values().sum();
    let mut samples = Vec::from_iter(samples);
    samples.sort_unstable_by_key(|(_, weight)| *weight);
    for (holder, weight) in samples {
        // Each takes its share of what is left, and the largest all of it, so rounding loses nothing.
        let share_ns = rescale(rest_ns, weight, rest_weight);
        let wait_ns = if weight == rest_weight { rest_ns } else { round_estimate(share_ns) };
        rest_ns -= wait_ns;
        rest_weight -= weight;
        match holder {
            _ if wait_ns == 0 => {}
            Holder::Own => usage.increase(BlameSelfNs, wait_ns),
            Holder::Workload(key) if key == waiter.key => usage.increase(BlameSelfNs, wait_ns),
            Holder::Workload(key) if let Some(workload) = named.get(&key) => {
                culprits.push(Culprit { workload: workload.clone(), wait_ns });
            }
            Holder::Workload(_) | Holder::Unnamed => usage.increase(BlameOthersNs, wait_ns),
            Holder::Unknown => usage.increase(BlameUnknownNs, wait_ns),
        }
    }
    culprits.sort_unstable_by_key(|culprit| Reverse(culprit.wait_ns));
    usage.increase(BlameUnknownNs, rest_ns);
}

#[cfg(test)]
mod tests {
    use cgmeter_model::Field;
    use proptest::prelude::*;

    use super::*;

    fn key(number: u64) -> Key {
        Key::Cgroup(format!("/{number}").as_str().into())
    }

    fn causes(row: &Row) -> [u64; 4] {
        Field::BLAME.map(|cause| row.usage.or_zero(cause))
    }

    /// The rows after workload 0 has had a wait with these throttled and unplaced parts. Workloads
    /// up to 39 have names.
    fn check(times_ns: [u64; 3], holders: &[(u64, u64)]) -> Vec<Row> {
        let named: HashMap<_, _> =
            (0..40).map(|n| (key(n), Arc::new(Workload::new(key(n))))).collect();
        let usage = [Field::WaitNs, BlameThrottledNs, BlameUnknownNs].into_iter().zip(times_ns);
        let row = Row::new(named[&key(0)].clone(), Span::default(), usage.collect());
        let samples = holders.iter().map(|&(n, weight)| (Holder::Workload(key(n)), weight));
        assign(vec![(row, samples.collect(), Tasks::default())], &named)
    }

    #[test]
    fn what_is_neither_throttled_nor_unplaced_is_shared_by_weight() {
        let rows = check([1000, 300, 100], &[(0, 1), (1, 1), (2, 3), (99, 1)]);
        let culprits =
            rows[0].culprits.iter().map(|culprit| (culprit.workload.key.clone(), culprit.wait_ns));
        assert_eq!(culprits.collect::<Vec<_>>(), [(key(2), 300), (key(1), 100)]);
        assert_eq!(causes(&rows[0]), [100, 300, 100, 100]);
        assert_eq!(rows.iter().map(|row| row.usage.or_zero(CausedNs)).sum::<u64>(), 400);
    }

    /// A workload has run and waited behind itself for so many CPUs' worth of time, while its allowed
    /// CPUs were held by itself, a neighbour and nobody. Expects the percentages of the same three.
    fn check_displacement([cpu, wait]: [u64; 2], cpus: [u64; 3], expected: [u64; 3]) {
        let holders = [Holder::Own, Holder::Unnamed, Holder::Unknown];
        let mut samples = Samples::default();
        samples.add_holder(Holder::Own, 100, true);
        for (holder, cpus) in holders.iter().zip(cpus) {
            samples.add_allowed_cpu(holder.clone(), 100 * cpus);
        }
        let weights = samples.with_displacement(cpu << 30, wait << 30);
        assert_eq!(holders.map(|holder| weights.get(&holder).copied().unwrap_or(0)), expected);
    }

    #[test]
    fn a_wait_is_its_own_only_as_far_as_it_has_more_threads_than_cpus() {
        check_displacement([2, 30], [2, 0, 0], [100, 0, 0]);
        check_displacement([1, 1], [1, 1, 0], [0, 100, 0]);
        check_displacement([63, 1], [63, 1, 0], [0, 100, 0]);
        check_displacement([1, 20], [1, 1, 0], [95, 5, 0]);
        check_displacement([2, 4], [2, 2, 0], [50, 50, 0]);
        check_displacement([4, 10], [4, 5, 1], [50, 50, 0]);
        check_displacement([1, 1], [1, 30, 33], [0, 0, 100]);
    }

    #[test]
    fn a_wait_with_no_samples_is_unknown() {
        let rows = check([7, 0, 0], &[]);
        assert_eq!(causes(&rows[0]), [0, 0, 0, 7]);
    }

    #[test]
    fn an_estimate_keeps_eight_significant_bits() {
        let rounded = [0, 255, 257, 1_000_001, 1_002_000].map(round_estimate);
        assert_eq!(rounded, [0, 255, 258, 999_424, 1_003_520]);
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        #[test]
        fn the_parts_add_up_to_the_wait_exactly(
            [wait_ns, throttled_ns, unplaced_ns] in [0..1_u64 << 40, 0..1 << 39, 0..1 << 38],
            holders in prop::collection::vec((0..50_u64, 0..1_u64 << 40), 0..60),
            most in 0..20_usize,
        ) {
            let rows = check([wait_ns, throttled_ns, unplaced_ns], &holders);
            let parts = rows[0].blame(most);
            let named = parts.iter().filter(|(blamed, _)| blamed.cause() == "workload");
            prop_assert!(named.count() <= most.min(MOST_CULPRITS));
            prop_assert_eq!(parts.iter().map(|(_, ns)| ns).sum::<u64>(), wait_ns);
        }
    }
}
