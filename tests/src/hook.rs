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

// Commands of `bpf(2)`.
const MAP_LOOKUP_ELEM: i32 = 1;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const RAW_TRACEPOINT_OPEN: i32 = 17;

// Where the name is in a `bpf_map_info`, and in a `bpf_prog_info`.
const MAP_NAME_OFFSET: usize = 24;
const PROGRAM_NAME_OFFSET: usize = 64;

/// A program that returns at once: the least that anything on `sched_switch` can cost.
pub struct EmptyProgram(OwnedFd);

/// The programs of an agent that has been killed, and all that they use.
pub struct AgentPrograms {
    /// The programs that the agent had attached to the scheduler's tracepoints.
    programs: Vec<OwnedFd>,
    /// The map of each CPU's state.
    cpus: OwnedFd,
    /// The agent's other maps, programs and links.
    others: Vec<OwnedFd>,
    /// Each CPU's state as of `detached_at`.
    states: Vec<CpuState>,
    detached_at: Instant,
}

impl EmptyProgram {
    pub fn load() -> Result<Self> {
        const RAW_TRACEPOINT: u32 = 17;
        // `r0 = 0` and `exit`.
        let code = [[0xb7_u8, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
        let attr =
            [pair(RAW_TRACEPOINT, code.len() as u32), code.as_ptr() as u64, c"GPL".as_ptr() as u64];
        Ok(Self(open(PROG_LOAD, attr).context("loading an empty program")?))
    }

    /// The program stays attached until the returned link is dropped.
    pub fn attach(&self, tracepoint: &CStr) -> Result<OwnedFd> {
        attach(&self.0, tracepoint.as_ptr() as u64)
    }
}

impl AgentPrograms {
    /// Keeps an agent's programs and maps, and ends the agent.
    pub fn take_from(agent: Agent) -> Result<Self> {
        let mut files = copy_bpf_descriptors(&agent)?;
        drop(agent);
        let links = files.extract_if(.., |(info, _)| info.contains("tp_name:\tsched_"));
        let prog_id =
            |info: &str| info.lines().find(|line| line.starts_with("prog_id")).map(String::from);
        let attached_ids: Vec<_> = links.map(|(info, _)| prog_id(&info)).collect();
        let programs = files.extract_if(.., |(info, _)| attached_ids.contains(&prog_id(info)));
        let programs: Vec<_> = programs.map(|(_, fd)| fd).collect();
        ensure!(!programs.is_empty(), "the agent has no program on the scheduler");
        let cpus = take_map_of_cpus(&mut files)?;
        let others = files.into_iter().map(|(_, fd)| fd).collect();
        Ok(Self { states: read_states(&cpus), programs, cpus, others, detached_at: Instant::now() })
    }

    /// Runs `work` with the programs attached. The overhead budget earns no credit for the time
    /// since the last `work` ended.
    pub fn attached<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _links = self.attach()?;
        let detached_ns = self.detached_at.elapsed().as_nanos() as u64;
        for state in &mut self.states {
            state.budget.window_start_rq_ns += detached_ns;
        }
        self.write_states(&self.states)?;
        let result = work();
        self.states = read_states(&self.cpus);
        self.detached_at = Instant::now();
        result
    }

    /// Runs `work` with the programs attached and no window on the full path, so that only their
    /// fixed cost remains.
    pub fn attached_never_sampling<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _links = self.attach()?;
        self.write_states(&vec![CpuState::never_sampling(); self.states.len()])?;
        work()
    }

    /// Attaches a program that the agent had loaded but not attached, until the link is dropped.
    pub fn attach_unused(&self, name: &str) -> Result<OwnedFd> {
        let has_the_name =
            |fd: &&OwnedFd| name_of(fd, PROGRAM_NAME_OFFSET).is_ok_and(|found| found == name);
        let program = self.others.iter().find(has_the_name);
        attach(program.with_context(|| format!("the agent has no unused `{name}`"))?, 0)
    }

    /// Attaching can take as long as an RCU grace period.
    fn attach(&self) -> Result<Vec<OwnedFd>> {
        self.programs.iter().map(|program| attach(program, 0)).collect()
    }

    fn write_states(&self, states: &[CpuState]) -> Result<()> {
        for (cpu, state) in (0..).zip(states) {
            element(MAP_UPDATE_ELEM, &self.cpus, cpu, &mut state.clone())?;
        }
        Ok(())
    }
}

/// How many switches a running agent has missed, on all CPUs.
pub fn missed_switches(agent: &Agent) -> Result<u64> {
    let cpus = take_map_of_cpus(&mut copy_bpf_descriptors(agent)?)?;
    Ok(read_states(&cpus).iter().map(|state| state.missed_switches).sum())
}

fn take_map_of_cpus(files: &mut Vec<(String, OwnedFd)>) -> Result<OwnedFd> {
    let index = files.iter().position(|(info, fd)| {
        info.contains("map_type") && name_of(fd, MAP_NAME_OFFSET).is_ok_and(|name| name == "CPUS")
    });
    Ok(files.remove(index.context("the agent has no map of the CPUs")?).1)
}

/// Duplicates the descriptors of an agent's maps, programs and links, each with its `fdinfo`.
fn copy_bpf_descriptors(agent: &Agent) -> Result<Vec<(String, OwnedFd)>> {
    let pidfd = pidfd_open(Pid::from_child(&agent.process.0), PidfdFlags::empty())?;
    let mut files = Vec::new();
    for entry in fs::read_dir(format!("/proc/{}/fdinfo", agent.process.pid()))? {
        let entry = entry?;
        // The agent may have closed the file meanwhile.
        let Ok(info) = fs::read_to_string(entry.path()) else { continue };
        if info.contains("map_id") || info.contains("prog_id") {
            let number = entry.file_name().to_string_lossy().parse()?;
            files.push((info, pidfd_getfd(&pidfd, number, PidfdGetfdFlags::empty())?));
        }
    }
    Ok(files)
}

/// The name of a map or a program, whose description has it at `offset`. Given another kind of
/// object, it returns some other part of the description, or fails.
fn name_of(object: &OwnedFd, offset: usize) -> Result<String> {
    // The description is read only as far as the end of the name.
    const NAME_BYTES: usize = 16;
    let mut info = vec![0_u8; offset + NAME_BYTES];
    let fd_and_length = pair(object.as_raw_fd() as u32, info.len() as u32);
    bpf(OBJ_GET_INFO_BY_FD, [fd_and_length, info.as_mut_ptr() as u64, 0])?;
    Ok(CStr::from_bytes_until_nul(&info[offset..])?.to_str()?.to_owned())
}

fn read_states(map: &OwnedFd) -> Vec<CpuState> {
    let read = |cpu| {
        let mut state = CpuState::zeroed();
        element(MAP_LOOKUP_ELEM, map, cpu, &mut state).ok().map(|_| state)
    };
    (0..).map_while(read).collect()
}

/// Looks up or updates one CPU's element of the map.
fn element(command: i32, map: &OwnedFd, cpu: u32, state: &mut CpuState) -> io::Result<i32> {
    let key = &raw const cpu as u64;
    let value = std::ptr::from_mut(state) as u64;
    bpf(command, [pair(map.as_raw_fd() as u32, 0), key, value])
}

/// `name` is the address of the tracepoint's name, or zero for a program that was loaded for one
/// tracepoint.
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
