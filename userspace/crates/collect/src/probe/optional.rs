//! The programs that the agent can do without. If the kernel refuses one, the agent goes on and says
//! what is missing. The parts of a closer look are in `look`.

use anyhow::Result;
use aya::Btf;

use super::programs::Programs;

/// These fire only when memory is short. Each end is attached before its beginning, so that no
/// reclaim is seen to begin and never to end.
const HOST_RECLAIM_HOOKS: [&str; 2] =
    ["mm_vmscan_direct_reclaim_end", "mm_vmscan_direct_reclaim_begin"];
const CGROUP_RECLAIM_HOOKS: [&str; 2] =
    ["mm_vmscan_memcg_reclaim_end", "mm_vmscan_memcg_reclaim_begin"];

const NO_RECLAIM: &str = "memory stalls leave out some of the CPU time in reclaim";
const NO_SETTLING: &str = "past the overhead budget, a task's CPU time and waits can be reported \
    late, or lost if it moves";
const NO_LISTING: &str = "processes, and the time lost to interrupts and steal, are not reported, \
    and a stall is seen only when it ends";
const NO_DESCRIBING: &str = "weights, cpusets and limits on tasks are not reported";

#[derive(Default)]
pub struct OptionalPrograms {
    pub settles_tasks: bool,
    pub lists_tasks: bool,
    pub describes_tasks: bool,
    /// The pairs of hooks on reclaim that are loaded.
    reclaim_hooks: Vec<[&'static str; 2]>,
    /// A sentence for each program that was refused.
    pub missing: Vec<String>,
}

impl OptionalPrograms {
    /// Without `CONFIG_MEMCG` no cgroup reclaims, and there are no tracepoints for that.
    pub fn load(programs: &mut Programs, btf: &Btf, has_memcg: bool) -> Self {
        let mut optional = Self::default();
        optional.settles_tasks =
            optional.works(NO_SETTLING, programs.load_task_iterator("settle", btf));
        optional.lists_tasks =
            optional.works(NO_LISTING, programs.load_task_iterator("list_active", btf));
        let describing = programs.load_task_iterator("count_tasks", btf).and_then(|()| {
            programs.load_unattached("describe_task")?;
            programs.load_unattached("describe_group")
        });
        optional.describes_tasks = optional.works(NO_DESCRIBING, describing);
        let mut pairs = vec![HOST_RECLAIM_HOOKS];
        if has_memcg {
            pairs.push(CGROUP_RECLAIM_HOOKS);
        }
        pairs.retain(|pair| optional.works(NO_RECLAIM, programs.load_hooks(pair, btf)));
        Self { reclaim_hooks: pairs, ..optional }
    }

    pub fn attach(&mut self, programs: &mut Programs) {
        for pair in std::mem::take(&mut self.reclaim_hooks) {
            self.works(NO_RECLAIM, programs.attach(&pair));
        }
    }

    /// Returns whether a step succeeded. If not, it notes the `consequence` and the cause.
    pub fn works(&mut self, consequence: &str, outcome: Result<()>) -> bool {
        outcome.inspect_err(|err| self.missing.push(format!("{consequence}: {err:#}"))).is_ok()
    }
}
