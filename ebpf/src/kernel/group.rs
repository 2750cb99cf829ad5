//! The views of the groups that a task is in for single controllers.

use aya_ebpf::helpers::bpf_probe_read_kernel_str_bytes;
use cgmeter_abi::states::{GroupRef, StateOffsets};

use super::object::{OFFSETS, Object, offset, read};
use crate::config::{CONFIG, load};

pub(super) static STATES: &StateOffsets = &CONFIG.offsets.states;

const CSS_ONLINE: u32 = 1 << 1;
/// `CGROUP_FREEZING_SELF` and `CGROUP_FREEZING_PARENT`. They stay set once the group is frozen.
const CGROUP_FREEZING: u32 = (1 << 1) | (1 << 2);

/// A task's `cgroup_subsys_state` for one controller.
#[derive(Clone, Copy)]
pub struct Css(pub(super) Object);

impl Css {
    #[inline(always)]
    pub fn is_root(self) -> bool {
        self.0.follow(&STATES.css_parent).non_null().is_none()
    }

    #[inline(always)]
    pub fn reference(self) -> GroupRef {
        let node = self.0.follow(offset!(css_cgroup)).follow(offset!(cgroup_kn));
        GroupRef { address: self.0.address(), id: node.field(offset!(kernfs_node_id)) }
    }

    /// For a group of v1's `freezer`.
    #[inline(always)]
    pub fn is_freezing(self) -> bool {
        read::<u32>(self.0.address(), &STATES.freezer_state) & CGROUP_FREEZING != 0
    }

    /// For a group of `pids`.
    #[inline(always)]
    pub fn refusals(self) -> u64 {
        read(self.0.address(), &STATES.pids_refusals)
    }
}

/// A group that is known only by its address. It may have been freed, and then the answers are
/// meaningless but harmless. Each setting makes sense only for its own controller.
#[derive(Clone, Copy)]
pub struct GroupAt(pub u64);

impl GroupAt {
    #[inline(always)]
    pub fn reference(self) -> GroupRef {
        GroupRef { address: self.0, id: read(self.node(), &OFFSETS.kernfs_node_id) }
    }

    #[inline(always)]
    pub fn is_online(self) -> bool {
        read::<u32>(self.0, &STATES.css_flags) & CSS_ONLINE != 0
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0, &STATES.css_parent))
    }

    /// Copies the last component of the path, or zeros.
    #[inline(always)]
    pub fn read_name(self, buffer: &mut [u8]) {
        let name: u64 = read(self.node(), &OFFSETS.kernfs_node_name);
        // SAFETY: the helper survives any address and stays within `buffer`.
        let _ = unsafe { bpf_probe_read_kernel_str_bytes(name as *const u8, buffer) };
    }

    #[inline(always)]
    pub fn scaled_shares(self) -> u64 {
        read(self.0, &STATES.task_group_shares)
    }

    #[inline(always)]
    pub fn idle(self) -> u32 {
        read(self.0, &STATES.task_group_idle)
    }

    #[inline(always)]
    pub fn effective_cpus_address(self) -> u64 {
        if load(&STATES.is_mask_a_pointer) != 0 {
            read(self.0, &STATES.cpuset_effective_cpus)
        } else {
            self.0 + u64::from(load(&STATES.cpuset_effective_cpus))
        }
    }

    #[inline(always)]
    pub fn tasks(self) -> u64 {
        read(self.0, &STATES.pids_counter)
    }

    #[inline(always)]
    pub fn max_tasks(self) -> u64 {
        read(self.0, &STATES.pids_limit)
    }

    #[inline(always)]
    pub fn peak_tasks(self) -> u64 {
        if load(&STATES.pids_watermark) == 0 {
            u64::MAX
        } else {
            read(self.0, &STATES.pids_watermark)
        }
    }

    #[inline(always)]
    fn node(self) -> u64 {
        read(read(self.0, &OFFSETS.css_cgroup), &OFFSETS.cgroup_kn)
    }
}
