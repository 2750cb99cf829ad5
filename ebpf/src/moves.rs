//! Follows tasks from one cgroup to another.
//!
//! `cpu.stat` divides a task's CPU time at the `sum_exec_runtime` that it has when it is moved. For
//! a task that is off its CPU, that sum stands still until [`follow`] sees the task arrive. For one
//! that is running, the mover notes the sum in that CPU's state, and the CPU's next switch or flush
//! divides the run there.

use cgmeter_abi::stalls::ExitedDetail;
use cgmeter_abi::states::policy;
use cgmeter_abi::{CgroupId, MovedRun};

use crate::arithmetic::gap;
use crate::cpu::{self, ThisCpu};
use crate::kernel::{Rq, Task, TaskAt, now_mono_ns};
use crate::task_state::TaskState;
use crate::verifier::ReturnsNothing;
use crate::{processes, rows, tasks};

/// The CPUs are searched in groups, by two nested global functions. The verifier checks each of
/// those once, so its work does not grow with the host. No architecture has over 8,192 CPUs.
const CPUS_PER_GROUP: u32 = 64;
const MOST_GROUPS: u32 = 128;

/// Stands for every thread of a process.
const ANY_PID: u32 = 0;

/// Notes a move on each CPU that is running the task, or with `is_whole_process` any of its
/// process's threads. The tracepoint names only one thread, so the others are found by their CPUs.
#[inline(always)]
pub fn note(task: Task, is_whole_process: bool, to: CgroupId) {
    let pid = if is_whole_process && !task.is_only_thread() { ANY_PID } else { task.pid() };
    let tgid = task.tgid();
    if pid != ANY_PID
        && let Some(cfs_rq) = task.cfs_rq()
    {
        note_move_on_cpu(cfs_rq.rq().cpu(), tgid, pid, to.0);
        return;
    }
    for group in 0..MOST_GROUPS {
        if note_move_on_group(group, tgid, pid, to.0) == 0 {
            break;
        }
    }
}

/// Returns zero if the host's CPUs end within the group.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn note_move_on_group(group: u32, tgid: u32, pid: u32, to: u64) -> u32 {
    for place in 0..CPUS_PER_GROUP {
        if note_move_on_cpu(group * CPUS_PER_GROUP + place, tgid, pid, to) == 0 {
            return 0;
        }
    }
    1
}

/// Notes the move if this CPU is running a moved task. Returns zero if there is no such CPU.
///
/// The CPU may switch meanwhile. It then ignores the note, which is right, as the task's run ended
/// with the move. Should it divide the run within these few instructions, the time since the move
/// before is charged twice, and the task's next charges are that much less.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn note_move_on_cpu(number: u32, tgid: u32, pid: u32, to: u64) -> u32 {
    let Some(state) = cpu::state_for_move(number) else { return 0 };
    // If the kernel skipped the switch that brought a task in, only the run queue knows of it.
    let task =
        if state.tgid == u64::from(tgid) { TaskAt(state.task) } else { Rq::curr_at(state.rq) };
    if task.tgid() != tgid || (pid != ANY_PID && task.pid() != pid) {
        return 1;
    }
    let runtime_ns = task.runtime_ns();
    let last_mono_ns = now_mono_ns();
    let before = state.moved;
    let is_first = state.has_move == 0 || before.task != task.0;
    state.moved = MovedRun {
        task: task.0,
        first_runtime_ns: if is_first { runtime_ns } else { before.first_runtime_ns },
        last_runtime_ns: runtime_ns,
        last_mono_ns,
        cgroup: CgroupId(to),
    };
    // SAFETY: a reference is valid for writes. Volatile keeps the store after those above.
    unsafe { core::ptr::write_volatile(&mut state.has_move, 1) };
    // The cgroups between the first and the last are charged here, so any number of moves fits.
    let stay_ns = gap(before.last_runtime_ns, runtime_ns);
    if !is_first && stay_ns != 0 {
        add_cpu_time(before.cgroup, number, stay_ns, state.is_observed != 0);
        let detail = ExitedDetail { tgid, policy: policy::NORMAL };
        processes::add_process(before.cgroup, detail, task.process_name(), stay_ns, 0);
    }
    1
}

/// Charges the running task's last cgroup with its CPU time since the last move. What stays
/// uncharged is from before the first move.
#[cold]
#[inline(never)]
pub fn divide_run(cpu: ThisCpu, task: Task) {
    let _end = ReturnsNothing;
    cpu.state.has_move = 0;
    let MovedRun { task: address, first_runtime_ns, last_runtime_ns, cgroup, .. } = cpu.state.moved;
    if address != task.address() {
        return;
    }
    let between_ns = gap(first_runtime_ns, last_runtime_ns);
    let Some(state) = TaskState::of(task) else {
        // Such a task is charged from switch to switch.
        cpu.state.switched_rq_ns += between_ns;
        return;
    };
    // A flush may have charged the task beyond its first move.
    let charged_ns = state.by_scheduler.runtime_ns + state.by_agent.runtime_ns + between_ns;
    let since_ns = gap(last_runtime_ns.max(charged_ns), task.runtime_ns());
    state.by_scheduler.runtime_ns += between_ns + since_ns;
    add_cpu_time(cgroup, cpu.number, since_ns, cpu.state.is_observed != 0);

    processes::note_departure(state, task, state.owner, first_runtime_ns);
    state.reported.skip_to(last_runtime_ns);
    processes::note_departure(state, task, cgroup, task.runtime_ns());
}

/// If the task has changed cgroup, charges the former one with what the short path has skipped.
#[cold]
#[inline(never)]
pub fn follow(task: Task, cpu: u32) {
    let _end = ReturnsNothing;
    if let Some(state) = TaskState::of(task)
        && state.owner != task.owner()
    {
        tasks::charge_skipped(state, task, cpu);
        processes::note_departure(state, task, state.owner, task.runtime_ns());
        state.owner = task.owner();
    }
}

/// The events of an observed run all go to its first cgroup, so no other's count is scaled up for it.
#[inline(always)]
fn add_cpu_time(cgroup: CgroupId, cpu: u32, ns: u64, is_observed: bool) {
    if let Some(row) = rows::find(cgroup, cpu) {
        row.add_cpu_time(ns, if is_observed { ns } else { 0 });
    }
}
