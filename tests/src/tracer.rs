//! Measures waits from the scheduler's own wakeup and switch events, through ftrace.
//! It shares neither code nor data with the agent.

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::ptr::null;

use anyhow::{Context, Result, ensure};

/// A trace instance of our own, on a mount that nothing else can see.
pub struct Tracer {
    instance: PathBuf,
    _mount: OwnedFd,
}

impl Tracer {
    /// Traces the tasks named `load`.
    pub fn start() -> Result<Self> {
        let mount = mount_tracefs().context("mounting tracefs")?;
        let fd = mount.as_raw_fd();
        let pid = std::process::id();
        let instance = PathBuf::from(format!("/proc/self/fd/{fd}/instances/cgmeter-test-{pid}"));
        fs::create_dir(&instance)?;
        let tracer = Self { instance, _mount: mount };
        for (file, value) in [
            ("buffer_size_kb", "8192"),
            ("trace_clock", "mono"),
            ("events/sched/sched_switch/filter", r#"prev_comm == "load" || next_comm == "load""#),
            ("events/sched/sched_wakeup/filter", r#"comm == "load""#),
            ("events/sched/sched_switch/enable", "1"),
            ("events/sched/sched_wakeup/enable", "1"),
            ("events/sched/sched_wakeup_new/enable", "1"),
        ] {
            fs::write(tracer.instance.join(file), value).context(file)?;
        }
        Ok(tracer)
    }

    /// Stops tracing, and returns each wait of `threads` in seconds.
    pub fn waits_s(&self, threads: &[u32]) -> Result<Vec<f64>> {
        fs::write(self.instance.join("tracing_on"), "0")?;
        let mut runnable_since_s = HashMap::new();
        let mut running = Vec::new();
        let mut waits_s = Vec::new();
        for line in fs::read_to_string(self.instance.join("trace"))?.lines() {
            let Some((head, event)) = line.split_once(": sched_") else { continue };
            let now_s: f64 = head.rsplit(' ').next().context("no timestamp")?.parse()?;
            let value = |key| event.split(' ').find_map(|word| word.strip_prefix(key));
            let traced_tid = |key| value(key)?.parse().ok().filter(|tid| threads.contains(tid));
            // Only a wakeup has `pid`. A task that is woken before it has left its CPU does not wait.
            if let Some(tid) = traced_tid("pid=")
                && !running.contains(&tid)
            {
                runnable_since_s.entry(tid).or_insert(now_s);
            }
            if let Some(tid) = traced_tid("prev_pid=") {
                running.retain(|other| *other != tid);
                runnable_since_s.remove(&tid);
                let is_still_runnable =
                    value("prev_state=").is_some_and(|state| state.starts_with('R'));
                if is_still_runnable {
                    runnable_since_s.insert(tid, now_s);
                }
            }
            if let Some(tid) = traced_tid("next_pid=") {
                running.push(tid);
                if let Some(since_s) = runnable_since_s.remove(&tid) {
                    waits_s.push(now_s - since_s);
                }
            }
        }
        Ok(waits_s)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        if let Err(err) = fs::remove_dir(&self.instance) {
            eprintln!("the trace instance remains: {err}");
        }
    }
}

fn mount_tracefs() -> Result<OwnedFd> {
    const CLOEXEC: u32 = 1;
    const FSCONFIG_CMD_CREATE: u32 = 6;
    let own = |fd: libc::c_long| {
        ensure!(fd >= 0, std::io::Error::last_os_error());
        // SAFETY: the descriptor is new.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    };
    // SAFETY: the only pointers are a C string and two nulls.
    unsafe {
        let context = own(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), CLOEXEC))?;
        let fd = context.as_raw_fd();
        let none = null::<u8>();
        libc::syscall(libc::SYS_fsconfig, fd, FSCONFIG_CMD_CREATE, none, none, 0);
        own(libc::syscall(libc::SYS_fsmount, fd, CLOEXEC, 0))
    }
}
