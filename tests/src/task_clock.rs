//! The kernel's own count of the time that processes spend on a CPU, from switch to switch.
//!
//! This is the figure to compare the events `cpu-clock` and `task-clock` with. CPU time is on
//! another clock: the scheduler stops that one for steal and interrupts, and perf does not.

use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_TASK_CLOCK, PERF_FLAG_FD_CLOEXEC, PERF_TYPE_SOFTWARE, perf_event_attr,
};

/// A perf counter that follows tasks, as `perf stat COMMAND` opens.
pub struct TaskClock {
    counter: OwnedFd,
    /// If a child has inherited every event, the kernel may swap its events with its parent's at a
    /// switch. The child's `exec` would then use up our `enable_on_exec`, and no later child would count.
    _not_inherited: OwnedFd,
}

impl TaskClock {
    /// Counts each program that the calling thread starts from now on, beginning at its `exec`.
    pub fn of_new_children() -> Result<Self> {
        let mut attr = perf_event_attr::default();
        attr.size = size_of_val(&attr) as u32;
        attr.type_ = PERF_TYPE_SOFTWARE;
        attr.config = PERF_COUNT_SW_TASK_CLOCK.into();
        // This thread never calls `exec`, so only the copies that its children inherit ever count.
        attr.set_disabled(1);
        let _not_inherited = open(attr)?;
        attr.set_inherit(1);
        attr.set_enable_on_exec(1);
        Ok(Self { counter: open(attr)?, _not_inherited })
    }

    /// The sum over those programs, whether or not they have exited.
    pub fn seconds(&self) -> Result<f64> {
        let mut count_ns = [0; 8];
        rustix::io::read(&self.counter, &mut count_ns).context("reading a task clock")?;
        Ok(u64::from_ne_bytes(count_ns) as f64 / 1e9)
    }
}

fn open(mut attr: perf_event_attr) -> Result<OwnedFd> {
    const THIS_THREAD: i32 = 0;
    const ANY_CPU: i32 = -1;
    const NO_GROUP: i32 = -1;
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attr` is as large as it says.
    let fd = unsafe {
        perf_event_open_sys::perf_event_open(&mut attr, THIS_THREAD, ANY_CPU, NO_GROUP, flags)
    };
    if fd < 0 {
        return Err(std::io::Error::last_os_error()).context("opening a task clock");
    }
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
