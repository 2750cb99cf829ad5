//! Fits the likeliest neighbours together by weighted least squares, so that one which only runs at the
//! same moments as the antagonist gets none of its effect.
//!
//! Samples of one stretch are alike in ways that no column explains, so the errors come from how whole
//! groups of stretches differ: a cluster-robust variance.

use crate::Effect;
use crate::exposure::{Block, Columns};
use crate::screening::Screening;

/// The stretches are dealt in turn into this many groups.
const GROUPS: usize = 64;

/// The most columns of neighbours in one fit.
const MOST_SUSPECTS: usize = 10;

/// A column is a suspect if progress falls with it by this many standard errors in the screening.
const LEAST_SUSPICION: f64 = 2.0;

/// There is no fit unless the likeliest suspect reaches this many standard errors.
const WORTH_A_FIT: f64 = 3.0;

/// The chance that one estimate for a victim names someone who does nothing. An agent makes thousands a day.
const FALSE_ALARM: f64 = 1e-4;

/// An effect is reported only if the low end of its 95% interval is at least this.
const LEAST_SLOWDOWN: f64 = 0.02;

/// The contrast must come from this many groups, or their scatter says little.
const LEAST_GROUPS: f64 = 8.0;

/// A column whose variance inflation factor is above this is nearly collinear with others, and any
/// of them could be the cause.
const MOST_INFLATION: f64 = 20.0;

/// A 95% interval reaches this many standard errors to each side.
const Z_95: f64 = 1.96;

/// A linear fit can put a loss above 100%, so shares are capped at this.
const MOST_LOSS: f64 = 0.99;

/// A factor of misses is given only if more than this share of the samples, by weight, counted them.
const LEAST_MISSES_COVERAGE: f64 = 0.9;

/// The share by which a matrix's diagonal is raised before it is inverted.
const RIDGE: f64 = 1e-6;

pub struct JointFit {
    /// The suspects' columns, and then those that explain progress but are never blamed: the victim's
    /// own threads, and starting cold.
    columns: Vec<usize>,
    suspects: usize,
    groups: Vec<Moments>,
    /// The weight of all samples.
    weight: f64,
    /// The weight of the samples that counted misses.
    weight_with_misses: f64,
}

/// The weighted sums of each column's products with every column, with the progress and with the
/// misses. All are taken as deviations from their block's mean.
#[derive(Clone)]
struct Moments {
    columns: Vec<Vec<f64>>,
    progress: Vec<f64>,
    misses: Vec<f64>,
}

/// The least-squares solution. Each vector has an entry for each column of the fit.
struct Solution {
    total: Moments,
    /// The inverse of `total.columns`.
    inverse: Vec<Vec<f64>>,
    /// How the progress and the misses change with each column.
    slopes: Vec<f64>,
    miss_slopes: Vec<f64>,
    /// What each group's residuals would add to the slopes by themselves.
    influences: Vec<Vec<f64>>,
}

impl JointFit {
    /// `None` if no neighbour is under suspicion.
    pub fn new(screening: &Screening, all: &Columns) -> Option<Self> {
        let own = Vec::from_iter(all.of_workload(screening.victim).chain([all.cold_start()]));
        let is_suspect = |column: &usize| {
            !own.contains(column) && screening.suspicion(*column) >= LEAST_SUSPICION
        };
        let mut columns: Vec<_> = (0..all.len()).filter(is_suspect).collect();
        columns.sort_by(|a, b| screening.suspicion(*b).total_cmp(&screening.suspicion(*a)));
        columns.truncate(MOST_SUSPECTS);
        if !screening.is_conclusive() || screening.suspicion(*columns.first()?) < WORTH_A_FIT {
            return None;
        }
        let suspects = columns.len();
        columns.extend(own.into_iter().filter(|&column| screening.has_contrast(column)));
        Some(Self {
            groups: vec![Moments::new(columns.len()); GROUPS],
            columns,
            suspects,
            weight: 0.0,
            weight_with_misses: 0.0,
        })
    }

    pub fn add(&mut self, block: &Block<'_>) {
        let group = &mut self.groups[block.stretch as usize % GROUPS];
        let block_weight = block.weight();
        let mean = |&column: &usize| {
            let weighted = block
                .samples
                .iter()
                .map(|sample| sample.weight * f64::from(sample.exposures[column]));
            weighted.sum::<f64>() / block_weight
        };
        let means: Vec<_> = self.columns.iter().map(mean).collect();
        let mut deviations = Vec::new();
        for sample in &block.samples {
            let deviation =
                |(&column, mean): (&usize, &f64)| f64::from(sample.exposures[column]) - mean;
            deviations.clear();
            deviations.extend(self.columns.iter().zip(&means).map(deviation));
            for (at, deviation) in deviations.iter().enumerate() {
                let weighted = deviation * sample.weight;
                for (sum, other) in group.columns[at].iter_mut().zip(&deviations) {
                    *sum += weighted * other;
                }
                group.progress[at] += weighted * sample.progress;
                group.misses[at] += weighted * sample.misses.unwrap_or(0.0);
            }
            self.weight += sample.weight;
            if sample.misses.is_some() {
                self.weight_with_misses += sample.weight;
            }
        }
    }

    /// The effect of each neighbour that surely slows the victim, the costliest first.
    pub fn effects(&self, screening: &Screening, all: &Columns) -> Vec<Effect> {
        let solution = self.solve();
        let mut effects: Vec<_> = (0..self.suspects)
            .filter_map(|at| self.effect(at, &solution, screening, all))
            .collect();
        effects.sort_by(|a, b| b.lost_share.total_cmp(&a.lost_share));

        // A neighbour can have an effect both on the core and elsewhere. The costlier stands for both.
        let mut merged = Vec::<Effect>::new();
        for effect in effects {
            match merged.iter_mut().find(|earlier| earlier.neighbour == effect.neighbour) {
                Some(costlier) => costlier.lost_share += effect.lost_share,
                None => merged.push(effect),
            }
        }
        merged
    }

    /// Whether a suspect surely goes with a slowdown, but is too collinear with others to be blamed.
    pub fn has_twins(&self, screening: &Screening, all: &Columns) -> bool {
        let total = self.total();
        let inverse = inverted(&total.columns);
        self.columns[..self.suspects].iter().enumerate().any(|(at, &column)| {
            let inflation = inverse[at][at] * total.columns[at][at];
            inflation > MOST_INFLATION && screening.suspicion(column) >= strict_z(all)
        })
    }

    fn solve(&self) -> Solution {
        let total = self.total();
        let inverse = inverted(&total.columns);
        let slopes = product(&inverse, &total.progress);
        let miss_slopes = product(&inverse, &total.misses);
        let influence = |group: &Moments| {
            let fitted = product(&group.columns, &slopes);
            let residuals: Vec<_> =
                group.progress.iter().zip(fitted).map(|(seen, fitted)| seen - fitted).collect();
            product(&inverse, &residuals)
        };
        let influences = self.groups.iter().map(influence).collect();
        Solution { total, inverse, slopes, miss_slopes, influences }
    }

    /// The effect of the suspect at the index `at`, if it surely has one.
    fn effect(
        &self,
        at: usize,
        solution: &Solution,
        screening: &Screening,
        all: &Columns,
    ) -> Option<Effect> {
        let Solution { total, inverse, slopes, miss_slopes, influences } = solution;
        let column = self.columns[at];
        let contrast = total.columns[at][at];
        let squared_contrasts: f64 =
            self.groups.iter().map(|group| group.columns[at][at].powi(2)).sum();
        // The groups count for fewer if most of the contrast comes from a few of them.
        let effective_groups = contrast.powi(2) / squared_contrasts;
        let freedom = effective_groups - 1.0;
        let squared_influences: f64 =
            influences.iter().map(|influence| influence[at].powi(2)).sum();
        let standard_error = (squared_influences * effective_groups / freedom).sqrt();

        let mean = screening.contrasted_mean(column);
        let threads = screening.threads(column);
        // The slowdown by one thread, `z` standard errors from the estimate. The slope is relative to
        // the mean progress, and the slowdown to the progress without the neighbour.
        let per_thread = |z: f64| {
            let slope = student_t(z, freedom) * standard_error - slopes[at];
            slope / (1.0 + slope.max(0.0) * mean)
        };
        let slowdown = |z| (per_thread(z) * threads).min(MOST_LOSS);

        let inflation = inverse[at][at] * contrast;
        let is_sure = effective_groups >= LEAST_GROUPS
            && inflation <= MOST_INFLATION
            && slowdown(-strict_z(all)) > 0.0;
        let is_large = slowdown(-Z_95) >= LEAST_SLOWDOWN;
        if !(is_sure && is_large) {
            return None;
        }

        let misses_with = 1.0 + miss_slopes[at] * (threads - mean);
        let misses_without = 1.0 - miss_slopes[at] * mean;
        let misses_factor = misses_with / misses_without / (1.0 - slowdown(0.0));
        let has_misses = self.weight_with_misses > LEAST_MISSES_COVERAGE * self.weight;
        let is_factor_known = has_misses && misses_factor.is_normal() && misses_factor > 0.0;
        let (neighbour, is_on_the_core) = all.meaning(column);
        Some(Effect {
            neighbour,
            is_on_the_core,
            slowdown: slowdown(0.0),
            low: slowdown(-Z_95),
            high: slowdown(Z_95),
            lost_share: (per_thread(0.0) * screening.mean(column)).min(MOST_LOSS),
            misses_factor: is_factor_known.then_some(misses_factor),
        })
    }

    fn total(&self) -> Moments {
        self.groups.iter().fold(Moments::new(self.columns.len()), Moments::plus)
    }
}

/// How many standard errors make an effect sure. Every column was tried, so each gets an equal share
/// of [`FALSE_ALARM`], which is Bonferroni's correction.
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
        for (sum, more) in sums.zip(more) {
            *sum += more;
        }
        self
    }
}

/// Approximates the quantile of Student's t, with `freedom` degrees of freedom, that matches the normal
/// distribution's `z`. A test compares it with the tables.
pub fn student_t(z: f64, freedom: f64) -> f64 {
    let exponent = z * z * (freedom - 1.5) / (freedom - 1.0).powi(2);
    z.signum() * (freedom * (exponent.exp() - 1.0)).sqrt()
}

fn product(matrix: &[Vec<f64>], vector: &[f64]) -> Vec<f64> {
    matrix.iter().map(|row| row.iter().zip(vector).map(|(a, b)| a * b).sum()).collect()
}

/// Inverts a matrix by Gauss-Jordan elimination. The matrix is positive semidefinite, so raising its
/// diagonal by [`RIDGE`] makes pivoting unnecessary.
fn inverted(matrix: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let mut inverse = matrix.to_vec();
    for (at, row) in inverse.iter_mut().enumerate() {
        row[at] *= 1.0 + RIDGE;
    }
    for at in 0..inverse.len() {
        let pivot = std::mem::replace(&mut inverse[at][at], 1.0);
        for value in &mut inverse[at] {
            *value /= pivot;
        }
        let pivot_row = inverse[at].clone();
        for (other, row) in inverse.iter_mut().enumerate() {
            if other == at {
                continue;
            }
            let factor = std::mem::take(&mut row[at]);
            for (value, pivot) in row.iter_mut().zip(&pivot_row) {
                *value -= factor * pivot;
            }
        }
    }
    inverse
}
