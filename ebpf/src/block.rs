//! Times block requests, and charges each to the cgroup that owns its I/O.
//!
//! A request is known by its first bio, which either had the request made for it or was
//! merged in front. Only the devices at the bottom of a stack have requests, so I/O
//! through device mapper or md is seen once. A loop device has them too, and is left out of the
//! totals. Flushes are charged as they were asked for, before the kernel merges them into the
//! device's own.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::BtfTracePointContext;
use cgmeter_abi::CgroupId;
use cgmeter_abi::profile::{BlockOffsets, LOOP_MAJOR};
use cgmeter_abi::stalls::SumKey;

use crate::config::load;
use crate::kernel::{KernelCgroup, Object, Task, copy, now_mono_ns};
use crate::usage::{self, PROFILE, add, add_one};
use crate::{look, sums};

static OFFSETS: &BlockOffsets = &PROFILE.block;

/// The low byte of `bi_opf` is the operation.
const REQ_OP_MASK: u32 = 0xff;
const REQ_OP_READ: u32 = 0;
const REQ_OP_WRITE: u32 = 1;

/// A request in flight.
#[repr(C)]
#[derive(Clone, Copy)]
struct Started {
    cgroup: CgroupId,
    mono_ns: u64,
    /// How many requests it stands for.
    weight: u64,
}

/// The requests in flight, by the address of their first bio. A merge leaves an entry behind, which
/// in time is evicted.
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

/// Charges a request. The tracepoint can fire again for the same request, after a flush or a
/// partial transfer, but its entry is gone by then.
#[btf_tracepoint(function = "block_rq_complete")]
pub fn block_rq_complete(ctx: BtfTracePointContext) {
    let request = Object(ctx.arg(0));
    let Some(bio) = request.follow(&OFFSETS.request_bio).non_null() else { return };
    if is_look() {
        complete_in_look(bio, request.field(&OFFSETS.request_data_len));
        return;
    }
    if is_for_a_loop_device(bio) {
        return;
    }
    let key = bio.0 as u64;
    let flags = bio.field::<u32>(&OFFSETS.bio_opf);
    let operation = flags & REQ_OP_MASK;
    let bytes = request.field::<u32>(&OFFSETS.request_data_len);
    // SAFETY: only this bio's own start writes the entry, and that is over.
    let Some(&Started { cgroup, mono_ns, .. }) = (unsafe { STARTED.get(key) }) else {
        let unattributed = usage::of(CgroupId::UNATTRIBUTED);
        if let (REQ_OP_READ | REQ_OP_WRITE, 1.., Some(usage)) = (operation, bytes, unattributed) {
            add(&mut usage.untimed_requests, 1);
        }
        return;
    };
    let _ = STARTED.remove(key);
    let Some(usage) = usage::of(cgroup) else { return };
    let took_ns = now_mono_ns().saturating_sub(mono_ns);
    if flags & load(&OFFSETS.preflush) != 0 {
        add_one(&mut usage.flushes, took_ns);
    }
    let (transfers, transferred) = match (operation, bytes) {
        (REQ_OP_READ, 1..) => (&mut usage.transfers[0], &mut usage.transferred_bytes[0]),
        (REQ_OP_WRITE, 1..) => (&mut usage.transfers[1], &mut usage.transferred_bytes[1]),
        _ => return,
    };
    add_one(transfers, took_ns);
    add(transferred, bytes.into());
}

#[inline(always)]
fn start(bio: Object) {
    if !is_look() && is_for_a_loop_device(bio) {
        return;
    }
    let cgroup = owner_of(bio);
    if !is_look() {
        // This can allocate, so it is done here and not at completion, which runs in an interrupt.
        usage::create(cgroup);
    }
    let weight = if is_look() { look::weight_of_request(&requests_key(cgroup, bio)) } else { 1 };
    if weight != 0 {
        // If this fails, the completion counts the loss.
        let _ = STARTED.insert(bio.0 as u64, Started { cgroup, mono_ns: now_mono_ns(), weight }, 0);
    }
}

#[inline(always)]
fn complete_in_look(bio: Object, bytes: u32) {
    // SAFETY: only this bio's own start writes the entry, and that is over.
    let Some(&Started { cgroup, mono_ns, weight }) = (unsafe { STARTED.get(bio.0 as u64) }) else {
        return;
    };
    let _ = STARTED.remove(bio.0 as u64);
    // An older entry was left behind by an earlier look.
    if mono_ns >= look::since_mono_ns() {
        let key = requests_key(cgroup, bio);
        sums::add_detail(&key, weight * now_mono_ns().saturating_sub(mono_ns), weight);
        let key = SumKey { kind: SumKey::REQUEST_BYTES, ..key };
        sums::add_detail(&key, weight * u64::from(bytes), 0);
    }
}

/// The key under which a look sums a cgroup's requests to the disk of this bio.
#[inline(always)]
fn requests_key(cgroup: CgroupId, bio: Object) -> SumKey {
    // A path to an NVMe disk is a hidden device, whose number the agent could not look up.
    let name = copy(disk_of(bio).address(), load(&OFFSETS.disk_name).into());
    SumKey { words: name, ..SumKey::new(cgroup, SumKey::REQUESTS) }
}

#[inline(always)]
fn disk_of(bio: Object) -> Object {
    bio.follow(&OFFSETS.bio_bdev).follow(&OFFSETS.bdev_disk)
}

#[inline(always)]
fn is_for_a_loop_device(bio: Object) -> bool {
    disk_of(bio).field::<u32>(&OFFSETS.disk_major) == LOOP_MAJOR
}

/// Whether these programs were loaded for a closer look, and not for the per-cgroup totals.
#[inline(always)]
fn is_look() -> bool {
    load(&PROFILE.is_look) != 0
}

/// The cgroup to charge for a bio.
///
/// A bio names the nearest cgroup that has the I/O controller. If that is also the submitter's
/// nearest, the submitter's own cgroup is the more exact answer. If it is not, the bio is writeback
/// or swap on behalf of the cgroup that it names.
#[inline(always)]
fn owner_of(bio: Object) -> CgroupId {
    let submitter = Task::current();
    let blkcg = bio.follow(&OFFSETS.bio_blkg).follow(&OFFSETS.blkg_blkcg);
    let submitter_blkcg = submitter.0.follow(&OFFSETS.task_cgroups).follow(&OFFSETS.css_set_io);
    match KernelCgroup::followed(blkcg.follow(&OFFSETS.blkcg_cgroup)) {
        Some(named) if blkcg.0 != submitter_blkcg.0 && !blkcg.0.is_null() => named.id(),
        // A kernel thread, such as a journal's, writes for everyone, so no cgroup is blamed for its
        // I/O.
        _ if is_look() && submitter.is_kernel_thread() => CgroupId::UNATTRIBUTED,
        _ => submitter.owner(),
    }
}
