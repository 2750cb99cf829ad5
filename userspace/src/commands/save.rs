//! `cgmeter save`: copies a period of the past into one file.

use std::ops::ControlFlow;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use cgmeter_model::Period;
use cgmeter_store::{BlockEncoder, Continuity, FileWriter};
use log::info;

use super::past::{self, Past};
use super::stored_filter::StoredFilter;
use super::{BadSettings, StopSignals, private_file};
use crate::cli::SaveArgs;
use crate::view::{continuity, figures};

/// How many intervals are written in one SQLite transaction, which spreads the cost of a commit.
const INTERVALS_PER_COMMIT: usize = 256;

/// A commit comes sooner once the blocks that wait for it take this much memory.
const MOST_WAITING_BYTES: usize = 8 << 20;

const CANNOT_WRITE: &str = "cannot write the file";

pub async fn save(args: &SaveArgs) -> Result<ExitCode> {
    let SaveArgs { extract: args, include, exclude } = args;
    let filter = StoredFilter::new(include, exclude).map_err(BadSettings)?;
    let past = Past::open(past::location(&args.source, "`save`")?).await?.with_filter(filter);
    let period = past.period(&args.period, args.duration)?;
    let output = &args.output;
    past.check_output(output)?;
    // An earlier file of that name stays until the new one is complete.
    let partial = private_file::create_replacement(output)?;
    let mut signals = StopSignals::listen()?;
    let read = tokio::select! {
        read = copy(&past, period, partial.path()) => read?,
        _ = signals.next() => bail!("interrupted; nothing was saved"),
    };
    let file = partial.persist(output).with_context(|| private_file::cannot_write(output))?;
    let bytes = file.metadata()?.len();
    past::warn_of_gaps(&read);
    past.warn_if_withheld();
    past.filter.borrow().warn_of_unmatched();
    let period = continuity::when(&read);
    info!("saved {period} in {}, which takes {}", output.display(), figures::bytes(bytes));
    Ok(ExitCode::SUCCESS)
}

async fn copy(past: &Past, period: Period, path: &Path) -> Result<Continuity> {
    let mut file = FileWriter::open(path)?;
    let mut encoder = BlockEncoder::default();
    let mut blocks = Vec::new();
    let mut waiting_bytes = 0;
    let mut highest_number = 0;
    let mut append = |blocks: Vec<_>| file.append(&blocks).context(CANNOT_WRITE);
    let read = past.read_as_stored(period, true, |interval| {
        let interval = past.filter.borrow_mut().leave_out(interval);
        let block = encoder.encode(&interval);
        waiting_bytes += block.record.len() + size_of_val(&block.definitions[..]);
        // Blocks share their definitions, so only a new one takes more memory. It has the next number.
        for (number, definition) in &block.definitions {
            if *number > highest_number {
                highest_number = *number;
                waiting_bytes += definition.footprint_bytes();
            }
        }
        blocks.push(block);
        if blocks.len() == INTERVALS_PER_COMMIT || waiting_bytes > MOST_WAITING_BYTES {
            waiting_bytes = 0;
            append(std::mem::take(&mut blocks))?;
        }
        Ok(ControlFlow::Continue(()))
    });
    let read = read.await?;
    append(blocks)?;
    file.finish().context(CANNOT_WRITE)?;
    Ok(read)
}
