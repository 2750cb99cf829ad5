//! Opens counters as another user of the PMU would, to compete with the agent.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Result, ensure};
use perf_event_open_sys::bindings::{
    PERF_COUNT_HW_INSTRUCTIONS, PERF_FLAG_FD_CLOEXEC, perf_event_attr,
};

// Special values of the arguments of `perf_event_open`.
const THIS_TASK: i32 = 0;
const ANY_TASK: i32 = -1;
const ANY_CPU: i32 = -1;
const NO_LEADER: i32 = -1;

/// Takes `count` of CPU 0's general counters, as one group.
pub fn hold_counters(count: usize, pinned: bool) -> Result<Vec<OwnedFd>> {
    let mut fds = Vec::new();
    for _ in 0..count {
        // Only the leader of a group may be pinned.
        let leader = fds.first();
        fds.push(count_instructions(ANY_TASK, 0, leader, pinned && leader.is_none())?);
    }
    Ok(fds)
}

/// A pinned counter that follows a task, as `perf stat -e instructions:D` opens.
pub fn follow_task(pid: u32) -> Result<OwnedFd> {
    count_instructions(pid.cast_signed(), ANY_CPU, None, true)
}

/// A counter's value, or `None` once a pinned counter is in its error state.
pub fn read(counter: &OwnedFd) -> Result<Option<u64>> {
    let mut count = [0; 8];
    if rustix::io::read(counter, &mut count)? == 0 {
        return Ok(None);
    }
    Ok(Some(u64::from_ne_bytes(count)))
}

/// Whether this machine has a PMU that counts instructions.
pub fn is_present() -> bool {
    const ITERATIONS: u64 = 100_000;
    let Ok(counter) = count_instructions(THIS_TASK, ANY_CPU, None, false) else { return false };
    for iteration in 0..ITERATIONS {
        std::hint::black_box(iteration);
    }
    read(&counter).is_ok_and(|count| count >= Some(ITERATIONS))
}

fn count_instructions(
    pid: i32,
    cpu: i32,
    leader: Option<&OwnedFd>,
    pinned: bool,
) -> Result<OwnedFd> {
    let mut attr = perf_event_attr::default();
    attr.size = size_of_val(&attr) as u32;
    attr.config = PERF_COUNT_HW_INSTRUCTIONS.into();
    attr.set_pinned(pinned.into());
    let leader = leader.map_or(NO_LEADER, AsRawFd::as_raw_fd);
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attr` is as large as it says.
    let fd = unsafe { perf_event_open_sys::perf_event_open(&mut attr, pid, cpu, leader, flags) };
    ensure!(fd >= 0, std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
