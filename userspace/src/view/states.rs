//! The JSON for how a workload is set up, and for the states of its tasks.

use cgmeter_model::{
    CpuGroup, Deaths, Ending, Interval, Key, Loss, Party, ResourceId, Row, Setup, TaskSummary, Use,
    seconds,
};
use serde_json::{Value, json};

/// The members that a row of `stat` has for these.
pub fn to_json(interval: &Interval, row: &Row) -> Value {
    let is_measured = interval.has_states_of(row);
    let none = TaskSummary::default();
    let losses = row.details.losses.iter().filter(|loss| loss.on.kind == ResourceId::PIDS);
    let limits = Vec::from_iter(losses.map(|loss| pids_limit(interval, loss)));
    let mut members = json!({
        "setup": row.details.setup.as_ref().map(|known| setup(interval, known)),
        "tasks": is_measured.then(|| tasks(row.details.tasks.as_deref().unwrap_or(&none))),
        "pids_limits": is_measured.then_some(limits),
    });
    let idle = &interval.health.idle_ns_by_cpu;
    if row.workload.key == Key::Idle && !idle.is_empty() {
        let of_cpu = |(cpu, ns): &(u32, u64)| (cpu.to_string(), seconds(*ns));
        members["idle_s_by_cpu"] = idle.iter().map(of_cpu).collect();
    }
    members
}

fn setup(interval: &Interval, setup: &Setup) -> Value {
    let group = |CpuGroup { cgroup, weight, is_idle }: &CpuGroup| json!({ "cgroup": cgroup.to_string(), "weight": weight, "idle": is_idle });
    let age_s = |born_ns| seconds(interval.span.end_mono_ns.saturating_sub(born_ns));
    let confinement = setup.confinement.as_ref();
    json!({
        "age_s": setup.born_mono_ns.map(age_s),
        "cpu_groups": setup.cpu_groups.as_ref().map(|all| Vec::from_iter(all.iter().map(group))),
        "nice": setup.nice,
        "cpus": confinement.map(|confined| &confined.cpus),
        "cpuset": confinement.and_then(|confined| Some(confined.cpuset.as_ref()?.to_string())),
    })
}

fn tasks(tasks: &TaskSummary) -> Value {
    let pause = tasks.pause.as_ref().map(
        |pause| json!({ "by": pause.by, "threads": pause.threads, "cpu_share": pause.cpu_share }),
    );
    json!({
        "agent_cpu_s": seconds(tasks.agent_cpu_ns),
        "agent_wait_s": seconds(tasks.agent_wait_ns),
        "real_time_s": seconds(tasks.real_time_ns),
        "idle_policy_s": seconds(tasks.idle_policy_ns),
        "busiest_thread_s": (tasks.busiest_thread_ns != 0).then(|| seconds(tasks.busiest_thread_ns)),
        "pause": pause,
        "deaths": Vec::from_iter(tasks.deaths.iter().map(deaths)),
        "other_deaths": tasks.other_deaths,
    })
}

fn deaths(deaths: &Deaths) -> Value {
    let (signal, status) = match deaths.ending {
        Ending::Signal(signal) => (Some(signal), None),
        Ending::Status(status) => (None, Some(status)),
    };
    json!({
        "signal": signal,
        "status": status,
        "are_children": deaths.are_children,
        "count": deaths.count,
        "occasions": deaths.occasions,
        "lived_s": seconds(deaths.lived_ns),
        "cpu_s": seconds(deaths.cpu_ns),
    })
}

fn pids_limit(interval: &Interval, loss: &Loss) -> Value {
    let holder = |Use { party, amount, .. }: &Use| {
        let cgroup = match party {
            Party::Workload(workload) => workload.path().map(ToString::to_string),
            _ => None,
        };
        json!({ "cgroup": cgroup, "tasks": amount })
    };
    let resource = interval.resources.iter().find(|resource| resource.id == loss.on);
    json!({
        "cgroup": (!loss.on.instance.is_empty()).then_some(&loss.on.instance),
        "max": resource.and_then(|resource| Some(resource.limit.as_ref()?.amount as u64)),
        "refused_forks": loss.count,
        "holders": resource.map(|resource| Vec::from_iter(resource.users.iter().map(holder))),
    })
}
