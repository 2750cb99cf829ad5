//! For each sample of a victim, how many threads of each workload ran beside it on average.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::Run;

const STRETCH_NS: u64 = 40_000_000;

/// Those that ran longest have columns. The rest ran too little to be told from noise.
const MOST_NEIGHBOURS: usize = 128;

/// A longer sample says little of who ran beside which part of it.
const LONGEST_SAMPLE_NS: u32 = 20_000_000;

/// The layout of a sample's exposures: one for each workload elsewhere on the cache, then with SMT one for
/// each on the same core, and last the share of a millisecond that starting cold is spread over.
pub struct Columns {
    /// The longest running first.
    pub workloads: Vec<usize>,
    position: Vec<Option<usize>>,
    pub has_smt: bool,
    pub is_per_cycle: bool,
}

pub struct Exposures<'a> {
    /// By their starts.
    runs: &'a [Run],
    /// Positions in `runs`, by their ends.
    endings: Vec<u32>,
    siblings: Vec<Vec<usize>>,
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
    /// Each workload's running time as it began.
    totals_ns: Vec<f64>,
    /// The columns of those that have run on its core since, and for how long.
    beside: Vec<(usize, f64)>,
}

impl Columns {
    pub fn of(runs: &[Run], cores: &[u32]) -> Self {
        let mut running_ns =
            vec![0; runs.iter().map(|run| usize::from(run.workload) + 1).max().unwrap_or(0)];
        runs.iter().for_each(|run| running_ns[usize::from(run.workload)] += u64::from(run.ns));
        let mut workloads = Vec::from_iter((0..running_ns.len()).filter(|it| running_ns[*it] != 0));
        workloads.sort_by_key(|it| Reverse(running_ns[*it]));
        workloads.truncate(MOST_NEIGHBOURS);
        let mut position = vec![None; running_ns.len()];
        workloads.iter().enumerate().for_each(|(at, workload)| position[*workload] = Some(at));
        let counted = || runs.iter().filter(|run| run.progress.is_some());
        Self {
            workloads,
            position,
            has_smt: HashSet::<_>::from_iter(cores).len() < cores.len(),
            is_per_cycle: 2 * counted().filter(|run| run.cycles.is_some()).count()
                > counted().count(),
        }
    }

    pub fn len(&self) -> usize {
        self.cold_start() + 1
    }

    pub fn cold_start(&self) -> usize {
        self.workloads.len() * (1 + usize::from(self.has_smt))
    }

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
            (0..cores.len()).filter(|it| *it != cpu && cores[*it] == cores[cpu]).collect()
        };
        Self { runs, endings, siblings: (0..cores.len()).map(siblings).collect(), columns }
    }

    /// Goes through the starts and the ends of all runs in order. A workload's running time up to `t` is then
    /// `offset + threads × t`, and its difference over a sample is exact.
    pub fn for_each_block(&self, victims: &[usize], mut visit: impl FnMut(&Block<'_>)) {
        let Self { runs, columns, .. } = *self;
        let (count, origin_ns) =
            (columns.workloads.len(), runs.first().map_or(0, |first| first.start_ns));
        let is_victim = columns.by_workload(victims, |_| ());
        let is_sample = |run: &Run| {
            is_victim[usize::from(run.workload)].is_some() && self.weight(run).is_some()
        };
        let column = |run: &Run| columns.position[usize::from(run.workload)];
        let (mut offsets_ns, mut threads) = (vec![0.0; count], vec![0.0; count]);
        let mut open = vec![OpenRun::default(); self.siblings.len()];
        let (mut starts, mut stretch) = (runs.iter().enumerate().peekable(), 0);
        let (mut samples, mut exposures) = (Vec::new(), Vec::<f32>::new());

        for (at, run) in self
            .endings
            .iter()
            .map(|at| (*at as usize, &runs[*at as usize]))
            .filter(|it| it.1.ns != 0)
        {
            while let Some((at, next)) = starts.next_if(|(_, next)| next.start_ns < end_ns(run)) {
                let (now, open) =
                    ((next.start_ns - origin_ns) as f64, &mut open[usize::from(next.cpu)]);
                if let Some(column) = column(next).filter(|_| next.ns != 0) {
                    (offsets_ns[column], threads[column]) =
                        (offsets_ns[column] - now, threads[column] + 1.0);
                }
                open.run = Some(at).filter(|_| next.ns != 0);
                open.beside.clear();
                open.totals_ns.clear();
                if is_sample(next) {
                    open.totals_ns.extend(
                        offsets_ns
                            .iter()
                            .zip(&threads)
                            .map(|(offset, threads)| offset + threads * now),
                    );
                }
            }
            let (now, cpu) = ((end_ns(run) - origin_ns) as f64, usize::from(run.cpu));
            for &sibling in &self.siblings[cpu] {
                let Some(other) = open[sibling].run.map(|at| &runs[at]) else { continue };
                let together_ns = (end_ns(run) - run.start_ns.max(other.start_ns)) as f64;
                open[cpu].beside.extend(column(other).map(|column| (column, together_ns)));
                open[sibling].beside.extend(column(run).map(|column| (column, together_ns)));
            }
            if (end_ns(run) - origin_ns) / STRETCH_NS != stretch {
                self.visit_stretch(stretch, &mut samples, &exposures, &mut visit);
                (stretch, _) = ((end_ns(run) - origin_ns) / STRETCH_NS, exposures.clear());
            }
            if open[cpu].run.take_if(|open| *open == at).is_some() && is_sample(run) {
                let (first, per_ns) = (exposures.len(), 1.0 / f64::from(run.ns));
                let totals = offsets_ns.iter().zip(&threads).zip(&open[cpu].totals_ns);
                exposures.extend(totals.map(|((offset, threads), before)| {
                    ((offset + threads * now - before) * per_ns) as f32
                }));
                exposures.resize(first + columns.len(), 0.0);
                for &(column, ns) in &open[cpu].beside {
                    exposures[first + column] -= (ns * per_ns) as f32;
                    exposures[first + count + column] += (ns * per_ns) as f32;
                }
                exposures[first + columns.cold_start()] =
                    if run.is_first { (1e6 * per_ns) as f32 } else { 0.0 };
                samples.push((run, first));
            }
            if let Some(column) = column(run) {
                (offsets_ns[column], threads[column]) =
                    (offsets_ns[column] + now, threads[column] - 1.0);
            }
        }
        self.visit_stretch(stretch, &mut samples, &exposures, &mut visit);
    }

    /// Each of `samples` has the place of its exposures. It is left empty.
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
            let (Some(mean_progress), mean_misses) =
                (mean(|run| run.progress), mean(|run| run.misses))
            else {
                continue;
            };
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
        (run.progress.is_some() && length != 0 && run.ns <= LONGEST_SAMPLE_NS)
            .then(|| f64::from(length) / 1e6)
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
