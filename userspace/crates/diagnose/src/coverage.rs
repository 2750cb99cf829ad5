//! What was measured in the intervals that a conclusion rests on, and what was not.

use cgmeter_model::{Interval, LookGaps, V1Controllers, add_earlier_notes};

use super::has_overflow;

/// What a conclusion rests on, whichever workload it is about.
#[derive(Clone, Debug)]
pub struct Coverage {
    /// The intervals that were judged, or searched for the worst stretch.
    pub length_ns: u64,
    pub end_unix_ns: u64,
    pub is_searched: bool,
    /// Whether there were earlier intervals to compare with. A search leaves it unset.
    pub has_past: bool,
    /// In all of them.
    pub measures_stalls: bool,
    /// Whether pauses, deaths and refused forks were measured, in all of them.
    pub measures_states: bool,
    /// Whether sockets and pipes were sampled, in all of them.
    pub measures_replies: bool,
    /// Whether the kernel timed only softirqs, in any of them.
    pub misses_hard_interrupts: bool,
    /// Whether some workloads were summed as `overflow`, in any of them.
    pub has_overflow: bool,
    /// Whether the agent dropped anything that a verdict could rest on, in any of them.
    pub has_dropped: bool,
    /// How much of that time a closer look covered.
    pub looked_ns: u64,
    /// Whether the stacks of sleeping tasks were scanned outside a look, in any of them.
    pub has_scanned_stacks: bool,
    /// What any of those looks could not see.
    pub look_gaps: LookGaps,
    /// Why progress was not being sampled at the end, if it was not.
    pub no_progress: Option<String>,
    pub v1_controllers: V1Controllers,
    /// Whether the agent withheld the processes and the stacks.
    pub is_withheld: bool,
    /// What the agent said of any of the intervals.
    pub notes: Vec<String>,
}

impl Coverage {
    pub(super) fn extend(coverage: &mut Option<Self>, later: &Interval) {
        let mut extended = Self::of(later);
        if let Some(earlier) = coverage {
            extended.length_ns += earlier.length_ns;
            extended.measures_stalls &= earlier.measures_stalls;
            extended.measures_states &= earlier.measures_states;
            extended.measures_replies &= earlier.measures_replies;
            extended.misses_hard_interrupts |= earlier.misses_hard_interrupts;
            extended.has_scanned_stacks |= earlier.has_scanned_stacks;
            extended.has_overflow |= earlier.has_overflow;
            extended.has_dropped |= earlier.has_dropped;
            extended.looked_ns += earlier.looked_ns;
            extended.look_gaps = extended.look_gaps.union(earlier.look_gaps);
            extended.is_withheld |= earlier.is_withheld;
            add_earlier_notes(&mut extended.notes, &earlier.notes);
        }
        *coverage = Some(extended);
    }

    fn of(interval: &Interval) -> Self {
        let health = &interval.health;
        Self {
            length_ns: interval.span.ns(),
            end_unix_ns: interval.end_unix_ns(),
            is_searched: false,
            has_past: false,
            measures_stalls: health.measures_stalls,
            measures_states: health.measures_states,
            measures_replies: health.measures_replies,
            misses_hard_interrupts: health.misses_hard_interrupts,
            has_scanned_stacks: health.has_scanned_stacks,
            has_overflow: has_overflow(interval),
            has_dropped: health.has_dropped,
            looked_ns: health.looked_ns,
            look_gaps: health.look_gaps,
            no_progress: health.no_progress.clone(),
            v1_controllers: health.v1_controllers,
            is_withheld: health.is_withheld,
            notes: health.notes.clone(),
        }
    }
}
