//! Plays another user of the PMU.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Result, ensure};
use perf_event_open_sys::bindings::perf_event_attr;

/// Takes `count` of CPU 0's general counters, as one group.
pub fn hold_counters(count: usize, pinned: bool) -> Result<Vec<OwnedFd>> {
    let mut fds = Vec::new();
    for _ in 0..count {
        fds.push(count_instructions((-1, 0), fds.first(), pinned && fds.is_empty())?);
    }
    Ok(fds)
}

/// A pinned counter that follows a task, as `perf stat -e instructions:D` opens.
pub fn follow_task(pid: u32) -> Result<OwnedFd> {
    count_instructions((pid.cast_signed(), -1), None, true)
}

/// `None` once a pinned counter is in its error state.
pub fn read(counter: &OwnedFd) -> Result<Option<u64>> {
    let mut count = [0; 8];
    Ok((rustix::io::read(counter, &mut count)? != 0).then(|| u64::from_ne_bytes(count)))
}

/// Whether this machine has a PMU that counts instructions.
pub fn is_present() -> bool {
    count_instructions((0, -1), None, false).is_ok_and(|counter| {
        (0..100_000).for_each(|turn| _ = std::hint::black_box(turn));
        read(&counter).is_ok_and(|count| count >= Some(100_000))
    })
}

fn count_instructions(
    (pid, cpu): (i32, i32),
    leader: Option<&OwnedFd>,
    pinned: bool,
) -> Result<OwnedFd> {
    let mut attr = perf_event_attr::default();
    (attr.size, attr.config) = (size_of_val(&attr) as u32, 1);
    attr.set_pinned(pinned.into());
    let (leader, cloexec) = (leader.map_or(-1, AsRawFd::as_raw_fd), 8);
    // SAFETY: `attr` is as large as it says.
    let fd = unsafe { perf_event_open_sys::perf_event_open(&mut attr, pid, cpu, leader, cloexec) };
    ensure!(fd >= 0, std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
