//! Tells apart the workloads that have one name, such as `/a.slice/worker.service` and
//! `/b.slice/worker.service`.

use std::collections::{HashMap, HashSet};

use cgmeter_model::Workload;

/// The titles that more than one workload has.
#[derive(Default)]
pub struct Namesakes(HashSet<String>);

impl Namesakes {
    pub fn among<'a>(workloads: impl Iterator<Item = &'a Workload>) -> Self {
        let mut first_key_by_title = HashMap::new();
        let mut shared_titles = HashSet::new();
        for workload in workloads {
            // In Kubernetes a namesake is the same container, started again.
            if workload.attribute("k8s.namespace.name").is_some() {
                continue;
            }
            let first_key = *first_key_by_title.entry(workload.title()).or_insert(&workload.key);
            if *first_key != workload.key {
                shared_titles.insert(workload.title());
            }
        }
        Self(shared_titles)
    }

    /// A namesake's title begins with the name of its parent cgroup. `why` accepts that form.
    pub fn title(&self, workload: &Workload) -> String {
        let title = workload.title();
        match workload.path().and_then(|path| path.ancestors().nth(1)) {
            Some(parent) if self.0.contains(&title) => format!("{}/{title}", parent.name()),
            _ => title,
        }
    }
}
