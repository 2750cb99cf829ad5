//! Who held the file locks that a workload waited for, and which file system it waited for.

use cgmeter_model::{Loss, Relation, RelationKind, ResourceId, ResourceUse, Row, rescale};

use super::seen_by;
use crate::thresholds::MOST;

/// The kinds of loss that a file system can be behind.
const SLEEPS: [&str; 4] =
    [ResourceId::DISK, ResourceId::KERNEL, ResourceId::FILE_LOCK, ResourceId::FILE_SYSTEM];

pub fn attribute(row: &mut Row, resources: &[ResourceUse]) {
    let mut relations = Vec::new();
    for loss in row.details.losses.iter().filter(|loss| loss.on.kind == ResourceId::FILE_LOCK) {
        let lock = seen_by(resources, None, ResourceId::FILE_LOCK).find(|lock| lock.id == loss.on);
        let holders = lock.map_or(&[][..], |lock| &lock.users);
        // A lock can change hands within an interval.
        let all_ns = holders.iter().map(|holder| holder.amount).fold(0, u64::saturating_add);
        for holder in holders {
            if let Some(workload) = holder.workload().filter(|other| other.key != row.workload.key)
            {
                let ns = rescale(loss.ns, holder.amount, all_ns);
                let workload = workload.clone();
                relations.push(Relation { kind: RelationKind::Lock, workload, ns, count: 0 });
            }
        }
    }
    for relation in relations {
        row.details.relate(relation);
    }

    let (on_locks_ns, _) = row.details.lost_on(ResourceId::FILE_LOCK);
    let (on_fuse_ns, _) = row.details.lost_on(ResourceId::FILE_SYSTEM);
    if on_locks_ns > on_fuse_ns {
        row.details.findings_mut().is_file_lock = true;
    }
    if let Some(name) = file_system(row) {
        row.details.findings_mut().file_system = Some(name);
    }
}

/// The type of the file system in which most of the sleeps that looks stand for were found.
fn file_system(row: &Row) -> Option<String> {
    let was_looked_at = |loss: &&Loss| loss.look.is_some() || loss.observed_ns.is_some();
    let sleeps = || {
        let looked_at = row.details.losses.iter().filter(was_looked_at);
        looked_at.filter(|loss| SLEEPS.contains(&&*loss.on.kind))
    };
    let whole_ns = |loss: &Loss| match loss.observed_ns {
        Some(observed_ns) => rescale(loss.ns, row.span.ns(), observed_ns) as f64,
        None => loss.ns as f64,
    };
    let all_ns: f64 = sleeps().map(whole_ns).sum();
    let has_most = |place: &&ResourceId| {
        let there = sleeps().filter(|loss| place_of(loss) == *place);
        there.map(whole_ns).sum::<f64>() > MOST * all_ns
    };
    let mut places = sleeps().map(place_of).filter(|place| place.kind == ResourceId::FILE_SYSTEM);
    places.find(has_most).map(|place| place.instance.clone())
}

fn place_of(loss: &Loss) -> &ResourceId {
    loss.found_in.as_ref().unwrap_or(&loss.on)
}
