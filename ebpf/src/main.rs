//! cgmeter's kernel programs. They accumulate integers per cgroup and know
//! nothing of names, ratios or export.
//!
//! Only `sched_switch` is hot. It runs under the run-queue lock, where an
//! allocation can wake kswapd and deadlock the machine, so all that it touches
//! is allocated elsewhere: task storage in `task_newtask` and `sweep`, rows in
//! `cgroup_mkdir` and by the agent, and the rest as the programs load.
//!
//! A switch takes one of two paths. [`budget`] chooses: [`full_path`] or [`short_path`].
//!
//! LLVM does not move unlikely BPF code out of the way, so what a switch seldom
//! needs is in `#[cold]` functions, and the rest is inlined into one short run.
//!
//! The modules form layers. Each imports only from the modules that come before it in this list.
//!
//! 1. Helpers: [`arithmetic`], [`verifier`], [`config`] and [`losses`].
//! 2. Views of the kernel: [`kernel`], [`storage`] and [`totals`].
//! 3. Shared state: [`cpu`], [`rows`], [`sums`], [`usage`], [`timeline`], [`sweeps`], [`notices`],
//!    [`sleepers`], [`wait`], [`quota`], [`task_state`] and [`arrivals`].
//! 4. Accounting: [`budget`], [`counters`], [`affinity`], [`blame`], [`tasks`], [`stalls`],
//!    [`setups`], [`refusals`], [`deaths`], [`processes`] and [`moves`].
//! 5. The two paths through a switch: [`full_path`] and [`short_path`].
//! 6. The optional programs: [`progress`], [`delays`], [`look`], [`block`], [`idle_loops`],
//!    [`ends`] and [`threads`].
//! 7. The main programs, in this file.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "BPF targets have no `AtomicU64::fetch_add`")]

mod affinity;
mod arithmetic;
mod arrivals;
mod blame;
mod block;
mod budget;
mod config;
mod counters;
mod cpu;
mod deaths;
mod delays;
mod ends;
mod full_path;
mod idle_loops;
mod kernel;
mod look;
mod losses;
mod moves;
mod notices;
mod processes;
mod progress;
mod quota;
mod refusals;
mod rows;
mod setups;
mod short_path;
mod sleepers;
mod stalls;
mod storage;
mod sums;
mod sweeps;
mod task_state;
mod tasks;
mod threads;
mod timeline;
mod totals;
mod usage;
mod verifier;
mod wait;

use aya_ebpf::macros::{btf_tracepoint, fentry, raw_tracepoint};
use aya_ebpf::programs::{BtfTracePointContext, FEntryContext, RawTracePointContext};
use aya_log_ebpf::{debug, warn};
use cgmeter_abi::InstalledGroup;

use crate::config::{CONFIG, load};
use crate::cpu::ThisCpu;
use crate::kernel::{CfsRq, KernelCgroup, Object, Task, TaskIter};

#[btf_tracepoint(function = "sched_switch")]
pub fn sched_switch(ctx: BtfTracePointContext) {
    let prev = Task::arg(&ctx, 1);
    let next = Task::arg(&ctx, 2);
    let Some(rq) = prev.cfs_rq().map(CfsRq::rq) else {
        // Without `CONFIG_FAIR_GROUP_SCHED` no task leads to the run queue's clock, which the short
        // path needs.
        if let Some(cpu) = ThisCpu::running(prev) {
            full_path::switch(cpu, prev, next);
        }
        return;
    };
    let Some(mut cpu) = ThisCpu::numbered(rq.cpu()) else { return };
    if short_path::try_switch(&mut cpu, rq, prev, next) {
        return;
    }
    let is_preempted = ctx.arg::<u64>(0) != 0;
    if !short_path::try_after_stalls(cpu.reborrow(), prev, next, is_preempted) {
        full_path::switch(cpu, prev, next);
    }
}

/// Brings this CPU's charges up to date, and optionally changes its counter group. Its arguments
/// are a [`FlushArguments`](cgmeter_abi::FlushArguments).
///
/// This program is never attached. The agent runs it on each CPU with `BPF_PROG_TEST_RUN`. It
/// cannot interleave with `sched_switch`, because `sched_switch` has interrupts off and `flush`
/// runs in an interrupt or with preemption off.
#[raw_tracepoint]
pub fn flush(ctx: RawTracePointContext) {
    let current = Task::current();
    let Some(mut cpu) = ThisCpu::running(current) else { return };
    full_path::flush(&mut cpu, current);
    let interrupts_ns = ctx.arg(0);
    budget::spend(&mut cpu.state.budget, interrupts_ns);
    cpu.state.budget.wakeup_ns = ctx.arg(1);
    let installs_group = ctx.arg::<u64>(2) != 0;
    if installs_group {
        let events = ctx.arg::<u64>(4).to_ne_bytes();
        let group = InstalledGroup { len: ctx.arg(3), events, index: ctx.arg(5) };
        counters::install(cpu.state, group);
    } else if !current.is_idle() {
        blame::reset_sample_period(&mut cpu.state.sampler);
    }
    counters::calibrate_if_due(cpu.state);
}

/// Watches for tasks that are migrated as they sleep. It is attached until the agent knows whether
/// this kernel's `run_delay` can include sleep.
#[btf_tracepoint(function = "sched_migrate_task")]
pub fn sched_migrate_task(ctx: BtfTracePointContext) {
    sleepers::note_migration(Task::arg(&ctx, 0));
}

/// Takes sleep off a task's waiting time. It is attached only while `run_delay` may include sleep.
#[btf_tracepoint(function = "sched_wakeup")]
pub fn sched_wakeup(ctx: BtfTracePointContext) {
    tasks::wake(Task::arg(&ctx, 0));
}

/// Allocates a new task's storage.
#[btf_tracepoint(function = "task_newtask")]
pub fn task_newtask(ctx: BtfTracePointContext) {
    let task = Task::arg(&ctx, 0);
    // `clone3` can put a child straight into another cgroup.
    if task.css_set().address() != Task::current().css_set().address() {
        refusals::note_arrival(task);
    }
    if !tasks::track_new_task(task) {
        debug!(&ctx, "no memory to track task {}; the next sweep tries again", task.pid());
    }
}

/// Replaces `task_newtask` where a tracepoint may not allocate. It runs preemptible.
#[fentry(function = "wake_up_new_task")]
pub fn wake_up_new_task(ctx: FEntryContext) {
    tasks::track_new_task(Task(Object(ctx.arg(0))));
}

/// Gives storage to the tasks that have none, and reports the waits still in progress.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn sweep(iter: &TaskIter) -> i32 {
    if iter.is_at_start() {
        sweeps::begin();
    }
    match iter.task() {
        Some(task) => _ = tasks::sweep(iter, task),
        None => sweeps::end(),
    }
    0
}

/// Charges what the short path has skipped.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn settle(iter: &TaskIter) -> i32 {
    if let Some(task) = iter.task() {
        tasks::settle(task);
    }
    0
}

/// Creates a new cgroup's row, and tells the agent its name.
#[btf_tracepoint(function = "cgroup_mkdir")]
pub fn cgroup_mkdir(ctx: BtfTracePointContext) {
    let Some(cgroup) = KernelCgroup::followed_arg(&ctx, 0) else { return };
    match rows::create(cgroup.id()) {
        Ok(()) => debug!(&ctx, "cgroup {} has a row", cgroup.id().0),
        Err(errno) => warn!(
            &ctx,
            "no row for new cgroup {} (error {}); the agent tries again",
            cgroup.id().0,
            errno
        ),
    }
    notices::send_mkdir(cgroup);
}

/// Tells the agent that a cgroup is gone. Its row stays, because a task's last switch can follow
/// the `rmdir`.
#[btf_tracepoint(function = "cgroup_rmdir")]
pub fn cgroup_rmdir(ctx: BtfTracePointContext) {
    if let Some(cgroup) = KernelCgroup::followed_arg(&ctx, 0) {
        notices::send_rmdir(cgroup);
    }
}

/// Fires once per move, on the CPU of the task that asked for the move. A moved task's events go to
/// its new cgroup once its CPU is flushed. This flushes its own CPU, which is enough for a task that
/// moves itself. The agent handles the notice by flushing any other CPU that runs a moved task.
///
/// The tracepoint holds `trace_cgroup_path_lock` with interrupts off, so nothing else writes this
/// CPU's state meanwhile. With `PREEMPT_RT` interrupts stay on, so the agent flushes this CPU too.
#[btf_tracepoint(function = "cgroup_attach_task")]
pub fn cgroup_attach_task(ctx: BtfTracePointContext) {
    let moved = Task::arg(&ctx, 2);
    refusals::note_arrival(moved);
    let Some(cgroup) = KernelCgroup::followed_arg(&ctx, 0) else {
        notices::count_move_in_another_hierarchy();
        return;
    };
    let is_whole_process = ctx.arg::<u64>(3) != 0;
    moves::note(moved, is_whole_process, cgroup.id());
    if load(&CONFIG.preempt_rt) == 0
        && let Some(mut cpu) = ThisCpu::running(Task::current())
    {
        full_path::flush(&mut cpu, Task::current());
        // A flush is taken to cost as much as a switch by the full path.
        let cost_ns = cpu.state.budget.each_full_ns;
        budget::spend(&mut cpu.state.budget, cost_ns);
    }
    notices::send_move(cgroup, moved, is_whole_process);
}

/// The kernel lets only GPL-compatible programs read its structures.
#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that can panic does not load.
    loop {}
}
