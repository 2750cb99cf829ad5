//! On a host that mounts both versions of cgroups, notices a container that its runtime has put
//! only in the v1 hierarchy, after we chose to follow cgroup2.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::workload::Hierarchy;

/// A runtime that uses both versions makes a container's cgroups within this long of each other.
const SETTLING: Duration = Duration::from_millis(100);

/// Looking takes a walk of the whole hierarchy, and gets one part in this many of the time.
const PARTS: u32 = 200;

pub struct HybridWatch {
    v1: Hierarchy,
    /// How many moves there had been in other hierarchies, at the last look.
    moves: u64,
    look_at: Instant,
    has_missed_a_container: bool,
}

impl HybridWatch {
    pub fn of(followed: &Hierarchy) -> Option<Self> {
        let v1 = followed.v1_alternative()?;
        Some(Self { v1, moves: 0, look_at: Instant::now(), has_missed_a_container: false })
    }

    /// It looks only if a task has been moved since it last did.
    pub fn look(&mut self, followed: &Hierarchy, moves: u64) {
        let began = Instant::now();
        if self.has_missed_a_container || moves == self.moves || began < self.look_at {
            return;
        }
        let is_missing = self.v1.has_container_missing_from(Some(followed));
        (self.moves, self.look_at) = (moves, began + PARTS * began.elapsed());
        if is_missing {
            sleep(SETTLING);
            self.has_missed_a_container = self.v1.has_container_missing_from(Some(followed));
        }
    }

    pub fn note(&self) -> Option<String> {
        self.has_missed_a_container.then(|| {
            format!(
                "a container has started that is only in cgroup v1, and its work is charged to \
                 whatever started it; to follow v1, pass `--cgroup-root {}`",
                self.v1.mount.display()
            )
        })
    }
}
