//! Tells the agent what share of the CPUs a task is set up to get.
//!
//! A listing gives only a hash of that for each task. When a workload's hash changes, the agent runs
//! the two programs here with `BPF_PROG_TEST_RUN`, and reads their answers from the maps. They are
//! never attached.

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use cgmeter_abi::states::{GroupDescription, MOST_LEVELS, TaskDescription};

use crate::affinity::UsableCpus;
use crate::arithmetic::mix;
use crate::kernel::{GroupAt, Task, TaskAt};

#[map]
static DESCRIBED_TASK: Array<TaskDescription> = Array::with_max_entries(1, 0);

#[map]
static DESCRIBED_GROUP: Array<GroupDescription> = Array::with_max_entries(1, 0);

/// A hash of its nice value, its CPUs, its cpuset and the weights of all the groups that it is in.
#[cold]
#[inline(never)]
pub fn hash(task: Task) -> u64 {
    let mut hash = mix(UsableCpus::of(task).hash(), task.static_priority().into());
    if let Some(cpuset) = task.cpuset() {
        hash = mix(hash, cpuset.reference().id);
    }
    mix(hash, hash_task_groups(task.plain_address()))
}

/// This is a global function, so that the verifier checks its loop once, and not on each path to it.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn hash_task_groups(task_address: u64) -> u64 {
    let mut group = TaskAt(task_address).task_group();
    let mut hash = group.reference().id;
    for _ in 0..MOST_LEVELS {
        let parent = group.parent();
        if parent.0 == 0 {
            break;
        }
        hash = mix(mix(hash, group.scaled_shares()), group.idle().into());
        group = parent;
    }
    hash
}

/// Its argument is the address of a task.
#[raw_tracepoint]
pub fn describe_task(ctx: RawTracePointContext) {
    let Some(described) = DESCRIBED_TASK.get_ptr_mut(0) else { return };
    // SAFETY: a map value outlives the program's run, and the agent asks one question at a time.
    let described = unsafe { &mut *described };
    let task = TaskAt(ctx.arg(0));
    described.nice = task.nice();
    described.cpu_group = task.task_group().reference();
    described.cpuset = task.cpuset().reference();
    UsableCpus::at(task.allowed_cpus_address()).copy_to(&mut described.cpus);
    // This comes last, so that it vouches for all that was read before.
    described.tgid = if task.is_dead() { 0 } else { task.tgid() };
}

/// Its arguments are the address of a group, and which controller that is of.
#[raw_tracepoint]
pub fn describe_group(ctx: RawTracePointContext) {
    let Some(described) = DESCRIBED_GROUP.get_ptr_mut(0) else { return };
    // SAFETY: a map value outlives the program's run, and the agent asks one question at a time.
    let described = unsafe { &mut *described };
    let group = GroupAt(ctx.arg(0));
    described.parent = group.parent().reference();
    group.read_name(&mut described.name);
    let settings = &mut described.settings;
    match ctx.arg(1) {
        GroupDescription::CPU => {
            settings.scaled_shares = group.scaled_shares();
            settings.is_idle = group.idle().into();
        }
        GroupDescription::CPUSET => {
            settings.cpus = UsableCpus::at(group.effective_cpus_address()).count();
        }
        _ => {
            settings.tasks = group.tasks();
            settings.max_tasks = group.max_tasks();
            settings.peak_tasks = group.peak_tasks();
        }
    }
    // This comes last, so that it vouches for all that was read before.
    described.id = if group.is_online() { group.reference().id } else { 0 };
}
