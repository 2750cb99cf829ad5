//! A name for a workload that a restart does not change, although its path and its pod's name do.

use std::sync::LazyLock;

use cgmeter_model::Workload;
use regex::Regex;

/// What Kubernetes appends to the name of a pod's owner: a ReplicaSet's hash or a CronJob's minute, if
/// there is one, and five random characters. It draws those without vowels, `0`, `1` and `3`.
static POD_SUFFIX: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = "(-[bcdfghjklmnpqrstvwxz24-9]{6,10}|-[0-9]{8})?-[bcdfghjklmnpqrstvwxz24-9]{5}$";
    Regex::new(pattern).expect("the pattern is fixed")
});

/// A Swarm task's slot and id, a Nomad allocation's id after a container's name, and one before a task's.
static TASK_ID: LazyLock<Regex> = LazyLock::new(|| {
    let uuid = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
    Regex::new(&format!(r"\.[0-9a-z]+\.[0-9a-z]{{25}}$|-{uuid}$|^{uuid}\."))
        .expect("the pattern is fixed")
});

/// Replicas share it. It is the workload's [id](Workload::id) if nothing else is known to last.
pub fn of(workload: &Workload) -> String {
    if let Some(pod) = of_pod(workload) {
        return match workload.attribute("k8s.container.name") {
            Some(container) => format!("{pod}/{container}"),
            None => pod,
        };
    }
    let name = match &*workload.kind {
        "vm" | "job" => Some(workload.name.as_str().into()),
        _ => workload.attribute("container.name"),
    };
    name.map_or_else(|| workload.id(), |name| TASK_ID.replace(&name, "").into_owned())
}

/// `NAMESPACE/OWNER`.
pub fn of_pod(workload: &Workload) -> Option<String> {
    let (namespace, pod) =
        workload.attribute("k8s.namespace.name").zip(workload.attribute("k8s.pod.name"))?;
    Some(format!("{namespace}/{}", POD_SUFFIX.replace(&pod, "")))
}

#[cfg(test)]
mod tests {
    use cgmeter_testing::sample::{cgroup, container, with_attributes};

    use super::*;

    #[test]
    fn only_the_generated_part_of_a_name_is_dropped() {
        for (pod, owner) in [
            ("web-7d9f8b6c5d-x2x4q", "web"),
            ("web-api-5bf7c8d9-zzz99", "web-api"),
            ("node-exporter-k7w2n", "node-exporter"),
            ("backup-29876543-bq5vt", "backup"),
            ("db-0", "db-0"),
            ("redis-cache", "redis-cache"),
        ] {
            assert_eq!(of(&container(pod)), format!("shop/{owner}/app"));
        }
        for (name, stable) in [
            ("shop-web-1", "shop-web-1"),
            ("web.2.abcdefghij0123456789klmno", "web"),
            ("web-0b1c2d3e-aaaa-bbbb-cccc-0123456789ab", "web"),
        ] {
            assert_eq!(of(&with_attributes("/docker/1", &[("container.name", name)])), stable);
        }
        assert_eq!(of(&cgroup("/a.slice/worker.service")), "/a.slice/worker.service");
    }
}
