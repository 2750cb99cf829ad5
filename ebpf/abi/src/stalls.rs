//! The types for stalls, processes and closer looks.

use bytemuck::{Pod, Zeroable};

use crate::cgroup::CgroupId;

/// How many frames of a sleeping task's stack are sampled, from the innermost. A file system's own
/// function can be the eighth in a wait for a page.
pub const STACK_FRAMES: usize = 12;

/// Room for the name of a kernel function.
pub const SYMBOL_BYTES: usize = 128;

/// The shortest wait that is reported by its own length, and not only by its bucket.
pub const NOTABLE_WAIT_NS: u64 = 4_000_000;

/// The key of a pair of sums. These are sums that few cgroups have at any time, so they are kept in
/// a map of their own and not in the rows.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct SumKey {
    pub cgroup: CgroupId,
    /// One of the constants below, each of which says what `detail` and the sums are.
    pub kind: u32,
    pub detail: u32,
    pub words: [u64; 2],
}

impl SumKey {
    /// The time and the number of uninterruptible sleeps that waited for I/O.
    pub const DISK_STALL: u32 = 1;
    /// The time and the number of uninterruptible sleeps that waited for memory.
    pub const MEMORY_STALL: u32 = 2;
    /// The time and the number of all other uninterruptible sleeps.
    pub const KERNEL_STALL: u32 = 3;
    /// CPU time in direct reclaim.
    pub const RECLAIM: u32 = 4;
    /// Processes that the OOM killer ended.
    pub const OOM_KILLS: u32 = 5;
    /// The CPU time and the wait, since the last listing, of tasks that have exited or have left the
    /// cgroup. `words` is their process's `comm`. `detail` is an [`ExitedDetail`].
    pub const EXITED: u32 = 6;
    /// The longest wait, which is a maximum and not a sum. It comes from a row's [`LongestWaits`].
    pub const LONGEST_WAIT: u32 = 7;
    /// The number of OOM victims whose memory cgroup had the limit and the peak in `words`, in
    /// pages.
    pub const KILLED_AT: u32 = 13;

    /// The time in flight and the number of block requests. `words` is the disk's name.
    pub const REQUESTS: u32 = 8;
    /// The bytes of a disk's block requests. `words` is the disk's name.
    pub const REQUEST_BYTES: u32 = 9;
    /// The time and the number of sleeps that were ended by a task of the cgroup `words[0]`, which
    /// can be the same one. A kernel thread is unattributed.
    pub const WAKEUPS: u32 = 10;
    /// The time in softirqs, and the part of it that went on receiving packets that the interrupted
    /// task had just sent.
    pub const SOFTIRQS: u32 = 11;
    /// The time in the softirq `detail` on the CPU `words[0]`, for all cgroups together. It leaves
    /// out the receiving of a task's own packets.
    pub const SOFTIRQ_ON_CPU: u32 = 12;

    pub const fn new(cgroup: CgroupId, kind: u32) -> Self {
        Self { cgroup, kind, detail: 0, words: [0; 2] }
    }
}

/// The running totals, in a cgroup's row, of the stalls and kills for which their map had no room.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SpilledStalls {
    /// The first sum of each kind from [`FIRST_KIND`](Self::FIRST_KIND) on.
    pub amounts: [u64; SpilledStalls::KINDS],
    /// How many sleeps have ended, of all kinds together.
    pub ended: u64,
}

impl SpilledStalls {
    pub const FIRST_KIND: u32 = SumKey::DISK_STALL;
    pub const KINDS: usize = (SumKey::OOM_KILLS - Self::FIRST_KIND + 1) as usize;
}

/// A cgroup's longest wait in each of two rounds. The agent starts a round just before each reading.
///
/// The agent cannot clear a maximum without losing the rest of the row. So each word has its round
/// above the wait, and the first wait of a later round replaces it. Rounds use the two words in turn,
/// which keeps the last round's until it has been read.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LongestWaits([u64; 2]);

impl LongestWaits {
    /// Room for 78 hours.
    const WAIT_BITS: u32 = 48;
    const WAIT_MASK: u64 = (1 << Self::WAIT_BITS) - 1;

    #[inline(always)]
    pub fn keep(&mut self, round: u64, wait_ns: u64) {
        let word = (round << Self::WAIT_BITS) | wait_ns.min(Self::WAIT_MASK);
        let kept = &mut self.0[(round % 2) as usize];
        let is_of_another_round = (*kept ^ word) >> Self::WAIT_BITS != 0;
        if is_of_another_round || word > *kept {
            *kept = word;
        }
    }

    /// The longest wait that has been kept since `before`.
    pub fn since(self, before: Self) -> Option<u64> {
        let changed = self.0.into_iter().zip(before.0).filter(|(now, before)| now != before);
        changed.map(|(now, _)| now & Self::WAIT_MASK).max()
    }
}

/// The [`SumKey::detail`] of tasks that have exited.
#[derive(Clone, Copy)]
pub struct ExitedDetail {
    /// Their process's id, or zero if the whole process has exited.
    pub tgid: u32,
    /// One of [`policy`](crate::states::policy).
    pub policy: u8,
}

impl ExitedDetail {
    /// A process's id has at most 22 bits.
    const TGID_BITS: u32 = 24;

    pub const fn pack(self) -> u32 {
        ((self.policy as u32) << Self::TGID_BITS) | self.tgid
    }

    pub const fn unpack(detail: u32) -> Self {
        Self { tgid: detail % (1 << Self::TGID_BITS), policy: (detail >> Self::TGID_BITS) as u8 }
    }
}

/// What the `list_active` iterator reports for a task that has run or waited since it was last
/// reported, or that is paused.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ActiveTask {
    pub cgroup: CgroupId,
    pub cpu_ns: u64,
    pub wait_ns: u64,
    /// The name of the task's process.
    pub comm: [u64; 2],
    pub tgid: u32,
    /// Where it last ran.
    pub cpu: u32,
    /// How many CPUs the task may run on, which can include some that are offline.
    pub allowed_cpus: u32,
    pub is_kernel_thread: u8,
    /// Nonzero for a thread of the process that asked for the listing.
    pub is_agent: u8,
    /// One of [`policy`](crate::states::policy).
    pub policy: u8,
    /// One of [`paused_by`](crate::states::paused_by).
    pub paused_by: u8,
    /// How long ago it last ran.
    pub off_cpu_ns: u64,
    /// All the CPU time that it has used.
    pub runtime_ns: u64,
    /// It changes with anything that the programs `describe_task` and `describe_group` would say of
    /// its share of the CPUs.
    pub setup_hash: u64,
    /// The argument for `describe_task`.
    pub address: u64,
}

/// What the `sample_stacks` iterator reports for a task.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampledTask {
    pub cgroup: CgroupId,
    pub tgid: u32,
    /// The [`SumKey::kind`] of its stall, or zero if it has none.
    pub stall: u32,
    /// How long it has been in that stall, or else queued for a CPU.
    pub held_ns: u64,
    /// Return addresses, padded with zeros. A task that is not asleep has none.
    pub frames: [u64; STACK_FRAMES],
}

/// What the agent tells the programs of a closer look.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct LookState {
    pub since_mono_ns: u64,
    /// Nonzero if `sample_stacks` is to report every task, and not only the stalled ones.
    pub samples_all: u64,
    /// Unless this is zero, `sample_stacks` leaves out the tasks that have slept for longer.
    pub longest_sleep_ns: u64,
    /// When the last of the look's hooks had been attached. It is zero until then.
    pub attached_mono_ns: u64,
}

/// Which interrupt a CPU is in the middle of. It is kept up to date only during a closer look.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct InterruptState {
    /// The [`LookState::since_mono_ns`] of the look during which the other fields were written.
    pub look: u64,
    /// Nonzero within an interrupt's or a timer's handler.
    pub is_in_handler: u64,
    /// The address of the task that a softirq is running in, if one is.
    pub softirq_task: u64,
    pub softirq_since_mono_ns: u64,
    /// How many softirqs that one stands for.
    pub softirq_weight: u64,
    /// The address of a task that has sent a packet to this host, until that has been received.
    pub sender: u64,
}
