//! The wait histogram's bounds, and the coarser histograms and quantiles read from it.
//!
//! The kernel sorts each wait by the union of two sets of bounds: the powers of
//! 2^(1/4) seconds, and the explicit ones that are exported. Either histogram is then
//! a sum of whole buckets, with no interpolation.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The most buckets that a histogram of waits has. The kernel programs have room for as many.
pub const WAIT_BUCKETS: usize = 128;

/// Each `n` here gives a bound of 2^(n/4) seconds. They run from 0.95 µs to 32 s.
const POWERS: RangeInclusive<i32> = -80..=20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buckets {
    /// Inclusive upper bounds. One more bucket holds what is above the last.
    bounds_ns: Vec<u64>,
    /// The bounds of the exponential histogram.
    powers_ns: Vec<u64>,
    /// The bounds that the user chose.
    explicit_ns: Vec<u64>,
}

/// An OpenTelemetry exponential histogram in seconds, at [`Buckets::SCALE`].
#[derive(Debug, PartialEq)]
pub struct Exponential {
    pub zero_threshold_s: f64,
    pub zero_count: u64,
    pub first_index: i32,
    pub counts: Vec<u64>,
}

impl Buckets {
    /// There are 2^`SCALE` buckets to each doubling.
    pub const SCALE: i32 = 2;

    /// Outside these lengths, a bucket is open-ended or too wide to tell how long its waits were.
    /// The first is the lowest power rounded up, and the second is the highest.
    pub const SHORTEST_NS: u64 = 1000;
    pub const LONGEST_NS: u64 = 32_000_000_000;

    pub fn new(explicit_ns: &[u64]) -> Result<Self> {
        let powers_ns: Vec<_> = POWERS.map(|power| (power_s(power) * 1e9) as u64).collect();
        let explicit_ns = sorted(explicit_ns.to_vec());
        let room = WAIT_BUCKETS - 1 - powers_ns.len();
        ensure!(explicit_ns.len() <= room, "at most {room} bounds are allowed");
        let bounds_ns = sorted([powers_ns.as_slice(), &explicit_ns].concat());
        Ok(Self { bounds_ns, powers_ns, explicit_ns })
    }

    /// The bounds, padded to the kernel programs' fixed length with one that no wait exceeds.
    pub fn for_kernel(&self) -> [u64; WAIT_BUCKETS] {
        let mut bounds_ns = [i64::MAX.cast_unsigned(); WAIT_BUCKETS];
        bounds_ns[..self.bounds_ns.len()].copy_from_slice(&self.bounds_ns);
        bounds_ns
    }

    pub fn bounds_ns(&self) -> &[u64] {
        &self.bounds_ns
    }

    pub fn explicit_bounds_ns(&self) -> &[u64] {
        &self.explicit_ns
    }

    /// One count per explicit bound, and one for what is above the last.
    pub fn explicit(&self, waits: &[u64]) -> Vec<u64> {
        self.regroup(waits, &self.explicit_ns)
    }

    /// Waits beyond the last power share the bucket that follows it.
    pub fn exponential(&self, waits: &[u64]) -> Exponential {
        let mut counts = self.regroup(waits, &self.powers_ns);
        let zero_count = counts.remove(0);
        while counts.last() == Some(&0) {
            counts.pop();
        }
        let leading_zeros = counts.iter().take_while(|count| **count == 0).count();
        Exponential {
            zero_threshold_s: power_s(*POWERS.start()),
            zero_count,
            first_index: POWERS.start() + leading_zeros as i32,
            counts: counts.split_off(leading_zeros),
        }
    }

    /// The geometric middle of the bucket that holds the quantile, which is within 9% of any
    /// wait in it. `None` if there were no waits.
    ///
    /// [`Self::SHORTEST_NS`] stands for that or less. A result from [`Self::LONGEST_NS`] up is the
    /// bucket's lower bound, and stands for more than that.
    pub fn quantile_ns(&self, waits: &[u64], quantile: f64) -> Option<u64> {
        let all: f64 = waits.iter().map(|count| *count as f64).sum();
        let rank = (all * quantile).ceil().max(1.0);
        let mut seen = 0.0;
        let bucket = waits.iter().position(|count| {
            seen += *count as f64;
            seen >= rank
        })?;
        self.middle_ns(bucket)
    }

    fn middle_ns(&self, bucket: usize) -> Option<u64> {
        let lower_ns = match bucket.checked_sub(1) {
            Some(below) => *self.bounds_ns.get(below).or(self.bounds_ns.last())?,
            None => 0,
        };
        let estimate_ns = match self.bounds_ns.get(bucket) {
            Some(&upper_ns) if lower_ns < Self::LONGEST_NS => {
                (lower_ns as f64 * upper_ns as f64).sqrt() as u64
            }
            _ => lower_ns,
        };
        Some(estimate_ns.max(Self::SHORTEST_NS))
    }

    /// About how much time the waits that were shorter than `length_ns` took, and how much the others did.
    pub fn time_on_each_side(&self, waits: &[u64], length_ns: u64) -> [u64; 2] {
        let mut sums_ns = [0_u64; 2];
        for (bucket, count) in waits.iter().enumerate().filter(|(_, count)| **count != 0) {
            let each_ns = self.middle_ns(bucket).unwrap_or(0);
            let sum_ns = &mut sums_ns[usize::from(each_ns >= length_ns)];
            *sum_ns = sum_ns.saturating_add(count.saturating_mul(each_ns));
        }
        sums_ns
    }

    /// The same waits in coarser buckets: one count for each bound in `coarse_ns`,
    /// and one for what is above the last.
    pub fn regroup(&self, waits: &[u64], coarse_ns: &[u64]) -> Vec<u64> {
        let mut counts = vec![0; coarse_ns.len() + 1];
        for (bucket, count) in waits.iter().enumerate().filter(|(_, count)| **count != 0) {
            let upper_ns = self.bounds_ns.get(bucket).unwrap_or(&u64::MAX);
            counts[coarse_ns.partition_point(|bound_ns| bound_ns < upper_ns)] += count;
        }
        counts
    }
}

fn power_s(power: i32) -> f64 {
    (f64::from(power) / f64::from(1 << Buckets::SCALE)).exp2()
}

fn sorted(mut bounds: Vec<u64>) -> Vec<u64> {
    bounds.sort_unstable();
    bounds.dedup();
    bounds
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What the kernel would make of these waits.
    fn observe(buckets: &Buckets, waits_ns: &[u64]) -> Vec<u64> {
        let mut waits = vec![0; WAIT_BUCKETS];
        for wait_ns in waits_ns {
            waits[buckets.for_kernel().partition_point(|bound_ns| bound_ns < wait_ns)] += 1;
        }
        waits
    }

    /// From 1 µs to 30 s, evenly by magnitude.
    fn wait_ns() -> impl Strategy<Value = u64> {
        (3.0..10.477_f64).prop_map(|exponent| 10_f64.powf(exponent) as u64)
    }

    #[test]
    fn explicit_bounds_are_exact_and_inclusive() {
        let buckets = Buckets::new(&[5_000_000, 1_000_000]).unwrap();
        let waits = observe(&buckets, &[0, 1_000_000, 1_000_001, 5_000_000, 5_000_001, 1 << 40]);
        assert_eq!(buckets.explicit(&waits), [2, 2, 2]);
    }

    #[test]
    fn no_waits_give_no_quantile_and_no_buckets() {
        let buckets = Buckets::new(&[]).unwrap();
        assert_eq!(buckets.quantile_ns(&observe(&buckets, &[]), 0.5), None);
        assert!(buckets.exponential(&[]).counts.is_empty());
    }

    #[test]
    fn a_quantile_outside_the_powers_is_a_bound_whatever_the_explicit_ones() {
        let minute_ns = 60_000_000_000;
        let buckets = Buckets::new(&[100, 1000, minute_ns]).unwrap();
        let median = |wait_ns| buckets.quantile_ns(&observe(&buckets, &[wait_ns]), 0.5).unwrap();
        assert_eq!([0, 500, 990].map(median), [Buckets::SHORTEST_NS; 3]);
        assert_eq!([minute_ns, minute_ns + 1].map(median), [Buckets::LONGEST_NS, minute_ns]);
    }

    #[test]
    fn too_many_bounds_are_refused() {
        assert!(Buckets::new(&Vec::from_iter(1..=26)).is_ok());
        assert!(Buckets::new(&Vec::from_iter(1..=27)).is_err());
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        #[test]
        fn quantiles_are_within_a_tenth(
            mut waits_ns in prop::collection::vec(wait_ns(), 1..200),
            percent in 1..=100_usize,
        ) {
            let buckets = Buckets::new(&[1_000_000]).unwrap();
            let quantile = percent as f64 / 100.0;
            let estimate = buckets.quantile_ns(&observe(&buckets, &waits_ns), quantile).unwrap();
            waits_ns.sort_unstable();
            let exact = waits_ns[(waits_ns.len() as f64 * quantile).ceil() as usize - 1];
            prop_assert!((estimate as f64 / exact as f64 - 1.0).abs() < 0.1);
        }

        #[test]
        fn the_exponential_index_is_the_one_that_the_specification_gives(wait_ns in wait_ns()) {
            let buckets = Buckets::new(&[1_000_000]).unwrap();
            let histogram = buckets.exponential(&observe(&buckets, &[wait_ns]));
            let index = ((wait_ns as f64 / 1e9).log2() * 4.0).ceil() as i32 - 1;
            prop_assert_eq!((histogram.first_index, histogram.counts), (index, vec![1]));
        }
    }
}
