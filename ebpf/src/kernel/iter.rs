//! The contexts of the iterators over tasks, and over their files.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_seq_write;

use super::file::File;
use super::object::Object;
use super::task::Task;

/// A `bpf_iter__task`, the context of a task iterator.
#[repr(C)]
pub struct TaskIter {
    meta: *const IterMeta,
    task: Object,
}

/// A `bpf_iter__task_file`, which begins like a `bpf_iter__task`.
#[repr(C)]
pub struct FileIter {
    pub tasks: TaskIter,
    fd: u32,
    file: Object,
}

impl FileIter {
    /// `None` in the call that follows the last file.
    #[inline(always)]
    pub fn file(&self) -> Option<File> {
        self.file.non_null().map(File)
    }
}

/// A `bpf_iter_meta`.
#[repr(C)]
struct IterMeta {
    seq: *mut c_void,
    session_id: u64,
    seq_num: u64,
}

impl TaskIter {
    /// `None` in the call that follows the last task.
    #[inline(always)]
    pub fn task(&self) -> Option<Task> {
        if self.task.0.is_null() { None } else { Some(Task(self.task)) }
    }

    #[inline(always)]
    pub fn is_at_start(&self) -> bool {
        // SAFETY: `meta` is never null.
        unsafe { (*self.meta).seq_num == 0 }
    }

    /// Writes a record for the agent to read, and returns whether there was room.
    #[inline(always)]
    pub fn write<T>(&self, record: &T) -> bool {
        let bytes = core::ptr::from_ref(record).cast();
        // SAFETY: `meta` is never null, and `bytes` is as long as we say. If the
        // output is full, the kernel calls the program again for the same task.
        unsafe { bpf_seq_write((*self.meta).seq.cast(), bytes, size_of::<T>() as u32) == 0 }
    }
}
