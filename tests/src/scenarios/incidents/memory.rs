//! Incidents of memory, in a guest with no swap.

use anyhow::Result;

use super::{Answer, agent, expect_no_culprit, run, why};
use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::wait_until;

const MAX_FILES: [&str; 2] = ["memory.max", "memory.limit_in_bytes"];
const MIB: f64 = 1_048_576.0;

/// A reader whose pages all fit in its cache, and a sibling under the same limit that has yet to grow.
pub struct Siblings {
    _load: Process,
    pub reader: Cgroup,
    pub sibling: Cgroup,
    pub parent: Cgroup,
}

pub fn page_cache_over_the_limit() -> Result<()> {
    let reader = Cgroup::metered()?;
    let _load = Process::load(&reader, "reread /dev/vdc 32")?.ready()?;
    expect_no_culprit(&reader)?.is("none", None)?;
    reader.limit_memory(12)?;
    // The kernel reclaims far more than a new limit needs, and the slow disk takes seconds to undo that.
    wait_until("the cache to reach its limit", || Ok(reader.used_mib()? > 11.0))?;
    why(&reader)?.is("memory", None)?.has_limit(&reader, &MAX_FILES, 12.0 * MIB)?;
    Ok(())
}

pub fn own_memory_high() -> Result<()> {
    let greedy = Cgroup::metered()?;
    let load = run(&greedy, "grow 64")?;
    expect_no_culprit(&greedy)?.is("none", None)?;
    drop(load);
    greedy.write("memory.high", "16M")?;
    let _load = run(&greedy, "grow 64")?;
    why(&greedy)?.is("memory", None)?.has_limit(&greedy, &["memory.high"], 16.0 * MIB)?;
    Ok(())
}

pub fn sibling_evicts() -> Result<()> {
    let siblings @ Siblings { reader, sibling, parent, .. } = &Siblings::start("/dev/vdc")?;
    expect_no_culprit(reader)?.is("none", None)?;
    let _hoard = siblings.grow()?;
    let answer =
        why(reader)?.is("memory", Some(sibling))?.has_limit(parent, &MAX_FILES, 64.0 * MIB)?;
    // A limit on the sibling would kill it.
    answer.says("/advice/0/action", "relieve")
}

pub fn killed_for_memory() -> Result<()> {
    let greedy = Cgroup::metered()?;
    greedy.limit_memory(24)?;
    let small = Process::load(&greedy, "hoard 2")?.ready()?;
    expect_no_culprit(&greedy)?.is("none", None)?;
    let why =
        Agent::start(&mut agent(&format!("why {} --duration 60s --format json", greedy.path)))?;
    for _ in 0..5 {
        Process::load(&greedy, "hoard 64")?.wait_for_exit()?;
    }
    // The cgroup goes at once, as when a container's first process is killed.
    drop(small);
    std::fs::remove_dir(&greedy.dir)?;
    let answer = Answer::parse(&why.stop()?.stdout)?.is("memory", None)?;
    answer.require("five kills", answer.0["oom_kills"] == 5)?;
    answer.has_limit(&greedy, &MAX_FILES, 24.0 * MIB)?;
    Ok(())
}

impl Siblings {
    pub fn start(disk: &str) -> Result<Self> {
        let parent = Cgroup::metered()?;
        parent.limit_memory(64)?;
        if parent.v1_twin.is_none() {
            parent.write("cgroup.subtree_control", "+memory")?;
        }
        let reader = parent.child("reader")?;
        let sibling = parent.child("sibling")?;
        let _load = Process::load(&reader, &format!("reread {disk} 32"))?.ready()?;
        Ok(Self { _load, reader, sibling, parent })
    }

    pub fn grow(&self) -> Result<Process> {
        Process::load(&self.sibling, "hoard 52")?.ready()
    }
}
