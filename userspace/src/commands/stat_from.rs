//! `cgmeter stat --from`: prints the figures of `stat` for a period in the past.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cgmeter_model::{HOW_TO_GET_WITHHELD, Interval, IntervalTotal, Schema};

use super::past::{self, Past};
use super::{BadSettings, ignore_closed_pipe};
use crate::cli::StatArgs;
use crate::view::{Format, Printer, times};

/// Sums intervals, and prints each sum.
struct Totals<'a> {
    args: &'a StatArgs,
    total: IntervalTotal,
    printer: Printer,
    /// What the agent said of any of the intervals that have been printed.
    notes: Vec<String>,
    /// The first sum's schema, and the output. The output is opened only when there is a sum to
    /// print.
    output: Option<(Arc<Schema>, Box<dyn Write>)>,
}

pub async fn stat(args: &StatArgs) -> Result<ExitCode> {
    if args.profile().map_err(BadSettings)?.is_some() {
        bail!(BadSettings(anyhow!(
            "the VM profile's CSV cannot be made of the past; --format json has its figures"
        )));
    }
    let past = Past::open(past::location(&args.source, past::flag_of(&args.period))?).await?;
    if let Some(output) = &args.output {
        past.check_output(output)?;
    }
    let printer = Printer::new(args.format, args.measure.culprits.into());
    let mut totals =
        Totals { args, total: IntervalTotal::default(), printer, notes: Vec::new(), output: None };
    // A progress bar would be mixed up with sums that are printed to the terminal during the read.
    let prints_to_terminal =
        args.output.is_none() && args.interval.is_some() && io::stdout().is_terminal();
    let period = past.period(&args.period, args.duration)?;
    let read =
        past.read_while(period, !prints_to_terminal, |interval| totals.add(interval)).await?;
    if totals.print()?.is_continue() {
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

impl Totals<'_> {
    /// Adds `interval`, after printing the sum so far if the interval belongs to the next one.
    fn add(&mut self, interval: Interval) -> Result<ControlFlow<()>> {
        let flow =
            if self.starts_new_sum(&interval) { self.print()? } else { ControlFlow::Continue(()) };
        self.total.add(interval);
        Ok(flow)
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

    /// Prints the sum so far, and starts a new one. Returns `Break` if nobody is reading.
    fn print(&mut self) -> Result<ControlFlow<()>> {
        let Some(total) = std::mem::take(&mut self.total).finish() else {
            return Ok(ControlFlow::Continue(()));
        };
        cgmeter_model::add_earlier_notes(&mut self.notes, &total.health.notes);
        let (first_schema, output) = match &mut self.output {
            Some(output) => output,
            unopened => unopened.insert((total.schema.clone(), open_output(self.args)?)),
        };
        ensure!(
            self.printer.can_join(first_schema, &total.schema),
            "the agent counted other events from {}, and CSV cannot change its columns; ask for each part \
             with --until and --since, or for JSON",
            times::moment(total.period().start_unix_ns)
        );
        match output.write_all(&self.printer.render(&total)?) {
            Ok(()) => Ok(ControlFlow::Continue(())),
            failed => ignore_closed_pipe(failed).map(ControlFlow::Break),
        }
    }
}

fn open_output(args: &StatArgs) -> Result<Box<dyn Write>> {
    Ok(match &args.output {
        Some(path) => Box::new(
            File::create(path).with_context(|| format!("cannot write to {}", path.display()))?,
        ),
        None => Box::new(io::stdout()),
    })
}
