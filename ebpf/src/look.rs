//! The programs of a closer look, which are attached only for a while: who wakes whom, which softirqs
//! interrupt whom, and where in the kernel tasks sleep. [`block`](crate::block) has those for disks.

use core::ffi::CStr;

use aya_ebpf::helpers::generated::{bpf_get_smp_processor_id, bpf_snprintf};
use aya_ebpf::macros::{btf_tracepoint, map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};
use cgmeter_abi::stalls::{LookState, SYMBOL_BYTES, SampledTask, SumKey};
use cgmeter_abi::{CgroupId, CpuState, SHORT_WAIT_NS};

use crate::arithmetic::gap;
use crate::cpu::ThisCpu;
use crate::kernel::{Task, TaskIter, now_ns};
use crate::{budget, sums, tasks};

const NET_RX_SOFTIRQ: u32 = 3;

#[map]
static LOOK: Array<LookState> = Array::with_max_entries(1, 0);

#[map]
static SYMBOL: Array<[u8; SYMBOL_BYTES]> = Array::with_max_entries(1, 0);

/// When the look in progress began.
#[inline(always)]
pub fn since_mono_ns() -> u64 {
    LOOK.get(0).map_or(0, |look| look.since_mono_ns)
}

/// Pays for the hooks on a block request, and returns how many it is to stand for.
#[inline(always)]
pub fn weight_of_request() -> u64 {
    let Some(CpuState { budget, .. }) = enter() else { return 0 };
    let weight = budget::sample_weight(budget);
    budget::spend_on_lookups(budget, if weight == 0 { 2 } else { 10 });
    weight
}

/// This CPU's state, with the hook's call paid for.
///
/// These programs can interrupt one another. They write each word whole, and at worst a little of
/// their cost goes unpaid.
#[inline(always)]
fn enter() -> Option<&'static mut CpuState> {
    // SAFETY: the helper has no preconditions.
    let state = ThisCpu::numbered(unsafe { bpf_get_smp_processor_id() })?.state;
    budget::spend_on_lookups(&mut state.budget, 1);
    let (interrupt, look) = (&mut state.interrupt, since_mono_ns());
    if interrupt.look != look {
        (interrupt.look, interrupt.is_in_handler, interrupt.softirq_task) = (look, 0, 0);
    }
    Some(state)
}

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

/// A packet is on its way into this host's network stack, as from the loopback device or a veth.
#[btf_tracepoint]
pub fn netif_rx(_: BtfTracePointContext) {
    if let Some(CpuState { interrupt, .. }) = enter()
        && interrupt.is_in_handler | interrupt.softirq_task == 0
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
            interrupt.softirq_since_mono_ns = now_ns();
        }
    }
}

#[btf_tracepoint]
pub fn softirq_exit(ctx: BtfTracePointContext) {
    let Some(CpuState { interrupt, budget, .. }) = enter() else { return };
    let (task, vector) = (Task::current(), ctx.arg::<u32>(0));
    let is_own =
        vector == NET_RX_SOFTIRQ && core::mem::take(&mut interrupt.sender) == task.address();
    let has_entered = core::mem::take(&mut interrupt.softirq_task) == task.address();
    if has_entered && interrupt.softirq_weight != 0 && !task.is_idle() {
        let ns = interrupt.softirq_weight * gap(interrupt.softirq_since_mono_ns, now_ns());
        sums::add_detail(
            &SumKey::new(task.owner(), SumKey::SOFTIRQS),
            ns,
            if is_own { ns } else { 0 },
        );
        if !is_own {
            // SAFETY: the helper has no preconditions.
            let words = [unsafe { bpf_get_smp_processor_id() }.into(), 0];
            let (cgroup, kind) = (CgroupId::UNATTRIBUTED, SumKey::SOFTIRQ_ON_CPU);
            sums::add_detail(&SumKey { cgroup, kind, detail: vector, words }, ns, 0);
        }
        budget::spend_on_lookups(budget, 4);
    }
}

/// Unlike `sched_wakeup`, it runs where the waker does.
#[btf_tracepoint]
pub fn sched_waking(ctx: BtfTracePointContext) {
    let Some(CpuState { interrupt, budget, .. }) = enter() else { return };
    let (waker, task) = (Task::current(), Task::arg(&ctx, 0));
    // An interrupt has nothing to do with the task that it interrupted, unless it delivers that
    // task's own packet.
    let is_in_softirq = interrupt.softirq_task == waker.address();
    let is_interrupt =
        interrupt.is_in_handler != 0 || (is_in_softirq && interrupt.sender != waker.address());
    if is_interrupt || waker.is_kernel_thread() || task.is_kernel_thread() || task.is_stalled() {
        return;
    }
    let (cgroup, words) = (task.owner(), [waker.owner().0, 0]);
    let Some(queue) = waker.queue().filter(|_| cgroup.0 != words[0]) else { return };
    let now_rq_ns = queue.rq().clock_ns();
    let mut slept_ns = task.off_cpu_ns(now_rq_ns);
    let mut weight = 1;
    if slept_ns > SHORT_WAIT_NS {
        slept_ns = slept_ns.min(gap(interrupt.look, now_ns()));
    } else {
        weight = budget::sample_weight(budget);
    }
    if weight != 0 {
        let key = SumKey { cgroup, kind: SumKey::WAKEUPS, detail: 0, words };
        sums::add_detail(&key, weight * slept_ns, weight);
        budget::spend_on_lookups(budget, 2);
    }
}

/// Prints where the stalled tasks are, or else every task.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn sample_stacks(iter: &TaskIter) -> i32 {
    let Some(task) = iter.task().filter(|task| !task.is_kernel_thread()) else { return 0 };
    let stall = if task.is_stalled() { tasks::stall_of(task).map(|it| it.kind()) } else { None };
    if stall.is_some() || LOOK.get(0).is_some_and(|look| look.samples_all != 0) {
        let (cgroup, tgid, stall) = (task.owner(), task.tgid(), stall.unwrap_or(0));
        let mut sampled = SampledTask { cgroup, tgid, stall, frames: Default::default() };
        if !task.is_runnable() {
            task.read_stack(&mut sampled.frames);
        }
        iter.print(&sampled);
    }
    0
}

/// Puts the name of the function at an address into `SYMBOL`. It is never attached. `/proc/kallsyms`
/// would need `CAP_SYSLOG`, and megabytes.
#[raw_tracepoint]
pub fn name_function(ctx: RawTracePointContext) {
    static FORMAT: &CStr = c"%ps";
    let (address, Some(name)) = (ctx.arg::<u64>(0), SYMBOL.get_ptr_mut(0)) else { return };
    let (size, arguments) = (SYMBOL_BYTES as u32, (&raw const address).cast_mut());
    // SAFETY: `name` is `size` bytes, and the format takes the one argument.
    unsafe {
        bpf_snprintf(name.cast(), size, FORMAT.as_ptr().cast(), arguments, size_of::<u64>() as u32)
    };
}
