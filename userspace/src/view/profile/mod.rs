//! The CSV of `--preset vm-profile`, and the JSON file that describes it.

mod columns;
mod diagnosis;

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use cgmeter_collect::probe::host;
use cgmeter_events::Selection;
use cgmeter_model::text::escape_cell;
use cgmeter_model::{Interval, Row, Schema, Usage};
use serde_json::json;

use self::columns::ProfileColumn;
pub use self::diagnosis::TrialMeasurement;
use super::{active, end_time};

/// What to append to the 103 columns.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Extras {
    /// With vm-profile's CSV: append each column for all other workloads together, as NAME_oth
    #[arg(long)]
    pub with_others: bool,

    /// With vm-profile's CSV: append each event's coverage
    #[arg(long)]
    pub with_coverage: bool,

    /// With vm-profile's CSV: append pressure stall times
    #[arg(long)]
    pub with_pressure: bool,
}

pub struct Profile {
    /// Each column shows a figure of the row's own workload, or of all the others.
    columns: Vec<(Whose, ProfileColumn)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Whose {
    Own,
    Others,
}

/// How a run measures, for the file beside its output.
pub struct Setup {
    pub interval: Option<Duration>,
    pub cpus: usize,
    /// How many counter groups take turns, and the mean length of a turn.
    pub rotation: (usize, Duration),
}

impl Profile {
    pub fn new(schema: &Schema, selection: &Selection, extras: Extras) -> Self {
        let profile = columns::profile(schema);
        let named = columns::named(schema, selection);
        let own = |column: ProfileColumn| (Whose::Own, column);
        let of_others = |column: &ProfileColumn| ProfileColumn {
            name: format!("{}_oth", column.name),
            formula: format!("{}, from the sums of all other included workloads", column.name),
            ..column.clone()
        };
        let mut all: Vec<_> = profile.iter().cloned().map(own).collect();
        if extras.with_others {
            all.extend(profile.iter().map(|column| (Whose::Others, of_others(column))));
        }
        if extras.with_coverage {
            let shown = [&profile[..], &named].concat();
            all.extend(columns::coverage(schema, &shown).into_iter().map(own));
        }
        if extras.with_pressure {
            all.extend(columns::pressure().into_iter().map(own));
        }
        all.extend(named.into_iter().map(own));
        Self { columns: all }
    }

    pub fn write(&self, out: &mut Vec<u8>, interval: &Interval, is_first: bool) -> io::Result<()> {
        let mut csv = csv::Writer::from_writer(out);
        if is_first {
            let keys = ["time", "cgroup", "name"].map(String::from);
            let names = self.columns.iter().map(|(_, column)| escape_cell(&column.name));
            csv.write_record(keys.into_iter().chain(names))?;
        }
        let rows: Vec<_> =
            active(interval.all_rows()).filter(|row| !row.workload.is_host()).collect();
        let has_others = self.columns.iter().any(|(whose, _)| *whose == Whose::Others);
        let sums = if has_others { sums_of_others(interval, &rows) } else { Vec::new() };
        let mut sums = sums.into_iter();
        let mut cell = String::new();
        for row in rows {
            let Row { workload, span, .. } = row;
            // What the others did in a late row's span is not known.
            let is_late = *span != interval.span;
            let others = match sums.next() {
                Some(usage) if !is_late => Some(Row::new(workload.clone(), *span, usage)),
                _ => None,
            };
            let path = workload.path().map(ToString::to_string).unwrap_or_default();
            csv.write_field(end_time(interval, *span))?;
            csv.write_field(escape_cell(&path))?;
            csv.write_field(escape_cell(&workload.name))?;
            for (whose, column) in &self.columns {
                let shown = match whose {
                    Whose::Own => Some(row),
                    Whose::Others => others.as_ref(),
                };
                cell.clear();
                if let Some(value) = shown.and_then(|row| column.value(interval, row)) {
                    push_number(&mut cell, value);
                }
                csv.write_field(&cell)?;
            }
            // An empty record ends the line.
            csv.write_record(None::<&str>)?;
        }
        csv.flush()
    }

    /// Writes `OUTPUT.json`, unless the output is a pipe or a device.
    pub fn describe(&self, output: &Path, setup: &Setup) -> Result<()> {
        // `/dev/stdout` and `/dev/fd/N` look like files when the shell has redirected them to one.
        let is_descriptor = output.parent().is_some_and(|dir| dir == "/dev" || dir.ends_with("fd"));
        if !output.is_file() || (is_descriptor && output.is_symlink()) {
            return Ok(());
        }
        let (groups, turn) = setup.rotation;
        let key_column = |name, formula| {
            json!({
                "name": name,
                "unit": "",
                "source": "agent",
                "formula": formula,
            })
        };
        let keys = [
            key_column("time", "the interval's end, in RFC 3339"),
            key_column("cgroup", "the path from the hierarchy's root"),
            key_column("name", "the workload's name"),
        ];
        let columns = keys.into_iter().chain(self.columns.iter().map(|(_, column)| json!(column)));
        let description = json!({
            "cgmeter": env!("CARGO_PKG_VERSION"),
            "host": {
                "name": rustix::system::uname().nodename().to_string_lossy(),
                "kernel": host::kernel_release(),
            },
            "cpu": { "model": host::cpu_model(), "arch": std::env::consts::ARCH, "count": setup.cpus },
            "interval_s": setup.interval.map(|interval| interval.as_secs_f64()),
            "rotation_groups": groups,
            "rotation_period_s": (groups > 1).then_some(turn.as_secs_f64()),
            "columns": columns.collect::<Vec<_>>(),
        });
        let path = output.with_added_extension("json");
        let written = fs::write(&path, super::Format::Json.encode(&format!("{description:#}\n")));
        written.with_context(|| format!("cannot write to {}", path.display()))
    }
}

fn push_number(cell: &mut String, value: f64) {
    // Most values are whole, and those print several times faster as integers.
    let is_whole = value == value as u64 as f64;
    // Writing to a `String` cannot fail.
    let _ = if is_whole { write!(cell, "{}", value as u64) } else { write!(cell, "{value}") };
}

/// For each row, the sum of all the other rows. Subtracting the row from a total would be simpler, but
/// a field that only this row has would then be zero for the others, when it must be absent.
fn sums_of_others(interval: &Interval, rows: &[&Row]) -> Vec<Usage> {
    let add = |sum: &mut Usage, row: &Row| {
        if row.span == interval.span {
            sum.add(&row.usage);
        }
    };
    let mut sums = Vec::with_capacity(rows.len());
    let mut before = Usage::default();
    for row in rows {
        sums.push(before.clone());
        add(&mut before, row);
    }
    let mut after = Usage::default();
    for (sum, row) in sums.iter_mut().zip(rows).rev() {
        sum.add(&after);
        add(&mut after, row);
    }
    sums
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use cgmeter_model::Field::{self, *};
    use cgmeter_model::{Buckets, EventCount, UsualEvent};
    use cgmeter_testing::sample;

    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const ALL: Extras = Extras { with_others: true, with_coverage: true, with_pressure: true };

    fn selection(flags: &str) -> Selection {
        crate::testing::selection("skylakex", &format!("--preset vm-profile {flags}"))
    }

    /// A workload that ran for a second, of which half was counted. Every event but
    /// instructions has `count`.
    fn row(
        selection: &Selection,
        path: &str,
        [count, instructions]: [u64; 2],
        usage: &[(Field, u64)],
    ) -> Row {
        let mut row = sample::row(sample::cgroup(path), &[usage, &[(CpuNs, SECOND)]].concat());
        row.usage.events = vec![EventCount::new(count, SECOND / 2); 256];
        let index = selection.schema(Buckets::default()).position(UsualEvent::Instructions);
        row.usage.events[index.unwrap()].count = instructions;
        row
    }

    fn records(selection: &Selection, extras: Extras, rows: Vec<Row>) -> Vec<Vec<String>> {
        let mut interval = sample::interval();
        let mut text = Vec::new();
        interval.schema = selection.schema(Buckets::default()).into();
        interval.rows.retain(|row| row.workload.is_host());
        interval.rows.extend(rows);
        Profile::new(&interval.schema, selection, extras)
            .write(&mut text, &interval, true)
            .unwrap();
        let reader = csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_slice());
        reader.into_deserialize().map(Result::unwrap).collect()
    }

    #[test]
    #[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
    fn the_header_is_the_published_list_and_then_what_was_named() {
        let list = cgmeter_testing::data("required/vm-profile-103.csv");
        let names = list.lines().skip(1).map(|line| line.split(',').nth(1).unwrap());
        let expected: Vec<_> = ["time", "cgroup", "name"].into_iter().chain(names).collect();
        let header = |flags| records(&selection(flags), Extras::default(), vec![]).concat();
        assert_eq!(header(""), expected);
        assert_eq!(header("-e cs,cycles -M half=cs/2"), [&expected[..], &["cs", "half"]].concat());
    }

    #[test]
    #[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
    fn cells_are_in_their_units_and_the_others_ratios_come_from_sums() {
        let selection = selection("");
        let own =
            [(RssBytes, 1536), (LocalMemoryBytes, 3 << 20), (SwapDelays, 0), (SwapDelayNs, 0)];
        let rows = vec![
            row(&selection, "/=a,\"b\"", [1000, 2000], &own),
            row(
                &selection,
                "/b",
                [1000, 4000],
                &[(IoDelays, 1), (IoDelayNs, 100), (RssBytes, 1024)],
            ),
            row(
                &selection,
                "/c",
                [3000, 1000],
                &[(IoDelays, 9), (IoDelayNs, 90), (RssBytes, 2048)],
            ),
        ];
        let records = records(&selection, ALL, rows);
        assert_eq!(records.len(), 4, "idle has no row");
        let cells: HashMap<_, _> = records[0].iter().map(|name| &**name).zip(&records[1]).collect();
        for (column, expected) in [
            ("name", "'=a,\"b\""),
            ("CPULoad(%)", "100"),
            ("Instructions(K)", "2"),
            ("IPC", "2"),
            ("MemRSS(KB)", "1.5"),
            ("LBW(MB)", "3"),
            ("DeltaSwapCount", "0"),
            ("AvgSwapDelay(ns)", ""),
            ("DeltaIoCount", ""),
            ("uops_issued.any", "1000"),
            ("uops_issued.any_coverage", "0.5"),
            ("CPULoad(%)_oth", "200"),
            ("IPC_oth", "1.25"),
            ("AvgIoDelay(ns)_oth", "19"),
            ("MemRSS(KB)_oth", "3"),
            ("LBW(MB)_oth", ""),
        ] {
            assert_eq!(cells[column], expected, "{column}");
        }
        assert!(records[1][94..106].iter().all(|share| !share.is_empty()), "{:?}", records[1]);
    }
}
