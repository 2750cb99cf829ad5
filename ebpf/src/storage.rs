//! Task storage, for which aya has no wrapper.

use core::ptr::{from_mut, from_ref, null, null_mut};

use aya_ebpf::bindings::bpf_map_type::BPF_MAP_TYPE_TASK_STORAGE;
use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_LOCAL_STORAGE_GET_F_CREATE};
use aya_ebpf::helpers::generated::bpf_task_storage_get;

use crate::kernel::Task;

/// A BTF map declaration. The loader reads each number from the length of the array
/// that the field points to.
#[repr(C)]
pub struct TaskStorage<V> {
    r#type: *const [i32; BPF_MAP_TYPE_TASK_STORAGE as usize],
    map_flags: *const [i32; BPF_F_NO_PREALLOC as usize],
    key: *const i32,
    value: *const V,
}

// SAFETY: the pointers only carry types, and are never followed.
unsafe impl<V> Sync for TaskStorage<V> {}

impl<V> TaskStorage<V> {
    pub const fn new() -> Self {
        Self { r#type: null(), map_flags: null(), key: null(), value: null() }
    }

    /// A task's storage, or `None` if it is missing or busy. With `initial` it is allocated if need
    /// be, which must never happen under a run-queue lock.
    #[inline(always)]
    pub fn get(&self, task: Task, initial: Option<&mut V>) -> Option<&'static mut V> {
        let map = from_ref(self).cast_mut().cast();
        let (value, flags) = match initial {
            Some(value) => (from_mut(value).cast(), BPF_LOCAL_STORAGE_GET_F_CREATE.into()),
            None => (null_mut(), 0),
        };
        // SAFETY: the helper returns null or a `V` that outlives the program's run.
        unsafe {
            bpf_task_storage_get(map, task.as_ptr().cast(), value, flags).cast::<V>().as_mut()
        }
    }
}
