//! Asks the kernel how a task is set up, and about the groups that it is in for single controllers.
//! The answers come from the kernel's structures and not from files, since on cgroup v1 each
//! controller has its own paths, and a task need not be in our PID namespace's `/proc`.

use anyhow::{Context, Result};
use bytemuck::Pod;
use cgmeter_abi::stalls::ActiveTask;
use cgmeter_abi::states::{
    CountedTask, GroupDescription, GroupRef, GroupSettings, MOST_LEVELS, TaskDescription,
};
use cgmeter_model::CgroupPath;

use super::Probe;
use super::programs::Programs;
use super::sys::RawMap;
use crate::workload::MAX_PATH_BYTES;

#[derive(Clone, Copy)]
pub enum GroupKind {
    Cpu,
    Cpuset,
    Pids,
}

#[derive(Clone)]
pub struct Group {
    pub path: CgroupPath,
    pub settings: GroupSettings,
}

pub struct ThreadSetup {
    pub nice: i8,
    /// The online CPUs that it may use, or `None` if that is all of them.
    pub cpus: Option<Vec<u32>>,
    pub cpu_group: GroupRef,
    pub cpuset: GroupRef,
}

/// The questions that observers put to the kernel. Their tests answer in its place.
pub trait Inspect {
    /// `None` if the task has exited since it was listed.
    fn thread_setup(&mut self, task: &ActiveTask) -> Option<ThreadSetup>;

    /// A group and those above it, from the outermost. The root is left out. `None` if the group has
    /// been removed, or lies too deep.
    fn groups_down_to(&mut self, kind: GroupKind, group: GroupRef) -> Option<Vec<Group>>;

    /// Every task. It takes a pass over all of them.
    fn all_tasks(&mut self) -> Vec<CountedTask>;
}

/// Where the programs leave their answers.
pub struct Answers {
    task: RawMap<u32>,
    group: RawMap<u32>,
}

impl Answers {
    pub fn new(programs: &mut Programs) -> Result<Self> {
        Ok(Self {
            task: programs.take_raw_map("DESCRIBED_TASK")?,
            group: programs.take_raw_map("DESCRIBED_GROUP")?,
        })
    }
}

impl Inspect for Probe {
    fn thread_setup(&mut self, task: &ActiveTask) -> Option<ThreadSetup> {
        let described: TaskDescription =
            self.ask("describe_task", [task.address, 0], |answers| &answers.task)?;
        if described.tgid != task.tgid {
            return None;
        }
        let is_allowed = |cpu: &u32| {
            let word = described.cpus.get((cpu / u64::BITS) as usize);
            word.is_some_and(|word| word & (1 << (cpu % u64::BITS)) != 0)
        };
        let cpus = Vec::from_iter(self.cpus.numbers().filter(is_allowed));
        Some(ThreadSetup {
            nice: described.nice.try_into().ok()?,
            cpus: (cpus.len() < self.cpu_count()).then_some(cpus),
            cpu_group: described.cpu_group,
            cpuset: described.cpuset,
        })
    }

    fn groups_down_to(&mut self, kind: GroupKind, mut group: GroupRef) -> Option<Vec<Group>> {
        let kind = match kind {
            GroupKind::Cpu => GroupDescription::CPU,
            GroupKind::Cpuset => GroupDescription::CPUSET,
            GroupKind::Pids => GroupDescription::PIDS,
        };
        let mut upwards = Vec::new();
        // A kernel without the controller gives no id, and nor does an autogroup.
        while group.id != 0 {
            let described: GroupDescription =
                self.ask("describe_group", [group.address, kind], |answers| &answers.group)?;
            if described.id != group.id || upwards.len() > MOST_LEVELS {
                return None;
            }
            let is_root = described.parent.address == 0;
            if is_root {
                break;
            }
            let name = described.name.split(|byte| *byte == 0).next()?.to_vec();
            upwards.push((name, described.settings));
            group = described.parent;
        }
        let mut path = CgroupPath::root();
        let mut groups = Vec::with_capacity(upwards.len());
        for (name, settings) in upwards.into_iter().rev() {
            path = path.join(&name);
            groups.push(Group { path: path.clone(), settings });
        }
        (path.as_bytes().len() <= MAX_PATH_BYTES).then_some(groups)
    }

    fn all_tasks(&mut self) -> Vec<CountedTask> {
        if !self.optional.describes_tasks {
            return Vec::new();
        }
        let tasks = self.programs.iterate("count_tasks");
        self.or_keep_error(tasks)
    }
}

impl Probe {
    fn ask<T: Pod>(
        &mut self,
        program: &str,
        arguments: [u64; 2],
        map: fn(&Answers) -> &RawMap<u32>,
    ) -> Option<T> {
        if !self.optional.describes_tasks {
            return None;
        }
        let answer = self.programs.run(program, &arguments).and_then(|()| {
            map(&self.answers).get(0).with_context(|| format!("reading the answer of `{program}`"))
        });
        self.or_keep_error(answer.map(Some))
    }
}
