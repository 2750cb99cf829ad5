//! Hosts with many possible CPUs, of which few are online.

use anyhow::{Result, ensure};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::agent::{Agent, cgmeter};
use crate::cgroup::Cgroup;
use crate::load::{Process, enter};
use crate::{host, wait_until};

/// With these, the agent loads the programs that sample progress too.
const WITH_PROGRESS: &str = "-e cpu-clock --progress-event cpu-clock";

/// Only a live `why` has every program loaded at once.
pub fn the_verifier_has_room() -> Result<()> {
    let why = format!("why --duration 10m {WITH_PROGRESS} --source tasks,block");
    check_verifier(&Agent::start(&mut cgmeter(&why))?, 30)
}

pub fn possible_cpus_cost_little() -> Result<()> {
    const MOST_MIB: f64 = 64.0;
    let cgroup = Cgroup::metered()?;
    let mut run =
        cgmeter(&format!("run --listen 127.0.0.1:0 --interrupt-isolated-cpus {WITH_PROGRESS}"));
    let agent = Agent::start(enter(&cgroup, &mut run)?)?;
    check_verifier(&agent, 25)?;
    let kernel_mib = cgroup.kernel_mib()?;
    let resident_mib = agent.peak_resident_mib()?;
    println!("{kernel_mib:.1} MiB in the kernel, and at most {resident_mib:.1} resident");
    ensure!(kernel_mib.max(resident_mib) <= MOST_MIB, "that is over {MOST_MIB} MiB");
    let log = agent.stop()?.stderr;
    ensure!(!log.contains("warning"), "{log}");
    Ok(())
}

/// The kernel refuses a program once its verifier has gone through a million instructions. The bound
/// is far below that, since the count differs from kernel to kernel.
fn check_verifier(agent: &Agent, least_programs: usize) -> Result<()> {
    const MOST_INSTRUCTIONS: f64 = 125_000.0;
    let mut counts = agent.fdinfo("verified_insns:")?;
    counts.sort_by(|a, b| b.total_cmp(a));
    println!("the verifier went through {counts:?}");
    ensure!(counts.len() >= least_programs, "some programs are missing: {}", agent.log());
    ensure!(!agent.log().contains("refuses the program"), "{}", agent.log());
    ensure!(counts[0] <= MOST_INSTRUCTIONS, "that is over {MOST_INSTRUCTIONS}");
    Ok(())
}

/// Two threads wait behind each other on one CPU, and a neighbour holds another that they may use. It is
/// to blame once the third is offline, and not while that is idle. The CPUs lie far apart in the mask.
///
/// The guest has `maxcpus=1`, and isolates these CPUs so that the scheduler moves no task among them.
pub fn blame_follows_sparse_masks() -> Result<()> {
    const OWN_CPU: usize = 70;
    const SPARE_CPU: usize = 100;
    const NEIGHBOURS_CPU: usize = 129;
    let set_online =
        |cpu, state| host::reconfigure(&format!("/sys/devices/system/cpu/cpu{cpu}/online"), state);
    let mut mask = CpuSet::new();
    for cpu in [OWN_CPU, SPARE_CPU, NEIGHBOURS_CPU] {
        set_online(cpu, "1")?;
        mask.set(cpu);
    }
    let victim = Cgroup::fresh()?;
    let neighbour = Cgroup::fresh()?;
    let agent = Agent::stat("-e cs --interval 500ms --interrupt-isolated-cpus")?;
    let _hog = Process::load(&neighbour, &format!("spin --cpu {NEIGHBOURS_CPU}"))?;
    let load = Process::load(&victim, &format!("spin --threads 2 --cpu {OWN_CPU}"))?;
    wait_until("both threads", || Ok(load.threads()?.len() == 2))?;
    for thread in load.threads()? {
        sched_setaffinity(Pid::from_raw(thread.cast_signed()), &mask)?;
    }
    let neighbours_share = || {
        // The agent must first have noticed the change.
        agent.wait_intervals(2)?;
        let before = agent.rows()?.of(&victim.path);
        agent.wait_intervals(8)?;
        let after = agent.rows()?.of(&victim.path);
        let blamed_s = after.blame_s(&neighbour.path) - before.blame_s(&neighbour.path);
        anyhow::Ok(blamed_s / (after.wait_s() - before.wait_s()))
    };
    let while_idle = neighbours_share()?;
    set_online(SPARE_CPU, "0")?;
    let while_offline = neighbours_share()?;
    println!("the neighbour has {while_idle:.2} of the wait, and then {while_offline:.2}");
    // The true shares are 0 and 1, and are estimated from some hundreds of samples.
    ensure!(while_idle < 0.4 && while_offline > 0.6, "it should have none, and then all");
    Ok(())
}
