//! Typed views of the kernel's structures. No other module knows their layout.
//!
//! Rust emits no CO-RE relocations, so the agent finds each offset in the running
//! kernel's BTF and writes it into the instructions. The verifier checks them against
//! the same BTF, and allows direct loads. A load through a null or stale pointer gives zero.
//!
//! Its files import one another in this order: `object`, `cgroup`, `group`, `run_queue`, `task`,
//! `task_states`, `wait_queue`, `sock`, `tcp`, `file`, `iter`.

mod cgroup;
mod file;
mod group;
mod iter;
mod object;
mod run_queue;
mod sock;
mod task;
mod task_states;
mod tcp;
mod wait_queue;

use aya_ebpf::helpers::generated::{bpf_jiffies64, bpf_ktime_get_ns};

pub use self::cgroup::{CssSet, KernelCgroup};
pub use self::file::{File, Pipe};
pub use self::group::GroupAt;
pub use self::iter::{FileIter, TaskIter};
pub use self::object::{Object, copy};
pub use self::run_queue::{CfsRq, Rq};
pub use self::sock::Sock;
pub use self::task::{Task, TaskAt};
pub use self::tcp::TcpSock;
pub use self::wait_queue::Reader;

/// The time by the monotonic clock.
#[inline(always)]
pub fn now_mono_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// The low bits of the count of ticks, as TCP keeps its times.
#[inline(always)]
pub fn jiffies() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_jiffies64() as u32 }
}
