//! Remembers when each event loop was last found asleep.
//!
//! A loop that is busy now may have slept many times since it read a request. That request is then held,
//! as a long poll is, and is not what the loop is busy with.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use cgmeter_abi::files::reader;

use crate::kernel::Reader;

const SLOT_BITS: u32 = 12;

/// Two loops that share a slot forget each other.
#[map]
static IDLE_LOOPS: Array<IdleLoop> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[repr(C)]
struct IdleLoop {
    epoll_set: u64,
    jiffies: u64,
}

/// One of [`reader`]. A loop counts as idle if it has been since data last came.
#[inline(always)]
pub fn reader_since(found: Reader, now_jiffies: u32, received_jiffies_ago: u32) -> u8 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    if found.epoll_set == 0 {
        return found.kind;
    }
    let slot = found.epoll_set.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - SLOT_BITS);
    let Some(known) = IDLE_LOOPS.get_ptr_mut(slot as u32) else { return found.kind };
    // SAFETY: a map value outlives the program's run, and it is plain integers. The agent makes one pass
    // at a time.
    let known = unsafe { &mut *known };
    if found.kind == reader::IDLE_EPOLL {
        *known = IdleLoop { epoll_set: found.epoll_set, jiffies: now_jiffies.into() };
    }
    let idle_jiffies_ago = now_jiffies.wrapping_sub(known.jiffies as u32);
    let has_slept = known.epoll_set == found.epoll_set && idle_jiffies_ago < received_jiffies_ago;
    if has_slept { reader::IDLE_EPOLL } else { found.kind }
}
