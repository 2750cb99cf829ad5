//! Starts the `load` binary's workloads, and reads the kernel's own account of them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::{binary, wait_until};

/// A child process that is killed when this goes.
pub struct Process(pub Child);

/// The time per switch in the median lap of `load ping-pong` or `load ring`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pace {
    pub ns: f64,
    /// In units of a round trip through a pipe with no switch, timed just after.
    pub yardsticks: f64,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.spawn().with_context(|| format!("starting {command:?}"))?;
        Ok(Self(child))
    }

    /// `load ARGS`, which enters `cgroup` before it is executed.
    pub fn load(cgroup: &Cgroup, args: &str) -> Result<Self> {
        let mut command = Command::new(binary("load"));
        command.args(args.split(' ')).stdout(Stdio::piped());
        Self::spawn_in(cgroup, command)
    }

    pub fn spawn_in(cgroup: &Cgroup, mut command: Command) -> Result<Self> {
        Self::spawn(enter(cgroup, &mut command)?)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    /// Waits for a successful end, and returns what it printed.
    pub fn finish(mut self) -> Result<String> {
        let mut output = String::new();
        self.0.stdout.take().context("no output")?.read_to_string(&mut output)?;
        let status = self.0.wait()?;
        ensure!(status.success(), "a workload failed: {status}");
        Ok(output.trim().to_owned())
    }

    pub fn pace(self) -> Result<Pace> {
        Ok(serde_json::from_str(&self.finish()?)?)
    }

    /// Waits for the line with which a workload says that it is ready.
    pub fn ready(mut self) -> Result<Self> {
        let mut line = String::new();
        BufReader::new(self.0.stdout.take().context("no output")?).read_line(&mut line)?;
        ensure!(!line.is_empty(), "a workload failed to start");
        Ok(self)
    }

    /// Stops every thread, so that the kernel's figures for them stand still.
    pub fn freeze(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        self.wait_for_stop()
    }

    pub fn wait_for_stop(&self) -> Result<()> {
        let stopped = |stat: &String| stat.contains(") T ");
        wait_until("a process to stop", || Ok(self.read_threads("stat")?.iter().all(stopped)))
    }

    /// Leaves it unreaped, so that the kernel's figures for it can still be read.
    pub fn wait_for_exit(&self) -> Result<()> {
        let ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.0)), ended)?;
        Ok(())
    }

    pub fn threads(&self) -> Result<Vec<u32>> {
        let entries = fs::read_dir(format!("/proc/{}/task", self.pid()))?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().parse()?)).collect()
    }

    /// The sum of the threads' `schedstat` waits.
    pub fn wait_s(&self) -> Result<f64> {
        self.read_threads("schedstat")?.iter().map(|text| schedstat_wait_s(text)).sum()
    }

    /// The sum of the threads' `schedstat` run times.
    pub fn cpu_s(&self) -> Result<f64> {
        let run_s =
            |text: &String| Ok(text.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9);
        self.read_threads("schedstat")?.iter().map(run_s).sum()
    }

    /// The sum of a field of the threads' `status`.
    pub fn status_sum(&self, key: &str) -> Result<f64> {
        let of_thread =
            |tid| crate::host::field(format!("/proc/{}/task/{tid}/status", self.pid()), key);
        self.threads()?.into_iter().map(of_thread).sum()
    }

    fn read_threads(&self, file: &str) -> Result<Vec<String>> {
        let read = |tid| Ok(fs::read_to_string(format!("/proc/{}/task/{tid}/{file}", self.pid()))?);
        self.threads()?.into_iter().map(read).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has been reaped already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Has the command's process enter `cgroup` before it is executed.
pub fn enter<'a>(cgroup: &Cgroup, command: &'a mut Command) -> Result<&'a mut Command> {
    for dir in cgroup.v1_twin.iter().chain([&cgroup.dir]) {
        let procs = File::options().write(true).open(dir.join("cgroup.procs"))?;
        let enter = move || {
            // Reading this clock makes the kernel charge the time so far to the old cgroup.
            let _ = clock_gettime(ClockId::ThreadCPUTime);
            (&procs).write_all(b"0")
        };
        // SAFETY: the closure makes two system calls and does not allocate.
        unsafe { command.pre_exec(enter) };
    }
    Ok(command)
}

pub fn schedstat_wait_s(schedstat: &str) -> Result<f64> {
    Ok(schedstat.split(' ').nth(1).context("a short schedstat")?.parse::<f64>()? / 1e9)
}

/// Keeps a thread on one CPU. `None` is the calling thread.
pub fn pin(thread: Option<Pid>, cpu: usize) -> std::io::Result<()> {
    let mut set = rustix::thread::CpuSet::new();
    set.set(cpu);
    Ok(rustix::thread::sched_setaffinity(thread, &set)?)
}

/// Makes the calling thread real-time, so that only a higher priority can displace it.
pub fn set_fifo(priority: i32) -> std::io::Result<()> {
    set_policy(libc::SCHED_FIFO, priority)
}

pub fn set_policy(policy: i32, sched_priority: i32) -> std::io::Result<()> {
    let param = libc::sched_param { sched_priority };
    // SAFETY: `param` is valid for the call.
    match unsafe { libc::sched_setscheduler(0, policy, &param) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Uses this much CPU time in `cgroup`, and returns once the process has exited.
pub fn burn(cgroup: &Cgroup, ms: u32) -> Result<()> {
    Process::load(cgroup, &format!("burn {ms}000"))?.finish()?;
    Ok(())
}
