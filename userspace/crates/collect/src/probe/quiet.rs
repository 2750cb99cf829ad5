//! Reports the CPU time of the slices in progress on CPUs that are never flushed. The kernel
//! charges such a slice in one piece when it ends, which could be far more than an interval holds.

use std::collections::HashMap;

use cgmeter_abi::{CgroupId, CpuState};
use cgmeter_model::{Field, Usage};

/// A shorter slice that is reported late is off by no more than a tick at 100 Hz.
const LONG_SLICE_NS: u64 = 10_000_000;

#[derive(Default)]
pub struct UnflushedTime {
    /// What has been reported for each cgroup, and the kernel has yet to charge.
    reported_ns: HashMap<CgroupId, u64>,
    /// The cgroup under which each running task was last reported.
    owners: HashMap<u64, CgroupId>,
}

/// Time on a quiet CPU that is in no row yet.
#[derive(Clone, Copy)]
pub struct Uncharged {
    pub owner: CgroupId,
    pub ns: u64,
    /// The address of the running task, if this is the time that goes on growing.
    pub task: Option<u64>,
}

/// The time on a CPU that is in no row yet. A task that came by the short path is left out until it
/// is moved, as the agent settles it.
pub fn uncharged(state: &CpuState, now_ns: u64) -> Vec<Uncharged> {
    let mut all = vec![Uncharged { owner: CgroupId::IDLE, ns: state.skipped_idle_ns, task: None }];
    if state.task == 0 {
        return all;
    }
    let mut add = |owner, ns, task| all.push(Uncharged { owner, ns, task });
    let running_ns = since_switch_ns(state, now_ns);
    let is_observed = state.is_observed != 0;
    if let Some(moved) = state.pending_move(state.task) {
        if is_observed {
            let before_ns = moved.first_runtime_ns.saturating_sub(state.run.runtime_ns);
            add(state.slice.owner, before_ns.min(running_ns), None);
        }
        add(moved.cgroup, now_ns.saturating_sub(moved.last_mono_ns), Some(state.task));
    } else if state.tgid == 0 {
        add(CgroupId::IDLE, running_ns, None);
    } else if is_observed {
        add(state.slice.owner, running_ns, Some(state.task));
    }
    all
}

/// Whether a CPU has switched between two readings of its state, and so ended a slice that was
/// already long at `now_ns`.
pub fn has_long_slice_ended(before: &CpuState, after: &CpuState, now_ns: u64) -> bool {
    before.switched_rq_ns != after.switched_rq_ns && since_switch_ns(before, now_ns) > LONG_SLICE_NS
}

fn since_switch_ns(state: &CpuState, now_ns: u64) -> u64 {
    now_ns.saturating_sub(state.skew.mono_ns(state.switched_rq_ns))
}

impl UnflushedTime {
    /// Takes what was reported early off the kernel's charges, and adds what has passed since.
    /// `uncharged` must have been read after the charges, so that no slice is in both.
    pub fn adjust(&mut self, deltas: &mut HashMap<CgroupId, Usage>, uncharged: &[Uncharged]) {
        for (id, delta) in deltas.iter_mut() {
            self.deduct(*id, delta);
        }
        let mut uncharged_ns = HashMap::<_, u64>::new();
        for part in uncharged {
            *uncharged_ns.entry(part.owner).or_default() += part.ns;
        }
        self.follow_moves(uncharged, &uncharged_ns);
        for (id, ns) in uncharged_ns {
            self.report(id, ns, deltas.entry(id).or_default());
        }
    }

    /// Adjusts a cgroup's last charges, and adds the time of its that is still uncharged. The kernel
    /// charges a slice that outlasts its row as unattributed, so what is left to deduct moves there.
    pub fn retire(&mut self, id: CgroupId, delta: &mut Usage, uncharged: &[Uncharged]) {
        self.deduct(id, delta);
        let own = uncharged.iter().filter(|part| part.owner == id);
        self.report(id, own.map(|part| part.ns).sum(), delta);
        let left_ns = self.reported_ns.remove(&id).unwrap_or(0);
        *self.reported_ns.entry(CgroupId::UNATTRIBUTED).or_default() += left_ns;
        for owner in self.owners.values_mut().filter(|owner| **owner == id) {
            *owner = CgroupId::UNATTRIBUTED;
        }
    }

    /// The kernel divides a moved task's time at its last tick, which can be before the last
    /// reading. What its former cgroup was given too much then follows the task.
    fn follow_moves(&mut self, uncharged: &[Uncharged], uncharged_ns: &HashMap<CgroupId, u64>) {
        let owners = uncharged.iter().filter_map(|part| Some((part.task?, part.owner))).collect();
        for (task, former) in std::mem::replace(&mut self.owners, owners) {
            if let Some(&owner) = self.owners.get(&task)
                && owner != former
                && let Some(reported_ns) = self.reported_ns.get_mut(&former)
            {
                let surplus_ns =
                    reported_ns.saturating_sub(*uncharged_ns.get(&former).unwrap_or(&0));
                *reported_ns -= surplus_ns;
                *self.reported_ns.entry(owner).or_default() += surplus_ns;
            }
        }
    }

    /// Adds the part of a cgroup's `uncharged_ns` that has not been reported.
    fn report(&mut self, id: CgroupId, uncharged_ns: u64, delta: &mut Usage) {
        let reported_ns = self.reported_ns.entry(id).or_default();
        if uncharged_ns > *reported_ns {
            delta.increase(Field::CpuNs, uncharged_ns - *reported_ns);
            *reported_ns = uncharged_ns;
        }
    }

    fn deduct(&mut self, id: CgroupId, delta: &mut Usage) {
        if let Some(reported_ns) = self.reported_ns.get_mut(&id) {
            let duplicate_ns = delta.cpu_ns().min(*reported_ns);
            *reported_ns -= duplicate_ns;
            delta.set(Field::CpuNs, delta.cpu_ns() - duplicate_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use cgmeter_abi::MovedRun;

    use super::*;

    #[test]
    fn a_long_slice_is_reported_as_it_passes_and_only_once() {
        let owner = CgroupId(2);
        let mut time = UnflushedTime::default();
        // The time of each reading, when the slice in progress began, and the kernel's charge.
        let readings = [(100, 50, 0), (200, 50, 0), (300, 280, 230), (400, 0, 70)];
        let reported = readings.map(|(now_ns, since_mono_ns, cpu_ns)| {
            let mut deltas = [(owner, Usage::of(cpu_ns, 0))].into();
            let running = Uncharged { owner, ns: now_ns - since_mono_ns, task: Some(7) };
            time.adjust(&mut deltas, (since_mono_ns != 0).then_some(running).as_slice());
            assert_eq!(deltas[&owner].charged_ns, cpu_ns);
            deltas[&owner].cpu_ns()
        });
        assert_eq!(reported, [50, 100, 100, 50]);
    }

    #[test]
    fn only_the_end_of_a_long_slice_calls_for_another_visit_to_the_rows() {
        let switched_at =
            |ms: u64| CpuState { switched_rq_ns: ms * 1_000_000, ..Zeroable::zeroed() };
        let has_ended = |before_ms, after_ms| {
            has_long_slice_ended(&switched_at(before_ms), &switched_at(after_ms), 1_000_000_000)
        };
        assert!(has_ended(800, 1001));
        assert!(!has_ended(800, 800));
        assert!(!has_ended(996, 1001));
        // A slice that began during the first visit belongs to the next interval.
        assert!(!has_ended(1001, 1002));
    }

    #[test]
    fn what_was_reported_early_follows_a_moved_task() {
        let [old, new] = [CgroupId(2), CgroupId(3)];
        let mut time = UnflushedTime::default();
        let mut read = |state: &CpuState, now_ns, charges: [u64; 2]| {
            let mut deltas =
                [(old, Usage::of(charges[0], 0)), (new, Usage::of(charges[1], 0))].into();
            time.adjust(&mut deltas, &uncharged(state, now_ns));
            [old, new].map(|id| deltas[&id].cpu_ns())
        };
        let mut state = CpuState { is_observed: 1, task: 7, tgid: 7, ..Zeroable::zeroed() };
        state.slice.owner = old;
        assert_eq!(read(&state, 100, [0, 0]), [100, 0]);
        // It is moved at 110, and its last tick was at 70.
        state.has_move = 1;
        state.moved = MovedRun {
            task: 7,
            first_runtime_ns: 70,
            last_runtime_ns: 70,
            last_mono_ns: 110,
            cgroup: new,
        };
        assert_eq!(read(&state, 200, [0, 0]), [0, 60]);
        // It leaves the CPU at 300. Another task of the old cgroup has run for 20 elsewhere.
        assert_eq!(read(&CpuState::zeroed(), 400, [70 + 20, 230]), [20, 140]);
    }
}
