//! Reads the CSV of `stat --preset vm-profile`.

use anyhow::{Context, Result, ensure};

use crate::agent::{Agent, cgmeter};
use crate::wait_until;

/// The size of each of `load`'s disk requests. It is one page, which no kernel splits.
pub const BLOCK_BYTES: usize = 4096;
pub const DATAGRAM_BYTES: usize = 1000;

/// How long a guest's `vda` takes over each request.
pub const LATENCY_MS: f64 = 40.0;

// The columns that say whose row it is.
const CGROUP_COLUMN: usize = 1;
const NAME_COLUMN: usize = 2;

pub struct Profile {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

/// Starts `cgmeter stat` with the preset, as CSV, and returns once it is counting.
pub fn start(args: &str) -> Result<Agent> {
    Agent::start(&mut cgmeter(&format!("stat --preset vm-profile --format csv {args}")))
}

/// Waits for an interval that begins after this call.
pub fn wait_for_interval(agent: &Agent) -> Result<()> {
    let intervals = || {
        let printed = agent.printed();
        let mut times: Vec<_> = printed.lines().skip(1).map(|row| row.split(',').next()).collect();
        times.dedup();
        times.len()
    };
    // The next interval to be printed may have begun already, so this waits for two.
    let wanted = intervals() + 2;
    wait_until("another interval", || Ok(intervals() >= wanted))
}

impl Profile {
    /// Fails unless every row is whole. Quotes are not handled, as no test's cgroup has a name that
    /// needs them.
    pub fn parse(csv: &str) -> Result<Self> {
        ensure!(csv.ends_with('\n'), "the last row is cut short");
        let mut rows =
            csv.lines().map(|line| line.split(',').map(String::from).collect::<Vec<_>>());
        let header = rows.next().context("no header")?;
        let rows: Vec<_> = rows.collect();
        ensure!(rows.iter().all(|row| row.len() == header.len()), "rows differ in length");
        Ok(Self { header, rows })
    }

    /// The rows of one cgroup, of which there must be some.
    pub fn of(&self, cgroup: &str) -> Result<Self> {
        let rows: Vec<_> =
            self.rows.iter().filter(|row| row[CGROUP_COLUMN] == cgroup).cloned().collect();
        ensure!(!rows.is_empty(), "{cgroup} has no rows");
        Ok(Self { header: self.header.clone(), rows })
    }

    /// A column's numbers, with `None` for each empty cell.
    pub fn column(&self, name: &str) -> Vec<Option<f64>> {
        let index = self.header.iter().position(|column| column == name);
        let index = index.unwrap_or_else(|| panic!("there is no column {name}"));
        let number = |cell: &String| {
            if cell.is_empty() { None } else { Some(cell.parse().expect("a number")) }
        };
        self.rows.iter().map(|row| number(&row[index])).collect()
    }

    /// The sum of a column, or `None` if every cell is empty.
    pub fn sum(&self, name: &str) -> Option<f64> {
        self.column(name).into_iter().flatten().reduce(|sum, value| sum + value)
    }

    pub fn last(&self, name: &str) -> Option<f64> {
        *self.column(name).last()?
    }

    /// The sum, over all rows, of a column of means multiplied by its column of counts.
    pub fn total(&self, mean: &str, count: &str) -> f64 {
        let pairs = self.column(mean).into_iter().zip(self.column(count));
        pairs.filter_map(|(mean, count)| Some(mean? * count?)).sum()
    }

    /// Fails unless a column's sum is within the 3% that the profile promises.
    pub fn agrees(&self, name: &str, expected: f64) -> Result<()> {
        let what = format!("{} {name}", self.rows[0][NAME_COLUMN]);
        crate::close(&what, self.sum(name).with_context(|| format!("no {what}"))?, expected, 3.0)
    }
}
