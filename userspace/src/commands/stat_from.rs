//! `cgmeter stat --from`: prints the figures of `stat` for a period in the past.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_model::{HOW_TO_GET_WITHHELD, Interval, IntervalTotal, Pinned, Schema, WallClock};

use super::ignore_closed_pipe;
use super::past::{self, Past};
use super::stat::create_output;
use super::stored_filter::StoredFilter;
use crate::cli::StatArgs;
use crate::view::{Format, Printer, folded, times};

/// JSON and CSV are rendered this many rows at a time, since their text is larger than the rows.
const ROWS_PER_WRITE: usize = 256;

/// Sums intervals, and prints each sum.
///
/// If a sum has more workloads than fit in memory, JSON and CSV print the lightest early, and the
/// table folds them into one row. A folded workload can return and become one of the busiest. From that
/// sum on, the tables are put off until a second reading.
struct Totals<'a> {
    args: &'a StatArgs,
    total: IntervalTotal,
    /// Where the sum in progress starts.
    start: Position,
    reading: Reading,
    /// For each sum that was put off, the workloads that must keep their rows.
    put_off: VecDeque<Pinned>,
    printer: Printer,
    /// What the agent said of any of the intervals that have been printed.
    notes: Vec<String>,
    /// The first sum's schema, and the output. The output is opened only when there is a sum to
    /// print.
    output: Option<(Arc<Schema>, Box<dyn Write>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    First,
    /// It is still the first, and the sums from this position on are put off.
    PuttingOff(Position),
    /// The second has yet to reach that position.
    Skipping(Position),
    Second,
}

/// It tells an interval from all others, even if the wall clock was set back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    clock: WallClock,
    end_mono_ns: u64,
}

pub async fn stat(args: &StatArgs) -> Result<ExitCode> {
    let past = Past::open(past::location(&args.source, past::flag_of(&args.period))?).await?;
    let past = past.with_filter(StoredFilter::of(&args.measure)?);
    if let Some(output) = &args.output {
        past.check_output(output)?;
    }
    let mut totals = Totals::new(args);
    // A progress bar would be mixed up with rows that are printed to the terminal during the read.
    let prints_early = args.interval.is_some() || args.format != Format::Table;
    let shows_progress = !(prints_early && args.output.is_none() && io::stdout().is_terminal());
    let period = past.period(&args.period, args.duration)?;
    let read = past.read_while(period, shows_progress, |interval| totals.add(interval)).await?;
    let mut flow = totals.end_sum()?;
    if totals.start_again() {
        past.read_while(period, shows_progress, |interval| totals.add(interval)).await?;
        ensure!(totals.reading == Reading::Second, "the oldest data was deleted while it was read");
        flow = totals.end_sum()?;
    }
    if flow.is_continue() {
        past.filter.borrow().warn_of_unmatched();
        past::warn_of_gaps(&read);
        // The other formats show no processes, so they lack nothing if those were withheld.
        let shows_processes = matches!(args.format, Format::Json);
        for note in &totals.notes {
            if shows_processes || !note.contains(HOW_TO_GET_WITHHELD) {
                log::warn!("{note}");
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl<'a> Totals<'a> {
    fn new(args: &'a StatArgs) -> Self {
        Self {
            args,
            total: IntervalTotal::default(),
            start: Position::default(),
            reading: Reading::First,
            put_off: VecDeque::new(),
            notes: Vec::new(),
            printer: Printer::new(args.format, args.measure.culprits.into()),
            output: None,
        }
    }

    /// Adds `interval`, after printing the sum so far if the interval belongs to the next one.
    /// Returns `Break` if nobody is reading.
    fn add(&mut self, interval: Interval) -> Result<ControlFlow<()>> {
        let position = Position { clock: interval.clock, end_mono_ns: interval.span.end_mono_ns };
        if let Reading::Skipping(wanted) = self.reading {
            if position != wanted {
                return Ok(ControlFlow::Continue(()));
            }
            self.reading = Reading::Second;
        }
        if self.starts_new_sum(&interval) && self.end_sum()?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        if self.total.last().is_none() {
            self.start = position;
            if self.reading == Reading::Second {
                self.total = IntervalTotal::keeping(self.put_off.pop_front().unwrap_or_default());
            }
        }
        if self.args.format == Format::Table {
            self.total.add(interval);
        } else if let Some(released) = self.total.add_and_release(interval) {
            return self.print(released);
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Returns whether any sum was put off. The same intervals must then be added again.
    fn start_again(&mut self) -> bool {
        let Reading::PuttingOff(position) = self.reading else { return false };
        // If nothing has been printed, any interval may come first. The oldest may be gone by now.
        let has_printed = self.output.is_some();
        self.reading = if has_printed { Reading::Skipping(position) } else { Reading::Second };
        true
    }

    /// A sum ends where the events or the buckets change. With `--interval`, it also ends at that
    /// length, and where the agent was restarted.
    fn starts_new_sum(&self, interval: &Interval) -> bool {
        let Some(last) = self.total.last() else { return false };
        if !last.has_schema_of(interval) {
            return true;
        }
        let Some(wanted_length) = self.args.interval else { return false };
        // An interval belongs to the sum in which its middle falls.
        let length_to_middle =
            Duration::from_nanos(self.total.length_ns() + interval.span.ns() / 2);
        length_to_middle > wanted_length || last.clock != interval.clock
    }

    /// Prints the sum so far or puts it off, and starts a new one.
    fn end_sum(&mut self) -> Result<ControlFlow<()>> {
        let total = std::mem::take(&mut self.total);
        let leaders = total.leaders_to_sum_again();
        if self.reading == Reading::First && leaders.is_some() {
            self.reading = Reading::PuttingOff(self.start);
        }
        if let Reading::PuttingOff(_) = self.reading {
            self.put_off.push_back(leaders.unwrap_or_default());
            return Ok(ControlFlow::Continue(()));
        }
        let folded_count = total.folded_count();
        let Some(total) = total.finish() else { return Ok(ControlFlow::Continue(())) };
        cgmeter_model::add_earlier_notes(&mut self.notes, &total.health.notes);
        let schema = total.schema.clone();
        let flow = self.print(total)?;
        if flow.is_break() || folded_count == 0 {
            return Ok(flow);
        }
        self.write(&schema, format!("Note: {}\n", folded::table_note(folded_count)).as_bytes())
    }

    fn print(&mut self, mut total: Interval) -> Result<ControlFlow<()>> {
        if let Some((first_schema, _)) = &self.output {
            ensure!(
                self.printer.can_join(first_schema, &total.schema),
                "the agent counted other events from {}, and CSV cannot change its columns; ask for each part \
                 with --until and --since, or for JSON",
                times::moment(total.period().start_unix_ns)
            );
        }
        if self.args.format == Format::Table {
            let text = self.printer.render(&total)?;
            return self.write(&total.schema, &text);
        }
        let late_rows = std::mem::take(&mut total.late_rows);
        let mut rows = late_rows.into_iter().chain(std::mem::take(&mut total.rows)).peekable();
        loop {
            total.rows = rows.by_ref().take(ROWS_PER_WRITE).collect();
            let text = self.printer.render(&total)?;
            let flow = self.write(&total.schema, &text)?;
            if flow.is_break() || rows.peek().is_none() {
                return Ok(flow);
            }
        }
    }

    fn write(&mut self, schema: &Arc<Schema>, text: &[u8]) -> Result<ControlFlow<()>> {
        let (_, output) = match &mut self.output {
            Some(output) => output,
            unopened => unopened.insert((schema.clone(), open_output(self.args)?)),
        };
        match output.write_all(text) {
            Ok(()) => Ok(ControlFlow::Continue(())),
            failed => ignore_closed_pipe(failed).map(ControlFlow::Break),
        }
    }
}

fn open_output(args: &StatArgs) -> Result<Box<dyn Write>> {
    Ok(match &args.output {
        Some(path) => Box::new(create_output(path, args.format)?),
        None => Box::new(io::stdout()),
    })
}
