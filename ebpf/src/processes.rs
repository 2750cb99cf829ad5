//! Reports which tasks ran and waited. Living tasks are reported when the agent lists them, and the
//! others as they exit.

use cgmeter_abi::stalls::{ActiveTask, SumKey};

use crate::kernel::{Task, TaskIter};
use crate::task_state::{Reported, TaskState};
use crate::verifier::ReturnsNothing;
use crate::{stalls, sums, sweeps};

/// Reports the tasks that have run or waited, and charges the stalls in progress.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn list_active(iter: &TaskIter) -> i32 {
    if let Some(task) = iter.task() {
        list(iter, task);
    }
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
    let is_dormant =
        !is_runnable && task.off_cpu_ns(now_rq_ns) > sweeps::age_of_one_before_last_ns();
    if is_dormant && !task.is_stalled() {
        return None;
    }
    let TaskState { stall, reported, .. } = TaskState::of(task)?;
    let queued_ns = if is_runnable { task.queued_for_ns(now_rq_ns) } else { 0 };
    let (cpu_ns, wait_ns) = reported.advance(task.runtime_ns(), task.run_delay_ns() + queued_ns);
    stalls::charge_ongoing(stall, task, cpu_ns != 0, now_rq_ns);
    if (cpu_ns | wait_ns) == 0 {
        return None;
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
        is_real_time: task.is_real_time().into(),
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

/// Reports what a task has used since it was last listed, and whether the OOM killer ended it. It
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
        let detail = if is_process_gone { 0 } else { task.tgid() };
        let words = task.process_name();
        let key = SumKey { cgroup: task.owner(), kind: SumKey::EXITED, detail, words };
        sums::add_detail(&key, cpu_ns, wait_ns);
    }
}
