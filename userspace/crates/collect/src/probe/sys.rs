//! The system calls that no dependency wraps for us. Apart from the loop in `instructions`, this is
//! the agent's only `unsafe`.

#![expect(unsafe_code, reason = "system calls")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use bytemuck::Pod;
use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};
use perf_event_open_sys::ioctls;

/// What a counter counts.
#[derive(Clone, Copy)]
pub enum Target {
    /// Everything that runs on this CPU.
    Cpu(u32),
    ThisThread,
}

pub fn perf_event_open(
    mut attr: perf_event_attr,
    target: Target,
    leader: Option<BorrowedFd<'_>>,
) -> io::Result<OwnedFd> {
    attr.size = size_of_val(&attr) as u32;
    let leader = leader.map_or(-1, |fd| fd.as_raw_fd());
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    let (pid, cpu) = match target {
        Target::Cpu(cpu) => (-1, cpu.cast_signed()),
        Target::ThisThread => (0, -1),
    };
    // SAFETY: `attr` is as large as it says.
    let fd = unsafe { perf_event_open_sys::perf_event_open(&mut attr, pid, cpu, leader, flags) };
    check(fd.into())?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Starts or stops the group that `leader` leads.
pub fn perf_event_enable(leader: BorrowedFd<'_>, enabled: bool) -> io::Result<()> {
    let ioctl = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
    // SAFETY: neither request takes a pointer.
    check(unsafe { ioctl(leader.as_raw_fd(), 0) }.into())
}

/// A BPF map whose keys are `K` and whose values have a size known only at run time.
/// aya cannot use one, nor read in bulk, nor put a counter in a perf event array.
pub struct RawMap<K> {
    map: aya::maps::MapData,
    value_size: usize,
    key: std::marker::PhantomData<K>,
}

#[derive(Clone, Copy)]
enum BpfCommand {
    Lookup = 1,
    Update = 2,
    Delete = 3,
    LookupAndDelete = 21,
    LookupBatch = 24,
    LookupAndDeleteBatch = 25,
}

/// `bpf_attr`, for the commands on one element.
#[repr(C)]
struct ElementAttr {
    map_fd: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// `bpf_attr`, for the batch commands.
#[repr(C)]
struct BatchAttr {
    in_batch: u64,
    out_batch: u64,
    keys: u64,
    values: u64,
    count: u32,
    map_fd: u32,
}

impl<K: Pod> RawMap<K> {
    pub fn new(map: aya::maps::MapData) -> anyhow::Result<Self> {
        let info = map.info()?;
        anyhow::ensure!(info.key_size() as usize == size_of::<K>(), "a map has the wrong key");
        Ok(Self { map, value_size: info.value_size() as usize, key: std::marker::PhantomData })
    }

    /// The length of a value in the words that hold it.
    pub fn value_words(&self) -> usize {
        self.value_size.div_ceil(size_of::<u64>())
    }

    /// The value of `key`, which must be a `V`.
    pub fn get<V: Pod>(&self, key: K) -> io::Result<V> {
        let mut value = V::zeroed();
        self.element(BpfCommand::Lookup, key, bytemuck::bytes_of_mut(&mut value), 0)?;
        Ok(value)
    }

    pub fn contains(&self, key: K) -> bool {
        let mut value = vec![0_u64; self.value_words()];
        self.element(BpfCommand::Lookup, key, bytemuck::cast_slice_mut(&mut value), 0).is_ok()
    }

    pub fn set(&self, key: K, value: &[u8]) -> io::Result<()> {
        self.element(BpfCommand::Update, key, &mut value.to_vec(), 0)
    }

    /// Inserts a value of zeros, and fails with `AlreadyExists` if the key has one.
    pub fn insert_zeroed(&self, key: K) -> io::Result<()> {
        const BPF_NOEXIST: u64 = 1;
        self.element(BpfCommand::Update, key, &mut vec![0; self.value_size], BPF_NOEXIST)
    }

    pub fn delete(&self, key: K) -> io::Result<()> {
        let key = address(&raw const key);
        let mut attr = ElementAttr { map_fd: self.fd(), padding: 0, key, value: 0, flags: 0 };
        // SAFETY: `new` checked the key's size, and the command uses no value.
        unsafe { bpf(BpfCommand::Delete, &mut attr) }
    }

    /// Removes a value and returns it, with no gap between the two.
    pub fn take(&self, key: K) -> io::Result<Vec<u64>> {
        let mut value = vec![0; self.value_words()];
        self.element(BpfCommand::LookupAndDelete, key, bytemuck::cast_slice_mut(&mut value), 0)?;
        Ok(value)
    }

    /// Visits every element of an array or a hash map whose values are whole words.
    pub fn for_each(&self, visit: impl FnMut(K, &[u64])) -> io::Result<()> {
        self.batches(BpfCommand::LookupBatch, usize::MAX, visit)
    }

    /// Visits the first `count` elements of an array.
    pub fn for_first(&self, count: usize, visit: impl FnMut(K, &[u64])) -> io::Result<()> {
        self.batches(BpfCommand::LookupBatch, count, visit)
    }

    /// Like [`for_each`](Self::for_each), and removes each element as it is read.
    pub fn drain(&self, visit: impl FnMut(K, &[u64])) -> io::Result<()> {
        self.batches(BpfCommand::LookupAndDeleteBatch, usize::MAX, visit)
    }

    fn batches(
        &self,
        command: BpfCommand,
        mut left: usize,
        mut visit: impl FnMut(K, &[u64]),
    ) -> io::Result<()> {
        const BATCH: usize = 256;
        let words = self.value_words();
        let mut keys = vec![K::zeroed(); BATCH];
        let mut values = vec![0; BATCH * words];
        let mut cursor = 0_u32;
        // A null address starts at the beginning. Every later call goes on from the cursor.
        let mut in_batch = 0;
        loop {
            let out_batch = address(&raw mut cursor);
            let mut attr = BatchAttr {
                in_batch: std::mem::replace(&mut in_batch, out_batch),
                out_batch,
                keys: address(keys.as_mut_ptr()),
                values: address(values.as_mut_ptr()),
                count: BATCH.min(left) as u32,
                map_fd: self.fd(),
            };
            // SAFETY: both buffers hold `count` elements, and the cursor is a `u32`: a hash
            // map's bucket, or an array's key.
            let finished = match unsafe { bpf(command, &mut attr) } {
                Ok(()) => false,
                Err(err) if err.kind() == io::ErrorKind::NotFound => true,
                Err(err) => return Err(err),
            };
            for (key, value) in keys.iter().zip(values.chunks(words)).take(attr.count as usize) {
                visit(*key, value);
            }
            left -= attr.count as usize;
            if finished || left == 0 {
                return Ok(());
            }
        }
    }

    fn element(&self, command: BpfCommand, key: K, value: &mut [u8], flags: u64) -> io::Result<()> {
        assert!(value.len() >= self.value_size);
        let key = address(&raw const key);
        let value = address(value.as_mut_ptr());
        let mut attr = ElementAttr { map_fd: self.fd(), padding: 0, key, value, flags };
        // SAFETY: the key and the value are as large as the map's.
        unsafe { bpf(command, &mut attr) }
    }

    fn fd(&self) -> u32 {
        std::os::fd::AsFd::as_fd(self.map.fd()).as_raw_fd() as u32
    }
}

/// # Safety
///
/// `attr` must be the command's variant of `bpf_attr`, and its addresses valid for it.
unsafe fn bpf<A>(command: BpfCommand, attr: &mut A) -> io::Result<()> {
    let attr = std::ptr::from_mut(attr);
    // SAFETY: the caller's promise. The kernel takes the rest of the union as zero.
    check(unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, attr, size_of::<A>()) })
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

fn check(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Lets aya carry any plain type.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: bytemuck's `Pod` promises all that aya's does.
unsafe impl<T: Pod> aya::Pod for Plain<T> {}

/// How often this thread has given up its CPU to sleep.
pub fn voluntary_switches() -> io::Result<libc::c_long> {
    // SAFETY: an `rusage` is all integers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: it writes one `rusage`.
    let result = unsafe { libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage) };
    check(result.into())?;
    Ok(usage.ru_nvcsw)
}

/// Has each large block go back to the kernel as soon as it is freed.
///
/// By default glibc raises both thresholds to fit the largest block that it has seen freed, and
/// [`trim_heap`] does not reach the top of a thread's own arena. The megabytes that it takes to load
/// the sampler of stacks would then stay resident for good.
pub fn unmap_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes the allocator's lock, and affects no block that exists.
    unsafe {
        const LARGE_BYTES: libc::c_int = 1 << 20;
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGE_BYTES);
    }
}

/// Gives freed memory back to the kernel. Loading programs leaves megabytes.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only releases memory that is already free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps a static glibc to the name services built into it. Others, such as `mdns`
/// or `resolve`, are shared libraries of the host's glibc, and can crash ours.
pub fn use_builtin_name_services() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both are C strings, and no lookup has begun.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// Whom [`suspend`] stops.
#[derive(Clone, Copy)]
pub enum Suspended {
    Process,
    ProcessGroup,
}

/// Takes the default action of SIGTSTP although the signal has a handler, and returns once we are
/// resumed. Unlike SIGSTOP, it does nothing where there is no shell to resume us. It must be called
/// on the main thread, which the kernel then stops before `kill` returns.
pub fn suspend(whom: Suspended) -> io::Result<()> {
    let pid = match whom {
        Suspended::Process => std::process::id().cast_signed(),
        Suspended::ProcessGroup => 0,
    };
    // SAFETY: a `sigaction` of zeros is the default action. The one that is put back is the kernel's
    // own account of the handler.
    unsafe {
        let default: libc::sigaction = std::mem::zeroed();
        let mut handler = default;
        check(libc::sigaction(libc::SIGTSTP, &default, &mut handler).into())?;
        let sent = check(libc::kill(pid, libc::SIGTSTP).into());
        check(libc::sigaction(libc::SIGTSTP, &handler, std::ptr::null_mut()).into())?;
        sent
    }
}
