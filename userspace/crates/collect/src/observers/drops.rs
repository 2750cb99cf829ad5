//! Counts what had to be dropped or left unattributed because some map, ring or table was full.

use cgmeter_abi::Losses;

#[derive(Default)]
pub struct DropWatch {
    /// The kernel's counts since the start, when they could last be read.
    losses: Losses,
}

/// The counts that user space keeps, and the facts that decide which advice fits.
#[derive(Default)]
pub struct DropContext {
    pub overflow_charges: u64,
    pub lost_progress_samples: u64,
    /// Whether the kernel's map of cgroups has ever been full.
    pub has_map_filled: bool,
    /// Whether there is a cgroup whose children we may not list.
    pub has_denied_cgroup: bool,
    pub has_fork_hook: bool,
}

/// The drops for one reason, since the start.
pub struct Drops {
    /// The value of the attribute on `cgmeter.agent.drops`.
    pub reason: &'static str,
    pub count: u64,
    warning: Option<&'static str>,
}

impl Drops {
    /// What to tell the user, if there were any such drops and they matter.
    pub fn note(&self) -> Option<&'static str> {
        if self.count == 0 { None } else { self.warning }
    }
}

impl DropWatch {
    /// Takes in the kernel's counts. Returns whether more notices of cgroup changes have been lost.
    pub fn update(&mut self, losses: Losses) -> bool {
        let has_lost_notices = losses.notices != self.losses.notices;
        self.losses = losses;
        has_lost_notices
    }

    pub fn list(&self, context: &DropContext) -> [Drops; 9] {
        let rowless_warning = if context.has_map_filled {
            Some(
                "some cgroups have no room in the kernel's map, and are reported as \
                 `unattributed`; raise --max-cgroups",
            )
        } else if context.has_denied_cgroup {
            // The note about that cgroup says why.
            None
        } else {
            Some(
                "some work was done in cgroups that had no row in the kernel's map yet, or any \
                 more, and is reported as `unattributed`",
            )
        };
        let untracked_warning = if context.has_fork_hook {
            Some(
                "the waits and switches of some tasks are missing: memory was short, or they \
                 are older than cgmeter and outside its PID namespace (run it in the host's)",
            )
        } else {
            // The note about the missing hook says why.
            None
        };
        [
            Drops {
                reason: "max_workloads",
                count: context.overflow_charges,
                warning: Some(
                    "some workloads are reported together as `overflow`; raise --max-workloads",
                ),
            },
            Drops {
                reason: "map_full",
                count: self.losses.rowless_charges,
                warning: rowless_warning,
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
                warning: untracked_warning,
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
    fn the_advice_for_cgroups_without_rows_follows_the_cause() {
        let mut watch = DropWatch::default();
        watch.update(Losses { rowless_charges: 1, ..Losses::default() });
        let note = |has_map_filled, has_denied_cgroup| {
            let context =
                DropContext { has_map_filled, has_denied_cgroup, ..DropContext::default() };
            watch.list(&context).iter().find_map(Drops::note)
        };
        assert!(note(true, true).unwrap().contains("--max-cgroups"));
        assert!(note(false, false).unwrap().contains("had no row"));
        assert_eq!(note(false, true), None);
    }
}
