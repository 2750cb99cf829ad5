//! Counts what had to be dropped or left unattributed because some map, ring or table was full.

use cgmeter_abi::Losses;

const REASONS: usize = 10;
const OVERFLOW: &str = "max_workloads";

#[derive(Default)]
pub struct DropWatch {
    /// The kernel's counts since the start, when they could last be read.
    losses: Losses,
    /// How many of the charges to cgroups with no row were for lack of room or of permission, and
    /// how many were not.
    map_full: u64,
    no_row: u64,
    /// The count of each reason at the end of the last interval.
    listed: [u64; REASONS],
}

/// The counts that user space keeps, and the facts that decide which advice fits.
#[derive(Default)]
pub struct DropContext {
    pub overflow_charges: u64,
    pub lost_progress_samples: u64,
    /// Whether the kernel's map of cgroups was full in this interval.
    pub was_map_full: bool,
    /// Whether there is a cgroup whose children we may not list.
    pub has_denied_cgroup: bool,
    pub is_in_pid_namespace: bool,
}

/// The drops for one reason, since the start.
pub struct Drops {
    /// The value of the attribute on `cgmeter.agent.drops`.
    pub reason: &'static str,
    pub count: u64,
    warning: Option<&'static str>,
}

impl Drops {
    /// What to tell the user, if there were such drops in this interval and they matter.
    pub fn note(&self) -> Option<&'static str> {
        self.warning
    }

    /// Whether some of what happened in this interval is in no workload's figures. Those that are summed
    /// as `overflow` are in that row.
    pub fn can_hide_a_cause(&self) -> bool {
        self.warning.is_some() && self.reason != OVERFLOW
    }
}

impl DropWatch {
    /// Takes in the kernel's counts. Returns whether more notices of cgroup changes have been lost.
    pub fn update(&mut self, losses: Losses) -> bool {
        let has_lost_notices = losses.notices != self.losses.notices;
        self.losses = losses;
        has_lost_notices
    }

    /// Ends an interval.
    pub fn list(&mut self, context: &DropContext) -> [Drops; REASONS] {
        let rowless_charges = self.losses.rowless_charges - self.map_full - self.no_row;
        if context.was_map_full || context.has_denied_cgroup {
            self.map_full += rowless_charges;
        } else {
            self.no_row += rowless_charges;
        }
        let mut all = self.since_the_start(context);
        for (drops, listed) in all.iter_mut().zip(&mut self.listed) {
            if std::mem::replace(listed, drops.count) == drops.count {
                drops.warning = None;
            }
        }
        all
    }

    fn since_the_start(&self, context: &DropContext) -> [Drops; REASONS] {
        // Otherwise there is a cgroup that we may not list, and the note about that says why.
        let map_full_warning = context.was_map_full.then_some(
            "some cgroups have no room in the kernel's map, and are reported as `unattributed`; \
             raise --max-cgroups",
        );
        let untracked_warning = if context.is_in_pid_namespace {
            "the waits and switches of some tasks are missing, as they are older than cgmeter and \
             outside its PID namespace; run it in the host's"
        } else {
            "the waits and switches of some tasks are missing, as the kernel could not allocate \
             their BPF storage"
        };
        [
            Drops {
                reason: OVERFLOW,
                count: context.overflow_charges,
                warning: Some(
                    "some workloads are reported together as `overflow`; raise --max-workloads",
                ),
            },
            Drops { reason: "map_full", count: self.map_full, warning: map_full_warning },
            Drops {
                reason: "no_row",
                count: self.no_row,
                warning: Some(
                    "some work was done in cgroups that had no row in the kernel's map yet, or any \
                     more, and is reported as `unattributed`",
                ),
            },
            Drops {
                reason: "ring_full",
                count: self.losses.notices,
                warning: Some(
                    "cgroups changed faster than cgmeter could follow; any that came and went \
                     meanwhile are reported as `unattributed`",
                ),
            },
            Drops {
                reason: "untracked_task",
                count: self.losses.untracked_switches,
                warning: Some(untracked_warning),
            },
            Drops {
                reason: "blame_full",
                count: self.losses.pairs,
                warning: Some(
                    "too many different cgroups wait for each other to keep every sample; the \
                     blame for some waits is `unknown`",
                ),
            },
            Drops {
                reason: "stalls_full",
                count: self.losses.stalls,
                warning: Some(
                    "some stalls of cgroups that had no row in the kernel's map are missing",
                ),
            },
            Drops {
                reason: "details_full",
                count: self.losses.details,
                warning: Some(
                    "too much happened at once to keep it all; some exited processes, or some of \
                     what a closer look saw, are missing",
                ),
            },
            Drops { reason: "progress_full", count: context.lost_progress_samples, warning: None },
            Drops { reason: "last_switch", count: self.losses.last_switches, warning: None },
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_newly_lost_notices_call_for_a_rescan() {
        let mut watch = DropWatch::default();
        let lost = [0, 2, 2, 3]
            .map(|notices| watch.update(Losses { notices, pairs: 9, ..Losses::default() }));
        assert_eq!(lost, [false, true, false, true]);
    }

    #[test]
    fn only_an_interval_with_drops_has_their_note() {
        let mut watch = DropWatch::default();
        let has_note = [0, 2, 2, 3].map(|stalls| {
            watch.update(Losses { stalls, ..Losses::default() });
            watch.list(&DropContext::default()).iter().any(|drops| drops.note().is_some())
        });
        assert_eq!(has_note, [false, true, false, true]);
    }

    #[test]
    fn the_reason_and_the_advice_for_cgroups_without_rows_follow_the_intervals_cause() {
        let mut watch = DropWatch::default();
        let mut interval = |rowless_charges, was_map_full, has_denied_cgroup| {
            watch.update(Losses { rowless_charges, ..Losses::default() });
            let all = watch.list(&DropContext {
                was_map_full,
                has_denied_cgroup,
                ..DropContext::default()
            });
            let count = |reason| all.iter().find(|drops| drops.reason == reason).unwrap().count;
            (count("map_full"), count("no_row"), all.iter().find_map(Drops::note))
        };
        assert!(
            matches!(interval(5, true, true), (5, 0, Some(note)) if note.contains("--max-cgroups"))
        );
        assert!(
            matches!(interval(6, false, false), (5, 1, Some(note)) if note.contains("had no row"))
        );
        assert_eq!(interval(8, false, true), (7, 1, None));
    }

    #[test]
    fn the_pid_namespace_is_named_only_if_we_are_in_one() {
        for is_in_pid_namespace in [false, true] {
            let mut watch = DropWatch::default();
            watch.update(Losses { untracked_switches: 1, ..Losses::default() });
            let all = watch.list(&DropContext { is_in_pid_namespace, ..DropContext::default() });
            let note = all.iter().find_map(Drops::note).unwrap();
            assert_eq!(note.contains("PID namespace"), is_in_pid_namespace);
            assert_eq!(note.contains("allocate"), !is_in_pid_namespace);
        }
    }
}
