//! A name for a workload that a restart does not change, although its path and its pod's name do.
//!
//! Each function is told when the workload was `seen`, which tells a time in its name from an id.

use std::sync::LazyLock;

use cgmeter_model::{Period, Workload};
use regex::Regex;

use super::pod_name::PodName;

/// What an orchestrator adds to the name of a container or a job.
static TASK_ID: LazyLock<Regex> = LazyLock::new(|| {
    let uuid = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
    let swarm_task = r"\.[0-9a-z]+\.[0-9a-z]{25}$";
    let nomad_allocation = format!(r"-{uuid}$|^{uuid}\.");
    let gitlab_job = r"-concurrent-[0-9]+-[0-9a-f]{16}\b";
    Regex::new(&format!("{swarm_task}|{nomad_allocation}|{gitlab_job}"))
        .expect("the pattern is fixed")
});

/// The instance that systemd starts for one connection to a socket. It has a count, in newer
/// versions the socket's cookie, and then the peer.
static CONNECTION: LazyLock<Regex> = LazyLock::new(|| {
    let both_addresses = "[0-9a-f.:]+:[0-9]+-[0-9a-f.:]+:[0-9]+";
    // A PID is taken to have three digits or more, so that a date is not read as one.
    let pid_and_user = "[0-9]{3,}(_[0-9]+)?-[0-9]+";
    Regex::new(&format!(r"@[0-9]+-([0-9]+-)?({both_addresses}|{pid_and_user}|unknown)\.service"))
        .expect("the pattern is fixed")
});

/// Replicas share it, unless each has a lasting name of its own, as in a StatefulSet. It is the
/// workload's [id](Workload::id) if nothing else is known to last.
pub fn of(workload: &Workload, seen: Period) -> String {
    match in_pod(workload, seen, |pod| pod.stable()) {
        Some(pod) => with_container(pod, workload),
        None => outside_a_pod(workload),
    }
}

/// What it shares with all of its replicas and restarts.
pub fn of_replicas(workload: &Workload, seen: Period) -> String {
    // The containers of a pod are no replicas of each other, even if their names are not known.
    let is_unnamed = workload.kind != "pod" && workload.attribute("k8s.container.name").is_none();
    match of_pod_replicas(workload, seen) {
        Some(_) if is_unnamed => workload.id(),
        Some(pod) => with_container(pod, workload),
        None => outside_a_pod(workload),
    }
}

/// What its pod shares with that pod's replicas, as `NAMESPACE/OWNER`.
pub fn of_pod_replicas(workload: &Workload, seen: Period) -> Option<String> {
    in_pod(workload, seen, |pod| pod.of_replicas())
}

/// Writes `NAMESPACE/NAME`, with the name that `shorten` makes of the pod's.
fn in_pod(workload: &Workload, seen: Period, shorten: fn(&PodName) -> String) -> Option<String> {
    let namespace = workload.attribute("k8s.namespace.name")?;
    let pod = workload.attribute("k8s.pod.name")?;
    let container = workload.attribute("k8s.container.name");
    Some(format!("{namespace}/{}", shorten(&PodName::new(&pod, container.as_deref(), seen))))
}

fn with_container(pod: String, workload: &Workload) -> String {
    match workload.attribute("k8s.container.name") {
        Some(container) => format!("{pod}/{container}"),
        None => pod,
    }
}

/// The stable name of a workload that is in no pod.
pub fn outside_a_pod(workload: &Workload) -> String {
    let name = match &*workload.kind {
        "vm" | "job" => Some(workload.name.as_str().into()),
        _ => workload.attribute("container.name"),
    };
    match name {
        Some(name) => TASK_ID.replace(&name, "").into_owned(),
        None => CONNECTION.replace(&workload.id(), "@.service").into_owned(),
    }
}
