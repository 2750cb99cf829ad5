//! The view of a `task_struct`.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{
    bpf_get_current_task_btf, bpf_get_task_stack, bpf_task_pt_regs,
};
use aya_ebpf::programs::BtfTracePointContext;
use cgmeter_abi::CgroupId;

use super::cgroup::CssSet;
use super::object::{OFFSETS, Object, copy, offset, read};
use super::run_queue::CfsRq;
use crate::arithmetic::gap;
use crate::config::{CONFIG, load};

// These are macros, so BTF does not have them. None has changed since Linux 4.14.
const TASK_RUNNING: u32 = 0;
const TASK_UNINTERRUPTIBLE: u32 = 0x2;
const TASK_DEAD: u32 = 0x80;
const TASK_NOLOAD: u32 = 0x400;
const SCHED_FIFO: u32 = 1;
const SCHED_RR: u32 = 2;
const SCHED_DEADLINE: u32 = 6;
const PF_EXITING: u32 = 0x4;
const PF_KTHREAD: u32 = 0x20_0000;
/// Marks a frozen task before Linux 6.1, which has a state for that instead. Since then only a
/// kernel thread can have this bit.
const PF_FROZEN: u32 = 0x1_0000;
const SIGNAL_GROUP_EXIT: u32 = 0x4;
const SIGKILL: u32 = 9;

#[derive(Clone, Copy)]
pub struct Task(pub Object);

impl Task {
    #[inline(always)]
    pub fn arg(ctx: &BtfTracePointContext, index: usize) -> Self {
        Self(Object(ctx.arg(index)))
    }

    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(Object(unsafe { bpf_get_current_task_btf() }.cast()))
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut c_void {
        self.0.0.cast_mut().cast()
    }

    #[inline(always)]
    pub fn pid(self) -> u32 {
        self.0.field(offset!(task_pid))
    }

    #[inline(always)]
    pub fn tgid(self) -> u32 {
        self.0.field(offset!(task_tgid))
    }

    #[inline(always)]
    pub fn start_mono_ns(self) -> u64 {
        self.0.field(offset!(task_start_time))
    }

    /// Whether any BPF map keeps storage for it.
    #[inline(always)]
    pub fn has_storage(self) -> bool {
        self.0.follow(offset!(task_bpf_storage)).non_null().is_some()
    }

    /// Whether it is asleep and still on its run queue, as it can be from Linux 6.12.
    #[inline(always)]
    pub fn is_dequeue_delayed(self) -> bool {
        self.0.field::<u8>(offset!(task_sched_delayed)) != 0
    }

    /// Whether it has exited, which is the case at its last switch.
    #[inline(always)]
    pub fn is_dead(self) -> bool {
        self.state() == TASK_DEAD
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        self.0.field::<u32>(offset!(task_flags)) & PF_EXITING != 0
    }

    #[inline(always)]
    pub fn is_only_thread(self) -> bool {
        self.0.follow(offset!(task_signal)).field::<u32>(offset!(signal_nr_threads)) == 1
    }

    #[inline(always)]
    pub fn is_dead_or_uninterruptible(self) -> bool {
        self.state() & (TASK_DEAD | TASK_UNINTERRUPTIBLE) != 0
    }

    /// Whether it is a user-space task, in the kind of sleep that counts towards the load average.
    #[inline(always)]
    pub fn is_stalled(self) -> bool {
        self.state() & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD) == TASK_UNINTERRUPTIBLE
            && self.0.field::<u32>(offset!(task_flags)) & (PF_KTHREAD | PF_FROZEN) == 0
    }

    /// Whether it is a kernel thread, as the idle task is too.
    #[inline(always)]
    pub fn is_kernel_thread(self) -> bool {
        self.0.field::<u32>(offset!(task_flags)) & PF_KTHREAD != 0
    }

    /// Whether its policy is a real-time one. A priority that it has inherited for a moment does
    /// not count.
    #[inline(always)]
    pub fn is_real_time(self) -> bool {
        matches!(self.0.field(offset!(task_policy)), SCHED_FIFO | SCHED_RR | SCHED_DEADLINE)
    }

    #[inline(always)]
    pub fn is_in_iowait(self) -> bool {
        self.0.field::<u32>(offset!(task_in_iowait)) & load(&CONFIG.in_iowait_mask) != 0
    }

    #[inline(always)]
    pub fn is_in_memstall(self) -> bool {
        self.0.field::<u32>(offset!(task_in_memstall)) & load(&CONFIG.in_memstall_mask) != 0
    }

    /// Whether the OOM killer ended its process. `oom_mm` alone does not tell, as it is also set
    /// for a process that was exiting anyway, which has another exit code.
    #[inline(always)]
    pub fn is_oom_victim(self) -> bool {
        let signal = self.0.follow(offset!(task_signal));
        signal.follow(offset!(signal_oom_mm)).non_null().is_some()
            && signal.field::<u32>(offset!(signal_group_exit_code)) == SIGKILL
    }

    #[inline(always)]
    pub fn is_process_exiting(self) -> bool {
        self.0.follow(offset!(task_signal)).field::<u32>(offset!(signal_flags)) & SIGNAL_GROUP_EXIT
            != 0
    }

    /// Its memory cgroup's hard limit and peak usage, in pages.
    #[inline(always)]
    pub fn memory_limit_and_peak(self) -> [u64; 2] {
        if load(&OFFSETS.memcg_max) == 0 {
            return [0; 2];
        }
        let memcg = read(self.css_set().address(), &OFFSETS.css_set_memory);
        [read(memcg, &OFFSETS.memcg_max), read(memcg, &OFFSETS.memcg_watermark)]
    }

    /// Its own `comm`.
    #[inline(always)]
    pub fn name(self) -> [u64; 2] {
        copy(self.address(), load(&OFFSETS.task_comm).into())
    }

    /// Where its registers were saved as it last entered the kernel.
    #[inline(always)]
    pub fn user_registers_address(self) -> u64 {
        // SAFETY: the helper only adds an offset to the address of the task's stack.
        let registers = unsafe { bpf_task_pt_regs(self.as_ptr().cast()) } as u64;
        // The verifier allows no arithmetic with an unknown offset on the pointer itself.
        copy(&raw const registers as u64, 0)
    }

    /// The `comm` of its process's first thread.
    #[inline(always)]
    pub fn process_name(self) -> [u64; 2] {
        copy(self.0.follow(offset!(task_group_leader)).address(), load(&OFFSETS.task_comm).into())
    }

    /// How many CPUs it may run on.
    #[inline(always)]
    pub fn allowed_cpus(self) -> u32 {
        self.0.field(offset!(task_nr_cpus_allowed))
    }

    /// To the verifier this is a number and no pointer, since it has come through a helper, so a
    /// global function can take it.
    #[inline(always)]
    pub fn plain_address(self) -> u64 {
        let address = self.address();
        copy(&raw const address as u64, 0)
    }

    /// Where the mask of the CPUs that it may run on is, as a plain address.
    #[inline(always)]
    pub fn allowed_cpus_address(self) -> u64 {
        self.plain_address() + u64::from(load(&OFFSETS.task_cpus_mask))
    }

    /// Reads its kernel stack, without the scheduler's own frames. The task must not be running.
    #[inline(always)]
    pub fn read_stack<const N: usize>(self, frames: &mut [u64; N]) {
        let size = size_of_val(frames) as u32;
        // SAFETY: `frames` is `size` bytes.
        unsafe { bpf_get_task_stack(self.as_ptr().cast(), frames.as_mut_ptr().cast(), size, 0) };
    }

    /// How long ago the scheduler last added to its run time.
    #[inline(always)]
    pub fn off_cpu_ns(self, now_rq_ns: u64) -> u64 {
        let Some(cfs_rq) = self.cfs_rq() else { return 0 };
        let rq = cfs_rq.rq();
        let until_clock_update_ns = gap(self.0.field(offset!(task_exec_start)), rq.clock_task_ns());
        until_clock_update_ns + gap(rq.clock_ns(), now_rq_ns)
    }

    #[inline(always)]
    pub(super) fn state(self) -> u32 {
        self.0.field(offset!(task_state))
    }

    /// The address is good only for telling tasks apart.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.address()
    }

    #[inline(always)]
    pub fn is_idle(self) -> bool {
        self.pid() == 0
    }

    /// Whom this task's time is charged to: its cgroup, or idle.
    #[inline(always)]
    pub fn owner(self) -> CgroupId {
        if self.is_idle() { CgroupId::IDLE } else { self.css_set().owner() }
    }

    #[inline(always)]
    pub fn css_set(self) -> CssSet {
        CssSet(self.0.follow(offset!(task_cgroups)))
    }

    /// Whether it is running, or waiting for a CPU.
    #[inline(always)]
    pub fn is_runnable(self) -> bool {
        self.state() == TASK_RUNNING
    }

    #[inline(always)]
    pub fn voluntary_switches(self) -> u64 {
        self.0.field(offset!(task_nvcsw))
    }

    #[inline(always)]
    pub fn involuntary_switches(self) -> u64 {
        self.0.field(offset!(task_nivcsw))
    }

    /// `sum_exec_runtime`, which `cpu.stat` and quotas go by. It is current at a switch.
    #[inline(always)]
    pub fn runtime_ns(self) -> u64 {
        self.0.field(offset!(task_sum_exec_runtime))
    }

    /// What a running task's `sum_exec_runtime` would be, if the scheduler brought it up to date
    /// now.
    #[inline(always)]
    pub fn running_time_ns(self, now_rq_ns: u64) -> u64 {
        // A task that runs in a blocked task's place can have an old `exec_start`.
        self.runtime_ns() + self.off_cpu_ns(now_rq_ns).min(gap(self.arrived_rq_ns(), now_rq_ns))
    }

    /// How many waits have ended in getting a CPU.
    #[inline(always)]
    pub fn waits(self) -> u64 {
        self.0.field(offset!(task_pcount))
    }

    /// The sum of its waits for a CPU. It grows after the `sched_switch` tracepoint, so there it is
    /// current for `prev` but not for `next`.
    #[inline(always)]
    pub fn run_delay_ns(self) -> u64 {
        self.0.field(offset!(task_run_delay))
    }

    /// What `run_delay` is about to be, for the task that a switch is bringing in.
    #[inline(always)]
    pub fn run_delay_on_arrival_ns(self, now_rq_ns: u64) -> u64 {
        match self.queued_rq_ns() {
            0 => self.run_delay_ns(),
            queued_rq_ns => self.run_delay_ns().wrapping_add(now_rq_ns).wrapping_sub(queued_rq_ns),
        }
    }

    /// When the task last got a CPU, by the run queue's clock.
    #[inline(always)]
    pub fn arrived_rq_ns(self) -> u64 {
        self.0.field(offset!(task_last_arrival))
    }

    /// When the task joined its present run queue; zero if it is not waiting.
    #[inline(always)]
    pub fn queued_rq_ns(self) -> u64 {
        self.0.field(offset!(task_last_queued))
    }

    /// How long the task has been queued at `now_rq_ns`; zero if it is not.
    #[inline(always)]
    pub fn queued_for_ns(self, now_rq_ns: u64) -> u64 {
        match self.queued_rq_ns() {
            0 => 0,
            queued_rq_ns => now_rq_ns.saturating_sub(queued_rq_ns),
        }
    }

    /// The `cfs_rq` that it belongs to. It is `None` without `CONFIG_FAIR_GROUP_SCHED`.
    #[inline(always)]
    pub fn cfs_rq(self) -> Option<CfsRq> {
        if load(&OFFSETS.task_cfs_rq) != 0 {
            Some(CfsRq(self.0.follow(offset!(task_cfs_rq))))
        } else {
            None
        }
    }
}

/// A task that is known only by its address. It may have been freed, and then the answers are
/// meaningless but harmless.
#[derive(Clone, Copy)]
pub struct TaskAt(pub u64);

impl TaskAt {
    #[inline(always)]
    pub fn pid(self) -> u32 {
        read(self.0, &OFFSETS.task_pid)
    }

    #[inline(always)]
    pub fn is_dead(self) -> bool {
        read::<u32>(self.0, &OFFSETS.task_state) == TASK_DEAD
    }

    #[inline(always)]
    pub fn runtime_ns(self) -> u64 {
        read(self.0, &OFFSETS.task_sum_exec_runtime)
    }

    #[inline(always)]
    pub fn process_name(self) -> [u64; 2] {
        read(read(self.0, &OFFSETS.task_group_leader), &OFFSETS.task_comm)
    }

    #[inline(always)]
    pub fn owner(self) -> CgroupId {
        let ours = read(read(self.0, &OFFSETS.task_cgroups), &OFFSETS.css_set_ours);
        let is_v1 = load(&CONFIG.hierarchy_id) != 0;
        let cgroup = if is_v1 { read(ours, &OFFSETS.css_cgroup) } else { ours };
        CgroupId(read(read(cgroup, &OFFSETS.cgroup_kn), &OFFSETS.kernfs_node_id))
    }
}
