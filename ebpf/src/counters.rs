//! Reads the counter group in this CPU's slots, and says for how long it counted.
//!
//! Multiplexing, a lost CPU, a failed read and the overhead budget all have one effect:
//! less counted time.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::bindings::bpf_perf_event_value;
use aya_ebpf::helpers::generated::{bpf_perf_event_read, bpf_perf_event_read_value};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerfEventArray;
use cgmeter_abi::progress::PROGRESS_EVENTS;
use cgmeter_abi::{CpuState, InstalledGroup, SLOTS, Slice};

use crate::arithmetic::gap;
use crate::budget;
use crate::config::{CONFIG, load};
use crate::kernel::now_mono_ns;
use crate::rows::RowRef;

/// One array per slot, because aya clamps a perf event array to the number of CPUs.
macro_rules! slots {
    ($($name:ident)*) => {$(
        #[map]
        static $name: SlotArray = PerfEventArray::new(0);
    )*};
}
slots!(SLOT_0 SLOT_1 SLOT_2 SLOT_3 SLOT_4 SLOT_5 SLOT_6 SLOT_7);

type SlotArray = PerfEventArray<()>;

/// Stands for a missing reading. `bpf_perf_event_read` returns its errors as
/// negative values, so any reading with the top bit set is missing.
const UNREAD: u64 = u64::MAX;

/// The least time between calibrations. Flushes can come hundreds of times a second, and
/// calibration need not.
const CALIBRATION_PERIOD_NS: u64 = 200_000_000;

/// Calls `$visit` with the number and the reading of each slot after the leader's. The
/// verifier must see which map each call uses, so this cannot be a loop.
macro_rules! each_member {
    ($group:expr, $visit:ident) => {
        each_member!($group, $visit, 1 SLOT_1 2 SLOT_2 3 SLOT_3 4 SLOT_4 5 SLOT_5 6 SLOT_6 7 SLOT_7)
    };
    ($group:expr, $visit:ident, $($slot:literal $map:ident)*) => {
        'members: {$(
            if $group.len <= $slot {
                break 'members;
            }
            $visit($slot, read(&$map, $group.index));
        )*}
    };
}

/// Reads the group, and charges its deltas for a slice that lasted `held_ns`. If the slice was not
/// sampled, this only keeps the readings for the next one.
#[inline(always)]
pub fn charge(cpu: &mut CpuState, row: RowRef, slice: &Slice, held_ns: u64) {
    budget::count_reads(&mut cpu.budget, 1);
    // A group is on the PMU whole or not at all, so the leader's times hold for every member.
    let (reading, counted_ns) = read_leader(cpu, held_ns);
    let is_usable = slice.weight != 0 && !is_missing(reading | cpu.readings[0]);
    let counted_ns = if is_usable { counted_ns } else { 0 };
    // The skipped slices that this one stands for are taken to be like it, less the work of the
    // full path. That work is taken to add to each counter at the same rate as a reading of the
    // group does.
    let copies = slice.weight.wrapping_sub(1);
    let imputed_ns = copies.wrapping_mul(gap(slice.overhead_ns, counted_ns));
    let mut advance = |slot: usize, reading: u64| {
        let last = core::mem::replace(&mut cpu.readings[slot], reading);
        let mut count = reading.wrapping_sub(last);
        if counted_ns != 0 && !is_missing(reading | last | count) {
            if copies != 0 {
                let overhead_count =
                    cpu.read_counts[slot] * slice.overhead_ns / cpu.budget.read_ns.max(1);
                count += copies * gap(overhead_count, count);
            }
            row.add_event(cpu.group.events[slot], count, counted_ns, imputed_ns);
        }
    };
    advance(0, reading);
    each_member!(cpu.group, advance);
}

/// Changes the CPU's counter group, and takes its first readings. The CPU must just have been
/// flushed.
#[inline(always)]
pub fn install(cpu: &mut CpuState, group: InstalledGroup) {
    cpu.group = group;
    cpu.calibrated_ns = 0;
    cpu.readings = read_group(cpu);
}

/// Leaves the slice in progress uncounted.
#[inline(always)]
pub fn forget(cpu: &mut CpuState) {
    cpu.readings[0] = UNREAD;
}

/// Calibrates if it is time to. The CPU must just have been flushed, so that its slice starts now.
#[inline(always)]
pub fn calibrate_if_due(cpu: &mut CpuState) {
    let flushed_mono_ns = cpu.slice.since_mono_ns;
    if flushed_mono_ns.wrapping_sub(cpu.calibrated_ns) >= CALIBRATION_PERIOD_NS {
        cpu.calibrated_ns = flushed_mono_ns;
        calibrate(cpu);
    }
}

/// Measures how long it takes to read the clock and the group, and how much a reading of the group
/// adds to each counter. It makes several readings in a row and keeps the quickest, as the others
/// may have been interrupted.
#[inline(always)]
fn calibrate(cpu: &mut CpuState) {
    const TRIALS: u64 = 3;
    let clock_ns = [now_mono_ns(), now_mono_ns(), now_mono_ns()];
    cpu.budget.clock_ns = (clock_ns[1] - clock_ns[0]).min(clock_ns[2] - clock_ns[1]);
    if cpu.group.len == 0 {
        return;
    }
    // The slice in progress goes on, so these readings must not change the fields that it is judged
    // by.
    let saved = (cpu.enabled_ns, cpu.running_ns, cpu.incomplete_reads);
    let mut before = read_group(cpu);
    let mut before_ns = now_mono_ns();
    let mut least_ns = u64::MAX;
    for _ in 0..TRIALS {
        let after = read_group(cpu);
        let after_ns = now_mono_ns();
        if after_ns - before_ns < least_ns {
            least_ns = after_ns - before_ns;
            cpu.read_counts = core::array::from_fn(|slot| after[slot].wrapping_sub(before[slot]));
        }
        before = after;
        before_ns = after_ns;
    }
    (cpu.enabled_ns, cpu.running_ns, cpu.incomplete_reads) = saved;
    cpu.budget.read_ns = least_ns;
    budget::count_reads(&mut cpu.budget, 1 + TRIALS);
    budget::spend(&mut cpu.budget, (1 + TRIALS) * least_ns);
}

/// Reads the events of the group that are among `columns`, and no others. It changes nothing that
/// [`charge`] relies on.
#[inline(always)]
pub fn read_columns(
    group: &InstalledGroup,
    columns: &[u64; PROGRESS_EVENTS],
    readings: &mut [u64; PROGRESS_EVENTS],
) {
    for reading in readings.iter_mut() {
        // SAFETY: it is a reference. Plain stores would become a call to `memset`.
        unsafe { core::ptr::write_volatile(reading, UNREAD) };
    }
    macro_rules! each_slot {
        ($($slot:literal $map:ident)*) => {$(
            if group.len <= $slot {
                return;
            }
            match u64::from(group.events[$slot]) {
                column if column == columns[0] => readings[0] = read(&$map, group.index),
                column if column == columns[1] => readings[1] = read(&$map, group.index),
                column if column == columns[2] => readings[2] = read(&$map, group.index),
                _ => {}
            }
        )*};
    }
    each_slot!(0 SLOT_0 1 SLOT_1 2 SLOT_2 3 SLOT_3 4 SLOT_4 5 SLOT_5 6 SLOT_6 7 SLOT_7);
}

/// How long other users of the PMU have kept the group off it. That is always zero for a pinned
/// group.
#[inline(always)]
pub fn off_pmu_ns(group: &InstalledGroup) -> u64 {
    if load(&CONFIG.timed_reads) == 0 {
        return 0;
    }
    read_with_times(group.index).map_or(UNREAD, |value| value.enabled.wrapping_sub(value.running))
}

#[inline(always)]
fn read_group(cpu: &mut CpuState) -> [u64; SLOTS] {
    let mut readings = [UNREAD; SLOTS];
    readings[0] = read_leader(cpu, 0).0;
    let mut keep = |slot: usize, reading| readings[slot] = reading;
    each_member!(cpu.group, keep);
    readings
}

/// The leader's value, and the part of the slice for which its group was on the PMU.
#[inline(always)]
fn read_leader(cpu: &mut CpuState, slice_ns: u64) -> (u64, u64) {
    let index = cpu.group.index;
    if load(&CONFIG.timed_reads) == 0 {
        // The agent pinned the group: it counts all the time, or reading it fails.
        let reading = read(&SLOT_0, index);
        cpu.incomplete_reads += u64::from(is_missing(reading));
        return (reading, slice_ns);
    }
    let Some(value) = read_with_times(index) else {
        cpu.incomplete_reads += 1;
        return (UNREAD, 0);
    };
    let enabled_ns = value.enabled.wrapping_sub(cpu.enabled_ns);
    let running_ns = value.running.wrapping_sub(cpu.running_ns);
    cpu.enabled_ns = value.enabled;
    cpu.running_ns = value.running;
    // perf has a clock of its own, so a group that ran throughout is counted for exactly the slice.
    // Both of perf's times stand still once the CPU has been offline.
    if running_ns == enabled_ns && running_ns != 0 {
        return (value.counter, slice_ns);
    }
    cpu.incomplete_reads += 1;
    (value.counter, running_ns.min(slice_ns))
}

#[inline(always)]
fn read_with_times(index: u64) -> Option<bpf_perf_event_value> {
    // Zeroing it would be a call to a `memset` that goes byte by byte.
    let mut value = MaybeUninit::<bpf_perf_event_value>::uninit();
    let size = size_of_val(&value) as u32;
    // SAFETY: the map is a perf event array, and `value` is `size` bytes.
    let status =
        unsafe { bpf_perf_event_read_value(map_ptr(&SLOT_0), index, value.as_mut_ptr(), size) };
    if status != 0 {
        return None;
    }
    // SAFETY: the helper has filled it.
    Some(unsafe { value.assume_init() })
}

#[inline(always)]
fn read(slot: &SlotArray, index: u64) -> u64 {
    // SAFETY: the map is a perf event array.
    unsafe { bpf_perf_event_read(map_ptr(slot), index) }
}

#[inline(always)]
pub fn is_missing(reading: u64) -> bool {
    reading.cast_signed() < 0
}

#[inline(always)]
fn map_ptr(slot: &SlotArray) -> *mut c_void {
    core::ptr::from_ref(slot).cast_mut().cast()
}
