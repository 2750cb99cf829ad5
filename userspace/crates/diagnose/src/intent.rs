//! What a workload was set up to get of the CPUs, compared with another.

use cgmeter_model::{CgroupPath, CpuGroup, Row, Setup};

use super::thresholds::{CLEARLY_MORE, MOST};

/// The weights by which the scheduler chooses between two workloads.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    /// The outermost of its groups that the rival is not in.
    pub cgroup: CgroupPath,
    pub own: u64,
    /// It is `None` if the rival has no group of its own there, so that each of its threads competes.
    pub rival: Option<u64>,
}

impl Weights {
    /// `None` if the first has no group that is its alone, or its groups are not known.
    pub fn between(own: &Row, rival: Option<&Row>) -> Option<Self> {
        let own = groups(own)?;
        let Some(rival) = rival.and_then(groups) else {
            let group = own.last()?;
            return Some(Self { cgroup: group.cgroup.clone(), own: group.weight, rival: None });
        };
        let shared = shared_count(own, rival);
        let group = own.get(shared)?;
        let rival = rival.get(shared).map(|group| group.weight);
        Some(Self { cgroup: group.cgroup.clone(), own: group.weight, rival })
    }

    pub fn favour_the_rival(&self) -> bool {
        self.rival.is_some_and(|rival| rival as f64 >= CLEARLY_MORE * self.own as f64)
    }
}

/// Whether it is meant to run only when nothing else wants to: `cpu.idle` or `SCHED_IDLE`.
pub fn yields(row: &Row) -> bool {
    groups(row).is_some_and(|groups| groups.iter().any(|group| group.is_idle))
        || has_idle_policy(row)
}

/// Whether the scheduler does make it give way to `other`. Either setting counts only among siblings, so
/// an idle task in an ordinary group competes with that group's whole weight.
pub fn gives_way_to(row: &Row, other: &Row) -> bool {
    let Some((own, others)) = groups(row).zip(groups(other)) else { return yields(row) };
    match own.get(shared_count(own, others)) {
        Some(group) => group.is_idle,
        None => row.workload.key != other.workload.key && has_idle_policy(row),
    }
}

pub fn is_real_time(row: &Row) -> bool {
    let real_time_ns = row.details.tasks.as_ref().map_or(0, |tasks| tasks.real_time_ns);
    real_time_ns as f64 > MOST * row.usage.cpu_ns() as f64
}

/// Whether `rival` was set up to come first: by its policy, its weight or its pod's QoS class.
pub fn outranks(rival: &Row, own: &Row) -> bool {
    let has_higher_class = qos_rank(rival).zip(qos_rank(own)).is_some_and(|(a, b)| a > b);
    is_real_time(rival)
        || has_higher_class
        || Weights::between(own, Some(rival)).is_some_and(|weights| weights.favour_the_rival())
}

/// The weight that `setup` gives this group.
pub fn weight_of(setup: &Setup, cgroup: &CgroupPath) -> Option<u64> {
    let mut groups = setup.cpu_groups.iter().flatten();
    groups.find(|group| group.cgroup == *cgroup).map(|group| group.weight)
}

fn has_idle_policy(row: &Row) -> bool {
    let runnable_ns = row.usage.cpu_ns().saturating_add(row.usage.wait_ns());
    let idle_policy_ns = row.details.tasks.as_ref().map_or(0, |tasks| tasks.idle_policy_ns);
    idle_policy_ns as f64 > MOST * runnable_ns as f64
}

/// How many of the outermost groups both are in.
fn shared_count(one: &[CpuGroup], other: &[CpuGroup]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a.cgroup == b.cgroup).count()
}

fn groups(row: &Row) -> Option<&[CpuGroup]> {
    row.details.setup.as_ref()?.cpu_groups.as_deref()
}

fn qos_rank(row: &Row) -> Option<usize> {
    let class = row.workload.attribute("cgmeter.pod.qos")?;
    ["besteffort", "burstable", "guaranteed"]
        .iter()
        .position(|known| class.eq_ignore_ascii_case(known))
}
