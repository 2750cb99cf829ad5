//! Notes on what a reader has summed or left out, to stay within its memory.

use cgmeter_diagnose::EpisodeFinder;
use cgmeter_model::LEADERS;

/// For a table that has the row `[overflow]`.
pub fn table_note(count: u64) -> String {
    format!(
        "[overflow] sums {count} workloads that did little. The {LEADERS} busiest and the {LEADERS} \
         most delayed have their own rows; --format json has all."
    )
}

/// For the report's list of who delayed whom.
pub fn delays_note(count: u64) -> String {
    format!("{count} workloads that did little are counted, but their delays are not listed.")
}

pub fn search_notes(finder: &EpisodeFinder) -> Vec<String> {
    let mut notes = Vec::new();
    if finder.has_forgotten {
        notes.push("There were too many episodes to keep, so the mildest are left out.".to_owned());
    }
    if finder.forgotten_count != 0 {
        let count = finder.forgotten_count;
        notes.push(format!("About {count} more workloads were held back, and are not listed."));
    }
    if finder.has_folded {
        notes.push(
            "Some stretches had too many workloads to judge each, so those that did little were not \
             judged. A shorter --duration has fewer."
                .to_owned(),
        );
    }
    notes
}

/// For a stretch that was judged as one sum, in which `folded_count` workloads have no row.
pub fn long_stretch_notes(folded_count: u64) -> Vec<String> {
    let mut notes = vec![format!(
        "This stretch holds too much to keep, so it is judged as one sum. That shows no bursts, and of \
         the workloads that have ended only the {LEADERS} most delayed. --since finds each episode."
    )];
    if folded_count != 0 {
        notes.push(format!("{folded_count} workloads that did little are not judged one by one."));
    }
    notes
}

pub fn diff_note([before, after]: [u64; 2]) -> String {
    format!(
        "[overflow] sums the workloads that did little, of which there were too many to compare each: \
         {before} before and {after} after."
    )
}
