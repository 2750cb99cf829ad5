//! The view of a wait queue, which tells who would be woken. No lock is held, so an entry can be gone
//! by the time that it is read. That costs one wrong sample.

use cgmeter_abi::files::reader;

use super::object::{copy, read};
use crate::config::{CONFIG, load};

const EPOLLIN: u32 = 1;

/// The address of the `list_head` in a `wait_queue_head`.
#[derive(Clone, Copy)]
pub struct WaitQueue(u64);

#[derive(Clone, Copy)]
pub struct Reader {
    /// One of [`reader`].
    pub kind: u8,
    /// The address of its `eventpoll`, or zero.
    pub epoll_set: u64,
}

impl WaitQueue {
    #[inline(always)]
    pub fn within(address: u64, offset: &'static u32) -> Self {
        Self(address + u64::from(load(offset)))
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.first_link().is_none()
    }

    /// It goes by the first entry. A thread that goes to sleep on a socket puts its entry
    /// before that of any epoll set.
    #[inline(always)]
    pub fn reader(self) -> Reader {
        let no_loop = |kind| Reader { kind, epoll_set: 0 };
        let files = &CONFIG.files;
        let Some(link) = self.first_link() else { return no_loop(reader::NOBODY) };
        let entry = link.wrapping_sub(load(&files.wait_entry_link).into());
        // An epoll set's entry has a function to call, and nothing private.
        if read::<u64>(entry, &files.wait_entry_private) != 0 {
            return no_loop(reader::THREAD);
        }
        let eppoll_entry = entry.wrapping_sub(load(&files.eppoll_entry_wait).into());
        let item = read(eppoll_entry, &files.eppoll_entry_item);
        if read::<u32>(item, &files.epitem_events) & EPOLLIN == 0 {
            return no_loop(reader::NOBODY);
        }
        let set = read(item, &files.epitem_ep);
        // A set can itself be polled, by a loop that is embedded in another.
        let has_no_sleeper = Self::within(set, &files.eventpoll_sleepers_list).is_empty()
            && Self::within(set, &files.eventpoll_pollers_list).is_empty();
        let kind = if has_no_sleeper { reader::BUSY_EPOLL } else { reader::IDLE_EPOLL };
        Reader { kind, epoll_set: set }
    }

    /// A bad address reads as zero, and so as an empty queue.
    #[inline(always)]
    fn first_link(self) -> Option<u64> {
        let link: u64 = copy(self.0, 0);
        (link != self.0 && link != 0).then_some(link)
    }
}
