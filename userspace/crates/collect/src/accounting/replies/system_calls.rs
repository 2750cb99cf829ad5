//! Names the system call in which a thread sleeps, and tells what can end that sleep.

use std::borrow::Cow;

use cgmeter_abi::threads::SampledThread;
use libc::c_long;

pub struct Sleep {
    pub call: Cow<'static, str>,
    /// Whether only another thread or process can end it.
    pub is_for_another: bool,
}

/// What ends a sleep in a call.
#[derive(Clone, Copy)]
enum EndedBy {
    IoOrTimer,
    Another,
    /// Another, unless its fourth argument points to a timeout.
    AnotherOrTimespec,
    /// Another, unless its fourth argument is a timeout that is not negative.
    AnotherOrMilliseconds,
}

macro_rules! calls {
    ($($(#[$only:meta])? $number:ident $name:literal $ended_by:expr,)*) => {
        &[$($(#[$only])? (libc::$number, $name, $ended_by),)*]
    };
}

/// The calls in which servers usually sleep. PostgreSQL waits for its locks in `epoll_wait`.
const CALLS: &[(c_long, &str, EndedBy)] = {
    use EndedBy::{Another, AnotherOrMilliseconds, AnotherOrTimespec, IoOrTimer};
    calls![
        SYS_futex "futex" AnotherOrTimespec,
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        SYS_semop "semop" Another,
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        SYS_semtimedop "semop" AnotherOrTimespec,
        #[cfg(not(target_arch = "aarch64"))]
        SYS_epoll_wait "epoll_wait" AnotherOrMilliseconds,
        SYS_epoll_pwait "epoll_wait" AnotherOrMilliseconds,
        SYS_flock "flock" Another,
        SYS_fcntl "fcntl" Another,
        #[cfg(not(target_arch = "aarch64"))]
        SYS_poll "poll" IoOrTimer,
        SYS_ppoll "poll" IoOrTimer,
        SYS_pselect6 "select" IoOrTimer,
        SYS_io_uring_enter "io_uring_enter" IoOrTimer,
        SYS_nanosleep "nanosleep" IoOrTimer,
        SYS_clock_nanosleep "nanosleep" IoOrTimer,
        SYS_read "read" IoOrTimer,
        SYS_readv "read" IoOrTimer,
        SYS_pread64 "read" IoOrTimer,
        SYS_write "write" IoOrTimer,
        SYS_writev "write" IoOrTimer,
        SYS_pwrite64 "write" IoOrTimer,
        SYS_recvfrom "recv" IoOrTimer,
        SYS_recvmsg "recv" IoOrTimer,
        SYS_sendto "send" IoOrTimer,
        SYS_sendmsg "send" IoOrTimer,
        SYS_connect "connect" IoOrTimer,
        #[cfg(not(target_arch = "s390x"))]
        SYS_accept "accept" IoOrTimer,
        SYS_accept4 "accept" IoOrTimer,
        SYS_openat "open" IoOrTimer,
        SYS_fsync "fsync" IoOrTimer,
        SYS_fdatasync "fsync" IoOrTimer,
        SYS_wait4 "wait" IoOrTimer,
        SYS_waitid "wait" IoOrTimer,
    ]
};

impl Sleep {
    pub fn of(SampledThread { call, timeout, .. }: &SampledThread) -> Self {
        let known = CALLS.iter().find(|(number, ..)| *number == c_long::from(*call));
        let Some(&(_, name, ended_by)) = known else {
            let call = match *call {
                u16::MAX => "a page fault".into(),
                number => format!("system call {number}").into(),
            };
            return Self { call, is_for_another: false };
        };
        let is_for_another = match ended_by {
            EndedBy::IoOrTimer => false,
            EndedBy::Another => true,
            EndedBy::AnotherOrTimespec => *timeout == 0,
            EndedBy::AnotherOrMilliseconds => (*timeout as i32) < 0,
        };
        Self { call: name.into(), is_for_another }
    }
}
