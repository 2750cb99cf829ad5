//! Programs on the scheduler's tracepoints that can be attached for milliseconds at a time. Starting
//! an agent takes too long for that, and a machine's speed drifts meanwhile.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Instant;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use cgmeter_abi::CpuState;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::agent::Agent;

const MAP_LOOKUP_ELEM: i32 = 1;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const RAW_TRACEPOINT_OPEN: i32 = 17;

/// A program that returns at once: the least that anything on `sched_switch` can cost.
pub struct EmptyProgram(OwnedFd);

/// The programs of an agent that has been killed, and all that they use.
pub struct AgentPrograms {
    programs: Vec<OwnedFd>,
    cpus: OwnedFd,
    others: Vec<OwnedFd>,
    states: Vec<CpuState>,
    detached_at: Instant,
}

impl EmptyProgram {
    pub fn load() -> Result<Self> {
        const RAW_TRACEPOINT: u32 = 17;
        // `r0 = 0` and `exit`.
        let code = [[0xb7_u8, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
        let attr = [pair(RAW_TRACEPOINT, 2), code.as_ptr() as u64, c"GPL".as_ptr() as u64];
        Ok(Self(open(PROG_LOAD, attr).context("loading an empty program")?))
    }

    /// It stays until the link is dropped.
    pub fn attach(&self, tracepoint: &CStr) -> Result<OwnedFd> {
        attach(&self.0, tracepoint.as_ptr() as u64)
    }
}

impl AgentPrograms {
    pub fn take_from(agent: Agent) -> Result<Self> {
        let pidfd = pidfd_open(Pid::from_child(&agent.process.0), PidfdFlags::empty())?;
        let mut files = Vec::new();
        for entry in fs::read_dir(format!("/proc/{}/fdinfo", agent.process.pid()))? {
            let entry = entry?;
            // It may have closed a file of its own meanwhile.
            let Ok(info) = fs::read_to_string(entry.path()) else { continue };
            if info.contains("map_id") || info.contains("prog_id") {
                let number = entry.file_name().to_string_lossy().parse()?;
                files.push((info, pidfd_getfd(&pidfd, number, PidfdGetfdFlags::empty())?));
            }
        }
        drop(agent);
        let links = files.extract_if(.., |(info, _)| info.contains("tp_name:\tsched_"));
        let id =
            |info: &str| info.lines().find(|line| line.starts_with("prog_id")).map(String::from);
        let hooked: Vec<_> = links.map(|(info, _)| id(&info)).collect();
        let programs = files.extract_if(.., |(info, _)| hooked.contains(&id(info)));
        let programs: Vec<_> = programs.map(|(_, fd)| fd).collect();
        ensure!(!programs.is_empty(), "the agent has no program on the scheduler");
        let size = format!("value_size:\t{}\n", size_of::<CpuState>());
        let at = files.iter().position(|(info, _)| info.contains(&size));
        let (_, cpus) = files.remove(at.context("the agent has no map of the CPUs")?);
        let others = files.into_iter().map(|(_, fd)| fd).collect();
        Ok(Self { states: read_states(&cpus), programs, cpus, others, detached_at: Instant::now() })
    }

    /// The budget earns nothing for the time since the last `work` ended.
    pub fn attached<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _links = self.attach()?;
        let detached_ns = self.detached_at.elapsed().as_nanos() as u64;
        self.states.iter_mut().for_each(|state| state.budget.window_start_rq_ns += detached_ns);
        self.write(&self.states)?;
        let result = work();
        (self.states, self.detached_at) = (read_states(&self.cpus), Instant::now());
        result
    }

    /// With no window of the full path, which leaves the fixed cost.
    pub fn attached_never_sampling<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _links = self.attach()?;
        self.write(&vec![CpuState::never_sampling(); self.states.len()])?;
        work()
    }

    /// Attaches one that the agent had loaded and not attached, until the link is dropped.
    pub fn attach_unused(&self, name: &str) -> Result<OwnedFd> {
        let program = self.others.iter().find(|it| program_name(it).is_ok_and(|it| it == name));
        attach(program.with_context(|| format!("the agent has no unused `{name}`"))?, 0)
    }

    /// It can take as long as an RCU grace period.
    fn attach(&self) -> Result<Vec<OwnedFd>> {
        self.programs.iter().map(|program| attach(program, 0)).collect()
    }

    fn write(&self, states: &[CpuState]) -> Result<()> {
        for (cpu, state) in (0..).zip(states) {
            element(MAP_UPDATE_ELEM, &self.cpus, cpu, &mut state.clone())?;
        }
        Ok(())
    }
}

/// For a map, it is some other part of its description.
fn program_name(program: &OwnedFd) -> Result<String> {
    // The start of a `bpf_prog_info`, which ends with the name.
    let mut info = [0_u8; 80];
    bpf(OBJ_GET_INFO_BY_FD, [pair(program.as_raw_fd() as u32, 80), info.as_mut_ptr() as u64, 0])?;
    Ok(CStr::from_bytes_until_nul(&info[64..])?.to_str()?.to_owned())
}

fn read_states(map: &OwnedFd) -> Vec<CpuState> {
    let read = |cpu| {
        let mut state = CpuState::zeroed();
        element(MAP_LOOKUP_ELEM, map, cpu, &mut state).ok().map(|_| state)
    };
    (0..).map_while(read).collect()
}

fn element(command: i32, map: &OwnedFd, cpu: u32, state: &mut CpuState) -> io::Result<i32> {
    let (key, value) = (&raw const cpu as u64, std::ptr::from_mut(state) as u64);
    bpf(command, [pair(map.as_raw_fd() as u32, 0), key, value])
}

/// A program that was loaded for one tracepoint needs no name.
fn attach(program: &OwnedFd, name: u64) -> Result<OwnedFd> {
    let attr = [name, pair(program.as_raw_fd() as u32, 0), 0];
    open(RAW_TRACEPOINT_OPEN, attr).context("attaching a program")
}

/// Two 32-bit fields of a `bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    bytemuck::cast([first, second])
}

fn open(command: i32, attr: [u64; 3]) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor.
    bpf(command, attr).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn bpf(command: i32, attr: [u64; 3]) -> io::Result<i32> {
    // SAFETY: each caller passes the start of its command's `bpf_attr`, with live addresses.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw const attr, size_of_val(&attr)) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
