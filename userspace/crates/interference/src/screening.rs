//! Tries each neighbour by itself, which is cheap enough to do for all of them.

use crate::exposure::{Block, Columns};

/// With fewer stretches or samples than these, nothing is said.
const LEAST_STRETCHES: usize = 20;
const LEAST_SAMPLES: usize = 200;

/// A neighbour always runs, or nearly, if it has this many threads running, and they vary less than this within
/// stretches.
const ALWAYS_THREADS: f64 = 0.5;
const ALWAYS_VARIANCE: f64 = 0.04;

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
    exposure: f64,
    squares: f64,
    /// Of the deviations from each block's mean: their squares, and the mean weighted by those.
    contrast: f64,
    contrasted_exposure: f64,
    /// Each block's covariance with the progress, and its square.
    score: f64,
    score_squares: f64,
}

impl Screening {
    pub fn new(victim: usize, columns: &Columns) -> Self {
        let (sums, scratch) = (
            vec![ColumnSums::default(); columns.len()],
            [(); 3].map(|()| vec![0.0; columns.len()]),
        );
        Self { victim, weight: 0.0, samples: 0, stretches: 0, last_stretch: None, sums, scratch }
    }

    pub fn add(&mut self, block: &Block<'_>) {
        let [exposures, squares, scores] = &mut self.scratch;
        for sample in &block.samples {
            let (weight, progress) = (sample.weight as f32, sample.progress as f32);
            let sums = exposures.iter_mut().zip(squares.iter_mut()).zip(scores.iter_mut());
            for (((exposure, square), score), value) in sums.zip(sample.exposures) {
                *exposure += weight * value;
                *square += weight * value * value;
                *score += weight * value * progress;
            }
        }
        let weight = block.weight();
        for (at, sums) in self.sums.iter_mut().enumerate() {
            let [exposure, square, score] =
                self.scratch.each_mut().map(|it| f64::from(std::mem::take(&mut it[at])));
            let contrast = (square - exposure * exposure / weight).max(0.0);
            (sums.exposure, sums.squares) = (sums.exposure + exposure, sums.squares + square);
            sums.contrast += contrast;
            sums.contrasted_exposure += contrast * exposure / weight;
            (sums.score, sums.score_squares) =
                (sums.score + score, sums.score_squares + score * score);
        }
        (self.weight, self.samples) = (self.weight + weight, self.samples + block.samples.len());
        self.stretches +=
            usize::from(self.last_stretch.replace(block.stretch) != Some(block.stretch));
    }

    pub fn is_conclusive(&self) -> bool {
        self.stretches >= LEAST_STRETCHES && self.samples >= LEAST_SAMPLES
    }

    /// Whether the column varied by more than rounding does.
    pub fn has_contrast(&self, column: usize) -> bool {
        self.sums[column].contrast > 1e-4 * self.weight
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

    /// Its mean in the blocks that the comparison rests on.
    pub fn contrasted_mean(&self, column: usize) -> f64 {
        self.sums[column].contrasted_exposure / self.sums[column].contrast
    }

    /// How many threads there are when there are any.
    pub fn threads(&self, column: usize) -> f64 {
        (self.sums[column].squares / self.sums[column].exposure).max(1.0)
    }

    pub fn always_running(&self, columns: &Columns) -> Vec<usize> {
        let always_runs = |neighbour: &usize| {
            let sum = |of: fn(&ColumnSums) -> f64| {
                columns.of_workload(*neighbour).map(|at| of(&self.sums[at])).sum::<f64>()
            };
            sum(|it| it.exposure) > ALWAYS_THREADS * self.weight
                && sum(|it| it.contrast) < ALWAYS_VARIANCE * self.weight
        };
        columns
            .workloads
            .iter()
            .copied()
            .filter(|it| *it != self.victim)
            .filter(always_runs)
            .collect()
    }
}
