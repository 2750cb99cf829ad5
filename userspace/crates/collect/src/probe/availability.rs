//! Finds out, before counting starts, which events this host can count and why not the others.

use std::io;

use anyhow::{Result, bail};
use cgmeter_events::{Counter, CounterKind, Encoding, Event, NO_PMU, Plan};

use super::host;
use super::interrupts::Interrupts;
use super::packing::{Fit, GroupTrials};
use super::perf::{self, PerfGroup};

/// Why an event cannot be counted. "Absent" and "denied" need different advice.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Uncountable {
    /// This was known as soon as its name was resolved.
    #[error("{0}")]
    Unavailable(String),
    #[error("this CPU has no such counter; choose other events with -e")]
    NotOnThisCpu,
    #[error("its PMU refuses these terms or modifiers; some cannot tell user from kernel")]
    Refused,
    #[error("{0}")]
    Denied(String),
    #[error("perf_event_open failed: {0}")]
    Other(String),
}

/// For each column, why no CPU can count it, if none can. It is an error if the user named
/// such an event, or a `{group}` that the PMU cannot hold.
pub fn uncountable_columns(
    plan: &Plan,
    interrupts: &mut Interrupts,
) -> Result<Vec<Option<Uncountable>>> {
    let cpus = host::online_cpus()?;
    let verdicts: Vec<_> = plan.columns.iter().map(|event| why_uncountable(event, &cpus)).collect();
    for (event, why) in plan.columns.iter().zip(&verdicts) {
        if event.required
            && let Some(why) = why
        {
            bail!("cannot count {event}: {why}");
        }
    }
    let mut trials = GroupTrials::new(plan, interrupts);
    for alike in plan.alike(&cpus) {
        for (members, group) in plan.strict_groups(alike[0]) {
            let runs = match group {
                Some(group) if group.len() < 2 => true,
                Some(group) => trials.run(&group, &alike)?.iter().all(|fit| *fit == Fit::Runs),
                None => false,
            };
            if !runs {
                let names: Vec<_> =
                    members.iter().map(|&column| plan.columns[column].name.as_str()).collect();
                let names = names.join(",");
                bail!(
                    "the free counters cannot count `{{{names}}}` at once; `:W` lets it be split"
                );
            }
        }
    }
    Ok(verdicts)
}

/// Why none of the `online` CPUs can count the event, or `None` if one can.
pub fn why_uncountable(event: &Event, online: &[u32]) -> Option<Uncountable> {
    if let Some(why) = &event.unavailable {
        return Some(Uncountable::Unavailable(why.clone()));
    }
    let mut first = None;
    for counter in &event.counters {
        let cpus = counter.cpus.as_deref().unwrap_or(online);
        for &cpu in cpus.iter().filter(|cpu| online.contains(cpu)) {
            let Err(err) = perf::try_open(counter, cpu) else { return None };
            first.get_or_insert_with(|| explain(&err, counter, cpu));
        }
    }
    first.or(Some(Uncountable::Unavailable("none of its PMU's CPUs is online".to_owned())))
}

/// Whether the core's PMU takes an event only if it leaves guests out, as Apple's does.
pub fn refuses_to_count_guests(plan: &Plan, online: &[u32]) -> bool {
    let Some(&cpu) = online.first() else { return false };
    let counters = plan.columns.iter().filter_map(|event| event.on(cpu));
    counters.filter(|counter| counter.kind != CounterKind::Other).any(|counter| {
        let mut host_only = counter.clone();
        host_only.encoding.exclude.guest = true;
        perf::try_open(counter, cpu).is_err_and(|err| err.raw_os_error() == Some(libc::EOPNOTSUPP))
            && perf::try_open(&host_only, cpu).is_ok()
    })
}

fn explain(err: &io::Error, counter: &Counter, cpu: u32) -> Uncountable {
    let on_core = counter.kind != CounterKind::Other;
    match err.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => Uncountable::Denied(host::explain_denied_counter()),
        Some(libc::EINVAL | libc::EOPNOTSUPP) if !on_core => Uncountable::Refused,
        Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV | libc::EINVAL) => {
            let mut cycles = Encoding::CYCLES;
            cycles.exclude.guest = counter.encoding.exclude.guest;
            // On a hybrid CPU the plain `cycles` opens on only one kind of core.
            let has_pmu = counter.cpus.is_some() || PerfGroup::of(&[cycles], cpu, false).is_ok();
            if has_pmu || !on_core {
                Uncountable::NotOnThisCpu
            } else {
                Uncountable::Unavailable(NO_PMU.to_owned())
            }
        }
        _ => Uncountable::Other(err.to_string()),
    }
}
