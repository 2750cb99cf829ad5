//! The cgroups and processes of a verification. They are removed when it ends. After a SIGKILL,
//! empty cgroups are left behind.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use log::warn;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use super::worker::{Job, OwnCount, WORKER_COMMAND};

const PREFIX: &str = "cgmeter-verify-";

/// How long a process that has been killed may take to leave its cgroup.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// A cgroup below the root, and those of the workloads below that.
pub struct OwnCgroups {
    dir: PathBuf,
    /// The cgroup's path from the hierarchy's root.
    pub path: String,
}

/// A workload that is ready, and asleep in its cgroup. It is killed when this is dropped.
pub struct Worker {
    child: Child,
    lines: BufReader<ChildStdout>,
    dir: PathBuf,
    pub path: String,
    before: KernelAccount,
}

/// What the kernel itself has summed for a workload.
#[derive(Clone, Copy, Default)]
pub struct KernelAccount {
    pub cpu_ns: u64,
    pub wait_ns: u64,
}

impl OwnCgroups {
    pub fn make(mount: &Path) -> Result<Self> {
        let name = format!("{PREFIX}{}-{:04x}", std::process::id(), fastrand::u16(..));
        let dir = mount.join(&name);
        fs::create_dir(&dir).with_context(|| {
            format!(
                "--verify needs root and a writable cgroup mount, to make the cgroup {}",
                dir.display()
            )
        })?;
        Ok(Self { dir, path: format!("/{name}") })
    }

    /// Starts a workload, and has it prepare in a cgroup that is not checked.
    pub async fn prepare(&self, name: &str, job: Job) -> Result<Worker> {
        let mut child = Command::new("/proc/self/exe")
            .args([WORKER_COMMAND, &serde_json::to_string(&job)?])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("starting a workload")?;
        let lines = BufReader::new(child.stdout.take().context("a workload has no output")?);
        let dir = self.dir.join(name);
        let path = format!("{}/{name}", self.path);
        let mut worker = Worker { child, lines, dir, path, before: KernelAccount::default() };
        worker.move_to(&self.dir.join("setup"))?;
        worker.start().await?;
        worker.next_line().await?;
        worker.move_to(&worker.dir)?;
        worker.before = worker.account()?;
        Ok(worker)
    }
}

impl Drop for OwnCgroups {
    fn drop(&mut self) {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        let children =
            fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        for dir in children.filter(|path| path.is_dir()).chain([self.dir.clone()]) {
            while let Err(err) = fs::remove_dir(&dir) {
                if err.kind() != io::ErrorKind::ResourceBusy || Instant::now() > deadline {
                    warn!("cannot remove the cgroup {}: {err}", dir.display());
                    break;
                }
                thread::sleep(Duration::from_millis(2));
            }
        }
    }
}

impl Worker {
    pub async fn start(&mut self) -> Result<()> {
        let input = self.child.stdin.as_mut().context("a workload has no input")?;
        input.write_all(b"\n").await.context("a workload has ended early")
    }

    /// Waits for the work to be done.
    pub async fn finish(&mut self) -> Result<(OwnCount, KernelAccount)> {
        let own = serde_json::from_str(&self.next_line().await?)?;
        let after = self.account()?;
        let cpu_ns = after.cpu_ns.saturating_sub(self.before.cpu_ns);
        let wait_ns = after.wait_ns.saturating_sub(self.before.wait_ns);
        Ok((own, KernelAccount { cpu_ns, wait_ns }))
    }

    async fn next_line(&mut self) -> Result<String> {
        let mut line = String::new();
        anyhow::ensure!(self.lines.read_line(&mut line).await? != 0, "a workload has ended early");
        Ok(line)
    }

    fn move_to(&self, dir: &Path) -> Result<()> {
        let pid = self.pid()?.to_string();
        let moved = fs::create_dir_all(dir).and_then(|()| fs::write(dir.join("cgroup.procs"), pid));
        moved.with_context(|| format!("moving a workload to {}", dir.display()))
    }

    /// The kernel's totals so far. The wait is from `schedstat`. CPU time is from `cpu.stat`, or
    /// under cgroup v1 from `schedstat` too.
    fn account(&self) -> Result<KernelAccount> {
        let path = format!("/proc/{}/schedstat", self.pid()?);
        let schedstat = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let mut fields = schedstat.split(' ').map(|field| field.parse::<u64>().ok());
        let (run_ns, wait_ns) = (fields.next().flatten().zip(fields.next().flatten()))
            .with_context(|| format!("{path} is not as expected"))?;
        let stat = fs::read_to_string(self.dir.join("cpu.stat")).unwrap_or_default();
        let usage_us =
            stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse::<u64>().ok());
        Ok(KernelAccount { cpu_ns: usage_us.map_or(run_ns, |us| us * 1000), wait_ns })
    }

    fn pid(&self) -> Result<u32> {
        self.child.id().context("a workload has ended early")
    }
}
