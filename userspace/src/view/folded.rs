//! Notes on what a reader has summed or left out, to stay within its memory.

use cgmeter_diagnose::Search;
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

pub fn search_notes(search: &Search) -> Vec<String> {
    let mut notes = Vec::new();
    if search.has_forgotten {
        notes.push("There were too many episodes to keep, so the mildest are left out.".to_owned());
    }
    if search.forgotten_count != 0 {
        let count = search.forgotten_count;
        notes.push(format!("About {count} more workloads were held back, and are not listed."));
    }
    if search.has_folded {
        notes.push(
            "Some stretches had too many workloads to judge each, so those that did little were not \
             judged. A shorter --duration has fewer."
                .to_owned(),
        );
    }
    notes
}

/// If the stretch was judged as one sum, `folded_count` says how many workloads have no row in it.
pub fn stretch_notes(folded_count: Option<u64>) -> Vec<String> {
    let Some(folded_count) = folded_count else { return Vec::new() };
    let mut notes = vec![
        "This stretch holds too much to keep, so it is judged as one sum, which shows no bursts. \
         --since finds each incident."
            .to_owned(),
    ];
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
