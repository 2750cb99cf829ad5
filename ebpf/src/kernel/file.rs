//! The views of an open `file`, and of the pipe behind one.

use super::object::{Object, read};
use super::sock::Sock;
use super::wait_queue::WaitQueue;
use crate::config::CONFIG;

// These are macros, so BTF does not have them. They are the same on every supported architecture.
const S_IFMT: u16 = 0o170_000;
const S_IFSOCK: u16 = 0o140_000;
const S_IFIFO: u16 = 0o010_000;
const FMODE_READ: u32 = 1;
const FMODE_WRITE: u32 = 2;

#[derive(Clone, Copy)]
pub struct File(pub Object);

/// A `pipe_inode_info`, known by its address.
#[derive(Clone, Copy)]
pub struct Pipe(pub u64);

impl File {
    /// Its pipe, if it is an end of one or of a FIFO.
    #[inline(always)]
    pub fn pipe(self) -> Option<Pipe> {
        self.private_data_if(S_IFIFO).map(Pipe)
    }

    #[inline(always)]
    pub fn sock(self) -> Option<Sock> {
        self.private_data_if(S_IFSOCK).map(|socket| Sock(read(socket, &CONFIG.files.socket_sk)))
    }

    #[inline(always)]
    pub fn is_readable(self) -> bool {
        self.0.field::<u32>(&CONFIG.files.file_mode) & FMODE_READ != 0
    }

    #[inline(always)]
    pub fn is_writable(self) -> bool {
        self.0.field::<u32>(&CONFIG.files.file_mode) & FMODE_WRITE != 0
    }

    /// A file that was opened with `O_PATH` has its type, and no data.
    #[inline(always)]
    fn private_data_if(self, file_type: u16) -> Option<u64> {
        let mode: u16 = self.0.follow(&CONFIG.files.file_inode).field(&CONFIG.files.inode_mode);
        if mode & S_IFMT != file_type {
            return None;
        }
        let data = read(self.0.address(), &CONFIG.files.file_private_data);
        (data != 0).then_some(data)
    }
}

impl Pipe {
    /// About how many bytes have been read from it, which wraps. Each of its buffers holds up to a page.
    #[inline(always)]
    pub fn taken_bytes(self) -> u32 {
        read::<u32>(self.0, &CONFIG.files.pipe_tail).wrapping_mul(4096)
    }

    /// Whether it is full, and somebody waits for room.
    #[inline(always)]
    pub fn holds_up_a_writer(self) -> bool {
        let head: u32 = read(self.0, &CONFIG.files.pipe_head);
        let used = head.wrapping_sub(read(self.0, &CONFIG.files.pipe_tail));
        used != 0
            && used >= read(self.0, &CONFIG.files.pipe_max_usage)
            && !WaitQueue::within(self.0, &CONFIG.files.pipe_writers_list).is_empty()
    }
}
