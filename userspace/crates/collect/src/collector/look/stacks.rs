//! Samples where in the kernel tasks sleep.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use anyhow::Result;
use cgmeter_abi::stalls::{SampledTask, SumKey};
use cgmeter_model::RelationKind;

use crate::accounting::stalls::Blocked;
use crate::probe::mono_ns;
use crate::sources::procfs;
use crate::{Collector, LookPolicy};

/// Most tasks are asleep, so sampling all of them costs far more than sampling the stalled ones.
const ALL_PERIOD_NS: u64 = 300_000_000;

impl Collector {
    pub(super) fn sample_stacks(&mut self) -> Result<()> {
        let (Some(window), now_ns) = (&mut self.look.current, mono_ns()) else { return Ok(()) };
        let stands_for_ns = now_ns - window.sampled_all_ns;
        let samples_all =
            stands_for_ns >= ALL_PERIOD_NS || now_ns >= window.began_ns + super::LOOK_NS;
        if samples_all {
            window.sampled_all_ns = now_ns;
        }
        let tasks = self.probe.sample_stacks(samples_all)?;
        // A host's tasks sleep in a few dozen places.
        let (mut places, mut in_async_io) = (HashMap::new(), HashSet::new());
        let cgroups = LazyCell::new(|| {
            HashMap::<_, _>::from_iter(tasks.iter().map(|it| (it.tgid, it.cgroup)))
        });
        for SampledTask { cgroup, tgid, stall, frames } in &tasks {
            let Some(cgroup) = self.tree.get(*cgroup).filter(|it| it.included) else { continue };
            if !places.contains_key(frames) {
                let addresses = frames.iter().take_while(|address| **address != 0);
                let names =
                    addresses.map(|address| self.probe.function_at(*address).map(str::to_owned));
                let stack = names.collect::<Result<Vec<_>>>()?;
                places.insert(*frames, (Blocked::of(&stack), stack));
            }
            match (*stall, &places[frames]) {
                (SumKey::KERNEL_STALL, (_, stack)) if !stack.is_empty() => {
                    *window
                        .observed
                        .stacks
                        .entry(cgroup.key())
                        .or_default()
                        .entry(stack.clone())
                        .or_default() += 1;
                }
                (0, (Some(Blocked::AsyncIo), _)) => drop(in_async_io.insert(cgroup.owner)),
                (0, (Some(blocked), stack)) => {
                    let sleeps = self.look.sleeps.entry(cgroup.key()).or_default();
                    sleeps.blocked_ns += stands_for_ns;
                    sleeps.stack.clone_from(stack);
                    // A workload that only sleeps would otherwise have no row.
                    self.accounts.keep_row(&self.tree, cgroup.owner, now_ns);
                    let holders = (*blocked == Blocked::FileLock).then(|| {
                        &*window
                            .lock_holders
                            .get_or_insert_with(|| procfs::lock_holders().into_iter().collect())
                    });
                    let holder =
                        holders.and_then(|it| it.get(tgid)).and_then(|pid| cgroups.get(pid));
                    if let Some(holder) = holder.and_then(|it| self.tree.get(*it))
                        && holder.included
                        && holder.key() != cgroup.key()
                    {
                        sleeps.add(RelationKind::Lock, &holder.pending, stands_for_ns, 0);
                    }
                }
                _ => {}
            }
        }
        // The agent's looks are too few for a sum that it exports.
        if self.look.policy == LookPolicy::Always {
            in_async_io.into_iter().for_each(|id| self.charge_async_io(id, stands_for_ns, now_ns));
        }
        Ok(())
    }
}
