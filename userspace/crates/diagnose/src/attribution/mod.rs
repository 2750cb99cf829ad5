//! Shares out each row's losses among the parties that used the same resource.
//!
//! It looks at one interval alone, and every output starts from its result, so they all name the
//! same parties. Whether a loss is an incident is not decided here.

mod disk;
mod locks;
mod memory;
mod pids;
mod quota;
mod stalls;
#[cfg(test)]
mod tests;

use cgmeter_model::{Interval, Key, ResourceUse, Use};

/// It does nothing to an interval that is attributed already.
pub fn attribute(interval: &mut Interval) {
    if std::mem::replace(&mut interval.is_attributed, true) {
        return;
    }
    pids::attribute(interval);
    let Interval { rows, late_rows, resources, .. } = interval;
    for row in rows.iter_mut().chain(late_rows) {
        stalls::attribute(row, resources);
        quota::attribute(row, resources);
        locks::attribute(row, resources);
        // A look's number means nothing outside its interval, and would keep losses from adding up.
        for mut loss in std::mem::take(&mut row.details.losses) {
            loss.look = None;
            loss.add_to(&mut row.details.losses);
        }
    }
}

/// The resources of one kind that a look saw.
fn seen_by<'a>(
    resources: &'a [ResourceUse],
    look: Option<u32>,
    kind: &'static str,
) -> impl Iterator<Item = &'a ResourceUse> {
    resources.iter().filter(move |resource| resource.look == look && resource.id.kind == kind)
}

fn is_use_by(user: &Use, key: &Key) -> bool {
    user.workload().is_some_and(|workload| workload.key == *key)
}
