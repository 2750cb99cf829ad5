//! The programs of a closer look, which are attached only for a while. They find who wakes whom,
//! which softirqs interrupt whom, and where in the kernel tasks sleep. The programs for disks are
//! in [`block`](crate::block).

use core::ffi::CStr;

use aya_ebpf::helpers::generated::{bpf_get_smp_processor_id, bpf_snprintf};
use aya_ebpf::macros::{btf_tracepoint, map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};
use cgmeter_abi::stalls::{LookState, SYMBOL_BYTES, SampledTask, SumKey};
use cgmeter_abi::{CgroupId, CpuState, SHORT_WAIT_NS};

use crate::arithmetic::gap;
use crate::cpu::ThisCpu;
use crate::kernel::{Task, TaskIter, now_mono_ns};
use crate::task_state::Stall;
use crate::{budget, sums};

const NET_RX_SOFTIRQ: u32 = 3;

/// So many of a cgroup's requests to a disk are timed in each second, whatever the budget. It is a
/// flood of requests that spends the budget, and a sample of those would often miss all of a victim's.
const ALWAYS_TIMED_REQUESTS: u64 = 32;

// What the hooks cost, in map lookups, beyond the one that `enter` pays for.
const SKIPPED_REQUEST_LOOKUPS: u64 = 4;
const TIMED_REQUEST_LOOKUPS: u64 = 10;
const TIMED_SOFTIRQ_LOOKUPS: u64 = 4;
const COUNTED_WAKEUP_LOOKUPS: u64 = 2;

#[map]
static LOOK: Array<LookState> = Array::with_max_entries(1, 0);

#[map]
static SYMBOL: Array<[u8; SYMBOL_BYTES]> = Array::with_max_entries(1, 0);

/// When the look in progress began.
#[inline(always)]
pub fn since_mono_ns() -> u64 {
    LOOK.get(0).map_or(0, |look| look.since_mono_ns)
}

/// Pays for the hooks on a block request, and returns how many requests this one stands for. Zero
/// means that it is not to be timed. `sum` is where it would be counted.
#[inline(always)]
pub fn weight_of_request(sum: &SumKey) -> u64 {
    let Some(CpuState { budget, .. }) = enter() else { return 0 };
    let mut weight = budget::sample_weight(budget);
    if weight != 1 && sums::count_of_detail(sum) < ALWAYS_TIMED_REQUESTS {
        weight = 1;
    }
    let lookups = if weight == 0 { SKIPPED_REQUEST_LOOKUPS } else { TIMED_REQUEST_LOOKUPS };
    budget::spend_on_lookups(budget, lookups);
    weight
}

/// Pays for the call of a hook, and returns this CPU's state.
///
/// These programs can interrupt one another. They write each word whole, so at worst a little of
/// their cost goes unpaid.
#[inline(always)]
fn enter() -> Option<&'static mut CpuState> {
    // SAFETY: the helper has no preconditions.
    let state = ThisCpu::numbered(unsafe { bpf_get_smp_processor_id() })?.state;
    budget::spend_on_lookups(&mut state.budget, 1);
    let interrupt = &mut state.interrupt;
    let look = since_mono_ns();
    if interrupt.look != look {
        // The state is from an earlier look, which may have ended in the middle of an interrupt.
        interrupt.look = look;
        interrupt.is_in_handler = 0;
        interrupt.softirq_task = 0;
    }
    Some(state)
}

/// Defines hooks that note whether the CPU is in the handler of an interrupt or a timer.
macro_rules! handler_hooks {
    ($($name:ident $is_in_handler:literal)*) => {$(
        #[btf_tracepoint]
        pub fn $name(_: BtfTracePointContext) {
            if let Some(state) = enter() {
                state.interrupt.is_in_handler = $is_in_handler;
            }
        }
    )*};
}
handler_hooks! {
    irq_handler_entry 1 irq_handler_exit 0
    hrtimer_expire_entry 1 hrtimer_expire_exit 0
}

/// Notes which task has sent a packet into this host's own network stack, as through the loopback
/// device or a veth.
#[btf_tracepoint]
pub fn netif_rx(_: BtfTracePointContext) {
    if let Some(CpuState { interrupt, .. }) = enter()
        && (interrupt.is_in_handler | interrupt.softirq_task) == 0
    {
        interrupt.sender = Task::current().address();
    }
}

#[btf_tracepoint]
pub fn softirq_entry(_: BtfTracePointContext) {
    if let Some(CpuState { interrupt, budget, .. }) = enter() {
        interrupt.softirq_task = Task::current().address();
        interrupt.softirq_weight = budget::sample_weight(budget);
        if interrupt.softirq_weight != 0 {
            interrupt.softirq_since_mono_ns = now_mono_ns();
        }
    }
}

/// Charges a softirq's time to the cgroup whose task it interrupted.
#[btf_tracepoint]
pub fn softirq_exit(ctx: BtfTracePointContext) {
    let Some(CpuState { interrupt, budget, .. }) = enter() else { return };
    let task = Task::current();
    let vector = ctx.arg::<u32>(0);
    let is_own_packet =
        vector == NET_RX_SOFTIRQ && core::mem::take(&mut interrupt.sender) == task.address();
    let has_entered = core::mem::take(&mut interrupt.softirq_task) == task.address();
    if has_entered && interrupt.softirq_weight != 0 && !task.is_idle() {
        let ns = interrupt.softirq_weight * gap(interrupt.softirq_since_mono_ns, now_mono_ns());
        sums::add_detail(
            &SumKey::new(task.owner(), SumKey::SOFTIRQS),
            ns,
            if is_own_packet { ns } else { 0 },
        );
        if !is_own_packet {
            // SAFETY: the helper has no preconditions.
            let words = [unsafe { bpf_get_smp_processor_id() }.into(), 0];
            let key = SumKey {
                cgroup: CgroupId::UNATTRIBUTED,
                kind: SumKey::SOFTIRQ_ON_CPU,
                detail: vector,
                words,
            };
            sums::add_detail(&key, ns, 0);
        }
        budget::spend_on_lookups(budget, TIMED_SOFTIRQ_LOOKUPS);
    }
}

/// Sums the sleeps that a task ends. Unlike `sched_wakeup`, this tracepoint fires in the waker's
/// context.
#[btf_tracepoint]
pub fn sched_waking(ctx: BtfTracePointContext) {
    let Some(CpuState { interrupt, budget, .. }) = enter() else { return };
    let waker = Task::current();
    let task = Task::arg(&ctx, 0);
    // An interrupt has nothing to do with the task that it interrupted, unless it delivers that
    // task's own packet.
    let is_in_softirq = interrupt.softirq_task == waker.address();
    let is_interrupt =
        interrupt.is_in_handler != 0 || (is_in_softirq && interrupt.sender != waker.address());
    if is_interrupt || waker.is_idle() || task.is_kernel_thread() || task.is_stalled() {
        return;
    }
    let cgroup = task.owner();
    let waker_cgroup =
        if waker.is_kernel_thread() { CgroupId::UNATTRIBUTED } else { waker.owner() };
    let Some(cfs_rq) = waker.cfs_rq() else { return };
    let attached_mono_ns = LOOK.get(0).map_or(0, |look| look.attached_mono_ns);
    if attached_mono_ns == 0 {
        return;
    }
    let now_rq_ns = cfs_rq.rq().clock_ns();
    let mut slept_ns = task.off_cpu_ns(now_rq_ns);
    let mut weight = 1;
    if slept_ns > SHORT_WAIT_NS {
        // Only the part of the sleep that lies within this look counts.
        slept_ns = slept_ns.min(gap(attached_mono_ns, now_mono_ns()));
    } else {
        weight = budget::sample_weight(budget);
    }
    if weight != 0 {
        let key = SumKey { cgroup, kind: SumKey::WAKEUPS, detail: 0, words: [waker_cgroup.0, 0] };
        sums::add_detail(&key, weight * slept_ns, weight);
        budget::spend_on_lookups(budget, COUNTED_WAKEUP_LOOKUPS);
    }
}

/// Reports the kernel stacks of the stalled tasks, or of every task if the agent asks for that.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn sample_stacks(iter: &TaskIter) -> i32 {
    let Some(task) = iter.task().filter(|task| !task.is_kernel_thread()) else { return 0 };
    let Some(look) = LOOK.get(0) else { return 0 };
    let now_rq_ns = Task::current().cfs_rq().map_or(0, |cfs_rq| cfs_rq.rq().clock_ns());
    let off_cpu_ns = task.off_cpu_ns(now_rq_ns);
    if look.longest_sleep_ns != 0 && off_cpu_ns > look.longest_sleep_ns {
        return 0;
    }
    // An `Option` here can leave an unset word on the stack, and Linux 6.1 then finds an "invalid
    // read from stack".
    let stall = if task.is_stalled() { Stall::of(task).map_or(0, |stall| stall.kind()) } else { 0 };
    if stall != 0 || look.samples_all != 0 {
        let mut sampled = SampledTask {
            cgroup: task.owner(),
            tgid: task.tgid(),
            stall,
            held_ns: if stall != 0 { off_cpu_ns } else { 0 },
            frames: Default::default(),
        };
        if task.is_runnable() {
            sampled.held_ns = task.queued_for_ns(now_rq_ns);
        } else {
            task.read_stack(&mut sampled.frames);
        }
        iter.write(&sampled);
    }
    0
}

/// Puts the name of the kernel function at an address into `SYMBOL`. The agent runs this program
/// itself, and never attaches it. Reading `/proc/kallsyms` instead would need `CAP_SYSLOG`, and
/// megabytes of memory.
#[raw_tracepoint]
pub fn name_function(ctx: RawTracePointContext) {
    static FORMAT: &CStr = c"%ps";
    let address = ctx.arg::<u64>(0);
    let Some(name) = SYMBOL.get_ptr_mut(0) else { return };
    let size = SYMBOL_BYTES as u32;
    let mut arguments = address;
    // SAFETY: `name` is `size` bytes, and the format takes the one argument.
    unsafe {
        bpf_snprintf(
            name.cast(),
            size,
            FORMAT.as_ptr().cast(),
            &raw mut arguments,
            size_of::<u64>() as u32,
        )
    };
}
