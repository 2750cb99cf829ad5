//! Says in words each way in which the figures fall short, or the host is affected.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use cgmeter_events::Event;
use cgmeter_model::{CgroupPath, SourceState, SourceStatus};

use crate::probe::{Abilities, Contention, LookPolicy, Probe, Uncountable, host};
use crate::workload::{MAX_DEPTH, MAX_PATH_BYTES};

const UNNAMED_POD: &str = "some pods go by their ids, as the kubelet's logs do not name them; let \
    cgmeter list /var/log/pods and /var/log/containers (below --host-root), or pass --cri-socket";

const SLOW_ROTATION: &str = "to keep its interrupts within the budget, cgmeter cannot give every \
    counter group a turn in each interval; lengthen --interval or raise --overhead-budget";

const PINNED_READS: &str = "this kernel lets BPF read only pinned counters, which can end another \
    program's pinned counting for good; to leave the PMU alone, pass -e cpu-clock";

pub struct Notes {
    /// Whether a workload of the last interval was in a pod whose name was not found.
    pub has_unnamed_pod: bool,
    /// Whether there is too little time to give every counter group a turn in each interval.
    pub rotation_is_slow: bool,
    sysfs_root: PathBuf,
}

/// Something about this host that limits the measuring, whatever runs on it.
pub struct Limitation {
    /// The check that `doctor` lists it under.
    pub check: &'static str,
    pub text: String,
}

/// What keeps some cgroups from being followed.
pub struct CgroupTrouble<'a> {
    /// A cgroup whose children we may not list.
    pub denied: Option<&'a CgroupPath>,
    pub hybrid_note: Option<String>,
    pub has_rolled_up_by_depth: bool,
}

impl Notes {
    pub fn new(sysfs_root: &Path) -> Self {
        Self { has_unnamed_pod: false, rotation_is_slow: false, sysfs_root: sysfs_root.to_owned() }
    }

    /// `columns` are the events that the probe was asked to count.
    pub fn limitations(
        &self,
        probe: &Probe,
        columns: &[Event],
        cgroups: CgroupTrouble<'_>,
    ) -> Vec<Limitation> {
        let mut all = Vec::new();
        let mut add = |check, text| all.push(Limitation { check, text });
        for text in pmu_notes(&probe.abilities, columns) {
            add("counters", text);
        }
        for text in contention_notes(&probe.contention(), columns) {
            add("counters", text);
        }
        if self.rotation_is_slow && probe.rotation_len() > 1 {
            add("counters", SLOW_ROTATION.to_owned());
        }
        if let Some(text) = spared_cpus_note(&probe.spared_cpus(), probe.look_policy()) {
            add("isolated cpus", text);
        }
        if let Some(text) = no_blame_note(&probe.cpus_without_blame()) {
            add("blame", text);
        }
        for text in probe.missing_programs() {
            add("programs", text.clone());
        }
        if let Some(why) = &probe.abilities.no_fork_hook {
            add("waits", no_fork_hook_note(why));
        }
        if let Some(name) = host::bpf_scheduler(&self.sysfs_root) {
            add("blame", bpf_scheduler_note(&name));
        }
        if self.has_unnamed_pod {
            add("names", UNNAMED_POD.to_owned());
        }
        if let Some(path) = cgroups.denied {
            add("cgroups", denied_note(path));
        }
        if let Some(text) = cgroups.hybrid_note {
            add("cgroups", text);
        }
        if cgroups.has_rolled_up_by_depth {
            add("cgroups", too_deep_note());
        }
        for text in probe.look_limits() {
            add("closer looks", text.clone());
        }
        all
    }
}

/// What this kernel and its PMU do not allow.
fn pmu_notes(abilities: &Abilities, columns: &[Event]) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(why) = abilities.guests_excluded {
        notes.push(format!("hardware events leave out the time in guests: {why}"));
    }
    let uses_core_pmu = columns
        .iter()
        .zip(&abilities.uncountable)
        .any(|(event, why_not)| why_not.is_none() && event.is_on_the_core_pmu());
    if uses_core_pmu && !abilities.timed_reads {
        notes.push(PINNED_READS.to_owned());
    }
    notes
}

/// What is lost because too few counters are free.
fn contention_notes(contention: &Contention, columns: &[Event]) -> Vec<String> {
    let Contention { starved, starved_everywhere, split } = contention;
    let mut notes = Vec::new();
    if !starved.is_empty() {
        let names = event_names(columns, starved);
        let cpus = if *starved_everywhere { "any CPU" } else { "some CPUs" };
        notes.push(format!(
            "{names} cannot get a counter on {cpus}, as other programs hold them all; absent \
             there until one is free"
        ));
    }
    let split_bundles: Vec<_> = split
        .iter()
        .filter(|bundle| bundle.iter().all(|column| !starved.contains(column)))
        .map(|bundle| format!("{{{}}}", event_names(columns, bundle)))
        .collect();
    if !split_bundles.is_empty() {
        notes.push(format!(
            "too few counters are free to count {} together; they take turns, so a ratio of \
             them compares different moments",
            split_bundles.join(" or ")
        ));
    }
    notes
}

/// Lists the names of the events in some of the columns, each name once.
fn event_names<'a>(columns: &[Event], wanted: impl IntoIterator<Item = &'a usize>) -> String {
    let mut names: Vec<_> = wanted.into_iter().map(|&column| columns[column].to_string()).collect();
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names.join(", ")
}

/// Says what it costs to leave the isolated CPUs alone, since the user has not asked for that.
fn spared_cpus_note(spared: &[u32], looks: LookPolicy) -> Option<String> {
    if spared.is_empty() {
        return None;
    }
    let of_looks = match looks {
        LookPolicy::WhenStalled => {
            ", and only a live `why` finds who crowds a disk, or slows a workload as it runs"
        }
        LookPolicy::Never | LookPolicy::Always => "",
    };
    Some(format!(
        "cgmeter does not interrupt the CPUs that are isolated ({}), so events there are counted \
         only when a task switches{of_looks}; `--interrupt-isolated-cpus` changes that",
        host::format_cpus(spared)
    ))
}

fn no_blame_note(cpus: &[u32]) -> Option<String> {
    if cpus.is_empty() {
        return None;
    }
    Some(format!(
        "the cause of a wait is `unknown` on CPUs {}, as so many were plugged in after cgmeter \
         started; restart it",
        host::format_cpus(cpus)
    ))
}

fn no_fork_hook_note(why: &str) -> String {
    format!(
        "the waits of a task that starts and ends between two readings are averaged, and have no \
         blame of their own: this real-time kernel takes no fentry program ({why})"
    )
}

fn bpf_scheduler_note(name: &str) -> String {
    format!(
        "the BPF scheduler `{name}` is running under sched_ext; a task that it keeps in a \
         shared queue waits for no CPU in particular, so the cause of such a wait is `unknown`"
    )
}

fn denied_note(path: &CgroupPath) -> String {
    format!(
        "cgmeter may not list the cgroups below {path}, so those that it did not see being \
         made are reported as `unattributed`; run it as root, or grant CAP_DAC_READ_SEARCH"
    )
}

fn too_deep_note() -> String {
    format!(
        "cgroups that lie over {MAX_DEPTH} deep, or whose paths are over {MAX_PATH_BYTES} bytes, are \
         reported as part of the cgroup above them"
    )
}

/// Names the events whose counts are not believed.
pub fn frozen_note(events: &[Event], frozen: &[bool]) -> Option<String> {
    let frozen_events = events.iter().zip(frozen).filter(|(_, is_frozen)| **is_frozen);
    let names: Vec<_> = frozen_events.map(|(event, _)| event.to_string()).collect();
    if names.is_empty() {
        return None;
    }
    Some(format!(
        "the PMU accepts {} but does not count, as some virtual PMUs do; left out until it does",
        names.join(", ")
    ))
}

/// Names the events that cannot be counted, and the sources that are down or incomplete.
pub fn unavailable(
    events: &[Event],
    uncountable: &[Option<Uncountable>],
    sources: &[SourceStatus],
) -> Vec<String> {
    let mut notes = Vec::new();
    for (names, why) in uncountable_events(events, uncountable) {
        notes.push(format!("cannot count {names}: {why}"));
    }
    for status in sources.iter().filter(|status| status.state != SourceState::Up) {
        notes.push(format!("the source `{}`: {}", status.source, status.detail));
    }
    notes
}

/// The names of the events that cannot be counted, gathered by cause.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spared_cpus_are_named_with_what_is_lost() {
        let note = |looks| spared_cpus_note(&[3, 4], looks).unwrap();
        assert!(note(LookPolicy::WhenStalled).contains("only a live `why`"));
        assert!(
            note(LookPolicy::Always).contains("(3-4)") && !note(LookPolicy::Always).contains("why")
        );
        assert_eq!(spared_cpus_note(&[], LookPolicy::WhenStalled), None);
    }

    #[test]
    fn a_bundle_with_a_starved_event_is_not_also_reported_as_split() {
        let selection = cgmeter_testing::select(&["cycles,instructions,branches".into()]).unwrap();
        let contention = Contention {
            starved: [2].into(),
            starved_everywhere: true,
            split: [vec![0, 1], vec![1, 2]].into(),
        };
        let notes = contention_notes(&contention, &selection.events);
        assert!(notes[0].starts_with("`branches` cannot get a counter on any CPU"), "{notes:?}");
        assert!(notes[1].contains("count {`cycles`, `instructions`} together"), "{notes:?}");
    }
}
