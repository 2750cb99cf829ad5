//! Cgroups that a test makes for itself, and that go when it ends.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};

use crate::{host, wait_until};

const BYTES_PER_MIB: f64 = 1_048_576.0;

pub struct Cgroup {
    pub dir: PathBuf,
    /// From the hierarchy's root, as the agent reports it.
    pub path: String,
    /// On a hybrid host, the directory of the same path in the v1 hierarchy that has its controller.
    pub v1_twin: Option<PathBuf>,
}

impl Cgroup {
    /// A cgroup under the root, with a name that nothing else has.
    pub fn fresh() -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("cgmeter-test-{}-{number}", std::process::id());
        Self::make(host::cgroup2_mount()?.join(&name), format!("/{name}"))
    }

    pub fn child(&self, name: impl AsRef<OsStr>) -> Result<Self> {
        let name = name.as_ref();
        let mut child =
            Self::make(self.dir.join(name), format!("{}/{}", self.path, name.display()))?;
        if let Some(parent_twin) = &self.v1_twin {
            fs::create_dir(child.v1_twin.insert(parent_twin.join(name)))?;
        }
        Ok(child)
    }

    fn make(dir: PathBuf, path: String) -> Result<Self> {
        fs::create_dir(&dir).with_context(|| format!("making {}; is this root?", dir.display()))?;
        Ok(Self { dir, path, v1_twin: None })
    }

    /// A fresh cgroup that has this controller, under cgroup v1 or v2.
    pub fn controlled(controller: &str) -> Result<Self> {
        let mut cgroup = Self::fresh()?;
        let v1_name = if controller == "io" { "blkio" } else { controller };
        if let Some(mount) = host::v1_mount(v1_name)? {
            fs::create_dir(cgroup.v1_twin.insert(mount.join(&cgroup.path[1..])))?;
        } else if !cgroup.dir.join(format!("{controller}.max")).exists() {
            let control = host::cgroup2_mount()?.join("cgroup.subtree_control");
            host::reconfigure(&control.to_string_lossy(), &format!("+{controller}"))?;
        }
        Ok(cgroup)
    }

    /// A fresh cgroup that may use `quota_us` of every 100 ms.
    pub fn limited(quota_us: u32) -> Result<Self> {
        let cgroup = Self::controlled("cpu")?;
        cgroup.limit_cpu(quota_us)?;
        Ok(cgroup)
    }

    pub fn limit_cpu(&self, quota_us: u32) -> Result<()> {
        match &self.v1_twin {
            Some(twin) => Ok(fs::write(twin.join("cpu.cfs_quota_us"), quota_us.to_string())?),
            None => self.write("cpu.max", quota_us),
        }
    }

    /// Limits its read requests on `disk`, which is a name in `/dev`.
    pub fn limit_reads(&self, disk: &str, per_second: u32) -> Result<()> {
        let device = fs::read_to_string(format!("/sys/block/{disk}/dev"))?;
        match &self.v1_twin {
            Some(twin) => {
                let file = twin.join("blkio.throttle.read_iops_device");
                Ok(fs::write(file, format!("{} {per_second}", device.trim()))?)
            }
            None => self.write("io.max", format!("{} riops={per_second}", device.trim())),
        }
    }

    /// A fresh cgroup that has the memory controller.
    pub fn metered() -> Result<Self> {
        Self::controlled("memory")
    }

    /// The cgroup must be [`metered`](Self::metered). The limit covers the kernel's memory too.
    pub fn limit_memory(&self, mib: u32) -> Result<()> {
        match &self.v1_twin {
            Some(twin) => Ok(fs::write(twin.join("memory.limit_in_bytes"), format!("{mib}M"))?),
            None => self.write("memory.max", format!("{mib}M")),
        }
    }

    /// The memory that it is charged for, page cache included.
    pub fn used_mib(&self) -> Result<f64> {
        self.memory_mib("memory.current", "memory.usage_in_bytes")
    }

    /// The most memory that it has been charged for, where the kernel says.
    pub fn peak_mib(&self) -> Option<f64> {
        self.memory_mib("memory.peak", "memory.max_usage_in_bytes").ok()
    }

    fn memory_mib(&self, v2_file: &str, v1_file: &str) -> Result<f64> {
        let v1 = self.v1_twin.as_ref().map(|twin| twin.join(v1_file));
        let bytes = fs::read_to_string(v1.unwrap_or(self.dir.join(v2_file)))?;
        Ok(bytes.trim().parse::<f64>()? / BYTES_PER_MIB)
    }

    /// All that the kernel has allocated on its processes' behalf.
    pub fn kernel_mib(&self) -> Result<f64> {
        let bytes = match &self.v1_twin {
            Some(twin) => {
                fs::read_to_string(twin.join("memory.kmem.usage_in_bytes"))?.trim().parse()?
            }
            None => host::field(self.dir.join("memory.stat"), "kernel")?,
        };
        Ok(bytes / BYTES_PER_MIB)
    }

    /// The kernel's own account of its throttling: the seconds, and the periods.
    pub fn throttled(&self) -> Result<(f64, f64)> {
        let stat = self.v1_twin.as_ref().unwrap_or(&self.dir).join("cpu.stat");
        let seconds = match self.v1_twin {
            Some(_) => host::field(&stat, "throttled_time")? / 1e9,
            None => host::field(&stat, "throttled_usec")? / 1e6,
        };
        Ok((seconds, host::field(&stat, "nr_throttled")?))
    }

    pub fn write(&self, file: &str, value: impl ToString) -> Result<()> {
        let written = fs::write(self.dir.join(file), value.to_string());
        written.with_context(|| format!("writing {file} of {}", self.path))
    }

    /// The kernel's own account of its CPU time, descendants included.
    pub fn cpu_s(&self) -> Result<f64> {
        Ok(host::field(self.dir.join("cpu.stat"), "usage_usec")? / 1e6)
    }

    pub fn wait_for_cpu(&self, seconds: f64) -> Result<()> {
        wait_until(&format!("{} to use {seconds} s", self.path), || Ok(self.cpu_s()? >= seconds))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A task that has been reaped can take a moment longer to leave.
        for dir in self.v1_twin.iter().chain([&self.dir]) {
            if let Err(err) = wait_until("a cgroup to empty", || Ok(remove_tree(dir))) {
                eprintln!("{} remains: {err}", dir.display());
            }
        }
    }
}

/// Removes a cgroup and all below it. Returns whether it is gone.
fn remove_tree(dir: &Path) -> bool {
    if fs::remove_dir(dir).is_ok() {
        return true;
    }
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_tree(&entry.path());
        }
    }
    fs::remove_dir(dir).is_ok() || !dir.exists()
}
