//! Records who held each CPU in the recent past.
//!
//! Time here is a grid of ticks, 33 µs apart, which have nothing to do with the kernel's timer
//! tick. A slice is recorded only if a tick falls in it. However fast a CPU switches, its timeline
//! thus reaches back 33 ms; with ordinary time slices it reaches back seconds.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::CgroupId;

use crate::arithmetic::count_below;

pub const TICK_NS: u64 = 1 << 15;

const SLICES: usize = 1024;

/// The timelines, indexed by CPU. Only that CPU writes its own. A sweep reads them from any CPU,
/// and a torn read costs it one sample.
#[map]
static TIMELINES: Array<Timeline> = Array::with_max_entries(1, 0);

#[repr(C)]
pub struct Timeline {
    /// Where the next slice goes, which is also where the oldest is.
    next: usize,
    slices: [Entry; SLICES],
}

/// One slice, which begins where the one before it ends.
#[repr(C)]
struct Entry {
    last_tick: u64,
    holder: CgroupId,
}

/// The last tick at or before `rq_ns`.
#[inline(always)]
pub fn tick(rq_ns: u64) -> u64 {
    rq_ns / TICK_NS
}

impl Timeline {
    #[inline(always)]
    pub fn of(cpu: u32) -> Option<&'static mut Self> {
        // SAFETY: a map value outlives the program's run, and it is plain integers.
        TIMELINES.get_ptr_mut(cpu).map(|timeline| unsafe { &mut *timeline })
    }

    #[inline(always)]
    pub fn push(&mut self, holder: CgroupId, last_tick: u64) {
        let latest = &mut self.slices[self.next.wrapping_sub(1) % SLICES];
        if latest.holder == holder {
            latest.last_tick = last_tick;
        } else {
            self.slices[self.next % SLICES] = Entry { last_tick, holder };
            self.next += 1;
        }
    }

    /// Who held the CPU at `tick`. It is `None` if the tick lies in the slice in progress, and
    /// `UNATTRIBUTED` if it is older than the timeline.
    #[inline(always)]
    pub fn holder_at(&self, tick: u64) -> Option<CgroupId> {
        let by_age = |index: usize| &self.slices[self.next.wrapping_add(index) % SLICES];
        match count_below::<SLICES>(tick, |index| by_age(index).last_tick) {
            0 => Some(CgroupId::UNATTRIBUTED),
            index if by_age(index).last_tick < tick => None,
            index => Some(by_age(index).holder),
        }
    }
}
