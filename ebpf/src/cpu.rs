//! The state that the programs keep for each CPU. This module only finds it; the two paths through
//! a switch keep it up to date.

use core::mem::offset_of;

use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::{CgroupId, CpuState, MovedRun};

use crate::kernel::{Task, TaskAt};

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
        Some(state) if state.task != 0 => TaskAt(state.task).owner(),
        _ => CgroupId::UNATTRIBUTED,
    }
}

/// Any CPU's state, to read. Another CPU may change its own at any moment.
#[inline(always)]
pub fn state_of(number: u32) -> Option<&'static CpuState> {
    CPUS.get(number)
}

/// The moves of a running task that its CPU has yet to charge.
#[inline(always)]
pub fn pending_move_of(task: Task) -> Option<&'static MovedRun> {
    state_of(task.cfs_rq()?.rq().cpu())?.pending_move(task.address())
}

/// Any CPU's state, to note in it that its task has been moved.
#[inline(always)]
pub fn state_for_move(number: u32) -> Option<&'static mut CpuState> {
    // SAFETY: a map value outlives the program's run, and it is plain integers. The caller holds
    // `cgroup_mutex`, so there is only one such writer.
    CPUS.get_ptr_mut(number).map(|state| unsafe { &mut *state })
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
        // SAFETY: only this CPU writes the entry, but for a move, and its callers cannot interleave.
        let state = unsafe { &mut *CPUS.get_ptr_mut(number)? };
        Some(Self { state, number })
    }

    /// Whether the running task has not been moved, and `is_observed` is as given.
    #[inline(always)]
    pub fn is_unmoved_and(&self, is_observed: bool) -> bool {
        const { assert!(offset_of!(CpuState, is_observed) == 0 && offset_of!(CpuState, has_move) == 4) };
        // SAFETY: the two fields make up the state's first word.
        let both = unsafe { core::ptr::from_ref(&*self.state).cast::<u64>().read() };
        both == u64::from(is_observed) << if cfg!(target_endian = "big") { u32::BITS } else { 0 }
    }

    /// A copy to pass to a function that is not inlined, so that the original can stay in
    /// registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> ThisCpu<'_> {
        ThisCpu { state: self.state, number: self.number }
    }
}
