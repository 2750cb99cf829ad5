//! What `diff` sums for one stable name: a workload with its replicas and restarts.

use std::collections::BTreeSet;
use std::sync::Arc;

use cgmeter_model::{MENTION_BYTES, SeenKeys, Workload};
use foldhash::{HashMap, HashSet};

use super::{Figure, MatchQuality};

pub const BATCHES: usize = 10;

/// Each group lists this many of its instances. The groups of one side share a room for any more.
const ALWAYS_LISTED: usize = 10;
const LISTS_ROOM_BYTES: usize = 4 << 20;

/// What an id takes in a list, besides its text.
const LISTED_BYTES: usize = 64;

/// For each batch, a figure's sum and, for a ratio, what that is divided by.
type Sums = [(u64, u64); BATCHES];

#[derive(Default)]
pub struct Group {
    pub instances: Instances,
    /// The instance that is listed first.
    pub example: Option<Arc<Workload>>,
    pub quality: Option<MatchQuality>,
    pub sums: HashMap<Figure, Sums>,
    pub waits: [Vec<u64>; BATCHES],
    listed_bytes: usize,
}

/// The cgroups that have had one stable name.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Instances {
    pub ids: BTreeSet<String>,
    /// How many more there were than could be listed.
    pub unlisted: u64,
}

/// Lists the instances of all groups on one side, or past a limit only counts them.
#[derive(Default)]
pub struct InstanceLister {
    used_bytes: usize,
    unlisted: SeenKeys,
}

impl Group {
    /// The size of a culprit's figure, in the unit by which a shortlist charges it to that culprit.
    pub const MENTIONS_PER_FIGURE: usize = size_of::<(Figure, Sums)>().div_ceil(MENTION_BYTES);

    pub fn add_row(&mut self, batch: usize, amounts: Vec<(Figure, (u64, u64))>, waits: &[u64]) {
        for (figure, amount) in amounts {
            self.add(figure, batch, amount);
        }
        self.add_waits(batch, waits);
    }

    fn add(&mut self, figure: Figure, batch: usize, (above, below): (u64, u64)) {
        let sums = &mut self.sums.entry(figure).or_default()[batch];
        *sums = (sums.0.saturating_add(above), sums.1.saturating_add(below));
    }

    fn add_waits(&mut self, batch: usize, waits: &[u64]) {
        let sums = &mut self.waits[batch];
        sums.resize(waits.len().max(sums.len()), 0);
        for (sum, more) in sums.iter_mut().zip(waits) {
            *sum += more;
        }
    }

    /// Adds another group's sums, without its culprits. Its instances are counted if they are new.
    pub fn absorb(&mut self, other: &Self, has_new_instances: bool) {
        for (figure, batches) in &other.sums {
            if matches!(figure, Figure::Culprit(..)) {
                continue;
            }
            for (batch, sums) in batches.iter().enumerate().filter(|(_, sums)| **sums != (0, 0)) {
                self.add(figure.clone(), batch, *sums);
            }
        }
        for (batch, waits) in other.waits.iter().enumerate() {
            self.add_waits(batch, waits);
        }
        if has_new_instances {
            self.instances.unlisted += other.instances.count();
        }
    }

    pub fn forget_culprits_but(&mut self, kept: &HashSet<Arc<str>>) {
        self.sums.retain(|figure, _| match figure {
            Figure::Culprit(name, _) => kept.contains(name),
            _ => true,
        });
    }

    /// Whether the figure is a culprit's, and most of it was inferred. Its second sum is that part.
    pub fn is_guess(&self, figure: &Figure) -> bool {
        let (Figure::Culprit(..), Some(batches)) = (figure, self.sums.get(figure)) else {
            return false;
        };
        let all_ns: f64 = batches.iter().map(|(ns, _)| *ns as f64).sum();
        let inferred_ns: f64 = batches.iter().map(|(_, ns)| *ns as f64).sum();
        inferred_ns > crate::thresholds::MOST * all_ns
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        let waits: usize = self.waits.iter().map(Vec::len).sum();
        // The stable name is often a second copy of the example's path.
        let example_bytes =
            self.example.as_ref().map_or(0, |example| 2 * example.footprint_bytes());
        self.sums.capacity() * size_of::<(Figure, Sums)>()
            + waits * size_of::<u64>()
            + example_bytes
            + self.listed_bytes
    }
}

impl Instances {
    pub fn count(&self) -> u64 {
        self.ids.len() as u64 + self.unlisted
    }
}

impl InstanceLister {
    /// It does no harm to add a workload again.
    pub fn add(&mut self, group: &mut Group, workload: &Arc<Workload>) {
        let Instances { ids, unlisted } = &mut group.instances;
        let id = workload.id();
        if !ids.contains(&id) {
            let bytes = id.len() + LISTED_BYTES;
            if ids.len() >= ALWAYS_LISTED {
                if self.used_bytes > LISTS_ROOM_BYTES {
                    *unlisted += u64::from(self.unlisted.insert(&workload.key));
                    return;
                }
                self.used_bytes += bytes;
            }
            group.listed_bytes += bytes;
        }
        if ids.first().is_none_or(|first| id <= *first) {
            group.example = Some(workload.clone());
        }
        ids.insert(id);
    }
}
