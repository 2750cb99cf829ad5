//! Tells the agent of changes in the cgroup tree, and of whatever else it must handle soon.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use cgmeter_abi::{CgroupId, NAME_BYTES, Notice};

use crate::kernel::{KernelCgroup, Task, now_mono_ns};
use crate::losses;

#[map]
static NOTICES: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

#[repr(C)]
struct MkdirNotice {
    notice: Notice,
    name: [u8; NAME_BYTES],
}

/// A buffer for a notice that is too large for the stack. One is enough, as `cgroup_mutex`
/// serialises every `mkdir`.
#[map]
static MKDIR_NOTICE: Array<MkdirNotice> = Array::with_max_entries(1, 0);

/// How many moves there have been in the hierarchies that the agent does not follow.
#[map]
static OTHER_MOVES: Array<u64> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn send_rmdir(cgroup: KernelCgroup) {
    send(notice(Notice::RMDIR, cgroup));
}

#[inline]
pub fn send_move(to: KernelCgroup, task: Task, is_whole_process: bool) {
    let tgid = if is_whole_process { task.tgid().into() } else { 0 };
    send(Notice { task: task.address(), tgid, ..notice(Notice::ATTACH, to) });
}

#[inline(always)]
pub fn count_move_in_another_hierarchy() {
    if let Some(moves) = OTHER_MOVES.get_ptr_mut(0) {
        // SAFETY: the caller holds `cgroup_mutex`, so nothing else writes it.
        unsafe { *moves += 1 };
    }
}

/// Says that a task was migrated as it slept. If the ring is full, no loss is counted, as the agent
/// finds out within a second anyway.
#[inline(always)]
pub fn send_migrated_sleeper() {
    let notice = Notice {
        kind: Notice::MIGRATED_SLEEPER,
        cgroup: CgroupId::UNATTRIBUTED,
        parent: CgroupId::UNATTRIBUTED,
        mono_ns: now_mono_ns(),
        task: 0,
        tgid: 0,
    };
    let _ = NOTICES.output::<Notice>(notice, 0);
}

#[inline(always)]
fn send(notice: Notice) {
    count_if_lost(NOTICES.output::<Notice>(notice, 0).ok());
}

/// Sends a new cgroup's name now, since the cgroup may be gone before the agent could look. The
/// tracepoint's own path is cut at 1,023 bytes, so the notice has the parent's id and the whole
/// name instead.
#[inline(always)]
pub fn send_mkdir(cgroup: KernelCgroup) {
    count_if_lost(try_send_mkdir(cgroup));
}

#[inline(always)]
fn try_send_mkdir(cgroup: KernelCgroup) -> Option<()> {
    let mkdir = MKDIR_NOTICE.get_ptr_mut(0)?;
    // SAFETY: the caller holds `cgroup_mutex`, so nothing else uses the buffer.
    let MkdirNotice { notice: head, name } = unsafe { &mut *mkdir };
    *head = notice(Notice::MKDIR, cgroup);
    // The remainder shows the verifier that the length is in bounds, and the last byte is the NUL.
    let len = size_of::<Notice>() + cgroup.read_name(name)? % NAME_BYTES + 1;
    // SAFETY: `len` is at most the size of a `MkdirNotice`, which has no padding.
    let bytes = unsafe { core::slice::from_raw_parts(mkdir.cast::<u8>(), len) };
    NOTICES.output::<[u8]>(bytes, 0).ok()
}

#[inline(always)]
fn notice(kind: u64, cgroup: KernelCgroup) -> Notice {
    let id = cgroup.id();
    let parent = cgroup.parent().id();
    Notice { kind, cgroup: id, parent, mono_ns: now_mono_ns(), task: 0, tgid: 0 }
}

#[inline(always)]
fn count_if_lost(sent: Option<()>) {
    if sent.is_none() {
        losses::count(|lost| &mut lost.notices);
    }
}
