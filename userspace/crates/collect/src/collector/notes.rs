//! Says in words each way in which the figures fall short, or the host is affected.

use std::collections::HashSet;

use cgmeter_events::Event;
use log::warn;

use super::Collector;
use crate::probe::{Contention, Uncountable, host};
use crate::workload::{MAX_DEPTH, MAX_PATH_BYTES};

/// Errors can quote names, so there is no end to how many different ones there may be.
const MOST_WARNINGS: usize = 256;

const UNNAMED_POD: &str = "some pods go by their ids, as the kubelet's logs do not name them; let \
    cgmeter list /var/log/pods and /var/log/containers (below --host-root), or pass --cri-socket";

/// Logs each message once.
#[derive(Default)]
pub struct Warnings {
    given: HashSet<String>,
}

/// Something about this host that holds whatever runs on it.
pub struct Limit {
    /// What `doctor` lists it under.
    pub check: &'static str,
    pub text: String,
}

impl Warnings {
    pub fn give_once(&mut self, message: &str) {
        if self.given.len() < MOST_WARNINGS && self.given.insert(message.to_owned()) {
            warn!("{message}");
        }
    }
}

impl Collector {
    pub fn limits(&self) -> Vec<Limit> {
        let counters = self.counter_limits().into_iter().map(|text| ("counters", Some(text)));
        let others = [
            ("isolated cpus", self.isolated_cpus.clone()),
            ("waits", self.missing_fork_hook()),
            ("blame", self.bpf_scheduler()),
            ("names", self.has_unnamed_pod.then(|| UNNAMED_POD.to_owned())),
            ("cgroups", self.denied_cgroup()),
            ("cgroups", self.hybrid.as_ref().and_then(|hybrid| hybrid.note())),
            ("cgroups", self.tree.has_rolled_up_by_depth.then(too_deep)),
        ];
        let looks =
            self.probe.look_limits().iter().map(|text| ("closer looks", Some(text.clone())));
        let all = counters.chain(others).chain(looks);
        all.filter_map(|(check, text)| Some(Limit { check, text: text? })).collect()
    }

    /// What has been lost, or is not believed.
    pub(super) fn drop_notes(&self, frozen: &[bool]) -> Vec<String> {
        let drops = self.drops().into_iter().filter(|(_, count, _)| *count != 0);
        let drops = drops.filter_map(|(.., warning)| warning.map(str::to_owned));
        frozen_note(&self.selection.events, frozen).into_iter().chain(drops).collect()
    }

    /// Each kind of drop: its reason in `cgmeter.agent.drops`, its count, and any warning for it.
    pub(super) fn drops(&self) -> [(&'static str, u64, Option<&'static str>); 9] {
        let rowless = match (self.probe.has_filled(), &self.denied) {
            (true, _) => Some(
                "some cgroups have no room in the kernel's map, and are reported as \
                 `unattributed`; raise --max-cgroups",
            ),
            (false, Some(_)) => None,
            (false, None) => Some(
                "some work was done in cgroups that had no row in the kernel's map yet, or any \
                 more, and is reported as `unattributed`",
            ),
        };
        [
            (
                "max_workloads",
                self.accounts.overflow_charges(),
                Some("some workloads are reported together as `overflow`; raise --max-workloads"),
            ),
            ("map_full", self.losses.rowless_charges, rowless),
            (
                "ring_full",
                self.losses.notices,
                Some(
                    "cgroups changed faster than cgmeter could follow; any that came and went \
                     meanwhile are reported as `unattributed`",
                ),
            ),
            (
                "untracked_task",
                self.losses.untracked_switches,
                self.probe.abilities.no_fork_hook.is_none().then_some(
                    "the waits and switches of some tasks are missing: memory was short, or they \
                     are older than cgmeter and outside its PID namespace (run it in the host's)",
                ),
            ),
            (
                "blame_full",
                self.losses.pairs,
                Some(
                    "too many different cgroups wait for each other to keep every sample; the \
                     blame for some waits is `unknown`",
                ),
            ),
            (
                "stalls_full",
                self.losses.stalls,
                Some("too many cgroups stall at once to keep every sum; some stalls are missing"),
            ),
            (
                "details_full",
                self.losses.details,
                Some(
                    "too much happened at once to keep it all; some exited processes, or some of what a closer look saw, are missing",
                ),
            ),
            ("progress_full", self.probe.progress.as_ref().map_or(0, |sampler| sampler.lost), None),
            ("last_switch", self.losses.last_switches, None),
        ]
    }

    fn counter_limits(&self) -> Vec<String> {
        let (abilities, columns) = (&self.probe.abilities, &self.selection.plan.columns);
        let names = |of: &mut dyn Iterator<Item = &usize>| {
            let mut names: Vec<_> = of.map(|&column| columns[column].to_string()).collect();
            let mut seen = HashSet::new();
            names.retain(|name| seen.insert(name.clone()));
            names.join(", ")
        };
        let mut limits = Vec::new();
        if let Some(why) = abilities.guests_excluded {
            limits.push(format!("hardware events leave out the time in guests: {why}"));
        }
        let mut usable =
            columns.iter().zip(&abilities.uncountable).filter(|(_, why)| why.is_none());
        if !abilities.timed_reads && usable.any(|(event, _)| event.is_on_the_core_pmu()) {
            limits.push(
                "this kernel lets BPF read only pinned counters, which can end another program's \
                 pinned counting for good; to leave the PMU alone, pass -e cpu-clock"
                    .to_owned(),
            );
        }
        let Contention { starved, starved_everywhere, split } = self.probe.contention();
        if !starved.is_empty() {
            let (names, cpus) = (
                names(&mut starved.iter()),
                if starved_everywhere { "any CPU" } else { "some CPUs" },
            );
            limits.push(format!(
                "{names} cannot get a counter on {cpus}, as other programs hold them all; absent \
                 there until one is free"
            ));
        }
        let is_counted = |bundle: &&Vec<usize>| bundle.iter().all(|c| !starved.contains(c));
        let split =
            split.iter().filter(is_counted).map(|it| format!("{{{}}}", names(&mut it.iter())));
        let split: Vec<_> = split.collect();
        if !split.is_empty() {
            limits.push(format!(
                "too few counters are free to count {} together; they take turns, so a ratio of \
                 them compares different moments",
                split.join(" or ")
            ));
        }
        limits.extend((self.turns_are_slow && self.probe.rotation_len() > 1).then(|| {
            "to keep its interrupts within the budget, cgmeter cannot give every counter group a \
             turn in each interval; lengthen --interval or raise --overhead-budget"
                .to_owned()
        }));
        limits
    }

    fn missing_fork_hook(&self) -> Option<String> {
        self.probe.abilities.no_fork_hook.as_ref().map(|why| {
            format!(
                "a task that starts and ends between two readings has no waits or switches: this \
                 real-time kernel takes no fentry program ({why})"
            )
        })
    }

    fn bpf_scheduler(&self) -> Option<String> {
        host::bpf_scheduler(&self.sysfs_root).map(|name| {
            format!(
                "the BPF scheduler `{name}` is running under sched_ext; a task that it keeps in a \
                 shared queue waits for no CPU in particular, so the cause of such a wait is `unknown`"
            )
        })
    }

    fn denied_cgroup(&self) -> Option<String> {
        self.denied.as_ref().map(|path| {
            format!(
                "cgmeter may not list the cgroups below {path}, so those that it did not see being \
                 made are reported as `unattributed`; run it as root, or grant CAP_DAC_READ_SEARCH"
            )
        })
    }
}

/// For the isolated CPUs that the user has not asked us to leave alone.
pub fn isolated_cpus(quiet: &[u32]) -> Option<String> {
    let isolated = host::isolated_cpus();
    let disturbed: Vec<_> = isolated.iter().copied().filter(|cpu| !quiet.contains(cpu)).collect();
    (!disturbed.is_empty()).then(|| {
        format!(
            "each reading interrupts CPUs that are isolated ({}); to leave them alone, pass \
             `--quiet-cpus {}`",
            host::format_cpus(&disturbed),
            host::format_cpus(&isolated)
        )
    })
}

fn too_deep() -> String {
    format!(
        "cgroups that lie over {MAX_DEPTH} deep, or whose paths are over {MAX_PATH_BYTES} bytes, are \
         reported as part of the cgroup above them"
    )
}

fn frozen_note(events: &[Event], frozen: &[bool]) -> Option<String> {
    let frozen = events.iter().zip(frozen).filter(|(_, frozen)| **frozen);
    let names: Vec<_> = frozen.map(|(event, _)| event.to_string()).collect();
    (!names.is_empty()).then(|| {
        format!(
            "the PMU accepts {} but does not count, as some virtual PMUs do; left out until it does",
            names.join(", ")
        )
    })
}

/// The events that cannot be counted, gathered by cause.
pub fn uncountable_events<'a>(
    events: &[Event],
    uncountable: &'a [Option<Uncountable>],
) -> Vec<(String, &'a Uncountable)> {
    let mut causes: Vec<(String, &Uncountable)> = Vec::new();
    for (event, why) in events.iter().zip(uncountable) {
        let Some(why) = why else { continue };
        match causes.iter_mut().find(|(_, cause)| *cause == why) {
            Some((names, _)) => *names += &format!(", {event}"),
            None => causes.push((event.to_string(), why)),
        }
    }
    causes
}
