//! For each sample of a victim, how many threads of each workload ran beside it on average.
//! That number is the sample's exposure to the workload.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::Run;
use crate::lengths::longest_samples_ns;

/// Samples are compared only within a stretch of this length, in which little else changes.
const STRETCH_NS: u64 = 40_000_000;

/// Only this many workloads get columns: those that ran longest. The rest ran too little to be told
/// from noise.
const MOST_NEIGHBOURS: usize = 128;

/// A sample's weight is its length in milliseconds, or in millions of cycles.
const UNITS_PER_WEIGHT: f64 = 1e6;

const NS_PER_MS: f64 = 1e6;

/// The layout of a sample's exposures. First comes a column for each workload's threads elsewhere on
/// the cache. With SMT, a column follows for each workload's threads on the same core. The last column
/// stands for starting with a cold cache: in the first sample after a switch it is one over the length
/// in milliseconds, and in the others zero.
pub struct Columns {
    /// The workloads that have columns, the longest running first.
    pub workloads: Vec<usize>,
    /// Each workload's index in `workloads`.
    position: Vec<Option<usize>>,
    pub has_smt: bool,
    pub is_per_cycle: bool,
}

pub struct Exposures<'a> {
    /// The runs, in order of their starts.
    runs: &'a [Run],
    /// Indices into `runs`, in order of their ends.
    endings: Vec<u32>,
    /// For each CPU, the other CPUs of its core.
    siblings: Vec<Vec<usize>>,
    /// For each workload, the longest run that counts as a sample of its progress.
    longest_samples_ns: Vec<u32>,
    columns: &'a Columns,
}

/// The samples of one thread on one CPU in one stretch.
pub struct Block<'a> {
    pub victim: usize,
    pub stretch: u64,
    pub samples: Vec<Sample<'a>>,
}

pub struct Sample<'a> {
    /// Its length in milliseconds, or in millions of cycles.
    pub weight: f64,
    /// By what share its rates of progress and of misses are above the block's.
    pub progress: f64,
    pub misses: Option<f64>,
    pub exposures: &'a [f32],
}

/// A CPU's run in progress.
#[derive(Clone, Default)]
struct OpenRun {
    run: Option<usize>,
    /// Each workload's running time when this run began.
    totals_ns: Vec<f64>,
    /// The columns of the workloads that have run on the same core since then, and for how long.
    beside: Vec<(usize, f64)>,
}

/// Each workload's total running time, which is `offset + threads × now` between one start or end of
/// a run and the next. Its difference over a sample is therefore exact.
struct RunningTimes {
    offsets_ns: Vec<f64>,
    threads: Vec<f64>,
}

impl RunningTimes {
    fn new(workloads: usize) -> Self {
        Self { offsets_ns: vec![0.0; workloads], threads: vec![0.0; workloads] }
    }

    fn start_thread(&mut self, column: usize, now_ns: f64) {
        self.offsets_ns[column] -= now_ns;
        self.threads[column] += 1.0;
    }

    fn stop_thread(&mut self, column: usize, now_ns: f64) {
        self.offsets_ns[column] += now_ns;
        self.threads[column] -= 1.0;
    }

    fn totals_ns(&self, now_ns: f64) -> impl Iterator<Item = f64> {
        self.offsets_ns
            .iter()
            .zip(&self.threads)
            .map(move |(offset_ns, threads)| offset_ns + threads * now_ns)
    }
}

impl Columns {
    pub fn of(runs: &[Run], cores: &[u32]) -> Self {
        let workload_count =
            runs.iter().map(|run| usize::from(run.workload) + 1).max().unwrap_or(0);
        let mut running_ns = vec![0; workload_count];
        for run in runs {
            running_ns[usize::from(run.workload)] += u64::from(run.ns);
        }
        let mut workloads: Vec<_> =
            (0..workload_count).filter(|&workload| running_ns[workload] != 0).collect();
        workloads.sort_by_key(|&workload| Reverse(running_ns[workload]));
        workloads.truncate(MOST_NEIGHBOURS);
        let mut position = vec![None; workload_count];
        for (at, &workload) in workloads.iter().enumerate() {
            position[workload] = Some(at);
        }

        let has_smt = HashSet::<_>::from_iter(cores).len() < cores.len();
        let with_progress = || runs.iter().filter(|run| run.progress.is_some());
        let with_cycles = with_progress().filter(|run| run.cycles.is_some()).count();
        let most_have_cycles = 2 * with_cycles > with_progress().count();
        Self { workloads, position, has_smt, is_per_cycle: most_have_cycles }
    }

    pub fn len(&self) -> usize {
        self.cold_start() + 1
    }

    /// The column for starting with a cold cache.
    pub fn cold_start(&self) -> usize {
        self.workloads.len() * (1 + usize::from(self.has_smt))
    }

    /// A workload's columns: none, one, or with SMT two.
    pub fn of_workload(&self, workload: usize) -> impl Iterator<Item = usize> {
        self.position[workload]
            .into_iter()
            .flat_map(|at| (at..self.cold_start()).step_by(self.workloads.len()))
    }

    /// A column's workload, and whether it is the one for the same core.
    pub fn meaning(&self, column: usize) -> (usize, bool) {
        (self.workloads[column % self.workloads.len()], column >= self.workloads.len())
    }

    pub fn victims(&self, most: usize) -> Vec<usize> {
        self.workloads.iter().copied().take(most).collect()
    }

    /// A table by workload, with an entry for each of `wanted`.
    pub fn by_workload<T>(&self, wanted: &[usize], new: impl Fn(usize) -> T) -> Vec<Option<T>> {
        (0..self.position.len())
            .map(|workload| wanted.contains(&workload).then(|| new(workload)))
            .collect()
    }
}

impl<'a> Exposures<'a> {
    pub fn new(runs: &'a [Run], cores: &[u32], columns: &'a Columns) -> Self {
        let mut endings = Vec::from_iter(0..runs.len() as u32);
        endings.sort_by_key(|at| end_ns(&runs[*at as usize]));
        let siblings = |cpu: usize| {
            (0..cores.len()).filter(|&other| other != cpu && cores[other] == cores[cpu]).collect()
        };
        Self {
            runs,
            endings,
            siblings: (0..cores.len()).map(siblings).collect(),
            longest_samples_ns: longest_samples_ns(runs, columns.position.len()),
            columns,
        }
    }

    /// Calls `visit` with each block of the victims' samples. It goes through the starts and the ends of
    /// all runs in order of time.
    pub fn for_each_block(&self, victims: &[usize], mut visit: impl FnMut(&Block<'_>)) {
        let Self { runs, columns, .. } = *self;
        let origin_ns = runs.first().map_or(0, |first| first.start_ns);
        let is_victim = columns.by_workload(victims, |_| ());
        let is_sample = |run: &Run| {
            is_victim[usize::from(run.workload)].is_some() && self.weight(run).is_some()
        };
        let column_of = |run: &Run| columns.position[usize::from(run.workload)];
        let mut times = RunningTimes::new(columns.workloads.len());
        let mut open = vec![OpenRun::default(); self.siblings.len()];
        let mut starts = runs.iter().enumerate().peekable();
        let mut stretch = 0;
        let mut samples = Vec::new();
        let mut exposures = Vec::<f32>::new();

        for &at in &self.endings {
            let at = at as usize;
            let run = &runs[at];
            if run.ns == 0 {
                continue;
            }

            // Open every run that starts before this one ends.
            while let Some((next_at, next)) =
                starts.next_if(|(_, next)| next.start_ns < end_ns(run))
            {
                let now_ns = (next.start_ns - origin_ns) as f64;
                if let Some(column) = column_of(next)
                    && next.ns != 0
                {
                    times.start_thread(column, now_ns);
                }
                let opened = &mut open[usize::from(next.cpu)];
                opened.run = (next.ns != 0).then_some(next_at);
                opened.beside.clear();
                opened.totals_ns.clear();
                if is_sample(next) {
                    opened.totals_ns.extend(times.totals_ns(now_ns));
                }
            }

            // Note for how long this run has shared its core with each that is still open.
            let cpu = usize::from(run.cpu);
            for &sibling in &self.siblings[cpu] {
                let Some(other) = open[sibling].run.map(|at| &runs[at]) else { continue };
                let together_ns = (end_ns(run) - run.start_ns.max(other.start_ns)) as f64;
                if let Some(column) = column_of(other) {
                    open[cpu].beside.push((column, together_ns));
                }
                if let Some(column) = column_of(run) {
                    open[sibling].beside.push((column, together_ns));
                }
            }

            let elapsed_ns = end_ns(run) - origin_ns;
            if elapsed_ns / STRETCH_NS != stretch {
                self.visit_stretch(stretch, &mut samples, &exposures, &mut visit);
                stretch = elapsed_ns / STRETCH_NS;
                exposures.clear();
            }

            // Close the run.
            let now_ns = elapsed_ns as f64;
            if open[cpu].run == Some(at) {
                open[cpu].run = None;
                if is_sample(run) {
                    samples.push((run, exposures.len()));
                    self.append_exposures(run, &open[cpu], times.totals_ns(now_ns), &mut exposures);
                }
            }
            if let Some(column) = column_of(run) {
                times.stop_thread(column, now_ns);
            }
        }
        self.visit_stretch(stretch, &mut samples, &exposures, &mut visit);
    }

    /// Appends a value for each column, for a sample that ends with the running times at `totals_ns`.
    fn append_exposures(
        &self,
        run: &Run,
        open: &OpenRun,
        totals_ns: impl Iterator<Item = f64>,
        exposures: &mut Vec<f32>,
    ) {
        let first = exposures.len();
        let per_ns = 1.0 / f64::from(run.ns);
        let during_ns =
            totals_ns.zip(&open.totals_ns).map(|(after_ns, before_ns)| after_ns - before_ns);
        exposures.extend(during_ns.map(|ns| (ns * per_ns) as f32));
        exposures.resize(first + self.columns.len(), 0.0);

        let row = &mut exposures[first..];
        // Time on the same core moves from a workload's first column to its second.
        for &(column, ns) in &open.beside {
            row[column] -= (ns * per_ns) as f32;
            row[self.columns.workloads.len() + column] += (ns * per_ns) as f32;
        }
        row[self.columns.cold_start()] =
            if run.is_first { (NS_PER_MS * per_ns) as f32 } else { 0.0 };
    }

    /// Groups one stretch's samples into blocks, visits those, and empties `samples`. Each sample comes
    /// with the index at which its values start in `exposures`.
    fn visit_stretch(
        &self,
        stretch: u64,
        samples: &mut Vec<(&Run, usize)>,
        exposures: &[f32],
        visit: &mut impl FnMut(&Block<'_>),
    ) {
        let key = |(run, _): &(&Run, usize)| (run.workload, run.thread, run.cpu);
        samples.sort_by_key(key);
        for block in samples.chunk_by(|a, b| key(a) == key(b)).filter(|block| block.len() > 1) {
            let weight = |run: &Run| self.weight(run).unwrap_or(1.0);
            let all_weight = block.iter().map(|(run, _)| weight(run)).sum::<f64>();
            let mean = |count: fn(&Run) -> Option<u32>| {
                let sum =
                    block.iter().map(|(run, _)| count(run).map(f64::from)).sum::<Option<f64>>();
                sum.filter(|sum| *sum > 0.0).map(|sum| sum / all_weight)
            };
            let Some(mean_progress) = mean(|run| run.progress) else { continue };
            let mean_misses = mean(|run| run.misses);
            let sample = |&(run, first): &(&Run, usize)| {
                let above = |count: Option<u32>, mean: f64| {
                    f64::from(count.unwrap_or(0)) / weight(run) / mean - 1.0
                };
                Sample {
                    weight: weight(run),
                    progress: above(run.progress, mean_progress),
                    misses: mean_misses.map(|mean| above(run.misses, mean)),
                    exposures: &exposures[first..first + self.columns.len()],
                }
            };
            visit(&Block {
                victim: block[0].0.workload.into(),
                stretch,
                samples: block.iter().map(sample).collect(),
            });
        }
        samples.clear();
    }

    /// `None` if the run is no sample of progress.
    fn weight(&self, run: &Run) -> Option<f64> {
        let length = if self.columns.is_per_cycle { run.cycles? } else { run.ns };
        let longest_ns = self.longest_samples_ns[usize::from(run.workload)];
        let is_sample = run.progress.is_some() && length != 0 && run.ns <= longest_ns;
        is_sample.then(|| f64::from(length) / UNITS_PER_WEIGHT)
    }
}

impl Block<'_> {
    pub fn weight(&self) -> f64 {
        self.samples.iter().map(|sample| sample.weight).sum()
    }
}

fn end_ns(run: &Run) -> u64 {
    run.start_ns + u64::from(run.ns)
}
