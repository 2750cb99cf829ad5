//! Measures what it costs to sample sockets, by the kernel's account of the agent's process.

use std::ffi::{CStr, CString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host;
use cgmeter_tests::load::Process;
use rustix::mount::{self, MountPropagationFlags};

const WARM_UP: Duration = Duration::from_secs(12);
const SPAN: Duration = Duration::from_secs(50);

/// One process holds at most this many, as each pair takes one of the loopback's ports.
const SOCKETS_IN_A_PROCESS: u32 = 10_000;

/// Two agents run side by side, of which one cannot sample sockets.
pub fn cost() -> Result<()> {
    println!("The share of one CPU that sampling sockets takes, over {} s", SPAN.as_secs());
    let btf = tempfile::NamedTempFile::new()?;
    for (sockets, callers) in [(1000, 0), (1000, 16), (1000, 500), (200_000, 16)] {
        let top = Cgroup::fresh()?;
        let mut loads = Vec::new();
        let mut idle = sockets - 2 * callers;
        while idle != 0 {
            let count = idle.min(SOCKETS_IN_A_PROCESS);
            loads.push(Process::load(&top, &format!("hold-sockets {count}"))?.ready()?);
            idle -= count;
        }
        let [server, clients] = [top.child("server")?, top.child("clients")?];
        let address = host::free_address()?;
        loads.push(Process::load(&server, &format!("answer {address} 200"))?.ready()?);
        if callers != 0 {
            loads.push(Process::load(&clients, &format!("ask {address} {callers} 600"))?);
        }
        let run = || cgmeter("run --exporter none -e cs");
        let mut blind = run();
        hide_sockets_from(&mut blind, btf.path())?;
        let agents = [Agent::start(&mut run())?, Agent::start(&mut blind)?];
        ensure!(agents[1].log().contains("cannot see who waits for whom"), "both sample sockets");
        let used_s = || anyhow::Ok([agents[0].process.cpu_s()?, agents[1].process.cpu_s()?]);
        sleep(WARM_UP);
        let before_s = used_s()?;
        sleep(SPAN);
        let after_s = used_s()?;
        let [with, without] =
            [0, 1].map(|at| 100.0 * (after_s[at] - before_s[at]) / SPAN.as_secs_f64());
        let says_so = if agents[0].log().contains("sampled less often") {
            ", and it says that it is slowed"
        } else {
            ""
        };
        println!(
            "  {sockets} sockets, {callers} callers waiting: {:.3}% ({with:.3}% against {without:.3}%){says_so}",
            with - without
        );
        // The callers go before their server, or they would report its end as an error.
        loads.into_iter().rev().for_each(drop);
    }
    Ok(())
}

/// Gives the command mounts of its own, in which the kernel's BTF lacks a structure that the pass needs.
fn hide_sockets_from(command: &mut Command, copy: &Path) -> Result<()> {
    const BTF: &CStr = c"/sys/kernel/btf/vmlinux";
    let mut btf = fs::read(BTF.to_str()?)?;
    let at = memchr::memmem::find(&btf, b"\0eppoll_entry\0").context("this kernel has no epoll")?;
    btf[at + 1] = b'x';
    fs::write(copy, btf)?;
    let copy = CString::new(copy.as_os_str().as_encoded_bytes())?;
    let hide = move || {
        // SAFETY: it takes no pointer.
        if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
            return Err(io::Error::last_os_error());
        }
        mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        Ok(mount::mount_bind(&*copy, BTF)?)
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(hide) };
    Ok(())
}
