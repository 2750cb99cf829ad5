//! Reports which tasks ran and waited. Living tasks are reported when the agent lists them, and the
//! others as they exit. What a task used before a move is reported under its former cgroup.

use cgmeter_abi::CgroupId;
use cgmeter_abi::stalls::{ActiveTask, ExitedDetail, SumKey};
use cgmeter_abi::states::{CountedTask, GroupRef, paused_by};

use crate::kernel::{Task, TaskIter};
use crate::task_state::{Reported, TaskState};
use crate::verifier::ReturnsNothing;
use crate::{arrivals, cpu, deaths, refusals, setups, stalls, sums, sweeps};

/// Reports the tasks that have run, waited or are paused, and charges the stalls in progress.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn list_active(iter: &TaskIter) -> i32 {
    if let Some(task) = iter.task() {
        list(iter, task);
    }
    0
}

/// Reports every task. The agent runs it only at its start, and when it has to know what a paused or
/// a refused task is a part of.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn count_tasks(iter: &TaskIter) -> i32 {
    let Some(task) = iter.task() else { return 0 };
    let mut counted = CountedTask {
        cgroup: task.owner(),
        runtime_ns: if task.is_exiting() { 0 } else { task.runtime_ns() },
        pids_group: GroupRef::default(),
        refusals: 0,
    };
    if let Some(group) = task.pids_group() {
        counted.pids_group = group.reference();
        counted.refusals = group.refusals();
    }
    iter.write(&counted);
    0
}

#[inline(always)]
fn list(iter: &TaskIter, task: Task) -> Option<()> {
    // The agent's own arrival tells the time, as it does in the sweep that has come just before
    // this.
    let now_rq_ns = Task::current().arrived_rq_ns();
    let is_runnable = task.is_runnable();
    let cpu = task.cfs_rq()?.rq().cpu();
    // A task that has slept since before the previous listing has nothing new to report.
    let off_cpu_ns = task.off_cpu_ns(now_rq_ns);
    let is_dormant = !is_runnable && off_cpu_ns > sweeps::age_of_one_before_last_ns();
    let paused_by = task.paused_by();
    let is_paused = paused_by != paused_by::NOTHING;
    if is_dormant && !task.is_stalled() && !is_paused {
        return None;
    }
    let state = TaskState::of(task)?;
    if let Some(moved) = cpu::pending_move_of(task) {
        note_departure(state, task, state.owner, moved.first_runtime_ns);
        state.reported.skip_to(moved.last_runtime_ns);
    } else if state.owner != task.owner() {
        // It has not run since it was moved, or it has been reported up to its last switch.
        note_departure(state, task, state.owner, task.runtime_ns());
    }
    let TaskState { stall, reported, .. } = state;
    let queued_ns = if is_runnable { task.queued_for_ns(now_rq_ns) } else { 0 };
    let (cpu_ns, wait_ns) = reported.advance(task.runtime_ns(), task.run_delay_ns() + queued_ns);
    if is_paused {
        // A task can be frozen in the middle of a stall, which must not go on through the pause.
        stall.nvcsw = 0;
    } else {
        stalls::charge_ongoing(stall, task, cpu_ns != 0, now_rq_ns);
        if (cpu_ns | wait_ns) == 0 {
            return None;
        }
    }
    if cpu_ns != 0 {
        refusals::note_run(task);
    }
    let active = ActiveTask {
        cgroup: task.owner(),
        cpu_ns,
        wait_ns,
        comm: task.process_name(),
        tgid: task.tgid(),
        cpu,
        allowed_cpus: task.allowed_cpus(),
        is_kernel_thread: task.is_kernel_thread().into(),
        is_agent: (task.tgid() == Task::current().tgid()).into(),
        policy: task.policy(),
        paused_by,
        off_cpu_ns,
        runtime_ns: task.runtime_ns(),
        setup_hash: setups::hash(task),
        address: task.address(),
    };
    // The kernel calls the program again for a record that did not fit, so its amounts must stay
    // unreported.
    if !iter.write(&active) {
        *reported = Reported {
            runtime_ns: reported.runtime_ns - cpu_ns,
            run_delay_ns: reported.run_delay_ns - wait_ns,
        };
    }
    Some(())
}

/// Reports under `cgroup` the task's unreported CPU time up to `runtime_ns`, and its finished waits.
#[cold]
#[inline(never)]
pub fn note_departure(state: &mut TaskState, task: Task, cgroup: CgroupId, runtime_ns: u64) {
    let _end = ReturnsNothing;
    let run_delay_ns = arrivals::finished_waits_ns(state, task);
    let (cpu_ns, wait_ns) = state.reported.advance(runtime_ns, run_delay_ns);
    if (cpu_ns | wait_ns) != 0 {
        let detail = ExitedDetail { tgid: task.tgid(), policy: task.policy() };
        add_process(cgroup, detail, task.process_name(), cpu_ns, wait_ns);
    }
}

/// Reports times of a process that no listing will find in `cgroup`.
#[inline(always)]
pub fn add_process(
    cgroup: CgroupId,
    detail: ExitedDetail,
    name: [u64; 2],
    cpu_ns: u64,
    wait_ns: u64,
) {
    let key = SumKey { cgroup, kind: SumKey::EXITED, detail: detail.pack(), words: name };
    sums::add_detail(&key, cpu_ns, wait_ns);
}

/// Reports what a task has used since it was last listed, and how it ended. It
/// is called at the task's last switch.
#[cold]
#[inline(never)]
pub fn note_exit(task: Task) {
    let _end = ReturnsNothing;
    let is_leader = task.pid() == task.tgid();
    if is_leader && task.is_oom_victim() {
        sums::add_stall(task.owner(), SumKey::OOM_KILLS, 1, 0);
        // The cgroup is often removed before the agent could read its files.
        let words = task.memory_limit_and_peak();
        sums::add_detail(&SumKey { words, ..SumKey::new(task.owner(), SumKey::KILLED_AT) }, 1, 0);
    }
    if let Some(TaskState { reported, .. }) = TaskState::of(task) {
        let (cpu_ns, wait_ns) = reported.advance(task.runtime_ns(), task.run_delay_ns());
        let is_process_gone = is_leader || task.is_process_exiting();
        let tgid = if is_process_gone { 0 } else { task.tgid() };
        let detail = ExitedDetail { tgid, policy: task.policy() };
        add_process(task.owner(), detail, task.process_name(), cpu_ns, wait_ns);
    }
    deaths::note_exit(task);
    refusals::note_run(task);
}
