//! `cgmeter stat --from`: the same output, of the past.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cgmeter_model::{Interval, IntervalTotal, Schema};

use super::past::{self, Past};
use super::{BadSettings, was_read};
use crate::cli::StatArgs;
use crate::view::{Printer, times};

/// Sums intervals, and prints each sum.
struct Totals<'a> {
    args: &'a StatArgs,
    total: IntervalTotal,
    printer: Printer,
    /// The first schema, and the output, which is made only once there is something for it.
    output: Option<(Arc<Schema>, Box<dyn Write>)>,
}

pub async fn stat(args: &StatArgs) -> Result<ExitCode> {
    if args.profile().map_err(BadSettings)?.is_some() {
        bail!(BadSettings(anyhow!(
            "the VM profile's CSV cannot be made of the past; --format json has its figures"
        )));
    }
    let past = Past::open(past::location(&args.source, past::flag_of(&args.period))?).await?;
    args.output.iter().try_for_each(|output| past.check_output(output))?;
    let printer = Printer::new(args.format, args.measure.culprits.into());
    let mut totals = Totals { args, total: IntervalTotal::default(), printer, output: None };
    let is_quiet = args.output.is_some() || args.interval.is_none() || !io::stdout().is_terminal();
    let read = past
        .read_while(past.period(&args.period, args.duration)?, is_quiet, |it| totals.add(it))
        .await?;
    if totals.print()?.is_continue() {
        past::warn_of_gaps(&read);
    }
    Ok(ExitCode::SUCCESS)
}

impl Totals<'_> {
    /// A sum spans no change of events or buckets, and with `--interval` no restart.
    fn add(&mut self, interval: Interval) -> Result<ControlFlow<()>> {
        let length = Duration::from_nanos(self.total.length_ns() + interval.span.ns() / 2);
        let is_due = |last: &Interval| {
            !last.has_schema_of(&interval)
                || self
                    .args
                    .interval
                    .is_some_and(|wanted| length > wanted || last.clock != interval.clock)
        };
        let flow = if self.total.last().is_some_and(is_due) {
            self.print()?
        } else {
            ControlFlow::Continue(())
        };
        self.total.add(interval);
        Ok(flow)
    }

    /// It breaks if nobody is reading.
    fn print(&mut self) -> Result<ControlFlow<()>> {
        let Some(total) = std::mem::take(&mut self.total).finish() else {
            return Ok(ControlFlow::Continue(()));
        };
        let (first_schema, output) = match &mut self.output {
            Some(output) => output,
            none => none.insert((total.schema.clone(), open(self.args)?)),
        };
        ensure!(
            self.printer.can_join(first_schema, &total.schema),
            "the agent counted other events from {}, and CSV cannot change its columns; ask for each part \
             with --until and --since, or for JSON",
            times::moment(total.period().start_unix_ns)
        );
        match output.write_all(&self.printer.render(&total)?) {
            Ok(()) => Ok(ControlFlow::Continue(())),
            failed => was_read(failed).map(ControlFlow::Break),
        }
    }
}

fn open(args: &StatArgs) -> Result<Box<dyn Write>> {
    Ok(match &args.output {
        Some(path) => Box::new(
            File::create(path).with_context(|| format!("cannot write to {}", path.display()))?,
        ),
        None => Box::new(io::stdout()),
    })
}
