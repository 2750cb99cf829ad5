//! Task accounting: the figures of taskstats, by cgroup.
//!
//! The kernel sums them for each task. We charge their deltas when the agent lists the tasks and
//! when a task exits, which adds nothing to a context switch.

use aya_ebpf::macros::{btf_map, btf_tracepoint, fentry};
use aya_ebpf::programs::{BtfTracePointContext, FEntryContext};
use cgmeter_abi::CgroupId;
use cgmeter_abi::profile::{ListedTask, TaskOffsets, TaskTotals};

use crate::config::load;
use crate::kernel::{Object, Task, TaskIter};
use crate::storage::TaskStorage;
use crate::usage::{self, PROFILE, add};

static OFFSETS: &TaskOffsets = &PROFILE.task;

/// How much of each task's totals is charged.
#[btf_map]
static ACCOUNTED: TaskStorage<TaskTotals> = TaskStorage::new();

/// Reports each task's cgroup and network namespace, and charges the task.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn list_tasks(iter: &TaskIter) -> i32 {
    let Some(task) = iter.task() else { return 0 };
    if load(&PROFILE.accounts_tasks) != 0 {
        // With no memory for its storage, the task is charged when the tasks are next listed.
        account(task);
    }
    let net = task.0.follow(&OFFSETS.task_nsproxy).follow(&OFFSETS.nsproxy_net_ns);
    iter.write(&ListedTask {
        cgroup: task.owner(),
        start_mono_ns: task.start_mono_ns(),
        net_cookie: net.field(&OFFSETS.net_cookie),
        net_inode: net.field::<u32>(&OFFSETS.net_inum).into(),
        tid: task.pid(),
        tgid: task.tgid(),
    });
    0
}

#[btf_tracepoint(function = "sched_process_exit")]
pub fn sched_process_exit(ctx: BtfTracePointContext) {
    account_exit(Task::arg(&ctx, 0));
}

/// Replaces `sched_process_exit` where a tracepoint may not allocate.
#[fentry(function = "do_exit")]
pub fn do_exit(_: FEntryContext) {
    account_exit(Task::current());
}

#[inline(always)]
fn account_exit(task: Task) {
    if !account(task)
        && let Some(usage) = usage::of(CgroupId::UNATTRIBUTED)
    {
        add(&mut usage.missed_exits, 1);
    }
}

/// Charges a task, and returns whether it had storage or could be given some.
///
/// Storage is created even for a task that is exiting. A plain lookup can also fail because a lock
/// is busy, and taking that for a task never seen would charge its whole life again.
#[inline(always)]
fn account(task: Task) -> bool {
    let totals = totals_of(task);
    let started_after_agent = task.start_mono_ns() >= load(&PROFILE.since_mono_ns);
    let mut initial = if started_after_agent { TaskTotals::default() } else { totals };
    let Some(charged) = ACCOUNTED.get(task, Some(&mut initial)) else { return false };
    charge(task, &totals, charged);
    true
}

/// A task has a `task_delay_info` only if delay accounting was on when it was forked.
#[inline(always)]
fn delays_of(task: Task) -> Option<Object> {
    if load(&OFFSETS.task_delays) == 0 {
        return None;
    }
    task.0.follow(&OFFSETS.task_delays).non_null()
}

#[inline(always)]
fn totals_of(task: Task) -> TaskTotals {
    let mut totals = TaskTotals {
        runs: task.waits(),
        real_ns: task.0.field::<u64>(&OFFSETS.task_utime)
            + task.0.field::<u64>(&OFFSETS.task_stime),
        virtual_ns: task.0.field(&OFFSETS.task_sum_exec_runtime),
        ..TaskTotals::default()
    };
    if let Some(delays) = delays_of(task) {
        for (cause, delay) in totals.delays.iter_mut().enumerate() {
            delay.count = delays.field::<u32>(&OFFSETS.delay_counts[cause]).into();
            delay.ns = delays.field(&OFFSETS.delay_totals[cause]);
        }
    }
    totals
}

/// Adds what is new in a task's totals to its cgroup's.
///
/// `list_tasks` can race with the task's exit. Whichever has the older totals then charges nothing,
/// unless both are between the same two instructions of [`advance`].
#[inline(always)]
fn charge(task: Task, now: &TaskTotals, charged: &mut TaskTotals) {
    let cgroup = task.owner();
    usage::create(cgroup);
    let Some(usage) = usage::of(cgroup) else { return };
    add(&mut usage.visits, 1);
    add(&mut usage.visits_with_delays, delays_of(task).is_some().into());
    let sums = &mut usage.tasks;
    add(&mut sums.runs, advance::<64>(&mut charged.runs, now.runs));
    add(&mut sums.real_ns, advance::<64>(&mut charged.real_ns, now.real_ns));
    add(&mut sums.virtual_ns, advance::<64>(&mut charged.virtual_ns, now.virtual_ns));
    for ((sum, charged), now) in sums.delays.iter_mut().zip(&mut charged.delays).zip(&now.delays) {
        add(&mut sum.count, advance::<32>(&mut charged.count, now.count));
        add(&mut sum.ns, advance::<64>(&mut charged.ns, now.ns));
    }
}

/// Moves `last_seen` up to `now`, and returns how far that was. The counter wraps at `BITS` bits.
/// If `now` is behind, nothing changes.
#[inline(always)]
fn advance<const BITS: u32>(last_seen: &mut u64, now: u64) -> u64 {
    let delta = (now.wrapping_sub(*last_seen) << (64 - BITS)).cast_signed() >> (64 - BITS);
    if delta <= 0 {
        return 0;
    }
    *last_seen = now;
    delta.cast_unsigned()
}
