//! The kernel's own account of the time that BPF programs run for.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use anyhow::{Context, Result};

use crate::agent::Agent;
use crate::host;

/// Times the programs of one agent. The kernel keeps its statistics only while this exists.
pub struct ProgramTimer {
    program_ids: Vec<u32>,
    _enabled: OwnedFd,
}

#[derive(Clone, Copy, Default)]
pub struct ProgramRuns {
    pub count: f64,
    pub time_ns: f64,
}

impl ProgramTimer {
    pub fn start(agent: &Agent) -> Result<Self> {
        const BPF_ENABLE_STATS: libc::c_int = 32;
        const BPF_STATS_RUN_TIME: u32 = 0;
        let program_ids = agent.fdinfo("prog_id:")?.into_iter().map(|id| id as u32).collect();
        let attr = BPF_STATS_RUN_TIME;
        // SAFETY: the command only reads `attr`, which is as large as the call says.
        let fd = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &raw const attr, size_of_val(&attr))
        };
        if fd < 0 {
            return Err(std::io::Error::last_os_error()).context("enabling BPF statistics");
        }
        // SAFETY: the descriptor is new.
        Ok(Self { program_ids, _enabled: unsafe { OwnedFd::from_raw_fd(fd as RawFd) } })
    }

    /// The sums so far, over those of the agent's programs that this process has taken over.
    pub fn read(&self) -> Result<ProgramRuns> {
        // By id, since a program can have more than one descriptor.
        let mut programs = BTreeMap::new();
        for entry in fs::read_dir("/proc/self/fdinfo")? {
            let path = entry?.path();
            let field = |key| host::field(&path, key);
            if let Ok(id) = field("prog_id:")
                && self.program_ids.contains(&(id as u32))
                && let Ok(time_ns) = field("run_time_ns:")
            {
                programs.insert(id as u32, ProgramRuns { count: field("run_cnt:")?, time_ns });
            }
        }
        Ok(ProgramRuns {
            count: programs.values().map(|runs| runs.count).sum(),
            time_ns: programs.values().map(|runs| runs.time_ns).sum(),
        })
    }
}

impl ProgramRuns {
    pub fn since(self, earlier: Self) -> Self {
        Self { count: self.count - earlier.count, time_ns: self.time_ns - earlier.time_ns }
    }

    pub fn mean_ns(self) -> f64 {
        self.time_ns / self.count
    }
}
