//! A test's own mount and network namespaces, which keep its servers apart from the machine's.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use cgmeter_tests::agent::output;
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::{host, wait_until};

/// A thread with its own loopback and its own `/run`, `/var/lib` and `/var/log`, which
/// the processes that it starts inherit.
pub struct Node {
    /// Holds the runtimes and their containers.
    pub top: Cgroup,
    runtimes: Cgroup,
}

impl Node {
    /// Runs `test` on a new node.
    pub fn isolate(test: impl FnOnce(&Self) -> Result<()> + Send) -> Result<()> {
        let isolated = || {
            // SAFETY: neither flag invalidates memory or a descriptor that Rust code holds.
            let unshared = unsafe { libc::unshare(libc::CLONE_NEWNS | libc::CLONE_NEWNET) };
            ensure!(unshared == 0, std::io::Error::last_os_error());
            shell(
                "mount --make-rprivate / && \
                 for dir in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 none $dir; done",
            )?;
            bring_up_loopback()?;
            let top = Cgroup::fresh()?;
            test(&Self { runtimes: top.child("runtimes")?, top })
        };
        thread::scope(|scope| scope.spawn(isolated).join())
            .map_err(|_| anyhow!("the test panicked"))?
    }

    /// A command whose process, and any daemon that it leaves, ends with the node.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Result<Command> {
        let procs = File::options().write(true).open(self.runtimes.dir.join("cgroup.procs"))?;
        let mut command = Command::new(program);
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(move || (&procs).write_all(b"0")) };
        Ok(command)
    }

    /// The kernel's account of a cgroup that a runtime has made.
    pub fn cpu_s(&self, path: &str) -> Result<f64> {
        Ok(host::field(self.file(path, "cpu.stat"), "usage_usec")? / 1e6)
    }

    /// Stops a container, so that the kernel's figures for it stand still.
    pub fn freeze(&self, path: &str) -> Result<()> {
        fs::write(self.file(path, "cgroup.freeze"), "1")?;
        let frozen = || Ok(host::field(self.file(path, "cgroup.events"), "frozen")? == 1.0);
        wait_until("a container to freeze", frozen)
    }

    fn file(&self, path: &str, name: &str) -> PathBuf {
        self.top.dir.join(&path[self.top.path.len() + 1..]).join(name)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Err(err) = self.top.write("cgroup.kill", 1) {
            eprintln!("{err:#}");
        }
        // On a hybrid host, the runtimes have made the same cgroup in each v1 hierarchy. Dropping
        // a `Cgroup` removes it.
        for hierarchy in fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten() {
            let path = self.top.path.clone();
            drop(Cgroup { dir: hierarchy.path().join(&path[1..]), path, v1_twin: None });
        }
    }
}

/// Does what `ip link set lo up` would, on a host that may not have `ip`.
fn bring_up_loopback() -> Result<()> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(bytemuck::cast_slice(b"lo"));
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    let socket = UnixDatagram::unbound()?;
    // SAFETY: the call only reads the request, which outlives it.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) };
    ensure!(result == 0, std::io::Error::last_os_error());
    Ok(())
}

/// What a command prints, if it succeeds.
pub fn stdout(command: &mut Command) -> Result<String> {
    Ok(output(command)?.succeeded()?.stdout.trim().to_owned())
}

pub fn shell(script: &str) -> Result<String> {
    stdout(Command::new("sh").args(["-ec", script]))
}
