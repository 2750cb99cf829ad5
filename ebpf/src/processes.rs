//! Which tasks ran and waited: those that live when the agent lists them, and the others as they exit.

use cgmeter_abi::stalls::{ActiveTask, SumKey};

use crate::arithmetic::gap;
use crate::kernel::{Task, TaskIter};
use crate::verifier::ReturnsNothing;
use crate::{stalls, sums, sweeps, tasks};

/// How much of one task's totals has been reported.
#[repr(C)]
pub struct Listed {
    pub runtime_ns: u64,
    pub run_delay_ns: u64,
}

impl Listed {
    /// Returns the CPU time and the wait that are new.
    #[inline(always)]
    fn advance(&mut self, runtime_ns: u64, run_delay_ns: u64) -> (u64, u64) {
        let new = (gap(self.runtime_ns, runtime_ns), gap(self.run_delay_ns, run_delay_ns));
        (self.runtime_ns, self.run_delay_ns) = (self.runtime_ns + new.0, self.run_delay_ns + new.1);
        new
    }
}

/// Prints the tasks that have run or waited, and charges the stalls in progress.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn list_active(iter: &TaskIter) -> i32 {
    iter.task().and_then(|task| list(iter, task));
    0
}

#[inline(always)]
fn list(iter: &TaskIter, task: Task) -> Option<()> {
    // As in a sweep, which has come just before this.
    let now_rq_ns = Task::current().arrived_rq_ns();
    let (is_runnable, cpu) = (task.is_runnable(), task.queue()?.rq().cpu());
    let is_dormant =
        !is_runnable && task.off_cpu_ns(now_rq_ns) > sweeps::age_of_one_before_last_ns();
    if is_dormant && !task.is_stalled() {
        return None;
    }
    let (stall, listed) = tasks::stall_and_listed_of(task)?;
    let queued_ns = if is_runnable { task.queued_for_ns(now_rq_ns) } else { 0 };
    let (cpu_ns, wait_ns) = listed.advance(task.runtime_ns(), task.run_delay_ns() + queued_ns);
    stalls::charge_ongoing(stall, task, cpu_ns != 0, now_rq_ns);
    if cpu_ns | wait_ns == 0 {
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
    // The kernel calls the program again for a record that did not fit.
    if !iter.print(&active) {
        (listed.runtime_ns, listed.run_delay_ns) =
            (listed.runtime_ns - cpu_ns, listed.run_delay_ns - wait_ns);
    }
    Some(())
}

/// For a task's last switch.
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
    if let Some((_, listed)) = tasks::stall_and_listed_of(task) {
        let (cpu_ns, wait_ns) = listed.advance(task.runtime_ns(), task.run_delay_ns());
        let is_gone = is_leader || task.is_process_exiting();
        let (detail, words) = (if is_gone { 0 } else { task.tgid() }, task.process_name());
        let key = SumKey { cgroup: task.owner(), kind: SumKey::EXITED, detail, words };
        sums::add_detail(&key, cpu_ns, wait_ns);
    }
}
