//! Which memory ran short for a stall or a kill, and who holds it.

use cgmeter_model::{
    Field, Findings, MemoryState, Resource, ResourceId, ResourceUse, Row, Workload,
};

use super::stalls::{Blame, Owner, Part};
use super::{is_use_by, seen_by};
use crate::thresholds::{FULL, MOST, RISE, RIVALRY};

/// The memory under one limit, or the host's.
#[derive(Clone, Copy)]
struct Scope<'a> {
    seen: &'a ResourceUse,
    state: MemoryState,
}

pub fn blame_for_stall(
    victim: &Workload,
    resources: &[ResourceUse],
    look: u32,
    refault_bytes: Option<u64>,
) -> Blame {
    let scopes = scopes_of(victim, resources, Some(look));
    // Any host with a warm cache reclaims now and then, so the host must be full as well.
    let is_short =
        |scope: &&Scope<'_>| scope.has_reclaimed() && (!scope.is_host() || scope.is_full());
    let short =
        scopes.iter().find(is_short).or_else(|| scopes.iter().find(|scope| scope.is_full()));
    match short {
        // The host's shortage may be of one NUMA node, or of large pages.
        Some(scope) => scope.blame(victim, scope.is_host(), refault_bytes),
        None => Blame {
            parts: vec![Part::whole(Resource::Memory, Field::MemoryUnknownNs)],
            findings: Findings::default(),
        },
    }
}

/// `None` if the row has no kill, or if nothing shows which memory it was for.
pub fn blame_for_kill(row: &Row, resources: &[ResourceUse]) -> Option<Blame> {
    let kill = row.details.losses.iter().find(|loss| loss.on.kind == ResourceId::OOM_KILL)?;
    let scopes = scopes_of(&row.workload, resources, kill.look);
    let has_called_the_killer = |scope: &&Scope<'_>| scope.state.ooms.is_some_and(|ooms| ooms != 0);
    // The kill has freed the memory, so only the peak can show that a limit was reached.
    let was_reached = |scope: &&Scope<'_>| {
        let peak_bytes = scope.state.peak_bytes.max(scope.seen.used);
        !scope.is_host() && scope.state.ooms.is_none() && scope.is_filled_by(peak_bytes)
    };
    // The host kills only after direct reclaim has failed.
    let was_short = |scope: &&Scope<'_>| scope.is_host() && scope.has_reclaimed();
    let killer = (scopes.iter().find(has_called_the_killer))
        .or_else(|| scopes.iter().find(was_reached))
        .or_else(|| scopes.iter().find(was_short))?;
    Some(killer.blame(&row.workload, false, None))
}

/// The scopes that the victim is in, innermost first.
fn scopes_of<'a>(
    victim: &Workload,
    resources: &'a [ResourceUse],
    look: Option<u32>,
) -> Vec<Scope<'a>> {
    let Some(path) = victim.path() else { return Vec::new() };
    let mut scopes = Vec::new();
    for seen in seen_by(resources, look, ResourceId::MEMORY) {
        let is_inside = seen.limit.as_ref().is_none_or(|limit| limit.cgroup.contains(path));
        if is_inside && let Some(state) = seen.memory {
            scopes.push(Scope { seen, state });
        }
    }
    scopes.sort_by_key(|scope| std::cmp::Reverse(scope.seen.id.instance.len()));
    scopes
}

impl Scope<'_> {
    fn is_host(&self) -> bool {
        self.seen.limit.is_none()
    }

    fn has_reclaimed(&self) -> bool {
        self.state.reclaims.is_some_and(|reclaims| reclaims != 0)
    }

    fn is_full(&self) -> bool {
        self.is_filled_by(self.seen.used)
    }

    fn is_filled_by(&self, bytes: Option<u64>) -> bool {
        bytes.is_some_and(|bytes| bytes as f64 >= FULL * self.state.capacity_bytes as f64)
    }

    fn own_bytes(&self, victim: &Workload) -> Option<u64> {
        self.seen.users.iter().find(|user| is_use_by(user, &victim.key)).map(|user| user.amount)
    }

    fn blame(&self, victim: &Workload, is_unsure: bool, refault_bytes: Option<u64>) -> Blame {
        let mut findings = Findings {
            memory_limit: self.seen.limit.clone(),
            wanted_memory_bytes: self.wanted_bytes(refault_bytes),
            ..Findings::default()
        };
        let most_bytes = MOST * self.state.capacity_bytes as f64;
        let named = self.seen.users.iter().filter_map(|user| Some((user.workload()?, user.amount)));
        let largest = named.max_by_key(|(_, bytes)| *bytes);
        let owner = match largest.filter(|(_, bytes)| *bytes as f64 >= most_bytes) {
            Some((holder, bytes)) if holder.key != victim.key => {
                findings.culprit_memory_bytes = Some(bytes);
                let own_bytes = self.own_bytes(victim).unwrap_or(0);
                let is_guess = is_unsure || (bytes as f64) < RIVALRY * own_bytes as f64;
                Owner::Culprit { workload: holder.clone(), is_guess }
            }
            _ if !self.is_host() => Owner::Cause(Field::MemoryLimitNs),
            Some(_) => Owner::Cause(Field::MemorySelfNs),
            None => Owner::Cause(Field::MemoryUnknownNs),
        };
        Blame { parts: vec![Part { resource: Resource::Memory, owner, share: 1.0 }], findings }
    }

    /// What is in memory, in swap, and evicted but needed again. The same page can come back many times
    /// during a look, so refaults count for no more than a few times the limit.
    fn wanted_bytes(&self, refault_bytes: Option<u64>) -> Option<u64> {
        self.seen.limit.as_ref()?;
        let MemoryState { capacity_bytes, peak_bytes, swapped_bytes, .. } = self.state;
        let resident_bytes = self.seen.used.unwrap_or(0).max(capacity_bytes);
        // Pages that come back from swap are among the refaults.
        let outside_bytes = refault_bytes
            .unwrap_or(0)
            .min((RISE * capacity_bytes as f64) as u64)
            .max(swapped_bytes.unwrap_or(0));
        Some(resident_bytes.saturating_add(outside_bytes).max(peak_bytes.unwrap_or(0)))
    }
}
