//! What the probe needs of its host, and what to tell someone whose host lacks it.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::util::KernelVersion;
use cgmeter_events::cpu_list;
use cgmeter_model::HostTotals;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CpuSet};

use super::btf::KernelTypes;
use super::layout::Layout;

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Adds the kernel's age to an error that it may explain. Vendors backport what we need, so the
/// version alone never causes one.
pub fn mention_age(err: anyhow::Error) -> anyhow::Error {
    if KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(5, 15, 0)) {
        let release = kernel_release();
        anyhow!("{err:#}; Linux {release} may be too old, so try 5.15 or later")
    } else {
        err
    }
}

/// Whether we are in a PID namespace other than the host's. An iterator finds no task outside it.
pub fn is_in_pid_namespace() -> bool {
    /// The inode number that the kernel reserves for the first PID namespace.
    const HOSTS: &str = "pid:[4026531836]";
    fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link.as_os_str() != HOSTS)
}

pub fn check_privileges() -> Result<()> {
    let needed = [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")];
    let mut missing = Vec::new();
    for (capability, name) in needed {
        if !has_any_capability(capability | CapabilitySet::SYS_ADMIN) {
            missing.push(name);
        }
    }
    ensure!(
        missing.is_empty(),
        "this process lacks {}; run it with sudo, or grant it CAP_BPF and CAP_PERFMON",
        missing.join(" and ")
    );
    Ok(())
}

pub fn read_layout(v1_controller: Option<&str>) -> Result<Layout> {
    Layout::of(&KernelTypes::read()?, v1_controller).map_err(mention_age)
}

/// Why a counter may have been denied, and the remedies.
pub fn explain_denied_counter() -> String {
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    match level.trim().parse::<i32>() {
        Ok(level @ 3..) if !has_any_capability(CapabilitySet::SYS_ADMIN) => format!(
            "kernel.perf_event_paranoid is {level}; set it to 2 or less, or grant CAP_SYS_ADMIN"
        ),
        _ => "perf_event_open is denied; grant CAP_PERFMON, and allow the call in any seccomp \
              or LSM policy"
            .to_owned(),
    }
}

/// Makes room for `counters` descriptors beside the agent's other ones.
pub fn reserve_descriptors(counters: usize) -> Result<()> {
    /// Maps, programs, links, sockets and one trial group.
    const OTHERS: u64 = 96;
    /// For CPUs that come online later, and for trials on many CPUs at once.
    const SPARE: u64 = 768;
    let needed = counters as u64 + OTHERS;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if let Some(hard) = maximum.filter(|hard| *hard < needed) {
        bail!(
            "{counters} counters (CPUs × events) need {needed} open files, but the hard limit is \
             {hard}; raise it (`ulimit -Hn`, LimitNOFILE=) or count fewer events"
        );
    }
    // No higher than is useful, since `stat -- COMMAND` passes the limit on.
    let wanted = (needed + SPARE).min(maximum.unwrap_or(u64::MAX));
    let current = current.map(|soft| soft.max(wanted));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

pub fn online_cpus() -> Result<Vec<u32>> {
    cpus("online")
}

/// The numbers that a CPU can ever have. There may be gaps.
pub fn possible_cpus() -> Result<Vec<u32>> {
    cpus("possible")
}

/// The CPUs that are plugged in, whether or not they are online.
pub fn present_cpus() -> Result<Vec<u32>> {
    cpus("present")
}

/// The online CPUs that this thread may be pinned to, and that fit in a [`CpuSet`]. With more possible
/// CPUs than fit in one, `sched_getaffinity` fails.
pub fn pinnable_cpus() -> Result<Vec<u32>> {
    let status = fs::read_to_string("/proc/thread-self/status").context("reading our affinity")?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let allowed =
        list.and_then(|list| cpu_list(list.trim())).context("cannot read our affinity")?;
    let mut cpus = online_cpus()?;
    cpus.retain(|cpu| (*cpu as usize) < CpuSet::MAX_CPU && allowed.binary_search(cpu).is_ok());
    Ok(cpus)
}

/// The CPUs that `isolcpus=` or `nohz_full=` sets apart.
pub fn isolated_cpus() -> Vec<u32> {
    // `nohz_full` is missing, or says `(null)`, on a kernel that has none.
    let mut all: Vec<_> = ["isolated", "nohz_full"].into_iter().flat_map(cpus).flatten().collect();
    all.sort_unstable();
    all.dedup();
    all
}

fn cpus(which: &str) -> Result<Vec<u32>> {
    let path = format!("/sys/devices/system/cpu/{which}");
    let list = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    cpu_list(list.trim()).with_context(|| format!("{path} is not a list of CPUs"))
}

/// Writes a list such as `2-5,8`, as `--quiet-cpus` takes it. `cpus` must be in order.
pub fn format_cpus(cpus: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

/// The name of the BPF scheduler that is running under sched_ext, if one is.
pub fn bpf_scheduler(sysfs: &Path) -> Option<String> {
    let read = |file| fs::read_to_string(sysfs.join("kernel/sched_ext").join(file)).ok();
    if read("state")?.trim() != "enabled" {
        return None;
    }
    Some(read("root/ops").unwrap_or_default().trim().to_owned())
}

/// Whether KVM gives its guests the whole PMU. It then refuses to start a VM while any event
/// would count guests.
pub fn has_mediated_pmu(sysfs: &Path) -> bool {
    ["kvm_intel", "kvm_amd"].iter().any(|module| {
        let parameter = sysfs.join(format!("module/{module}/parameters/enable_mediated_pmu"));
        fs::read_to_string(parameter).is_ok_and(|value| value.trim() == "Y")
    })
}

fn has_any_capability(any_of: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.intersects(any_of))
}

/// What `/proc/stat` has summed over all CPUs since boot.
pub fn totals() -> Option<HostTotals> {
    let stat = fs::read_to_string("/proc/stat").ok()?;
    let line = |name| stat.lines().find_map(|line| line.strip_prefix(name));
    let CpuTimes { steal_ns, interrupt_ns, .. } = CpuTimes::parse(line("cpu ")?)?;
    Some(HostTotals { steal_ns, interrupt_ns, switches: line("ctxt ")?.parse().ok() })
}

/// One line of `/proc/stat`, which counts in whole ticks.
#[derive(Clone, Copy)]
pub struct CpuTimes {
    /// It includes `iowait`.
    pub idle_ns: u64,
    pub steal_ns: u64,
    pub interrupt_ns: u64,
}

/// Each online CPU's times since boot, by its number.
pub fn cpu_times() -> HashMap<u32, CpuTimes> {
    let of_line = |line: &str| {
        let (number, fields) = line.strip_prefix("cpu")?.split_once(' ')?;
        Some((number.parse().ok()?, CpuTimes::parse(fields)?))
    };
    fs::read_to_string("/proc/stat").unwrap_or_default().lines().filter_map(of_line).collect()
}

impl CpuTimes {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            idle_ns: self.idle_ns.saturating_sub(earlier.idle_ns),
            steal_ns: self.steal_ns.saturating_sub(earlier.steal_ns),
            interrupt_ns: self.interrupt_ns.saturating_sub(earlier.interrupt_ns),
        }
    }

    fn parse(fields: &str) -> Option<Self> {
        // The positions of the fields that follow the CPU's name.
        const IDLE: usize = 3;
        const IOWAIT: usize = 4;
        const IRQ: usize = 5;
        const SOFTIRQ: usize = 6;
        const STEAL: usize = 7;
        let tick_ns = 1_000_000_000 / rustix::param::clock_ticks_per_second();
        let ns = |index| Some(fields.split_whitespace().nth(index)?.parse::<u64>().ok()? * tick_ns);
        Some(Self {
            idle_ns: ns(IDLE)? + ns(IOWAIT)?,
            steal_ns: ns(STEAL)?,
            interrupt_ns: ns(IRQ)? + ns(SOFTIRQ)?,
        })
    }
}

/// The name that `/proc/cpuinfo` gives the CPU. On Arm it gives none.
pub fn cpu_model() -> Option<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").ok()?;
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let (_, model) = fields.find(|(key, _)| ["model name", "cpu"].contains(&key.trim()))?;
    Some(model.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_is_written_as_the_kernel_writes_it() {
        for list in ["", "3", "0-1", "2-5,8,10-11"] {
            assert_eq!(format_cpus(&cpu_list(list).unwrap()), list);
        }
    }
}
