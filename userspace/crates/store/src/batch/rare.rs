//! What few rows have. It is stored as the model serialises it, so a new member of any of these types
//! needs no change here.

use cgmeter_model::{
    Details, Findings, Interference, Loss, Relation, Replies, ResourceUse, Row, TaskSummary,
};
use serde::{Deserialize, Serialize};

use crate::definition::{Lookup, Numbering};

/// An interval's entry in the section of details. What belongs to a row comes with the row's position.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rare {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    resources: Vec<ResourceUse<u64>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    relations: Vec<(usize, Relation<u64>)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    losses: Vec<(usize, Loss)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tasks: Vec<(usize, Box<TaskSummary>)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    replies: Vec<(usize, Replies<u64>)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    findings: Vec<(usize, Box<Findings>)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    interference: Vec<(usize, Interference<u64>)>,
}

impl Rare {
    pub fn of(rows: &[&Row], resources: &[ResourceUse], numbering: &mut impl Numbering) -> Self {
        let mut rare = Self::default();
        for resource in resources {
            rare.resources.extend(resource.with(|workload| Some(numbering.workload(workload))));
        }
        for (at, row) in rows.iter().enumerate() {
            // A new member does not compile until it is stored. The last three have columns.
            let Details {
                relations,
                losses,
                tasks,
                replies,
                findings,
                interference,
                longest_wait_ns: _,
                processes: _,
                setup: _,
            } = &row.details;
            for relation in relations {
                rare.relations.push((at, relation.with(numbering.workload(&relation.workload))));
            }
            rare.losses.extend(losses.iter().map(|loss| (at, loss.clone())));
            rare.tasks.extend(tasks.clone().map(|tasks| (at, tasks)));
            if let Some(replies) = replies {
                rare.replies.push((at, replies.naming(|peer| Some(numbering.workload(peer)))));
            }
            rare.findings.extend(findings.clone().map(|findings| (at, findings)));
            if let Some(own) = interference
                && let Some(numbered) = own.with(|workload| Some(numbering.workload(workload)))
            {
                rare.interference.push((at, numbered));
            }
        }
        rare
    }

    /// Gives each row what is its own, and returns the resources. `None` if a row or a workload is unknown.
    pub fn restore(self, rows: &mut [Row], lookup: &mut impl Lookup) -> Option<Vec<ResourceUse>> {
        for (at, relation) in self.relations {
            let workload = lookup.workload(relation.workload)?;
            rows.get_mut(at)?.details.relations.push(relation.with(workload));
        }
        for (at, loss) in self.losses {
            rows.get_mut(at)?.details.losses.push(loss);
        }
        for (at, tasks) in self.tasks {
            rows.get_mut(at)?.details.tasks = Some(tasks);
        }
        for (at, numbered) in self.replies {
            let mut is_whole = true;
            let replies = numbered.naming(|number| {
                let peer = lookup.workload(*number);
                is_whole &= peer.is_some();
                peer
            });
            rows.get_mut(at).filter(|_| is_whole)?.details.replies = Some(Box::new(replies));
        }
        for (at, findings) in self.findings {
            rows.get_mut(at)?.details.findings = Some(findings);
        }
        for (at, numbered) in self.interference {
            let interference = numbered.with(|number| lookup.workload(*number))?;
            rows.get_mut(at)?.details.interference = Some(Box::new(interference));
        }
        let resources = self.resources.iter();
        resources.map(|resource| resource.with(|number| lookup.workload(*number))).collect()
    }
}
