//! Tells apart the workloads that have one name, such as `/a.slice/worker.service` and
//! `/b.slice/worker.service`.

use std::collections::{HashMap, HashSet};

use cgmeter_model::Workload;

/// The titles that more than one workload has.
#[derive(Default)]
pub struct Namesakes(HashSet<String>);

impl Namesakes {
    pub fn among<'a>(workloads: impl Iterator<Item = &'a Workload>) -> Self {
        let mut first = HashMap::new();
        let is_second = |it: &&'a Workload| *first.entry(it.title()).or_insert(&it.key) != &it.key;
        // In Kubernetes a namesake is the same container, started again.
        let outside = workloads.filter(|it| it.attribute("k8s.namespace.name").is_none());
        Self(outside.filter(is_second).map(Workload::title).collect())
    }

    /// For a namesake it begins with the cgroup above, as `why` takes it.
    pub fn title(&self, workload: &Workload) -> String {
        let parent = workload.path().and_then(|path| path.ancestors().nth(1));
        match (workload.title(), parent) {
            (title, Some(parent)) if self.0.contains(&title) => {
                format!("{}/{title}", parent.name())
            }
            (title, _) => title,
        }
    }
}
