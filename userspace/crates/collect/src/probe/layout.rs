//! What the running kernel's BTF says of it: where its fields are, in place of the CO-RE
//! relocations that Rust cannot emit, and what is safe on it. No version number decides anything.

use anyhow::{Context, Result};
use cgmeter_abi::Offsets;
use cgmeter_abi::files::FileOffsets;
use cgmeter_abi::profile::BlockOffsets;
use cgmeter_abi::states::StateOffsets;
use cgmeter_abi::threads::ThreadsQuery;

use super::btf::KernelTypes;
use super::ends::file_offsets;
use super::threads::register_offsets;

pub struct Layout {
    pub offsets: Offsets,
    pub features: KernelFeatures,
    pub in_iowait_mask: u32,
    pub in_memstall_mask: u32,
    /// This is an error on a kernel that cannot tell whose a block request is.
    pub block: Result<BlockOffsets>,
    /// This is an error on a kernel without TCP.
    pub files: Result<FileOffsets>,
    /// Where a thread keeps its system call.
    pub registers: Result<ThreadsQuery>,
}

#[derive(Clone, Copy, Default)]
pub struct KernelFeatures {
    /// Whether it has what it takes to find a task's run queue, which blame, the short path and the
    /// correction of `run_delay` need: `CONFIG_FAIR_GROUP_SCHED`.
    pub run_queues: bool,
    /// Whether a sleeping task can stay on its run queue, as from Linux 6.12.
    pub delayed_dequeue: bool,
    pub preempt_rt: bool,
    /// Before Linux 6.1, which brought `bpf_mem_alloc`, a raw tracepoint program that uses a hash
    /// map without preallocation fires a kernel warning, or with `PREEMPT_RT` is refused.
    pub needs_preallocation: bool,
    /// With `PREEMPT_RT` before Linux 6.4, making task storage takes a lock that can sleep. A
    /// tracepoint runs with preemption off, and must not.
    pub storage_can_sleep: bool,
    /// Whether a task's CPU time includes the interrupts and the steal that fell in it. It does
    /// without `CONFIG_IRQ_TIME_ACCOUNTING` and `CONFIG_PARAVIRT_TIME_ACCOUNTING`.
    pub cpu_time_has_interrupts: bool,
    pub cpu_time_has_steal: bool,
}

impl KernelFeatures {
    pub fn of(types: &KernelTypes) -> Self {
        let preempt_rt = types.has_field("spinlock", "lock.wait_lock");
        let storage_is_lockless = types.has_field("bpf_local_storage_map", "selem_ma")
            || types.has_function("bpf_map_kmalloc_nolock");
        Self {
            run_queues: queue_offsets(types).is_ok(),
            delayed_dequeue: types.has_field("sched_entity", "sched_delayed"),
            preempt_rt,
            needs_preallocation: !types.has_struct("bpf_mem_alloc"),
            storage_can_sleep: preempt_rt && !storage_is_lockless,
            cpu_time_has_interrupts: !types.has_field("rq", "prev_irq_time"),
            cpu_time_has_steal: !types.has_field("rq", "prev_steal_time_rq"),
        }
    }
}

impl Layout {
    /// With `v1_controller`, a task's cgroup is the one that it has for that controller.
    pub fn of(types: &KernelTypes, v1_controller: Option<&str>) -> Result<Self> {
        let word = |structure, path: &str| types.offset(structure, path, 8);
        let int = |structure, path| types.offset(structure, path, 4);
        let sched_info = |path| word("task_struct", path).context("it needs CONFIG_SCHED_INFO=y");
        let [task_cfs_rq, cfs_rq_rq, rq_clock, rq_clock_task, rq_cpu, rq_curr] =
            queue_offsets(types).unwrap_or_default();
        let features = KernelFeatures::of(types);
        let task_sched_delayed = if features.delayed_dequeue {
            types.offset("task_struct", "se.sched_delayed", 1)?
        } else {
            0
        };
        // Before Linux 6.6 there is only the sum by the load-tracking clock, which runs slow
        // below full frequency. Before 5.19 that has another name.
        let throttled = ["self", "pelt", "task"].into_iter().find_map(|clock| {
            let time = types.offset("cfs_rq", &format!("throttled_clock_{clock}_time"), 8).ok()?;
            Some([time, int("cfs_rq", "throttle_count").ok()?])
        });
        let [cfs_rq_throttled_time, cfs_rq_throttle_count] = throttled.unwrap_or_default();
        let css_set_ours = match v1_controller {
            Some(name) => word("css_set", &format!("subsys[{}]", types.controller_id(name)?))?,
            None => word("css_set", "dfl_cgrp")?,
        };
        let (task_in_iowait, in_iowait_mask) = types.flag("task_struct", "in_iowait")?;
        let (task_in_memstall, in_memstall_mask) =
            types.flag("task_struct", "in_memstall").unwrap_or((task_in_iowait, 0));
        let [css_set_memory, memcg_max, memcg_watermark] = memcg_offsets(types).unwrap_or_default();
        let offsets = Offsets {
            task_pid: int("task_struct", "pid")?,
            task_tgid: int("task_struct", "tgid")?,
            task_state: int("task_struct", "__state")?,
            task_bpf_storage: word("task_struct", "bpf_storage")?,
            task_start_time: word("task_struct", "start_time")?,
            task_sched_delayed,
            task_flags: int("task_struct", "flags")?,
            task_in_iowait,
            task_in_memstall,
            task_comm: types.offset("task_struct", "comm", 16)?,
            task_group_leader: word("task_struct", "group_leader")?,
            task_policy: int("task_struct", "policy")?,
            task_nr_cpus_allowed: int("task_struct", "nr_cpus_allowed")?,
            task_cpus_mask: word("task_struct", "cpus_mask.bits[0]")?,
            task_signal: word("task_struct", "signal")?,
            signal_oom_mm: word("signal_struct", "oom_mm")?,
            signal_group_exit_code: int("signal_struct", "group_exit_code")?,
            signal_flags: int("signal_struct", "flags")?,
            signal_nr_threads: int("signal_struct", "nr_threads")?,
            padding: 0,
            css_set_memory,
            memcg_max,
            memcg_watermark,
            task_cgroups: word("task_struct", "cgroups")?,
            task_nvcsw: word("task_struct", "nvcsw")?,
            task_nivcsw: word("task_struct", "nivcsw")?,
            task_sum_exec_runtime: word("task_struct", "se.sum_exec_runtime")?,
            task_exec_start: word("task_struct", "se.exec_start")?,
            task_pcount: sched_info("sched_info.pcount")?,
            task_run_delay: sched_info("sched_info.run_delay")?,
            task_last_arrival: sched_info("sched_info.last_arrival")?,
            task_last_queued: sched_info("sched_info.last_queued")?,
            css_set_ours,
            css_cgroup: word("cgroup_subsys_state", "cgroup")?,
            cgroup_parent_css: word("cgroup", "self.parent")?,
            cgroup_kn: word("cgroup", "kn")?,
            cgroup_root: word("cgroup", "root")?,
            cgroup_root_hierarchy_id: int("cgroup_root", "hierarchy_id")?,
            kernfs_node_id: word("kernfs_node", "id")?,
            kernfs_node_name: word("kernfs_node", "name")?,
            task_cfs_rq,
            cfs_rq_rq,
            rq_clock,
            rq_clock_task,
            rq_cpu,
            rq_curr,
            cfs_rq_throttled_time,
            cfs_rq_throttle_count,
            states: state_offsets(types)?,
        };
        Ok(Self {
            offsets,
            features,
            in_iowait_mask,
            in_memstall_mask,
            block: block_offsets(types),
            files: file_offsets(types),
            registers: register_offsets(types),
        })
    }
}

fn state_offsets(types: &KernelTypes) -> Result<StateOffsets> {
    let word = |structure, path: &str| types.offset(structure, path, 8);
    let int = |structure, path| types.offset(structure, path, 4);
    let element = |name| word("css_set", &format!("subsys[{}]", types.controller_id(name)?));
    let cpu = || {
        anyhow::Ok([
            word("task_struct", "sched_task_group")?,
            word("task_group", "shares")?,
            int("task_group", "idle")?,
        ])
    };
    let cpuset = || match word("cpuset", "effective_cpus[0].bits[0]") {
        Ok(mask) => anyhow::Ok([element("cpuset")?, mask, 0]),
        Err(_) => Ok([element("cpuset")?, word("cpuset", "effective_cpus")?, 1]),
    };
    let freezer = || anyhow::Ok([element("freezer")?, int("freezer", "state")?]);
    let pids = || {
        // Since Linux 6.11, `pids.events` on cgroup v2 shows another count, and no file has this one.
        let refusals = word("pids_cgroup", "events_limit").or_else(|_| {
            let index = types.constant("pidcg_event", "PIDCG_FORKFAIL")?;
            word("pids_cgroup", &format!("events_local[{index}]"))
        });
        anyhow::Ok([
            element("pids")?,
            word("pids_cgroup", "counter")?,
            word("pids_cgroup", "limit")?,
            refusals?,
        ])
    };
    let [task_sched_task_group, task_group_shares, task_group_idle] = cpu().unwrap_or_default();
    let [css_set_cpuset, cpuset_effective_cpus, is_mask_a_pointer] = cpuset().unwrap_or_default();
    let [css_set_freezer, freezer_state] = freezer().unwrap_or_default();
    let [css_set_pids, pids_counter, pids_limit, pids_refusals] = pids().unwrap_or_default();
    Ok(StateOffsets {
        task_jobctl: word("task_struct", "jobctl")?,
        task_static_prio: int("task_struct", "static_prio")?,
        task_exit_code: int("task_struct", "exit_code")?,
        task_real_parent: word("task_struct", "real_parent")?,
        signal_live: int("signal_struct", "live")?,
        signal_sum_sched_runtime: word("signal_struct", "sum_sched_runtime")?,
        css_parent: word("cgroup_subsys_state", "parent")?,
        css_flags: int("cgroup_subsys_state", "flags")?,
        task_sched_task_group,
        task_group_shares,
        task_group_idle,
        css_set_cpuset,
        cpuset_effective_cpus,
        is_mask_a_pointer,
        css_set_freezer,
        freezer_state,
        css_set_pids,
        pids_counter,
        pids_limit,
        pids_refusals,
        pids_watermark: word("pids_cgroup", "watermark").unwrap_or(0),
        padding: 0,
    })
}

/// A `mem_cgroup` begins with its `cgroup_subsys_state`.
fn memcg_offsets(types: &KernelTypes) -> Result<[u32; 3]> {
    Ok([
        types.offset("css_set", &format!("subsys[{}]", types.controller_id("memory")?), 8)?,
        types.offset("mem_cgroup", "memory.max", 8)?,
        types.offset("mem_cgroup", "memory.watermark", 8)?,
    ])
}

fn queue_offsets(types: &KernelTypes) -> Result<[u32; 6]> {
    Ok([
        types.offset("task_struct", "se.cfs_rq", 8)?,
        types.offset("cfs_rq", "rq", 8)?,
        types.offset("rq", "clock", 8)?,
        types.offset("rq", "clock_task", 8)?,
        types.offset("rq", "cpu", 4)?,
        types.offset("rq", "curr", 8)?,
    ])
}

pub fn block_offsets(types: &KernelTypes) -> Result<BlockOffsets> {
    let bio_blkg = types.offset("bio", "bi_blkg", 8).context("it needs CONFIG_BLK_CGROUP=y")?;
    let io = types.controller_id("io")?;
    Ok(BlockOffsets {
        request_bio: types.offset("request", "bio", 8)?,
        request_data_len: types.offset("request", "__data_len", 4)?,
        bio_opf: types.offset("bio", "bi_opf", 4)?,
        bio_blkg,
        bio_bdev: types.offset("bio", "bi_bdev", 8)?,
        bdev_disk: types.offset("block_device", "bd_disk", 8)?,
        disk_major: types.offset("gendisk", "major", 4)?,
        disk_name: types.offset("gendisk", "disk_name", 32)?,
        blkg_blkcg: types.offset("blkcg_gq", "blkcg", 8)?,
        blkcg_cgroup: types.offset("blkcg", "css.cgroup", 8)?,
        task_cgroups: types.offset("task_struct", "cgroups", 8)?,
        css_set_io: types.offset("css_set", &format!("subsys[{io}]"), 8)?,
        preflush: 1 << types.constant("req_flag_bits", "__REQ_PREFLUSH")?,
        padding: 0,
    })
}
