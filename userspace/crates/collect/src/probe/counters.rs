//! One CPU's counter groups, and what has become of them.

use std::io;
use std::time::{Duration, Instant};

use cgmeter_events::Plan;

use super::packing::{Fit, Packing};
use super::perf::{PerfGroup, Times};

/// A group that was enabled this long and never ran can get no counter, and is not just
/// multiplexed.
const STARVED_NS: u64 = 100_000_000;

/// When to see whether the program that took our counters has left. The wait doubles each time that
/// it has not, since some never do: the NMI watchdog holds its counter for good.
const FIRST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct CpuCounters {
    pub groups: Vec<OpenGroup>,
    pub active: usize,
    pub crowding: Option<Crowding>,
    /// The program's count of incomplete readings, at the last check.
    incomplete_reads: u64,
}

pub struct OpenGroup {
    pub perf: PerfGroup,
    pub members: Vec<usize>,
    /// Whether other programs leave it no room, though it was packed as small as it can be.
    pub is_starved: bool,
    /// The group's times at the last check that found it to have run.
    times: Times,
}

/// Another user of the PMU has made the groups smaller than they could be.
pub struct Crowding {
    /// A group that will run once that user has gone.
    pub group: Vec<usize>,
    pub retry_at: Instant,
    wait: Duration,
}

impl CpuCounters {
    /// Opens the groups, stopped.
    pub fn open(plan: &Plan, cpu: u32, packing: Packing, pinned: bool) -> io::Result<Self> {
        let usable = packing.groups.into_iter().filter(|(_, fit)| *fit != Fit::Refused);
        let groups = usable.map(|(members, fit)| {
            let perf = PerfGroup::open(plan, &members, cpu, pinned)?;
            Ok(OpenGroup {
                perf,
                members,
                is_starved: fit == Fit::Crowded,
                times: Times::default(),
            })
        });
        let crowding = packing.crowded_out.map(|group| Crowding {
            group,
            retry_at: Instant::now() + FIRST_RETRY,
            wait: FIRST_RETRY,
        });
        Ok(Self { groups: groups.collect::<io::Result<_>>()?, crowding, ..Self::default() })
    }

    pub fn active(&self) -> Option<&PerfGroup> {
        self.groups.get(self.active).map(|group| &group.perf)
    }

    /// Whether [`fault`](Self::fault) is worth its two interrupts, given the program's count of
    /// incomplete readings.
    pub fn needs_check(&mut self, incomplete_reads: u64) -> bool {
        let before = std::mem::replace(&mut self.incomplete_reads, incomplete_reads);
        let has_more = before != incomplete_reads && !self.groups.is_empty();
        has_more || self.groups.iter().any(|group| group.is_starved)
    }

    /// Why the groups must be packed and opened anew, if they must.
    pub fn fault(&mut self) -> Option<&'static str> {
        for (index, group) in self.groups.iter_mut().enumerate() {
            let Some(now) = group.perf.times() else {
                if !group.is_starved {
                    return Some("a pinned group lost its place");
                }
                if index == self.active {
                    // This takes it out of its error state, if there is room by now.
                    let _ = group.perf.enable(true);
                }
                continue;
            };
            if index == self.active && group.perf.times()?.enabled_ns == now.enabled_ns {
                return Some("they froze when the CPU went offline");
            }
            let has_run = now.running_ns != group.times.running_ns;
            let waited_ns = now.enabled_ns.saturating_sub(group.times.enabled_ns);
            if has_run {
                group.times = now;
                let was_starved = std::mem::take(&mut group.is_starved);
                if was_starved && let Some(crowding) = &mut self.crowding {
                    crowding.retry_at = Instant::now();
                }
            } else if waited_ns > STARVED_NS && !group.is_starved {
                return Some("another program holds the counters that a group needs");
            }
        }
        None
    }
}

impl Crowding {
    pub fn back_off(&mut self) {
        self.wait = LONGEST_RETRY.min(2 * self.wait);
        self.retry_at = Instant::now() + self.wait;
    }
}
