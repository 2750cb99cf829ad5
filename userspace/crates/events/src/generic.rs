//! perf's generic hardware, cache and software events, whose numbers are kernel ABI, and our own
//! `llc-misses`, which the resolver turns into each CPU's event.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::Encoding;

// The kernel's `perf_type_id`.
pub const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
pub const TRACEPOINT: u32 = 2;
pub const HW_CACHE: u32 = 3;
pub const RAW: u32 = 4;

/// The kernel's `PERF_COUNT_HW_CACHE_OP_READ`.
pub const OPERATION_READ: u8 = 0;

/// A row's position is its number in the kernel's ABI. The row holds its synonyms, the usual one
/// first, and a description.
type NameTable = &'static [(&'static [&'static str], &'static str)];

const HARDWARE_EVENTS: NameTable = &[
    (&["cycles", "cpu-cycles"], "CPU cycles"),
    (&["instructions"], "Instructions retired"),
    (&["cache-references"], "Cache accesses"),
    (&["cache-misses"], "Cache misses"),
    (&["branches", "branch-instructions"], "Branches retired"),
    (&["branch-misses"], "Mispredicted branches"),
    (&["bus-cycles"], "Bus cycles"),
    (&["stalled-cycles-frontend", "idle-cycles-frontend"], "Cycles with nothing to issue"),
    (&["stalled-cycles-backend", "idle-cycles-backend"], "Cycles stalled in execution"),
    (&["ref-cycles"], "Cycles at a fixed reference frequency"),
];

const SOFTWARE_EVENTS: NameTable = &[
    (&["cpu-clock"], "Nanoseconds by the CPU's clock"),
    (&["task-clock"], "Nanoseconds by the running task's clock"),
    (&["page-faults", "faults"], "Page faults"),
    (&["context-switches", "cs"], "Context switches"),
    (&["cpu-migrations", "migrations"], "Moves of a task to another CPU"),
    (&["minor-faults"], "Page faults that needed no I/O"),
    (&["major-faults"], "Page faults that needed I/O"),
    (&["alignment-faults"], "Unaligned accesses that the kernel fixed up"),
    (&["emulation-faults"], "Instructions that the kernel emulated"),
    (&["dummy"], "Counts nothing"),
    (&["bpf-output"], "Carries BPF programs' output, and counts nothing"),
    (&["cgroup-switches"], "Context switches to a task in another cgroup"),
];

const CACHES: NameTable = &[
    (&["L1-dcache", "l1-d", "l1d", "L1-data"], "Level 1 data cache"),
    (&["L1-icache", "l1-i", "l1i", "L1-instruction"], "Level 1 instruction cache"),
    (&["LLC", "L2"], "Last-level cache"),
    (&["dTLB", "d-tlb", "Data-TLB"], "Data TLB"),
    (&["iTLB", "i-tlb", "Instruction-TLB"], "Instruction TLB"),
    (&["branch", "bpu", "btb", "bpc"], "Branch predictor"),
    (&["node"], "Local memory"),
];

/// The usual name of an access has the first spelling, as in `LLC-loads`. That of a miss has the
/// second, as in `LLC-load-misses`.
const OPERATIONS: NameTable = &[
    (&["-loads", "-load", "-read", ""], "read"),
    (&["-stores", "-store", "-write"], "write"),
    (&["-prefetches", "-prefetch", "-speculative-read", "-speculative-load"], "prefetch"),
];

const RESULTS: NameTable = &[
    (&["", "-refs", "-Reference", "-ops", "-access"], "accesses"),
    (&["-misses", "-miss"], "misses"),
];

pub struct Generic {
    pub name: String,
    pub description: String,
    pub encoding: Encoding,
}

struct Index {
    events: Vec<Generic>,
    /// Positions in `events`, by every spelling in lower case.
    spellings: HashMap<String, usize>,
}

static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let mut index = Index { events: Vec::new(), spellings: HashMap::new() };
    // Hardware comes first, as `branch-misses` also reads as a cache event.
    for (pmu_type, table) in [(HARDWARE, HARDWARE_EVENTS), (SOFTWARE, SOFTWARE_EVENTS)] {
        for (id, (names, description)) in (0..).zip(table) {
            let event = Generic {
                name: names[0].to_owned(),
                description: (*description).to_owned(),
                encoding: Encoding::new(pmu_type, id),
            };
            index.add(event, names.iter().map(ToString::to_string));
        }
    }
    let llc_misses = Generic {
        name: "llc-misses".to_owned(),
        description: "Misses of the last-level cache".to_owned(),
        encoding: Encoding::LLC_MISSES,
    };
    index.add(llc_misses, std::iter::once("llc-misses".to_owned()));
    for (cache_id, (caches, cache)) in (0..).zip(CACHES) {
        for (operation_id, (operations, operation)) in (0..).zip(OPERATIONS) {
            for (result_id, (results, result)) in (0..).zip(RESULTS) {
                let config = cache_id | operation_id << 8 | result_id << 16;
                let event = Generic {
                    name: [caches[0], operations[result_id as usize], results[0]].concat(),
                    description: format!("{cache} {operation} {result}"),
                    encoding: Encoding::new(HW_CACHE, config),
                };
                index.add(event, cache_spellings(caches, operations, results).into_iter());
            }
        }
    }
    index
});

/// Every way to join a name of the cache, one of the operation and one of the result.
fn cache_spellings(caches: &[&str], operations: &[&str], results: &[&str]) -> Vec<String> {
    let mut spellings = Vec::new();
    for cache in caches {
        for operation in operations {
            for result in results {
                spellings.push(format!("{cache}{operation}{result}"));
            }
        }
    }
    spellings
}

impl Index {
    /// A spelling that an earlier event has keeps its meaning.
    fn add(&mut self, event: Generic, spellings: impl Iterator<Item = String>) {
        for spelling in spellings {
            self.spellings.entry(spelling.to_lowercase()).or_insert(self.events.len());
        }
        self.events.push(event);
    }
}

/// Case does not matter, except that `LLC-misses`, as perf spells it, keeps perf's meaning.
pub fn lookup(name: &str) -> Option<&'static Generic> {
    let name = if name == "LLC-misses" { "LLC-load-misses" } else { name };
    INDEX.spellings.get(&name.to_lowercase()).map(|&position| &INDEX.events[position])
}

/// Each event once, under its usual name.
pub fn all() -> &'static [Generic] {
    &INDEX.events
}

/// The other names of the hardware and software events.
pub fn synonyms() -> impl Iterator<Item = &'static str> {
    HARDWARE_EVENTS.iter().chain(SOFTWARE_EVENTS).flat_map(|(names, _)| &names[1..]).copied()
}

/// What perf calls the PMU of a fixed type.
pub fn pmu_name(pmu_type: u32) -> &'static str {
    match pmu_type {
        HARDWARE => "hardware",
        SOFTWARE => "software",
        TRACEPOINT => "tracepoint",
        HW_CACHE => "hw_cache",
        _ => "raw",
    }
}
