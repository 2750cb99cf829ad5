//! Tries each neighbour by itself, which is cheap enough to do for all of them.

use crate::exposure::{Block, Columns};

/// With fewer stretches or samples than these, nothing is said.
const LEAST_STRETCHES: usize = 20;
const LEAST_SAMPLES: usize = 200;

/// A neighbour counts as always running if its mean number of running threads is above the first of
/// these, and the variance of that number within blocks is below the second.
const ALWAYS_THREADS: f64 = 0.5;
const ALWAYS_VARIANCE: f64 = 0.04;

/// A variance below this may be nothing but rounding.
const ROUNDING_VARIANCE: f64 = 1e-4;

/// One victim's sums for every column.
pub struct Screening {
    pub victim: usize,
    weight: f64,
    samples: usize,
    stretches: usize,
    last_stretch: Option<u64>,
    sums: Vec<ColumnSums>,
    /// For one block: the weighted sums of each exposure, of its square, and of its product with the progress.
    scratch: [Vec<f32>; 3],
}

#[derive(Clone, Copy, Default)]
struct ColumnSums {
    /// The weighted sums of the exposure and of its square.
    exposure: f64,
    squares: f64,
    /// The weighted sum of the squared deviations from each block's mean exposure.
    contrast: f64,
    /// The sum of the blocks' mean exposures, each weighted by its contrast.
    contrasted_exposure: f64,
    /// The sums of each block's covariance with the progress, and of its square.
    score: f64,
    score_squares: f64,
}

impl Screening {
    pub fn new(victim: usize, columns: &Columns) -> Self {
        let sums = vec![ColumnSums::default(); columns.len()];
        let scratch = std::array::from_fn(|_| vec![0.0; columns.len()]);
        Self { victim, weight: 0.0, samples: 0, stretches: 0, last_stretch: None, sums, scratch }
    }

    pub fn add(&mut self, block: &Block<'_>) {
        let [exposures, squares, scores] = &mut self.scratch;
        for sample in &block.samples {
            let weight = sample.weight as f32;
            let progress = sample.progress as f32;
            let sums = exposures.iter_mut().zip(squares.iter_mut()).zip(scores.iter_mut());
            for (((exposure, square), score), value) in sums.zip(sample.exposures) {
                *exposure += weight * value;
                *square += weight * value * value;
                *score += weight * value * progress;
            }
        }
        let weight = block.weight();
        for (at, sums) in self.sums.iter_mut().enumerate() {
            let [exposure, square, score] = self
                .scratch
                .each_mut()
                .map(|of_block| f64::from(std::mem::take(&mut of_block[at])));
            let contrast = (square - exposure * exposure / weight).max(0.0);
            sums.exposure += exposure;
            sums.squares += square;
            sums.contrast += contrast;
            sums.contrasted_exposure += contrast * exposure / weight;
            sums.score += score;
            sums.score_squares += score * score;
        }
        self.weight += weight;
        self.samples += block.samples.len();
        if self.last_stretch != Some(block.stretch) {
            self.last_stretch = Some(block.stretch);
            self.stretches += 1;
        }
    }

    pub fn is_conclusive(&self) -> bool {
        self.stretches >= LEAST_STRETCHES && self.samples >= LEAST_SAMPLES
    }

    /// Whether the column varied by more than rounding does.
    pub fn has_contrast(&self, column: usize) -> bool {
        self.sums[column].contrast > ROUNDING_VARIANCE * self.weight
    }

    /// By how many standard errors progress falls with the column.
    pub fn suspicion(&self, column: usize) -> f64 {
        let ColumnSums { score, score_squares, .. } = self.sums[column];
        if self.has_contrast(column) && score_squares > 0.0 {
            -score / score_squares.sqrt()
        } else {
            0.0
        }
    }

    pub fn mean(&self, column: usize) -> f64 {
        self.sums[column].exposure / self.weight
    }

    /// The column's mean in the blocks that the comparison rests on.
    pub fn contrasted_mean(&self, column: usize) -> f64 {
        self.sums[column].contrasted_exposure / self.sums[column].contrast
    }

    /// How many of the column's threads run at once, at the times when any does.
    pub fn threads(&self, column: usize) -> f64 {
        (self.sums[column].squares / self.sums[column].exposure).max(1.0)
    }

    pub fn always_running(&self, columns: &Columns) -> Vec<usize> {
        let always_runs = |neighbour: &usize| {
            let sum = |of: fn(&ColumnSums) -> f64| {
                columns.of_workload(*neighbour).map(|at| of(&self.sums[at])).sum::<f64>()
            };
            sum(|sums| sums.exposure) > ALWAYS_THREADS * self.weight
                && sum(|sums| sums.contrast) < ALWAYS_VARIANCE * self.weight
        };
        let neighbours =
            columns.workloads.iter().copied().filter(|&workload| workload != self.victim);
        neighbours.filter(always_runs).collect()
    }
}
