//! Opens perf groups, and starts, stops and reads them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cgmeter_abi::InstalledGroup;
use cgmeter_events::{Counter, Encoding, Event, Plan};
use cgmeter_model::Scope;
use perf_event_open_sys::bindings::{
    PERF_FORMAT_TOTAL_TIME_ENABLED, PERF_FORMAT_TOTAL_TIME_RUNNING, perf_event_attr,
};

use super::host;
use super::sys::{self, Target};

/// Events that the kernel puts on the PMU together or not at all.
pub struct PerfGroup {
    /// The open events, of which the first is the leader.
    fds: Vec<OwnedFd>,
    /// For each member, which of `fds` counts it. Members that are alike share one.
    sources: Vec<usize>,
    abi: InstalledGroup,
}

/// For how long a group has been enabled, and for how much of that it was on the PMU.
#[derive(Clone, Copy, Default)]
pub struct Times {
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl PerfGroup {
    /// Opens a group of the plan's columns, stopped. A `pinned` one is never multiplexed:
    /// it counts all the time, or fails. It also outranks every counter that follows a task, and
    /// puts a pinned one for which there is then no room into its error state for good.
    pub fn open(plan: &Plan, members: &[usize], cpu: u32, pinned: bool) -> io::Result<Self> {
        let encodings = members.iter().map(|&column| Some(plan.counter(column, cpu)?.encoding));
        let encodings = encodings.collect::<Option<Vec<_>>>().ok_or(io::ErrorKind::NotFound)?;
        let mut group = Self::of(&encodings, cpu, pinned)?;
        group.abi.len = members.len() as u64;
        for (slot, &column) in group.abi.events.iter_mut().zip(members) {
            *slot = column as u8;
        }
        Ok(group)
    }

    /// Opens a group that the BPF programs will not read.
    pub fn of(encodings: &[Encoding], cpu: u32, pinned: bool) -> io::Result<Self> {
        Self::open_on(encodings, Target::Cpu(cpu), pinned)
    }

    /// Opens a counter for the calling thread, stopped.
    pub fn of_this_thread(encoding: Encoding) -> io::Result<Self> {
        Self::open_on(&[encoding], Target::ThisThread, false)
    }

    fn open_on(encodings: &[Encoding], target: Target, pinned: bool) -> io::Result<Self> {
        let mut fds = Vec::<OwnedFd>::new();
        let mut sources = Vec::new();
        for (member, &encoding) in encodings.iter().enumerate() {
            if let Some(earlier) = encodings[..member].iter().position(|other| *other == encoding) {
                sources.push(sources[earlier]);
                continue;
            }
            let mut attr = attr(encoding);
            if fds.is_empty() {
                attr.set_disabled(1);
                // This does nothing to a CPU's counter, but without it Arm's driver leaves a
                // stopped leader out when it checks that the group fits.
                attr.set_enable_on_exec(1);
                attr.set_pinned(pinned.into());
            }
            sources.push(fds.len());
            fds.push(sys::perf_event_open(attr, target, fds.first().map(AsFd::as_fd))?);
        }
        Ok(Self { fds, sources, abi: InstalledGroup::default() })
    }

    pub fn enable(&self, enabled: bool) -> io::Result<()> {
        sys::perf_event_enable(self.fds[0].as_fd(), enabled)
    }

    /// The leader's count and times. `None` for a pinned group that has lost its place.
    pub fn read(&self) -> Option<(u64, Times)> {
        let mut words = [0_u64; 3];
        let bytes_read = rustix::io::read(&self.fds[0], bytemuck::bytes_of_mut(&mut words)).ok()?;
        let [count, enabled_ns, running_ns] = words;
        (bytes_read != 0).then_some((count, Times { enabled_ns, running_ns }))
    }

    pub fn times(&self) -> Option<Times> {
        self.read().map(|(_, times)| times)
    }

    /// How many events it has open.
    pub fn events(&self) -> u64 {
        self.fds.len() as u64
    }

    /// Each member's descriptor.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sources.iter().map(|&source| self.fds[source].as_fd())
    }

    /// The group as the BPF programs know it.
    pub fn to_abi(&self) -> InstalledGroup {
        self.abi
    }
}

/// Keeps the PMU's driver initialised for as long as it lives. On x86 the first event to open and
/// the last to close reserve and release buffers on every CPU, with an interrupt for each, and
/// trials would otherwise do that over and over. It is never enabled, so it takes no counter.
pub struct PmuReservation {
    _event: Option<PerfGroup>,
}

impl PmuReservation {
    pub fn for_plan(plan: &Plan) -> Self {
        let mut cycles = Encoding::CYCLES;
        cycles.exclude.guest = true;
        if plan.uses_core_pmu()
            && let Ok(cpus) = host::online_cpus()
            && let Some(&cpu) = cpus.first()
        {
            return Self { _event: PerfGroup::of(&[cycles], cpu, false).ok() };
        }
        Self { _event: None }
    }
}

/// Opens a counter just to see whether that works.
pub fn try_open(counter: &Counter, cpu: u32) -> io::Result<()> {
    let encodings: Vec<_> = counter.leader().into_iter().chain([counter.encoding]).collect();
    PerfGroup::of(&encodings, cpu, false).map(drop)
}

/// Whether perf has stopped counting on `cpu`, which it does a while before the CPU is offline.
pub fn has_left(cpu: u32) -> bool {
    let opened = PerfGroup::of(&[Encoding::DUMMY], cpu, false);
    opened.is_err_and(|err| err.raw_os_error() == Some(libc::ENODEV))
}

/// Whether an error says nothing about the event, only that the process or the host is short
/// of something for now.
pub fn is_transient(err: &io::Error) -> bool {
    matches!(err.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EINTR))
}

/// The most descriptors that counting on `cpus` CPUs can take.
pub fn descriptors(plan: &Plan, cpus: usize) -> usize {
    let of_event = |event: &Event| match event.scope {
        Scope::Cpu => cpus * usize::from(!event.counters.is_empty()),
        Scope::Package => event.counters.iter().flat_map(|counter| &counter.cpus).flatten().count(),
    };
    // Each group may repeat a leader or a clock, and any group but the last has several events.
    let repeats =
        if plan.has_repeated_columns() { cpus * plan.columns.len().div_ceil(2) } else { 0 };
    plan.columns.iter().map(of_event).sum::<usize>() + repeats
}

fn attr(Encoding { pmu_type, config, exclude }: Encoding) -> perf_event_attr {
    let mut attr = perf_event_attr { type_: pmu_type, ..perf_event_attr::default() };
    [attr.config, attr.__bindgen_anon_3.config1, attr.__bindgen_anon_4.config2, attr.config3] =
        config;
    attr.read_format = (PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING).into();
    attr.set_exclude_user(exclude.user.into());
    attr.set_exclude_kernel(exclude.kernel.into());
    attr.set_exclude_hv(exclude.hypervisor.into());
    attr.set_exclude_host(exclude.host.into());
    attr.set_exclude_guest(exclude.guest.into());
    attr
}
