//! Counts the processes that end by a signal or with a status other than zero.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LruHashMap};
use cgmeter_abi::states::{DeathKey, DeathSums};

use crate::arithmetic::gap;
use crate::kernel::{Task, now_mono_ns};
use crate::losses;
use crate::usage::add;
use crate::verifier::ReturnsNothing;

const NS_PER_S: u64 = 1_000_000_000;
const EEXIST: i32 = 17;

/// Deaths have a map of their own, so that they crowd out nothing else. It is preallocated, so that
/// `sched_switch` can insert, and the agent empties it every second.
#[map]
static DEATHS: HashMap<DeathKey, DeathSums> = HashMap::with_max_entries(1, 0);

/// The processes that were counted lately, by their address and id. Several threads of one can each
/// find that it has ended, and only the first can insert it here.
#[map]
static COUNTED: LruHashMap<[u64; 2], u8> = LruHashMap::with_max_entries(1, 0);

/// Counts the task's process if the whole of it has ended, and badly. It is called at the task's last
/// switch. The leader's would not do, as other threads can outlast it.
#[cold]
#[inline(never)]
pub fn note_exit(task: Task) {
    let _end = ReturnsNothing;
    let status = task.process_status();
    if status == 0 || task.live_threads() != 0 || task.is_kernel_thread() || task.is_oom_victim() {
        return;
    }
    let unreleased = task.unreleased_threads();
    if unreleased > 1 {
        return;
    }
    let released_ns = task.released_runtime_ns();
    let may_have_had_threads = released_ns != 0;
    if may_have_had_threads && is_counted(task) {
        return;
    }
    let leader = task.leader();
    let now_ns = now_mono_ns();
    let cgroup = task.owner();
    let key = DeathKey {
        cgroup,
        mono_s: (now_ns / NS_PER_S) as u32,
        status: status as u16,
        are_children: (leader.parent().owner() == cgroup).into(),
    };
    let Some(sums) = entry(&key) else { return losses::count(|lost| &mut lost.details) };
    add(&mut sums.count, 1);
    add(&mut sums.lived_ns, gap(leader.start_mono_ns(), now_ns));
    add(&mut sums.cpu_ns, released_ns + u64::from(unreleased) * leader.runtime_ns());
}

/// Marks the task's process as counted, and returns whether it was already.
#[inline(always)]
fn is_counted(task: Task) -> bool {
    let process = [task.process_address(), task.tgid().into()];
    COUNTED.insert(process, 0, BPF_NOEXIST.into()) == Err(-EEXIST)
}

#[inline(always)]
fn entry(key: &DeathKey) -> Option<&'static mut DeathSums> {
    let sums = DEATHS.get_ptr_mut(key).or_else(|| {
        // The insertion also fails if another CPU has just made it, so the result is ignored.
        let none = DeathSums { count: 0, lived_ns: 0, cpu_ns: 0 };
        let _ = DEATHS.insert(key, none, BPF_NOEXIST.into());
        DEATHS.get_ptr_mut(key)
    })?;
    // SAFETY: a preallocated map's values are never freed, and every write is atomic.
    Some(unsafe { &mut *sums })
}
