//! The per-cgroup totals that the agent reads.
//!
//! A cgroup starts with one row, shard 0, which every CPU can use. The agent adds the other shards
//! for the few cgroups that switch often, so memory follows the live workloads and not their
//! product with the CPUs.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::ptr::NonNull;

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use cgmeter_abi::stalls::SpilledStalls;
use cgmeter_abi::{
    CgroupId, KernelRow, RowKey, SHORT_WAIT_NS, ShardMasks, Slice, TABLE_CELL_NS, TABLE_CELLS,
    WAIT_BUCKETS,
};

use crate::arithmetic::{count_below, gap};
use crate::config::{CONFIG, load};
use crate::losses;
use crate::totals::Totals;
use crate::verifier::ReturnsNothing;

/// The agent makes this map preallocated on the kernels that need that.
#[map]
static ROWS: HashMap<RowKey, KernelRow> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// Says which cgroups have more than one shard. That spares the others a search for a shard that
/// they do not have.
#[map]
static SHARDED: Array<ShardMasks> = Array::with_max_entries(1, 0);

// SAFETY: `KernelRow` is plain integers.
#[unsafe(no_mangle)]
static EMPTY_ROW: KernelRow = unsafe { core::mem::zeroed() };

/// Creates a cgroup's shard 0. The error is an `errno`.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit on the stack")]
pub fn create(cgroup: CgroupId) -> Result<(), i32> {
    ROWS.insert(RowKey::new(cgroup, 0), &EMPTY_ROW, BPF_NOEXIST.into())
}

/// The row for `cpu` to charge for `cgroup`. It is `None` only before the agent has made
/// the row for unattributed work.
#[inline(always)]
pub fn find(cgroup: CgroupId, cpu: u32) -> Option<RowRef> {
    let shard = (cpu >> load(&CONFIG.shard_shift)) as u8;
    get(cgroup, shard & SHARDED.get(0)?.mask(cgroup)).or_else(|| fall_back(cgroup, shard))
}

/// The cgroup's shard 0, if it has a row.
#[inline(always)]
pub fn first(cgroup: CgroupId) -> Option<RowRef> {
    get(cgroup, 0)
}

/// Finds the cgroup's shard 0, or failing that the row for unattributed work.
#[cold]
#[inline(never)]
fn fall_back(cgroup: CgroupId, shard: u8) -> Option<RowRef> {
    get(cgroup, 0).or_else(|| {
        losses::count(|lost| &mut lost.rowless_charges);
        get(CgroupId::UNATTRIBUTED, shard & SHARDED.get(0)?.mask(CgroupId::UNATTRIBUTED))
    })
}

#[inline(always)]
fn get(cgroup: CgroupId, shard: u8) -> Option<RowRef> {
    NonNull::new(ROWS.get_ptr_mut(RowKey::new(cgroup, shard))?).map(RowRef)
}

/// The owner of a CPU, and the row that its task is charged to.
#[derive(Clone, Copy)]
pub struct ChargeTarget {
    pub cgroup: CgroupId,
    pub row: RowRef,
}

/// A row that other CPUs may be adding to as well.
#[derive(Clone, Copy)]
pub struct RowRef(NonNull<KernelRow>);

/// Adds atomically to a field of a [`RowRef`].
macro_rules! add {
    ($row:expr, $($field:ident).+ $([$index:expr] $(.$inner:ident)*)?, $amount:expr) => {
        // SAFETY: a map value outlives the program's run, and the verifier checks
        // that the field lies within it.
        unsafe {
            let field = &raw mut (*$row.0.as_ptr()).$($field).+ $([$index] $(.$inner)*)?;
            atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(field, $amount);
        }
    };
}

impl RowRef {
    /// Adds `ns` of CPU time. `observed_ns` is the part of it that lies in a slice whose start and
    /// end the full path sees.
    #[inline(always)]
    pub fn add_cpu_time(self, ns: u64, observed_ns: u64) {
        add!(self, sched.cpu_ns, ns);
        if ns > observed_ns {
            add!(self, sched.sampling.skipped_cpu_ns, ns - observed_ns);
        }
    }

    /// Adds a slice that lasted `held_ns`. A slice of weight `n` also stands for `n - 1` skipped
    /// ones, which are taken to be as long, less the time that the full path took.
    #[inline(always)]
    pub fn add_slice(self, slice: &Slice, held_ns: u64) {
        add!(self, sched.held_ns, held_ns);
        if slice.weight > 1 {
            let imputed_ns = |ns| (slice.weight - 1) * gap(slice.overhead_ns, ns);
            add!(self, sched.sampling.imputed_cpu_ns, imputed_ns(slice.cpu_ns));
            add!(self, sched.sampling.imputed_held_ns, imputed_ns(held_ns));
        }
    }

    #[inline(always)]
    pub fn add_switches(self, totals: &Totals) {
        if totals.voluntary_switches != 0 {
            add!(self, sched.voluntary_switches, totals.voluntary_switches);
        }
        if totals.involuntary_switches != 0 {
            add!(self, sched.involuntary_switches, totals.involuntary_switches);
        }
    }

    /// Adds a wait from a window of this weight, and returns the weight that the wait got. A long
    /// wait is never skipped, so it stands only for itself.
    #[inline(always)]
    pub fn add_wait(self, ns: u64, weight: u64) -> u64 {
        let weight = if ns > SHORT_WAIT_NS { 1 } else { weight };
        if weight == 0 {
            self.add_skipped_waits(1, ns);
            return 0;
        }
        let bucket = bucket_of(ns);
        add!(self, sched.waits[bucket], weight as u32);
        add!(self, sched.wait_ns, ns);
        if weight > 1 {
            add!(self, sched.sampling.imputed_waits, weight - 1);
        }
        weight
    }

    /// Adds what a task did while its switches took the short path.
    #[inline(always)]
    pub fn add_skipped(self, totals: &Totals) {
        self.add_cpu_time(totals.runtime_ns, 0);
        self.add_switches(totals);
        self.add_skipped_waits(totals.waits, totals.run_delay_ns);
    }

    /// Adds waits of which only the number and the sum are known. They can be long only if the
    /// kernel skipped a switch. In that case they all go into the bucket of their mean.
    #[cold]
    #[inline(never)]
    pub fn add_skipped_waits(self, count: u64, total_ns: u64) {
        let _end = ReturnsNothing;
        add!(self, sched.wait_ns, total_ns);
        let Some(mean_ns) = total_ns.checked_div(count) else { return };
        if mean_ns > SHORT_WAIT_NS {
            let bucket = search_buckets(mean_ns);
            add!(self, sched.waits[bucket], count as u32);
        } else {
            add!(self, sched.sampling.skipped_waits, count);
            add!(self, sched.sampling.skipped_wait_ns, total_ns);
        }
    }

    /// Says how much of the waits that are about to be added has been reported already.
    #[inline(always)]
    pub fn add_early_wait(self, ns: u64) {
        add!(self, sched.early_wait_ns, ns);
    }

    #[inline(always)]
    pub fn add_throttled(self, ns: u64) {
        add!(self, sched.throttled_ns, ns);
    }

    #[inline(always)]
    pub fn add_unplaced(self, ns: u64) {
        add!(self, sched.unplaced_ns, ns);
    }

    /// If two CPUs do this at once, the shorter wait may be the one that is kept.
    #[inline(always)]
    pub fn keep_longest_wait(self, round: u64, ns: u64) {
        // SAFETY: a map value outlives the program's run, and each word is written whole.
        unsafe { (*self.0.as_ptr()).sched.longest_waits.keep(round, ns) };
    }

    #[inline(always)]
    pub fn add_spilled_stall(self, kind: u32, amount: u64, ended: u64) {
        let index = (kind as usize).wrapping_sub(SpilledStalls::FIRST_KIND as usize);
        if index < SpilledStalls::KINDS {
            add!(self, sched.spilled.amounts[index], amount);
            add!(self, sched.spilled.ended, ended);
        }
    }

    #[inline(always)]
    pub fn add_event(self, event: u8, count: u64, counted_ns: u64, imputed_ns: u64) {
        let event = usize::from(event);
        if event < load(&CONFIG.events) as usize {
            add!(self, events[event].totals.count, count);
            add!(self, events[event].totals.counted_ns, counted_ns);
            if imputed_ns != 0 {
                add!(self, events[event].imputed_ns, imputed_ns);
            }
        }
    }
}

#[inline(always)]
fn bucket_of(wait_ns: u64) -> usize {
    let cell = (wait_ns / TABLE_CELL_NS) as usize % TABLE_CELLS;
    // The table gives the bucket of the cell's shortest wait. That is never too high, so it is
    // right unless the wait is beyond the bucket's bound.
    let guess = usize::from(load(&CONFIG.bucket_table[cell])) % WAIT_BUCKETS;
    if wait_ns <= load(&CONFIG.wait_bounds_ns[guess]) { guess } else { search_buckets(wait_ns) }
}

#[cold]
#[inline(never)]
fn search_buckets(wait_ns: u64) -> usize {
    count_below::<WAIT_BUCKETS>(wait_ns, |bucket| load(&CONFIG.wait_bounds_ns[bucket]))
}
