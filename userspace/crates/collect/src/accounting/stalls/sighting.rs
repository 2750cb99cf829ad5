//! What a look saw of a stalled workload, and how that becomes the losses in its row.

use std::sync::Arc;

use cgmeter_model::{Field, Loss, Resource, ResourceId, ResourceUse, Row, rescale};

use super::MEASURED;
use crate::workload::PendingWorkload;

/// The most looks that one row's losses refer to. Only a very long interval has more.
const MOST_PHASES: usize = 8;

/// A resource whose users may still be waiting for their names.
pub type SeenResource = ResourceUse<Arc<PendingWorkload>>;

/// The resources that were seen at one moment. The workloads that were stalled then share it.
pub type Snapshot = Arc<Vec<SeenResource>>;

#[derive(Default)]
pub struct Sighting {
    pub snapshot: Snapshot,
    /// The disk that it waited for, if that was seen.
    pub disk: Option<String>,
    /// For each kind of stall, how many samples of stacks showed it to be for what.
    pub places: Vec<(Resource, Option<ResourceId>, u64)>,
    /// The stack in which it was most often blocked, other than for a disk or for memory.
    pub stack: Vec<String>,
    /// Whether the look found something that a later one could miss: a heavier user of its disk, a
    /// limit, or a shortage of memory. This decides only whether to look again.
    pub is_telling: bool,
    /// Whether its disk is known only by the journal there, as it had finished no request itself.
    pub is_partial: bool,
}

/// One workload's stalls in one interval, by the look that stands for them.
#[derive(Default)]
pub struct StallRecord {
    /// In order of time.
    phases: Vec<Phase>,
    /// How many sleeps in `iowait` ended.
    pub(super) disk_stalls: u64,
    /// If the last look was before the interval began, how long before.
    pub(super) look_age_ns: Option<u64>,
}

struct Phase {
    sighting: Option<Arc<Sighting>>,
    /// By [`MEASURED`].
    stalls_ns: [u64; 3],
}

/// The resources of one interval, as its rows come to refer to them.
pub struct SeenResources {
    looks: Vec<Snapshot>,
    resources: Vec<ResourceUse>,
    named_by_ns: u64,
}

impl SeenResources {
    /// A user is named if its name is known by `named_by_ns`.
    pub fn new(named_by_ns: u64) -> Self {
        Self { looks: Vec::new(), resources: Vec::new(), named_by_ns }
    }

    /// Adds what a look saw, unless it is there already, and returns that look's number.
    pub fn add_look(&mut self, snapshot: &Snapshot) -> u32 {
        if let Some(known) = self.looks.iter().position(|known| Arc::ptr_eq(known, snapshot)) {
            return known as u32;
        }
        let number = self.looks.len() as u32;
        self.looks.push(snapshot.clone());
        for resource in snapshot.iter() {
            self.add(&SeenResource { look: Some(number), ..resource.clone() });
        }
        number
    }

    pub fn add(&mut self, resource: &SeenResource) {
        self.resources.push(resource.naming(|pending| pending.workload(self.named_by_ns)));
    }

    pub fn finish(self) -> Vec<ResourceUse> {
        self.resources
    }
}

impl StallRecord {
    /// Takes in stalls of these lengths, by [`MEASURED`], for which `sighting` stands.
    pub(super) fn add(&mut self, sighting: Option<&Arc<Sighting>>, stalls_ns: [u64; 3]) {
        if stalls_ns == [0; 3] {
            return;
        }
        let is_same = |phase: &&mut Phase| {
            phase.sighting.as_ref().map(Arc::as_ptr) == sighting.map(Arc::as_ptr)
        };
        match self.phases.iter_mut().find(is_same) {
            Some(phase) => phase.add(stalls_ns),
            None => self.phases.push(Phase { sighting: sighting.cloned(), stalls_ns }),
        }
        if self.phases.len() > MOST_PHASES
            && let Some(lightest) = (1..self.phases.len()).min_by_key(|at| self.phases[*at].ns())
        {
            // The look before it then stands for that time too.
            let removed = self.phases.remove(lightest);
            self.phases[lightest - 1].add(removed.stalls_ns);
        }
    }

    /// Splits the row's stalls into losses, by look and by where its threads were found.
    pub fn add_losses(&self, row: &mut Row, resources: &mut SeenResources) {
        for (at, measured) in MEASURED.into_iter().enumerate() {
            let all_ns: u64 = self.phases.iter().map(|phase| phase.stalls_ns[at]).sum();
            // A workload with a late row has its stalls in two rows.
            let row_ns = row.usage.or_zero(measured.total());
            let mut losses = Vec::new();
            let mut rest = Rest { amount: row_ns, weight: all_ns };
            for Phase { sighting, stalls_ns } in &self.phases {
                let ns = rest.take(stalls_ns[at]);
                match sighting {
                    _ if ns == 0 => {}
                    Some(sighting) => sighting.split(measured, ns, resources, &mut losses),
                    None if measured == Resource::Disk => {
                        let on = ResourceId::new(ResourceId::DISK, "");
                        losses.push(Loss { on, ns, ..Loss::default() });
                    }
                    None => {}
                }
            }
            if measured == Resource::Disk {
                let count = rescale(self.disk_stalls, row_ns.min(all_ns), all_ns);
                let mut rest = Rest { amount: count, weight: row_ns };
                for loss in &mut losses {
                    loss.count = rest.take(loss.ns);
                }
            }
            row.details.losses.append(&mut losses);
        }
        self.add_findings(row);
    }

    fn add_findings(&self, row: &mut Row) {
        let seen = self.phases.iter().filter_map(|phase| Some((phase, phase.sighting.as_ref()?)));
        let Some((_, sighting)) = seen.max_by_key(|(phase, _)| phase.ns()) else { return };
        if self.look_age_ns.is_some() {
            row.details.findings_mut().look_age_ns = self.look_age_ns;
        }
        if !sighting.stack.is_empty() && row.usage.or_zero(Field::KernelStallNs) != 0 {
            row.details.findings_mut().stack.clone_from(&sighting.stack);
        }
    }
}

impl Phase {
    fn ns(&self) -> u64 {
        self.stalls_ns.iter().sum()
    }

    fn add(&mut self, more_ns: [u64; 3]) {
        for (ns, more) in self.stalls_ns.iter_mut().zip(more_ns) {
            *ns += more;
        }
    }
}

impl Sighting {
    /// Adds losses that come to `ns` of the stall `measured`.
    fn split(
        &self,
        measured: Resource,
        ns: u64,
        resources: &mut SeenResources,
        losses: &mut Vec<Loss>,
    ) {
        let disk = ResourceId::new(ResourceId::DISK, self.disk.clone().unwrap_or_default());
        let on = match measured {
            Resource::Disk => disk.clone(),
            Resource::Memory => ResourceId::new(ResourceId::MEMORY, ""),
            _ => ResourceId::new(ResourceId::KERNEL, ""),
        };
        let look = Some(resources.add_look(&self.snapshot));
        let places = || self.places.iter().filter(|(kind, ..)| *kind == measured);
        let mut rest = Rest { amount: ns, weight: places().map(|(.., samples)| samples).sum() };
        if rest.weight == 0 {
            return losses.push(Loss { on, ns, look, ..Loss::default() });
        }
        for (_, place, samples) in places() {
            let found_in = match place {
                Some(place) if place.kind == on.kind => None,
                Some(place) if place.kind == ResourceId::DISK => Some(disk.clone()),
                place => place.clone(),
            };
            let ns = rest.take(*samples);
            Loss { on: on.clone(), ns, found_in, look, ..Loss::default() }.add_to(losses);
        }
    }
}

/// An amount that is being shared out by weights. The last share is what is left, so nothing is lost.
struct Rest {
    amount: u64,
    weight: u64,
}

impl Rest {
    fn take(&mut self, weight: u64) -> u64 {
        let taken = rescale(self.amount, weight, self.weight);
        self.amount -= taken;
        self.weight -= weight;
        taken
    }
}
