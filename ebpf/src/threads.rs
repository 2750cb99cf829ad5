//! Lists the threads that are awake or have lately fallen asleep, each with its system call.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::threads::{SampledThread, ThreadsQuery};

use crate::kernel::{Task, TaskIter, copy};

#[map]
static THREADS_QUERY: Array<ThreadsQuery> = Array::with_max_entries(1, 0);

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn list_threads(iter: &TaskIter) -> i32 {
    let Some(task) = iter.task() else { return 0 };
    let Some(query) = THREADS_QUERY.get(0) else { return 0 };
    if task.is_kernel_thread() || task.is_exiting() {
        return 0;
    }
    let is_runnable = task.is_runnable();
    // The agent got its CPU a moment ago, which tells the time well enough.
    let off_cpu_ns = task.off_cpu_ns(Task::current().arrived_rq_ns());
    if !is_runnable && off_cpu_ns > query.longest_sleep_ns {
        return 0;
    }
    let registers = task.user_registers_address();
    let thread = SampledThread {
        name: task.name(),
        off_cpu_ns,
        timeout: copy(registers, query.timeout_offset),
        tgid: task.tgid(),
        call: copy(registers, query.call_offset),
        is_runnable: is_runnable.into(),
        padding: 0,
    };
    iter.write(&thread);
    0
}
