//! Fits the likeliest neighbours together by weighted least squares, so that one which only runs at the
//! same moments as the antagonist gets none of its effect.
//!
//! Samples of one stretch are alike in ways that no column explains, so the errors come from how whole
//! groups of stretches differ: a cluster-robust variance.

use crate::Effect;
use crate::exposure::{Block, Columns};
use crate::screening::Screening;

const GROUPS: usize = 64;

/// The most columns of neighbours in a fit, the suspicion that it takes to be one, and to be worth a fit at all.
const MOST_SUSPECTS: usize = 10;
const LEAST_SUSPICION: f64 = 2.0;
const WORTH_A_FIT: f64 = 3.0;

/// The chance that one estimate for a victim names someone who does nothing. An agent makes thousands a day.
const FALSE_ALARM: f64 = 1e-4;

/// An effect must surely be this large.
const LEAST_SLOWDOWN: f64 = 0.02;

/// The contrast must come from this many groups, or their scatter says little.
const LEAST_GROUPS: f64 = 8.0;

/// Past this inflation of its variance, a column is another's twin, and either could be the cause.
const MOST_INFLATION: f64 = 20.0;

pub struct JointFit {
    /// The suspects, and then those that explain progress but are never blamed.
    columns: Vec<usize>,
    suspects: usize,
    groups: Vec<Moments>,
    /// The weight of all samples, and of those that have misses.
    weights: [f64; 2],
}

/// Weighted sums of products, of deviations from the blocks' means.
#[derive(Clone)]
struct Moments {
    columns: Vec<Vec<f64>>,
    progress: Vec<f64>,
    misses: Vec<f64>,
}

impl JointFit {
    /// `None` if no neighbour is under suspicion.
    pub fn new(screening: &Screening, all: &Columns) -> Option<Self> {
        let own = Vec::from_iter(all.of_workload(screening.victim).chain([all.cold_start()]));
        let mut columns = Vec::from_iter(
            (0..all.len())
                .filter(|it| !own.contains(it) && screening.suspicion(*it) >= LEAST_SUSPICION),
        );
        columns.sort_by(|a, b| screening.suspicion(*b).total_cmp(&screening.suspicion(*a)));
        columns.truncate(MOST_SUSPECTS);
        if !screening.is_conclusive() || screening.suspicion(*columns.first()?) < WORTH_A_FIT {
            return None;
        }
        let suspects = columns.len();
        columns.extend(own.into_iter().filter(|it| screening.has_contrast(*it)));
        Some(Self {
            groups: vec![Moments::new(columns.len()); GROUPS],
            columns,
            suspects,
            weights: [0.0; 2],
        })
    }

    pub fn add(&mut self, block: &Block<'_>) {
        let (group, weight) = (&mut self.groups[block.stretch as usize % GROUPS], block.weight());
        let mean = |column: &usize| {
            block.samples.iter().map(|it| it.weight * f64::from(it.exposures[*column])).sum::<f64>()
                / weight
        };
        let (means, mut deviations) = (Vec::from_iter(self.columns.iter().map(mean)), Vec::new());
        for sample in &block.samples {
            deviations.clear();
            deviations.extend(
                self.columns
                    .iter()
                    .zip(&means)
                    .map(|(it, mean)| f64::from(sample.exposures[*it]) - mean),
            );
            for (at, weighted) in deviations.iter().map(|it| it * sample.weight).enumerate() {
                group.columns[at]
                    .iter_mut()
                    .zip(&deviations)
                    .for_each(|(sum, other)| *sum += weighted * other);
                group.progress[at] += weighted * sample.progress;
                group.misses[at] += weighted * sample.misses.unwrap_or(0.0);
            }
            self.weights[0] += sample.weight;
            self.weights[1] += sample.misses.map_or(0.0, |_| sample.weight);
        }
    }

    /// For each neighbour that surely has one, its costlier effect.
    pub fn effects(&self, screening: &Screening, all: &Columns) -> Vec<Effect> {
        let total = self.total();
        let inverse = inverted(&total.columns);
        let [slopes, miss_slopes] =
            [&total.progress, &total.misses].map(|sums| product(&inverse, sums));
        // What each group would add to the slopes by itself.
        let pull = |group: &Moments| {
            let residuals = group
                .progress
                .iter()
                .zip(product(&group.columns, &slopes))
                .map(|(seen, fitted)| seen - fitted);
            product(&inverse, &Vec::from_iter(residuals))
        };
        let pulls = Vec::from_iter(self.groups.iter().map(pull));

        let effect = |(at, &column): (usize, &usize)| {
            let contrast = total.columns[at][at];
            let groups = contrast.powi(2)
                / self.groups.iter().map(|it| it.columns[at][at].powi(2)).sum::<f64>();
            let error = (pulls.iter().map(|pull| pull[at].powi(2)).sum::<f64>() * groups
                / (groups - 1.0))
                .sqrt();
            // The slope is relative to the mean progress, and the slowdown to the progress without the neighbour.
            let (mean, threads) = (screening.contrasted_mean(column), screening.threads(column));
            let each = |z: f64| {
                let slope = student_t(z, groups - 1.0) * error - slopes[at];
                slope / (1.0 + slope.max(0.0) * mean)
            };
            let slowdown = |z| (each(z) * threads).min(0.99);
            let is_sure = groups >= LEAST_GROUPS
                && inverse[at][at] * contrast <= MOST_INFLATION
                && slowdown(-strict_z(all)) > 0.0;
            let misses_factor = (1.0 + miss_slopes[at] * (threads - mean))
                / (1.0 - miss_slopes[at] * mean)
                / (1.0 - slowdown(0.0));
            let (neighbour, is_on_the_core) = all.meaning(column);
            (is_sure && slowdown(-1.96) >= LEAST_SLOWDOWN).then(|| Effect {
                neighbour,
                is_on_the_core,
                slowdown: slowdown(0.0),
                low: slowdown(-1.96),
                high: slowdown(1.96),
                lost_share: (each(0.0) * screening.mean(column)).min(0.99),
                misses_factor: Some(misses_factor).filter(|it| {
                    it.is_normal() && *it > 0.0 && self.weights[1] > 0.9 * self.weights[0]
                }),
            })
        };
        let mut effects = Vec::<Effect>::from_iter(
            self.columns[..self.suspects].iter().enumerate().filter_map(effect),
        );
        effects.sort_by(|a, b| b.lost_share.total_cmp(&a.lost_share));
        let mut merged = Vec::<Effect>::new();
        for effect in effects {
            match merged.iter_mut().find(|it| it.neighbour == effect.neighbour) {
                Some(costlier) => costlier.lost_share += effect.lost_share,
                None => merged.push(effect),
            }
        }
        merged
    }

    pub fn has_twins(&self, screening: &Screening, all: &Columns) -> bool {
        let total = self.total();
        let inverse = inverted(&total.columns);
        self.columns[..self.suspects].iter().enumerate().any(|(at, column)| {
            inverse[at][at] * total.columns[at][at] > MOST_INFLATION
                && screening.suspicion(*column) >= strict_z(all)
        })
    }

    fn total(&self) -> Moments {
        self.groups.iter().fold(Moments::new(self.columns.len()), Moments::plus)
    }
}

/// How many standard errors make an effect sure. Each column was tried, so each gets a share of the chance.
fn strict_z(all: &Columns) -> f64 {
    (2.0 * (all.len() as f64 / (2.0 * FALSE_ALARM)).ln()).sqrt()
}

impl Moments {
    fn new(len: usize) -> Self {
        Self {
            columns: vec![vec![0.0; len]; len],
            progress: vec![0.0; len],
            misses: vec![0.0; len],
        }
    }

    fn plus(mut self, other: &Self) -> Self {
        let sums = self.columns.iter_mut().chain([&mut self.progress, &mut self.misses]).flatten();
        let more = other.columns.iter().chain([&other.progress, &other.misses]).flatten();
        sums.zip(more).for_each(|(sum, more)| *sum += more);
        self
    }
}

/// The quantile of Student's t that matches the normal distribution's `z`, approximately. A test has it against the tables.
pub fn student_t(z: f64, freedom: f64) -> f64 {
    z.signum()
        * (freedom * ((z * z * (freedom - 1.5) / (freedom - 1.0).powi(2)).exp() - 1.0)).sqrt()
}

fn product(matrix: &[Vec<f64>], vector: &[f64]) -> Vec<f64> {
    matrix.iter().map(|row| row.iter().zip(vector).map(|(a, b)| a * b).sum()).collect()
}

/// By Gauss and Jordan, in place. The matrix is positive semidefinite, so a trace more on its diagonal stands in for pivoting.
fn inverted(matrix: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let mut inverse = matrix.to_vec();
    inverse.iter_mut().enumerate().for_each(|(at, row)| row[at] *= 1.0 + 1e-6);
    for at in 0..inverse.len() {
        let pivot = std::mem::replace(&mut inverse[at][at], 1.0);
        inverse[at].iter_mut().for_each(|value| *value /= pivot);
        let pivot_row = inverse[at].clone();
        for (_, row) in inverse.iter_mut().enumerate().filter(|(other, _)| *other != at) {
            let factor = std::mem::take(&mut row[at]);
            row.iter_mut().zip(&pivot_row).for_each(|(value, pivot)| *value -= factor * pivot);
        }
    }
    inverse
}
