//! The part of the view of a `task_struct` that tells how the task is set up, whether it is paused,
//! and how its process ended.

use cgmeter_abi::states::{paused_by, policy};

use super::group::{Css, GroupAt, STATES};
use super::object::{OFFSETS, Object, offset, read};
use super::task::{Task, TaskAt};
use crate::config::load;

// These are macros, so BTF does not have them. None has changed since Linux 5.2.
const TASK_STOPPED: u32 = 0x4;
const TASK_TRACED: u32 = 0x8;
const JOBCTL_STOP_SIGMASK: u64 = 0xffff;
const JOBCTL_TRAP_FREEZE: u64 = 1 << 23;
const SIGSTOP: u64 = 19;
const SCHED_IDLE: u32 = 5;
const DEFAULT_PRIO: i32 = 120;
/// Before Linux 6.1, v1's freezer leaves a task with this flag in whatever sleep it is in.
const PF_FREEZER_SKIP: u32 = 0x4000_0000;

impl Task {
    /// One of [`policy`].
    #[inline(always)]
    pub fn policy(self) -> u8 {
        if self.0.field::<u32>(offset!(task_policy)) == SCHED_IDLE {
            policy::IDLE
        } else if self.is_real_time() && !self.is_kernel_thread() {
            policy::REAL_TIME
        } else {
            policy::NORMAL
        }
    }

    #[inline(always)]
    pub fn static_priority(self) -> u32 {
        self.0.field(&STATES.task_static_prio)
    }

    /// One of [`paused_by`]. A task that a freezer is still waiting for is not paused.
    #[inline(always)]
    pub fn paused_by(self) -> u8 {
        let can_be_frozen_in_place =
            self.0.field::<u32>(offset!(task_flags)) & PF_FREEZER_SKIP != 0;
        let is_in_a_stall = self.is_stalled() && !can_be_frozen_in_place;
        if self.is_runnable() || is_in_a_stall || self.is_exiting() || self.is_kernel_thread() {
            return paused_by::NOTHING;
        }
        let state = self.state();
        let jobctl: u64 = self.0.field(&STATES.task_jobctl);
        if jobctl & JOBCTL_TRAP_FREEZE != 0 {
            paused_by::FREEZER_V2
        } else if self.freezer().is_some_and(Css::is_freezing) {
            paused_by::FREEZER_V1
        } else if state & TASK_TRACED != 0 {
            paused_by::TRACER
        } else if state & TASK_STOPPED == 0 {
            paused_by::NOTHING
        } else if jobctl & JOBCTL_STOP_SIGMASK == SIGSTOP {
            paused_by::SIGSTOP
        } else {
            paused_by::JOB_CONTROL
        }
    }

    #[inline(always)]
    pub fn cpuset(self) -> Option<Css> {
        self.group_below_root(&STATES.css_set_cpuset, &STATES.cpuset_effective_cpus)
    }

    #[inline(always)]
    pub fn pids_group(self) -> Option<Css> {
        self.group_below_root(&STATES.css_set_pids, &STATES.pids_counter)
    }

    /// Its process's first thread, which stays until all the others have gone.
    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(self.0.follow(offset!(task_group_leader)))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(self.0.follow(&STATES.task_real_parent))
    }

    /// What `wait` will give for its process, once that has ended.
    #[inline(always)]
    pub fn process_status(self) -> u32 {
        // Both are loaded first. Otherwise the compiler makes one load of them, with no placeholder
        // to fill in, and the verifier finds an "access beyond struct signal_struct".
        let of_group = self.signal().field(offset!(signal_group_exit_code));
        let of_leader = self.leader().0.field(&STATES.task_exit_code);
        if self.is_process_exiting() { of_group } else { of_leader }
    }

    /// How many of its process's threads have not begun to exit.
    #[inline(always)]
    pub fn live_threads(self) -> u32 {
        self.signal().field(&STATES.signal_live)
    }

    /// How many of its process's threads have not been released. A leader is released when it is
    /// reaped, and any other thread as it exits.
    #[inline(always)]
    pub fn unreleased_threads(self) -> u32 {
        self.signal().field(offset!(signal_nr_threads))
    }

    /// The CPU time of its process's threads that have been released.
    #[inline(always)]
    pub fn released_runtime_ns(self) -> u64 {
        self.signal().field(&STATES.signal_sum_sched_runtime)
    }

    /// The same for all threads of one process. It is good only for telling processes apart.
    #[inline(always)]
    pub fn process_address(self) -> u64 {
        self.signal().address()
    }

    #[inline(always)]
    fn signal(self) -> Object {
        self.0.follow(offset!(task_signal))
    }

    #[inline(always)]
    fn freezer(self) -> Option<Css> {
        self.group_below_root(&STATES.css_set_freezer, &STATES.freezer_state)
    }

    /// `element` is the controller's place in a `css_set`. That can be zero, so `any_field` of its
    /// structure tells whether the kernel has it.
    #[inline(always)]
    fn group_below_root(self, element: &'static u32, any_field: &'static u32) -> Option<Css> {
        if load(any_field) == 0 {
            return None;
        }
        let group = Css(self.css_set().0.follow(element));
        if group.is_root() { None } else { Some(group) }
    }
}

impl TaskAt {
    #[inline(always)]
    pub fn tgid(self) -> u32 {
        read(self.0, &OFFSETS.task_tgid)
    }

    #[inline(always)]
    pub fn nice(self) -> i32 {
        read::<i32>(self.0, &STATES.task_static_prio) - DEFAULT_PRIO
    }

    #[inline(always)]
    pub fn allowed_cpus_address(self) -> u64 {
        self.0 + u64::from(load(&OFFSETS.task_cpus_mask))
    }

    #[inline(always)]
    pub fn task_group(self) -> GroupAt {
        let field = &STATES.task_sched_task_group;
        GroupAt(if load(field) == 0 { 0 } else { read(self.0, field) })
    }

    #[inline(always)]
    pub fn cpuset(self) -> GroupAt {
        if load(&STATES.cpuset_effective_cpus) == 0 {
            return GroupAt(0);
        }
        GroupAt(read(read(self.0, &OFFSETS.task_cgroups), &STATES.css_set_cpuset))
    }
}
