//! The state that the programs keep for each CPU. This module only finds it; the two paths through
//! a switch keep it up to date.

use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::{CgroupId, CpuState};

use crate::kernel::Task;

/// Indexed by CPU. It is not a per-CPU map, so that the agent can clear the entry
/// of one offline CPU without touching the others.
#[map]
static CPUS: Array<CpuState> = Array::with_max_entries(1, 0);

/// The cgroup whose task is on a CPU now. For another CPU the answer may be out of date at once.
#[inline(always)]
pub fn holder_of(number: u32) -> CgroupId {
    match state_of(number) {
        Some(state) if state.is_observed != 0 => state.slice.owner,
        Some(state) if state.task != 0 && state.tgid == 0 => CgroupId::IDLE,
        Some(state) if state.task != 0 => Task::owner_at(state.task),
        _ => CgroupId::UNATTRIBUTED,
    }
}

/// Any CPU's state, to read. Another CPU may change its own at any moment.
#[inline(always)]
pub fn state_of(number: u32) -> Option<&'static CpuState> {
    CPUS.get(number)
}

/// The CPU that the program is running on, with the right to write its state.
pub struct ThisCpu<'a> {
    pub state: &'a mut CpuState,
    pub number: u32,
}

impl ThisCpu<'_> {
    /// The CPU that is running `task`.
    #[inline(always)]
    pub fn running(task: Task) -> Option<Self> {
        Self::numbered(match task.cfs_rq() {
            Some(cfs_rq) => cfs_rq.rq().cpu(),
            // SAFETY: the helper has no preconditions.
            None => unsafe { bpf_get_smp_processor_id() },
        })
    }

    /// The CPU with this number, which must be the one that the program is running on.
    #[inline(always)]
    pub fn numbered(number: u32) -> Option<Self> {
        // SAFETY: only this CPU writes the entry, and its callers cannot interleave.
        let state = unsafe { &mut *CPUS.get_ptr_mut(number)? };
        Some(Self { state, number })
    }

    /// A copy to pass to a function that is not inlined, so that the original can stay in
    /// registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> ThisCpu<'_> {
        ThisCpu { state: self.state, number: self.number }
    }
}
