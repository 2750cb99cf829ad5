//! Where a case runs: its cgroups, its folders and its processes, which all go when it is dropped.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result, bail, ensure};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;

use super::workload::Workload;
use super::{check_interrupt, finish};
use crate::load::Process;
use crate::{host, lab, wait_until};

/// The host's name in every recording, in place of this machine's.
const NODE_NAME: &str = "node";

/// Below the ports that the kernel gives to clients, so a server that restarts finds its own free.
static NEXT_PORT: AtomicU16 = AtomicU16::new(10_000);

pub struct Stage {
    processes: Vec<(String, Process)>,
    /// The first is the parent of the others.
    workloads: Vec<Workload>,
    dir: TempDir,
}

/// Gives this process, which must have one thread, its own network, mounts, host name and System V
/// memory. So a load can reach only the servers that were staged, and what is killed leaves nothing.
pub fn isolate() -> Result<()> {
    let namespaces =
        libc::CLONE_NEWNET | libc::CLONE_NEWNS | libc::CLONE_NEWUTS | libc::CLONE_NEWIPC;
    // SAFETY: it takes no pointer.
    let has_unshared = unsafe { libc::unshare(namespaces) } == 0;
    ensure!(has_unshared, "making namespaces: {}; is this root?", std::io::Error::last_os_error());
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    rustix::system::sethostname(NODE_NAME.as_bytes())?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    finish(Command::new(program("ip")?).args(["link", "set", "lo", "up"]))
}

/// The path of one of the lab's programs. A guest has them on its `PATH`.
pub fn program(name: &str) -> Result<PathBuf> {
    if host::require_guest().is_ok() { Ok(name.into()) } else { lab::part(name) }
}

/// For a program that a fault starts, when there is no time to install it.
pub fn set_up_beforehand(name: &str) -> Result<()> {
    program(name).map(drop)
}

pub fn new_port() -> u16 {
    NEXT_PORT.fetch_add(1, Ordering::Relaxed)
}

impl Stage {
    pub fn new(parent: &Workload, name: &str) -> Result<Self> {
        // Unlike `/tmp`, this is on a disk.
        let var = if host::require_guest().is_ok() { "/tmp" } else { "/var/tmp" };
        let dir = TempDir::with_prefix_in("cgmeter-score-", var)?;
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755))?;
        let stage = Self { processes: Vec::new(), workloads: vec![parent.child(name)?], dir };
        fs::create_dir(stage.memory_dir())?;
        mount::mount("tmpfs", stage.memory_dir(), "tmpfs", MountFlags::empty(), None)?;
        Ok(stage)
    }

    /// The parent of its workloads.
    pub fn top(&self) -> &Workload {
        &self.workloads[0]
    }

    /// The workload with a name such as `api` or `pod/app`. It is made if it is new.
    pub fn workload(&mut self, name: &str) -> Result<Workload> {
        if let Some(known) = self.find(&format!("{}/{name}", self.top().path())) {
            return Ok(known.clone());
        }
        let workload = match name.rsplit_once('/') {
            Some((parent, last)) => self.workload(parent)?.child(last)?,
            None => self.top().child(name)?,
        };
        self.workloads.push(workload.clone());
        Ok(workload)
    }

    pub fn find(&self, path: &str) -> Option<&Workload> {
        self.workloads.iter().find(|workload| workload.path() == path)
    }

    /// The path of a file that is kept in memory, so that using it waits for no disk.
    pub fn file(&self, name: &str) -> String {
        self.memory_dir().join(name).display().to_string()
    }

    pub fn file_on_disk(&self, name: &str) -> String {
        self.dir.path().join(name).display().to_string()
    }

    /// Writes such a file, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        fs::write(self.file(name), contents)?;
        Ok(self.file(name))
    }

    /// A command that will run in a workload, out of the reach of the terminal's Ctrl-C.
    pub fn command(
        &mut self,
        workload: &str,
        program: impl AsRef<OsStr>,
        args: &str,
    ) -> Result<Command> {
        let errors = File::options().append(true).create(true).open(self.file("errors"))?;
        let mut command = Command::new(program);
        command.args(args.split_whitespace()).current_dir(self.memory_dir()).process_group(0);
        command.env_clear().env("PATH", "/usr/bin:/bin:/sbin").env("TMPDIR", self.memory_dir());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
        self.workload(workload)?.admit(&mut command)?;
        Ok(command)
    }

    /// Starts a process that must last as long as the stage, and returns its id.
    pub fn spawn(&mut self, command: &mut Command) -> Result<u32> {
        let process = Process::spawn(command)?;
        let pid = process.pid();
        self.processes.push((command.get_program().display().to_string(), process));
        Ok(pid)
    }

    /// Starts a command line whose first word is a path, or one of the lab's programs.
    pub fn start(&mut self, workload: &str, line: &str) -> Result<()> {
        let (name, args) = line.split_once(' ').unwrap_or((line, ""));
        let path = if name.starts_with('/') { name.into() } else { program(name)? };
        let mut command = self.command(workload, path, args)?;
        self.spawn(&mut command).map(drop)
    }

    pub fn shell(&mut self, workload: &str, script: &str) -> Result<Command> {
        let mut command = self.command(workload, "sh", "-c")?;
        command.arg(script);
        Ok(command)
    }

    pub fn start_script(&mut self, workload: &str, script: &str) -> Result<()> {
        let mut command = self.shell(workload, script)?;
        self.spawn(&mut command).map(drop)
    }

    /// Fails at once if a process ends meanwhile.
    pub fn wait_until(&mut self, what: &str, mut check: impl FnMut() -> bool) -> Result<()> {
        wait_until(what, || {
            check_interrupt()?;
            self.check_processes().with_context(|| format!("waiting for {what}"))?;
            Ok(check())
        })
    }

    pub fn wait_for_port(&mut self, port: u16) -> Result<u16> {
        self.wait_until("a server", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok())?;
        Ok(port)
    }

    pub fn check_processes(&mut self) -> Result<()> {
        let errors = self.file("errors");
        for (name, process) in &mut self.processes {
            if let Some(status) = process.0.try_wait()? {
                let errors = fs::read_to_string(errors).unwrap_or_default();
                bail!("{name} ended with {status}\n{errors}");
            }
        }
        Ok(())
    }

    fn memory_dir(&self) -> PathBuf {
        Path::join(self.dir.path(), "memory")
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // A task in v1's freezer does not die until it is thawed. Without that freezer this fails.
        for workload in &self.workloads {
            let _ = workload.set("freezer.state", "THAWED");
        }
        let killed = self.top().set("cgroup.kill", 1);
        self.processes.clear();
        let is_empty = || Ok(self.top().get("cgroup.events")?.contains("populated 0"));
        let emptied = killed.and_then(|()| wait_until("the processes to end", is_empty));
        // This takes along whatever is mounted below it.
        let unmounted = mount::unmount(self.memory_dir(), UnmountFlags::DETACH);
        if let Err(err) = emptied.and(unmounted.map_err(Into::into)) {
            eprintln!("cleaning up {}: {err:#}", self.top().path());
        }
    }
}
