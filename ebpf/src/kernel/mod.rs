//! Typed views of the kernel's structures. No other module knows their layout.
//!
//! Rust emits no CO-RE relocations, so the agent finds each offset in the running
//! kernel's BTF and writes it into the instructions. The verifier checks them against
//! the same BTF, and allows direct loads. A load through a null or stale pointer gives zero.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_seq_write};
use aya_ebpf::helpers::{bpf_probe_read_kernel, bpf_probe_read_kernel_str_bytes};
use aya_ebpf::programs::BtfTracePointContext;
use cgmeter_abi::{CgroupId, Offsets, PLACEHOLDER};

pub use self::task::Task;
use crate::config::{CONFIG, load};

static AT: &Offsets = &CONFIG.offsets;

/// A field's offset, as a placeholder for the agent to fill in.
macro_rules! at {
    ($field:ident) => {
        PLACEHOLDER + core::mem::offset_of!(Offsets, $field)
    };
}

mod task;

/// How far into its structure a field lies.
pub trait Offset {
    fn bytes(self) -> usize;
}

/// From [`at`]. It costs no instruction.
impl Offset for usize {
    #[inline(always)]
    fn bytes(self) -> usize {
        self
    }
}

/// From a read-only global, which will do off the hot path.
impl Offset for &'static u32 {
    #[inline(always)]
    fn bytes(self) -> usize {
        load(self) as usize
    }
}

/// By the monotonic clock.
#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// For what is no single field, or is where the verifier cannot follow. A bad address gives zeros.
#[inline(always)]
fn copy<T: Default>(address: u64, offset: u64) -> T {
    // SAFETY: the helper survives any address.
    unsafe { bpf_probe_read_kernel(address.wrapping_add(offset) as *const T) }.unwrap_or_default()
}

/// A pointer whose kernel type the verifier knows.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Object(pub *const u8);

impl Object {
    #[inline(always)]
    pub fn field<T: Copy>(self, offset: impl Offset) -> T {
        // SAFETY: the verifier rejects the program unless a field of this size lies
        // here, and the kernel handles a fault. Volatile keeps the loads in order.
        unsafe { self.0.add(offset.bytes()).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn follow(self, offset: impl Offset) -> Self {
        self.field(offset)
    }

    #[inline(always)]
    fn address(self) -> u64 {
        self.0 as u64
    }

    #[inline(always)]
    pub fn non_null(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }
}

/// A `css_set`, which the tasks that have all their cgroups in common share.
#[derive(Clone, Copy)]
pub struct CssSet(Object);

impl CssSet {
    /// Good only for telling sets apart.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.address()
    }

    #[inline(always)]
    pub fn owner(self) -> CgroupId {
        let ours = self.0.follow(at!(css_set_ours));
        let is_v1 = load(&CONFIG.hierarchy_id) != 0;
        KernelCgroup(if is_v1 { ours.follow(at!(css_cgroup)) } else { ours }).id()
    }
}

/// A `cfs_rq`: where the tasks of one group wait for one CPU.
#[derive(Clone, Copy)]
pub struct Queue(Object);

impl Queue {
    /// Good only for telling queues apart.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.address()
    }

    #[inline(always)]
    pub fn rq(self) -> Rq {
        Rq(self.0.follow(at!(cfs_rq_rq)))
    }

    /// The time spent under the group's quota or an ancestor's. It grows as each
    /// throttling ends.
    #[inline(always)]
    pub fn throttled_ns(self) -> u64 {
        if has_quotas() { self.0.field(at!(cfs_rq_throttled_time)) } else { 0 }
    }

    /// The same for a queue that was once at `address`, or `u64::MAX` while it is throttled.
    /// If it has been freed since, which takes the task's moving to another cgroup, the answer is
    /// meaningless but harmless.
    #[inline(always)]
    pub fn throttled_ns_at(address: u64) -> u64 {
        if !has_quotas() {
            return 0;
        }
        let at = |offset| address.wrapping_add(load::<u32>(offset).into());
        let (count, time) = (at(&AT.cfs_rq_throttle_count), at(&AT.cfs_rq_throttled_time));
        // SAFETY: the helper survives any address.
        match unsafe { bpf_probe_read_kernel(count as *const u32) } {
            Ok(1..) => u64::MAX,
            // SAFETY: as above.
            _ => unsafe { bpf_probe_read_kernel(time as *const u64) }.unwrap_or(0),
        }
    }

    #[inline(always)]
    pub fn is_throttled(self) -> bool {
        has_quotas() && self.0.field::<u32>(at!(cfs_rq_throttle_count)) != 0
    }
}

/// An `rq`: one CPU's run queue.
#[derive(Clone, Copy)]
pub struct Rq(Object);

impl Rq {
    #[inline(always)]
    pub fn cpu(self) -> u32 {
        self.0.field(at!(rq_cpu))
    }

    /// It is fresh only under the queue's lock.
    #[inline(always)]
    pub fn clock_ns(self) -> u64 {
        self.0.field(at!(rq_clock))
    }
}

#[inline(always)]
fn has_quotas() -> bool {
    load(&AT.cfs_rq_throttled_time) != 0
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

    #[inline(always)]
    pub fn followed(cgroup: Object) -> Option<Self> {
        let hierarchy: u32 = cgroup.follow(at!(cgroup_root)).field(at!(cgroup_root_hierarchy_id));
        (hierarchy == load(&CONFIG.hierarchy_id)).then_some(Self(cgroup))
    }

    #[inline(always)]
    pub fn id(self) -> CgroupId {
        self.0.follow(at!(cgroup_kn)).field(at!(kernfs_node_id))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(self.0.follow(at!(cgroup_parent_css)).follow(at!(css_cgroup)))
    }

    /// Copies the last component of the path, and returns its length.
    #[inline(always)]
    pub fn read_name(self, buffer: &mut [u8]) -> Option<usize> {
        let name = self.0.follow(at!(cgroup_kn)).follow(at!(kernfs_node_name));
        // SAFETY: the helper survives any address and stays within `buffer`.
        Some(unsafe { bpf_probe_read_kernel_str_bytes(name.0, buffer) }.ok()?.len())
    }
}

/// A `bpf_iter__task`, the context of a task iterator.
#[repr(C)]
pub struct TaskIter {
    meta: *const IterMeta,
    task: Object,
}

/// A `bpf_iter_meta`.
#[repr(C)]
struct IterMeta {
    seq: *mut c_void,
    session_id: u64,
    seq_num: u64,
}

impl TaskIter {
    /// `None` in the call that follows the last task.
    #[inline(always)]
    pub fn task(&self) -> Option<Task> {
        (!self.task.0.is_null()).then_some(Task(self.task))
    }

    #[inline(always)]
    pub fn is_at_start(&self) -> bool {
        // SAFETY: `meta` is never null.
        unsafe { (*self.meta).seq_num == 0 }
    }

    /// Returns whether there was room.
    #[inline(always)]
    pub fn print<T>(&self, record: &T) -> bool {
        let bytes = core::ptr::from_ref(record).cast();
        // SAFETY: `meta` is never null, and `bytes` is as long as we say. If the
        // output is full, the kernel calls the program again for the same task.
        unsafe { bpf_seq_write((*self.meta).seq.cast(), bytes, size_of::<T>() as u32) == 0 }
    }
}
