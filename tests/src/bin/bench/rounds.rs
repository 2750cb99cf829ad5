//! Runs contenders in rounds, and estimates medians from them. A machine's speed drifts, so
//! contenders are compared only within a round, and take their turns in random order.

use std::fmt;

use anyhow::Result;
use cgmeter_tests::quantile;

/// How many times the bootstrap draws from the rounds.
const RESAMPLES: usize = 2000;

/// For each round, each contender's results.
pub struct Rounds<T>(Vec<Vec<T>>);

/// A value with its 95% confidence interval.
pub struct Estimate {
    pub value: f64,
    low: f64,
    high: f64,
}

impl<T> Rounds<T> {
    /// Calls `turn` once in each round with the number of each contender.
    pub fn play(
        rounds: usize,
        contenders: usize,
        mut turn: impl FnMut(usize) -> Result<T>,
    ) -> Result<Self> {
        let mut played = Vec::new();
        for _ in 0..rounds {
            let mut order: Vec<_> = (0..contenders).collect();
            fastrand::shuffle(&mut order);
            let mut results = Vec::new();
            for who in order {
                results.push((who, turn(who)?));
            }
            results.sort_by_key(|(who, _)| *who);
            played.push(results.into_iter().map(|(_, result)| result).collect());
        }
        Ok(Self(played))
    }

    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Rounds<U> {
        Rounds(self.0.iter().map(|round| round.iter().map(&convert).collect()).collect())
    }

    pub fn median(&self, of: impl Fn(&[T]) -> f64) -> Estimate {
        self.ratio(of, |_| 1.0)
    }

    /// One median over another.
    pub fn ratio(
        &self,
        numerator: impl Fn(&[T]) -> f64,
        denominator: impl Fn(&[T]) -> f64,
    ) -> Estimate {
        let pairs: Vec<_> =
            self.0.iter().map(|round| (numerator(round), denominator(round))).collect();
        let ratio = |pairs: Vec<(f64, f64)>| {
            let (numerator, denominator) = pairs.into_iter().unzip();
            quantile(numerator, 0.5) / quantile(denominator, 0.5)
        };
        let resample =
            |_| ratio(pairs.iter().map(|_| pairs[fastrand::usize(..pairs.len())]).collect());
        let resampled: Vec<_> = (0..RESAMPLES).map(resample).collect();
        Estimate {
            low: quantile(resampled.clone(), 0.025),
            high: quantile(resampled, 0.975),
            value: ratio(pairs),
        }
    }
}

impl Estimate {
    /// Says whether the whole confidence interval is on one side of `limit`.
    pub fn against(&self, limit: f64) -> String {
        let verdict = if self.high <= limit {
            "met"
        } else if self.low > limit {
            "missed"
        } else {
            "too close to call"
        };
        format!("at most {limit}: {verdict}")
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { value, low, high } = self;
        let digits = f.precision().unwrap_or(0);
        write!(f, "{value:.digits$} [{low:.digits$}, {high:.digits$}]")
    }
}
