//! A cgroup with the same path in every hierarchy, as a container runtime makes it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use anyhow::{Context, Result};

use crate::cgroup::Cgroup;
use crate::{host, load};

/// Those whose files a case or an advice may write, by their names in cgroup v1.
const V1_CONTROLLERS: [&str; 6] = ["cpu", "cpuset", "memory", "pids", "blkio", "freezer"];

/// The cgroups go with the last clone.
#[derive(Clone)]
pub struct Workload {
    /// That of cgroup v2 is first.
    cgroups: Rc<[Cgroup]>,
}

impl Workload {
    pub fn top() -> Result<Self> {
        let mut cgroups = vec![Cgroup::fresh()?];
        let path = cgroups[0].path.clone();
        if host::require_guest().is_ok() {
            enable_controllers(&host::cgroup2_mount()?)?;
        }
        for controller in V1_CONTROLLERS {
            let Some(mount) = host::v1_mount(controller)? else { continue };
            let dir = mount.join(&path[1..]);
            fs::create_dir_all(&dir)?;
            cgroups.push(Cgroup { dir: dir.clone(), path: path.clone(), v1_twin: None });
            // In v1 a new cpuset is empty, and takes no process, unless its parent says to clone it.
            if controller == "cpuset" {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(dir.join(file), fs::read(mount.join(file))?)?;
                }
                fs::write(dir.join("cgroup.clone_children"), "1")?;
            }
        }
        Ok(Self { cgroups: cgroups.into() })
    }

    pub fn child(&self, name: &str) -> Result<Self> {
        enable_controllers(&self.cgroups[0].dir)?;
        let children = self.cgroups.iter().map(|cgroup| cgroup.child(name));
        Ok(Self { cgroups: children.collect::<Result<_>>()? })
    }

    pub fn path(&self) -> &str {
        &self.cgroups[0].path
    }

    pub fn dirs(&self) -> impl Iterator<Item = &Path> {
        self.cgroups.iter().map(|cgroup| cgroup.dir.as_path())
    }

    pub fn cpu_s(&self) -> Result<f64> {
        self.cgroups[0].cpu_s()
    }

    /// Has the command's process enter it before it is executed.
    pub fn admit(&self, command: &mut Command) -> Result<()> {
        self.cgroups.iter().try_for_each(|cgroup| load::enter(cgroup, command).map(drop))
    }

    /// The file of that name, in whichever hierarchy has it.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        self.dirs().map(|dir| dir.join(name)).find(|file| file.exists())
    }

    pub fn get(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.existing_file(name)?)?.trim().to_owned())
    }

    pub fn set(&self, name: &str, value: impl ToString) -> Result<()> {
        let value = value.to_string();
        let written = fs::write(self.existing_file(name)?, &value);
        written.with_context(|| format!("writing `{value}` to {name} of {}", self.path()))
    }

    pub fn limit_cpu(&self, cpus: f64) -> Result<()> {
        self.set(self.either("cpu.max", "cpu.cfs_quota_us"), (cpus * 100_000.0).round())
    }

    pub fn limit_memory(&self, mib: u32) -> Result<()> {
        self.set(self.either("memory.max", "memory.limit_in_bytes"), format!("{mib}M"))
    }

    /// The kernel raises the 1 of `cpu.shares` to its least, 2.
    pub fn give_the_least_weight(&self) -> Result<()> {
        self.set(self.either("cpu.weight", "cpu.shares"), 1)
    }

    /// Moves the processes of `other` into this workload's group of v1's `cpu` controller.
    pub fn schedule(&self, other: &Self) -> Result<()> {
        let procs = self.existing_file("cpu.shares")?.with_file_name("cgroup.procs");
        for process in other.members("cgroup.procs")? {
            fs::write(&procs, process.as_raw_nonzero().to_string())?;
        }
        Ok(())
    }

    /// The same for a command's process, before it is executed.
    pub fn schedule_command(&self, command: &mut Command) -> Result<()> {
        let group = self.cgroups.iter().find(|cgroup| cgroup.dir.join("cpu.shares").exists());
        load::enter(group.context("the cpu controller is not on cgroup v1")?, command).map(drop)
    }

    /// The ids in `cgroup.procs` or `cgroup.threads`.
    pub fn members(&self, file: &str) -> Result<Vec<rustix::process::Pid>> {
        let pid = |id: &str| rustix::process::Pid::from_raw(id.parse().ok()?);
        Ok(self.get(file)?.lines().filter_map(pid).collect())
    }

    pub fn signal(&self, signal: rustix::process::Signal) -> Result<()> {
        for process in self.members("cgroup.procs")? {
            ignore_the_exited(rustix::process::kill_process(process, signal))?;
        }
        Ok(())
    }

    fn either<'a>(&self, v2_name: &'a str, v1_name: &'a str) -> &'a str {
        if self.file(v2_name).is_some() { v2_name } else { v1_name }
    }

    fn existing_file(&self, name: &str) -> Result<PathBuf> {
        self.file(name).with_context(|| format!("{} has no {name}", self.path()))
    }
}

/// For a call on a task that was listed a moment ago.
pub fn ignore_the_exited(result: rustix::io::Result<()>) -> Result<()> {
    match result {
        Err(rustix::io::Errno::SRCH) => Ok(()),
        other => Ok(other?),
    }
}

/// Gives the children of a v2 cgroup all the controllers that it has.
fn enable_controllers(dir: &Path) -> Result<()> {
    for controller in fs::read_to_string(dir.join("cgroup.controllers"))?.split_whitespace() {
        fs::write(dir.join("cgroup.subtree_control"), format!("+{controller}"))?;
    }
    Ok(())
}
