//! On a host that mounts both versions of cgroups, notices a container that its runtime has put
//! only in the v1 hierarchy, after we chose to follow cgroup2.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::stopwatch::Stopwatch;
use crate::workload::Hierarchy;

/// A runtime that uses both versions makes a container's cgroups within this long of each other.
const SETTLING: Duration = Duration::from_millis(100);

/// A search walks the whole hierarchy. The next is put off by this many times as long as it took.
const REST_FACTOR: u32 = 200;

pub struct HybridWatch {
    v1: Hierarchy,
    search: Search,
}

/// Decides when to search for a missing container, and remembers having found one.
struct Search {
    /// How many times tasks had been moved in other hierarchies, at the last search.
    moves: u64,
    not_before: Instant,
    has_found: bool,
}

impl HybridWatch {
    /// Returns `None` if there is no v1 hierarchy that we could have followed instead.
    pub fn of(followed: &Hierarchy) -> Option<Self> {
        Some(Self { v1: followed.v1_alternative()?, search: Search::new() })
    }

    /// `moves` is how many times tasks have ever been moved in hierarchies that we do not follow.
    pub fn check(&mut self, followed: &Hierarchy, moves: u64) {
        self.search.run_if_due(moves, || self.v1.has_container_missing_from(Some(followed)));
    }

    pub fn note(&self) -> Option<String> {
        if !self.search.has_found {
            return None;
        }
        Some(format!(
            "a container has started that is only in cgroup v1, and its work is charged to \
             whatever started it; to follow v1, pass `--cgroup-root {}`",
            self.v1.mount.display()
        ))
    }
}

impl Search {
    fn new() -> Self {
        Self { moves: 0, not_before: Instant::now(), has_found: false }
    }

    /// No container can have started unless a task has been moved since the last search.
    fn run_if_due(&mut self, moves: u64, mut is_container_missing: impl FnMut() -> bool) {
        let began = Instant::now();
        if self.has_found || moves == self.moves || began < self.not_before {
            return;
        }
        let stopwatch = Stopwatch::start();
        let seems_missing = is_container_missing();
        self.moves = moves;
        self.not_before = began + REST_FACTOR * stopwatch.worked();
        if seems_missing {
            sleep(SETTLING);
            self.has_found = is_container_missing();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Expects a search after so many moves to walk the hierarchy once for each of the `answers`.
    fn check(moves: u64, answers: &[bool], has_found: bool) {
        let mut search = Search::new();
        let mut answers = answers.iter();
        search.run_if_due(moves, || *answers.next().unwrap());
        assert_eq!((answers.len(), search.has_found), (0, has_found));
    }

    #[test]
    fn a_container_is_missing_only_after_a_move_and_if_it_stays_so() {
        check(0, &[], false);
        check(1, &[false], false);
        check(1, &[true, false], false);
        check(1, &[true, true], true);
    }

    #[test]
    fn a_pause_during_a_search_does_not_put_off_the_next() {
        const PAUSE: Duration = Duration::from_millis(100);
        let mut search = Search::new();
        search.run_if_due(1, || {
            sleep(PAUSE);
            false
        });
        assert!(search.not_before < Instant::now() + REST_FACTOR / 2 * PAUSE);
    }
}
