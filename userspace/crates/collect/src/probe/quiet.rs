//! Reports the CPU time of the slices in progress on CPUs that are never flushed. The kernel
//! charges such a slice in one piece when it ends, which could be far more than an interval holds.

use std::collections::HashMap;

use cgmeter_abi::{CgroupId, CpuState};
use cgmeter_model::{Field, Usage};

#[derive(Default)]
pub struct UnflushedTime {
    /// What has been reported for each cgroup, and the kernel has yet to charge.
    reported_ns: HashMap<CgroupId, u64>,
}

/// The time on a CPU that is in no row yet. A task that came by the short path is left out, as the
/// agent settles it.
pub fn uncharged_ns(
    state: &CpuState,
    now_ns: u64,
) -> impl Iterator<Item = (CgroupId, u64)> + use<> {
    let came_by_short_path = state.is_observed == 0 && state.tgid != 0;
    let owner = if state.task == 0 || came_by_short_path {
        None
    } else if state.tgid == 0 {
        Some(CgroupId::IDLE)
    } else {
        Some(state.slice.owner)
    };
    let running_ns = now_ns.saturating_sub(state.skew.mono_ns(state.switched_rq_ns));
    let running = owner.map(|owner| (owner, running_ns));
    running.into_iter().chain([(CgroupId::IDLE, state.skipped_idle_ns)])
}

impl UnflushedTime {
    /// Takes what was reported early off the kernel's charges, and adds what has passed since.
    /// `running` must have been read after the charges, so that no slice is in both.
    pub fn adjust(
        &mut self,
        deltas: &mut HashMap<CgroupId, Usage>,
        running: impl Iterator<Item = (CgroupId, u64)>,
    ) {
        for (id, delta) in deltas.iter_mut() {
            self.deduct(*id, delta);
        }
        let mut running_ns = HashMap::<_, u64>::new();
        for (owner, ns) in running {
            *running_ns.entry(owner).or_default() += ns;
        }
        for (id, running_ns) in running_ns {
            let reported_ns = self.reported_ns.entry(id).or_default();
            let new_ns = running_ns.saturating_sub(*reported_ns);
            *reported_ns += new_ns;
            deltas.entry(id).or_default().increase(Field::CpuNs, new_ns);
        }
    }

    /// Adjusts a cgroup's last charges. The kernel charges a slice that outlasts its row as
    /// unattributed, so what is left to deduct moves there.
    pub fn retire(&mut self, id: CgroupId, delta: &mut Usage) {
        self.deduct(id, delta);
        let left_ns = self.reported_ns.remove(&id).unwrap_or(0);
        *self.reported_ns.entry(CgroupId::UNATTRIBUTED).or_default() += left_ns;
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
    use super::*;

    #[test]
    fn a_long_slice_is_reported_as_it_passes_and_only_once() {
        let owner = CgroupId(2);
        let mut time = UnflushedTime::default();
        // The time of each reading, when the slice in progress began, and the kernel's charge.
        let readings = [(100, 50, 0), (200, 50, 0), (300, 280, 230), (400, 0, 70)];
        let reported = readings.map(|(now_ns, since_mono_ns, cpu_ns)| {
            let mut deltas = [(owner, Usage::of(cpu_ns, 0))].into();
            let running = (since_mono_ns != 0).then(|| (owner, now_ns - since_mono_ns));
            time.adjust(&mut deltas, running.into_iter());
            assert_eq!(deltas[&owner].charged_ns, cpu_ns);
            deltas[&owner].cpu_ns()
        });
        assert_eq!(reported, [50, 100, 100, 50]);
    }
}
