//! The views of a `css_set` and a `cgroup`.

use aya_ebpf::helpers::bpf_probe_read_kernel_str_bytes;
use aya_ebpf::programs::BtfTracePointContext;
use cgmeter_abi::CgroupId;

use super::object::{Object, offset};
use crate::config::{CONFIG, load};

/// A `css_set`. Tasks that have all their cgroups in common share one.
#[derive(Clone, Copy)]
pub struct CssSet(pub(super) Object);

impl CssSet {
    /// The address is good only for telling sets apart.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.address()
    }

    /// The set's cgroup in the hierarchy that the agent follows.
    #[inline(always)]
    pub fn owner(self) -> CgroupId {
        let ours = self.0.follow(offset!(css_set_ours));
        let is_v1 = load(&CONFIG.hierarchy_id) != 0;
        KernelCgroup(if is_v1 { ours.follow(offset!(css_cgroup)) } else { ours }).id()
    }
}

/// A `cgroup`.
#[derive(Clone, Copy)]
pub struct KernelCgroup(Object);

impl KernelCgroup {
    /// The tracepoint's cgroup, if it is in our hierarchy. The tracepoints fire for
    /// every hierarchy, and each numbers its cgroups from 1.
    #[inline(always)]
    pub fn followed_arg(ctx: &BtfTracePointContext, index: usize) -> Option<Self> {
        Self::followed(Object(ctx.arg(index)))
    }

    /// The cgroup, if it is in the hierarchy that the agent follows.
    #[inline(always)]
    pub fn followed(cgroup: Object) -> Option<Self> {
        let hierarchy: u32 =
            cgroup.follow(offset!(cgroup_root)).field(offset!(cgroup_root_hierarchy_id));
        (hierarchy == load(&CONFIG.hierarchy_id)).then_some(Self(cgroup))
    }

    #[inline(always)]
    pub fn id(self) -> CgroupId {
        self.0.follow(offset!(cgroup_kn)).field(offset!(kernfs_node_id))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(self.0.follow(offset!(cgroup_parent_css)).follow(offset!(css_cgroup)))
    }

    /// Copies the last component of the path, and returns its length.
    #[inline(always)]
    pub fn read_name(self, buffer: &mut [u8]) -> Option<usize> {
        let name = self.0.follow(offset!(cgroup_kn)).follow(offset!(kernfs_node_name));
        // SAFETY: the helper survives any address and stays within `buffer`.
        Some(unsafe { bpf_probe_read_kernel_str_bytes(name.0, buffer) }.ok()?.len())
    }
}
