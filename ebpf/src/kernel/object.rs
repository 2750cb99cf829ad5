//! Reads the fields of kernel structures, at offsets that the agent supplies.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use cgmeter_abi::Offsets;

use crate::config::{CONFIG, load};

pub static OFFSETS: &Offsets = &CONFIG.offsets;

/// A field's offset, as a placeholder for the agent to fill in.
macro_rules! offset {
    ($field:ident) => {
        cgmeter_abi::PLACEHOLDER + core::mem::offset_of!(cgmeter_abi::Offsets, $field)
    };
}
pub(super) use offset;

/// How far into its structure a field lies.
pub trait Offset {
    fn bytes(self) -> usize;
}

/// An offset from [`offset`], which the agent writes into the load itself. It costs no instruction.
impl Offset for usize {
    #[inline(always)]
    fn bytes(self) -> usize {
        self
    }
}

/// An offset that is read from a read-only global. That costs a load, which is acceptable off the
/// hot path.
impl Offset for &'static u32 {
    #[inline(always)]
    fn bytes(self) -> usize {
        load(self) as usize
    }
}

/// Reads kernel memory through a helper, for a value that is no single field or lies where the
/// verifier cannot follow. A bad address gives zeros.
#[inline(always)]
pub fn copy<T: Copy>(address: u64, offset: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let source = address.wrapping_add(offset) as *const _;
    // SAFETY: the helper survives any address, and `T` is integers. It writes zeros if it fails, so
    // its result is not tested, which would give the verifier a second path to try.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, source);
        value.assume_init()
    }
}

/// Reads a field of the structure at `address`.
#[inline(always)]
pub(super) fn read<T: Copy + Default>(address: u64, offset: &'static u32) -> T {
    copy(address, load(offset).into())
}

/// A pointer whose kernel type the verifier knows.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Object(pub *const u8);

impl Object {
    #[inline(always)]
    pub fn field<T: Copy>(self, offset: impl Offset) -> T {
        // SAFETY: the verifier rejects the program unless a field of this size lies
        // here, and the kernel handles a fault. Volatile keeps the loads in order.
        unsafe { self.0.add(offset.bytes()).cast::<T>().read_volatile() }
    }

    /// The object that a pointer field points to.
    #[inline(always)]
    pub fn follow(self, offset: impl Offset) -> Self {
        self.field(offset)
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0 as u64
    }

    #[inline(always)]
    pub fn non_null(self) -> Option<Self> {
        if self.0.is_null() { None } else { Some(self) }
    }
}
