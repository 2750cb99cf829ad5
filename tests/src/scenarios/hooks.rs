//! What attaching hooks does to a host, and what becomes of the agent when some are refused.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::interrupts::{Received, sent, start};
use super::kernels::{BPF_PROG_GET_FD_BY_ID, describe};
use crate::agent::{Agent, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin};
use crate::{binary, close, host, wait_until};

const MAX_STACK: &str = "/proc/sys/kernel/perf_event_max_stack";

/// What an idle CPU gets from the kernel itself in a few seconds, at most.
const KERNELS_OWN_INTERRUPTS: f64 = 3.0;

/// A workload that stalls at its `memory.high`, which calls for a closer look.
struct Stalled {
    _load: Process,
    cgroup: Cgroup,
}

/// The guest has `isolcpus=1`, so that few interrupts on that CPU are not the agent's.
pub fn a_look_is_counted_and_leaves_nothing_held() -> Result<()> {
    let agent = start("-e cs --interval 500ms --interrupt-isolated-cpus")?;
    let free_sysctl = || wait_until(MAX_STACK, || Ok(host::reconfigure(MAX_STACK, "100").is_ok()));
    free_sysctl()?;
    let standing_links = agent.hooks()?;
    let reads_before = sent("read")?;
    let received = Received::during(|| {
        let stalled = Stalled::start()?;
        wait_until("a closer look", || Ok(agent.hooks()? > standing_links))?;
        drop(stalled);
        // Another look may follow, and the metrics are as of the last interval.
        wait_until("the looks to be over and counted", || {
            let (patches, reads) = (sent("patch")?, sent("read")?);
            wait_until("more intervals", || Ok(sent("read")? >= reads + 3.0))?;
            Ok(sent("patch")? == patches && agent.hooks()? == standing_links)
        })
    })?;
    let reads = sent("read")? - reads_before;
    // The count of reads can be an interval off, and the kernel frees a program a moment later.
    close("interrupts for patches", sent("patch")?, received.total() - reads, 10.0)?;
    free_sysctl()?;
    let log = agent.stop()?.stderr;
    ensure!(!log.contains("warning"), "{log}");
    Ok(())
}

/// Linux 6.1 refuses to attach a program twice, so this attaches one of the agent's before it can.
pub fn a_look_goes_on_without_one_hook() -> Result<()> {
    /// Those on interrupts, softirqs and wakeups.
    const OTHER_HOOKS: usize = 8;
    let agent = Agent::stat("-e cs --interrupt-isolated-cpus")?;
    let standing_links = agent.hooks()?;
    let _taken = attach_program_of(&agent, "block_rq_complete")?;
    let _stalled = Stalled::start()?;
    wait_until("the other hooks", || Ok(agent.hooks()? == standing_links + OTHER_HOOKS))?;
    agent.stop()?.said_once(&["cannot see who uses a disk", "`block_rq_complete`"])
}

pub fn optional_programs_may_be_missing() -> Result<()> {
    let why_without = |programs: &[&str]| {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join("cgmeter");
        fs::write(&path, binary_without(programs)?)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        let cgroup = Cgroup::fresh()?;
        let mut why = Command::new(path);
        why.args(["why", &cgroup.path, "--include", &cgroup.path]);
        why.args("--duration 100ms -e cs --format json".split(' '));
        let answer: Value = serde_json::from_str(&output(&mut why)?.succeeded()?.stdout)?;
        println!("without {programs:?}: {}", answer["notes"]);
        anyhow::Ok(answer)
    };
    let says = |answer: &Value, words: &str| answer["notes"].to_string().contains(words);

    let answer = why_without(&["list_active"])?;
    ensure!(says(&answer, "`list_active`") && says(&answer, "covers only waits"), "{answer}");
    let answer = why_without(&["sample_stacks"])?;
    ensure!(
        says(&answer, "waits for replies. It does not cover: ") && says(&answer, "file locks."),
        "{answer}"
    );
    ensure!(answer["evidence"]["blocked_s"].is_null(), "{answer}");
    Ok(())
}

/// The guest has `isolcpus=1`. A stall calls for a look, and a live `why` takes one throughout.
pub fn looks_spare_an_isolated_cpu() -> Result<()> {
    pin(None, 0)?;
    let agent = Agent::stat("-e cs --interval 500ms")?;
    let stalled = Stalled::start()?;
    let received = Received::during(|| stalled.wait_for_cause(&agent))?;
    expect_quiet(&received)?;
    agent.stop()?;

    let flags = "--duration 10m --format json -e cpu-clock --progress-event cpu-clock";
    let why = Agent::start(&mut cgmeter(&format!("why {} {flags}", stalled.cgroup.path)))?;
    expect_quiet(&Received::over(Duration::from_secs(3))?)?;
    let answer: Value = serde_json::from_str(&why.stop()?.stdout)?;
    ensure!(answer["evidence"]["blocked_s"].is_number(), "it took no look: {answer}");
    Ok(())
}

/// The partition is made while the agent runs. The kernel lists such CPUs from Linux 6.8.
pub fn an_isolated_partition_is_spared() -> Result<()> {
    pin(None, 0)?;
    let partition = Cgroup::controlled("cpuset")?;
    let agent = Agent::stat("-e cs --interval 500ms")?;
    partition.write("cpuset.cpus", 1)?;
    partition.write("cpuset.cpus.partition", "isolated")?;
    wait_until("the warning", || Ok(agent.log().contains("isolated (1)")))?;
    let stalled = Stalled::start()?;
    expect_quiet(&Received::during(|| stalled.wait_for_cause(&agent))?)?;

    drop(stalled);
    partition.write("cpuset.cpus.partition", "member")?;
    let received = Received::during(|| agent.wait_intervals(6))?;
    ensure!(received.total() >= 5.0, "it is still spared");
    Ok(())
}

impl Stalled {
    fn start() -> Result<Self> {
        let cgroup = Cgroup::metered()?;
        cgroup.write("memory.high", "16M")?;
        Ok(Self { _load: Process::load(&cgroup, "grow 64")?, cgroup })
    }

    /// Waits until a look has found the limit.
    fn wait_for_cause(&self, agent: &Agent) -> Result<()> {
        wait_until("the cause of the stall", || {
            let is_explained =
                |line: &str| line.contains(&self.cgroup.path) && line.contains("\"limit\"");
            Ok(agent.printed().lines().any(is_explained))
        })
    }
}

fn expect_quiet(received: &Received) -> Result<()> {
    println!("the isolated CPU had {} interrupts", received.total());
    ensure!(received.total() <= KERNELS_OWN_INTERRUPTS, "that is more than the kernel sends");
    Ok(())
}

/// The agent's binary, with these programs renamed in its BPF object so that they cannot be loaded.
fn binary_without(programs: &[&str]) -> Result<Vec<u8>> {
    let mut bytes = fs::read(binary("cgmeter"))?;
    for program in programs {
        let name = format!("\0{program}\0");
        let places = Vec::from_iter(memchr::memmem::find_iter(&bytes, &name));
        ensure!(!places.is_empty(), "the binary has no `{program}`");
        for at in places {
            bytes[at + 1] = b'x';
        }
    }
    Ok(bytes)
}

/// Attaches the agent's program of this name to its tracepoint, until the descriptor is dropped.
fn attach_program_of(agent: &Agent, name: &str) -> Result<OwnedFd> {
    const BPF_RAW_TRACEPOINT_OPEN: libc::c_int = 17;
    /// Where the name is in `bpf_prog_info`, in 32-bit words. It is cut to 15 bytes.
    const NAME: usize = 16;
    #[repr(C)]
    struct Request(u64, libc::c_int, u32);
    let wanted = name.as_bytes().get(..15).context("a short name")?;
    for id in agent.fdinfo("prog_id:")? {
        let mut info = [0_u32; NAME + 4];
        let program = describe(BPF_PROG_GET_FD_BY_ID, id as u32, &mut info)?;
        let found = Vec::from_iter(info[NAME..].iter().flat_map(|word| word.to_ne_bytes()));
        if found.starts_with(wanted) {
            let request = Request(0, program.as_raw_fd(), 0);
            let size = size_of::<Request>();
            // SAFETY: the call only reads `request`, and returns a new descriptor.
            unsafe {
                let fd =
                    libc::syscall(libc::SYS_bpf, BPF_RAW_TRACEPOINT_OPEN, &raw const request, size);
                ensure!(fd >= 0, io::Error::last_os_error());
                return Ok(OwnedFd::from_raw_fd(fd as libc::c_int));
            }
        }
    }
    bail!("the agent has no program `{name}`")
}
