//! Loads that make thousands of stalls or exits at once.

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, ensure};
use clap::Subcommand;

use crate::{create_children, fork_into, reap};

#[derive(Subcommand)]
pub enum Work {
    /// Make cgroups below PARENT, each with a process in uninterruptible sleep until the input ends;
    /// prints a line once all are on their way to sleep
    Hang { parent: PathBuf, cgroups: u32 },
    /// Let threads exit one after another, each while this process has another name
    Exits { threads: u32 },
}

impl Work {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Hang { parent, cgroups } => hang(&parent, cgroups),
            Self::Exits { threads } => {
                for number in 0..threads {
                    rustix::thread::set_name(&CString::new(format!("exit-{number}"))?)?;
                    ensure!(thread::spawn(|| ()).join().is_ok());
                }
                Ok(())
            }
        }
    }
}

/// The parent of a `vfork` sleeps uninterruptibly until its child has exited.
fn hang(parent: &Path, cgroups: u32) -> Result<()> {
    let (mut arrivals, arrival) = io::pipe()?;
    let sleep = || {
        // A `clone_args` starts with the flags. All else is zero, so the child gets a copy of the memory.
        let mut args = [0_u64; 8];
        args[0] = libc::CLONE_VFORK as u64;
        // SAFETY: this is a fork of a process with one thread.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args)) };
        assert!(pid >= 0, "{}", io::Error::last_os_error());
        if pid == 0 {
            (&arrival).write_all(b"x").unwrap();
            io::copy(&mut io::stdin(), &mut io::sink()).unwrap();
        } else {
            // SAFETY: it takes no pointer. `__WALL` is for a child that sends no signal as it exits.
            unsafe { libc::waitpid(pid as i32, std::ptr::null_mut(), libc::__WALL) };
        }
    };
    let mut sleepers = Vec::new();
    for dir in create_children(parent, 0..cgroups)? {
        sleepers.push(fork_into(&dir, sleep)?);
        arrivals.read_exact(&mut [0])?;
    }
    println!("{cgroups}");
    sleepers.into_iter().try_for_each(reap)
}
