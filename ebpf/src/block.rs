//! Times block requests, and charges each to the cgroup that owns its I/O.
//!
//! A request is known by its first bio, which either had the request made for it or was
//! merged in front. Only the devices at the bottom of a stack have requests, so I/O
//! through device mapper or md is seen once. Flushes are charged as they were asked for,
//! before the kernel merges them into the device's own.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::BtfTracePointContext;
use cgmeter_abi::CgroupId;
use cgmeter_abi::profile::BlockOffsets;
use cgmeter_abi::stalls::SumKey;

use crate::config::load;
use crate::kernel::{KernelCgroup, Object, Task, now_ns};
use crate::usage::{self, PROFILE, add, add_one};
use crate::{look, sums};

static AT: &BlockOffsets = &PROFILE.block;

/// The low byte of `bi_opf`, in which 0 is a read and 1 a write.
const OPERATION: u32 = 0xff;

#[repr(C)]
#[derive(Clone, Copy)]
struct Started {
    cgroup: CgroupId,
    mono_ns: u64,
    /// How many requests it stands for.
    weight: u64,
}

/// By the bio's address. A merge leaves an entry behind, which in time is evicted.
#[map]
static STARTED: LruHashMap<u64, Started> = LruHashMap::with_max_entries(1, 0);

#[btf_tracepoint(function = "block_getrq")]
pub fn block_getrq(ctx: BtfTracePointContext) {
    start(Object(ctx.arg(0)));
}

#[btf_tracepoint(function = "block_bio_frontmerge")]
pub fn block_bio_frontmerge(ctx: BtfTracePointContext) {
    start(Object(ctx.arg(0)));
}

/// It can fire again for the same request, after a flush or a partial transfer. The
/// entry is gone by then.
#[btf_tracepoint(function = "block_rq_complete")]
pub fn block_rq_complete(ctx: BtfTracePointContext) {
    let request = Object(ctx.arg(0));
    let Some(bio) = request.follow(&AT.request_bio).non_null() else { return };
    if is_look() {
        return complete_in_look(bio, request.field(&AT.request_data_len));
    }
    let (key, flags) = (bio.0 as u64, bio.field::<u32>(&AT.bio_opf));
    let (direction, bytes) = (flags & OPERATION, request.field::<u32>(&AT.request_data_len));
    // SAFETY: only this bio's own start writes the entry, and that is over.
    let Some(&Started { cgroup, mono_ns, .. }) = (unsafe { STARTED.get(key) }) else {
        if let (0 | 1, 1.., Some(usage)) = (direction, bytes, usage::of(CgroupId::UNATTRIBUTED)) {
            add(&mut usage.untimed_requests, 1);
        }
        return;
    };
    let _ = STARTED.remove(key);
    let Some(usage) = usage::of(cgroup) else { return };
    let took_ns = now_ns().saturating_sub(mono_ns);
    if flags & load(&AT.preflush) != 0 {
        add_one(&mut usage.flushes, took_ns);
    }
    let (transfers, transferred) = match (direction, bytes) {
        (0, 1..) => (&mut usage.transfers[0], &mut usage.transferred_bytes[0]),
        (1, 1..) => (&mut usage.transfers[1], &mut usage.transferred_bytes[1]),
        _ => return,
    };
    add_one(transfers, took_ns);
    add(transferred, bytes.into());
}

#[inline(always)]
fn start(bio: Object) {
    let cgroup = owner_of(bio);
    if !is_look() {
        // Here and not at completion, which is an interrupt.
        usage::open(cgroup);
    }
    let weight = if is_look() { look::weight_of_request() } else { 1 };
    if weight != 0 {
        // If this fails, the completion counts the loss.
        let _ = STARTED.insert(bio.0 as u64, Started { cgroup, mono_ns: now_ns(), weight }, 0);
    }
}

#[inline(always)]
fn complete_in_look(bio: Object, bytes: u32) {
    // SAFETY: only this bio's own start writes the entry, and that is over.
    let Some(&Started { cgroup, mono_ns, weight }) = (unsafe { STARTED.get(bio.0 as u64) }) else {
        return;
    };
    let _ = STARTED.remove(bio.0 as u64);
    // An earlier look can have left it behind.
    if mono_ns >= look::since_mono_ns() {
        let whole = bio.follow(&AT.bio_bdev).follow(&AT.bdev_disk).follow(&AT.disk_part0);
        let key =
            SumKey { detail: whole.field(&AT.bdev_dev), ..SumKey::new(cgroup, SumKey::REQUESTS) };
        sums::add_detail(&key, weight * now_ns().saturating_sub(mono_ns), weight);
        let key = SumKey { kind: SumKey::REQUEST_BYTES, ..key };
        sums::add_detail(&key, weight * u64::from(bytes), 0);
    }
}

#[inline(always)]
fn is_look() -> bool {
    load(&PROFILE.is_look) != 0
}

/// A bio names the nearest cgroup that has the I/O controller. If that is the
/// submitter's, the submitter's own cgroup is as right and more exact. If it is not,
/// this is writeback or swap for another cgroup.
#[inline(always)]
fn owner_of(bio: Object) -> CgroupId {
    let submitter = Task::current();
    let blkcg = bio.follow(&AT.bio_blkg).follow(&AT.blkg_blkcg);
    let submitters = submitter.0.follow(&AT.task_cgroups).follow(&AT.css_set_io);
    match KernelCgroup::followed(blkcg.follow(&AT.blkcg_cgroup)) {
        Some(named) if blkcg.0 != submitters.0 && !blkcg.0.is_null() => named.id(),
        // A journal's thread writes for everyone, so it is nobody's rival for the disk.
        _ if is_look() && submitter.is_kernel_thread() => CgroupId::UNATTRIBUTED,
        _ => submitter.owner(),
    }
}
