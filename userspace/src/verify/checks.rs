//! Compares what was measured with what the workloads are known to have done. It does no I/O.

use cgmeter_collect::probe::{Abilities, HAS_EXACT_LOOP};
use cgmeter_model::{Interval, Row, Schema, Workload, seconds};
use serde::Serialize;

use super::worker::Work;
use super::{Finished, Loops, Trials};

/// A count also has the workload's few system calls in it, and where the PMU cannot leave out the
/// kernel, the timer's ticks.
const COUNT_TOLERANCE: f64 = 0.03;

/// When groups take turns, a count is an estimate from a part of the time.
const ESTIMATE_TOLERANCE: f64 = 0.1;

/// The kernel's sums and ours divide the moments around a switch differently.
const TIME_TOLERANCE: f64 = 0.02;

/// Blame is shared out by samples.
const BLAME_TOLERANCE: f64 = 0.15;

/// Misses for each load. In the large set most loads miss, and so may the page walks and the
/// prefetches that they cause. In the small one only the first of each line can.
const LARGE_SET_MISSES: [f64; 2] = [0.4, 8.0];
const SMALL_SET_MISSES: [f64; 2] = [0.0, 0.05];

/// The least coverage at which a count is checked: for a steady loop, and for a workload that
/// lasts only milliseconds.
const STEADY_COVERAGE: f64 = 0.1;
const BRIEF_COVERAGE: f64 = 0.9;

/// Above this coverage a count is held to [`COUNT_TOLERANCE`], and otherwise it is an estimate.
const FULL_COVERAGE: f64 = 0.99;

/// The longest scheduler tick, at `CONFIG_HZ=100`.
const MAX_TICK_SECONDS: f64 = 0.01;

/// A counter that gives no more than a cycle for this much CPU time is not really counting.
const MAX_NS_PER_CYCLE: u64 = 1000;

/// If the long loop waited more than this many times what the trial explains, other work had the CPU.
const MAX_WAIT_RATIO: u64 = 3;

#[derive(Debug, Serialize)]
pub struct Check {
    pub check: &'static str,
    pub status: Status,
    pub unit: &'static str,
    pub measured: Option<f64>,
    /// The least and the most that would be right.
    pub allowed: Option<[f64; 2]>,
    pub coverage: Option<f64>,
    /// What it was checked against, or why it was not.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Wrong,
    NotChecked,
    /// A figure that has no right value.
    Measured,
}

pub struct Measured<'a> {
    pub abilities: &'a Abilities,
    pub interval: &'a Interval,
}

/// Our figure beside what is known, or why there can be no comparison.
pub type Outcome = Result<Agreement, String>;

pub struct Agreement {
    pub measured: f64,
    pub allowed: [f64; 2],
    pub coverage: Option<f64>,
    pub against: String,
}

impl Measured<'_> {
    pub(super) fn judge(&self, trials: &Trials, bpf_scheduler: Option<&str>) -> Vec<Check> {
        let loops = || trials.loops.as_ref().map_err(String::clone);
        let faults = trials.faults.as_ref().map_err(String::clone);
        let set =
            |index: usize| trials.loads.as_ref().map(|sets| &sets[index]).map_err(String::clone);
        let comparisons = [
            ("working events read", "", loops().and_then(|runs| self.events_read(&runs.long))),
            ("instructions, long loop", "", loops().and_then(|runs| self.instructions(&runs.long))),
            (
                "instructions, short loop",
                "",
                loops().and_then(|runs| self.instructions(&runs.short)),
            ),
            ("cycles", "", loops().and_then(|runs| self.cycles(&runs.long))),
            (
                "llc-misses, small set",
                "",
                set(0).and_then(|run| self.misses(run, SMALL_SET_MISSES)),
            ),
            (
                "llc-misses, large set",
                "",
                set(1).and_then(|run| self.misses(run, LARGE_SET_MISSES)),
            ),
            ("page-faults", "", faults.and_then(|run| self.faults(run))),
            ("CPU time", "s", loops().map(|runs| self.cpu_time(runs))),
            ("wait", "s", loops().map(|runs| self.wait(runs))),
            ("blame", "s", loops().and_then(|runs| self.blame(runs, bpf_scheduler))),
        ];
        let checks = comparisons.map(|(name, unit, comparison)| Check::of(name, unit, comparison));
        checks.into_iter().chain([self.read_cost()]).collect()
    }

    /// Checks that each event that is known to work has a count. The other checks skip an event with
    /// none. A software event always works, and so do cycles if the task's own counter counted them.
    fn events_read(&self, of: &Finished) -> Outcome {
        let has_cycles =
            of.own.cycles.is_some_and(|cycles| cycles > of.kernel.cpu_ns / MAX_NS_PER_CYCLE);
        let mut working =
            if has_cycles { vec!["cycles", "page-faults"] } else { vec!["page-faults"] };
        working.retain(|event| {
            why_uncountable(&self.interval.schema, self.abilities, event).is_none()
        });
        if working.is_empty() {
            return Err("no event is known to work".to_owned());
        }
        let read = working.iter().filter(|event| self.count(of, event, 0.0).is_ok()).count();
        Ok(Agreement {
            measured: read as f64,
            allowed: [working.len() as f64; 2],
            coverage: None,
            against: working.join(" and "),
        })
    }

    fn instructions(&self, of: &Finished) -> Outcome {
        let (count, coverage) = self.count(of, "instructions:u", STEADY_COVERAGE)?;
        match of.work {
            Work::Loop { instructions } if HAS_EXACT_LOOP => {
                Ok(Agreement::of_count(count, coverage, instructions, "the loop's length"))
            }
            _ => Err("there is no loop of known length for this architecture".to_owned()),
        }
    }

    fn cycles(&self, of: &Finished) -> Outcome {
        let (count, coverage) = self.count(of, "cycles", STEADY_COVERAGE)?;
        let own = of.own.cycles.ok_or("no counter was free to follow the task")?;
        Ok(Agreement::of_count(count, coverage, own, "a counter that follows the task"))
    }

    fn misses(&self, of: &Finished, per_load: [f64; 2]) -> Outcome {
        let (measured, coverage) = self.count(of, "llc-misses", BRIEF_COVERAGE)?;
        let Work::Loads { bytes, loads } = of.work else { return Err("nothing was loaded".into()) };
        let size = if bytes >> 20 == 0 {
            format!("{} KiB", bytes >> 10)
        } else {
            format!("{} MiB", bytes >> 20)
        };
        Ok(Agreement {
            measured,
            allowed: per_load.map(|misses| misses * loads as f64),
            coverage: Some(coverage),
            against: format!("{loads} random loads from {size}"),
        })
    }

    fn faults(&self, of: &Finished) -> Outcome {
        let (count, coverage) = self.count(of, "page-faults", BRIEF_COVERAGE)?;
        let Work::Faults { pages } = of.work else { return Err("nothing was touched".into()) };
        Ok(Agreement::of_count(count, coverage, pages as u64, "the pages that were touched"))
    }

    /// When a task moves between cgroups, the kernel may charge up to a tick to the wrong one.
    fn cpu_time(&self, Loops { long, .. }: &Loops) -> Agreement {
        let measured_ns = self.row(long).map_or(0, |row| row.usage.cpu_ns());
        let mut figure =
            Agreement::of_time(measured_ns, long.kernel.cpu_ns, TIME_TOLERANCE, "cpu.stat");
        figure.allowed[1] += MAX_TICK_SECONDS;
        figure
    }

    fn wait(&self, Loops { long, .. }: &Loops) -> Agreement {
        let measured_ns = self.row(long).map_or(0, |row| row.usage.wait_ns());
        Agreement::of_time(measured_ns, long.kernel.wait_ns, TIME_TOLERANCE, "schedstat")
    }

    fn blame(
        &self,
        Loops { long, short, steal_and_irq_ns }: &Loops,
        bpf_scheduler: Option<&str>,
    ) -> Outcome {
        if !self.abilities.kernel.run_queues {
            return Err("blame needs CONFIG_FAIR_GROUP_SCHED=y".to_owned());
        }
        if let Some(name) = bpf_scheduler {
            return Err(format!(
                "under the BPF scheduler `{name}`, a wait may have no known cause"
            ));
        }
        if long.kernel.wait_ns > MAX_WAIT_RATIO * (short.kernel.cpu_ns + steal_and_irq_ns) {
            return Err("other work left the two loops too few samples".to_owned());
        }
        let culprits = self.row(long).into_iter().flat_map(|row| &row.culprits);
        let measured_ns = culprits
            .filter(|culprit| short.is(&culprit.workload))
            .map(|culprit| culprit.wait_ns)
            .sum();
        let against = "the CPU time of the loop beside it";
        let mut figure =
            Agreement::of_time(measured_ns, short.kernel.cpu_ns, BLAME_TOLERANCE, against);
        figure.allowed[1] += seconds(*steal_and_irq_ns);
        Ok(figure)
    }

    fn read_cost(&self) -> Check {
        let counted = self.interval.schema.events.iter().zip(&self.abilities.uncountable);
        let names =
            Vec::from_iter(counted.filter(|(_, why)| why.is_none()).map(|(it, _)| &*it.name));
        let unchecked = Check::of("a counter read", "s", Err("no event could be counted".into()));
        let Some(read_ns) = self.interval.health.cost.each_read_ns else { return unchecked };
        let detail = format!("one reading of {}, in the kernel", names.join(", "));
        Check { status: Status::Measured, measured: Some(seconds(read_ns)), detail, ..unchecked }
    }

    /// An event's count for a workload, and its coverage.
    fn count(&self, of: &Finished, event: &str, min_coverage: f64) -> Result<(f64, f64), String> {
        let schema = &self.interval.schema;
        if let Some(why) = why_uncountable(schema, self.abilities, event) {
            return Err(why);
        }
        let index = schema.events.iter().position(|known| known.name == event).unwrap_or_default();
        if !self.interval.health.counting[index] {
            return Err(
                "it opens but does not count: the PMU is taken, or a hypervisor filters it".into(),
            );
        }
        // With no row, nothing at all was charged to it.
        let Some(Row { usage, .. }) = self.row(of) else { return Ok((0.0, 1.0)) };
        match usage.event(index) {
            Some(totals) if usage.coverage(totals) >= min_coverage => {
                Ok((totals.count as f64, usage.coverage(totals)))
            }
            _ => Err("it had a counter for too little of the time".to_owned()),
        }
    }

    fn row(&self, of: &Finished) -> Option<&Row> {
        self.interval.rows.iter().find(|row| of.is(&row.workload))
    }
}

impl Finished {
    fn is(&self, workload: &Workload) -> bool {
        workload.path().is_some_and(|path| path.to_string() == self.path)
    }
}

pub fn why_uncountable(schema: &Schema, abilities: &Abilities, event: &str) -> Option<String> {
    let index = schema.events.iter().position(|known| known.name == event)?;
    abilities.uncountable[index].as_ref().map(ToString::to_string)
}

impl Agreement {
    fn of_count(measured: f64, coverage: f64, known: u64, against: &str) -> Self {
        let tolerance = if coverage > FULL_COVERAGE { COUNT_TOLERANCE } else { ESTIMATE_TOLERANCE };
        let allowed =
            [1.0 - tolerance, 1.0 + tolerance].map(|share| (share * known as f64).round());
        Self { measured, allowed, coverage: Some(coverage), against: against.to_owned() }
    }

    fn of_time(measured_ns: u64, known_ns: u64, tolerance: f64, against: &str) -> Self {
        let allowed = [1.0 - tolerance, 1.0 + tolerance].map(|share| share * seconds(known_ns));
        Self {
            measured: seconds(measured_ns),
            allowed,
            coverage: None,
            against: against.to_owned(),
        }
    }
}

impl Check {
    pub fn of(check: &'static str, unit: &'static str, comparison: Outcome) -> Self {
        match comparison {
            Ok(Agreement { measured, allowed: allowed @ [least, most], coverage, against }) => {
                let status =
                    if (least..=most).contains(&measured) { Status::Ok } else { Status::Wrong };
                Self {
                    check,
                    status,
                    unit,
                    measured: Some(measured),
                    allowed: Some(allowed),
                    coverage,
                    detail: against,
                }
            }
            Err(detail) => Self {
                check,
                status: Status::NotChecked,
                unit,
                measured: None,
                allowed: None,
                coverage: None,
                detail,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_collect::probe::KernelFeatures;
    use cgmeter_model::{Buckets, Culprit, EventCount, Field, Key, Span, Usage};

    use super::*;
    use crate::verify::cgroups::KernelAccount;
    use crate::verify::worker::OwnCount;

    const SECOND: u64 = 1_000_000_000;

    /// The checks that are wrong, once `spoil` has changed the rows of a faultless measurement.
    fn wrong(spoil: impl FnOnce(&mut [Row])) -> Vec<&'static str> {
        let works = [
            (Work::Loop { instructions: 4000 }, [6_000_000, 4000, 0, 0]),
            (Work::Loop { instructions: 2000 }, [3000, 2000, 0, 0]),
            (Work::Faults { pages: 500 }, [0, 0, 0, 503]),
            (Work::Loads { bytes: 1 << 17, loads: 1000 }, [0, 0, 4, 0]),
            (Work::Loads { bytes: 1 << 28, loads: 1000 }, [0, 0, 1100, 0]),
        ];
        let finished = |index: usize| Finished {
            path: format!("/{index}"),
            work: works[index].0,
            own: OwnCount { cycles: Some(works[index].1[0]), slowdown: None },
            kernel: KernelAccount { cpu_ns: SECOND, wait_ns: SECOND },
        };
        let row = |index: usize| {
            let mut usage = Usage::of(SECOND, SECOND);
            usage.events = works[index].1.map(|count| EventCount::new(count, SECOND)).into();
            Row::new(
                Workload::new(Key::Cgroup(format!("/{index}").as_str().into())).into(),
                Span::default(),
                usage,
            )
        };
        let mut interval: Interval =
            Interval { rows: (0..works.len()).map(row).collect(), ..Interval::default() };
        let workload = interval.rows[1].workload.clone();
        interval.rows[0].culprits.push(Culprit { workload, wait_ns: SECOND });
        interval.health.counting = vec![true; 4];
        spoil(&mut interval.rows);

        let trials = Trials {
            loops: Ok(Loops { long: finished(0), short: finished(1), steal_and_irq_ns: 0 }),
            faults: Ok(finished(2)),
            loads: Ok([finished(3), finished(4)]),
        };
        let selection = cgmeter_testing::select(&[crate::verify::EVENTS.into()]).unwrap();
        let abilities = Abilities {
            uncountable: vec![None; 4],
            guests_excluded: None,
            timed_reads: true,
            no_fork_hook: None,
            kernel: KernelFeatures { run_queues: true, ..KernelFeatures::default() },
        };
        interval.schema = selection.schema(Buckets::default()).into();
        let checks = Measured { abilities: &abilities, interval: &interval }.judge(&trials, None);
        let unchecked = usize::from(interval.rows[0].usage.event(0).is_none());
        assert_eq!(checks.iter().filter(|check| check.allowed.is_some()).count(), 10 - unchecked);
        checks
            .iter()
            .filter(|check| check.status == Status::Wrong)
            .map(|check| check.check)
            .collect()
    }

    #[test]
    fn each_wrong_figure_fails_its_own_check_and_no_other() {
        assert_eq!(wrong(|_| ()), [""; 0]);
        assert_eq!(wrong(|rows| rows[0].usage.events[0].count = 6_300_000), ["cycles"]);
        assert_eq!(wrong(|rows| rows[0].usage.events[0].counted_ns = 0), ["working events read"]);
        let lose = |rows: &mut [Row]| rows[2].workload = Workload::new(Key::Overflow).into();
        assert_eq!(wrong(lose), ["page-faults"]);
        assert_eq!(
            wrong(|rows| rows[1].usage.events[1].count = 1900),
            ["instructions, short loop"]
        );
        assert_eq!(wrong(|rows| rows[2].usage.events[3].count = 1000), ["page-faults"]);
        assert_eq!(wrong(|rows| rows[3].usage.events[2].count = 900), ["llc-misses, small set"]);
        assert_eq!(wrong(|rows| rows[4].usage.events[2].count = 30), ["llc-misses, large set"]);
        assert_eq!(wrong(|rows| rows[0].usage.set(Field::CpuNs, SECOND * 95 / 100)), ["CPU time"]);
        assert_eq!(wrong(|rows| rows[0].usage.set(Field::WaitNs, SECOND * 105 / 100)), ["wait"]);
        let blame_another =
            |rows: &mut [Row]| rows[0].culprits[0].workload = rows[2].workload.clone();
        assert_eq!(wrong(blame_another), ["blame"]);
    }
}
