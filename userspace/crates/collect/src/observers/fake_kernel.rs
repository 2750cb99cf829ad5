//! Answers the observers' questions in the kernel's place, for their tests.

use std::collections::HashMap;

use cgmeter_abi::stalls::ActiveTask;
use cgmeter_abi::states::{CountedTask, GroupRef, GroupSettings};

use crate::probe::{Group, GroupKind, Inspect, ThreadSetup};

#[derive(Default)]
pub struct FakeKernel {
    groups: HashMap<u64, Vec<Group>>,
    pub tasks: Vec<CountedTask>,
}

impl FakeKernel {
    /// Sets the group with this id, which is the last, and those above it.
    pub fn add_groups(&mut self, id: u64, groups: &[(&str, GroupSettings)]) -> GroupRef {
        let group = |&(path, settings): &(&str, _)| Group { path: path.into(), settings };
        self.groups.insert(id, groups.iter().map(group).collect());
        GroupRef { address: id, id }
    }
}

impl Inspect for FakeKernel {
    /// Every thread is in the group 0, and has its hash as its nice value.
    fn thread_setup(&mut self, task: &ActiveTask) -> Option<ThreadSetup> {
        let group = GroupRef::default();
        Some(ThreadSetup {
            nice: task.setup_hash as i8,
            cpus: None,
            cpu_group: group,
            cpuset: group,
        })
    }

    fn groups_down_to(&mut self, _: GroupKind, group: GroupRef) -> Option<Vec<Group>> {
        self.groups.get(&group.id).cloned()
    }

    fn all_tasks(&mut self) -> Vec<CountedTask> {
        self.tasks.clone()
    }
}
